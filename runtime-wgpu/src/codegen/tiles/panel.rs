//! A workgroup's share of an operand, and how its threads fetch it.

use pleach_kernel::{Kernel, Role, Value};

use super::span::{self, Layout, Span, Spot};
use crate::codegen::wgsl::Shader;

/// `outer` by `depth` elements of an operand. Its *lines* run the way that memory does.
#[derive(Clone, Copy)]
pub(crate) struct Panel {
    pub value: Value,
    pub outer: u32,
    pub depth: u32,
    pub layout: Layout,
    /// The elements in a piece.
    pub lanes: u32,
    /// How far [apart](spaced) the lines of neighbouring threads are.
    pub spacing: u32,
}

/// Neighbours on a line, which one thread fetches. The offsets are those of the first.
#[derive(Clone)]
pub(crate) struct Piece {
    pub outer: String,
    pub depth: String,
    /// If there are fewer pieces than threads, the condition on which this thread has one.
    pub exists: Option<String>,
}

impl Panel {
    /// A panel of `value` in pieces of four, with a role and a size for each side.
    pub fn new(kernel: &Kernel, value: Value, outer: (Role, u32), depth: (Role, u32)) -> Self {
        let layout = Layout::of(kernel, value, outer.0, depth.0);
        Self { value, outer: outer.1, depth: depth.1, layout, lanes: 4, spacing: 1 }
    }

    /// A panel of `value` that the workgroup computes, and so lays out as it likes.
    pub fn computed(value: Value, outer: u32, depth: u32) -> Self {
        Self { value, outer, depth, layout: Layout::PLAIN, lanes: 4, spacing: 1 }
    }

    /// Of something outer and something in depth: the one across the lines, and the one along them.
    pub fn oriented<T>(&self, outer: T, depth: T) -> (T, T) {
        if self.layout.along_depth { (outer, depth) } else { (depth, outer) }
    }

    /// This thread's pieces. Neighbouring threads get neighbouring ones.
    pub fn pieces(&self, shader: &mut Shader) -> Vec<Piece> {
        let (lines, length) = self.oriented(self.outer, self.depth);
        let (per_line, threads) = (length / self.lanes, shader.threads);
        let piece = |first: u32| {
            let (ahead, own) = match threads % (per_line * if self.spacing > 1 { 8 } else { 1 }) {
                0 => (first / per_line, "thread".to_owned()),
                _ => (0, format!("(thread + {first}u)")),
            };
            let line = spaced(shader, &format!("({own} / {per_line}u)"), self.spacing);
            let mut line = shader.bind(format!("{line} + {ahead}u"));
            let exists = (first + threads > lines * per_line).then(|| {
                let exists = shader.bind(format!("{line} < {lines}u"));
                line = shader.bind(format!("min({line}, {}u)", lines - 1));
                exists
            });
            let within = shader.bind(format!("{own} % {per_line}u * {}u", self.lanes));
            let (outer, depth) = self.oriented(line, within);
            Piece { outer, depth, exists }
        };
        (0..lines * per_line).step_by(threads as usize).map(piece).collect()
    }

    /// The elements of `piece`. Those past the end of the sum are 0.
    pub fn fetch(
        &self,
        shader: &mut Shader,
        from: &Spot,
        spans: [&Span; 2],
        piece: &Piece,
    ) -> Vec<String> {
        let spots = self.spots(shader, from, spans, piece);
        span::evaluate(shader, &spots, self.value, "0f")
    }

    /// Where the elements of `piece` are, in the panel that has these spans.
    pub fn spots(
        &self,
        shader: &mut Shader,
        from: &Spot,
        [outer, depth]: [&Span; 2],
        piece: &Piece,
    ) -> Vec<Spot> {
        let (outer_lanes, depth_lanes) = self.oriented(1, self.lanes);
        let mut spots = Vec::new();
        for spot in outer.spots(shader, from, &piece.outer, outer_lanes) {
            let spot = spot.unconditional();
            spots.extend(depth.spots(shader, &spot, &piece.depth, depth_lanes));
        }
        spots
    }
}

/// The `line`th line, in an order in which those of each eight are `spacing` apart.
///
/// Workgroup memory serves 128 bytes at once, if they are in different banks. Padded lines start an
/// odd multiple of 16 bytes apart, so runs of `16 * spacing` bytes from such lines are.
pub(crate) fn spaced(shader: &mut Shader, line: &str, spacing: u32) -> String {
    let count = 8 / spacing;
    match spacing {
        1 => line.to_owned(),
        _ => shader.bind(format!(
            "{line} / 8u * 8u + {line} % {count}u * {spacing}u + {line} % 8u / {count}u"
        )),
    }
}
