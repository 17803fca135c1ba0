//! Makes a whole shader of a pass: its bindings, the functions that reach them, and its entry point.
//!
//! A *view* is a buffer seen as an array of one size of unit, through one or more
//! [windows](crate::bindings).

use std::fmt::Write;

use pleach_graph::{Dim, Sizes};

use crate::bindings;
use crate::caps::Caps;
use crate::executable::Binding;
use crate::program::{Access, Pass, Slot};
use crate::wgsl::{argument, library};

const UNITS: [u32; 3] = [1, 2, 4];

/// A complete shader.
pub(crate) struct Linked {
    pub source: String,
    pub bindings: Vec<Binding>,
    /// Bound after the buffers, if there are any.
    pub arguments: Vec<Dim>,
}

struct View {
    slot: Slot,
    /// The size of each of the array's elements.
    bytes: u32,
    atomic: bool,
    /// The number of its first binding, and of its windows.
    first: usize,
    windows: usize,
}

/// The shader for `pass`, which must [fit](bindings::fit).
pub(crate) fn link(pass: &Pass, caps: &Caps, sizes: &Sizes) -> Linked {
    let mut linker = Linker {
        linked: Linked {
            source: String::new(),
            bindings: Vec::new(),
            arguments: pass.arguments.clone(),
        },
        window_bytes: caps.window_bytes(),
    };
    for extension in &pass.extensions {
        linker.enable(extension);
    }
    let mut spare = caps.storage_bindings().saturating_sub(bindings::needed(pass, caps, sizes));
    let mut views = Vec::new();
    for buffer in bindings::buffers(pass).values() {
        let windows = bindings::windows(&buffer.bytes, caps, sizes);
        let used = buffer.reads | buffer.writes;
        if buffer.patches != 0 {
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
        for size in [1, 2].into_iter().filter(|size| access.patches & size != 0) {
            linker.patcher(number, access, view(1).expect("every buffer has a view"), size);
        }
    }
    linker.entry_point(pass)
}

struct Linker {
    linked: Linked,
    window_bytes: u64,
}

impl Linker {
    fn line(&mut self, text: &str) {
        self.linked.source.extend([text, "\n"]);
    }

    fn enable(&mut self, extension: &str) {
        let directive = format!("enable {extension};\n");
        if !self.linked.source.contains(&directive) {
            self.linked.source.insert_str(0, &directive);
        }
    }

    fn dim(&mut self, dim: &Dim) -> String {
        let arguments = &mut self.linked.arguments;
        dim.known().map(|number| format!("{number}u")).unwrap_or_else(|| {
            arguments.push(dim.clone());
            argument(arguments.len() - 1)
        })
    }

    fn view(&mut self, buffer: &Access, bytes: u32, windows: usize) -> View {
        let first = self.linked.bindings.len();
        let mode = if buffer.is_writable() { "read_write" } else { "read" };
        let atomic = buffer.patches != 0 && bytes == 4;
        let unit = match bytes {
            2 => {
                self.enable("wgpu_int16");
                "u16".to_owned()
            }
            _ if atomic => "atomic<u32>".to_owned(),
            _ => unit_type(bytes / 4),
        };
        for (window, number) in (first..first + windows).enumerate() {
            self.line(&format!(
                "@group(0) @binding({number}) var<storage, {mode}> buffer{number}: array<{unit}>;"
            ));
            self.linked.bindings.push(Binding {
                number: number as u32,
                slot: buffer.slot,
                offset: window as u64 * self.window_bytes,
                bytes: buffer.bytes.clone(),
                writable: buffer.is_writable(),
                exact: false,
            });
        }
        View { slot: buffer.slot, bytes, atomic, first, windows }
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
        for window in (0..view.windows).rev() {
            let skipped = window as u64 * self.window_bytes / u64::from(view.bytes);
            let place = |part: usize| {
                let shift = (part as u32).wrapping_sub(skipped as u32);
                let shift = if shift == 0 { String::new() } else { format!(" + {shift}u") };
                format!("buffer{}[{at}{shift}]", view.first + window)
            };
            let statements = statements(&(0..parts).map(place).collect::<Vec<_>>());
            let _ = match window {
                0 => write!(text, "{statements} }}"),
                _ => write!(text, "if {at} >= {skipped}u {{ {statements} }} "),
            };
        }
        self.line(&text);
    }

    fn entry_point(mut self, pass: &Pass) -> Linked {
        let groups = self.dim(&pass.groups);
        let (number, vectors) =
            (self.linked.bindings.len(), self.linked.arguments.len().div_ceil(4));
        if vectors > 0 {
            self.line(&format!(
                "@group(0) @binding({number}) var<uniform> arguments: array<vec4<u32>, {vectors}>;"
            ));
        }
        let own = format!("{}{}", pass.declarations, pass.code);
        let functions = library::needed_by(&own);
        if own.contains("f64") || own.contains("lf;") || own.contains("lf)") {
            self.enable("wgpu_f64");
        }
        let subgroup = ["subgroup_id", "subgroup_size", "subgroup_invocation_id"].into_iter();
        let subgroup: String = (subgroup.filter(|name| pass.code.contains(name)))
            .map(|name| format!("  @builtin({name}) {name}: u32,\n"))
            .collect();
        let Pass { declarations, threads, code, .. } = pass;
        self.line(&format!(
            "var<private> zero: u32;
{functions}{declarations}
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
        self.linked
    }
}

fn unit_type(words: u32) -> String {
    if words == 1 { "u32".to_owned() } else { format!("vec{words}<u32>") }
}
