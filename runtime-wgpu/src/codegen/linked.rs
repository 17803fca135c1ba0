//! Whole shaders, and all that a device must know to launch them.

use pleach_graph::Dim;
use pleach_kernel::{Preparation, Slot};

/// Shaders that run in order, each seeing what those before it wrote.
pub(crate) struct LinkedProgram {
    pub shaders: Vec<LinkedShader>,
    /// The bytes of each scratch buffer.
    pub scratch: Vec<Dim>,
    /// The constant inputs that it reads in a layout of its own.
    pub preparations: Vec<(usize, Preparation)>,
}

/// One dispatch.
pub(crate) struct LinkedShader {
    pub source: String,
    pub entry_point: String,
    /// Whether this crate wrote it. Only then does it run without checks.
    pub is_generated: bool,
    pub bindings: Vec<Binding>,
    /// The number of a uniform binding, and the `u32`s that it holds.
    pub arguments: Option<(u32, Vec<Dim>)>,
    pub grid: Grid,
}

impl LinkedShader {
    /// One workgroup of this crate's `source`, whose only binding is the first output.
    pub fn with_one_output(source: String) -> Self {
        let (slot, bytes) = (Slot::Output(0), Dim::ZERO);
        Self {
            source,
            entry_point: "main".to_owned(),
            is_generated: true,
            bindings: vec![Binding {
                number: 0,
                slot,
                offset: 0,
                bytes,
                writable: true,
                exact: false,
            }],
            arguments: None,
            grid: Grid::Linear(Dim::ONE),
        }
    }
}

/// A storage binding of group 0.
pub(crate) struct Binding {
    pub number: u32,
    pub slot: Slot,
    /// Where in the buffer it starts.
    pub offset: u64,
    /// The size that the buffer must have.
    pub bytes: Dim,
    pub writable: bool,
    /// Whether it must show all of `bytes`, rounded up to a word, and no more. Users' do.
    pub exact: bool,
}

/// The workgroups of a dispatch.
pub(crate) enum Grid {
    /// At least so many, over the first two dimensions.
    Linear(Dim),
    Exact([Dim; 3]),
}
