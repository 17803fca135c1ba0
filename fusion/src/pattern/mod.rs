//! Patterns: graphs with holes, and the places in a program that they match.
//!
//! A pattern's inputs are its *holes*. Their shapes are a promise to the kernel: whatever the ranks
//! at a *site*, the kernel sees operands of the pattern's shapes, with a value for each name in
//! them. A [`Pattern`] may stand for several dtypes; a [`Template`] is the pattern at one.
//!
//! Matching has three steps. [`index`] finds the nodes at which a template is worth trying,
//! [`search`] pairs its nodes with the site's, and [`shapes`] gives its names their values.

mod binding;
mod index;
mod scalars;
mod search;
mod shapes;
mod strides;
mod template;
mod terms;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use pleach_graph::{DType, Dag, Graph, GraphError, ParseError, Shape, Value, shape};

pub use self::binding::{Binding, Placement};
pub(crate) use self::index::Index;
pub use self::search::NearMiss;
pub(crate) use self::search::{Match, Subject};
pub(crate) use self::strides::{contiguous, in_place};
pub use self::template::Template;

/// The most nodes in a pattern. Each step of the matcher's search copies a table of this size.
const MAX_PATTERN_NODES: usize = 1024;

/// What a kernel computes: a graph whose inputs are holes.
///
/// Axes count from the end. The first axis of a hole stands for all of a site's leading axes, so
/// `[rows, columns]` fits any rank. A hole with no axes captures a scalar, such as an epsilon.
///
/// ```
/// # use pleach_fusion::Pattern;
/// # use pleach_graph::shape;
/// let shapes = [shape!["m", "k"], shape!["k", "n"], shape!["n"]];
/// let dense = Pattern::shaped(shapes, |[x, weights, bias]| [(x.matmul(weights) + bias).relu()])?;
/// assert_eq!(dense.dimensions().len(), 3);
/// # Ok::<(), pleach_fusion::PatternError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pattern {
    /// One for each dtype that it can be built at; the one for `f32`, or the only one, first.
    templates: Vec<Arc<Template>>,
}

/// A graph cannot serve as a pattern.
#[derive(Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum PatternError {
    /// An op does not accept its operands.
    #[error("the pattern is malformed: {0}")]
    Graph(#[from] GraphError),
    /// Its text cannot be read.
    #[error("the pattern cannot be read: {0}")]
    Parse(#[from] ParseError),
    /// No output depends on this hole, so no site could say what fills it.
    #[error("the pattern never uses its hole {0:?}")]
    UnusedHole(String),
    /// This output is a hole, a constant or another output.
    #[error(
        "the pattern's output {0:?} computes nothing of its own; to pass a hole on, write `x * 1`"
    )]
    IdleOutput(String),
    /// No value has an axis of exactly this size.
    #[error("no axis of the pattern has the size {0:?}, so no site could give it a value")]
    UnboundDimension(String),
    /// It has state, or Branch or Fused nodes.
    #[error("a pattern may hold only primitives, and no state")]
    NotPrimitives,
    /// It has this many nodes.
    #[error("the pattern has {0} nodes, and the limit is {MAX_PATTERN_NODES}")]
    TooLarge(usize),
}

pleach_graph::debug_as_display!(PatternError);

impl Pattern {
    /// The pattern that `build` makes of holes which all have one dtype and the shape
    /// `[rows, columns]`.
    pub fn new<const HOLES: usize>(
        build: impl for<'g> Fn([Value<'g>; HOLES]) -> Value<'g>,
    ) -> Result<Self, PatternError> {
        Self::shaped(std::array::from_fn(|_| shape!["rows", "columns"]), |holes| [build(holes)])
    }

    /// The pattern whose outputs `build` makes of holes which have one dtype and these shapes.
    /// The holes are called `in0, in1, ...` and the outputs `out0, out1, ...`.
    pub fn shaped<const HOLES: usize, const OUTPUTS: usize>(
        shapes: [Shape; HOLES],
        build: impl for<'g> Fn([Value<'g>; HOLES]) -> [Value<'g>; OUTPUTS],
    ) -> Result<Self, PatternError> {
        let at = |&dtype: &DType| {
            let graph = Graph::new();
            let hole = |i: usize| graph.input(&format!("in{i}"), dtype, shapes[i].clone());
            for (position, output) in build(std::array::from_fn(hole)).into_iter().enumerate() {
                graph.output(&format!("out{position}"), output);
            }
            Template::new(&graph.finish()?).map(Arc::new)
        };
        let tried: Vec<_> = DType::ALL.iter().map(at).collect();
        let templates: Vec<_> = tried.iter().flatten().cloned().collect();
        match &tried[0] {
            Err(error) if templates.is_empty() => Err(error.clone()),
            _ => Ok(Self { templates }),
        }
    }

    /// The pattern whose holes are the inputs of `graph`, with their names, dtypes and shapes.
    pub fn from_graph(graph: &Graph) -> Result<Self, PatternError> {
        Self::from_dag(&graph.finish()?)
    }

    fn from_dag(dag: &Dag) -> Result<Self, PatternError> {
        Ok(Self { templates: vec![Arc::new(Template::new(dag)?)] })
    }

    /// The names of its dimensions.
    pub fn dimensions(&self) -> impl ExactSizeIterator<Item = &str> {
        self.templates[0].names().iter().map(AsRef::as_ref)
    }

    /// The pattern at each dtype that it stands for, `f32` first. There is at least one.
    #[doc(hidden)]
    pub fn templates(&self) -> &[Arc<Template>] {
        &self.templates
    }
}

impl FromStr for Pattern {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        Self::from_dag(&text.parse()?)
    }
}

/// The text form, at `f32` if it stands for several dtypes.
impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.templates[0].dag().fmt(f)
    }
}
