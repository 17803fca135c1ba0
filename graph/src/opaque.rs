//! Ops that the user defines, for work that the primitives cannot express.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::{Tensor, Type};

type ShapeRule = dyn Fn(&[Type]) -> Result<Type, String> + Send + Sync;
type Reference = dyn Fn(&[Tensor]) -> Result<Tensor, String> + Send + Sync;

/// An op of the user's own: a name, a shape rule and a reference function.
///
/// The name identifies it, in patterns, caches and feeds. The reference function runs on the host
/// until a faster kernel is adopted for the op, and is what such kernels are checked against.
///
/// ```
/// # use pleach_graph::{DType, Graph, Opaque, Tensor};
/// let sort = Opaque::new("sort", |types| Ok(types[0].clone()), |operands| {
///     let mut elements = operands[0].as_slice::<f32>().map_err(|e| e.to_string())?.to_vec();
///     elements.sort_by(f32::total_cmp);
///     Ok(elements.into())
/// });
/// let g = Graph::new();
/// g.output("median", g.opaque(&sort, &[g.input("x", DType::F32, [9])]).slice(0, 4, 1));
/// assert_eq!(g.check(), Ok(()));
/// ```
#[derive(Clone)]
pub struct Opaque {
    name: Arc<str>,
    shape_rule: Arc<ShapeRule>,
    reference: Arc<Reference>,
}

impl Opaque {
    /// An op whose result has the type that `shape_rule` gives and the value that `reference` gives.
    pub fn new(
        name: &str,
        shape_rule: impl Fn(&[Type]) -> Result<Type, String> + Send + Sync + 'static,
        reference: impl Fn(&[Tensor]) -> Result<Tensor, String> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), shape_rule: Arc::new(shape_rule), reference: Arc::new(reference) }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its result for operands of these types.
    pub fn result_type(&self, operands: &[Type]) -> Result<Type, String> {
        (self.shape_rule)(operands)
    }

    /// Runs the reference function.
    pub fn evaluate(&self, operands: &[Tensor]) -> Result<Tensor, String> {
        (self.reference)(operands)
    }
}

impl PartialEq for Opaque {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Opaque {}

impl Hash for Opaque {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for Opaque {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Opaque").field(&self.name).finish()
    }
}
