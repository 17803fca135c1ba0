//! A model, and the inputs that it is to run on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use pleach::onnx::Importer;
use pleach::{DType, Dim, Engine, Graph, Program, ProgramOptions, Scalar, Tensor, Type};

use crate::{console, npy};

#[derive(Args)]
pub struct ModelOptions {
    /// An .onnx file, or a graph in the text form
    pub model: PathBuf,
    /// An input's value; repeatable
    #[arg(long = "input", value_name = "NAME=FILE.npy", value_parser = named_file)]
    pub inputs: Vec<(String, PathBuf)>,
    /// A named dimension's value, for inputs that are made up; repeatable [default: 1]
    #[arg(long = "dim", value_name = "NAME=N", value_parser = named_size)]
    pub dims: Vec<(String, usize)>,
}

pub type Inputs = Vec<(String, Tensor)>;

pub struct Model {
    /// The stem of its file's name.
    pub name: String,
    pub graph: Graph,
    /// The inputs that were given as files.
    pub given: Inputs,
    dims: Vec<(String, usize)>,
    /// The importer has checked the names in `dims`, and may have put other sizes in their place.
    is_imported: bool,
}

/// Names and paths may both hold `=`, so the cut is the first that leaves a file.
pub fn named_file(text: &str) -> Result<(String, PathBuf)> {
    let mut cuts = text.match_indices('=').map(|(at, _)| (&text[..at], Path::new(&text[at + 1..])));
    let cut = cuts.clone().find(|(_, path)| path.exists()).or(cuts.next());
    cut.map(|(name, path)| (name.into(), path.into())).context("expected NAME=FILE.npy")
}

pub fn named_size(text: &str) -> Result<(String, usize)> {
    let (name, size) = text.rsplit_once('=').context("expected NAME=N")?;
    Ok((name.into(), size.parse()?))
}

impl ModelOptions {
    /// Refuses a file to write that is the model or one of its inputs.
    pub fn ensure_spared_by(&self, written: Option<&Path>) -> Result<()> {
        let Some(Ok(written)) = written.map(Path::canonicalize) else { return Ok(()) };
        for read in self.inputs.iter().map(|(_, path)| path).chain([&self.model]) {
            let is_same = read.canonicalize().is_ok_and(|read| read == written);
            ensure!(!is_same, "{} is an input, and would be overwritten", read.display());
        }
        Ok(())
    }

    pub fn load(&self) -> Result<Model> {
        let mut seen = BTreeSet::new();
        for (name, _) in &self.dims {
            ensure!(seen.insert(name), "the dimension {name:?} is given twice");
        }
        let read = |(name, path): &(String, PathBuf)| Ok((name.clone(), npy::read(path)?));
        let mut given: Inputs = self.inputs.iter().map(read).collect::<Result<_>>()?;
        let is_imported =
            self.model.extension().is_some_and(|end| end.eq_ignore_ascii_case("onnx"));
        let graph = if is_imported {
            let importer = given
                .iter()
                .fold(Importer::new(), |importer, (name, tensor)| importer.given(name, tensor));
            let importer =
                self.dims.iter().fold(importer, |importer, (name, size)| importer.dim(name, *size));
            let graph = importer.import(&self.model)?;
            // Inputs that give shapes or axes have become constants.
            given.retain(|(name, _)| graph.find_input(name).is_some());
            graph
        } else {
            read_text(&self.model).with_context(|| self.model.display().to_string())?
        };
        let name = self.model.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Model { name, graph, given, dims: self.dims.clone(), is_imported })
    }
}

fn read_text(path: &Path) -> Result<Graph> {
    let bytes = std::fs::read(path)?;
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    let encoding = encoding.name();
    ensure!(!is_damaged, "it is not {encoding} text; an ONNX model's name must end in .onnx");
    Ok(text.parse()?)
}

impl Model {
    pub fn compile(&self, engine: &Engine) -> Result<Program> {
        Ok(engine.compile_with(&self.graph, ProgramOptions::new().label(&self.name))?)
    }

    /// The values that the given inputs and `--dim` state for named dimensions, if they agree.
    pub fn stated_sizes<'a>(&self, program: &'a Program) -> Result<BTreeMap<&'a str, usize>> {
        let mut sizes: BTreeMap<&str, usize> = BTreeMap::new();
        for (name, tensor) in &self.given {
            let Some((_, ty)) = program.inputs().find(|(own, _)| own == name) else {
                let names: Vec<_> = program.inputs().map(|(name, _)| name).collect();
                bail!("there is no input {name:?}; the inputs are {names:?}");
            };
            let named = ty.shape.iter().zip(tensor.shape());
            sizes.extend(named.filter_map(|(dim, &size)| Some((dim.as_name()?, size))));
        }
        for (name, size) in &self.dims {
            let Some(name) = program.dimensions().find(|own| own == name) else {
                let names: Vec<_> = program.dimensions().collect();
                ensure!(
                    self.is_imported,
                    "there is no dimension {name:?}; the named ones are {names:?}"
                );
                continue;
            };
            let read = *sizes.entry(name).or_insert(*size);
            ensure!(read == *size, "--dim gives {name:?} as {size}, but an input has it as {read}");
        }
        Ok(sizes)
    }

    /// A value for each named dimension: the stated one, or else 1.
    pub fn sizes<'a>(&self, program: &'a Program) -> Result<Vec<(&'a str, usize)>> {
        let mut sizes = self.stated_sizes(program)?;
        for name in program.dimensions() {
            sizes.entry(name).or_insert_with(|| {
                console::remark(format!("taking the dimension {name:?} to be 1; --dim sets it"));
                1
            });
        }
        Ok(sizes.into_iter().collect())
    }

    /// The given inputs, and made-up ones for the rest.
    pub fn all_inputs(&self, program: &Program) -> Result<Inputs> {
        let (sizes, mut inputs) = (self.sizes(program)?, self.given.clone());
        for (name, ty) in
            program.inputs().filter(|(name, _)| self.given.iter().all(|(own, _)| own != name))
        {
            let tensor =
                made_up(ty, &sizes).with_context(|| format!("the input {name:?} ({ty})"))?;
            inputs.push((name.into(), tensor));
        }
        Ok(inputs)
    }
}

/// Floats between -1 and 1. Integers are 0, which is a valid index of anything.
fn made_up(ty: &Type, sizes: &[(&str, usize)]) -> Result<Tensor> {
    let value_of =
        |name: &str| sizes.iter().find(|(own, _)| *own == name).map(|&(_, size)| Dim::from(size));
    let shape = ty.shape.iter().map(|dim| usize::try_from(dim.substitute(&value_of).known()?).ok());
    let shape: Vec<usize> = shape.collect::<Option<_>>().context("its sizes are impossible")?;
    let bytes = shape.iter().try_fold(ty.dtype.size(), |bytes, &size| bytes.checked_mul(size));
    let fits = bytes.is_some_and(|bytes| Vec::<u8>::new().try_reserve_exact(bytes).is_ok());
    ensure!(fits, "{shape:?} is too large for memory");
    let mut random = fastrand::Rng::with_seed(0);
    Ok(Tensor::from_scalars(ty.dtype, &shape, |_| match ty.dtype {
        DType::Bool => Scalar::Int(1),
        dtype if dtype.is_float() => Scalar::Float(random.f64() * 2.0 - 1.0),
        _ => Scalar::Int(0),
    }))
}
