//! Where nodes were written, for errors and reports.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use crate::DeviceKind;

/// Where a node was written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nowhere that the user would know.
    #[default]
    Unknown,
    /// At a call in Rust source.
    Source(&'static Location<'static>),
    /// At a place in a file, such as `line 3` or `node "layer.0/MatMul"`.
    Described(Arc<str>),
    /// At that place, and with the wish that it run on this kind of device. Being part of the origin,
    /// the wish passes to whatever a rewrite puts in the node's place.
    #[doc(hidden)]
    Pinned(DeviceKind, Arc<Self>),
}

impl Origin {
    /// The kind of device that the node must run on.
    #[doc(hidden)]
    pub fn pin(&self) -> Option<DeviceKind> {
        if let Self::Pinned(device, _) = self { Some(*device) } else { None }
    }

    pub(crate) fn as_suffix(&self) -> String {
        if *self == Self::Unknown { String::new() } else { format!(" at {self}") }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown => f.write_str("an unknown place"),
            Self::Source(location) => write!(f, "{}:{}", location.file(), location.line()),
            Self::Described(place) => f.write_str(place),
            Self::Pinned(_, origin) => origin.fmt(f),
        }
    }
}
