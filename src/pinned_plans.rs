//! Pinned plans, as users hold them.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use pleach_dispatch::PinnedFile;

use crate::Error;

/// The choices of a program's plans: a device, an arm and a schedule everywhere. They hold no
/// weights and no code.
///
/// [`Program::pin_plans`](crate::Program::pin_plans) gives them, and
/// [`ProgramOptions::pinned_plans`](crate::ProgramOptions::pinned_plans) takes them. Store them
/// with `to_string`, and read them back with `parse`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PinnedPlans(pub(crate) Arc<PinnedFile>);

impl FromStr for PinnedPlans {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Ok(Self(Arc::new(text.parse()?)))
    }
}

impl fmt::Display for PinnedPlans {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
