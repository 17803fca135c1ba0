//! Shapes, and the types of graph values.

use std::fmt;
use std::ops::Deref;

use smallvec::SmallVec;

use crate::{DType, Dim, GraphError, Sizes};

/// The most axes that a value may have.
pub const MAX_RANK: usize = 16;

/// The most elements that a value may have. Far beyond any memory, and far from overflowing.
pub const MAX_ELEMENTS: i64 = 1 << 48;

/// The most terms in the product of a shape's sizes. Each axis such as `n + 1` doubles them.
const MAX_PRODUCT_TERMS: usize = 4096;

/// The sizes of a value's axes, outermost first. See [`shape!`](crate::shape!).
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Shape(SmallVec<[Dim; 4]>);

/// Makes a [`Shape`] from numbers, names and [`Dim`]s: `shape!["batch", 768]`.
#[macro_export]
macro_rules! shape {
    ($($dim:expr),* $(,)?) => {
        $crate::Shape::from([$($crate::Dim::from($dim)),*] as [$crate::Dim; _])
    };
}

impl Shape {
    /// The number of elements.
    pub fn elements(&self) -> Dim {
        self.iter().product()
    }

    /// Checks that [`elements`](Self::elements) can be worked out.
    pub(crate) fn check_product(&self) -> Result<(), String> {
        let terms = self.iter().map(Dim::term_count).fold(1, usize::saturating_mul);
        require!(
            terms <= MAX_PRODUCT_TERMS,
            "the sizes of {self} multiply out past the limit of {MAX_PRODUCT_TERMS} terms"
        );
        Ok(())
    }

    /// The sizes as numbers, if `sizes` gives every name and none comes out negative.
    #[doc(hidden)]
    pub fn evaluate(&self, sizes: &Sizes) -> Option<SmallVec<[usize; 6]>> {
        self.iter().map(|dim| usize::try_from(dim.evaluate(sizes)?).ok()).collect()
    }

    /// The shape that the two broadcast to, as in NumPy. A name never stands for a broadcast 1.
    pub fn broadcast(&self, other: &Self) -> Option<Self> {
        let (long, short) = if self.len() < other.len() { (other, self) } else { (self, other) };
        let mut result = long.clone();
        for (kept, dim) in result.0.iter_mut().rev().zip(short.iter().rev()) {
            if *kept == Dim::ONE {
                *kept = dim.clone();
            } else if kept != dim && *dim != Dim::ONE {
                return None;
            }
        }
        Some(result)
    }

    /// The shape with `axis` replaced by `dims`, of which there may be none or several. If there is
    /// no such axis, as in the scalar that a failed builder call gives, they come last.
    pub fn with_axis(&self, axis: usize, dims: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        let (before, after) = (self.iter().take(axis), self.iter().skip(axis).skip(1));
        before.cloned().chain(dims.into_iter().map(Into::into)).chain(after.cloned()).collect()
    }
}

impl Sizes {
    /// What `dim` comes to. A name without a value, or a negative size, is an error.
    #[doc(hidden)]
    pub fn size(&self, dim: &Dim) -> Result<usize, GraphError> {
        let size = dim.evaluate(self).and_then(|size| usize::try_from(size).ok());
        size.ok_or_else(|| self.lack(dim))
    }

    /// The error for a `dim` that they give no size.
    pub(crate) fn lack(&self, dim: &Dim) -> GraphError {
        GraphError::NoSize { dim: dim.to_string(), sizes: self.to_string() }
    }

    /// The [size](Self::size) of each axis.
    #[doc(hidden)]
    pub fn shape(&self, shape: &[Dim]) -> Result<SmallVec<[usize; 6]>, GraphError> {
        shape.iter().map(|dim| self.size(dim)).collect()
    }
}

impl Deref for Shape {
    type Target = [Dim];

    fn deref(&self) -> &[Dim] {
        &self.0
    }
}

impl<D: Into<Dim>> FromIterator<D> for Shape {
    fn from_iter<I: IntoIterator<Item = D>>(dims: I) -> Self {
        Self(dims.into_iter().map(Into::into).collect())
    }
}

impl<D: Into<Dim>, const N: usize> From<[D; N]> for Shape {
    fn from(dims: [D; N]) -> Self {
        dims.into_iter().collect()
    }
}

impl<D: Into<Dim> + Clone> From<&[D]> for Shape {
    fn from(dims: &[D]) -> Self {
        dims.iter().cloned().collect()
    }
}

impl<D: Into<Dim>> From<Vec<D>> for Shape {
    fn from(dims: Vec<D>) -> Self {
        dims.into_iter().collect()
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &self[..])
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A value's dtype and shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// The type of its elements.
    pub dtype: DType,
    /// The sizes of its axes.
    pub shape: Shape,
}

impl Type {
    /// The type with this dtype and shape.
    pub fn new(dtype: DType, shape: impl Into<Shape>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// The bytes that a value of this type takes.
    pub fn bytes(&self) -> Dim {
        self.shape.elements() * self.dtype.size()
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}
