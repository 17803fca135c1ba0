//! Scans.
//!
//! A *team* of threads goes along a row a tile at a time, and carries the total from tile to tile.
//! A long row is cut into *chunks*: one pass finds the total of each, and in a second each chunk
//! starts from the totals of those before it.

use pleach_graph::Dim;
use pleach_kernel::{Inst, Kernel, Role, Slot};

use super::fit_lanes;
use super::reduce::Reduction;
use crate::codegen::program::{ShaderProgram, div_ceil};
use crate::codegen::wgsl::{Partial, Point, Prepared, Shader, Team};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Scan {
    /// The threads in a team.
    pub along: u32,
    /// The neighbouring positions that each takes from a tile.
    pub lanes: u32,
    pub chunks: u32,
}

/// Where the chunks' totals are.
struct Totals {
    slot: Slot,
    bytes: Dim,
    words: u32,
}

/// The kernel's [`Inst::Running`], if it has just one and plain stores.
pub(super) fn running(kernel: &Kernel) -> Option<Reduction> {
    let mut all = kernel.body.iter().filter_map(|(value, inst)| match *inst {
        Inst::Running(op, operand) => Some((value, op, operand)),
        _ => None,
    });
    let is_plain = kernel
        .stores
        .iter()
        .all(|store| store.combine.is_none() && store.index.values().is_empty());
    all.next().filter(|_| is_plain && all.next().is_none())
}

impl Scan {
    pub(super) fn append(mut self, program: &mut ShaderProgram, prepared: &Prepared) {
        let kernel = &prepared.kernel;
        self.lanes = fit_lanes(kernel, kernel.axes_of(Role::Serial), self.lanes);
        let (value, ..) = running(kernel).expect("the schedule suits the kernel");
        let totals = (self.chunks > 1).then(|| {
            let words = kernel.body.ty(value).dtype().size().div_ceil(4) as u32;
            let bytes = kernel.extent(Role::Parallel) * i64::from(4 * words * self.chunks);
            Totals { slot: program.add_scratch(bytes.clone()), bytes, words }
        });
        for is_last in [false, true].into_iter().filter(|&is_last| is_last || totals.is_some()) {
            let emit = |shader: &mut Shader| self.emit(shader, totals.as_ref(), is_last);
            program.passes.push(Shader::write_pass(prepared, prepared.caps.threads(), emit));
        }
    }

    fn emit(self, shader: &mut Shader, totals: Option<&Totals>, is_last: bool) -> Dim {
        let (kernel, Self { along, lanes, chunks }) = (shader.kernel(), self);
        let (value, op, operand) = running(kernel).expect("the schedule suits the kernel");
        let (ty, serial, across) =
            (kernel.body.ty(value), kernel.axes_of(Role::Serial), shader.threads / along);
        let counts = [kernel.extent(Role::Parallel), i64::from(chunks).into()];
        let teams: Dim = counts.iter().product();
        let member = shader.bind(format!("thread % {along}u"));
        let task = shader.bind(format!("group * {across}u + thread / {along}u"));
        let (task, live) = shader.clamp(&task, &teams, across);
        let [row, chunk] = shader.digits(&task, &counts).try_into().expect("two counts");
        let point = shader.locate(&Point::origin(kernel), kernel.axes_of(Role::Parallel), &row, 1);

        let identity = shader.bind(shader.identity(op, ty));
        let carry = Partial { op, ty, value: shader.variable(&identity) };
        if let Some(totals) = totals.filter(|_| is_last) {
            let earlier = shader.open_range([&member, &chunk], along, &counts[1]);
            let rows = shader.dim(&counts[0]);
            let read = shader.read(
                totals.slot,
                &totals.bytes,
                totals.words,
                &format!("{earlier} * {rows} + {row}"),
            );
            let total = shader.snapshot(&shader.of_words(ty, &[read]));
            shader.update(&carry, &total);
            shader.close();
            let mut all = [carry.clone()];
            shader.combine(Team { size: along, stride: 1, shuffles: true }, &mut all);
            shader.line(&format!("{} = {};", carry.value, all[0].value));
        }

        // Every team takes the same number of tiles, because a workgroup's barriers need them all.
        let steps = kernel.positions(serial).floor_div(i64::from(lanes));
        let length = div_ceil(&steps, along * chunks) * i64::from(along);
        let (tile, length) = (shader.open_loop(&length, along), shader.dim(&length));
        let step = shader.snapshot(&format!("{chunk} * {length} + {tile} + {member}"));
        let (step, is_inside) = shader.clamp(&step, &steps, along * chunks);
        let mut points =
            shader.locate(&point, serial, &step, lanes).lanes(serial.iter().next_back(), lanes);
        let mut sums = shader.evaluate_terms(&points, operand);
        for lane in 1..sums.len() {
            sums[lane] = shader.bind(shader.join(&carry, &sums[lane - 1], &sums[lane]));
        }
        let own = format!(
            "select({identity}, {}, {})",
            sums[sums.len() - 1],
            is_inside.as_deref().unwrap_or("true")
        );
        let own = Partial { op, ty, value: shader.bind(own) };
        let [before, total] = shader.scan(along, &own);
        if is_last {
            let start = shader.snapshot(&shader.join(&carry, &carry.value, &before));
            points.iter_mut().zip(&sums).for_each(|(point, sum)| {
                shader.give(point, value, &shader.join(&carry, &start, sum))
            });
            shader.when(&[&live, &is_inside], |shader| shader.store(&points, &kernel.stores));
        }
        shader.update(&carry, &total);
        shader.close();

        if let Some(totals) = totals.filter(|_| !is_last) {
            let write =
                shader.write(totals.slot, &totals.bytes, &task, &shader.words(ty, &carry.value));
            shader.when(&[&live, &Some(format!("{member} == 0u"))], |shader| shader.line(&write));
        }
        div_ceil(&teams, across)
    }
}
