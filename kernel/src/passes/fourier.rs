//! A Fourier transform as maps.
//!
//! Each *stage* joins `radix` transforms of one *span* into one that is so many times as long, in
//! Stockham's arrangement: two arrays take turns, and the result needs no reordering. A length that is
//! named or has a large prime factor goes by Bluestein's method: with a *chirp*, `e^(-iπt²/n)`, the
//! transform is a convolution, and that can be padded to a power of two.

use std::f64::consts::TAU;

use pleach_graph::{BinaryOp, Dim, Scalar, UnaryOp};

use super::{Array, MultiPass, Pass, Slot};
use crate::{Axis, Bound, Extent, Form, Guard, Index, Inst, Kernel, Role, Ty, Value};

/// In the order in which they are tried. A stage's code grows with the square of its radix.
const RADICES: [i64; 8] = [8, 4, 2, 9, 3, 5, 7, 11];

/// A named length has so many stages of radix 4, which reach the largest buffer. Those that it does
/// not need have no positions.
const NAMED_STAGES: u32 = 15;

/// The real and the imaginary part.
type Complex = [Value; 2];

/// Arrays of which the one whose guard holds has a result.
type Found = Vec<(Array, Guard)>;

struct Passes {
    made: MultiPass,
    ty: Ty,
}

/// A pass being written, with arithmetic on complex numbers.
struct Map {
    pass: Pass,
    ty: Ty,
}

impl Kernel {
    pub(super) fn fourier_passes(&self, parts: Complex) -> MultiPass {
        let (lines, length) = (self.extent(Role::Row), self.extent(Role::Depth));
        let mut passes = Passes { made: MultiPass::default(), ty: self.body.ty(parts[0]) };
        let output = Array { slot: Slot::Output(0), operand: self.outputs[0].clone() };
        let (mut arrays, radices) = ([output, passes.array(&lines * &length)], radices(&length));
        // The last stage must end in the output.
        arrays.rotate_left(radices.as_ref().map_or(1, |radices| radices.len() % 2));

        let mut first =
            Map { pass: Self { form: Form::MapReduce, ..self.clone() }.into(), ty: passes.ty };
        first.pass.kernel.axes.iter_mut().for_each(|axis| axis.role = Role::Parallel);
        first.store(&arrays[0], self.flat_index_over(&[Role::Row, Role::Depth]), parts);
        passes.made.passes.push(first.pass);
        match radices {
            Some(radices) => {
                let roots = passes.roots(&length, &length, |_, power| power);
                passes.stages(&arrays, &roots, [&lines, &length], &radices);
            }
            None => passes.by_convolution(&arrays, &lines, &length),
        }
        passes.made
    }
}

/// Radices whose product is `length`, if it is a number that has such.
fn radices(length: &Dim) -> Option<Vec<i64>> {
    let (mut rest, mut radices) = (length.known()?, Vec::new());
    while rest > 1 {
        radices.push(RADICES.into_iter().find(|radix| rest % radix == 0)?);
        rest /= radices[radices.len() - 1];
    }
    Some(radices)
}

/// The least power of two from `least` on. If that is named, of four.
fn padded(least: Dim) -> Dim {
    if let Some(least) = least.known() {
        return ((least as u64).next_power_of_two() as i64).into();
    }
    let powers = (0..NAMED_STAGES).map(|stage| 4_i64.pow(stage));
    let growth: Dim =
        powers.map(|power| (&least - power).at_least(0).at_most(1) * (3 * power)).sum();
    // As one symbol, it keeps the indices short.
    (growth + 1).at_most(i64::from(i32::MAX))
}

impl Passes {
    fn array(&mut self, numbers: Dim) -> Array {
        self.made.add_array(self.ty, numbers * 2)
    }

    /// Adds the map that `write` makes of the positions along axes of these `sizes`.
    fn map<const N: usize>(&mut self, sizes: [&Dim; N], write: impl FnOnce(&mut Map, [Index; N])) {
        let mut axes = Vec::new();
        let positions = sizes.map(|size| {
            axes.extend(
                (*size != Dim::ONE).then(|| Extent { size: size.clone(), role: Role::Parallel }),
            );
            if *size == Dim::ONE { Index::ZERO } else { Axis(axes.len() - 1).into() }
        });
        let mut map = Map { pass: Kernel::empty(axes).into(), ty: self.ty };
        write(&mut map, positions);
        self.made.passes.push(map.pass);
    }

    /// A table of `count` roots of unity of this `order`, each to the `power` of its position.
    fn roots(
        &mut self,
        count: &Dim,
        order: &Dim,
        power: impl FnOnce(&mut Map, Value) -> Value,
    ) -> Array {
        let table = self.array(count.clone());
        self.map([count], |map, [at]| {
            let position = map.push(Inst::Index(at.clone()));
            let power = power(map, position);
            let root = map.root(power, order);
            map.store(&table, at, root);
        });
        table
    }

    /// Transforms the lines in the first of `arrays`.
    fn stages(
        &mut self,
        arrays: &[Array; 2],
        roots: &Array,
        [lines, length]: [&Dim; 2],
        radices: &[i64],
    ) {
        let mut span = 1;
        for (nth, &radix) in radices.iter().enumerate() {
            let (from, to) = (&arrays[nth % 2], &arrays[(nth + 1) % 2]);
            let joined = length.floor_div(span * radix);
            self.map([lines, &joined, &span.into()], |map, [line, group, at]| {
                let first = line * length + at.clone();
                let terms = Vec::from_iter((0..radix).map(|term| {
                    let index =
                        first.clone() + group.clone() * span + (&joined * (span * term)).into();
                    let number = map.load(from, index, &[]);
                    if term == 0 || span == 1 {
                        return number;
                    }
                    let turn = map.load(roots, at.clone() * (&joined * term), &[]);
                    map.product(number, turn)
                }));
                for (frequency, sum) in (0..).zip(map.small_transform(&terms)) {
                    let index = first.clone() + group.clone() * (span * radix);
                    map.store(to, index + Dim::from(span * frequency).into(), sum);
                }
            });
            span *= radix;
        }
    }

    /// Like [`stages`](Self::stages), for a `length` from [`padded`].
    fn padded_stages(
        &mut self,
        arrays: [&Array; 2],
        roots: &Array,
        [lines, length]: [&Dim; 2],
    ) -> Found {
        let (arrays, known) = (arrays.map(Array::clone), radices(length));
        let radices = known.clone().unwrap_or(vec![4; NAMED_STAGES as usize]);
        self.stages(&arrays, roots, [lines, length], &radices);
        if known.is_some() {
            return vec![(arrays[radices.len() % 2].clone(), Guard::new())];
        }
        // An even power of 4 is 1 more than a multiple of 5, and an odd one 4 more.
        let rest = length - length.floor_div(5) * 5;
        let guard = |wanted: i64| vec![Bound { index: (&rest - wanted).into(), limit: Dim::ONE }];
        arrays.into_iter().zip([1, 4].map(guard)).collect()
    }

    fn by_convolution(&mut self, [signal, output]: &[Array; 2], lines: &Dim, length: &Dim) {
        let long = padded(length * 2 - 1);
        let roots = self.roots(&long, &long, |_, power| power);
        let chirp = self.roots(length, &(length * 2), |map, at| {
            let order = map.push(Inst::Index((length * 2).at_least(1).into()));
            let [at, order] = [at, order].map(|narrow| map.push(Inst::Convert(Ty::I64, narrow)));
            let square = map.push(Inst::Binary(BinaryOp::Mul, at, at));
            let power = map.push(Inst::Binary(BinaryOp::Rem, square, order));
            map.push(Inst::Convert(Ty::I32, power))
        });
        let below =
            |index: &Index, limit: &Dim| Bound { index: index.clone(), limit: limit.clone() };

        // The filter is one more line, after those of the signal.
        let all = lines + 1;
        let [a, b, c] = [(); 3].map(|()| self.array(&all * &long));
        self.map([&all, &long], |map, [line, at]| {
            let (is_signal, mirrored) =
                (below(&line, lines), at.clone() * -1 + long.clone().into());
            let [ahead, behind] =
                [&at, &mirrored].map(|at| map.load(&chirp, at.clone(), &[below(at, length)]));
            let guard = [is_signal.clone(), below(&at, length)];
            let number = map.load(signal, line.clone() * length + at.clone(), &guard);
            let (turned, [real, imaginary]) =
                (map.product(number, ahead), map.each(BinaryOp::Add, ahead, behind));
            let filter = [real, map.push(Inst::Unary(UnaryOp::Neg, imaginary))];
            let is_signal = map.push(Inst::Holds(is_signal));
            let chosen =
                [0, 1].map(|part| map.push(Inst::Select(is_signal, turned[part], filter[part])));
            map.store(&a, line * &long + at, chosen);
        });
        let spectra = self.padded_stages([&a, &b], &roots, [&all, &long]);

        // With the parts swapped, before and after, the transform turns the other way.
        self.map([lines, &long], |map, [line, at]| {
            let own = line * &long + at.clone();
            let [signal, filter] =
                [own.clone(), at + (lines * &long).into()].map(|at| map.find(&spectra, at));
            let [real, imaginary] = map.product(signal, filter);
            map.store(&c, own, [imaginary, real]);
        });
        let filtered = self.padded_stages([&c, &a], &roots, [lines, &long]);
        self.map([lines, length], |map, [line, at]| {
            let [imaginary, real] = map.find(&filtered, line.clone() * &long + at.clone());
            let (turn, count) = (map.load(&chirp, at.clone(), &[]), map.float(long.clone()));
            let sum = map.product([real, imaginary], turn);
            let mean = map.each(BinaryOp::Div, sum, [count; 2]);
            map.store(output, line * length + at, mean);
        });
    }
}

impl Map {
    fn push(&mut self, inst: Inst) -> Value {
        self.pass.kernel.body.push(inst)
    }

    fn constant(&mut self, number: f64) -> Value {
        self.pass.kernel.body.constant(self.ty, Scalar::Float(number))
    }

    fn float(&mut self, dim: Dim) -> Value {
        let whole = self.push(Inst::Index(dim.into()));
        self.push(Inst::Convert(self.ty, whole))
    }

    /// The number at `index`, or 0 where `bounds` fail.
    fn load(&mut self, array: &Array, index: Index, bounds: &[Bound]) -> Complex {
        [0, 1].map(|part| {
            let mut load = self.pass.read(array, index.clone() * 2 + Dim::from(part).into());
            if let Inst::Load { guard, .. } = &mut load {
                *guard = bounds.to_vec();
            }
            self.push(load)
        })
    }

    fn find(&mut self, found: &Found, index: Index) -> Complex {
        let loads = Vec::from_iter(
            found.iter().map(|(array, guard)| self.load(array, index.clone(), guard)),
        );
        loads[1..].iter().fold(loads[0], |sum, &load| self.each(BinaryOp::Add, sum, load))
    }

    fn store(&mut self, array: &Array, index: Index, number: Complex) {
        for (part, value) in (0..2).zip(number) {
            self.pass.write(array, index.clone() * 2 + Dim::from(part).into(), value);
        }
    }

    fn each(&mut self, op: BinaryOp, a: Complex, b: Complex) -> Complex {
        [0, 1].map(|part| self.push(Inst::Binary(op, a[part], b[part])))
    }

    fn product(&mut self, [a, b]: Complex, [c, d]: Complex) -> Complex {
        let minus_b = self.push(Inst::Unary(UnaryOp::Neg, b));
        let [ac, ad] = self.each(BinaryOp::Mul, [a, a], [c, d]);
        [Inst::Fma(minus_b, d, ac), Inst::Fma(b, c, ad)].map(|inst| self.push(inst))
    }

    /// `e^(-2πi power / order)`, for an `I32` from 0 to `order`.
    fn root(&mut self, power: Value, order: &Dim) -> Complex {
        // An angle near 0 has a smaller error than one near a whole turn.
        let whole = self.push(Inst::Index(order.clone().into()));
        let back = self.push(Inst::Binary(BinaryOp::Sub, whole, power));
        let (is_late, ahead) = (
            self.push(Inst::Binary(BinaryOp::Lt, back, power)),
            self.push(Inst::Unary(UnaryOp::Neg, power)),
        );
        let nearest = self.push(Inst::Select(is_late, back, ahead));
        let (nearest, order) =
            (self.push(Inst::Convert(self.ty, nearest)), self.float(order.clone()));
        let (turns, turn) = (self.push(Inst::ExactDiv(nearest, order)), self.constant(TAU));
        let angle = self.push(Inst::Binary(BinaryOp::Mul, turns, turn));
        [UnaryOp::Cos, UnaryOp::Sin].map(|op| self.push(Inst::Unary(op, angle)))
    }

    /// The transform of a few `numbers`, written out. An even count is taken in halves.
    fn small_transform(&mut self, numbers: &[Complex]) -> Vec<Complex> {
        let count = numbers.len();
        if count % 2 == 1 {
            let sum = |frequency: usize| {
                (1..count).fold(numbers[0], |sum, nth| {
                    let term = self.turned(numbers[nth], nth * frequency % count, count);
                    self.each(BinaryOp::Add, sum, term)
                })
            };
            return (0..count).map(sum).collect();
        }
        let [even, odd] = [0, 1].map(|first| {
            self.small_transform(&Vec::from_iter(numbers[first..].iter().copied().step_by(2)))
        });
        let sum = |frequency: usize| {
            let (op, nth) = (
                if 2 * frequency < count { BinaryOp::Add } else { BinaryOp::Sub },
                frequency % even.len(),
            );
            let turned = self.turned(odd[nth], nth, count);
            self.each(op, even[nth], turned)
        };
        (0..count).map(sum).collect()
    }

    /// `number` times `e^(-2πi power / order)`.
    fn turned(&mut self, number: Complex, power: usize, order: usize) -> Complex {
        if power == 0 {
            return number;
        } else if 4 * power == order {
            return [number[1], self.push(Inst::Unary(UnaryOp::Neg, number[0]))];
        }
        let angle = -TAU * power as f64 / order as f64;
        let root = [angle.cos(), angle.sin()].map(|part| self.constant(part));
        self.product(number, root)
    }
}
