//! A generated kernel's WGSL, in the form that users' kernels take, for a user to improve.

use std::fmt::Write;

use indexmap::{IndexMap, IndexSet};
use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Kernel, Schedule, Slot};
use rustc_hash::FxHashMap;

use super::capabilities::Capabilities;
use super::linked::LinkedShader;
use super::program::div_ceil;
use super::user::VIEW_MARK;
use super::wgsl::argument;
use super::{bindings, link};

/// The workgroups in one row of a grid, which every device allows.
const ROW: i64 = 1 << 15;

/// The scratch buffer for a kernel's fault output, which users' kernels do not have.
const FAULT: &str = "bad_index";

/// The binding of the sizes, which is past those of any pass.
const SIZES_BINDING: usize = 99;

/// What a scaffold is wanted for.
pub struct ScaffoldRequest<'a> {
    /// The kernel. Its dimensions are named with [`ScaffoldShader::DIMENSION`].
    pub kernel: &'a Kernel,
    /// The names of its inputs.
    pub inputs: &'a [&'a str],
    /// The names of its outputs.
    pub outputs: &'a [&'a str],
    /// The input that the output must first be a copy of.
    pub starts_as: Option<&'a str>,
    /// The name of the schedule that has won.
    pub winner: &'a str,
    /// Sizes at which it has.
    pub sizes: &'a Sizes,
}

/// A shader, and what its manifest must say.
pub struct ScaffoldShader {
    /// The name of its schedule: the winner, or if that is not to be had, the most promising.
    pub schedule: String,
    /// The WGSL.
    pub source: String,
    /// Each entry point, and its grid.
    pub passes: Vec<(String, [Dim; 2])>,
    /// The bytes of each scratch buffer.
    pub scratch: IndexMap<String, Dim>,
}

impl ScaffoldShader {
    /// The start of the name of each of a kernel's dimensions; a number follows it.
    pub const DIMENSION: &str = "dim";

    /// One that needs nothing beyond WebGPU but `f64`.
    pub fn portable(request: &ScaffoldRequest<'_>) -> Result<Self, DeviceError> {
        Self::new(request, &capabilities())
    }

    pub(crate) fn new(
        request: &ScaffoldRequest<'_>,
        caps: &Capabilities,
    ) -> Result<Self, DeviceError> {
        // A user's binding shows the whole of its buffer.
        let caps = &Capabilities { window_bytes: 1 << 40, ..caps.clone() };
        let (schedule, no_sizes) = (schedule(request, caps)?, &Sizes::default());
        let program =
            bindings::fit(&super::generate(request.kernel, &schedule, caps)?, caps, no_sizes)?;
        let (source, passes, scratch) = Default::default();
        let mut scaffold = Self { schedule: schedule.name, source, passes, scratch };
        let (mut named, mut taken) = (Vec::new(), IndexSet::new());
        if let Some(base) = request.starts_as {
            let words = div_ceil(&request.kernel.outputs[0].bytes(), 4);
            scaffold.source = copy(base, request.outputs[0], &words);
            scaffold.passes.push(("copy".into(), grid(&div_ceil(&words, 64), 64)));
            named.push(words);
        }
        for (number, pass) in program.passes.iter().enumerate() {
            let shader = link::pass(pass, caps, no_sizes);
            let suffix = if number == 0 { String::new() } else { format!("_{}", number + 1) };
            let mut names = declared_names(&shader.source, &suffix)?;
            for binding in &shader.bindings {
                let buffer = scaffold.buffer_name(request, binding.slot, &program.scratch);
                let name = match taken.insert(buffer.clone()) {
                    true => buffer,
                    false => format!("{buffer}{VIEW_MARK}view{}{suffix}", binding.number),
                };
                names.insert(format!("buffer{}", binding.number), name);
            }
            scaffold.source += &renamed(&with_named_sizes(&shader), &names);
            scaffold.passes.push((format!("main{suffix}"), grid(&pass.groups, pass.threads)));
            named.extend(shader.arguments.into_iter().flat_map(|(_, dims)| dims));
        }
        scaffold.source = with_directives_first(&scaffold.source) + &sizes(&named);
        Ok(scaffold)
    }

    /// Also declares it, if it is scratch.
    fn buffer_name(
        &mut self,
        request: &ScaffoldRequest<'_>,
        slot: Slot,
        scratch: &[Dim],
    ) -> String {
        let (name, bytes) = match slot {
            Slot::Input(input) => return request.inputs[input].into(),
            Slot::Output(output) if output < request.outputs.len() => {
                return request.outputs[output].into();
            }
            Slot::Output(_) => (FAULT.into(), 4.into()),
            Slot::Scratch(array) => (format!("scratch{array}"), div_ceil(&scratch[array], 16) * 16),
        };
        self.scratch.insert(name.clone(), bytes);
        name
    }
}

fn schedule(request: &ScaffoldRequest<'_>, caps: &Capabilities) -> Result<Schedule, DeviceError> {
    let ScaffoldRequest { kernel, sizes, winner, .. } = *request;
    let mut offered = super::schedules(kernel, sizes, caps)?;
    let found = Schedule::find(winner, &offered, |own| super::variations(kernel, sizes, own, caps));
    Ok(found.unwrap_or_else(|| offered.swap_remove(0)))
}

/// For each name that `source` declares at its top, that name with `suffix`.
fn declared_names(source: &str, suffix: &str) -> Result<FxHashMap<String, String>, DeviceError> {
    let module = naga::front::wgsl::parse_str(source)
        .map_err(|error| DeviceError::Compile(error.to_string()))?;
    let names = (module.functions.iter().map(|(_, own)| own.name.clone()))
        .chain(module.global_variables.iter().map(|(_, own)| own.name.clone()))
        .chain(module.constants.iter().map(|(_, own)| own.name.clone()))
        .chain(module.types.iter().map(|(_, own)| own.name.clone()))
        .chain(module.entry_points.iter().map(|own| Some(own.name.clone())));
    Ok(names.flatten().map(|name| (name.clone(), name + suffix)).collect())
}

fn renamed(source: &str, names: &FxHashMap<String, String>) -> String {
    let is_break = |c: char| !c.is_alphanumeric() && c != '_';
    let pieces = source.split_inclusive(is_break).flat_map(|piece| {
        let (word, end) = piece.split_at(piece.trim_end_matches(is_break).len());
        [names.get(word).map_or(word, String::as_str), end]
    });
    pieces.collect()
}

/// The source of `shader`, with expressions over the sizes in place of its arguments.
fn with_named_sizes(shader: &LinkedShader) -> String {
    let lines = shader.source.lines().filter(|line| !line.contains("var<uniform>"));
    let source: String = lines.flat_map(|line| [line, "\n"]).collect();
    let dims = shader.arguments.iter().flat_map(|(_, dims)| dims).enumerate();
    dims.fold(source, |source, (position, dim)| source.replace(&argument(position), &word(dim)))
        + "\n"
}

fn with_directives_first(source: &str) -> String {
    let (directives, rest): (Vec<_>, Vec<_>) =
        source.lines().partition(|line| line.starts_with("enable "));
    IndexSet::<_>::from_iter(directives)
        .into_iter()
        .chain(rest)
        .flat_map(|line| [line, "\n"])
        .collect()
}

/// What every WebGPU device can do, but with `f64` and buffers of any size.
fn capabilities() -> Capabilities {
    Capabilities {
        compute_units: 128,
        max_threads: 256,
        workgroup_bytes: 16 << 10,
        storage_bindings: 8,
        buffer_bytes: 1 << 40,
        f64: true,
        ..Capabilities::default()
    }
}

fn grid(groups: &Dim, threads: u32) -> [Dim; 2] {
    [groups.at_most(ROW) * i64::from(threads), div_ceil(groups, ROW)]
}

/// `dim` as an expression of type `u32`.
fn word(dim: &Dim) -> String {
    let members = format!("sizes.{}", ScaffoldShader::DIMENSION);
    format!("u32({})", dim.to_string().replace(ScaffoldShader::DIMENSION, &members))
}

/// The declarations that the expressions for `dims` need.
fn sizes(dims: &[Dim]) -> String {
    let names: IndexSet<_> = dims.iter().flat_map(Dim::names).collect();
    if names.is_empty() {
        return String::new();
    }
    let mut text = "\nstruct Sizes {\n".to_owned();
    names.iter().for_each(|name| _ = writeln!(text, "  {name}: i32,"));
    text + &format!(
        "}}
@group(0) @binding({SIZES_BINDING}) var<uniform> sizes: Sizes;

// The quotient, rounded down.
fn div(a: i32, b: i32) -> i32 {{ return a / b - i32(a / b * b != a && (a < 0) != (b < 0)); }}
"
    )
}

fn copy(from: &str, to: &str, words: &Dim) -> String {
    let words = word(words);
    format!(
        "@group(0) @binding(0) var<storage, read> {from}{VIEW_MARK}words: array<u32>;
@group(0) @binding(1) var<storage, read_write> {to}{VIEW_MARK}words: array<u32>;

@compute @workgroup_size(64)
fn copy(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {{
  let at = id.y * grid.x * 64u + id.x;
  if at < {words} {{ {to}{VIEW_MARK}words[at] = {from}{VIEW_MARK}words[at]; }}
}}

"
    )
}
