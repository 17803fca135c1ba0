//! Any kernel as plain map-reduces. A product is a sum of products, and attention stores its scores.

use pleach_graph::{BinaryOp, Dim, ReduceOp, UnaryOp};

use super::{MultiPass, Pass};
use crate::{Body, Form, Inst, Kernel, Role, Ty, Value};

impl Kernel {
    /// The kernel as map-reduces, or as it is if it is serial or a sort.
    pub fn as_map_reduces(&self) -> MultiPass {
        if let Form::Fourier { parts } = self.form {
            return self.fourier_passes(parts);
        }
        let Form::Attention { query, key, score, value, safe, .. } = self.form else {
            return self.as_sum_of_products().unwrap_or_else(|| self.clone()).into();
        };
        let roles = [Role::Batch, Role::Row, Role::Key];
        let (index, mut plain) = (self.flat_index_over(&roles), MultiPass::default());
        let elements: Dim = roles.map(|role| self.extent(role)).iter().product();
        let [scores, weights] = [(); 2].map(|()| plain.add_array(Ty::F32, elements.clone()));

        let mut scoring = Pass::from(Self { stores: Vec::new(), ..self.clone() });
        scoring.write(&scores, index.clone(), score);
        scoring.kernel = scoring.kernel.summing(&Inst::Product(Ty::F32), query, key);

        let mut weighing = Pass::from(Self::empty(self.axes.clone()));
        let score = weighing.read(&scores, index.clone());
        let weight = softmax(&mut weighing.kernel.body, score, safe);
        weighing.write(&weights, index.clone(), weight);

        let mut attending = Pass::from(self.clone());
        let weight = attending.read(&weights, index);
        let weight = attending.kernel.body.push(weight);
        attending.kernel = attending.kernel.summing(&Inst::Attended, weight, value);

        plain.passes = vec![
            over(scoring, Role::Depth, &[Role::Column]),
            over(weighing, Role::Key, &[Role::Depth, Role::Column]),
            over(attending, Role::Key, &[Role::Depth]),
        ];
        plain
    }
}

fn softmax(body: &mut Body, score: Inst, safe: bool) -> Value {
    let score = body.push(score);
    let greatest = body.push(Inst::Reduce(ReduceOp::Max, score));
    let shifted = body.binary(BinaryOp::Sub, score, greatest);
    let power = body.unary(UnaryOp::Exp, shifted);
    let sum = body.push(Inst::Reduce(ReduceOp::Sum, power));
    let weight = body.binary(BinaryOp::Div, power, sum);
    if !safe {
        return weight;
    }
    let (is_nan, zero) = (body.unary(UnaryOp::IsNan, weight), body.push(Inst::Const(Ty::F32, 0)));
    body.push(Inst::Select(is_nan, zero, weight))
}

/// `pass` with the axes of one role `reduced`, those of the `unused` roles gone, and the rest parallel.
fn over(mut pass: Pass, reduced: Role, unused: &[Role]) -> Pass {
    for axis in pass.kernel.axes.iter_mut().filter(|axis| unused.contains(&axis.role)) {
        axis.size = Dim::ONE;
    }
    Pass { kernel: pass.kernel.reducing(reduced), ..pass }
}
