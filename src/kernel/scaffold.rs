//! Starting points for the kernels that a ranking asks for.
//!
//! A feed's text is not to be trusted. Its pattern is parsed, given names of our own and printed
//! again, and only ever goes into a file as a string literal.

use std::fmt::Write;

use pleach_dispatch::sizes_for;
use pleach_fusion::{Pattern, Subgraph, Template};
use pleach_graph::{DType, Dim, Type};
use pleach_runtime_wgpu::{ScaffoldRequest, ScaffoldShader, WgpuRuntime};
use pleach_telemetry::{Demand, Escaped, ShapeCount};

use super::downcast;
use crate::Device;

/// A starting point for one kernel, as `pleach demand --scaffold` writes it.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scaffold {
    /// Each file's name, without a folder, and its text.
    pub files: Vec<(String, String)>,
}

impl Scaffold {
    /// For a miss on the CPU, a Rust module. For one on a GPU, a manifest with the shader that ran, as
    /// far as `gpu` has its features; or with a rewrite, if no one kernel ran. Each is right as it is.
    /// `name`, which must be an identifier, names the kernel and the files.
    pub fn new(demand: &Demand, name: &str, gpu: Option<&Device>) -> Result<Self, String> {
        let text = demand.pattern.as_deref().ok_or("its records have no pattern")?;
        let (pattern, order) =
            renamed(&text.parse::<Pattern>().map_err(|error| error.to_string())?)?;
        let reordered = |ShapeCount { operands, count, .. }: &ShapeCount| {
            let shapes = order.iter().map(|&input| operands.get(input).cloned());
            Some((shapes.collect::<Option<_>>()?, *count))
        };
        let draft = Draft {
            name,
            heading: format!("A kernel for {}.", Escaped(&demand.structure_key)),
            template: &pattern.templates()[0],
            seen: demand.shapes.iter().filter_map(reordered).collect(),
        };
        let files = match demand.fallback.backend.as_str() {
            "Cpu" => {
                vec![(format!("{name}.rs"), module(draft.template, name, &draft.comment("//")))]
            }
            _ => draft.for_gpu(&demand.fallback.kernel_source, gpu)?,
        };
        Ok(Self { files })
    }
}

/// `pattern` with the inputs `in0, in1, ...`, the outputs `out0, ...` and the dimensions `dim0, ...`;
/// and for each of those inputs, its position before.
fn renamed(pattern: &Pattern) -> Result<(Pattern, Vec<usize>), String> {
    let template = &pattern.templates()[0];
    let rename = |name: &str| {
        let position = template.names().iter().position(|own| **own == *name)?;
        Some(Dim::named(&format!("{}{position}", ScaffoldShader::DIMENSION)))
    };
    let dag = template.dag().substitute(&rename).map_err(|error| error.to_string())?;
    let region = Subgraph::extract(&dag, &dag.results().collect::<Vec<_>>(), |_| false);
    let Subgraph { body, inputs, .. } = region.map_err(|error| error.to_string())?;
    let order = inputs.iter().filter_map(|id| dag.inputs().values().position(|own| own == id));
    Ok((body.to_string().parse::<Pattern>().map_err(|error| error.to_string())?, order.collect()))
}

struct Draft<'a> {
    name: &'a str,
    heading: String,
    template: &'a Template,
    /// The shapes of its inputs, and how often each set of them was seen.
    seen: Vec<(Vec<Vec<u64>>, u64)>,
}

impl Draft<'_> {
    /// The heading and then a line for each set of shapes, which starts with `mark`.
    fn comment(&self, mark: &str) -> String {
        let line = |(operands, count): &(Vec<Vec<u64>>, u64)| {
            let shapes = Vec::from_iter(operands.iter().map(|shape| format!("{shape:?}")));
            format!("\n{mark} Executions on {}: {count}", shapes.join(" "))
        };
        [self.heading.clone()].into_iter().chain(self.seen.iter().map(line)).collect()
    }

    fn for_gpu(&self, winner: &str, gpu: Option<&Device>) -> Result<Vec<(String, String)>, String> {
        let (Self { name, heading, .. }, dag) = (self, self.template.dag());
        let pattern = toml::Value::from(dag.to_string());
        let mut manifest = format!(
            "# {}\nversion = 1\nname = \"{name}\"\npattern = {pattern}\n",
            self.comment("#")
        );
        if !pleach_fusion::is_one_kernel(dag) {
            _ = writeln!(
                manifest,
                "# Spell it better here, or put `wgsl` and passes in its place."
            );
            _ = writeln!(manifest, "replacement = {pattern}");
            return Ok(vec![(format!("{name}.toml"), manifest)]);
        }
        let ScaffoldShader { schedule, source, passes, scratch } = self.shader(winner, gpu)?;
        _ = writeln!(manifest, "wgsl = \"{name}.wgsl\"");
        for (entry, [x, y]) in passes {
            _ = writeln!(manifest, "\n[[pass]]\nentry = \"{entry}\"\ngrid = [\"{x}\", \"{y}\"]");
        }
        manifest.extend((!scratch.is_empty()).then_some("\n[scratch]\n"));
        scratch.iter().for_each(|(buffer, bytes)| _ = writeln!(manifest, "{buffer} = \"{bytes}\""));
        let shader = format!(
            "// {heading}\n//\n// This is the schedule {schedule}.\n// Buffers are bound by their names in \
             the pattern, and may be declared with any element type.\n\n{source}"
        );
        Ok(vec![(format!("{name}.toml"), manifest), (format!("{name}.wgsl"), shader)])
    }

    fn shader(&self, winner: &str, gpu: Option<&Device>) -> Result<ScaffoldShader, String> {
        let dag = self.template.dag();
        let lowered = pleach_fusion::lower(dag).map_err(|error| error.to_string())?;
        let hole = |source| {
            let hole = dag.inputs().iter().find(|(_, id)| **id == source);
            hole.map(|(name, _)| &**name).ok_or("its pattern holds a tensor constant")
        };
        let request = ScaffoldRequest {
            kernel: &lowered.kernel,
            inputs: &lowered.sources.iter().copied().map(hole).collect::<Result<Vec<_>, _>>()?,
            outputs: &Vec::from_iter(dag.outputs().keys().map(AsRef::as_ref)),
            starts_as: lowered.starts_as.map(hole).transpose()?,
            winner,
            sizes: &self
                .seen
                .iter()
                .find_map(|(shapes, _)| sizes_for(dag, shapes))
                .unwrap_or_default(),
        };
        let shader = match gpu.and_then(|gpu| downcast::<WgpuRuntime>(&**gpu.0.runtime()).ok()) {
            Some(runtime) => runtime.scaffold(&request),
            None => ScaffoldShader::portable(&request),
        };
        shader.map_err(|error| error.to_string())
    }
}

fn module(template: &Template, name: &str, heading: &str) -> String {
    let element = |ty: &Type| match ty.dtype {
        half @ (DType::F16 | DType::BF16) => format!("pleach::{half}"),
        other => other.to_string(),
    };
    let (mut ports, mut inputs, mut copies) = (String::new(), String::new(), String::new());
    for size in template.names() {
        _ = writeln!(ports, "        let {size} = call.size(\"{size}\");");
    }
    for (position, (port, ty)) in template.holes().enumerate() {
        let (element, shape) = (element(ty), &ty.shape);
        _ = writeln!(ports, "        let {port} = call.input::<{element}>({position}); // {shape}");
        let tensor = format!("Tensor::new(call.shape({position}), {port}.to_vec()).unwrap()");
        _ = writeln!(inputs, "            (\"{port}\", {tensor}),");
    }
    for (position, (port, ty)) in template.outputs().enumerate() {
        let (element, shape) = (element(ty), &ty.shape);
        _ = writeln!(
            ports,
            "        let {port} = call.output::<{element}>({position}); // {shape}"
        );
        let result = format!("results[\"{port}\"].as_slice().unwrap()");
        _ = writeln!(copies, "        {port}.copy_from_slice({result});");
    }
    let text = template.dag().to_string();
    let lines: String = text.split_inclusive('\n').map(|line| format!("    {line:?},\n")).collect();
    format!(
        "// {heading}

use pleach::{{Engine, Kernel, Placement, Tensor}};

const PATTERN: &str = concat!(
{lines});

/// Pass the result to `Engine::adopt`.
#[allow(unused_variables)]
pub fn {name}() -> Result<Kernel, Box<dyn std::error::Error>> {{
    let engine = Engine::builder().placement(Placement::Cpu).threads(1).build()?;
    let generated = engine.compile(&PATTERN.parse()?)?;
    Ok(Kernel::cpu(\"{name}\", PATTERN.parse()?, move |call| {{
{ports}
        // This is right, by way of generated kernels. Put your own loops in its place.
        let inputs = [
{inputs}        ];
        let results = generated.run(inputs).unwrap();
{copies}    }}))
}}
"
    )
}
