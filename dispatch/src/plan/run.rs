//! What sets one run of a plan apart from another, besides its inputs.

use std::any::Any;
use std::sync::Arc;

use pleach_graph::Sizes;
use pleach_kernel::{Buffer, DeviceError};

use super::Spares;
use crate::table::Entry;
use crate::{Device, DeviceTensor, Error};

pub(crate) struct Run<'a> {
    pub(crate) sizes: &'a Sizes,
    pub(crate) issue: Issue<'a>,
    /// The caller's buffers, each with the port whose value it is for.
    pub(crate) destinations: &'a [(usize, DeviceTensor)],
    pub(crate) spares: Option<&'a mut Spares>,
    /// Whether the old values of overwritten state are given up.
    pub(crate) may_overwrite: bool,
    /// Set once one of them may have changed.
    pub(crate) has_overwritten: bool,
}

/// When launches reach their device.
pub(crate) enum Issue<'a> {
    Now,
    /// By the workspace's next flush. Until then every input and result must be kept.
    Deferred,
    /// When the application submits this command encoder.
    Recorded(&'a mut dyn Any),
}

impl<'a> Run<'a> {
    /// A run that is issued at once, leaves its inputs alone and gives its results new buffers.
    pub(crate) fn new(sizes: &'a Sizes) -> Self {
        Self {
            sizes,
            issue: Issue::Now,
            destinations: &[],
            spares: None,
            may_overwrite: false,
            has_overwritten: false,
        }
    }

    /// Where `device` is to write the value of `port`.
    pub(super) fn buffer_for(
        &mut self,
        port: usize,
        device: &Device,
        bytes: usize,
    ) -> Result<Buffer, DeviceError> {
        let mut given = self.destinations.iter();
        let given = given.find(|(own, tensor)| *own == port && tensor.device() == device);
        let given = given.map(|(_, tensor)| tensor.buffer.clone());
        let kept = given.or_else(|| self.spares.as_mut()?.take(device, bytes));
        kept.map_or_else(|| device.runtime().allocate(bytes), Ok)
    }
}

/// Why a run stopped.
pub(crate) enum Failure {
    Error(Error),
    /// An adopted kernel failed; another arm may do better.
    Kernel {
        entry: Arc<Entry>,
        cause: String,
    },
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Error(error.into())
    }
}
