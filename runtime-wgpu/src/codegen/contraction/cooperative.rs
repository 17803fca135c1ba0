//! The product on matrix units.
//!
//! At each step the workgroup has a panel of each operand in its memory as `f16`s, and the next two
//! on their way. A subgroup loads its last fragments of a step before it multiplies them, so the
//! panels are replaced while the units are busy.

use std::ops::Range;

use pleach_kernel::{Kernel, Role};

use super::epilogue::Epilogue;
use super::operands;
use super::range_guard::{ATTEMPTS, RangeGuard};
use crate::codegen::program::ShaderPass;
use crate::codegen::tiles::{
    Format, Frame, HalfPanel, Loader, Panel, QUAD_BYTES, Seat, Side, Span, Tile, multiply_add,
    new_sums, open_once,
};
use crate::codegen::wgsl::{Prepared, Shader, emit};
use crate::codegen::{Capabilities, MatrixUnits};

/// A subgroup with more fragments of sums than this has no registers to spare.
const FEW_FRAGMENTS: usize = 8;

/// In a sum of so few steps, one that is read in vain is a large part of the work.
const FEW_STEPS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cooperative {
    pub format: Format,
    pub tile: Tile,
    /// The subgroups that share out the rows, and the columns.
    pub down: u32,
    pub across: u32,
}

/// One thread's view of its workgroup's product.
struct Product<'a> {
    frame: &'a Frame,
    seat: &'a Seat,
    loaders: &'a [Loader; 2],
    guard: Option<&'a RangeGuard<'a>>,
    /// The subgroup's first row and column in the tile.
    firsts: [String; 2],
    /// For each fragment of rows, one for each fragment of columns.
    sums: Vec<Vec<String>>,
}

/// For each fragment of rows or columns, the planes of each fragment in depth.
type Fragments = Vec<Vec<Vec<String>>>;

impl Cooperative {
    /// Whether each subgroup gets whole fragments, and the device can run it.
    pub fn fits(&self, kernel: &Kernel, caps: &Capabilities) -> bool {
        let Self { tile, down, across, .. } = *self;
        caps.matrix_units.is_some_and(|units| {
            let sides = [(tile.rows, down), (tile.columns, across), (tile.depth, 1)];
            sides.iter().all(|&(size, subgroups)| size.is_multiple_of(subgroups * units.side))
                && caps.holds(units.threads(down * across), self.memory_bytes(kernel, units))
        })
    }

    pub fn memory_bytes(&self, kernel: &Kernel, units: MatrixUnits) -> u32 {
        self.halves(kernel, units)[1].end() * HalfPanel::QUAD_BYTES
            + self.down * self.across * Epilogue::spill(units).quads() * QUAD_BYTES
            + u32::from(self.format != Format::Half) * RangeGuard::memory_bytes(self.tile)
    }

    fn halves(&self, kernel: &Kernel, units: MatrixUnits) -> [HalfPanel; 2] {
        let halves = |value, role, size, start| {
            let panel = Panel::new(kernel, value, (role, size), (Role::Depth, self.tile.depth));
            HalfPanel::new(panel, units, self.format, start)
        };
        let [left, right] = operands(kernel);
        let left = halves(left, Role::Row, self.tile.rows, 0);
        [left, halves(right, Role::Column, self.tile.columns, left.end())]
    }

    pub fn generate(&self, prepared: &Prepared) -> ShaderPass {
        let Self { format, tile, down, across } = *self;
        let units = prepared.caps.matrix_units.expect("it fits the device");
        let shader = &mut Shader::new(prepared, units.threads(down * across));
        let halves = self.halves(&prepared.kernel, units);
        units.declare_memory(
            shader,
            halves[1].end(),
            down * across * Epilogue::spill(units).quads(),
        );
        format.declare(shader);
        let (frame, seat) = (&Frame::new(shader, tile), &Seat::new(shader, units, down * across));
        let (rows, columns) = (tile.rows / down, tile.columns / across);
        let firsts = [
            shader.bind(format!("{} / {across}u * {rows}u", seat.subgroup)),
            shader.bind(format!("{} % {across}u * {columns}u", seat.subgroup)),
        ];
        let sums = new_sums(shader, rows / units.side, columns / units.side, &units.no_sums());
        let loaders = &halves.map(|halves| Loader::new(shader, halves));
        let guard = RangeGuard::new(shader, tile, loaders);
        let product = Product { frame, seat, loaders, guard: guard.as_ref(), firsts, sums };

        match product.guard {
            None => product.sum(shader, None, |_| {}),
            Some(guard) => product.sum_in_range(shader, guard),
        }
        let epilogue =
            Epilogue::new(shader, frame, seat, product.guard, &product.firsts, &product.sums);
        seat.work(shader, |shader| epilogue.emit(shader));
        shader.finish(frame.groups.clone())
    }
}

impl Product<'_> {
    /// The scales are guessed from the first panels. If later ones do not fit, the sum starts anew.
    fn sum_in_range(&self, shader: &mut Shader, guard: &RangeGuard) {
        let attempt = shader.open_loop(i64::from(ATTEMPTS), 1);
        let no_sums = self.seat.units.no_sums();
        self.sums.iter().flatten().for_each(|sums| emit!(shader, "{sums} = {no_sums};"));
        self.sum(shader, Some(&attempt), |shader| {
            shader.open(&format!("if {attempt} == 0u"));
            self.loaders.iter().for_each(|loader| loader.observe(shader));
            guard.guess(shader);
            shader.close();
        });
        guard.accept_or_adjust(shader);
        shader.close();
    }

    /// Goes through the depth. `begin` is called once the first panels have been received.
    fn sum(&self, shader: &mut Shader, attempt: Option<&str>, begin: impl FnOnce(&mut Shader)) {
        let Self { frame, seat, .. } = self;
        frame.fetch_first(shader, |shader, depth| {
            self.request(shader, depth);
            self.receive(shader, depth);
        });
        begin(shader);
        frame.fetch_first(shader, |shader, depth| self.refill(shader, depth));

        // Split planes are summed a few fragments at a time, to share the additions that follow.
        let (deep, planes) =
            (frame.tile.depth / seat.units.side, self.loaders[0].halves.format.planes());
        let firsts = (0..deep).step_by(planes as usize);
        let mut depths = Vec::from_iter(firsts.map(|first| first..deep.min(first + planes)));
        let last = depths.pop_if(|_| seat.is_working.is_empty() && planes == 1);

        let counter = frame.open_depth(shader);
        shader.line("workgroupBarrier();");
        seat.work(shader, |shader| {
            open_once(shader);
            for depths in depths {
                let fragments = self.load(shader, depths);
                self.multiply(shader, &fragments);
            }
            shader.close();
        });
        let last = last.map(|depths| self.load(shader, depths));
        shader.line("workgroupBarrier();");
        self.next_step(shader, &counter, |shader, depth| {
            self.receive(shader, depth);
            self.refill(shader, depth);
        });
        if let Some(fragments) = last {
            open_once(shader);
            self.multiply(shader, &fragments);
            shader.close();
        }
        if let Some((guard, attempt)) = self.guard.zip(attempt) {
            guard.give_up_early(shader, frame, attempt, &counter);
        }
        shader.close();
    }

    fn operands(&self) -> impl Iterator<Item = (&Loader, &Span)> {
        self.loaders.iter().zip([&self.frame.rows, &self.frame.columns])
    }

    fn request(&self, shader: &mut Shader, depth: &Span) {
        self.operands()
            .for_each(|(own, outer)| own.request(shader, &self.frame.origin, [outer, depth]));
    }

    fn receive(&self, shader: &mut Shader, depth: &Span) {
        self.operands()
            .for_each(|(own, outer)| own.receive(shader, &self.frame.origin, [outer, depth]));
    }

    /// Puts the panels at `depth`, which have been received, in memory, and requests the next.
    fn refill(&self, shader: &mut Shader, depth: &Span) {
        self.guard.iter().for_each(|guard| guard.observe(shader));
        self.loaders.iter().for_each(|loader| loader.put(shader));
        self.next_step(shader, &depth.first, |shader, depth| self.request(shader, depth));
    }

    /// Writes `body` for the step after that from `first`. A test for the end costs registers, so
    /// where those are scarce, the last step's panels are read once more instead.
    fn next_step(&self, shader: &mut Shader, first: &str, body: impl FnOnce(&mut Shader, &Span)) {
        let frame = self.frame;
        let is_within = |steps: u32| {
            frame.length.known().is_some_and(|n| n <= (steps * frame.tile.depth).into())
        };
        if is_within(1) {
            return;
        }
        let next = shader.bind(format!("{first} + {}u", frame.tile.depth));
        if is_within(FEW_STEPS) || self.sums.concat().len() <= FEW_FRAGMENTS {
            return frame.fetch_from(shader, &next, body);
        }
        let next = shader.bind(format!("select({first}, {next}, {next} < {})", frame.end));
        body(shader, &frame.depth(&next));
    }

    /// The subgroup's right and left fragments at `depths` in the panels.
    fn load(&self, shader: &mut Shader, depths: Range<u32>) -> [Fragments; 2] {
        [(1, Side::Right, self.sums[0].len()), (0, Side::Left, self.sums.len())].map(
            |(at, side, count)| {
                let halves = &self.loaders[at].halves;
                let position = halves.position(shader, &self.firsts[at], "0u");
                let load = |outer| halves.load(shader, side, &position, outer, depths.clone());
                (0..count as u32).map(load).collect()
            },
        )
    }

    fn multiply(&self, shader: &mut Shader, [rights, lefts]: &[Fragments; 2]) {
        for (sums, lefts) in self.sums.iter().zip(lefts) {
            for (sums, rights) in sums.iter().zip(rights) {
                multiply_add(shader, self.seat.units, sums, lefts, rights);
            }
        }
    }
}
