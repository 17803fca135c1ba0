//! Products of panels in workgroup memory, summed in each thread's registers.

use super::panel::{Panel, Piece};
use super::span::{components, quad};
use crate::codegen::wgsl::{Shader, emit};

/// The bytes of an element of `pool`.
pub(crate) const QUAD_BYTES: u32 = 16;

/// Declares `pool`, the workgroup's memory.
pub(crate) fn declare_pool(shader: &mut Shader, quads: u32) {
    shader.declare(&format!("var<workgroup> pool: array<vec4<f32>, {quads}>;"));
}

/// A panel in `pool`. It keeps its lines, so that nothing is transposed on the way in.
#[derive(Clone, Copy)]
pub(crate) struct SharedPanel {
    pub panel: Panel,
    pub start: u32,
}

impl SharedPanel {
    /// Where the next thing in `pool` can start.
    pub fn end(&self) -> u32 {
        let Panel { outer, depth, layout, .. } = self.panel;
        self.start + if layout.along_depth { 4 * self.group_quads() } else { outer * depth / 4 }
    }

    /// A statement that puts `quad` where the elements at these offsets belong.
    pub fn put(&self, outer: &str, depth: &str, quad: &str) -> String {
        let (start, group, line) = (self.start, self.group_quads(), self.line_quads());
        let at = if self.panel.layout.along_depth {
            format!("{outer} % 4u * {group}u + {outer} / 4u * {line}u + {depth} / 4u")
        } else {
            format!("{depth} * {line}u + {outer} / 4u")
        };
        format!("pool[{start}u + {at}] = {quad};")
    }

    /// Puts `quad` in the place of `piece`.
    pub fn put_piece(&self, shader: &mut Shader, piece: &Piece, quad: &str) {
        let put = self.put(&piece.outer, &piece.depth, quad);
        shader.when(&[&piece.exists], |shader| shader.line(&put));
    }

    /// Lines in depth are padded, and grouped by their place in a quad, so that the lines which
    /// neighbouring threads read are in different banks.
    fn line_quads(&self) -> u32 {
        if self.panel.layout.along_depth { self.panel.depth / 4 + 1 } else { self.panel.outer / 4 }
    }

    fn group_quads(&self) -> u32 {
        self.panel.outer / 4 * self.line_quads() + 4
    }

    /// The 4 x 4 elements at these offsets in quads: for each step in depth, the four outer ones.
    fn block(&self, shader: &mut Shader, outer: &str, depth: &str) -> [[String; 4]; 4] {
        let (start, line) = (self.start, self.line_quads());
        let (first, step) = if self.panel.layout.along_depth {
            (format!("{outer} * {line}u + {depth}"), self.group_quads())
        } else {
            (format!("{depth} * {}u + {outer}", 4 * line), line)
        };
        let first = shader.bind(first);
        let lines = [0, 1, 2, 3].map(|line| {
            components(&shader.snapshot(&format!("pool[{first} + {}u]", start + line * step)))
        });
        match self.panel.layout.along_depth {
            true => [0, 1, 2, 3].map(|depth| lines.each_ref().map(|line| line[depth].clone())),
            false => lines,
        }
    }
}

/// One thread's rows or columns: quads that are `threads` quads apart.
pub(crate) struct Share {
    /// Their offsets, in quads.
    pub quads: Vec<String>,
    pub threads: u32,
}

impl Share {
    /// A sum for each of its positions, and each quad of `columns`.
    pub fn sums(&self, shader: &mut Shader, columns: &Self) -> Sums {
        new_sums(shader, 4 * self.quads.len() as u32, columns.quads.len() as u32, "vec4(0f)")
    }

    /// The share of `size` positions that the thread at `place` among `threads` has.
    pub fn new(shader: &mut Shader, place: &str, threads: u32, size: u32) -> Self {
        let firsts = (0..size / 4).step_by(threads as usize);
        let quads = firsts.map(|first| shader.bind(format!("{place} + {first}u"))).collect();
        Self { quads, threads }
    }

    /// The offset of each of its positions.
    pub fn offsets(&self) -> Vec<String> {
        let lanes = |quad| (0..4).map(move |lane| format!("({quad} * 4u + {lane}u)"));
        self.quads.iter().flat_map(lanes).collect()
    }

    /// The offset of each of its quads.
    pub fn quad_offsets(&self) -> Vec<String> {
        self.offsets().into_iter().step_by(4).collect()
    }
}

/// For each of a thread's rows, a variable for each quad of columns.
pub(crate) type Sums = Vec<Vec<String>>;

/// Sums that each start as `zeros`: a quad, or a fragment.
pub(crate) fn new_sums(shader: &mut Shader, rows: u32, columns: u32, zeros: &str) -> Sums {
    (0..rows).map(|_| (0..columns).map(|_| shader.variable(zeros)).collect()).collect()
}

/// Adds to `sums` the product over `count` quads in depth. `firsts` are where those start in each
/// of the two panels.
pub(crate) fn multiply(
    shader: &mut Shader,
    [(left, rows), (right, columns)]: [(&SharedPanel, &Share); 2],
    firsts: [&str; 2],
    count: u32,
    sums: &Sums,
) {
    repeat(shader, count, |shader, step| {
        let depths = firsts.map(|first| shader.bind(format!("{first} + {step}")));
        let lefts: Vec<_> =
            rows.quads.iter().map(|at| left.block(shader, at, &depths[0])).collect();
        for (column, at) in columns.quads.iter().enumerate() {
            for (depth, rights) in right.block(shader, at, &depths[1]).iter().enumerate() {
                let rights = shader.snapshot(&quad(rights));
                for (left, row) in lefts.iter().flat_map(|block| &block[depth]).zip(sums) {
                    emit!(shader, "{0} = fma(vec4({left}), {rights}, {0});", row[column]);
                }
            }
        }
    });
}

/// Writes `body` to run `count` times. A software device gains nothing by unrolling, and is slow
/// to compile it.
pub(crate) fn repeat(shader: &mut Shader, count: u32, mut body: impl FnMut(&mut Shader, &str)) {
    if shader.prepared.caps.software && count > 1 {
        let step = shader.open_loop(i64::from(count), 1);
        body(shader, &step);
        shader.close();
    } else {
        (0..count).for_each(|step| body(shader, &format!("{step}u")));
    }
}

/// Adds up `slices` runs of `quads` at the start of `pool`, into the first.
pub(crate) fn add_slices(shader: &mut Shader, mut slices: u32, quads: u32) {
    /// The terms that a thread adds between barriers.
    const RADIX: u32 = 16;
    shader.line("workgroupBarrier();");
    while slices > 1 {
        let terms = slices.min(RADIX);
        slices /= terms;
        let at = shader.open_shared_loop(slices * quads);
        let terms: Vec<_> =
            (0..terms).map(|n| format!("pool[{at} + {}u]", n * slices * quads)).collect();
        emit!(shader, "pool[{at}] = {};", terms.join(" + "));
        shader.close();
        shader.line("workgroupBarrier();");
    }
}
