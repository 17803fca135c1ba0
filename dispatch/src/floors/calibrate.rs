//! The rates of a GPU that no survey has measured.
//!
//! Guesses are the same for all GPUs of a kind, and may be a hundred times too high. They are replaced
//! once the tuner has had to choose between that GPU and another device.

use pleach_graph::{DType, Tensor};
use pleach_kernel::{DeviceError, ProductTypes, Rates};
use pleach_plan::Device;
use pleach_platform::Instant;

use super::probe::{FOOTPRINTS, Unit};
use super::{Quieten, measured, recorded};
use crate::{Context, PlanningError};

/// Enough for a transfer's start not to count.
const TRANSFER_BYTES: usize = 32 << 20;

/// The first transfer also makes its buffers.
const TRANSFERS: usize = 3;

/// What is timed for one of the rates.
#[derive(Clone, Copy)]
enum Probe {
    Kernel(Unit),
    Upload,
    /// Of so many bytes.
    Download(usize),
}

/// Gives `device` the rates that are on record, if it waits for them. If it `may_measure`, those that
/// are missing are measured, as far as there is time.
pub(crate) fn calibrate(context: &Context<'_>, device: &Device, may_measure: bool) {
    let (dispatcher, interrupt) = (context.dispatcher(), context.interrupt);
    if !dispatcher.devices.lacks_rates(device) {
        return;
    }
    let quieten = |timing: &mut dyn FnMut()| {
        interrupt.undisturbed(timing);
        true
    };
    let ns = |probe: Probe| {
        let has_time = may_measure && interrupt.check_pace().is_ok();
        let measure = || {
            measured(dispatcher, device, &probe.name(), || probe.time(context, device, &quieten))
        };
        recorded(dispatcher, device, &probe.name())
            .or_else(|| has_time.then(measure))?
            .winner()?
            .time
            .map(|time| time.ns)
    };
    // Reading the least that is ever probed takes no longer than a launch.
    let [least, uncached] =
        [0, 4 * device.info().cache_bytes].map(|bytes| Unit::byte_among(bytes as f64));
    let product = |dtype| ns(Probe::Kernel(Unit::Product(ProductTypes::of(dtype)))).map(f64::recip);
    let rates = || {
        let gflops = product(DType::F32)?;
        Some(Rates {
            gflops,
            half_gflops: product(DType::F16)?.max(gflops),
            memory_gbps: ns(Probe::Kernel(uncached))?.recip(),
            upload_gbps: TRANSFER_BYTES as f64 / ns(Probe::Upload)?,
            download_gbps: TRANSFER_BYTES as f64 / ns(Probe::Download(TRANSFER_BYTES))?,
            launch_ns: ns(Probe::Kernel(least))? * FOOTPRINTS[0],
            round_trip_ns: ns(Probe::Download(1))?,
        })
    };
    rates().into_iter().for_each(|rates| device.learn(rates));
}

impl Probe {
    fn name(self) -> String {
        match self {
            Self::Kernel(unit) => unit.to_string(),
            Self::Upload => format!("upload/{TRANSFER_BYTES}"),
            Self::Download(bytes) => format!("download/{bytes}"),
        }
    }

    /// Its time in nanoseconds, and whether no run disturbed it.
    fn time(
        self,
        context: &Context<'_>,
        device: &Device,
        quieten: &Quieten<'_>,
    ) -> Result<(f64, bool), PlanningError> {
        let runtime = device.reach()?;
        let quickest = |transfer: &dyn Fn() -> Result<(), DeviceError>| {
            let mut least = Ok(f64::INFINITY);
            let is_quiet = quieten(&mut || {
                least = (0..TRANSFERS).try_fold(f64::INFINITY, |least, _| {
                    let start = Instant::now();
                    transfer().map(|()| least.min(start.elapsed().as_nanos().max(1) as f64))
                });
            });
            Ok((least?, is_quiet))
        };
        match self {
            Self::Kernel(unit) => unit.probe(context.dispatcher(), device, quieten),
            Self::Upload => {
                let tensor = Tensor::from(vec![1_u8; TRANSFER_BYTES]);
                quickest(&|| runtime.upload(&tensor).and_then(|_| runtime.wait()))
            }
            Self::Download(bytes) => {
                let buffer = device.filled(bytes, 0)?;
                quickest(&|| runtime.download(&buffer, DType::U8, &[bytes]).map(drop))
            }
        }
    }
}
