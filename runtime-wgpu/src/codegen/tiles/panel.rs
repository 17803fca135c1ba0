//! A workgroup's share of an operand, and how its threads fetch it.

use pleach_kernel::{Kernel, Role, Value};

use super::span::{self, Layout, Span, Spot};
use crate::codegen::wgsl::{Prepared, Shader};

/// `outer` by `depth` elements of an operand. Its *lines* run the way that memory does.
#[derive(Clone, Copy)]
pub(crate) struct Panel {
    pub value: Value,
    pub outer: u32,
    pub depth: u32,
    pub along_depth: bool,
    /// The elements in a piece.
    pub lanes: u32,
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
        let along_depth = Layout::of(kernel, value, outer.0, depth.0).along_depth;
        Self { value, outer: outer.1, depth: depth.1, along_depth, lanes: 4 }
    }

    /// Of something outer and something in depth: the one across the lines, and the one along them.
    pub fn oriented<T>(&self, outer: T, depth: T) -> (T, T) {
        if self.along_depth { (outer, depth) } else { (depth, outer) }
    }

    /// This thread's pieces. Neighbouring threads get neighbouring ones.
    pub fn pieces(&self, shader: &mut Shader) -> Vec<Piece> {
        let (lines, length) = self.oriented(self.outer, self.depth);
        let (per_line, threads) = (length / self.lanes, shader.threads);
        let piece = |first: u32| {
            let (line, within) = match threads % per_line {
                0 => (format!("thread / {per_line}u + {}u", first / per_line), "thread".to_owned()),
                _ => (format!("(thread + {first}u) / {per_line}u"), format!("(thread + {first}u)")),
            };
            let mut line = shader.bind(line);
            let exists = (first + threads > lines * per_line).then(|| {
                let exists = shader.bind(format!("{line} < {lines}u"));
                line = shader.bind(format!("min({line}, {}u)", lines - 1));
                exists
            });
            let within = shader.bind(format!("{within} % {per_line}u * {}u", self.lanes));
            let (outer, depth) = self.oriented(line, within);
            Piece { outer, depth, exists }
        };
        (0..lines * per_line).step_by(threads as usize).map(piece).collect()
    }

    /// The elements of `piece`. Those past the end of the sum are 0.
    pub fn fetch(
        &self,
        shader: &mut Shader,
        prepared: &Prepared,
        from: &Spot,
        [outer, depth]: [&Span; 2],
        piece: &Piece,
    ) -> Vec<String> {
        let (outer_lanes, depth_lanes) = self.oriented(1, self.lanes);
        let mut spots = Vec::new();
        for spot in outer.spots(shader, &prepared.kernel, from, &piece.outer, outer_lanes) {
            let spot = spot.unconditional();
            spots.extend(depth.spots(shader, &prepared.kernel, &spot, &piece.depth, depth_lanes));
        }
        span::evaluate(shader, prepared, &spots, self.value, "0f")
    }
}
