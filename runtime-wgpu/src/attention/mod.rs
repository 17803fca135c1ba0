//! Schedules for attention, none of which stores the scores.
//!
//! They go through the keys a *block* at a time with a running [`softmax`], and are built from the
//! same parts as [contractions](crate::contraction).

mod choose;
mod cooperative;
mod decode;
mod doubts;
pub(crate) mod plain;
mod softmax;
#[cfg(test)]
mod tests;
mod tiled;

use pleach_graph::{DType, Sizes};
use pleach_kernel::{Form, Kernel, Role, Schedule, Value};

use self::cooperative::Cooperative;
use self::decode::Decode;
use self::tiled::Tiled;
use crate::caps::Caps;
use crate::contraction::fragments::{FRAGMENT, Format, SUBGROUP};
use crate::contraction::name;
use crate::contraction::parts::MAX_PARTS;
use crate::program::Program;
use crate::wgsl::{Wired, emit};

/// A schedule as data.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Plan {
    Tiled(Tiled),
    Cooperative(Cooperative),
    Decode(Decode),
}

/// The fields of [`Form::Attention`].
struct Operands {
    query: Value,
    key: Value,
    score: Value,
    value: Value,
    precision: DType,
    safe: bool,
}

pub(crate) fn schedules(kernel: &Kernel, sizes: &Sizes, caps: &Caps) -> Vec<Schedule> {
    choose::plans(kernel, sizes, caps).iter().map(Plan::schedule).collect()
}

pub(crate) fn generate(kernel: &Kernel, name: &str, caps: &Caps) -> Option<Program> {
    Some(match Plan::parse(name, kernel, caps).filter(|plan| plan.fits(kernel, caps))? {
        Plan::Tiled(tiled) => tiled.generate(&Wired::new(kernel), caps, |_| {}).into(),
        Plan::Decode(decode) => decode.generate(kernel, caps),
        Plan::Cooperative(plan) if plan.format == Format::Half => {
            plan.generate(&Wired::new(kernel), caps, None).into()
        }
        Plan::Cooperative(plan) => with_second_opinion(plan, kernel, caps),
    })
}

/// `plan`, and then plain `f32` for the rows that it had [`doubts`] about.
fn with_second_opinion(plan: Cooperative, kernel: &Kernel, caps: &Caps) -> Program {
    let (mut program, wired) = (Program::default(), Wired::new(kernel));
    let bytes = doubts::flag_bytes(kernel, plan.rows);
    let flags = program.add_scratch(bytes.clone());
    let mut again = plain_for(plan).generate(&wired, caps, |shader| {
        let flag = shader.read(flags, &bytes, 1, "group");
        emit!(shader, "if {flag} == 0u {{ return; }}");
    });
    again.accesses.iter_mut().for_each(|access| access.partial |= access.is_writable());
    program.passes = vec![plan.generate(&wired, caps, Some(flags)), again];
    program
}

/// The plan whose workgroups have the rows of one subgroup of `plan`.
fn plain_for(plan: Cooperative) -> Tiled {
    Tiled { rows: plan.rows, keys: 64, chunk: 32, down: plan.rows / 4, across: 16 }
}

impl Plan {
    fn schedule(&self) -> Schedule {
        let named = |family: &str, fields: &[(&str, &[u32])]| {
            name::schedule(format!("attention/{family}"), fields)
        };
        match *self {
            Self::Tiled(Tiled { rows, keys, chunk, down, across }) => {
                named("tiled", &[("tile", &[rows, keys, chunk]), ("threads", &[down, across])])
            }
            Self::Cooperative(Cooperative { format, subgroups, rows, keys, step }) => named(
                format.name(),
                &[("rows", &[subgroups, rows]), ("keys", &[keys]), ("step", &[step])],
            ),
            Self::Decode(Decode { threads, parts }) => {
                named("decode", &[("keys", &[threads]), ("parts", &[parts])])
            }
        }
    }

    fn parse(name: &str, kernel: &Kernel, caps: &Caps) -> Option<Self> {
        let (family, numbers) = name::parse(name)?;
        let plan = match (family, &numbers[..]) {
            ("tiled", &[rows, keys, chunk, down, across]) => {
                Self::Tiled(Tiled { rows, keys, chunk, down, across })
            }
            ("decode", &[threads, parts]) => Self::Decode(Decode { threads, parts }),
            (_, &[subgroups, rows, keys, step]) => {
                let format = Format::for_precision(Operands::of(kernel).precision, caps)?;
                Self::Cooperative(Cooperative { format, subgroups, rows, keys, step })
            }
            _ => return None,
        };
        Some(plan).filter(|plan| plan.schedule().name == name)
    }

    /// Whether its numbers suit one another, the kernel and the device.
    fn fits(&self, kernel: &Kernel, caps: &Caps) -> bool {
        let heads = [Role::Depth, Role::Column].map(|role| head_size(kernel, role));
        !heads.contains(&0)
            && match *self {
                Self::Tiled(tiled) => {
                    tiled.rows >= 4 * tiled.down
                        && tiled.keys >= 4 * tiled.across
                        && tiled.chunk >= 4
                        && caps.holds(tiled.threads(), || tiled.memory_bytes(kernel))
                }
                Self::Cooperative(plan) => {
                    [FRAGMENT, SUBGROUP].contains(&plan.rows)
                        && (FRAGMENT..=plan.keys).contains(&plan.step)
                        && heads.iter().all(|&size| size <= tiled::MAX_COLUMNS)
                        && caps.holds(plan.threads(), || plan.memory_bytes(kernel))
                        && Self::Tiled(plain_for(plan)).fits(kernel, caps)
                }
                Self::Decode(decode) => {
                    decode.parts <= MAX_PARTS
                        && caps.holds(decode.threads, || decode.memory_bytes(kernel))
                }
            }
    }
}

impl Operands {
    fn of(kernel: &Kernel) -> Self {
        let Form::Attention { query, key, score, value, precision, safe } = kernel.form else {
            unreachable!("attention")
        };
        Self { query, key, score, value, precision, safe }
    }
}

/// The size of a head in depth, or in columns.
fn head_size(kernel: &Kernel, role: Role) -> u32 {
    kernel.extent(role).known().and_then(|size| size.try_into().ok()).unwrap_or(0)
}
