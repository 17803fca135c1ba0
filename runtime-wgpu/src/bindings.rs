//! Fits passes into the bindings that a device has.
//!
//! A buffer that is too large for one binding is seen through several *windows*. Where a pass has
//! more operands than the device has bindings, the smallest are *bundled*: copied side by side into
//! one scratch buffer, or out of one.

use indexmap::IndexMap;
use pleach_graph::{Dim, Sizes};
use pleach_kernel::DeviceError;

use crate::caps::Caps;
use crate::program::{Access, Pass, Program, Slot, div_ceil};
use crate::wgsl::Shader;

/// The windows that an operand of `bytes` needs. A name without a size counts as small.
pub(crate) fn windows(bytes: &Dim, caps: &Caps, sizes: &Sizes) -> usize {
    (bytes.evaluate(sizes).unwrap_or(0).max(1) as u64).div_ceil(caps.window_bytes()) as usize
}

/// `program` with no pass that needs more bindings than there are.
pub(crate) fn fit(program: &Program, caps: &Caps, sizes: &Sizes) -> Result<Program, DeviceError> {
    let mut fitted = Program { passes: Vec::new(), ..program.clone() };
    for pass in &program.passes {
        let (mut pass, mut after) = (pass.clone(), Vec::new());
        let mut bundles = [None, None];
        let size = |access: &Access| access.bytes.evaluate(sizes).unwrap_or(i64::MAX);
        let mut movable: Vec<_> = (0..pass.accesses.len()).collect();
        movable.sort_by_key(|&at| std::cmp::Reverse(size(&pass.accesses[at])));
        movable.retain(|&at| {
            let own = &pass.accesses[at];
            let is_alone = pass.accesses.iter().filter(|other| other.slot == own.slot).count() == 1;
            is_alone && !own.partial && !(own.is_writable() && own.reads != 0)
        });
        while needed(&pass, caps, sizes) > caps.storage_bindings() {
            let Some(at) = movable.pop() else {
                let bytes = pass.accesses.iter().filter_map(|access| access.bytes.evaluate(sizes));
                return Err(too_large(bytes.sum(), caps));
            };
            let access = &mut pass.accesses[at];
            let bundle = bundles[usize::from(access.is_writable())].get_or_insert_with(|| {
                fitted.scratch.push(Dim::ZERO);
                fitted.scratch.len() - 1
            });
            let (own, bytes) = (access.slot, &mut fitted.scratch[*bundle]);
            (access.slot, access.start) = (Slot::Scratch(*bundle), bytes.floor_div(4));
            *bytes = &*bytes + div_ceil(&access.bytes, 16) * 16;
            let copies = if access.is_writable() { &mut after } else { &mut fitted.passes };
            copies.push(copy(own, access, caps));
        }
        fitted.passes.push(pass);
        fitted.passes.append(&mut after);
    }
    Ok(fitted)
}

/// The fewest bindings that `pass` can do with.
pub(crate) fn needed(pass: &Pass, caps: &Caps, sizes: &Sizes) -> usize {
    buffers(pass).values().map(|buffer| windows(&buffer.bytes, caps, sizes)).sum()
}

pub(crate) fn too_large(bytes: i64, caps: &Caps) -> DeviceError {
    DeviceError::Unsupported(format!(
        "a kernel's operands take {bytes} bytes, which is more than the device's {} bindings of {} \
         bytes can show",
        caps.storage_bindings(),
        caps.window_bytes(),
    ))
}

/// Refuses a buffer of `bytes` that one binding cannot show, since a user's shader has no windows.
pub(crate) fn check_whole(bytes: u64, caps: &Caps) -> Result<(), DeviceError> {
    let most = caps.window_bytes();
    if bytes > most {
        return Err(DeviceError::Unsupported(format!(
            "a tensor of {bytes} bytes is larger than the device's largest binding, of {most} bytes"
        )));
    }
    Ok(())
}

/// The pass that copies between an operand's `own` slot and its place in a bundle.
fn copy(own: Slot, bundled: &Access, caps: &Caps) -> Pass {
    let mut shader = Shader::new(caps, caps.threads());
    let (from, to) = if bundled.is_writable() { (bundled.slot, own) } else { (own, bundled.slot) };
    let (words, threads) = (div_ceil(&bundled.bytes, 4), shader.threads);
    let at = shader.bind(format!("group * {threads}u + thread"));
    let is_inside = Some(format!("{at} < {}", shader.dim(&words)));
    let word = shader.read(from, &bundled.bytes, 1, &at);
    let write = shader.write(to, &bundled.bytes, &at, &[word]);
    shader.when(&[&is_inside], |shader| shader.line(&write));
    let mut pass = shader.finish(div_ceil(&words, threads));
    pass.accesses[usize::from(!bundled.is_writable())].start = bundled.start.clone();
    pass
}

/// All that a pass does with each of its buffers.
pub(crate) fn buffers(pass: &Pass) -> IndexMap<Slot, Access> {
    let mut buffers = IndexMap::<Slot, Access>::new();
    for access in &pass.accesses {
        let end = &access.start * 4 + &access.bytes;
        let all =
            buffers.entry(access.slot).or_insert(Access { bytes: Dim::ZERO, ..access.clone() });
        all.bytes = all.bytes.at_least(end);
        all.reads |= access.reads;
        all.writes |= access.writes;
        all.patches |= access.patches;
    }
    buffers
}
