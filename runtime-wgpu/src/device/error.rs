//! Why a GPU did not start.

use super::selector::Api;

/// Why a GPU did not start.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GpuError {
    /// A setting is malformed, or contradicts another.
    #[error("{setting} is `{value}`, but must be {expected}")]
    #[non_exhaustive]
    InvalidConfiguration {
        /// The option or environment variable.
        setting: &'static str,
        /// What it was set to.
        value: String,
        /// What it takes.
        expected: String,
    },
    /// The chosen graphics API has no driver here.
    #[error("the graphics API {0} is not available on this machine")]
    ApiUnavailable(Api),
    /// No adapter matches the selector.
    #[error("{}", no_adapter(.selector.as_deref(), .available))]
    #[non_exhaustive]
    NoSuchAdapter {
        /// The selector, if there was one.
        selector: Option<String>,
        /// The selector and name of each adapter that there is.
        available: Vec<String>,
    },
    /// The adapter did not open, cannot run compute shaders, or has a driver that computes wrongly.
    #[error("{adapter} cannot be used: {cause}")]
    #[non_exhaustive]
    DeviceRefused {
        /// Its name.
        adapter: String,
        /// Why not.
        cause: String,
    },
}

pleach_graph::debug_as_display!(GpuError);

fn no_adapter(selector: Option<&str>, available: &[String]) -> String {
    match (selector, available) {
        (Some(selector), [_, ..]) => {
            format!("no adapter matches `{selector}`; there are: {}", available.join(", "))
        }
        _ => "this machine has no GPU adapter".to_owned(),
    }
}
