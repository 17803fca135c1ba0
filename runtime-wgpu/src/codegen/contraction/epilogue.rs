//! The way from a subgroup's fragments of sums to the stores.
//!
//! It takes *rounds*, each of a few fragments side by side. Those pass through the spill, and the
//! threads share out their elements.

use pleach_kernel::Value;

use super::range_guard::RangeGuard;
use crate::codegen::MatrixUnits;
use crate::codegen::tiles::{Frame, Seat, Spill, Spot, span, synchronize};
use crate::codegen::wgsl::{Shader, emit};

/// The most fragments in a round: those that fill a cache line with `f16`s.
const WIDEST_ROUND: usize = 4;

/// An epilogue with more instructions than this takes narrower rounds, to keep its loop short.
const LIGHT_EPILOGUE: usize = 16;

pub(super) struct Epilogue<'a> {
    frame: &'a Frame,
    seat: &'a Seat,
    guard: Option<&'a RangeGuard<'a>>,
    /// The subgroup's first row and column in the tile.
    firsts: &'a [String; 2],
    /// The fragments of each round, and the rounds in a row of fragments.
    rounds: Vec<&'a [String]>,
    across: usize,
    stored: Vec<Value>,
}

/// Neighbouring results of a round that a thread takes together.
struct Run {
    /// The offsets of the first in the round.
    row: String,
    column: String,
    /// The conditions on which the thread has it.
    conditions: Vec<String>,
}

impl<'a> Epilogue<'a> {
    /// It holds one fragment, since memory for it is memory that another workgroup cannot have.
    pub fn spill(units: MatrixUnits) -> Spill {
        Spill { rows: units.side, columns: units.side, padding: 1 }
    }

    /// `sums` has, for each fragment of rows, one for each fragment of columns.
    pub fn new(
        shader: &mut Shader,
        frame: &'a Frame,
        seat: &'a Seat,
        guard: Option<&'a RangeGuard<'a>>,
        firsts: &'a [String; 2],
        sums: &'a [Vec<String>],
    ) -> Self {
        let stored = shader.stored(&shader.kernel().stores);
        let instructions = shader.kernel().body.needed_by(stored.iter().copied(), |_| false).len();
        let widest = match guard {
            Some(_) => 1,
            None => WIDEST_ROUND - usize::from(instructions > LIGHT_EPILOGUE),
        };
        let wide = sums[0].len();
        let width = (1..=widest).filter(|&width| wide.is_multiple_of(width)).max().unwrap_or(1);
        let rounds = Vec::from_iter(sums.iter().flat_map(|row| row.chunks(width)));
        Self { frame, seat, guard, firsts, rounds, across: wide / width, stored }
    }

    /// The rounds are a loop, so that the epilogue is compiled only once. Each requests what the next
    /// will load.
    pub fn emit(&self, shader: &mut Shader) {
        let request = shader.new_request();
        let request_for = |shader: &mut Shader, round: &str| {
            let points = span::points(&self.spots(shader, round).0);
            shader.request(&request, &points, &self.stored);
        };
        request_for(shader, "0u");
        let round = shader.open_loop(self.rounds.len(), 1);
        let (mut spots, offsets) = self.spots(shader, &round);
        span::receive(shader, &request, &mut spots, &self.stored);
        request_for(shader, &format!("min({round} + 1u, {}u)", self.rounds.len() - 1));

        let quads = Vec::from_iter(offsets.iter().map(|_| shader.variable("vec4(0f)")));
        shader.open(&format!("switch {round}"));
        for (case, fragments) in self.rounds.iter().enumerate() {
            shader.open(&if case == 0 { "default".to_owned() } else { format!("case {case}u") });
            self.take(shader, fragments, &quads);
            shader.close();
        }
        shader.close();

        for ((sums, spots), [row, column]) in quads.iter().zip(spots.chunks_mut(4)).zip(&offsets) {
            let settled =
                self.guard.map(|guard| guard.settle(shader, self.frame, [row, column], sums));
            self.frame.give(shader, spots, settled.as_ref().unwrap_or(sums));
        }
        span::store(shader, &spots, &shader.kernel().stores);
        shader.close();
    }

    /// The results in a run. Eight `f16`s make the widest store.
    fn run(&self) -> u32 {
        if self.guard.is_some() { 4 } else { 8 }
    }

    /// The columns of a round.
    fn width(&self) -> u32 {
        self.rounds[0].len() as u32 * self.seat.units.side
    }

    fn runs(&self, shader: &mut Shader) -> Vec<Run> {
        let (MatrixUnits { side, lanes, .. }, lane) = (self.seat.units, &self.seat.lane);
        let per_row = self.width() / self.run();
        let run = |first: u32| {
            let (ahead, own) = match lanes % per_row {
                0 => (first / per_row, lane.clone()),
                _ => (0, format!("({lane} + {first}u)")),
            };
            let mut row = shader.bind(format!("{own} / {per_row}u + {ahead}u"));
            let mut conditions = Vec::from_iter(self.seat.is_needed.clone());
            if first + lanes > side * per_row {
                conditions.push(shader.bind(format!("{row} < {side}u")));
                row = shader.bind(format!("min({row}, {}u)", side - 1));
            }
            let column = shader.bind(format!("{own} % {per_row}u * {}u", self.run()));
            Run { row, column, conditions }
        };
        (0..side * per_row).step_by(lanes as usize).map(run).collect()
    }

    /// Leaves this thread's share of the sums in `fragments` in the variables `quads`.
    fn take(&self, shader: &mut Shader, fragments: &[String], quads: &[String]) {
        let (spill, side) = (Self::spill(self.seat.units), self.seat.units.side);
        for (fragment, sums) in fragments.iter().enumerate() {
            spill.put(shader, self.seat, [0, 0], sums);
            synchronize(shader);
            for (Run { row, column, .. }, quads) in
                self.runs(shader).iter().zip(quads.chunks(self.run() as usize / 4))
            {
                let position =
                    spill.position(shader, self.seat, row, &format!("{column} % {side}u"));
                let is_there =
                    (fragments.len() > 1).then(|| format!("{column} / {side}u == {fragment}u"));
                shader.when(&[&is_there], |shader| {
                    for (step, quad) in quads.iter().enumerate() {
                        emit!(shader, "{quad} = pool_get({position} + {step}u);");
                    }
                });
            }
            synchronize(shader);
        }
    }

    /// The spots of those quads in `round`, and the row and column of each quad in the tile.
    fn spots(&self, shader: &mut Shader, round: &str) -> (Vec<Spot>, Vec<[String; 2]>) {
        let Self { firsts, across, .. } = self;
        let (side, mut spots, mut offsets) = (self.seat.units.side, Vec::new(), Vec::new());
        let first_row = format!("{} + {round} / {across}u * {side}u", firsts[0]);
        let first_column = format!("{} + {round} % {across}u * {}u", firsts[1], self.width());
        for Run { row, column, conditions } in self.runs(shader) {
            let row = shader.bind(format!("{first_row} + {row}"));
            let column = shader.bind(format!("{first_column} + {column}"));
            for mut spot in self.frame.spots(shader, &row, &column, self.run()) {
                spot.inside.extend_from_slice(&conditions);
                spots.push(spot);
            }
            let quads = (0..self.run()).step_by(4);
            offsets.extend(quads.map(|lane| [row.clone(), format!("({column} + {lane}u)")]));
        }
        (spots, offsets)
    }
}
