//! Any kernel as plain sweeps. A product is a sum of products, and attention stores its scores.

use pleach_graph::{BinaryOp, DType, Dim, ReduceOp, UnaryOp};
use pleach_kernel::{Body, Extent, Form, Index, Inst, Kernel, Operand, Role, Store, Ty, Value};

use super::phases::{Phases, Source};

/// The sweeps that compute `kernel` in order, each with where its operands are.
pub(super) fn sweeps(kernel: &Kernel, phases: &mut Phases) -> Vec<(Kernel, Vec<Source>)> {
    match kernel.form {
        Form::Sweep | Form::Serial => vec![(kernel.clone(), phases.operands())],
        Form::Contraction { .. } => {
            Vec::from_iter(kernel.as_sum_of_products().map(|sweep| (sweep, phases.operands())))
        }
        Form::Attention { query, key, score, value, safe, .. } => {
            attention(kernel, [query, key, score, value], safe, phases)
        }
    }
}

fn attention(
    kernel: &Kernel,
    [query, key, score, value]: [Value; 4],
    safe: bool,
    phases: &mut Phases,
) -> Vec<(Kernel, Vec<Source>)> {
    let axes = [Role::Batch, Role::Row, Role::Key]
        .into_iter()
        .flat_map(|role| kernel.axes_of(role).iter());
    let (at, shape): (Vec<Index>, Vec<Dim>) =
        axes.map(|axis| (axis.into(), kernel.axes[axis.0].size.clone())).unzip();
    let (index, matrix) = (
        Index::flatten(&at, &shape),
        Operand { dtype: DType::F32, elements: shape.iter().product(), constant: false },
    );
    let (scores, weights) = (phases.temporary(&matrix), phases.temporary(&matrix));
    let store = |output, value| vec![Store { output, index: index.clone(), value, combine: None }];
    let load = |input| Inst::Load { ty: Ty::F32, input, index: index.clone(), guard: Vec::new() };

    let mut scoring = Kernel { stores: store(kernel.outputs.len(), score), ..kernel.clone() };
    scoring.outputs.push(matrix.clone());
    let scoring = over(scoring.summing(&Inst::Product, query, key), Role::Depth, &[Role::Column]);

    let mut body = Body::default();
    let score = body.push(load(0));
    let mut weight = softmax(&mut body, score);
    if safe {
        let (is_nan, zero) =
            (body.unary(UnaryOp::IsNan, weight), body.push(Inst::Const(Ty::F32, 0)));
        weight = body.push(Inst::Select(is_nan, zero, weight));
    }
    let (inputs, outputs) = (vec![matrix.clone()], vec![matrix.clone()]);
    let weighing = Kernel {
        inputs,
        outputs,
        fault_output: None,
        body,
        stores: store(0, weight),
        form: Form::Sweep,
        axes: kernel.axes.clone(),
    };
    let weighing = over(weighing, Role::Key, &[Role::Depth, Role::Column]);

    let mut attending = kernel.clone();
    let weight = attending.body.push(load(kernel.inputs.len()));
    attending.inputs.push(matrix);
    let attending =
        over(attending.summing(&Inst::Attended, weight, value), Role::Key, &[Role::Depth]);

    let (mut first, mut last) = (phases.operands(), phases.operands());
    first.push(scores);
    last.insert(kernel.inputs.len(), weights);
    vec![(scoring, first), (weighing, vec![scores, weights]), (attending, last)]
}

fn softmax(body: &mut Body, x: Value) -> Value {
    let greatest = body.push(Inst::Reduce(ReduceOp::Max, x));
    let shifted = body.binary(BinaryOp::Sub, x, greatest);
    let power = body.unary(UnaryOp::Exp, shifted);
    let sum = body.push(Inst::Reduce(ReduceOp::Sum, power));
    body.binary(BinaryOp::Div, power, sum)
}

/// `sweep` with the axes of one role `reduced`, those of the `unused` roles gone, and the rest parallel.
fn over(mut sweep: Kernel, reduced: Role, unused: &[Role]) -> Kernel {
    for Extent { size, role } in &mut sweep.axes {
        if unused.contains(role) {
            *size = Dim::ONE;
        }
        *role = if *role == reduced { Role::Reduced } else { Role::Parallel };
    }
    sweep
}
