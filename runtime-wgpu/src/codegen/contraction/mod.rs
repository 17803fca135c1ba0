//! Schedules for matrix products, and for the convolutions that are lowered to them.
//!
//! [`tiled`] suits any product, and [`thin`] one of a few rows or columns, or any on some software
//! adapters. On matrix units ([`cooperative`]) `f16` operands are taken as they are, and wider ones are
//! scaled, or [split](super::tiles) in two. A split takes three products, which is quicker than one in
//! `f32` only on NVIDIA's GPUs.
//!
//! `partsN` in a name means that N workgroups share each sum, and a second launch adds their parts in
//! a fixed order.

mod choose;
mod cooperative;
mod dots;
mod epilogue;
mod planes;
mod range_guard;
mod thin;
mod tiled;
mod variations;
mod weights;

use pleach_graph::{BinaryOp, Sizes};
use pleach_kernel::{Form, Kernel, ProductTypes, Role, Schedule, Value};

pub(crate) use self::cooperative::Cooperative;
pub(crate) use self::thin::{Thin, ThinProduct};
pub(crate) use self::tiled::Tiled;
pub(crate) use self::variations::variations;
use super::capabilities::Capabilities;
use super::map_reduce::{self, in_parts};
use super::program::ShaderProgram;
use super::tiles::Format;
use super::wgsl::Prepared;

/// Its numbers are powers of two, unless they are for matrix units. A tile has whole quads or
/// fragments for each thread or subgroup that shares it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Contraction {
    pub method: Method,
    /// The workgroups that share each sum, for a result with too few tiles to fill the device.
    pub parts: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Method {
    Tiled(Tiled),
    Cooperative(Cooperative),
    Thin(Thin),
    /// Thin, with the kernel's columns as the few rows.
    Narrow(Thin),
}

/// A product that is too small for tiles runs as a map-reduce.
pub(super) fn schedules(kernel: &Kernel, sizes: &Sizes, caps: &Capabilities) -> Vec<Schedule> {
    let tiled = choose::candidates(&weights::packed(kernel).0, sizes, caps);
    let wants_sum = tiled.is_empty() || choose::is_too_small_for_tiles(kernel, sizes);
    let sum = wants_sum.then(|| kernel.as_sum_of_products()).flatten().map(|sum| {
        let best = map_reduce::schedules(&sum, sizes, caps).swap_remove(0);
        let [name, group] = [&best.name, &best.group].map(|own| format!("contraction/sweep/{own}"));
        Schedule { name, group, ..best }
    });
    sum.into_iter().chain(tiled.into_iter().map(Schedule::from)).collect()
}

pub(super) fn generate(
    kernel: &Kernel,
    schedule: &Contraction,
    caps: &Capabilities,
) -> Option<ShaderProgram> {
    let (mut kernel, layouts) = weights::packed(kernel);
    if !schedule.fits(&kernel, caps) {
        return None;
    } else if let (Method::Thin(thin), 1) = (schedule.method, schedule.parts) {
        let pass = ThinProduct::new(thin, kernel, layouts.codes.as_ref()).generate(caps);
        return Some(layouts.attach(pass.into()));
    } else if let Method::Narrow(_) = schedule.method {
        kernel = transposed(&kernel);
    }
    let pass = |prepared: &Prepared| match schedule.method {
        Method::Tiled(tiled) => tiled.generate(prepared),
        Method::Cooperative(cooperative) => cooperative.generate(prepared),
        Method::Thin(thin) | Method::Narrow(thin) => thin.generate(prepared),
    };
    let split = (schedule.parts > 1).then(|| {
        kernel.split_product(schedule.parts, 1, |body, parts| body.fold(BinaryOp::Add, &parts[0]))
    });
    Some(layouts.attach(in_parts(&Prepared::new(kernel, caps), split, pass)))
}

/// `kernel` as a thin product of one pass, if `schedule` says so, and the input of the launch that
/// each of that product's is.
pub(super) fn as_thin(
    kernel: &Kernel,
    schedule: &Contraction,
) -> Option<(ThinProduct, Vec<usize>)> {
    let (Method::Thin(thin), 1) = (schedule.method, schedule.parts) else { return None };
    let (kernel, layouts) = weights::packed(kernel);
    Some((ThinProduct::new(thin, kernel, layouts.codes.as_ref()), layouts.inputs))
}

impl From<Contraction> for Schedule {
    fn from(own: Contraction) -> Self {
        let (family, numbers) = match own.method {
            Method::Tiled(Tiled { tile, down, across, slices }) => {
                ("tiled", format!("tile{tile}/threads{down}x{across}x{slices}"))
            }
            Method::Cooperative(Cooperative { format, tile, down, across }) => {
                (format.name(), format!("tile{tile}/subgroups{down}x{across}"))
            }
            Method::Thin(Thin { rows, across, slices }) => {
                ("thin", format!("rows{rows}/threads{across}x{slices}"))
            }
            Method::Narrow(Thin { rows, across, slices }) => {
                ("narrow", format!("columns{rows}/threads{across}x{slices}"))
            }
        };
        let group = format!("contraction/{family}");
        Self::new(format!("{group}/{numbers}/parts{}", own.parts), group, own)
    }
}

impl Contraction {
    /// Whether the device can run it.
    fn fits(&self, kernel: &Kernel, caps: &Capabilities) -> bool {
        match self.method {
            Method::Tiled(tiled) => caps.holds(tiled.threads(), tiled.memory_bytes(kernel)),
            Method::Cooperative(own) => {
                Format::for_product(types(kernel), caps) == Some(own.format)
                    && own.fits(kernel, caps)
            }
            Method::Thin(thin) => caps.holds(thin.threads(), thin.memory_bytes(kernel)),
            Method::Narrow(thin) => {
                caps.holds(thin.threads(), thin.memory_bytes(&transposed(kernel)))
            }
        }
    }
}

/// The left and right operands of a contraction.
fn operands(kernel: &Kernel) -> [Value; 2] {
    let Form::Contraction { left, right, .. } = kernel.form else { unreachable!("a contraction") };
    [left, right]
}

fn types(kernel: &Kernel) -> ProductTypes {
    let Form::Contraction { types, .. } = kernel.form else { unreachable!("a contraction") };
    types
}

/// The same product, with its rows as the columns and its columns as the rows.
fn transposed(kernel: &Kernel) -> Kernel {
    let ([right, left], mut types) = (operands(kernel), types(kernel));
    types.operands.reverse();
    let mut kernel = Kernel { form: Form::Contraction { left, right, types }, ..kernel.clone() };
    for axis in &mut kernel.axes {
        axis.role = match axis.role {
            Role::Row => Role::Column,
            Role::Column => Role::Row,
            other => other,
        };
    }
    kernel
}
