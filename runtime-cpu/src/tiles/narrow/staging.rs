//! Staging: the left-hand factor's rows are copied out whole, as the inner loops read them. Each
//! is contiguous, and is filled up with zeros to a cache line.

use std::ops::Range;
use std::ptr::null_mut;
use std::slice;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Role};

use super::factors::{DEPTH_UNIT, Encoding, Factors, Method};
use super::slice::Term;
use super::unit::{Unit, with_words};
use super::windows::{BoundWindows, ROWS, Windows};
use super::words::Words;
use crate::launch::{Call, Worker};
use crate::machine::Machine;
use crate::memory::LINE;
use crate::tiles::contraction::access::{Access, Window};
use crate::tiles::contraction::factor::Factor;
use crate::tiles::contraction::micro::Micro;
use crate::tiles::contraction::reader::{Reader, Wanted};
use crate::tiles::contraction::scratch::{Room, Scratch};
use crate::tiles::layout::{Grid, Patch};
use crate::tiles::map::{BoundTileMap, TileMap};

/// The rows that are staged at once, and the most depths of them that are computed at once.
const CHUNK_ROWS: usize = 32;
const CHUNK_DEPTH: usize = 256;

/// Windows, and the stretches in which an interior row is copied.
struct Bytes {
    windows: BoundWindows,
    length: usize,
    offsets: Vec<isize>,
    /// How many of them, from the first, may be read and written on to a length of a power of two.
    loose: usize,
}

enum Source<B, V> {
    Bytes(B),
    /// Words: floats, or codes as `i32`s.
    Words(V),
}

pub(super) struct Staging {
    source: Source<Windows, Factor>,
    /// The scale of each block of each row.
    scales: Option<TileMap>,
    layout: Layout,
}

#[derive(Clone, Copy)]
struct Layout {
    method: Method,
    unit: Unit,
    bias: u8,
    is_summed: bool,
    /// Whether its bytes are unsigned, and the right-hand ones signed.
    is_unsigned: bool,
    /// The length of a block, and the shift that all right-hand codes share.
    blocks: Option<(usize, i32)>,
}

/// A [`Staging`] at given sizes, with its share of a worker's scratch memory.
pub(super) struct Stager {
    source: Source<Bytes, Reader>,
    scales: Option<(BoundTileMap, Room)>,
    layout: Layout,
    depth: usize,
}

/// Staged rows.
#[derive(Clone, Copy)]
pub(super) struct Staged {
    pub values: Grid<u8>,
    /// The sum of each row's codes, unless they are in blocks.
    pub sums: *mut i32,
    /// A row of terms for each block.
    pub terms: Grid<Term>,
}

/// Where [`Staged`] rows are kept.
#[derive(Clone, Copy)]
pub(super) struct Rooms([Room; 3]);

impl Rooms {
    /// Those in `memory`, from a `row` on.
    #[inline]
    pub fn at(self, memory: *mut u8, row: usize) -> Staged {
        let [values, sums, terms] = self.0;
        Staged { values: values.grid(memory), sums: sums.start(memory), terms: terms.grid(memory) }
            .skip(row)
    }
}

impl From<Grid<u8>> for Staged {
    /// Rows of which no sums are wanted.
    fn from(values: Grid<u8>) -> Self {
        Self { values, sums: null_mut(), terms: Grid { start: null_mut(), stride: 0 } }
    }
}

impl Staged {
    #[inline]
    fn skip(self, rows: usize) -> Self {
        let Self { values, sums, terms } = self;
        Self { values: values.at(rows, 0), sums: sums.wrapping_add(rows), terms: terms.at(0, rows) }
    }
}

impl Staging {
    pub fn new(
        machine: &Machine,
        factors: &Factors,
        method: Method,
        unit: Unit,
    ) -> Result<Self, DeviceError> {
        let Factors { kernel, left, .. } = factors;
        let columns = kernel.axes_of(Role::Column);
        let source = match Windows::access(factors, |codes| kernel.projection(codes, columns)) {
            Some(access) => Source::Bytes(Windows::new(machine, factors, access)?),
            None => {
                let (kernel, value) = kernel.projection(left.value, columns);
                Source::Words(Factor::by_lines(machine, &kernel, value, ROWS, true)?)
            }
        };
        let blocks = factors.blocks.as_ref().filter(|_| method == Method::Integers);
        let scales = blocks.map(|blocks| {
            let (kernel, scale) = kernel.projection(blocks.left_scale, columns | blocks.axes);
            TileMap::new(machine, &kernel, [Role::Row, Role::Depth], None, Some(scale))
        });
        let blocks = blocks.and_then(|blocks| Some((blocks.length?, blocks.shift)));
        let (is_summed, is_unsigned) = (left.is_summed, factors.right.1 == Encoding::SignedBytes);
        let layout = Layout { method, unit, bias: left.bias, is_summed, is_unsigned, blocks };
        Ok(Self { source, scales: scales.transpose()?, layout })
    }

    pub fn code(&self) -> String {
        let scales = self.scales.as_ref().map(TileMap::code).unwrap_or_default();
        if let Source::Words(factor) = &self.source { factor.code() + &scales } else { scales }
    }

    /// The matrix of bytes, if its rows of this `depth` can be multiplied where they lie. A matrix
    /// unit would read past the last of them.
    pub fn in_place(&self, depth: usize) -> Option<&Access<Dim>> {
        let Source::Bytes(Windows { access, .. }) = &self.source else { return None };
        let is_dense = access.is_matrix()
            && access.is_in_lines()
            && access.index.line.inner().1.is_never_negative();
        let fits = depth.is_multiple_of(DEPTH_UNIT) && !self.layout.unit.is_matrix();
        (is_dense && fits && self.layout.is_plain()).then_some(access)
    }

    pub fn bind(
        &self,
        sizes: &Sizes,
        depth: usize,
        micro: Micro,
        scratch: &mut Scratch,
    ) -> Result<Stager, DeviceError> {
        let source = match &self.source {
            Source::Bytes(windows) => Source::Bytes(Bytes::new(windows.bind(sizes, depth)?)),
            Source::Words(factor) => {
                let chunk = (CHUNK_ROWS, CHUNK_DEPTH.min(depth));
                Source::Words(factor.reader(sizes, micro, Wanted::Lines, chunk, scratch)?)
            }
        };
        let scales = self.scales.as_ref().map(|map| map.bind(sizes)).transpose()?;
        let room = scratch.reserve_grid::<f32>(CHUNK_ROWS, self.layout.count_blocks(depth));
        Ok(Stager { source, scales: scales.map(|map| (map, room)), layout: self.layout, depth })
    }
}

impl Layout {
    /// Whether it is codes that are copied and no more.
    fn is_plain(self) -> bool {
        self.method == Method::Integers && self.bias == 0 && !self.is_summed
    }

    /// Whether the bytes past a row's depth must stand for zeros. Plain ones meet the zeros that pad
    /// a panel, but a matrix unit reads further than a slice is [unpacked](super::unpack).
    fn fills_up(self) -> bool {
        !self.is_plain() || self.unit.is_matrix()
    }

    fn count_blocks(self, depth: usize) -> usize {
        self.blocks.map_or(0, |(length, _)| depth / length)
    }
}

impl Method {
    /// The bytes of a staged element.
    pub(super) fn staged_size(self) -> usize {
        match self {
            Self::Integers | Self::Depthwise => 1,
            Self::Bf16 => 2,
            Self::Dequantised | Self::F16 => 4,
        }
    }
}

impl Stager {
    pub fn workspace(&self) -> usize {
        let own = match &self.source {
            Source::Bytes(bytes) => bytes.windows.workspace(),
            Source::Words(reader) => reader.workspace(),
        };
        own.max(self.scales.as_ref().map_or(0, |(map, _)| map.workspace()))
    }

    fn row_bytes(&self) -> usize {
        (self.depth * self.layout.method.staged_size()).next_multiple_of(LINE)
    }

    /// Room for so many `rows`, and for the rest of a last tile.
    pub fn reserve(&self, rows: usize, scratch: &mut Scratch) -> Rooms {
        let rows = rows + self.layout.unit.height();
        Rooms([
            scratch.reserve_grid::<u8>(rows, self.row_bytes()),
            scratch.reserve::<i32>(rows),
            scratch.reserve_grid::<Term>(self.layout.count_blocks(self.depth), rows),
        ])
    }

    /// Copies some `rows` of a batch.
    ///
    /// # Safety
    /// They must be within the factor, `call` and `worker` be those of its launch and this thread,
    /// and `to` this thread's own, with room for them.
    pub unsafe fn stage(
        &self,
        call: &Call,
        worker: &Worker,
        batch: usize,
        rows: Range<usize>,
        to: Staged,
    ) {
        let Layout { method, unit, bias, .. } = self.layout;
        // SAFETY: each room was reserved for a chunk, and the caller vouches for the rest.
        unsafe {
            let fill = match &self.source {
                Source::Bytes(bytes) => bytes.windows.fill(call, worker),
                Source::Words(_) => 0,
            };
            for first in rows.clone().step_by(CHUNK_ROWS) {
                let (lines, to) =
                    (first..rows.end.min(first + CHUNK_ROWS), to.skip(first - rows.start));
                let window = Window { batch, lines: lines.clone(), depths: 0..self.depth };
                if self.depth * method.staged_size() < self.row_bytes() && self.layout.fills_up() {
                    let last = to.values.at(0, self.row_bytes() - LINE);
                    (0..lines.len()).for_each(|row| last.row(row, LINE).fill(bias));
                }
                match &self.source {
                    _ if self.depth == 0 => {}
                    Source::Bytes(bytes) => with_words!(unit, simd => simd.enable(
                        #[inline(always)]
                        || bytes.copy(call, &window, fill, to.values)
                    )),
                    Source::Words(reader) => self.narrow(reader, call, worker, window, to.values),
                }
                if method != Method::Integers || self.layout.is_plain() {
                    continue;
                }
                let scales = self.scales.as_ref().map(|(map, room)| {
                    let (grid, columns) =
                        (room.grid(worker.scratch), 0..self.layout.count_blocks(self.depth));
                    map.run(call, worker, Patch { batch, rows: lines.clone(), columns }, grid);
                    grid
                });
                with_words!(unit, simd => self.add_up(simd, lines.len(), scales, to));
            }
        }
    }

    /// # Safety
    /// As for [`stage`](Self::stage), for one chunk.
    unsafe fn narrow(
        &self,
        reader: &Reader,
        call: &Call,
        worker: &Worker,
        mut window: Window,
        to: Grid<u8>,
    ) {
        let Layout { method, unit, .. } = self.layout;
        for first in (0..self.depth).step_by(CHUNK_DEPTH) {
            window.depths = first..self.depth.min(first + CHUNK_DEPTH);
            // SAFETY: the window is within the reader's limits, and each line is one contiguous run.
            unsafe {
                for (row, &start) in reader.lines(call, worker, &window).starts.iter().enumerate() {
                    let words = slice::from_raw_parts(start, window.depths.len());
                    let to = to.at(row, first * method.staged_size());
                    match method {
                        Method::Dequantised => {
                            to.start.cast::<f32>().copy_from_nonoverlapping(start, words.len())
                        }
                        Method::Bf16 => unit.round(words, to.start.cast()),
                        Method::F16 => unit
                            .split(words, slice::from_raw_parts_mut(to.start.cast(), words.len())),
                        _ => (to.row(0, words.len()).iter_mut().zip(words))
                            .for_each(|(byte, word)| *byte = word.to_bits() as u8),
                    }
                }
            }
        }
    }

    /// Takes the bias from the bytes of so many `rows`, and adds up each row's, or each block's.
    ///
    /// # Safety
    /// The rows must be in `to`, and their blocks in `scales`.
    unsafe fn add_up<S: Words>(&self, simd: S, rows: usize, scales: Option<Grid>, to: Staged) {
        simd.enable(
            #[inline(always)]
            // SAFETY: the caller vouches for these.
            || unsafe {
                let (signs, ones) = (
                    simd.splat(u32::from_ne_bytes([self.layout.bias; 4])),
                    simd.splat(0x0101_0101),
                );
                for row in 0..rows {
                    let bytes = to.values.at(row, 0).start;
                    let Some(((length, shift), scales)) = self.layout.blocks.zip(scales) else {
                        let mut sums = simd.splat(0);
                        for at in (0..self.row_bytes()).step_by(size_of::<S::Vector>()) {
                            let codes = simd.xor(simd.load(bytes.add(at)), signs);
                            simd.store(codes, bytes.add(at));
                            sums = match self.layout.is_unsigned {
                                true => simd.dot(sums, codes, ones),
                                false => simd.dot_nibbles(sums, ones, codes),
                            };
                        }
                        *to.sums.add(row) = simd.total(sums);
                        continue;
                    };
                    for (block, codes) in
                        slice::from_raw_parts(bytes, self.depth).chunks_exact(length).enumerate()
                    {
                        let (sum, scale) = (signed_sum(codes), *scales.at(row, block).start);
                        *to.terms.at(block, row).start =
                            Term { start: sum * shift, scale, sum: sum as f32 };
                    }
                }
            },
        );
    }
}

/// The sum of a multiple of 8 signed `bytes`. As unsigned ones in arrays, they take one instruction.
#[inline(always)]
fn signed_sum(bytes: &[u8]) -> i32 {
    fn sum<const N: usize>(chunk: &[u8; N]) -> i32 {
        chunk.iter().map(|&byte| i32::from(byte ^ 0x80)).sum::<i32>() - 0x80 * N as i32
    }
    let (long, rest) = bytes.as_chunks::<32>();
    long.iter().map(sum).chain(rest.as_chunks::<8>().0.iter().map(sum)).sum()
}

impl Bytes {
    fn new(windows: BoundWindows) -> Self {
        let (length, offsets) = windows.stretches();
        let spill = length.next_power_of_two() - length;
        let furthest = offsets.iter().copied().max().unwrap_or(0);
        // What spills is read before the furthest stretch ends, and the next one overwrites it.
        let followed = offsets[..offsets.len().saturating_sub(1)].iter();
        let loose = followed.take_while(|&&offset| offset + spill as isize <= furthest).count();
        Self { windows, length, loose: if (3..16).contains(&length) { loose } else { 0 }, offsets }
    }

    /// Copies the rows of `window`, with `fill` for what is out of bounds.
    ///
    /// # Safety
    /// `call` must be its launch's, and `to` this thread's own, with room for the rows.
    #[inline(always)]
    unsafe fn copy(&self, call: &Call, window: &Window, fill: u8, to: Grid<u8>) {
        // SAFETY: the caller's promise is passed on, and each size fits in a stretch.
        unsafe {
            match self.length {
                64.. => self.copy_by::<64>(call, window, fill, to),
                16.. => self.copy_by::<16>(call, window, fill, to),
                9.. => self.copy_by::<8>(call, window, fill, to),
                5.. => self.copy_by::<4>(call, window, fill, to),
                3.. => self.copy_by::<2>(call, window, fill, to),
                _ => self.copy_by::<1>(call, window, fill, to),
            }
        }
    }

    /// # Safety
    /// As for [`copy`](Self::copy). A stretch must have at least `SIZE` bytes, and a loose one twice
    /// as many with what spills.
    #[inline(always)]
    unsafe fn copy_by<const SIZE: usize>(
        &self,
        call: &Call,
        window: &Window,
        fill: u8,
        to: Grid<u8>,
    ) {
        let Self { ref windows, length, ref offsets, loose } = *self;
        let base = call.input(windows.access.input);
        windows.for_each_span(
            window.batch,
            window.lines.clone(),
            #[inline(always)]
            // SAFETY: only what is in bounds is read, and the caller vouches for the rows.
            |span| unsafe {
                let (loose, exact) = offsets.split_at(loose);
                for nth in span.interior.clone() {
                    let start = base.wrapping_offset(span.first.moved(&span.step, nth).offset);
                    let mut to = to.at(span.start + nth, 0).start;
                    for &offset in loose {
                        to.copy_from_nonoverlapping(start.wrapping_offset(offset), 2 * SIZE);
                        to = to.add(length);
                    }
                    for &offset in exact {
                        // The last move may overlap the one before.
                        let (from, last) = (start.wrapping_offset(offset), length - SIZE);
                        let mut at = 0;
                        while at < last {
                            to.add(at).copy_from_nonoverlapping(from.add(at), SIZE);
                            at += SIZE;
                        }
                        to.add(last).copy_from_nonoverlapping(from.add(last), SIZE);
                        to = to.add(length);
                    }
                }
                for (row, place) in span.edges() {
                    let mut to = to.at(row, 0).start;
                    for piece in &windows.pieces {
                        let from = base.wrapping_offset(place.offset + piece.offset);
                        match (windows.has(&place, piece), windows.length) {
                            (true, 1) => *to = *from,
                            (false, 1) => *to = fill,
                            (true, length) => to.copy_from_nonoverlapping(from, length),
                            (false, length) => to.write_bytes(fill, length),
                        }
                        to = to.add(windows.length);
                    }
                }
            },
        );
    }
}
