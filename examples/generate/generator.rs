//! A text that a model continues. The text, its length and the choice of each token stay on the device,
//! so the host has no part in a run of tokens until it wants to see them.

use pleach::{DType, Engine, Graph, Random, Session, Tensor, Value};

use crate::llama::{Decoder, Model, Result};

/// Attention reads a multiple of this many keys, so that sizes seldom change.
const WINDOW_STEP: usize = 64;

/// A draw from the `likeliest` few tokens.
#[derive(Clone, Copy)]
pub struct Sampling {
    pub temperature: f64,
    pub likeliest: usize,
    pub seed: u32,
}

impl Sampling {
    fn draw<'g>(self, logits: Value<'g>, position: Value<'g>) -> Value<'g> {
        let (logits, tokens) = logits.top_k(-1, self.likeliest);
        let random = Random::new(logits.graph().scalar(DType::U32, self.seed), position);
        tokens.take_along(-1, random.categorical(logits / self.temperature, -1))
    }
}

pub struct Generator {
    session: Session,
    capacity: usize,
    /// The tokens in the text, and how many of them the model has read.
    length: usize,
    past: usize,
    /// The sizes of `new` and `window`.
    sizes: [usize; 2],
}

impl Generator {
    /// For texts of up to `capacity` tokens. Without `sampling` it always takes the likeliest token.
    pub fn new(
        engine: &Engine,
        model: &Model,
        capacity: usize,
        sampling: Option<Sampling>,
    ) -> Result<Self> {
        // A step reads `new` tokens, and writes one after them.
        let graph = Graph::new();
        let (text, past) = (
            graph.state("text", DType::U32, [capacity + 1]),
            graph.state("past", DType::I32, [0; 0]),
        );
        let [new, window] = ["new", "window"].map(|name| graph.dimension(name));
        let decoder = Decoder::new(&graph, model, capacity, past, [new.clone(), window]);
        let x = decoder.hidden(text.gather(0, decoder.positions))?;
        let logits = decoder.logits(x.slice(0, &new - 1, 1))?;
        let end = past + graph.size(new).cast(DType::I32);
        let next = sampling.map_or_else(|| logits.argmax(-1), |own| own.draw(logits, end));
        graph.update(text, text.update_slice(0, next.cast(DType::U32).reshape([1]), end));
        graph.update(past, end);
        let session = engine.compile(&graph)?.session(pleach::NO_INPUTS)?;
        Ok(Self { session, capacity, length: 0, past: 0, sizes: [0; 2] })
    }

    /// Starts a text with `prompt`.
    pub fn begin(&mut self, prompt: &[u32]) -> Result<()> {
        if !(1..=self.capacity).contains(&prompt.len()) {
            return Err(format!("a prompt needs 1 to {} tokens", self.capacity).into());
        }
        let token = |at| prompt.get(at).copied().unwrap_or(0);
        self.session.set("text", Tensor::from_fn(&[self.capacity + 1], token))?;
        self.session.set("past", Tensor::scalar(0))?;
        (self.length, self.past) = (prompt.len(), 0);
        Ok(())
    }

    /// Adds `count` tokens to the text, and gives them.
    pub fn extend(&mut self, count: usize) -> Result<Vec<u32>> {
        let (start, end) = (self.length, self.length + count);
        if end > self.capacity + 1 {
            return Err(format!("a text holds only {} tokens", self.capacity + 1).into());
        }
        while self.length < end {
            let new = self.length - self.past;
            let steps = if new == 1 { end - self.length } else { 1 };
            let window = (self.length + steps - 1).next_multiple_of(WINDOW_STEP).min(self.capacity);
            if std::mem::replace(&mut self.sizes, [new, window]) != [new, window] {
                self.session.set_dimension("new", new)?;
                self.session.set_dimension("window", window)?;
            }
            self.session.step(steps)?;
            self.length += steps;
            self.past = self.length - 1;
        }
        Ok(self.session.state("text")?.to_host()?.as_slice()?[start..end].to_vec())
    }
}
