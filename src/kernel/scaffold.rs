//! Starting points for the kernels that a ranking asks for.
//!
//! A feed's text is not to be trusted. Its pattern is parsed, given names of our own and printed
//! again, and only ever goes into a file as a string literal.

use std::fmt::Write;

use pleach_fusion::{Pattern, Subgraph, Template};
use pleach_graph::{DType, Dag, Dim, Type};
use pleach_runtime_wgpu::ScaffoldShader;
use pleach_telemetry::{Demand, Escaped, ShapeCount};

/// A starting point for one kernel, as `pleach demand --scaffold` writes it.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scaffold {
    /// Each file's name, without a folder, and its text.
    pub files: Vec<(String, String)>,
}

impl Scaffold {
    /// For a miss on a GPU, a manifest and a shader; for one on the CPU, a Rust module. Each is right
    /// but slow. `name`, which must be an identifier, names the kernel and the files.
    pub fn new(demand: &Demand, name: &str) -> Result<Self, String> {
        let text = demand.pattern.as_deref().ok_or("its records have no pattern")?;
        let pattern = renamed(&text.parse::<Pattern>().map_err(|error| error.to_string())?)?;
        let heading = format!("A kernel for {}.", Escaped(&demand.structure_key));
        let files = match demand.fallback.backend.as_str() {
            "Cpu" => {
                let heading = heading + &seen(demand, "//");
                vec![(format!("{name}.rs"), module(&pattern.templates()[0], name, &heading))]
            }
            _ => manifest_and_shader(
                pattern.templates()[0].dag(),
                name,
                &heading,
                &seen(demand, "#"),
            )?,
        };
        Ok(Self { files })
    }
}

/// `pattern` with the inputs `in0, in1, ...`, the outputs `out0, ...` and the dimensions `dim0, ...`.
fn renamed(pattern: &Pattern) -> Result<Pattern, String> {
    let template = &pattern.templates()[0];
    let rename = |name: &str| {
        let position = template.names().iter().position(|own| **own == *name)?;
        Some(Dim::named(&format!("{}{position}", ScaffoldShader::DIMENSION)))
    };
    let region = template
        .dag()
        .substitute(&rename)
        .and_then(|dag| Subgraph::extract(&dag, &dag.results().collect::<Vec<_>>(), |_| false));
    let text = region.map_err(|error| error.to_string())?.body.to_string();
    text.parse::<Pattern>().map_err(|error| error.to_string())
}

fn manifest_and_shader(
    dag: &Dag,
    name: &str,
    heading: &str,
    seen: &str,
) -> Result<Vec<(String, String)>, String> {
    let lowered = pleach_fusion::lower(dag).map_err(|error| error.to_string())?;
    let hole = |source| {
        let hole = dag.inputs().iter().find(|(_, id)| **id == source);
        hole.map(|(name, _)| &**name).ok_or("its pattern holds a tensor constant")
    };
    let inputs = lowered.sources.iter().copied().map(hole).collect::<Result<Vec<_>, _>>()?;
    let outputs: Vec<&str> = dag.outputs().keys().map(AsRef::as_ref).collect();
    let starts_as = lowered.starts_as.map(hole).transpose()?;
    let shader = ScaffoldShader::new(&lowered.kernel, &inputs, &outputs, starts_as);
    let ScaffoldShader { source, passes, scratch } = shader.map_err(|error| error.to_string())?;

    let pattern = toml::Value::from(dag.to_string());
    let mut manifest =
        format!("# {heading}{seen}\nversion = 1\nname = \"{name}\"\nwgsl = \"{name}.wgsl\"\n");
    _ = writeln!(manifest, "pattern = {pattern}");
    for (entry, [x, y]) in passes {
        _ = writeln!(manifest, "\n[[pass]]\nentry = \"{entry}\"\ngrid = [\"{x}\", \"{y}\"]");
    }
    for (buffer, bytes) in scratch {
        _ = writeln!(manifest, "\n[scratch]\n{buffer} = \"{bytes}\"");
    }
    let shader = format!(
        "// {heading}\n//\n// This is the plainest schedule: right, and slow. Buffers are bound by \
         their names in the pattern,\n// and may be declared with any element type.\n\n{source}"
    );
    Ok(vec![(format!("{name}.toml"), manifest), (format!("{name}.wgsl"), shader)])
}

/// The shapes that were seen, a line for each, as comments that start with `mark`.
fn seen(demand: &Demand, mark: &str) -> String {
    let line = |ShapeCount { operands, count, .. }: &ShapeCount| {
        let shapes = Vec::from_iter(operands.iter().map(|shape| format!("{shape:?}")));
        format!("\n{mark} Executions on {}: {count}", shapes.join(" "))
    };
    demand.shapes.iter().map(line).collect()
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
