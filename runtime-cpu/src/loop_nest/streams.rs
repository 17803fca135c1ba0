//! Arrays too large for a core's own cache. Their elements are fetched before they are needed, and
//! written past the caches, which spares reading each line only to overwrite it.

use pleach_graph::Dim;
use pleach_kernel::{Axis, Index, Inst, Operand, Store, Term};

use super::values::Values;
use super::walk::{LoopBody, Piece, Point, Span};
use super::{Blocks, TUPLE, Writer};
use crate::memory::LINE;
use crate::vector_ir::{IntegerOp, Statement, Table};

/// How many bytes ahead to fetch: what a core reads while it waits for one line.
const AHEAD: i64 = 2048;
/// An array of fewer bytes stays in a core's cache.
const SMALLEST_FETCHED: i64 = 128 << 10;
/// A longer row would push the present one out of that cache if it were fetched whole.
const LONGEST_ROW_FETCHED: i64 = 64 << 10;
/// A strip of columns with this many rows does not stay in a core's cache until its neighbour's turn.
const TALL: i64 = 1024;
/// How many rows ahead to fetch in such a strip.
const ROWS_AHEAD: i64 = 16;
/// In shorter rows, finding where the whole lines start costs more than it gains.
const SHORTEST_ALIGNED: i64 = 256;
/// The elements of a line, for the narrowest dtype that is written past the caches.
const LINE_ELEMENTS: i64 = LINE as i64 / 4;

/// An element that will be accessed soon.
#[derive(Clone)]
pub(super) struct Fetch {
    /// Counting inputs, then outputs.
    operand: usize,
    /// The bytes of an element.
    size: usize,
    index: Index,
    pub(super) lead: Lead,
}

/// Where a fetched element is, from the one that is being accessed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lead {
    /// Wherever the first pass comes to next.
    Onward,
    /// A whole row ahead, and so best fetched by a pass that reads no memory itself.
    NextRow,
    /// Further down a tall strip of columns, which each pass must fetch anew.
    Down,
}

/// How a store is sent past the caches.
#[derive(PartialEq)]
enum Streaming {
    No,
    /// Each row starts on a line.
    Aligned,
    /// The parts of lines at each end of a row are stored apart.
    Peeled,
}

impl<'a> Writer<'a> {
    /// What to fetch for each stream of accesses, in a kernel that makes this many `passes`.
    pub(super) fn fetches(&self, passes: usize) -> Vec<Fetch> {
        let kernel = self.kernel;
        let Some(lane) = self.nest.lane.filter(|_| self.nest.prefetches) else { return Vec::new() };
        let loads = kernel.body.iter().filter_map(|(_, inst)| match *inst {
            Inst::Load { input, ref index, .. } => Some((input, &kernel.inputs[input], index)),
            _ => None,
        });
        let cached =
            kernel.stores.iter().filter(|store| self.streaming(store, lane) == Streaming::No);
        let stores =
            cached.map(|s| (kernel.inputs.len() + s.output, &kernel.outputs[s.output], &s.index));
        let mut fetches: Vec<Fetch> = Vec::new();
        for (operand, Operand { dtype, elements, .. }, index) in loads.chain(stores) {
            let size = dtype.size();
            let is_small =
                (elements * size as i64).known().is_some_and(|bytes| bytes < SMALLEST_FETCHED);
            let is_affine = index.terms().iter().all(|(term, _)| matches!(term, Term::Axis(_)));
            let ahead =
                (is_affine && !is_small).then(|| self.ahead(index, size as i64, lane, passes));
            let Some((index, lead)) = ahead.flatten() else { continue };
            // Of a stencil's loads, only the foremost meets new lines. Parts of a row are apart.
            let reach = kernel.axes[lane.0].size.known().filter(|_| !self.nest.inner.is_empty());
            let gap = |other: &Fetch| {
                let is_alike = other.operand == operand && other.index.terms() == index.terms();
                let gap = (index.offset() - other.index.offset()).known().filter(|_| is_alike)?;
                reach.is_none_or(|reach| gap.abs() < reach).then_some(gap)
            };
            match fetches.iter_mut().find_map(|other| Some((gap(other)?, other))) {
                Some((1.., other)) => other.index = index,
                Some(_) => {}
                None => fetches.push(Fetch { operand, size, index, lead }),
            }
        }
        fetches
    }

    /// What to fetch while at `index`.
    fn ahead(&self, index: &Index, size: i64, lane: Axis, passes: usize) -> Option<(Index, Lead)> {
        let (nest, row) = (self.nest, self.row_axis());
        let blocks = |axis| nest.blocks.iter().find(|blocks| blocks.axis == axis);
        let tile = row.and_then(blocks).zip(blocks(lane));
        if tuple_length(index, lane).is_some() {
            return Some((index.clone() + Dim::from(AHEAD / size).into(), Lead::Onward));
        }
        if index.coefficient(lane) != Dim::ONE {
            let (rows, columns) =
                tile.filter(|(rows, _)| index.coefficient(rows.axis) == Dim::ONE)?;
            return Some((self.next_tile_transposed(index, rows, columns), Lead::Onward));
        }
        let row_bytes = self.kernel.axes[lane.0].size.known().map(|length| (length * size).max(1));
        let is_across = !nest.inner.is_empty() && !nest.works_along_rows();
        let fits = row_bytes.is_none_or(|bytes| bytes <= LONGEST_ROW_FETCHED);
        let is_tall =
            |axis: Axis| self.kernel.axes[axis.0].size.known().is_none_or(|rows| rows >= TALL);
        let (axis, steps, lead) = match (tile, row, row_bytes) {
            _ if is_across => {
                let rows = nest.inner[nest.inner.len() - 1];
                match nest.blocks.iter().find(|blocks| nest.inner.contains(&blocks.axis)) {
                    Some(chunks)
                        if row_bytes.is_some_and(|bytes| {
                            bytes * chunks.size <= 2 * LONGEST_ROW_FETCHED
                        }) =>
                    {
                        (chunks.axis, chunks.size, Lead::Onward)
                    }
                    None if is_tall(rows) => (rows, ROWS_AHEAD, Lead::Down),
                    // The next strip of columns but one.
                    _ => (lane, 2 * (self.width(lane) * nest.unrolling(lane)) as i64, Lead::Onward),
                }
            }
            (Some((_, columns)), ..) => (lane, columns.size, Lead::Onward),
            (_, Some(row), Some(bytes)) if bytes < AHEAD / 2 => {
                (row, AHEAD / bytes + 1, Lead::Onward)
            }
            (_, Some(row), _) if passes > 1 && fits => {
                (row, nest.unrolling(row) as i64, Lead::NextRow)
            }
            _ => (lane, AHEAD / size, Lead::Onward),
        };
        let distance = index.coefficient(axis) * steps;
        (distance != Dim::ZERO).then(|| (index.clone() + distance.into(), lead))
    }

    /// `index` in the next tile, with rows and columns changing places, so that the fetches meet
    /// each of that tile's lines once.
    fn next_tile_transposed(&self, index: &Index, rows: &Blocks, columns: &Blocks) -> Index {
        let start = |blocks: &Blocks| Index::from(blocks.selector) * blocks.size;
        let within = |blocks: &Blocks| Index::from(blocks.axis) + start(blocks) * -1;
        let position = |axis: Axis| match axis {
            _ if axis == rows.axis => start(rows) + within(columns),
            _ if axis == columns.axis => {
                start(columns) + within(rows) + Dim::from(columns.size).into()
            }
            _ => axis.into(),
        };
        index.substitute(&position, &|value| value, &self.kernel.axes)
    }

    /// The innermost of the kernel's own outer axes that is not the lanes'.
    fn row_axis(&self) -> Option<Axis> {
        let is_selector = |axis| self.nest.blocks.iter().any(|blocks| blocks.selector == axis);
        self.nest
            .outer
            .iter()
            .copied()
            .rfind(|&axis| Some(axis) != self.nest.lane && !is_selector(axis))
    }

    fn streaming(&self, store: &Store, lane: Axis) -> Streaming {
        let nest = self.nest;
        let is_innermost = nest.inner.is_empty() || nest.works_along_rows();
        let turn = (self.width(lane) * nest.unrolling(lane)) as i64;
        let is_long =
            self.kernel.axes[lane.0].size.known().is_none_or(|length| length >= SHORTEST_ALIGNED);
        let is_one_row = self.row_axis().is_none_or(|row| nest.unrolling(row) == 1);
        match store.index.is_aligned(lane, LINE_ELEMENTS) {
            _ if !nest.streams => Streaming::No,
            _ if self.weaves_whole_lines(store, lane) => Streaming::Aligned,
            _ if store.index.coefficient(lane) != Dim::ONE => Streaming::No,
            true if is_innermost || turn % LINE_ELEMENTS == 0 => Streaming::Aligned,
            false if is_innermost && is_long && is_one_row && self.cuts[lane.0].is_empty() => {
                Streaming::Peeled
            }
            _ => Streaming::No,
        }
    }

    /// Whether `store` is of tuples that are woven, in rows that each start on a line.
    fn weaves_whole_lines(&self, store: &Store, lane: Axis) -> bool {
        let Operand { dtype, elements, .. } = &self.kernel.outputs[store.output];
        tuple_length(&store.index, lane).is_some_and(|length| {
            let row = &self.kernel.axes[lane.0].size * length;
            dtype.size() == 4 && (row == *elements || row.is_multiple_of(LINE_ELEMENTS))
        })
    }

    /// Fetches once for each line that the points of `values` cover.
    pub(super) fn prefetch(&mut self, fetch: &Fetch, values: &Values<'_>) {
        let (size, start) = (fetch.size, self.code.argument(Table::Operands, fetch.operand));
        let length = self.nest.lane.and_then(|lane| tuple_length(&fetch.index, lane)).unwrap_or(1);
        let (lanes, mut fetched) = (self.code.target.lanes as i64, Vec::new());
        for (frame, nth) in values.frames().flat_map(|frame| (0..length).map(move |n| (frame, n))) {
            let element = self.offsets(&fetch.index, frame).first + nth * lanes;
            let distance =
                |other| (element.clone() - other).known().map(|n| n.unsigned_abs() as usize);
            if !fetched.iter().cloned().filter_map(distance).any(|elements| elements * size < LINE)
            {
                fetched.push(element);
            }
        }
        // A strip need not start on a line, and then reaches into one more.
        if let (Lead::Down, Some(last)) = (fetch.lead, fetched.last()) {
            fetched.push(last.clone() + (LINE / size - 1) as i64);
        }
        for element in fetched {
            let address = self.code.address(start.into(), element, size);
            self.code.push(Statement::Prefetch(address, size));
        }
    }

    /// Like [`walk`](Self::walk), for a loop that makes `stores`. It sends them past the caches
    /// wherever they fill whole lines, if the nest asks for that.
    pub(super) fn walk_storing(
        &mut self,
        axis: Axis,
        span: &Span,
        from: &[Point],
        stores: &[&Store],
        body: &mut LoopBody<'_, 'a>,
    ) {
        let streams = |store: &&&Store| {
            Some(axis) == self.nest.lane && self.streaming(store, axis) != Streaming::No
        };
        let Some(store) = stores.iter().find(streams) else {
            return self.walk(axis, span, from, body);
        };
        let mut streaming = from.to_vec();
        streaming.iter_mut().for_each(|point| point.streams = true);
        if self.streaming(store, axis) == Streaming::Aligned {
            return self.walk(axis, span, &streaming, body);
        }
        // Outputs start on a line. The lane axis has not been entered yet, so this is its element 0.
        let origin = self.evaluate(&[], from);
        let row = self.offsets(&store.index, origin.frame(0)).first;
        let head = self.code.integer(
            IntegerOp::And,
            &((row + span.start.clone()) * -1),
            &(LINE_ELEMENTS - 1).into(),
        );
        let start = span.start.clone() + self.code.integer(IntegerOp::Min, &head, &span.length());
        let end = start.clone()
            + self.code.round_down(&(span.end.clone() - start.clone()), LINE_ELEMENTS as usize);
        let (edge, lines) = (Piece::whole(axis, from), Piece::whole(axis, &streaming));
        self.masked(&edge, &Span { start: span.start.clone(), end: start.clone() }, body);
        self.whole_steps(&lines, Span { start, end: end.clone() }, body);
        self.masked(&edge, &Span { start: end, end: span.end.clone() }, body);
    }
}

/// The length of the tuples that `index` steps over, if it has one in each lane.
fn tuple_length(index: &Index, lane: Axis) -> Option<i64> {
    index.coefficient(lane).known().filter(|stride| TUPLE.contains(stride))
}
