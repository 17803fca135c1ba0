//! The tuner: checks and times the candidates for one signature on one device.

mod explore;
mod race;
mod trial;

pub(crate) use explore::explore;
pub(crate) use race::{Course, race};
pub(crate) use trial::Trial;
