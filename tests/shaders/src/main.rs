//! `translate DIR`: takes each WGSL file in a folder through naga's writers for DirectX 12 and Metal,
//! and saves the HLSL beside it.

use std::error::Error;
use std::fs;
use std::path::Path;
use std::process::ExitCode;

use naga::Module;
use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use rayon::prelude::*;

type Failure = Box<dyn Error + Send + Sync>;

/// What marks a shader that is never generated for an API, since wgpu does not offer it there.
const NOT_ON_DIRECTX: [&str; 2] = ["enable wgpu_f64", "coop_mat"];
const NOT_ON_METAL: [&str; 2] = ["enable wgpu_f64", "coop_mat16x16"];

fn main() -> Result<ExitCode, Failure> {
    let folder = std::env::args_os().nth(1).ok_or("usage: translate DIR")?;
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<Result<Vec<_>, Failure>>()?;
    paths.retain(|path| path.extension().is_some_and(|end| end == "wgsl"));
    let outcomes: Vec<_> = paths.par_iter().map(|path| translate(path)).collect();
    let (mut failed, mut counts) = (0, [0; 2]);
    for (path, outcome) in paths.iter().zip(outcomes) {
        match outcome {
            Ok(written) => counts = [0, 1].map(|api| counts[api] + usize::from(written[api])),
            Err(error) => {
                println!("{}: {error:?}", path.display());
                failed += 1;
            }
        }
    }
    println!("{} written as HLSL, and {} for Metal", counts[0], counts[1]);
    println!("{} passed, {failed} failed", paths.len() - failed);
    Ok(if failed > 0 || counts.contains(&0) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Whether the shader is one for DirectX 12, and for Metal.
fn translate(path: &Path) -> Result<[bool; 2], Failure> {
    let source = fs::read_to_string(path)?;
    let module = naga::front::wgsl::parse_str(&source)?;
    let lacks_all = |marks: [&str; 2]| !marks.iter().any(|mark| source.contains(mark));
    let [is_for_directx, is_for_metal] = [NOT_ON_DIRECTX, NOT_ON_METAL].map(lacks_all);
    if is_for_directx {
        // A shader with no optional feature must also suit the old compiler, FXC.
        let is_plain = lacks_all(["enable ", "subgroup"]);
        let model = if is_plain { hlsl::ShaderModel::V5_1 } else { hlsl::ShaderModel::V6_6 };
        fs::write(path.with_extension("hlsl"), as_hlsl(&module, model)?)?;
    }
    if is_for_metal {
        let options = msl::Options { lang_version: (2, 4), ..Default::default() };
        let info = validate(&module, msl::supported_capabilities())?;
        let (_, written) = msl::write_string(&module, &info, &options, &Default::default())?;
        written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    }
    Ok([is_for_directx, is_for_metal])
}

fn as_hlsl(module: &Module, shader_model: hlsl::ShaderModel) -> Result<String, Failure> {
    let options = hlsl::Options {
        shader_model,
        // Where `num_workgroups` comes from.
        special_constants_binding: Some(hlsl::BindTarget { space: 1, ..Default::default() }),
        zero_initialize_workgroup_memory: false,
        restrict_indexing: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let (info, mut text) = (validate(module, hlsl::supported_capabilities())?, String::new());
    let written =
        hlsl::Writer::new(&mut text, &options, &Default::default()).write(module, &info, None)?;
    written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    Ok(text)
}

fn validate(module: &Module, capabilities: Capabilities) -> Result<ModuleInfo, Failure> {
    Ok(Validator::new(ValidationFlags::all(), capabilities).validate(module)?)
}
