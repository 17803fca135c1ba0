//! The arithmetic of functions, lane by lane. The compiler turns each group into vector code.

use std::ops::{BitAnd, BitOr, BitXor};

use fearless_simd::Level;
use half::f16;
use pleach_graph::{BinaryOp, ReduceOp, UnaryOp};
use pleach_kernel::Ty;

use super::invocation::{Handler, Operands};
use crate::machine::Isa;
use crate::vector_ir::{Class, GROUP, Op, Shuffle};

/// Evaluates `$body` with `$T` as the Rust type of `$ty`, among the types listed.
macro_rules! with_type {
    ($ty:expr, $T:ident in floats => $body:expr) => {
        with_type!($ty, $T in [F32 f32, F64 f64] => $body)
    };
    ($ty:expr, $T:ident in integers => $body:expr) => {
        with_type!($ty, $T in [I32 i32, U32 u32, I64 i64] => $body)
    };
    ($ty:expr, $T:ident in numbers => $body:expr) => {
        with_type!($ty, $T in [F32 f32, F64 f64, I32 i32, U32 u32, I64 i64] => $body)
    };
    ($ty:expr, $T:ident in [$($variant:ident $rust:ty),*] => $body:expr) => {
        match $ty {
            $(Ty::$variant => {
                type $T = $rust;
                $body
            })*
            other => unreachable!("a function has no such op on {other:?}"),
        }
    };
}

/// The handler that applies a closure to each lane.
macro_rules! mapping {
    (|$operands:tt: $ty:ty| $body:expr) => {
        |on| {
            map(
                on,
                #[inline(always)]
                |$operands: $ty| $body,
            )
        }
    };
}

/// The handler of `op`, whose result has `class`; none if that is an integer.
pub(super) fn handler(op: Op, class: Class, level: Level) -> Option<Handler> {
    let bits = if class == Class::Wide { Ty::I64 } else { Ty::I32 };
    Some(match op {
        Op::Number(_) | Op::Argument(..) | Op::Integer(..) | Op::FirstLane(_) | Op::Load(_) => {
            return None;
        }
        Op::Constant(..) => with_type!(bits, T in integers => |on| fill(on, on.word() as T)),
        Op::LaneNumbers => |on| write_each(on, |lane| lane as i32),
        Op::Splat(_) => |on| fill(on, read::<i64>(on, 0, 0) as i32),
        Op::Copy(_) => with_type!(bits, T in integers => mapping!(|[a]: [T; 1]| a)),
        Op::Unary(op, ty, _) => unary(op, ty),
        Op::Binary(op, ty, ..) => binary(op, ty),
        Op::Fma { ty, negated, .. } => {
            let is_fused = Isa::of(level).has_fma();
            if is_fused { fma::<true>(ty, negated) } else { fma::<false>(ty, negated) }
        }
        Op::Select(..) if class == Class::Wide => select::<i64>,
        Op::Select(..) => select::<i32>,
        Op::Convert { from, to, .. } => with_type!(from, A in numbers => {
            with_type!(to, B in numbers => mapping!(|[a]: [A; 1]| a as B))
        }),
        Op::RoundToHalf(_) => mapping!(|[a]: [f32; 1]| f16::from_f32(a).to_f32()),
        Op::Shuffle(Shuffle::Last, _) => {
            with_type!(bits, T in integers => |on| fill(on, read::<T>(on, 0, on.lanes() - 1)))
        }
        Op::Shuffle(..)
        | Op::LoadQuads { .. }
        | Op::Interleave { .. }
        | Op::Blend { .. }
        | Op::Truncate(_)
        | Op::Nearest(_) => {
            unreachable!("{op:?} is only for vectors in registers")
        }
        Op::Fold(op, ty, _) => with_type!(ty, T in numbers => match op {
            ReduceOp::Sum => |on| fold(on, T::plus),
            ReduceOp::Product => |on| fold(on, T::times),
            ReduceOp::Max => |on| fold(on, T::greater),
            ReduceOp::Min => |on| fold(on, T::lesser),
        }),
        Op::Prefix(op, ty, _) => with_type!(ty, T in numbers => match op {
            ReduceOp::Sum => |on| prefix(on, T::plus),
            ReduceOp::Product => |on| prefix(on, T::times),
            ReduceOp::Max => |on| prefix(on, T::greater),
            ReduceOp::Min => |on| prefix(on, T::lesser),
        }),
    })
}

fn unary(op: UnaryOp, ty: Ty) -> Handler {
    with_type!(ty, T in floats => match op {
        UnaryOp::Floor => mapping!(|[a]: [T; 1]| a.floor()),
        UnaryOp::Ceil => mapping!(|[a]: [T; 1]| a.ceil()),
        UnaryOp::Round => mapping!(|[a]: [T; 1]| a.round_ties_even()),
        UnaryOp::Sqrt => mapping!(|[a]: [T; 1]| a.sqrt()),
        _ => unreachable!("{op} is expanded before it reaches a function"),
    })
}

fn binary(op: BinaryOp, ty: Ty) -> Handler {
    macro_rules! each {
        ($types:ident, |$a:ident, $b:ident| $body:expr) => {
            with_type!(ty, T in $types => mapping!(|[$a, $b]: [T; 2]| $body))
        };
    }
    match op {
        BinaryOp::Add => each!(numbers, |a, b| a.plus(b)),
        BinaryOp::Sub => each!(numbers, |a, b| a.minus(b)),
        BinaryOp::Mul => each!(numbers, |a, b| a.times(b)),
        BinaryOp::Div => each!(numbers, |a, b| a.over(b)),
        BinaryOp::Rem => each!(integers, |a, b| a.checked_rem(b).unwrap_or(0)),
        BinaryOp::Max => each!(numbers, |a, b| a.greater(b)),
        BinaryOp::Min => each!(numbers, |a, b| a.lesser(b)),
        BinaryOp::And => each!(integers, |a, b| a.bitand(b)),
        BinaryOp::Or => each!(integers, |a, b| a.bitor(b)),
        BinaryOp::Xor => each!(integers, |a, b| a.bitxor(b)),
        BinaryOp::Shl => each!(integers, |a, b| a.unbounded_shl(shift_count(b))),
        BinaryOp::Shr => each!(integers, |a, b| a.unbounded_shr(shift_count(b))),
        BinaryOp::Eq => each!(numbers, |a, b| -i32::from(a == b)),
        BinaryOp::Ne => each!(numbers, |a, b| -i32::from(a != b)),
        BinaryOp::Lt => each!(numbers, |a, b| -i32::from(a < b)),
        BinaryOp::Le => each!(numbers, |a, b| -i32::from(a <= b)),
        BinaryOp::Pow => unreachable!("{op} is expanded before it reaches a function"),
    }
}

#[inline(always)]
fn shift_count(count: impl TryInto<u32>) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

/// Without an instruction for it, rounding once would be far slower than rounding twice.
fn fma<const FUSED: bool>(ty: Ty, negated: [bool; 2]) -> Handler {
    with_type!(ty, T in floats => {
        #[inline(always)]
        fn of<const FUSED: bool>(a: T, b: T, c: T) -> T {
            if FUSED { a.mul_add(b, c) } else { a * b + c }
        }
        match negated {
            [false, false] => mapping!(|[a, b, c]: [T; 3]| of::<FUSED>(a, b, c)),
            [true, false] => mapping!(|[a, b, c]: [T; 3]| of::<FUSED>(-a, b, c)),
            [false, true] => mapping!(|[a, b, c]: [T; 3]| of::<FUSED>(a, b, -c)),
            [true, true] => mapping!(|[a, b, c]: [T; 3]| -of::<FUSED>(a, b, c)),
        }
    })
}

/// Arithmetic as graphs mean it.
trait Number: Copy {
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
    fn lesser(self, other: Self) -> Self;
}

macro_rules! numbers {
    ([$($rust:ty),*] $methods:tt) => { $(numbers!(@one $rust, $methods);)* };
    (@one $rust:ty, { $($method:ident($a:ident, $b:ident) = $body:expr;)* }) => {
        impl Number for $rust {$(
            #[inline(always)]
            fn $method(self, $b: Self) -> Self {
                let $a = self;
                $body
            }
        )*}
    };
}

numbers!([f32, f64] {
    plus(a, b) = a + b;
    minus(a, b) = a - b;
    times(a, b) = a * b;
    over(a, b) = a / b;
    greater(a, b) = if (a > b) | a.is_nan() { a } else { b };
    lesser(a, b) = if (a < b) | a.is_nan() { a } else { b };
});

numbers!([i32, u32, i64] {
    plus(a, b) = a.wrapping_add(b);
    minus(a, b) = a.wrapping_sub(b);
    times(a, b) = a.wrapping_mul(b);
    over(a, b) = if b == 0 { 0 } else { a.wrapping_div(b) };
    greater(a, b) = a.max(b);
    lesser(a, b) = a.min(b);
});

#[inline(always)]
fn read<T>(on: &Operands<'_>, input: usize, lane: usize) -> T {
    // SAFETY: each caller names an input of this type, and one of its lanes.
    unsafe { on.input::<T>(input).add(lane).read() }
}

// Groups are worked on by plain loops, which inline however the crate is built.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn map<const N: usize, A: Copy, R>(on: &Operands<'_>, function: impl Fn([A; N]) -> R) {
    let (mut inputs, result) = ([on.groups::<A>(0); N], on.result::<R>());
    for n in 1..N {
        inputs[n] = on.groups(n);
    }
    on.for_each_group(
        #[inline(always)]
        // SAFETY: the vectors have these types and whole groups, each read before it is written.
        move |first| unsafe {
            let mut groups = [inputs[0].at(first); N];
            for n in 1..N {
                groups[n] = inputs[n].at(first);
            }
            for lane in 0..GROUP {
                let mut operands = [groups[0][lane]; N];
                for n in 1..N {
                    operands[n] = groups[n][lane];
                }
                result.add(first + lane).write(function(operands));
            }
        },
    );
}

fn select<T: Copy>(on: &Operands<'_>) {
    let (mask, if_set, if_clear) = (on.groups::<i32>(0), on.groups::<T>(1), on.groups::<T>(2));
    let result = on.result::<T>();
    on.for_each_group(
        #[inline(always)]
        // SAFETY: as in `map`.
        move |first| unsafe {
            let (mask, if_set, if_clear) = (mask.at(first), if_set.at(first), if_clear.at(first));
            for lane in 0..GROUP {
                let chosen =
                    std::hint::select_unpredictable(mask[lane] < 0, if_set[lane], if_clear[lane]);
                result.add(first + lane).write(chosen);
            }
        },
    );
}

pub(super) fn fill<T: Copy>(on: &Operands<'_>, value: T) {
    let result = on.result::<T>();
    on.for_each_group(
        #[inline(always)]
        // SAFETY: the result has this type and whole groups.
        move |first| unsafe { result.add(first).cast::<[T; GROUP]>().write([value; GROUP]) },
    );
}

fn write_each<T>(on: &Operands<'_>, mut value: impl FnMut(usize) -> T) {
    // SAFETY: the result has this type and these lanes.
    (0..on.lanes()).for_each(|lane| unsafe { on.result::<T>().add(lane).write(value(lane)) });
}

fn fold<T: Copy>(on: &Operands<'_>, combine: impl Fn(T, T) -> T) {
    let mut sums = read::<[T; GROUP]>(on, 0, 0);
    for position in 1..on.lanes() / GROUP {
        let next = read::<[T; GROUP]>(on, 0, position);
        for lane in 0..GROUP {
            sums[lane] = combine(sums[lane], next[lane]);
        }
    }
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            sums[lane] = combine(sums[lane], sums[lane + half]);
        }
    }
    fill(on, sums[0]);
}

fn prefix<T: Copy>(on: &Operands<'_>, combine: impl Fn(T, T) -> T) {
    let mut so_far = None;
    write_each(on, |lane| {
        let element = read(on, 0, lane);
        *so_far.insert(so_far.map_or(element, |so_far| combine(so_far, element)))
    });
}
