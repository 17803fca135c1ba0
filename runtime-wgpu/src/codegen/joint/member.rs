//! The launches that can be joined.

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Form, Inst, Kernel, Role, Schedule};

use crate::codegen::contraction::{self, ThinProduct};
use crate::codegen::wgsl::Prepared;
use crate::codegen::{Capabilities, chain};

/// With more workgroups, a product takes so long that one more dispatch does not matter.
const MAX_GROUPS: i64 = 4096;

/// A launch of one pass, in a form that can be written again as a part of another.
#[derive(Clone)]
pub(crate) enum Member {
    /// A map-reduce or a slice update.
    Plain(Kernel),
    /// With the input of the launch that each of its kernel's is.
    Thin(ThinProduct, Vec<usize>),
}

impl Member {
    /// `kernel`, whose launch follows `schedule`.
    pub fn of(kernel: &Kernel, schedule: &Schedule, caps: &Capabilities) -> Option<Self> {
        match kernel.form {
            Form::MapReduce | Form::Serial if kernel.axes_of(Role::Serial).is_empty() => {
                Some(Self::Plain(kernel.clone()))
            }
            Form::Contraction { .. } => {
                let (product, inputs) = contraction::as_thin(kernel, schedule.parameters().ok()?)?;
                Some(Self::Thin(product.for_threads(caps.threads()), inputs))
            }
            _ => None,
        }
    }

    pub fn kernel(&self) -> &Kernel {
        match self {
            Self::Plain(kernel) => kernel,
            Self::Thin(product, _) => &product.kernel,
        }
    }

    pub fn is_product(&self) -> bool {
        matches!(self, Self::Thin(..))
    }

    /// What its time grows with: a product's workgroups, or another kernel's positions.
    pub fn size(&self) -> Dim {
        match self {
            Self::Plain(kernel) => chain::positions(kernel),
            Self::Thin(product, _) => product.groups(),
        }
    }

    /// Whether a dispatch of its own would be much of its time.
    pub fn is_brief(&self, sizes: &Sizes) -> bool {
        match self {
            Self::Plain(kernel) => chain::is_tiny(kernel, sizes),
            Self::Thin(..) => self.size().evaluate(sizes).is_some_and(|size| size <= MAX_GROUPS),
        }
    }

    /// The operations that it costs a workgroup as a prologue. It can be one if all that it does is
    /// to fill its outputs, in whole words.
    pub fn as_prologue(&self, sizes: &Sizes, caps: &Capabilities) -> Option<f64> {
        let kernel = self.kernel();
        let only_fills = kernel.form == Form::MapReduce
            && kernel.fault_output.is_none()
            && kernel.outputs.iter().all(|output| output.bytes().is_multiple_of(4));
        let expanded = only_fills.then(|| Prepared::new(kernel.clone(), caps).kernel)?;
        // What a whole row shares, each of its threads computes.
        let counts = expanded.operations(sizes).ok()?.into_iter().filter(|&count| count > 0.0);
        Some(counts.map(|count| count.max(caps.threads().into())).sum())
    }

    /// Whether a thread with the same schedule as in `leader` reads only what it has itself stored
    /// there. `stored` gives the output of the leader that an input of this launch is, if any.
    pub fn can_follow(&self, leader: &Self, stored: impl Fn(usize) -> Option<usize>) -> bool {
        let (Self::Thin(own, inputs), Self::Thin(leader, _)) = (self, leader) else { return false };
        let kernel = &own.kernel;
        let factors = kernel.body.needed_by(kernel.form.values(), |_| false);
        let is_in_step = |(value, inst): (_, &Inst)| match inst {
            Inst::Load { input, index, .. } if let Some(output) = stored(inputs[*input]) => {
                let mut stores = leader.stores().iter();
                stores.any(|store| store.output == output && store.index == *index)
                    && leader.kernel.outputs[output].dtype == kernel.inputs[*input].dtype
                    && index.values().is_empty()
                    && !factors.contains(&value)
            }
            _ => true,
        };
        own.has_results_of(leader) && kernel.body.iter().all(is_in_step)
    }
}
