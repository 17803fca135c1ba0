//! Makes a whole shader of a pass: its bindings, the functions that reach them, and its entry point.
//!
//! A *view* is a buffer seen as an array of one size of unit, through one or more
//! [windows](bindings).

use std::fmt::Write;

use indexmap::IndexSet;
use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Slot};

use super::bindings;
use super::capabilities::Capabilities;
use super::linked::{Binding, Grid, LinkedProgram, LinkedShader};
use super::program::{Access, ShaderPass, ShaderProgram};
use super::wgsl::argument;

const UNITS: [u32; 3] = [1, 2, 4];

struct View {
    slot: Slot,
    /// The size of each of the array's elements.
    bytes: u32,
    atomic: bool,
    /// The name of the array for each window.
    arrays: Vec<String>,
}

/// Links `program` for operands that are no larger than at `sizes`, or than one binding.
pub(crate) fn program(
    program: &ShaderProgram,
    caps: &Capabilities,
    sizes: &Sizes,
) -> Result<LinkedProgram, DeviceError> {
    program.check_trips(sizes)?;
    let ShaderProgram { passes, scratch, preparations, .. } = bindings::fit(program, caps, sizes)?;
    let shaders = passes.iter().map(|own| pass(own, caps, sizes)).collect();
    Ok(LinkedProgram { shaders, scratch, preparations })
}

/// The shader for `pass`, which must [fit](bindings::fit).
pub(crate) fn pass(pass: &ShaderPass, caps: &Capabilities, sizes: &Sizes) -> LinkedShader {
    let mut linker = Linker {
        extensions: pass.extensions.clone(),
        text: String::new(),
        bindings: Vec::new(),
        arguments: pass.arguments.iter().cloned().collect(),
        window_bytes: caps.window_bytes,
    };
    let mut spare = caps.storage_bindings.saturating_sub(bindings::needed(pass, caps, sizes));
    let mut views = Vec::new();
    for buffer in bindings::buffers(pass).values() {
        let windows = caps.windows(&buffer.bytes, sizes);
        let used = buffer.reads | buffer.writes;
        if buffer.is_atomic() {
            let is_plain = buffer.patches == 2 && used == 0 && caps.u16;
            views.push(linker.view(buffer, if is_plain { 2 } else { 4 }, windows));
            continue;
        }
        let mut units = UNITS.into_iter().filter(|words| used & words != 0);
        views.extend(units.next().map(|words| linker.view(buffer, 4 * words, windows)));
        // Views of one buffer must not overlap if it is written.
        for words in units.filter(|_| !buffer.is_writable()) {
            if let Some(rest) = spare.checked_sub(windows) {
                spare = rest;
                views.push(linker.view(buffer, 4 * words, windows));
            }
        }
    }
    for (number, access) in pass.accesses.iter().enumerate() {
        let view =
            |words| views.iter().rfind(|view| view.slot == access.slot && view.bytes <= 4 * words);
        for words in UNITS {
            let Some(view) = view(words) else { continue };
            linker.accessors(number, access, view, words);
        }
        for op in ["Add", "Max"].into_iter().filter(|_| access.updates) {
            let header = format!("atomic{op}{number}(unit: u32, value: u32) -> u32");
            let update = |places: &[String]| format!("return atomic{op}(&{}, value);", places[0]);
            linker.function(
                &header,
                view(1).expect("every buffer has a view"),
                access,
                "unit",
                1,
                &update,
            );
        }
        for size in [1, 2].into_iter().filter(|size| access.patches & size != 0) {
            linker.patcher(number, access, view(1).expect("every buffer has a view"), size);
        }
    }
    linker.entry_point(pass)
}

struct Linker {
    extensions: IndexSet<&'static str>,
    text: String,
    bindings: Vec<Binding>,
    arguments: Vec<Dim>,
    window_bytes: u64,
}

impl Linker {
    fn line(&mut self, text: &str) {
        self.text.extend([text, "\n"]);
    }

    fn dim(&mut self, dim: &Dim) -> String {
        let arguments = &mut self.arguments;
        dim.known().map(|number| format!("{number}u")).unwrap_or_else(|| {
            arguments.push(dim.clone());
            argument(arguments.len() - 1)
        })
    }

    fn view(&mut self, buffer: &Access, bytes: u32, windows: usize) -> View {
        let mode = if buffer.is_writable() { "read_write" } else { "read" };
        let atomic = buffer.is_atomic() && bytes == 4;
        let unit = match bytes {
            2 => {
                self.extensions.insert("wgpu_int16");
                "u16".to_owned()
            }
            _ if atomic => "atomic<u32>".to_owned(),
            _ => unit_type(bytes / 4),
        };
        let mut view = View { slot: buffer.slot, bytes, atomic, arrays: Vec::new() };
        if let (Some(most), Slot::Scratch(number)) = (buffer.local_bytes, buffer.slot) {
            let length = most.div_ceil(bytes).max(1);
            self.line(&format!("var<workgroup> local{number}: array<{unit}, {length}>;"));
            view.arrays.push(format!("local{number}"));
            return view;
        }
        for (window, number) in (0..windows).zip(self.bindings.len()..) {
            view.arrays.push(format!("buffer{number}"));
            self.line(&format!(
                "@group(0) @binding({number}) var<storage, {mode}> buffer{number}: array<{unit}>;"
            ));
            self.bindings.push(Binding {
                number: number as u32,
                slot: buffer.slot,
                offset: window as u64 * self.window_bytes,
                bytes: buffer.bytes.clone(),
                writable: buffer.is_writable(),
                exact: false,
            });
        }
        view
    }

    /// The functions through which a pass reaches units of `words`.
    fn accessors(&mut self, number: usize, access: &Access, view: &View, words: u32) {
        let (unit, parts) = (unit_type(words), (4 * words / view.bytes) as usize);
        let at = if parts == 1 { "unit".to_owned() } else { format!("unit * {parts}u") };
        let mut define = |header: String, statements: &dyn Fn(&[String]) -> String| {
            self.function(&header, view, access, &at, parts, statements);
        };
        if access.reads & words != 0 {
            define(format!("read{number}x{words}(unit: u32) -> {unit}"), &|places| {
                let load = |place| {
                    if view.atomic { format!("atomicLoad(&{place})") } else { String::clone(place) }
                };
                format!(
                    "return {unit}({});",
                    places.iter().map(load).collect::<Vec<_>>().join(", ")
                )
            });
        }
        if access.writes & words != 0 {
            define(format!("write{number}x{words}(unit: u32, value: {unit})"), &|places| {
                let store = |(part, place): (usize, &String)| {
                    let width = view.bytes as usize / 4;
                    let swizzle = if parts == 1 { "" } else { &"xyzw"[part * width..][..width] };
                    let value = format!("value.{swizzle}");
                    let value = value.trim_end_matches('.');
                    if view.atomic {
                        format!("atomicStore(&{place}, {value}); ")
                    } else {
                        format!("{place} = {value}; ")
                    }
                };
                places.iter().enumerate().map(store).collect::<String>() + "return;"
            });
        }
    }

    /// The function that writes one element of `size` bytes. Other threads may write the rest of its word.
    fn patcher(&mut self, number: usize, access: &Access, view: &View, size: u32) {
        let (count, width) = (view.bytes / size, 8 * size);
        let header = format!("patch{number}x{size}(element: u32, bits: u32)");
        self.function(&header, view, access, &format!("element / {count}u"), 1, &|places| {
            let (place, mask) = (&places[0], (1_u32 << width) - 1);
            if !view.atomic {
                return format!("{place} = u16(bits); return;");
            }
            format!(
                "let shift = element % {count}u * {width}u; \
                 atomicAnd(&{place}, ~({mask}u << shift)); atomicOr(&{place}, bits << shift); return;"
            )
        });
    }

    /// A function that runs `statements` on `parts` elements of `view`, from `at` within `access`.
    fn function(
        &mut self,
        header: &str,
        view: &View,
        access: &Access,
        at: &str,
        parts: usize,
        statements: &dyn Fn(&[String]) -> String,
    ) {
        let mut at = at.to_owned();
        if access.start != Dim::ZERO {
            at = format!(
                "{at} + {}",
                self.dim(&(&access.start * 4).floor_div(i64::from(view.bytes)))
            );
        }
        let mut text = format!("fn {header} {{ ");
        for (window, array) in view.arrays.iter().enumerate().rev() {
            let skipped = window as u64 * self.window_bytes / u64::from(view.bytes);
            let place = |part: usize| {
                let shift = (part as u32).wrapping_sub(skipped as u32);
                let shift = if shift == 0 { String::new() } else { format!(" + {shift}u") };
                format!("{array}[{at}{shift}]")
            };
            let statements = statements(&(0..parts).map(place).collect::<Vec<_>>());
            let _ = match window {
                0 => write!(text, "{statements} }}"),
                _ => write!(text, "if {at} >= {skipped}u {{ {statements} }} "),
            };
        }
        self.line(&text);
    }

    fn entry_point(mut self, pass: &ShaderPass) -> LinkedShader {
        let groups = self.dim(&pass.groups);
        let (number, vectors) = (self.bindings.len(), self.arguments.len().div_ceil(4));
        if vectors > 0 {
            self.line(&format!(
                "@group(0) @binding({number}) var<uniform> arguments: array<vec4<u32>, {vectors}>;"
            ));
        }
        self.extensions.extend(pass.uses_f64.then_some("wgpu_f64"));
        let subgroup: String = (["subgroup_id", "subgroup_invocation_id"].iter())
            .filter(|_| pass.uses_subgroup_ids)
            .map(|name| format!("  @builtin({name}) {name}: u32,\n"))
            .collect();
        let ShaderPass { declarations, threads, code, .. } = pass;
        self.line(&format!(
            "var<private> zero: u32;
{declarations}
@compute @workgroup_size({threads})
fn main(
  @builtin(workgroup_id) group_id: vec3<u32>,
  @builtin(num_workgroups) grid: vec3<u32>,
  @builtin(local_invocation_index) thread: u32,
{subgroup}) {{
  zero = group_id.z;
  let group = group_id.y * grid.x + group_id.x;
  if group >= {groups} {{ return; }}
{code}}}"
        ));
        let directives = self.extensions.iter().rev().map(|name| format!("enable {name};\n"));
        LinkedShader {
            source: directives.chain([self.text]).collect(),
            entry_point: "main".to_owned(),
            is_generated: true,
            bindings: self.bindings,
            arguments: (vectors > 0).then_some((number as u32, self.arguments)),
            grid: Grid::Linear(pass.groups.clone()),
        }
    }
}

fn unit_type(words: u32) -> String {
    if words == 1 { "u32".to_owned() } else { format!("vec{words}<u32>") }
}
