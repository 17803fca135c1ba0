//! The generic schedule's WGSL, in the form that users' kernels take, for a user to improve.

use std::fmt::Write;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Kernel, ProductTypes, Schedule, Slot};

use super::capabilities::Capabilities;
use super::link;
use super::linked::LinkedShader;
use super::program::div_ceil;
use super::user::VIEW_MARK;
use super::wgsl::argument;

/// The workgroups in one row of a grid, which every device allows.
const ROW: i64 = 1 << 15;

/// The scratch buffer for a kernel's fault output, which users' kernels do not have.
const FAULT: &str = "bad_index";

/// A shader, and what its manifest must say.
pub struct ScaffoldShader {
    /// The WGSL.
    pub source: String,
    /// Each entry point, and its grid.
    pub passes: Vec<(&'static str, [Dim; 2])>,
    /// Each scratch buffer, and its bytes.
    pub scratch: Vec<(&'static str, Dim)>,
}

impl ScaffoldShader {
    /// The start of the name of each of a kernel's dimensions; a number follows it.
    pub const DIMENSION: &str = "dim";

    /// The shader for `kernel`, whose operands have the names `inputs` and `outputs`, and whose output
    /// must first be a copy of the input `starts_as`. It needs nothing beyond WebGPU but `f64`, and
    /// a binding for each operand.
    pub fn new(
        kernel: &Kernel,
        inputs: &[&str],
        outputs: &[&str],
        starts_as: Option<&str>,
    ) -> Result<Self, DeviceError> {
        let caps = capabilities();
        let program = super::generate(kernel, &Schedule::generic(), &caps)?;
        let ([pass], []) = (&program.passes[..], &program.scratch[..]) else {
            return Err(DeviceError::Unsupported("it takes more than one pass".into()));
        };
        let LinkedShader { mut source, bindings, arguments, .. } =
            link::pass(pass, &caps, &Sizes::default());
        let mut named = arguments.map(|(_, dims)| dims).unwrap_or_default();
        let mut scratch = Vec::new();
        for binding in bindings.iter().rev() {
            let name = match binding.slot {
                Slot::Input(input) => inputs[input],
                Slot::Output(output) if output < outputs.len() => outputs[output],
                _ => {
                    scratch.push((FAULT, binding.bytes.clone()));
                    FAULT
                }
            };
            source = source.replace(&format!("buffer{}", binding.number), name);
        }
        let lines = source.lines().filter(|line| !line.contains("var<uniform>"));
        source = lines.flat_map(|line| [line, "\n"]).collect();
        for (position, dim) in named.iter().enumerate() {
            source = source.replace(&argument(position), &word(dim));
        }
        let mut passes = vec![("main", grid(&pass.groups, pass.threads))];
        if let Some(base) = starts_as {
            let words = div_ceil(&kernel.outputs[0].bytes(), 4);
            source += &copy(base, outputs[0], &words, bindings.len() + 1);
            passes.insert(0, ("copy", grid(&div_ceil(&words, 64), 64)));
            named.push(words);
        }
        source += &sizes(&named, bindings.len());
        Ok(Self { source, passes, scratch })
    }
}

/// What every WebGPU device can do, but with `f64` and buffers of any size. With no bindings to spare,
/// each buffer gets just one.
fn capabilities() -> Capabilities {
    Capabilities {
        max_threads: 256,
        workgroup_bytes: 16 << 10,
        window_bytes: 1 << 40,
        buffer_bytes: 1 << 40,
        f64: true,
        tiles: vec![ProductTypes::F32],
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
fn sizes(dims: &[Dim], binding: usize) -> String {
    let names: indexmap::IndexSet<_> = dims.iter().flat_map(Dim::names).collect();
    if names.is_empty() {
        return String::new();
    }
    let mut text = "\nstruct Sizes {\n".to_owned();
    names.iter().for_each(|name| _ = writeln!(text, "  {name}: i32,"));
    text + &format!(
        "}}
@group(0) @binding({binding}) var<uniform> sizes: Sizes;

// The quotient, rounded down.
fn div(a: i32, b: i32) -> i32 {{ return a / b - i32(a / b * b != a && (a < 0) != (b < 0)); }}
"
    )
}

fn copy(from: &str, to: &str, words: &Dim, binding: usize) -> String {
    let (next, words) = (binding + 1, word(words));
    format!(
        "
@group(0) @binding({binding}) var<storage, read> {from}{VIEW_MARK}words: array<u32>;
@group(0) @binding({next}) var<storage, read_write> {to}{VIEW_MARK}words: array<u32>;

@compute @workgroup_size(64)
fn copy(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {{
  let at = id.y * grid.x * 64u + id.x;
  if at < {words} {{ {to}{VIEW_MARK}words[at] = {from}{VIEW_MARK}words[at]; }}
}}
"
    )
}
