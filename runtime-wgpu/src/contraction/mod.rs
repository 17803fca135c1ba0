//! Schedules for matrix products, and for the convolutions that are lowered to them.
//!
//! A workgroup computes one *tile* of the result. Operands are read through the kernel's body, so
//! views, padding and prologues cost no memory, and results go through the epilogue on their way
//! out. A *quad* is four neighbouring elements.

pub(crate) mod choose;
mod cooperative;
pub(crate) mod fragments;
pub(crate) mod frame;
pub(crate) mod name;
pub(crate) mod panel;
pub(crate) mod parts;
pub(crate) mod registers;
pub(crate) mod span;
pub(crate) mod split;
#[cfg(test)]
pub(crate) mod tests;
mod thin;
mod tiled;
mod weights;

use pleach_graph::{BinaryOp, DType, Sizes};
use pleach_kernel::{Form, Inst, Kernel, ProductTypes, Role, Schedule, Ty, Value};

use self::cooperative::Cooperative;
use self::fragments::{FRAGMENT, Format};
use self::frame::Tile;
use self::parts::{MAX_PARTS, Partials};
use self::thin::Thin;
use self::tiled::Tiled;
use crate::caps::Caps;
use crate::program::{Pass, Program};
use crate::sweep;
use crate::wgsl::Wired;

/// What a sweep's name follows, where a product is too small for tiles and runs as one.
const AS_SWEEP: &str = "contraction/sweep/";

/// A schedule as data.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Plan {
    method: Method,
    parts: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Method {
    Tiled(Tiled),
    Cooperative(Cooperative),
    Thin(Thin),
    /// Thin, with the kernel's columns as the few rows.
    Narrow(Thin),
}

pub(crate) fn schedules(kernel: &Kernel, sizes: &Sizes, caps: &Caps) -> Vec<Schedule> {
    let mut schedules: Vec<_> =
        choose::plans(&weights::packed(kernel).0, sizes, caps).iter().map(Plan::schedule).collect();
    if let Some(sweep) = sweep::as_sweep(kernel)
        .filter(|_| schedules.is_empty() || choose::is_too_small_for_tiles(kernel, sizes))
    {
        let renamed = |own: Schedule| Schedule {
            name: format!("{AS_SWEEP}{}", own.name),
            group: format!("{AS_SWEEP}{}", own.group),
            ..own
        };
        schedules
            .splice(..0, sweep::schedules(&sweep, sizes, caps).into_iter().take(1).map(renamed));
    }
    schedules
}

pub(crate) fn generate(kernel: &Kernel, name: &str, caps: &Caps) -> Option<Program> {
    if let Some(name) = name.strip_prefix(AS_SWEEP) {
        return sweep::generate(&sweep::as_sweep(kernel)?, name, caps);
    }
    let (kernel, packings) = weights::packed(kernel);
    let plan = Plan::parse(name, &kernel, caps).filter(|plan| plan.fits(&kernel, caps))?;
    Some(Program { packings, ..plan.program(&kernel, caps) })
}

impl Plan {
    fn schedule(&self) -> Schedule {
        let sizes = |tile: Tile| [tile.rows, tile.columns, tile.depth];
        let named = |family: &str, fields: &[(&str, &[u32])]| {
            name::schedule(
                format!("contraction/{family}"),
                &[fields, &[("parts", &[self.parts])]].concat(),
            )
        };
        match self.method {
            Method::Tiled(Tiled { tile, down, across, slices }) => {
                named("tiled", &[("tile", &sizes(tile)), ("threads", &[down, across, slices])])
            }
            Method::Cooperative(Cooperative { format, tile, down, across }) => {
                named(format.name(), &[("tile", &sizes(tile)), ("subgroups", &[down, across])])
            }
            Method::Thin(Thin { rows, across, slices }) => {
                named("thin", &[("rows", &[rows]), ("threads", &[across, slices])])
            }
            Method::Narrow(Thin { rows, across, slices }) => {
                named("narrow", &[("columns", &[rows]), ("threads", &[across, slices])])
            }
        }
    }

    fn parse(name: &str, kernel: &Kernel, caps: &Caps) -> Option<Self> {
        let (family, numbers) = name::parse(name)?;
        let (&parts, numbers) = numbers.split_last()?;
        let method = match (family, numbers) {
            ("thin", &[rows, across, slices]) => Method::Thin(Thin { rows, across, slices }),
            ("narrow", &[rows, across, slices]) => Method::Narrow(Thin { rows, across, slices }),
            ("tiled", &[rows, columns, depth, down, across, slices]) => {
                Method::Tiled(Tiled { tile: Tile { rows, columns, depth }, down, across, slices })
            }
            (_, &[rows, columns, depth, down, across]) => {
                let format = Format::for_precision(precision(kernel), caps)?;
                Method::Cooperative(Cooperative {
                    format,
                    tile: Tile { rows, columns, depth },
                    down,
                    across,
                })
            }
            _ => return None,
        };
        Some(Self { method, parts }).filter(|plan| plan.schedule().name == name)
    }

    /// Whether its numbers suit one another and the device.
    fn fits(&self, kernel: &Kernel, caps: &Caps) -> bool {
        let covers = |tile: Tile, [rows, columns, depth]: [u32; 3]| {
            tile.rows >= rows && tile.columns >= columns && tile.depth >= depth
        };
        self.parts <= MAX_PARTS
            && match self.method {
                Method::Tiled(tiled) => {
                    covers(
                        tiled.tile,
                        [tiled.down, tiled.across, tiled.slices].map(|threads| 4 * threads),
                    ) && caps.holds(tiled.threads(), || tiled.memory_bytes(kernel))
                }
                Method::Cooperative(plan) => {
                    covers(
                        plan.tile,
                        [plan.down, plan.across, 1].map(|subgroups| FRAGMENT * subgroups),
                    ) && caps.holds(plan.threads(), || plan.memory_bytes(kernel))
                }
                Method::Thin(thin) => caps.holds(thin.threads(), || thin.memory_bytes(kernel)),
                Method::Narrow(thin) => {
                    caps.holds(thin.threads(), || thin.memory_bytes(&transposed(kernel)))
                }
            }
    }

    fn program(&self, kernel: &Kernel, caps: &Caps) -> Program {
        let kernel = &if matches!(self.method, Method::Narrow(_)) {
            transposed(kernel)
        } else {
            kernel.clone()
        };
        if self.parts == 1 {
            return self.pass(&Wired::new(kernel), caps).into();
        }
        let mut program = Program::default();
        let partials = [Partials::new(&mut program, kernel, self.parts)];
        let wired = parts::first_pass(kernel, self.parts, Inst::Product(Ty::F32), &partials);
        program.passes.push(self.pass(&wired, caps));
        let add = |body: &mut _, parts: &[Vec<_>]| parts::fold(body, BinaryOp::Add, &parts[0]);
        parts::append_second_pass(
            &mut program,
            kernel,
            (self.parts, &partials),
            Inst::Product(Ty::F32),
            add,
            caps,
        );
        program
    }

    fn pass(&self, wired: &Wired, caps: &Caps) -> Pass {
        match self.method {
            Method::Tiled(tiled) => tiled.generate(wired, caps),
            Method::Cooperative(cooperative) => cooperative.generate(wired, caps),
            Method::Thin(thin) | Method::Narrow(thin) => thin.generate(wired, caps),
        }
    }
}

/// The left and right operands of a contraction.
fn operands(kernel: &Kernel) -> [Value; 2] {
    let Form::Contraction { left, right, .. } = kernel.form else { unreachable!("a contraction") };
    [left, right]
}

fn precision(kernel: &Kernel) -> DType {
    let Form::Contraction { types, .. } = kernel.form else { unreachable!("a contraction") };
    types.operands[0]
}

/// The same product, with its rows as the columns and its columns as the rows.
fn transposed(kernel: &Kernel) -> Kernel {
    let [right, left] = operands(kernel);
    let mut kernel = Kernel {
        form: Form::Contraction { left, right, types: ProductTypes::of(precision(kernel)) },
        ..kernel.clone()
    };
    for axis in &mut kernel.axes {
        axis.role = match axis.role {
            Role::Row => Role::Column,
            Role::Column => Role::Row,
            other => other,
        };
    }
    kernel
}
