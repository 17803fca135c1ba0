//! Which tile of the result a workgroup computes, and over which part of the depth.

use std::fmt;

use pleach_graph::Dim;
use pleach_kernel::{Form, Inst, Role, Ty};

use super::registers::{Share, Sums, add_slices};
use super::span::{self, Span, Spot, components};
use crate::codegen::program::div_ceil;
use crate::codegen::wgsl::{Point, Shader, emit};

/// A sum with more terms than this, in one thread, is taken in blocks.
const LONGEST_PLAIN_SUM: i64 = 8192;

/// The terms in one of those blocks.
const BLOCK_TERMS: u32 = 1024;

/// The rows, columns and depth that a workgroup covers at a time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tile {
    pub rows: u32,
    pub columns: u32,
    pub depth: u32,
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.rows, self.columns, self.depth)
    }
}

/// A workgroup's place in a product. For attention that is the second one, whose depth is the keys.
pub(crate) struct Frame {
    pub tile: Tile,
    pub batch: String,
    /// The start of its batch and part.
    pub origin: Spot,
    pub rows: Span,
    pub columns: Span,
    /// Its positions in depth are from `start` to below `end`.
    pub start: String,
    pub end: String,
    /// At least `end - start`.
    pub length: Dim,
    pub groups: Dim,
    summed: Role,
    result: Inst,
}

impl Frame {
    /// The parallel axis, if the kernel has one, counts the parts of a split product.
    pub fn new(shader: &mut Shader, tile: Tile) -> Self {
        Self::of_group(shader, tile, "group")
    }

    /// The frame of the workgroup whose number is `group`.
    pub fn of_group(shader: &mut Shader, tile: Tile, group: &str) -> Self {
        let kernel = shader.kernel();
        let (summed, result) = match kernel.form {
            Form::Attention { .. } => (Role::Key, Inst::Attended),
            _ => (Role::Depth, Inst::Product(Ty::F32)),
        };
        let (depth, parts) = (kernel.extent(summed), kernel.extent(Role::Parallel));
        let counts = [
            div_ceil(&kernel.extent(Role::Column), tile.columns),
            div_ceil(&kernel.extent(Role::Row), tile.rows),
            parts.clone(),
            kernel.extent(Role::Batch),
        ];
        let at = shader.digits(group, &counts);
        let mut origin = Point::origin(kernel);
        for (role, at) in [(Role::Parallel, &at[2]), (Role::Batch, &at[3])] {
            origin = shader.locate(&origin, kernel.axes_of(role), at, 1);
        }
        let [columns, rows] =
            [(Role::Column, &at[0], tile.columns), (Role::Row, &at[1], tile.rows)].map(
                |(role, at, size)| Span::new(role, &shader.bind(format!("{at} * {size}u")), size),
            );

        let (mut start, mut end, mut length) = ("0u".to_owned(), shader.dim(&depth), depth.clone());
        if let Some(parts @ 2..) = parts.known() {
            length = div_ceil(&depth, parts * i64::from(tile.depth)) * i64::from(tile.depth);
            let length = shader.dim(&length);
            start = shader.bind(format!("{} * {length}", at[2]));
            end = shader.bind(format!("min({start} + {length}, {end})"));
        }
        let groups = counts.iter().product();
        let (batch, origin) = (at[3].clone(), origin.into());
        Self { tile, batch, origin, rows, columns, start, end, length, groups, summed, result }
    }

    /// The tile's depth from `first`.
    pub fn depth(&self, first: &str) -> Span {
        Span::new(self.summed, first, self.tile.depth)
    }

    /// Opens the loop over the depth, and gives its counter.
    pub fn open_depth(&self, shader: &mut Shader) -> String {
        shader.open_range([&self.start, &self.end], self.tile.depth, &self.length)
    }

    /// Has `fetch` read the first step's panels, if there is a first step.
    pub fn fetch_first(&self, shader: &mut Shader, fetch: impl FnOnce(&mut Shader, &Span)) {
        let start = shader.snapshot(&self.start);
        self.fetch_from(shader, &start, fetch);
    }

    /// The loop over the depth, for panels that pass through workgroup memory. At each step `put`
    /// leaves there what has been fetched, and `work` uses it while the next panels are on their way.
    /// It is given the loop's counter.
    pub fn pipeline(
        &self,
        shader: &mut Shader,
        put: impl FnOnce(&mut Shader, &Span),
        fetch: impl FnOnce(&mut Shader, &Span),
        work: impl FnOnce(&mut Shader, &str),
    ) {
        let counter = self.open_depth(shader);
        put(shader, &self.depth(&counter));
        shader.line("workgroupBarrier();");
        let next = shader.bind(format!("{counter} + {}u", self.tile.depth));
        self.fetch_from(shader, &next, fetch);
        work(shader, &counter);
        shader.line("workgroupBarrier();");
        shader.close();
    }

    /// Has `fetch` read the panels from `first`, if there are any.
    pub fn fetch_from(
        &self,
        shader: &mut Shader,
        first: &str,
        fetch: impl FnOnce(&mut Shader, &Span),
    ) {
        shader.open(&format!("if {first} < {}", self.end));
        fetch(shader, &self.depth(first));
        shader.close();
    }

    /// The four spots from these offsets in the tile, with `quad` as their products.
    pub fn results(&self, shader: &mut Shader, row: &str, column: &str, quad: &str) -> Vec<Spot> {
        let mut spots = self.spots(shader, row, column, 4);
        self.give(shader, &mut spots, quad);
        spots
    }

    /// So many spots of the result, from these offsets in the tile.
    pub fn spots(&self, shader: &mut Shader, row: &str, column: &str, count: u32) -> Vec<Spot> {
        let row = self.rows.spot(shader, &self.origin, row);
        self.columns.spots(shader, &row, column, count)
    }

    /// Makes `quad` the products of four `spots`.
    pub fn give(&self, shader: &mut Shader, spots: &mut [Spot], quad: &str) {
        for (spot, product) in spots.iter_mut().zip(components(quad)) {
            spot.give(shader, &self.result, &product);
        }
    }

    /// Stores a thread's `sums`. The loop's body takes the first few rows, and the others then move
    /// up into those variables, so a long epilogue is compiled only once.
    pub fn store_sums(&self, shader: &mut Shader, [rows, columns]: [&Share; 2], sums: &Sums) {
        let batch = if shader.prepared.caps.software { 1 } else { 4 };
        let first = shader.open_loop(sums.len(), batch as u32);
        let quad = format!("({} + {first} / 4u * {}u)", rows.quads[0], rows.threads);
        let mut results = Vec::new();
        for (lane, quads) in sums[..batch].iter().enumerate() {
            let row = format!("{quad} * 4u + {first} % 4u + {lane}u");
            for (column, quad) in columns.quad_offsets().iter().zip(quads) {
                results.extend(self.results(shader, &row, column, quad));
            }
        }
        span::store(shader, &results, &shader.kernel().stores);
        for (sum, later) in sums.iter().flatten().zip(sums[batch..].iter().flatten()) {
            emit!(shader, "{sum} = {later};");
        }
        shader.close();
    }

    /// Adds up the `slices` copies of the tile that are in `pool`, and stores the results.
    pub fn store_slices(&self, shader: &mut Shader, slices: u32) {
        let per_row = self.tile.columns / 4;
        let quads = self.tile.rows * per_row;
        add_slices(shader, slices, quads);
        let at = shader.open_shared_loop(quads);
        let quad = shader.snapshot(&format!("pool[{at}]"));
        let (row, column) = (format!("{at} / {per_row}u"), format!("{at} % {per_row}u * 4u"));
        let results = self.results(shader, &row, &column, &quad);
        span::store(shader, &results, &shader.kernel().stores);
        shader.close();
    }
}

/// A second level of sums, which keeps the error of a long one from growing with its length.
pub(crate) struct BlockedSums(Vec<(String, String)>);

impl BlockedSums {
    /// For `sums` to which `threads` share out `length` terms.
    pub fn new(shader: &mut Shader, sums: &Sums, length: &Dim, threads: u32) -> Self {
        let is_short = length.known().is_some_and(|n| n <= LONGEST_PLAIN_SUM * i64::from(threads));
        let long = sums.iter().flatten().filter(|_| !is_short);
        Self(long.map(|sum| (sum.clone(), shader.variable("vec4(0f)"))).collect())
    }

    /// Ends a block now and then. `terms` is about how many each sum has had.
    pub fn step(&self, shader: &mut Shader, terms: &str) {
        if self.0.is_empty() {
            return;
        }
        shader.open(&format!("if ({terms}) % {BLOCK_TERMS}u == 0u"));
        for (sum, total) in &self.0 {
            emit!(shader, "{total} += {sum}; {sum} = vec4(0f);");
        }
        shader.close();
    }

    /// Leaves the totals in the sums.
    pub fn finish(self, shader: &mut Shader) {
        self.0.iter().for_each(|(sum, total)| emit!(shader, "{sum} += {total};"));
    }
}
