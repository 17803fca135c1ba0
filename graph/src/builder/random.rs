//! Random numbers from a key and a counter.

use super::Value;
use crate::{DType, Distribution, Op, Shape};

/// Random numbers that depend only on a key, a counter and their position. Every device gives the
/// same bits, and they fuse like any elementwise op.
///
/// One key and counter always give the same numbers, so take [another](Self::next) for each draw, and
/// feed a new counter or key to each run.
///
/// ```
/// # use pleach_graph::{DType, Graph, Random, shape};
/// let g = Graph::new();
/// let step = g.state("step", DType::U32, shape![]);
/// let random = Random::new(g.scalar(DType::U64, 42), step);
/// let noise = random.normal(DType::F32, [8, 100]);
/// g.output("token", random.next().categorical(noise, -1));
/// g.update(step, step + 2);
/// assert_eq!(g.check(), Ok(()));
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Random<'g> {
    /// The high and the low word.
    key: [Value<'g>; 2],
    counter: Value<'g>,
}

impl<'g> Random<'g> {
    /// The name of a state of two `u32` counters, which a program fills in unless it is given.
    ///
    /// Both go up by 1 with each run or new session. The first starts at 0, and the second at a number
    /// that differs from program to program. Imported ONNX models draw by them.
    pub const STATE: &'static str = "random#";

    /// Both are integer scalars. The key has 64 bits, and the low 32 of the counter count.
    #[track_caller]
    pub fn new(key: Value<'g>, counter: Value<'g>) -> Self {
        for given in [key, counter] {
            if !given.dtype().is_integer() || given.rank() > 0 {
                let _ =
                    key.graph.fail("random", format!("{} is not an integer scalar", given.ty()));
            }
        }
        let key = key.cast(DType::I64);
        let key = [(key >> 32).cast(DType::U32), key.cast(DType::U32)];
        Self { key, counter: counter.cast(DType::U32) }
    }

    /// The numbers of the next counter, which have nothing to do with these.
    #[track_caller]
    pub fn next(self) -> Self {
        Self { counter: self.counter + 1, ..self }
    }

    /// Any `u32`s. At the counter 0, they are those of JAX for the same key.
    #[track_caller]
    pub fn bits(self, shape: impl Into<Shape>) -> Value<'g> {
        self.draw(Distribution::Bits, self.positions(shape.into()))
    }

    /// Floats from 0 to below 1, evenly spaced by the gap above 1 in `dtype`.
    #[track_caller]
    pub fn uniform(self, dtype: DType, shape: impl Into<Shape>) -> Value<'g> {
        let positions = self.positions(shape.into());
        let bits = self.draw(Distribution::Bits, positions);
        let fraction = |bits: Value<'g>, count: u32| {
            (bits >> (u32::BITS - count)).cast(DType::I32).cast(dtype) / (1_i64 << count)
        };
        self.counter.graph.attempt("uniform", || match dtype {
            DType::BF16 => Ok(fraction(bits, 7)),
            DType::F16 => Ok(fraction(bits, 10)),
            DType::F32 => Ok(fraction(bits, 23)),
            DType::F64 => {
                // No element has a position with the top bit set.
                let more = self.draw(Distribution::Bits, !positions);
                Ok(fraction(bits, 26) + fraction(more, 26) / (1 << 26))
            }
            _ => Err(format!("it is not defined on {dtype}")),
        })
    }

    /// Floats of mean 0 and variance 1. They are drawn as `f32`s, up to 6.3 from the mean.
    #[track_caller]
    pub fn normal(self, dtype: DType, shape: impl Into<Shape>) -> Value<'g> {
        if !dtype.is_float() {
            return self.counter.graph.fail("normal", format!("it is not defined on {dtype}"));
        }
        self.draw(Distribution::Normal, self.positions(shape.into())).cast(dtype)
    }

    /// An `i64` position along `axis`, which stays with size 1. Each is drawn with the chance that
    /// the softmax of `logits` gives it.
    #[track_caller]
    pub fn categorical(self, logits: Value<'g>, axis: isize) -> Value<'g> {
        if !logits.dtype().is_float() {
            return logits.graph.fail("categorical", format!("{} are not logits", logits.ty()));
        }
        let noise = self.draw(Distribution::Gumbel, self.positions(logits.shape()));
        // Beside large logits, the noise would be rounded away.
        let logits = logits.widened();
        (logits - logits.max(axis) + noise.cast(logits.dtype())).argmax(axis)
    }

    #[track_caller]
    fn positions(self, shape: Shape) -> Value<'g> {
        self.counter.graph.iota(shape.elements()).reshape(shape).cast(DType::U32)
    }

    #[track_caller]
    fn draw(self, distribution: Distribution, positions: Value<'g>) -> Value<'g> {
        let words = [self.key[0], self.key[1], self.counter, positions];
        positions.graph.apply(Op::Random(distribution), &words)
    }
}
