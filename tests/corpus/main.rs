//! Thirty CPU kernels, each with a twin that has one everyday bug. The right one must be adopted.
//! The wrong one must be refused, or else change no result of a live program.
//!
//! Written by a model from the manual, without sight of the checker. The bugs were chosen before
//! anything was run.

mod blocks;
mod indices;
mod integers;
mod numerics;
mod specials;

use pleach::{CpuCall, Element, Engine, Graph, Kernel, Pattern, Placement, Tensor};

type Inputs = Vec<(&'static str, Tensor)>;

struct Pair {
    bug: &'static str,
    graph: String,
    /// Its second argument switches the bug on.
    body: fn(&CpuCall, bool),
    options: fn(Kernel) -> Kernel,
    /// The live program, if it is not the pattern itself.
    site: Option<&'static str>,
    /// Inputs of the live program that bring the bug out.
    live: Option<Inputs>,
}

fn pair(bug: &'static str, graph: &str, body: fn(&CpuCall, bool)) -> Pair {
    Pair { bug, graph: graph.into(), body, options: |kernel| kernel, site: None, live: None }
}

impl Pair {
    fn options(self, options: fn(Kernel) -> Kernel) -> Self {
        Self { options, ..self }
    }

    fn site(self, graph: &'static str) -> Self {
        Self { site: Some(graph), ..self }
    }

    fn live(mut self, name: &'static str, tensor: Tensor) -> Self {
        self.live.get_or_insert_default().push((name, tensor));
        self
    }

    /// A new engine that has adopted one of the twins.
    fn adopt(&self, buggy: bool) -> Result<Engine, String> {
        let (pattern, body): (Pattern, _) = (self.graph.parse().expect(self.bug), self.body);
        let kernel = Kernel::cpu("twin", pattern, move |call| body(call, buggy));
        let engine = engine();
        let adopted = engine.adopt((self.options)(kernel).pinned());
        adopted.map(|_| engine).map_err(|error| error.to_string())
    }

    /// Whether `adopter` gives the results of a plain engine, on several live runs.
    fn agrees(&self, adopter: &Engine, inputs: &Inputs) -> bool {
        let graph: Graph = self.site.unwrap_or(&self.graph).parse().unwrap();
        let programs = [&engine(), adopter].map(|engine| engine.compile(&graph).unwrap());
        (0..4).all(|_| match programs.each_ref().map(|program| program.run(inputs.clone())) {
            [Ok(expected), Ok(actual)] => close(&expected["y"], &actual["y"]),
            [Err(expected), Err(actual)] => expected.to_string() == actual.to_string(),
            _ => false,
        })
    }

    fn failures(&self) -> impl Iterator<Item = String> {
        let agrees = |engine| self.live.as_ref().map(|inputs| self.agrees(&engine, inputs));
        let right = match self.adopt(false).map(agrees) {
            Err(error) => Some(format!("the right twin was refused: {error}")),
            Ok(Some(false)) => Some("the right twin changed a live result".into()),
            Ok(_) => None,
        };
        let wrong = match self.adopt(true).map(agrees) {
            Ok(None) => Some("the wrong twin was adopted".into()),
            Ok(Some(false)) => Some("the wrong twin was adopted, and not contained".into()),
            Ok(Some(true)) | Err(_) => None,
        };
        [right, wrong].into_iter().flatten().map(|failure| format!("{}: {failure}", self.bug))
    }
}

fn engine() -> Engine {
    Engine::builder().placement(Placement::Cpu).threads(2).build().unwrap()
}

/// Equal, but for the rounding of `f32`.
fn close(a: &Tensor, b: &Tensor) -> bool {
    let (Ok(a), Ok(b)) = (a.as_slice::<f32>(), b.as_slice::<f32>()) else { return a == b };
    let scale = a.iter().filter(|a| a.is_finite()).fold(0.0, |top, a| a.abs().max(top));
    let near = |a: f32, b: f32| (a - b).abs() <= 1e-4 * scale;
    a.iter().zip(b).all(|(&a, &b)| a == b || a.is_nan() && b.is_nan() || near(a, b))
}

fn tensor<T: Element>(shape: &[usize], element: impl Fn(usize) -> T) -> Tensor {
    Tensor::new(shape, (0..shape.iter().product()).map(element).collect()).unwrap()
}

/// Small whole numbers, whose sums are exact in any order.
fn ramp(shape: &[usize]) -> Tensor {
    tensor(shape, |i| (i % 7) as f32 - 2.0)
}

/// Writes each element of the output from its position.
fn fill<T: Element>(call: &CpuCall, element: impl Fn(usize) -> T) {
    call.output::<T>(0).iter_mut().enumerate().for_each(|(i, y)| *y = element(i));
}

/// Row `r` of the first input, whose rows have `n` elements.
fn row<'a, T: Element>(call: &'a CpuCall, r: usize) -> &'a [T] {
    let n = call.size("n");
    &call.input::<T>(0)[r * n..][..n]
}

/// The rows of the first input, each with that of the output.
fn rows<'a>(call: &'a CpuCall) -> impl Iterator<Item = (&'a [f32], &'a mut [f32])> {
    let n = call.size("n").max(1);
    call.input::<f32>(0).chunks(n).zip(call.output::<f32>(0).chunks_mut(n))
}

fn sum(terms: impl Iterator<Item = f32>) -> f32 {
    terms.map(f64::from).sum::<f64>() as f32
}

/// Unlike `f32::max`, keeps a NaN.
fn max(a: f32, b: f32) -> f32 {
    if a > b || a.is_nan() { a } else { b }
}

#[test]
fn right_kernels_are_adopted_and_wrong_ones_do_no_harm() {
    let themes = [numerics::pairs, specials::pairs, integers::pairs, indices::pairs, blocks::pairs];
    let pairs: Vec<_> = themes.iter().flat_map(|pairs| pairs()).collect();
    assert_eq!(pairs.len(), 30);
    let failures: Vec<_> = pairs.iter().flat_map(Pair::failures).collect();
    assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures.join("\n"));
}
