//! Formulas that a shader compiler would rewrite by rules that hold only for real numbers.

use pleach_graph::reference::{Judge, Verdict};
use pleach_graph::{DType, Graph, ReduceOp, Scalar, Tensor, Value, shape};

use crate::harness::FullCase;

/// Each of `a`, `b` and `c` takes these values, in every combination.
const VALUES: [f32; 11] =
    [0.0, 1.0, -1.5, 3.1, 1000.1, 100.0, -1e-20, 2e38, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
const COMBINATIONS: usize = VALUES.len().pow(3);

/// A pipeline is slow to build, so formulas share a kernel.
const FORMULAS_IN_A_KERNEL: usize = 24;

/// The value of `formula`, in which an operator follows its operands.
fn build<'g>(graph: &'g Graph, formula: &str, variables: [Value<'g>; 3]) -> Value<'g> {
    let mut stack: Vec<Value> = Vec::new();
    for word in formula.split(' ') {
        let mut pop = || stack.pop().unwrap();
        let value = match word {
            "a" => variables[0],
            "b" => variables[1],
            "c" => variables[2],
            "neg" => -pop(),
            "abs" => pop().abs(),
            "sqrt" => pop().sqrt(),
            "exp" => pop().exp(),
            "floor" => pop().floor(),
            "not" => !pop(),
            "float" => pop().cast(DType::F32),
            "int" => pop().cast(DType::I32),
            "select" => {
                let [if_false, if_true, test] = [pop(), pop(), pop()];
                test.select(if_true, if_false)
            }
            _ if let Ok(number) = word.parse() => graph.scalar(DType::F32, Scalar::Float(number)),
            _ => {
                let [y, x] = [pop(), pop()];
                match word {
                    "+" => x + y,
                    "-" => x - y,
                    "*" => x * y,
                    "/" => x / y,
                    "<" => x.less(y),
                    "<=" => x.less_equal(y),
                    "==" => x.equal(y),
                    "!=" => x.not_equal(y),
                    "max" => x.maximum(y),
                    "min" => x.minimum(y),
                    _ => panic!("no operator `{word}`"),
                }
            }
        };
        stack.push(value);
    }
    stack[0].cast(DType::F32).broadcast(variables[0].shape())
}

/// Each formula has loads of its own, since compilers leave a value alone if it has other uses.
fn case(formulas: &[&str]) -> FullCase {
    let rows = 3 * formulas.len();
    let mut case = FullCase::new(&[], |g| {
        let x = g.input("x", DType::F32, shape![rows, COMBINATIONS]);
        let variables = |at: usize| [0, 1, 2].map(|row| x.slice(0, 3 * at + row, 1));
        formulas.iter().enumerate().map(|(at, text)| build(g, text, variables(at))).collect()
    });
    case.inputs[0] = Tensor::from_fn(&[rows, COMBINATIONS], |at| {
        let period = VALUES.len().pow((at / COMBINATIONS % 3) as u32);
        VALUES[at / period % VALUES.len()]
    });
    case.also.clear();
    case
}

#[track_caller]
fn check(formulas: &[&str]) {
    let mut wrong = Vec::new();
    for formulas in formulas.chunks(FORMULAS_IN_A_KERNEL) {
        let case = case(formulas);
        let mut judge = Judge::new(&case.dag, &case.inputs, &case.sizes).unwrap();
        case.for_each_schedule(|results, _, _| {
            for (output, result) in results.iter().enumerate() {
                wrong.extend((0..COMBINATIONS).find_map(|at| {
                    let verdict = judge.verdict(output, at, result.get(at)).unwrap();
                    let Verdict::Mismatch(mismatch) = verdict else { return None };
                    let [a, b, c] =
                        [0, 1, 2].map(|row| case.inputs[0].get(row * COMBINATIONS + at));
                    Some(format!("`{}` of {a}, {b}, {c}: {mismatch}", formulas[output]))
                }));
            }
        });
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn known_identities_are_not_applied() {
    check(&[
        "a a -",
        "a a /",
        "a a ==",
        "a a !=",
        "a b + b -",
        "a b - b +",
        "a b + c + a -",
        "a b + b a + -",
        "a b * b a * -",
        "a b + a c + -",
        "a abs a neg abs -",
        "a 2 * a - a -",
        "a b / b *",
        "a b * c * b /",
        "a b * a c * +",
        "a 1 c - * b c * +",
        "a c b a - * +",
        "a 1e30 + 1e30 -",
        "a 1e30 + b + 1e30 -",
        "a 1e30 + b 1e30 - +",
        "a 1e30 * 1e-30 *",
        "a 1e-3 * a *",
        "a a b * *",
        "a 0.5 * b 0.25 * + a -",
        "a 0.5 * b 0.25 * + c +",
        "a b * a b * + c -",
        "a b * a c * *",
        "a 1e30 * b * 1e-30 *",
        "a 1e30 * b 1e-30 * *",
        "a 1e30 * b 1e30 * -",
        "a 1000.1 - 3.3 *",
        "a 1000.1 - 3.3 /",
        "a 1000.1 - exp",
        "a 1e30 * 1e30 * 1 +",
        "1 1 a / /",
        "1 a exp /",
        "a exp b exp *",
        "a exp a exp *",
        "a exp sqrt",
        "a sqrt a sqrt *",
        "a sqrt b sqrt *",
        "a a sqrt /",
        "a a * sqrt",
        "a a floor -",
        "a b c < float *",
        "a b c < int float *",
        "a b - 0 ==",
        "a b + a ==",
        "a b + a <",
        "a 1e10 + 1e10 ==",
        "a 1 + 1 <",
        "-1 a a * <",
        "-1 a abs <=",
        "-1 a exp <",
        "a 1000.1 * b 1000.1 * +",
        "a b + 1000.1 +",
        "a b * 1000.1 *",
        "1e-30 floor a *",
        "a a int a int - float *",
        "a b < not",
        "a b < a b select",
        "a b < b a select",
        "a a 1 / -",
        "a b < a 1 select a -",
        "a b < a c < == a a select a -",
    ]);
}

fn random_formula(random: &mut fastrand::Rng, depth: u32) -> String {
    let pick = |random: &mut fastrand::Rng, words: &'static str| {
        random.choice(words.split(' ').collect::<Vec<_>>()).unwrap()
    };
    if depth == 0 {
        return pick(random, "a a a a b b b c 1 -1 2 0.5 1000.1 1e30 1e-30").to_owned();
    }
    let (operands, words) = match random.u32(..10) {
        0..2 => (1, "neg abs sqrt exp floor"),
        2 => (2, "max min"),
        3 => (2, "<_float ==_float <=_not_float <_a_b_select"),
        _ => (2, "+ - * /"),
    };
    let operand = |_| {
        let depth = if random.u32(..4) == 0 { 0 } else { depth - 1 };
        random_formula(random, depth) + " "
    };
    (0..operands).map(operand).collect::<String>() + &pick(random, words).replace('_', " ")
}

#[test]
fn random_formulas_are_computed_as_written() {
    let mut random = fastrand::Rng::with_seed(1);
    let formulas: Vec<_> = (0..144).map(|at| random_formula(&mut random, 2 + at % 2)).collect();
    check(&formulas.iter().map(String::as_str).collect::<Vec<_>>());
}

#[test]
fn a_zero_that_shows_in_an_unrolled_loop_still_multiplies() {
    let mut case = FullCase::new(&[], |g| {
        let x = g.input("x", DType::F32, shape![1, 4]);
        let (padded, first) = (x.pad(1, 1, 0, 0.0).slice(1, 0, 4), x.slice(1, 0, 1));
        [x * g.iota(4).cast(DType::F32), x * padded, x - first].map(|terms| terms.sum(1)).into()
    });
    case.inputs[0] = Tensor::new(&[1, 4], vec![f32::INFINITY, 1.0, 2.0, 3.0]).unwrap();
    case.check();
}

#[test]
fn parts_that_stay_the_same_along_an_axis_are_not_combined_first() {
    let mut case = FullCase::new(&[], |g| {
        let (x, c) = (g.input("x", DType::F32, shape![40, 2]), g.input("c", DType::F32, shape![2]));
        vec![x - c + 3.0, (x * 1e30 * c) * 1e-30]
    });
    case.inputs =
        vec![Tensor::from_fn(&[40, 2], |_| 1e20_f32), Tensor::from_fn(&[2], |_| 1e20_f32)];
    case.check();
}

#[test]
fn a_common_factor_is_not_taken_out_of_a_sum() {
    type Build = for<'g> fn(Value<'g>, Value<'g>) -> Value<'g>;
    let builds: [Build; 3] = [
        |k, w| (k * w).sum(1),
        |k, w| (k * w).scan(ReduceOp::Sum, 1),
        |k, w| k.broadcast(shape![1, 16]).matmul(w),
    ];
    for build in builds {
        let mut case = FullCase::new(&[], |g| {
            let k = g.input("k", DType::F32, shape![1, 1]);
            vec![build(k, g.input("w", DType::F32, shape![16, 16]))]
        });
        let mostly_positive = |at| if at % 16 == 1 || at / 16 == 1 { -1_f32 } else { 2.0 };
        case.inputs = vec![
            Tensor::from_fn(&[1, 1], |_| f32::INFINITY),
            Tensor::from_fn(&[16, 16], mostly_positive),
        ];
        case.check();
    }
}
