//! A model, and the inputs that it is to run on.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use pleach::onnx::{self, Importer};
use pleach::{
    DType, Dim, Engine, Graph, Input, Program, ProgramOptions, Random, Scalar, Tensor, Type,
};

use crate::options::EngineOptions;
use crate::save::ReadFiles;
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
    /// Have an ONNX model draw the random numbers of this seed [default: others each time]
    #[arg(long, value_name = "N")]
    pub seed: Option<u32>,
}

pub type Inputs = Vec<(String, Tensor)>;

/// Inputs that may be on a device.
pub type Placed = Vec<(String, Input<'static>)>;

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
    /// The files that a command with these options reads.
    pub fn files(&self, engine: &EngineOptions) -> Result<ReadFiles> {
        let mut files = ReadFiles::default();
        self.inputs.iter().for_each(|(name, path)| files.add(path, Some(name)));
        let data = self.is_onnx().then(|| onnx::data_files(&self.model)).transpose()?;
        let data = data.unwrap_or_else(|| [self.model.with_added_extension("safetensors")].into());
        let others = data.into_iter().chain(engine.kernel_files());
        others.chain([self.model.clone()]).for_each(|path| files.add(&path, None));
        Ok(files)
    }

    fn is_onnx(&self) -> bool {
        self.model.extension().is_some_and(|end| end.eq_ignore_ascii_case("onnx"))
    }

    pub fn load(&self) -> Result<Model> {
        self.load_with(Importer::new())
    }

    pub fn load_with(&self, importer: Importer) -> Result<Model> {
        let mut seen = BTreeSet::new();
        for (name, _) in &self.dims {
            ensure!(seen.insert(name), "the dimension {name:?} is given twice");
        }
        let read = |(name, path): &(String, PathBuf)| Ok((name.clone(), npy::read(path)?));
        let mut given: Inputs = self.inputs.iter().map(read).collect::<Result<_>>()?;
        let is_imported = self.is_onnx();
        let graph = if is_imported {
            restore_bf16(&mut given, || onnx::input_dtypes(&self.model).unwrap_or_default());
            let dims = self.dims.iter();
            let importer = dims.fold(importer, |it, (name, size)| it.dim(name, *size));
            let names: Vec<_> = given.iter().map(|(name, _)| name.clone()).collect();
            let graph = import(importer, &self.model, &mut given)?;
            for name in names.iter().filter(|name| graph.find_input(name).is_none()) {
                console::tell(format!(
                    "the input {name:?} decides which ops there are, and is compiled in"
                ));
            }
            graph
        } else {
            let graph =
                read_graph(&self.model).with_context(|| self.model.display().to_string())?;
            let inputs = graph.inputs().into_iter().map(|(name, input)| (name, input.dtype()));
            restore_bf16(&mut given, || inputs.collect());
            graph
        };
        if let Some(seed) = self.seed.filter(|_| graph.find_input(Random::STATE).is_some()) {
            given.push((Random::STATE.into(), vec![seed; 2].into()));
        }
        let name = self.model.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Model { name, graph, given, dims: self.dims.clone(), is_imported })
    }
}

/// Imports `model`, and drops from `given` the inputs that have become constants.
pub fn import(importer: Importer, model: &Path, given: &mut Inputs) -> Result<Graph> {
    let importer = given.iter().fold(importer, |it, (name, tensor)| it.sample(name, tensor));
    let graph = importer.import(model)?;
    given.retain(|(name, _)| graph.find_input(name).is_some());
    Ok(graph)
}

/// A `bf16` result is saved as `f32`. It becomes `bf16` again for an input of that dtype.
fn restore_bf16(given: &mut Inputs, dtypes: impl FnOnce() -> Vec<(String, DType)>) {
    let dtypes = LazyCell::new(dtypes);
    for (name, tensor) in given {
        if let Some(narrow) = npy::as_bf16(tensor)
            && dtypes.iter().any(|(own, dtype)| own == name && *dtype == DType::BF16)
        {
            *tensor = narrow;
        }
    }
}

fn read_graph(path: &Path) -> Result<Graph> {
    Graph::load(path).or_else(|error| match error.io_kind() {
        _ if error.path() != path => bail!("{error}"),
        Some(ErrorKind::InvalidData) => {
            bail!("{}; an ONNX model's name must end in .onnx", error.problem())
        }
        _ => bail!("{}", error.problem()),
    })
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

/// The shape of `ty` at `sizes`, if it fits in memory.
pub fn shape_at(ty: &Type, sizes: &[(&str, usize)]) -> Result<Vec<usize>> {
    let value_of =
        |name: &str| sizes.iter().find(|(own, _)| *own == name).map(|&(_, size)| Dim::from(size));
    let shape = ty.shape.iter().map(|dim| usize::try_from(dim.substitute(&value_of).known()?).ok());
    let shape: Vec<usize> = shape.collect::<Option<_>>().context("its sizes are impossible")?;
    let bytes = shape.iter().try_fold(ty.dtype.size(), |bytes, &size| bytes.checked_mul(size));
    let fits = bytes.is_some_and(|bytes| Vec::<u8>::new().try_reserve_exact(bytes).is_ok());
    ensure!(fits, "{shape:?} is too large for memory");
    Ok(shape)
}

/// Floats between -1 and 1. Integers are 0, which is a valid index of anything.
fn made_up(ty: &Type, sizes: &[(&str, usize)]) -> Result<Tensor> {
    let (shape, mut random) = (shape_at(ty, sizes)?, fastrand::Rng::with_seed(0));
    Ok(Tensor::from_scalars(ty.dtype, &shape, |_| match ty.dtype {
        DType::Bool => Scalar::Int(1),
        dtype if dtype.is_float() => Scalar::Float(random.f64() * 2.0 - 1.0),
        _ => Scalar::Int(0),
    }))
}
