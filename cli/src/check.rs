//! `pleach check`: runs cases in ONNX's test-data layout, and compares the outputs.
//!
//! A *case* is a folder with `model.onnx` and one or more *data sets*: folders named
//! `test_data_set_N` that hold `input_N.pb` and `output_N.pb`.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use pleach::onnx::{self, Importer};
use pleach::telemetry::Escaped;
use pleach::{DType, Engine, Scalar, Tensor};

use crate::console;
use crate::model::import;
use crate::options::EngineOptions;

const MODEL: &str = "model.onnx";

#[derive(Args)]
pub struct Check {
    /// A folder with model.onnx and test_data_set_N, or a folder of such folders
    #[arg(required = true, value_name = "DIR")]
    folders: Vec<PathBuf>,
    #[command(flatten)]
    engine: EngineOptions,
}

/// How far a float may be from the expected one: `absolute + relative * |expected|`.
#[derive(Clone, Copy)]
struct Tolerance {
    absolute: f64,
    relative: f64,
}

impl Check {
    pub fn execute(self) -> Result<()> {
        let found = self.folders.iter().map(|folder| cases(folder));
        let cases = found.collect::<Result<Vec<_>>>()?.concat();
        let (engine, mut failed) = (self.engine.start()?, 0);
        for case in &cases {
            if let Err(fault) = check(&engine, case) {
                failed += 1;
                console::print(Escaped(format!("{}: {fault:#}", case.display())))?;
            }
        }
        console::print(format!("{} passed, {failed} failed", cases.len() - failed))?;
        ensure!(failed == 0, "{failed} of {} cases failed", cases.len());
        Ok(())
    }
}

/// `folder` if it is a case, or else the cases in it.
pub fn cases(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join(MODEL).exists() {
        return Ok(vec![folder.to_owned()]);
    }
    let found = entries(folder, |path| path.join(MODEL).exists())?;
    ensure!(!found.is_empty(), "{} holds no {MODEL}, nor folders that do", folder.display());
    Ok(found)
}

/// The paths in `folder` that are `wanted`, in order.
fn entries(folder: &Path, wanted: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    let listed =
        fs::read_dir(folder).and_then(|list| list.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = listed.with_context(|| folder.display().to_string())?;
    paths.retain(|path| wanted(path));
    paths.sort();
    Ok(paths)
}

pub fn check(engine: &Engine, case: &Path) -> Result<()> {
    let (model, tolerance) = (case.join(MODEL), Tolerance::of(case).context("data.json")?);
    let required = onnx::input_names(&model)?;
    let name_of = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let sets = entries(case, |path| name_of(path).starts_with("test_data_set_"))?;
    ensure!(!sets.is_empty(), "it has no test_data_set_0");
    sets.iter().try_for_each(|set| {
        check_set(engine, &model, &required, set, tolerance).with_context(|| name_of(set))
    })
}

fn check_set(
    engine: &Engine,
    model: &Path,
    required: &[String],
    set: &Path,
    tolerance: Tolerance,
) -> Result<()> {
    let mut inputs = tensors(set, "input")?;
    // The layout gives inputs by position, so the names in their files may be empty or stale.
    if !required.iter().all(|name| inputs.iter().any(|(own, _)| own == name)) {
        inputs.iter_mut().zip(required).for_each(|((own, _), name)| own.clone_from(name));
    }
    let graph = import(Importer::new(), model, &mut inputs)?;
    let (outputs, expected) = (engine.compile(&graph)?.run(inputs)?, tensors(set, "output")?);
    let count = outputs.iter().len();
    ensure!(count == expected.len(), "the model has {count} outputs, not {}", expected.len());
    for ((name, got), (_, expected)) in outputs.iter().zip(&expected) {
        tolerance.compare(got, expected).with_context(|| format!("output {name:?}"))?;
    }
    Ok(())
}

fn tensors(set: &Path, kind: &str) -> Result<Vec<(String, Tensor)>> {
    let paths = (0..).map(|position| set.join(format!("{kind}_{position}.pb")));
    paths.take_while(|path| path.exists()).map(|path| Ok(onnx::read_tensor(path)?)).collect()
}

impl Tolerance {
    fn of(case: &Path) -> Result<Self> {
        let stated: serde_json::Value = match pleach::read_text(&case.join("data.json")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => serde_json::Value::Null,
            text => serde_json::from_str(&text?)?,
        };
        let number = |key, default| {
            let value = stated.get(key).map_or(Some(default), serde_json::Value::as_f64);
            value.with_context(|| format!("{key} is not a number"))
        };
        Ok(Self { absolute: number("atol", 1e-6)?, relative: number("rtol", 1e-3)? })
    }

    fn compare(self, got: &Tensor, expected: &Tensor) -> Result<()> {
        ensure!(got.ty() == expected.ty(), "it is {}, expected {}", got.ty(), expected.ty());
        // Two units in the last place, since expected values round every intermediate to 16 bits.
        let floor = match got.dtype() {
            DType::F16 => 2e-3,
            DType::BF16 => 1.6e-2,
            _ => 0.0,
        };
        let (absolute, relative) = (self.absolute.max(floor), self.relative.max(floor));
        for (position, pair) in got.scalars().zip(expected.scalars()).enumerate() {
            let agree = match pair {
                (Scalar::Float(a), Scalar::Float(b)) if b.is_nan() => a.is_nan(),
                (Scalar::Float(a), Scalar::Float(b)) if b.is_finite() => {
                    (a - b).abs() <= absolute + relative * b.abs()
                }
                (a, b) => a == b,
            };
            if !agree {
                bail!("element {position} is {}, expected {}", pair.0, pair.1);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_finite_floats_have_a_tolerance() {
        let tolerance = Tolerance { absolute: 0.0, relative: 0.1 };
        let agree =
            |a: f32, b: f32| tolerance.compare(&Tensor::scalar(a), &Tensor::scalar(b)).is_ok();
        assert!(
            agree(10.5, 10.0) && agree(f32::NAN, f32::NAN) && agree(f32::INFINITY, f32::INFINITY)
        );
        assert!(!agree(12.0, 10.0) && !agree(f32::NAN, 1.0) && !agree(f32::MAX, f32::INFINITY));
        assert!(tolerance.compare(&Tensor::scalar(101_i64), &Tensor::scalar(100_i64)).is_err());
    }
}
