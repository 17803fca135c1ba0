//! The capability matrix as it is stored, in `devices-v1.json` in a cache folder.

use std::io;
use std::path::Path;

use pleach_kernel::{DeviceInfo, Rates, replace_file};
use serde::{Deserialize, Serialize};

const FILE: &str = "devices-v1.json";

/// What marks the times that this build stores, so that a release build does not take them for its own.
pub(crate) const BUILD: &str =
    if cfg!(any(unoptimised, debug_assertions)) { ", unoptimised" } else { "" };

/// The selector that stands for the processor.
pub(crate) const CPU: &str = "cpu";

/// One device, as one graphics API reaches it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Capability {
    /// The processor's or adapter's name.
    pub name: String,
    /// `cpu`, or the kind of adapter: `discrete`, `integrated`, `virtual`, `other` or `software`.
    pub kind: String,
    /// `cpu`, or what selects this adapter, such as `discrete:0@vulkan`.
    pub selector: String,
    /// The driver and its version.
    pub driver: String,
    /// What was measured, unless the probe failed.
    pub figures: Option<Figures>,
    /// Why the probe failed, if it did.
    pub problem: Option<String>,
    /// The geometric mean of its matrix rate and memory bandwidth, over that of the fastest device.
    pub score: Option<f64>,
}

/// What a probe measured, with Pleach's own kernels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Figures {
    /// The `f32` matrix product, in billions of operations a second.
    pub gflops: f64,
    /// The same for `f16`.
    pub half_gflops: f64,
    /// The same for an `f32` vector times a large matrix.
    pub matvec_gflops: f64,
    /// Reads and writes of main memory together, in GB/s.
    pub memory_gbps: f64,
    /// Host to device, in GB/s. The CPU copies nothing, and has none.
    pub upload_gbps: Option<f64>,
    /// Device to host, in GB/s.
    pub download_gbps: Option<f64>,
    /// What one more small launch adds to a run, in microseconds.
    pub launch_us: f64,
    /// Starting a run and waiting for it, in microseconds.
    pub round_trip_us: f64,
    /// The features, limits and threads that the device was opened with.
    pub configuration: String,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Matrix {
    /// The fastest first.
    devices: Vec<Capability>,
    /// The adapter that is preferred when nothing is measured.
    default: Option<String>,
}

impl Matrix {
    pub(crate) fn new(devices: &[Capability], default: Option<String>) -> Self {
        Self { devices: devices.to_vec(), default }
    }

    /// The matrix in `folder`, or an empty one.
    pub(crate) fn load(folder: &Path) -> Self {
        let path = folder.join(FILE);
        let Ok(text) = pleach_graph::read_text(&path) else { return Self::default() };
        serde_json::from_str(&text).unwrap_or_else(|error| {
            tracing::warn!("{} is unreadable, and is ignored: {error}", path.display());
            Self::default()
        })
    }

    pub(crate) fn store(&self, folder: &Path) {
        let write = || -> io::Result<()> {
            std::fs::create_dir_all(folder)?;
            replace_file(folder, FILE, &serde_json::to_vec_pretty(self)?)
        };
        if let Err(error) = write() {
            tracing::warn!("the capability matrix is not saved in {}: {error}", folder.display());
        }
    }

    /// The rates of `device`, if it was measured just as it is opened now.
    pub(crate) fn rates(&self, device: &DeviceInfo) -> Option<Rates> {
        let rows = self
            .devices
            .iter()
            .filter(|row| (&row.name, &row.driver) == (&device.name, &device.driver));
        let figures = rows.filter_map(|row| row.figures.as_ref()).find(|figures| {
            figures.configuration.trim_end_matches(BUILD) == device.configuration
        })?;
        let rates = Rates {
            gflops: figures.gflops,
            half_gflops: figures.half_gflops.max(figures.gflops),
            // Reading alone may be faster than reading and writing. Each multiply-add reads 4 bytes.
            memory_gbps: figures.memory_gbps.max(2.0 * figures.matvec_gflops),
            upload_gbps: figures.upload_gbps.unwrap_or(device.rates.upload_gbps),
            download_gbps: figures.download_gbps.unwrap_or(device.rates.download_gbps),
            launch_ns: figures.launch_us * 1e3,
            round_trip_ns: figures.round_trip_us * 1e3,
        };
        let Rates {
            gflops, memory_gbps, upload_gbps, download_gbps, launch_ns, round_trip_ns, ..
        } = rates;
        [gflops, memory_gbps, upload_gbps, download_gbps, launch_ns, round_trip_ns]
            .iter()
            .all(|&figure| figure > 0.0)
            .then_some(rates)
    }

    /// The fastest adapter that is not software, if that is not the one preferred anyway.
    #[cfg(any(feature = "wgpu", test))]
    pub(crate) fn faster_than_default(&self) -> Option<&Capability> {
        let mut adapters =
            self.devices.iter().filter(|row| row.kind != CPU && row.kind != "software");
        adapters
            .find(|row| row.score.is_some())
            .filter(|best| Some(&best.selector) != self.default.as_ref())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_matrix_of_version_1_opens_and_prefers_the_adapter_that_worked() {
        let mut matrix = Matrix::load(Path::new("tests/fixtures"));
        assert_eq!(matrix.devices.len(), 3);
        assert_eq!(matrix.faster_than_default().unwrap().name, "Built-in GPU");
        matrix.default = Some("integrated:0@vulkan".into());
        assert_eq!(matrix.faster_than_default(), None);
    }
}
