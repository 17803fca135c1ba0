//! One way to run a kernel.

use std::any::Any;
use std::sync::Arc;

use crate::DeviceError;

/// One way to run a kernel: parameters that only its runtime understands, and a label for them.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// The label, such as `jit/row/a1/x4`. Caches and pinned plans keep it, and find the schedule
    /// again among those on offer. Nothing decodes it.
    pub name: String,
    /// Schedules that differ only in parameters share a group, which the tuner may give up on.
    pub group: String,
    /// Whether it is the plain fallback, the use of which is a miss.
    pub generic: bool,
    /// What its runtime needs to compile it.
    pub parameters: Arc<dyn Any + Send + Sync>,
}

impl Schedule {
    /// A schedule with `parameters` of a runtime's own type.
    pub fn new(
        name: impl Into<String>,
        group: impl Into<String>,
        parameters: impl Any + Send + Sync,
    ) -> Self {
        let (name, group) = (name.into(), group.into());
        Self { name, group, generic: false, parameters: Arc::new(parameters) }
    }

    /// A schedule with no parameters, in a group of its own.
    pub fn named(name: impl Into<String>) -> Self {
        let name = name.into();
        Self::new(name.clone(), name, ())
    }

    /// The plain fallback, which every runtime has for every kernel.
    pub fn generic() -> Self {
        Self { generic: true, ..Self::named("generic") }
    }

    /// Its parameters, unless they are another runtime's.
    pub fn parameters<T: Any>(&self) -> Result<&T, DeviceError> {
        self.parameters.downcast_ref().ok_or_else(|| self.misfit())
    }

    /// The error for a kernel that it was not offered for.
    pub fn misfit(&self) -> DeviceError {
        DeviceError::Compile(format!("`{}` is not a schedule for this kernel", self.name))
    }
}
