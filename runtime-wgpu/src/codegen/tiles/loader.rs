//! An operand on its way to the matrix units: from storage, through registers, to `halves`.

use pleach_graph::DType;
use pleach_kernel::Value;

use super::fragments::{Format, HalfPanel};
use super::panel::Piece;
use super::scale::Scale;
use super::span::{self, Span, Spot, quad};
use crate::codegen::wgsl::{Request, Shader, emit};

pub(crate) struct Loader {
    pub halves: HalfPanel,
    pub held: Vec<Held>,
    pub scale: Option<Scale>,
}

/// One of a thread's pieces of the panel.
pub(crate) struct Held {
    pub piece: Piece,
    request: Request,
    /// The variables that it is received in: quads of `f16`s, or one of `f32`s to be scaled.
    pub quads: Vec<String>,
}

impl Loader {
    pub fn new(shader: &mut Shader, halves: HalfPanel) -> Self {
        let is_scaled = halves.format != Format::Half;
        let nothing = if is_scaled { "vec4(0f)" } else { "vec4(0h)" };
        let held = Vec::from_iter(halves.panel.pieces(shader).into_iter().map(|piece| Held {
            piece,
            request: shader.new_request(),
            quads: (0..halves.panel.lanes / 4).map(|_| shader.variable(nothing)).collect(),
        }));
        Self { halves, held, scale: is_scaled.then(|| Scale::new(shader)) }
    }

    /// Starts to read the panel that has these outer and depth spans.
    pub fn request(&self, shader: &mut Shader, from: &Spot, spans: [&Span; 2]) {
        let panel = &self.halves.panel;
        for Held { piece, request, .. } in &self.held {
            let spots = panel.spots(shader, from, spans, piece);
            shader.request(request, &span::points(&spots), &[panel.value]);
        }
    }

    /// Computes the panel that was requested, which had these spans.
    pub fn receive(&self, shader: &mut Shader, from: &Spot, spans: [&Span; 2]) {
        let panel = &self.halves.panel;
        for Held { piece, request, quads } in &self.held {
            let mut spots = panel.spots(shader, from, spans, piece);
            span::receive(shader, request, &mut spots, &[panel.value]);
            let values = match self.scale {
                Some(_) => vec![quad(&span::evaluate(shader, &spots, panel.value, "0f"))],
                None => rounded(shader, &spots, panel.value),
            };
            quads.iter().zip(values).for_each(|(held, quad)| emit!(shader, "{held} = {quad};"));
        }
    }

    /// Has the scale, if there is one, take note of what was received.
    pub fn observe(&self, shader: &mut Shader) {
        if let Some(scale) = &self.scale {
            self.held.iter().for_each(|held| scale.observe(shader, &held.quads[0]));
        }
    }

    /// Observes what was received, and puts it in `halves`.
    pub fn put(&self, shader: &mut Shader) {
        self.observe(shader);
        for Held { piece, quads, .. } in &self.held {
            let position = self.halves.position(shader, &piece.outer, &piece.depth);
            shader.when(&[&piece.exists], |shader| {
                for (step, held) in (0..).zip(quads) {
                    let planes = self.planes(shader, held);
                    self.halves.put(shader, &position, step, &planes);
                }
            });
        }
    }

    fn planes(&self, shader: &mut Shader, held: &str) -> Vec<String> {
        let Some(scale) = &self.scale else { return vec![held.to_owned()] };
        let scaled = shader.snapshot(&format!("{held} * {}", scale.factor));
        self.halves.format.convert(shader, &scaled)
    }
}

/// `value` at `spots` as quads of `f16`s, with 0 where a position does not exist. Elements that were
/// loaded as `f16`s are not converted.
fn rounded(shader: &mut Shader, spots: &[Spot], value: Value) -> Vec<String> {
    let values = shader.evaluate_terms(&span::points(spots), value);
    let mut words = shader.pack(DType::F16, &values);
    for (word, pair) in words.iter_mut().zip(spots.chunks(2)) {
        if pair[0].inside == pair[1].inside {
            *word = pair[0].masked(shader, word, "0u");
        } else {
            let low = pair[0].masked(shader, "0xffffu", "0u");
            *word = format!("{word} & ({low} | {})", pair[1].masked(shader, "0xffff0000u", "0u"));
        }
    }
    words.chunks(2).map(|pair| format!("bitcast<vec4<f16>>(vec2({}))", pair.join(", "))).collect()
}
