//! Schedules for sweeps and serial kernels.
//!
//! A [`Plan`] is a schedule as data. Its name is its family and its numbers, such as
//! `row/along256/lanes4/unroll4`. A plan suits any kernel of its form: a number that does not fit,
//! such as lanes that do not divide an axis, is lowered until it does.

mod choose;
mod map;
mod reduce;
mod scan;
mod serial;
mod split;
mod traffic;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{AxisSet, Form, Kernel, Role, Schedule};

pub(crate) use self::choose::within_one_workgroup;
use self::map::Map;
use self::reduce::Reduce;
use self::scan::Scan;
use crate::caps::Caps;
use crate::program::{Program, Slot};
use crate::wgsl::{Shader, Wired};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Plan {
    Map(Map),
    Reduce(Reduce),
    /// A reduction cut across so many workgroups.
    Split(Reduce, u32),
    Scan(Scan),
    /// A serial kernel whose targets are shared out among so many threads.
    Scatter(u32),
}

pub(crate) fn schedules(kernel: &Kernel, sizes: &Sizes, caps: &Caps) -> Vec<Schedule> {
    let schedule = |plan: Plan| Schedule::new(plan.name(), plan.family(), plan);
    choose::plans(kernel, sizes, caps).into_iter().map(schedule).collect()
}

pub(crate) fn generate(kernel: &Kernel, name: &str, caps: &Caps) -> Option<Program> {
    let plan = Plan::parse(name, caps).filter(|plan| plan.suits(kernel))?;
    Some(plan.program(kernel, caps))
}

/// The program with one thread for each parallel position.
pub(crate) fn plain(kernel: &Kernel, caps: &Caps) -> Program {
    let plans = [Plan::Map(Map::PLAIN), Plan::Reduce(Reduce::plain(caps.threads()))];
    plans
        .into_iter()
        .find(|plan| plan.suits(kernel))
        .unwrap_or(Plan::Scatter(1))
        .program(kernel, caps)
}

/// Adds the passes of the most promising plan for a sweep, with its operands in the given slots.
pub(crate) fn append(
    program: &mut Program,
    kernel: &Kernel,
    inputs: Vec<Slot>,
    outputs: Vec<Slot>,
    caps: &Caps,
) {
    let plan = choose::plans(kernel, &Sizes::default(), caps)[0];
    plan.append(program, &Wired::with_slots(kernel, inputs, outputs), caps);
}

/// `kernel` as a sweep or a serial kernel, which attention cannot be.
pub(crate) fn as_sweep(kernel: &Kernel) -> Option<Kernel> {
    match kernel.form {
        Form::MapReduce | Form::Serial => Some(kernel.clone()),
        _ => kernel.as_sum_of_products(),
    }
}

impl Plan {
    fn family(self) -> &'static str {
        match self {
            Self::Map(map) if map.width > 1 => "transpose",
            Self::Map(_) => "map",
            Self::Reduce(reduce) if reduce.columns => "column",
            Self::Reduce(_) => "row",
            Self::Split(reduce, _) if reduce.columns => "split-column",
            Self::Split(..) => "split-row",
            Self::Scan(_) => "scan",
            Self::Scatter(_) => "scatter",
        }
    }

    /// Its numbers by name, each with the greatest value that it may have.
    fn numbers(&mut self) -> Vec<(&'static str, &mut u32, u32)> {
        match self {
            Self::Map(map) => map.numbers(),
            Self::Reduce(reduce) => reduce.numbers(),
            Self::Split(reduce, chunks) => {
                reduce.numbers().into_iter().chain([("chunks", chunks, 4096)]).collect()
            }
            Self::Scan(scan) => scan.numbers(),
            Self::Scatter(owners) => vec![("owners", owners, 1 << 16)],
        }
    }

    fn name(mut self) -> String {
        let mut name = self.family().to_owned();
        for (key, number, _) in self.numbers().into_iter().filter(|(_, number, _)| **number != 1) {
            name += &format!("/{key}{number}");
        }
        if let Self::Reduce(Reduce { shuffles: false, .. })
        | Self::Split(Reduce { shuffles: false, .. }, _) = self
        {
            name += "/memory";
        }
        name
    }

    fn parse(name: &str, caps: &Caps) -> Option<Self> {
        let (name, shuffles) =
            name.strip_suffix("/memory").map_or((name, true), |name| (name, false));
        let mut parts = name.split('/');
        let family = parts.next()?;
        let reduce = Reduce { columns: family.ends_with("column"), shuffles, ..Reduce::plain(1) };
        let mut plan = match family {
            "map" | "transpose" => Self::Map(Map::PLAIN),
            "row" | "column" => Self::Reduce(reduce),
            "split-row" | "split-column" => Self::Split(reduce, 1),
            "scan" => Self::Scan(Scan::PLAIN),
            "scatter" => Self::Scatter(1),
            _ => return None,
        };
        for part in parts {
            let (key, digits) = part.split_at(part.find(|c: char| c.is_ascii_digit())?);
            let (_, number, most) = plan.numbers().into_iter().find(|(own, ..)| *own == key)?;
            *number = digits
                .parse()
                .ok()
                .filter(|given: &u32| given.is_power_of_two() && *given <= most)?;
        }
        (plan.threads(caps) <= caps.max_threads()).then_some(plan)
    }

    fn suits(self, kernel: &Kernel) -> bool {
        let has = |role| !kernel.axes_of(role).is_empty();
        match self {
            Self::Map(_) => !has(Role::Reduced) && !has(Role::Serial),
            Self::Reduce(_) | Self::Split(..) => has(Role::Reduced),
            Self::Scan(_) => has(Role::Serial) && scan::running(kernel).is_some(),
            Self::Scatter(owners) => {
                has(Role::Serial) && (owners == 1 || serial::target(kernel).is_some())
            }
        }
    }

    fn threads(self, caps: &Caps) -> u32 {
        match self {
            Self::Reduce(reduce) | Self::Split(reduce, _) => reduce.along * reduce.across,
            Self::Map(Map { width: team, .. }) | Self::Scan(Scan { along: team, .. }) => {
                caps.threads().max(team)
            }
            Self::Scatter(_) => caps.threads(),
        }
    }

    fn program(self, kernel: &Kernel, caps: &Caps) -> Program {
        let mut program = Program::default();
        self.append(&mut program, &Wired::new(kernel), caps);
        program
    }

    fn append(self, program: &mut Program, wired: &Wired, caps: &Caps) {
        match self {
            Self::Split(reduce, chunks) => split::append(program, wired, reduce, chunks, caps),
            Self::Scan(scan) => scan.append(program, wired, self.threads(caps), caps),
            _ => {
                let mut shader = Shader::new(caps, self.threads(caps));
                let groups = self.emit(&mut shader, wired);
                program.passes.push(shader.finish(groups));
            }
        }
    }

    /// Writes a plan of a single pass, and gives its workgroups.
    pub fn emit(self, shader: &mut Shader, wired: &Wired) -> Dim {
        match self {
            Self::Map(map) => map.emit(shader, wired),
            Self::Reduce(reduce) => reduce.emit(shader, wired, None),
            Self::Scatter(owners) => serial::emit(shader, wired, owners),
            Self::Split(..) | Self::Scan(_) => unreachable!("{self:?} takes several passes"),
        }
    }
}

/// The most lanes, up to `wanted`, that divide the innermost of `axes`.
fn fit_lanes(kernel: &Kernel, axes: AxisSet, wanted: u32) -> u32 {
    let Some(inner) = axes.iter().next_back() else { return 1 };
    let halves = std::iter::successors(Some(wanted), |&lanes| (lanes > 1).then_some(lanes / 2));
    halves
        .into_iter()
        .find(|&lanes| kernel.axes[inner.0].size.is_multiple_of(lanes.into()))
        .unwrap_or(1)
}
