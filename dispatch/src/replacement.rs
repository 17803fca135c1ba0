//! Builds a user's kernel. One whose body is another graph becomes that graph's generated kernels.

use std::sync::Arc;

use pleach_fusion::flow::Signature;
use pleach_graph::Sizes;
use pleach_kernel::{Compiled, DeviceError};
use pleach_plan::{Device, RunError};

use crate::{Dispatcher, PlanningError, Subprogram, UserKernel};

impl UserKernel {
    /// Builds a variant for `signature`. It suits `sizes`, and is right at any others.
    pub(crate) fn build(
        &self,
        dispatcher: &Arc<Dispatcher>,
        device: &Device,
        signature: &Signature,
        variant: &str,
        sizes: &Sizes,
    ) -> Result<Arc<dyn Compiled>, DeviceError> {
        let Some(replacement) = &self.replacement else {
            return self.compile(device, signature, variant);
        };
        let sizes_here = self.binding(signature).sizes;
        let dag = replacement.dag().substitute(&self.template.sized(&sizes_here))?;
        let subprogram = Subprogram::new(dispatcher, &dag, device, sizes);
        let subprogram = subprogram.map_err(|error| match error {
            PlanningError::Run(RunError::Device(error)) => error,
            other => DeviceError::Unsupported(other.to_string()),
        })?;
        let idle = || DeviceError::Unsupported("an output of its replacement takes no work".into());
        Ok(Arc::new(subprogram.plan().as_one_kernel().ok_or_else(idle)?))
    }
}
