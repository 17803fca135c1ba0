//! A model's inputs, and how far they are *fixed*: replaced by the values or sizes that were given.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use pleach_graph::{Dim, Graph, Sizes, Tensor, Type, Value};

use crate::{ImportError, proto, tensor};

pub struct Inputs<'m> {
    inputs: Vec<Input<'m>>,
    sizes: Sizes,
    /// Names and what they stand for: first the caller's, then those that the model needs.
    equations: Vec<(Arc<str>, Dim)>,
    given_equations: usize,
    sizes_are_fixed: bool,
}

struct Input<'m> {
    name: &'m str,
    ty: Type,
    given: Option<&'m Tensor>,
    is_fixed: bool,
}

/// The names of the inputs that have no initializer to fall back on.
pub fn required(graph: &proto::Graph) -> Vec<String> {
    let initialized: HashSet<_> = graph.initializers.iter().map(|tensor| &tensor.name).collect();
    let names = graph.inputs.iter().map(|input| &input.name);
    names.filter(|name| !initialized.contains(name)).cloned().collect()
}

impl<'m> Inputs<'m> {
    pub fn new(
        graph: &'m proto::Graph,
        given: &'m [(String, Tensor)],
        dims: &BTreeMap<String, Dim>,
    ) -> Result<Self, ImportError> {
        let required = required(graph);
        let declared: HashSet<_> = graph.inputs.iter().map(|input| &input.name).collect();
        if let Some((name, _)) = given.iter().find(|(name, _)| !declared.contains(name)) {
            return Err(ImportError::UnknownInput { name: name.clone(), inputs: required });
        }
        let required: HashSet<_> = required.into_iter().collect();
        let given: HashMap<_, _> = given.iter().map(|(name, tensor)| (name, tensor)).collect();
        let (mut inputs, mut sizes, mut equations) = (Vec::new(), Sizes::default(), Vec::new());
        for (name, dim) in dims {
            match dim.known() {
                Some(size) => sizes.set(name.as_str(), size),
                None => equations.push((name.as_str().into(), dim.clone())),
            }
        }
        for info in &graph.inputs {
            let (name, given) = (info.name.as_str(), given.get(&info.name).copied());
            if given.is_none() && !required.contains(name) {
                continue;
            }
            let ty = input_type(info, given)
                .map_err(|problem| ImportError::invalid(format!("input {name:?}"), problem))?;
            for (dim, &size) in ty.shape.iter().zip(given.map_or(&[][..], Tensor::shape)) {
                let Some(dim) = dim.as_shared_name() else { continue };
                let stated = dims.get(&**dim).and_then(Dim::known);
                if let Some(stated) = stated.filter(|&stated| stated != size as i64) {
                    let problem = format!("it is given as {stated}, but input {name:?} has {size}");
                    return Err(ImportError::invalid(format!("dimension {dim:?}"), problem));
                }
                if sizes.get(dim).is_none() {
                    sizes.set(dim.clone(), size as i64);
                }
            }
            inputs.push(Input { name, ty, given, is_fixed: false });
        }
        let known: BTreeSet<_> = inputs
            .iter()
            .flat_map(|input| input.ty.shape.iter())
            .chain(dims.values())
            .flat_map(Dim::names)
            .collect();
        if let Some(name) = dims.keys().find(|name| !known.contains(name.as_str())) {
            let problem =
                format!("no input has it; the named ones are {:?}", Vec::from_iter(known));
            return Err(ImportError::invalid(format!("dimension {name:?}"), problem));
        }
        let given_equations = equations.len();
        Ok(Self { inputs, sizes, equations, given_equations, sizes_are_fixed: false })
    }

    /// Adds each to `graph`.
    pub fn declare<'g>(&self, graph: &'g Graph) -> impl Iterator<Item = (&'m str, Value<'g>)> {
        self.inputs.iter().map(move |input| {
            graph.describe_origin(Some(&format!("input {:?}", input.name)));
            let value = match input.given {
                Some(tensor) if input.is_fixed => graph.constant(tensor),
                Some(tensor) if self.sizes_are_fixed => {
                    graph.input(input.name, tensor.dtype(), tensor.shape())
                }
                _ => {
                    let shape: Vec<_> = input.ty.shape.iter().map(|dim| self.size(dim)).collect();
                    graph.input(input.name, input.ty.dtype, shape)
                }
            };
            (input.name, value)
        })
    }

    /// Checks that `graph` accepts the sizes that were given.
    pub fn check(&self, graph: &Graph) -> Result<(), ImportError> {
        if !self.sizes_are_fixed {
            self.check_names()?;
        }
        Ok(graph.finish()?.verify_sizes(&self.sizes)?)
    }

    /// Checks that the given inputs agree on the size of each named dimension.
    pub fn check_names(&self) -> Result<(), ImportError> {
        for Input { name, ty, given, .. } in &self.inputs {
            if let Some((given, sizes)) = given.zip(ty.shape.evaluate(&self.sizes))
                && given.shape() != &sizes[..]
            {
                let problem =
                    format!("its shape {} is {sizes:?} here, not {:?}", ty.shape, given.shape());
                return Err(ImportError::invalid(format!("input {name:?}"), problem));
            }
        }
        Ok(())
    }

    /// Fixes the values of those of `names` that were given. Tells whether that changed anything.
    pub fn fix_values(&mut self, names: &[Arc<str>]) -> bool {
        let mut changed = false;
        for input in self.inputs.iter_mut().filter(|input| input.given.is_some()) {
            if !input.is_fixed && names.iter().any(|name| **name == *input.name) {
                (input.is_fixed, changed) = (true, true);
            }
        }
        changed
    }

    /// Whether the value of any is known.
    pub fn has_values(&self) -> bool {
        self.inputs.iter().any(|input| input.given.is_some())
    }

    /// Fixes every size that was given. Tells whether that changed anything.
    pub fn fix_sizes(&mut self) -> bool {
        self.forget_equations();
        self.sizes.iter().next().is_some() && !std::mem::replace(&mut self.sizes_are_fixed, true)
    }

    /// Has `name` stand for `size`, unless the given sizes disagree. Tells whether it now does.
    pub fn equate(&mut self, name: Arc<str>, size: Dim) -> bool {
        let given = self.sizes.get(&name).zip(size.evaluate(&self.sizes));
        let is_new = self.equations.iter().all(|(other, _)| *other != name);
        let holds = is_new && given.is_none_or(|(a, b)| a == b);
        self.equations.extend(holds.then_some((name, size)));
        holds
    }

    /// Keeps only the caller's equations.
    pub fn forget_equations(&mut self) {
        self.equations.truncate(self.given_equations);
    }

    /// What the declared size `dim` stands for.
    fn size(&self, dim: &Dim) -> Dim {
        let solved = self.equations.iter().fold(dim.clone(), |dim, (name, size)| {
            dim.substitute(&|other| (other == &**name).then(|| size.clone()))
        });
        solved.substitute(&|name| {
            self.sizes.get(name).filter(|_| self.sizes_are_fixed).map(Dim::from)
        })
    }
}

fn input_type(info: &proto::ValueInfo, given: Option<&Tensor>) -> Result<Type, String> {
    let declared = info.ty.as_ref().and_then(|ty| ty.tensor.as_ref());
    let declared = declared.ok_or("it is not a tensor, and only tensors are supported")?;
    let dtype = tensor::dtype(declared.data_type.into())?;
    let dim = |(axis, dim): (usize, &proto::Dimension)| match (dim.value, dim.name.as_str()) {
        (Some(size @ 0..), _) => size.into(),
        (_, "" | "?") => Dim::named(&format!("{}_{axis}", info.name)),
        (_, name) => Dim::named(name),
    };
    let ty = match (&declared.shape, given) {
        (Some(shape), _) => {
            Type::new(dtype, shape.dims.iter().enumerate().map(dim).collect::<Vec<_>>())
        }
        (None, Some(given)) => Type::new(dtype, given.shape()),
        (None, None) => {
            return Err("the model declares no shape for it, so it must be given".into());
        }
    };
    if let Some(given) = given.map(Tensor::ty) {
        let fits = |(declared, size): (&Dim, &Dim)| declared.known().is_none() || declared == size;
        require!(
            (given.dtype, given.shape.len()) == (dtype, ty.shape.len())
                && ty.shape.iter().zip(given.shape.iter()).all(fits),
            "the model takes {ty}, not {given}"
        );
    }
    Ok(ty)
}
