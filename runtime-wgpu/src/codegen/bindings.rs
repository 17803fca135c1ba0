//! Fits passes into the bindings that a device has.
//!
//! A buffer that is too large for one binding is seen through several *windows*. Where a pass has
//! more operands than the device has bindings, the smallest are *bundled*: copied side by side into
//! one scratch buffer, or out of one.

use indexmap::IndexMap;
use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Kernel, Slot};

use super::capabilities::Capabilities;
use super::program::{Access, ShaderPass, ShaderProgram, div_ceil};
use super::wgsl::{Prepared, Shader};

/// `program` with no pass that needs more bindings than there are.
pub(super) fn fit(
    program: &ShaderProgram,
    caps: &Capabilities,
    sizes: &Sizes,
) -> Result<ShaderProgram, DeviceError> {
    let mut fitted = ShaderProgram { passes: Vec::new(), ..program.clone() };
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
        while needed(&pass, caps, sizes) > caps.storage_bindings {
            let Some(at) = movable.pop() else {
                return Err(
                    caps.too_few_bindings(pass.accesses.iter().map(|own| &own.bytes), sizes)
                );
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
pub(super) fn needed(pass: &ShaderPass, caps: &Capabilities, sizes: &Sizes) -> usize {
    let buffers = buffers(pass).into_values().filter(|buffer| buffer.local_bytes.is_none());
    buffers.map(|buffer| caps.windows(&buffer.bytes, sizes)).sum()
}

/// The pass that copies between an operand's `own` slot and its place in a bundle.
fn copy(own: Slot, bundled: &Access, caps: &Capabilities) -> ShaderPass {
    let no_kernel = Prepared::new(Kernel::empty(Vec::new()), caps);
    let mut shader = Shader::new(&no_kernel, caps.threads());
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
pub(super) fn buffers(pass: &ShaderPass) -> IndexMap<Slot, Access> {
    let mut buffers = IndexMap::<Slot, Access>::new();
    for access in &pass.accesses {
        let end = &access.start * 4 + &access.bytes;
        let all =
            buffers.entry(access.slot).or_insert(Access { bytes: Dim::ZERO, ..access.clone() });
        all.bytes = all.bytes.at_least(end);
        all.reads |= access.reads;
        all.writes |= access.writes;
        all.patches |= access.patches;
        all.updates |= access.updates;
    }
    buffers
}
