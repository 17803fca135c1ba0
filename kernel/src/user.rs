//! What either runtime is told in order to build a user's kernel for one region.

use std::sync::Arc;

use pleach_graph::{Dim, Shape, Tensor};

use crate::Operand;

/// A user's kernel for one region. Its dimensions are in terms of the region's names.
#[derive(Clone)]
pub struct UserRegion {
    /// The values of the pattern's dimensions, by the pattern's names.
    pub sizes: Vec<(Arc<str>, Dim)>,
    /// The setting of each tunable constant.
    pub tunables: Vec<(Arc<str>, u32)>,
    /// One for each hole of the pattern.
    pub inputs: Vec<Port>,
    /// One for each output of the pattern.
    pub outputs: Vec<Port>,
}

/// An input or output of a user's kernel.
#[derive(Clone)]
pub struct Port {
    /// Its name in the pattern.
    pub name: Arc<str>,
    /// The buffer that holds it.
    pub buffer: Operand,
    /// Its shape, with the pattern's rank.
    pub shape: Shape,
    /// The position of its first element in the buffer.
    pub offset: Dim,
    /// The distance between neighbours along each axis.
    pub strides: Vec<Dim>,
    /// How it is repacked, if it is a constant that the kernel prepares.
    pub preparation: Option<Preparation>,
}

/// Repacks a constant, or says why it could not.
pub type Repack = dyn Fn(&Tensor) -> Result<Tensor, String> + Send + Sync;

/// The user's repacking of a constant input.
#[derive(Clone)]
pub struct Preparation {
    /// The name of the layout, as for [`Compiled::packing`](crate::Compiled::packing).
    pub layout: String,
    /// The function that makes it.
    pub repack: Arc<Repack>,
}

impl UserRegion {
    /// The value of one of the pattern's dimensions, or of a tunable constant.
    pub fn value(&self, name: &str) -> Option<Dim> {
        let tunables = self.tunables.iter().map(|(name, value)| (name, i64::from(*value).into()));
        let mut values = self.sizes.iter().map(|(name, dim)| (name, dim.clone())).chain(tunables);
        values.find_map(|(own, value)| (**own == *name).then_some(value))
    }
}
