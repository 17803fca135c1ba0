//! A user's kernel, whatever its runtime, and how it is built for a signature.

use std::ops::RangeInclusive;
use std::sync::Arc;

use pleach_fusion::flow::{Signature, Wiring};
use pleach_fusion::{Binding, Offer, Pattern, Placement, Template};
use pleach_graph::{
    Backing, Condition, DeviceKind, Dim, Gate, GateOperand, KernelId, Shape, Sizes, Tensor, Type,
};
use pleach_kernel::{
    Compiled, DeviceError, Operand, Port, Preparation, Repack, Runtime, UserRegion,
};
use pleach_plan::{Device, contain};

use crate::KernelFault;

/// The most settings of a kernel's tunable constants. Each is compiled, checked and timed.
const MAX_VARIANTS: usize = 64;

/// Builds a user's kernel on its runtime.
pub type Build =
    dyn Fn(&dyn Runtime, &UserRegion) -> Result<Arc<dyn Compiled>, DeviceError> + Send + Sync;

/// Repacks a constant input.
pub type Prepare = dyn Fn(&Tensor) -> Tensor + Send + Sync;

/// All that the user says of a kernel. `pleach::Kernel` documents the fields.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Recipe {
    pub name: Arc<str>,
    pub pattern: Pattern,
    pub gate: Gate,
    pub strided: bool,
    pub pinned: bool,
    pub guarded: bool,
    pub audit: Option<u64>,
    pub tolerance: f64,
    pub domains: Vec<(usize, RangeInclusive<f64>)>,
    pub tunables: Vec<(Arc<str>, Vec<u32>)>,
    pub preparations: Vec<(usize, Arc<Prepare>)>,
    /// A hash of its code, if there can be one. Without it, times last only as long as the adoption.
    pub revision: Option<u64>,
    pub body: Body,
}

/// What a user's kernel computes its pattern with.
#[derive(Clone)]
pub enum Body {
    /// Code for one kind of device.
    Code(DeviceKind, Arc<Build>),
    /// Another graph, with the pattern's holes and outputs.
    Graph(Pattern),
}

/// A recipe that is sound in itself, at the dtype that its gate asks for.
pub struct UserKernel {
    id: KernelId,
    /// What the user said of it.
    pub recipe: Recipe,
    /// Its pattern, at that dtype.
    pub template: Arc<Template>,
    /// The graph that is its body, at that dtype.
    pub(crate) replacement: Option<Arc<Template>>,
    /// The user's gate, and what the pattern's dtypes and the preparations add to it.
    pub(crate) gate: Gate,
    /// The name and the setting of each variant.
    variants: Vec<(String, Vec<u32>)>,
}

impl UserKernel {
    pub(crate) fn new(id: KernelId, recipe: Recipe) -> Result<Self, KernelFault> {
        let template = template_for(&recipe)?;
        validate(&recipe, &template).map_err(KernelFault::Declaration)?;
        let dtypes = template.holes().enumerate();
        let dtypes =
            dtypes.map(|(i, (_, ty))| Condition::DType { input: Some(i), dtype: ty.dtype });
        let prepared = recipe.preparations.iter().map(|&(input, _)| Condition::Constant { input });
        let (device, replacement) = match &recipe.body {
            Body::Code(device, _) => (Gate::default().and(Condition::Device(*device)), None),
            Body::Graph(graph) => (Gate::default(), Some(replacement_for(&template, graph)?)),
        };
        let own = recipe.gate.conditions().iter().cloned();
        let gate = own.chain(dtypes).chain(prepared).fold(device, Gate::and);
        Ok(Self { id, variants: variants(&recipe), template, replacement, gate, recipe })
    }

    /// The kind of device that it is tried on when it is adopted.
    pub(crate) fn home(&self) -> DeviceKind {
        self.gate.device().unwrap_or(DeviceKind::Cpu)
    }

    /// The name that the user gave it.
    pub fn name(&self) -> &str {
        &self.recipe.name
    }

    /// A hash of its code, if there can be one.
    pub fn revision(&self) -> Option<u64> {
        self.recipe.revision
    }

    pub(crate) fn offer(&self) -> Offer {
        let Recipe { name, strided, .. } = &self.recipe;
        let (template, device) = (Arc::clone(&self.template), self.gate.device());
        Offer { id: self.id, name: Arc::clone(name), device, template, strided: *strided }
    }

    /// The names of its variants, each a candidate of its own; at least one.
    pub(crate) fn variants(&self) -> impl Iterator<Item = String> {
        self.variants.iter().map(|(name, _)| name.clone())
    }

    /// Which inputs of `signature` fill its holes.
    pub(crate) fn wiring(&self, signature: &Signature) -> Wiring {
        let inputs = self.binding(signature).holes.iter().map(|hole| hole.operand).collect();
        Wiring { inputs, ..Wiring::default() }
    }

    /// The condition of its gate that does not hold at these sizes, if any.
    pub(crate) fn refusal(&self, signature: &Signature, sizes: &Sizes) -> Option<String> {
        let binding = self.binding(signature);
        let shape = |(_, ty): (_, &Type)| self.shape_at(&binding, &ty.shape).evaluate(sizes);
        let Some(shapes) = self.template.holes().map(shape).collect::<Option<Vec<_>>>() else {
            return Some("a size is negative".into());
        };
        let operands = binding.holes.iter().zip(&shapes).map(|(hole, shape)| GateOperand {
            dtype: signature.body()[signature.body().inputs()[hole.operand]].ty.dtype,
            shape,
            constant: signature.constant()[hole.operand],
        });
        self.gate.refusal(self.home(), &operands.collect::<Vec<_>>()).map(|c| c.to_string())
    }

    /// The holes and their types, as the kernel sees them.
    pub(crate) fn describe_inputs(&self, signature: &Signature, sizes: &Sizes) -> String {
        let binding = self.binding(signature);
        let holes = self.template.holes().map(|(name, ty)| {
            let shape = self.shape_at(&binding, &ty.shape);
            let shape = shape.evaluate(sizes).map_or(shape, |numbers| numbers[..].into());
            format!("{name}: {}{shape}", ty.dtype)
        });
        holes.collect::<Vec<_>>().join(", ")
    }

    /// Its declared domains, each with the input of `signature` that it is for.
    pub(crate) fn domains(&self, signature: &Signature) -> Vec<(usize, [f64; 2])> {
        let inputs = self.wiring(signature).inputs.into_iter().enumerate();
        let domains = inputs.filter_map(|(hole, input)| {
            let (_, range) = self.recipe.domains.iter().rfind(|(own, _)| *own == hole)?;
            Some((input, [*range.start(), *range.end()]))
        });
        domains.collect()
    }

    /// Builds a variant of its code for `signature`.
    pub(crate) fn compile(
        &self,
        device: &Device,
        signature: &Signature,
        variant: &str,
    ) -> Result<Arc<dyn Compiled>, DeviceError> {
        let unknown = || DeviceError::Compile(format!("there is no variant {variant:?}"));
        let (_, setting) =
            self.variants.iter().find(|(name, _)| name == variant).ok_or_else(unknown)?;
        let terms = self.describe(signature, setting);
        let Body::Code(_, build) = &self.recipe.body else { return Err(unknown()) };
        contain(|| build(&**device.runtime(), &terms)).map_err(DeviceError::Compile)?
    }

    /// Its own pattern as a signature, with constants where its gate asks for them.
    pub(crate) fn own_signature(&self) -> Arc<Signature> {
        let body = self.template.dag().clone();
        let is_constant = |input| self.gate.conditions().contains(&Condition::Constant { input });
        let constant = (0..body.inputs().len()).map(is_constant).collect();
        Signature::new(body, constant, Backing::Generated)
    }

    /// How `signature` fills the pattern.
    pub(crate) fn binding(&self, signature: &Signature) -> Binding {
        Binding::of(&self.template, signature.backing())
            .unwrap_or_else(|| Binding::identity(&self.template))
    }

    pub(crate) fn shape_at(&self, binding: &Binding, shape: &Shape) -> Shape {
        let size = self.template.sized(&binding.sizes);
        shape.iter().map(|dim| dim.substitute(&size)).collect()
    }

    fn describe(&self, signature: &Signature, setting: &[u32]) -> UserRegion {
        let binding = self.binding(signature);
        let input = |(position, ((name, ty), place)): (usize, ((&str, &Type), &Placement))| {
            let Placement { operand, offset, strides } = place.clone();
            let held = &signature.body()[signature.body().inputs()[operand]].ty;
            let (elements, constant) = (held.shape.elements(), signature.constant()[operand]);
            let shape = self.shape_at(&binding, &ty.shape);
            let preparation = self.preparation(position, &shape);
            let buffer = Operand { dtype: held.dtype, elements, constant };
            Port { name: name.into(), buffer, shape, offset, strides, preparation }
        };
        let output = |(name, ty): (&str, &Type)| {
            let shape = self.shape_at(&binding, &ty.shape);
            let buffer = Operand { dtype: ty.dtype, elements: shape.elements(), constant: false };
            let (offset, strides) = (Dim::ZERO, Vec::new());
            Port { name: name.into(), buffer, shape, offset, strides, preparation: None }
        };
        let sizes = self.template.names().iter().cloned().zip(binding.sizes.iter().cloned());
        let tunables = self.recipe.tunables.iter().map(|(name, _)| Arc::clone(name));
        UserRegion {
            sizes: sizes.chain([("axis".into(), binding.axis.into())]).collect(),
            tunables: tunables.zip(setting.iter().copied()).collect(),
            inputs: self.template.holes().zip(&binding.holes).enumerate().map(input).collect(),
            outputs: self.template.outputs().map(output).collect(),
        }
    }

    /// The preparation of an input, which the user's function sees in the pattern's `shape`.
    fn preparation(&self, input: usize, shape: &Shape) -> Option<Preparation> {
        let (_, prepare) = self.recipe.preparations.iter().rfind(|(own, _)| *own == input)?;
        let (prepare, known) = (Arc::clone(prepare), shape.evaluate(&Sizes::default()));
        let repack: Arc<Repack> = Arc::new(move |tensor| {
            let shaped = tensor.reshape(known.as_deref().unwrap_or(tensor.shape()));
            let shaped = shaped.map_err(|error| error.to_string())?;
            contain(|| prepare(&shaped)).map_err(|why| format!("preparing input {input}: {why}"))
        });
        Some(Preparation { layout: format!("adopted/{}/{input}/{shape}", self.id.0), repack })
    }
}

/// The pattern at the first dtype that the gate admits.
fn template_for(recipe: &Recipe) -> Result<Arc<Template>, KernelFault> {
    let is_admitted = |template: &&Arc<Template>| {
        let dtypes: Vec<_> = template.holes().map(|(_, ty)| ty.dtype).collect();
        recipe.gate.conditions().iter().all(|condition| match *condition {
            Condition::DType { input: None, dtype } => dtypes.iter().all(|&own| own == dtype),
            Condition::DType { input: Some(input), dtype } => dtypes.get(input) == Some(&dtype),
            _ => true,
        })
    };
    let problem =
        || format!("its pattern has no form with the dtypes of its gate, {}", recipe.gate);
    let template = recipe.pattern.templates().iter().find(is_admitted);
    template.cloned().ok_or_else(|| KernelFault::Declaration(problem()))
}

/// The form of `graph` that has the holes and outputs of `template`.
fn replacement_for(template: &Template, graph: &Pattern) -> Result<Arc<Template>, KernelFault> {
    let types = |own: &Template| {
        let list = |all: Vec<(&str, &Type)>| {
            Vec::from_iter(all.iter().map(|(_, ty)| ty.to_string())).join(", ")
        };
        format!(
            "the holes {} and the outputs {}",
            list(own.holes().collect()),
            list(own.outputs().collect())
        )
    };
    let (wanted, forms) = (types(template), graph.templates());
    let problem = match forms.iter().find(|own| types(own) == wanted) {
        None => format!("its replacement must have {wanted}, not {}", types(&forms[0])),
        Some(form) if form.dag().has_opaque_ops() => "its replacement has an opaque op".into(),
        Some(form) => match form.names().iter().find(|name| !template.names().contains(name)) {
            Some(name) => {
                format!("its replacement has a dimension {name:?}, and its pattern has none")
            }
            None => return Ok(Arc::clone(form)),
        },
    };
    Err(KernelFault::Declaration(problem))
}

fn validate(recipe: &Recipe, template: &Template) -> Result<(), String> {
    let holes = template.holes().len();
    let named = recipe.domains.iter().map(|(input, _)| *input);
    let settings =
        recipe.tunables.iter().map(|(_, values)| values.len()).fold(1, usize::saturating_mul);
    let is_taken = |position: usize| {
        let name = &recipe.tunables[position].0;
        template.names().contains(name) || recipe.tunables[..position].iter().any(|t| t.0 == *name)
    };
    let is_bounded = |range: &RangeInclusive<f64>| {
        !range.is_empty() && (range.end() - range.start()).is_finite()
    };
    Err(if recipe.name.is_empty() {
        "its name is empty".into()
    } else if let Some(input) =
        named.chain(recipe.preparations.iter().map(|p| p.0)).find(|&i| i >= holes)
    {
        format!("it speaks of input {input}, and its pattern has {holes}")
    } else if let Some((input, range)) = recipe.domains.iter().find(|(_, range)| !is_bounded(range))
    {
        format!("the domain of input {input}, {range:?}, is empty or not finite")
    } else if !(1.0..f64::INFINITY).contains(&recipe.tolerance) {
        format!("its tolerance must be finite and at least 1, not {}", recipe.tolerance)
    } else if recipe.audit == Some(0) {
        "it cannot be audited once in 0 runs".into()
    } else if !(1..=MAX_VARIANTS).contains(&settings) {
        format!("its tunable constants must have 1 to {MAX_VARIANTS} settings, not {settings}")
    } else if let Some(position) = (0..recipe.tunables.len()).find(|&position| is_taken(position)) {
        format!("the name of its tunable constant {:?} is taken", recipe.tunables[position].0)
    } else if matches!(recipe.body, Body::Graph(_))
        && !(recipe.tunables.is_empty() && recipe.preparations.is_empty())
    {
        "a rewrite has no tunable constants, and prepares no input".into()
    } else if recipe.strided
        && (!matches!(recipe.body, Body::Code(DeviceKind::Cpu, _))
            || !recipe.preparations.is_empty())
    {
        "only a CPU kernel that prepares no input can accept strides".into()
    } else {
        return Ok(());
    })
}

fn variants(recipe: &Recipe) -> Vec<(String, Vec<u32>)> {
    let plain = vec![(recipe.name.to_string(), Vec::new())];
    recipe.tunables.iter().fold(plain, |variants, (constant, values)| {
        let extended = |(name, setting): &(String, Vec<u32>), value: u32| {
            (format!("{name}/{constant}={value}"), [&setting[..], &[value]].concat())
        };
        variants.iter().flat_map(|v| values.iter().map(move |&value| extended(v, value))).collect()
    })
}
