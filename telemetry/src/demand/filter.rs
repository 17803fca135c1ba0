use std::time::{Duration, SystemTime};

use crate::Record;

/// Chooses records by time, label and device. A new one passes everything.
///
/// Other writers' records have no time or label, so they fail those conditions.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Filter {
    since: Option<SystemTime>,
    until: Option<SystemTime>,
    label: Option<String>,
    device: Option<String>,
}

impl Filter {
    /// A filter without conditions.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only records flushed at or after `time`. Their stamps are whole milliseconds.
    pub fn since(self, time: SystemTime) -> Self {
        Self { since: Some(time), ..self }
    }

    /// Only records flushed before `time`.
    pub fn until(self, time: SystemTime) -> Self {
        Self { until: Some(time), ..self }
    }

    /// Only records of programs with exactly this label.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: Some(label.into()), ..self }
    }

    /// Only records from one kind of device, in any letter case: `cpu`, `wgpu` for all others, a
    /// back end such as `vulkan`, or part of the hardware's name such as `h100`.
    pub fn device(self, device: impl AsRef<str>) -> Self {
        Self { device: Some(device.as_ref().to_lowercase()), ..self }
    }

    /// Whether `record` meets every condition.
    pub fn matches(&self, record: &Record) -> bool {
        let details = record.details.as_ref();
        let time = || SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(details?.time_ms));
        self.since.is_none_or(|since| time().is_some_and(|time| time >= since))
            && self.until.is_none_or(|until| time().is_some_and(|time| time < until))
            && (self.label.is_none() || details.is_some_and(|details| details.label == self.label))
            && self.device.as_deref().is_none_or(|device| ran_on(record, device))
    }
}

fn ran_on(record: &Record, device: &str) -> bool {
    let backend = &record.implementation.backend;
    let name = record.hardware.as_ref().map(|hardware| &hardware.hardware_sku);
    match device {
        "cpu" => backend == "Cpu",
        "wgpu" => backend != "Cpu",
        _ => {
            backend.eq_ignore_ascii_case(device)
                || name.is_some_and(|name| name.to_lowercase().contains(device))
        }
    }
}
