//! Ops that the user defines, for work that the primitives cannot express.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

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

    /// An op with several results, as one op for each. They are called `NAME.0`, `NAME.1` and so on.
    ///
    /// Applied to the same operands, they share one call of `reference`.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph, Opaque, Tensor};
    /// let split = Opaque::several("split", |types| Ok([types[0].clone(), types[0].clone()]), |x| {
    ///     let x = x[0].as_slice::<f32>().map_err(|e| e.to_string())?;
    ///     Ok([f32::trunc, f32::fract].map(|part| Tensor::from_fn(&[x.len()], |i| part(x[i]))))
    /// });
    /// let g = Graph::new();
    /// let x = g.input("x", DType::F32, [9]);
    /// let [whole, fraction] = split.map(|op| g.opaque(&op, &[x]));
    /// ```
    pub fn several<const N: usize>(
        name: &str,
        shape_rule: impl Fn(&[Type]) -> Result<[Type; N], String> + Send + Sync + 'static,
        reference: impl Fn(&[Tensor]) -> Result<[Tensor; N], String> + Send + Sync + 'static,
    ) -> [Self; N] {
        let shared = Arc::new((shape_rule, reference, Unclaimed::default()));
        std::array::from_fn(|position| {
            let (own, shared) = (Arc::clone(&shared), Arc::clone(&shared));
            Self::new(
                &format!("{name}.{position}"),
                move |types| Ok(own.0(types)?[position].clone()),
                move |operands| {
                    let (_, reference, unclaimed) = &*shared;
                    unclaimed.claim(operands, position, || reference(operands).map(Vec::from))
                },
            )
        })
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

/// The operands of the latest call of an op with several results, and the results not yet asked for.
#[derive(Default)]
struct Unclaimed(Mutex<(Vec<Tensor>, Vec<Option<Tensor>>)>);

impl Unclaimed {
    /// The result at `position` for `operands`, from the latest call or else from a new `call`.
    fn claim(
        &self,
        operands: &[Tensor],
        position: usize,
        call: impl FnOnce() -> Result<Vec<Tensor>, String>,
    ) -> Result<Tensor, String> {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut latest, mut results) = std::mem::take(&mut *lock());
        if results.get(position).is_none_or(Option::is_none) || latest != operands {
            (latest, results) = (operands.to_vec(), call()?.into_iter().map(Some).collect());
        }
        let result = results[position].take().expect("it was there, or has been made");
        if results.iter().any(Option::is_some) {
            *lock() = (latest, results);
        }
        Ok(result)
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
