//! What is done about a run that failed.

use std::convert::Infallible;
use std::sync::Arc;

use pleach_dispatch::Rewrite;
use pleach_kernel::DeviceError;
use pleach_plan::{BadIndex, Data, RunError};

use super::{Bucket, Planner, Request};
use crate::diagnosis::Indices;
use crate::{DeviceKind, Error, Placement};

impl Planner {
    /// `Ok` if another plan may succeed with `request`, as it is left, where that of `bucket` met
    /// `error` on `inputs`. Otherwise, the error for the user.
    pub(crate) fn recover<'a>(
        &self,
        bucket: &Bucket,
        request: &mut Request,
        inputs: impl Iterator<Item = &'a Data>,
        error: RunError,
    ) -> Result<(), Error> {
        let uses_gpu = || !bucket.plan().devices().all(|device| device.is_cpu());
        match &error {
            RunError::Kernel { backing, cause, .. } => {
                let entry = bucket.rewrite.entry(backing).ok_or_else(|| error.clone())?;
                self.shared.dispatcher.quarantine(entry, cause);
                Ok(())
            }
            RunError::BadIndex(BadIndex { index: None, .. }) => {
                let indices = self.indices().ok_or_else(|| error.clone())?;
                let Ok(diagnosis) = indices.diagnosis(inputs, &request.sizes, Ok::<_, Infallible>);
                Err((diagnosis.find)().map_or(error, RunError::BadIndex).into())
            }
            RunError::Declined => {
                request.avoids_guards = true;
                let why = "an input is outside the domain of one of their kernels, or a bad index";
                self.check_offered(request).map_err(|_| Error::PinnedPlans(why.into()))
            }
            _ if self.cpu_may_do(&bucket.rewrite, request, &error) && uses_gpu() => {
                request.avoids_gpus = true;
                self.check_offered(request).map_err(|_| error.into())
            }
            _ => Err(error.into()),
        }
    }

    /// Whether `error` may be a GPU's limit, and the CPU may take over.
    pub(super) fn cpu_may_do(
        &self,
        rewrite: &Rewrite,
        request: &Request,
        error: &RunError,
    ) -> bool {
        use DeviceError::{OutOfMemory, Unsupported};
        matches!(error, RunError::Device(OutOfMemory { .. } | Unsupported(_)))
            && self.compiler.settings.placement == Placement::Auto
            && !request.avoids_gpus
            && rewrite.regions.iter().all(|own| own.device_constraint != Some(DeviceKind::Wgpu))
    }

    /// What finds the graph's bad indices.
    pub(crate) fn indices(&self) -> Option<&Arc<Indices>> {
        let of_source = || Indices::of(&self.source, &self.shared.dispatcher).ok().map(Arc::new);
        self.indices.get_or_init(of_source).as_ref()
    }
}
