//! Guards, which keep from a user's kernel the operands that it was not checked on: values outside a
//! declared domain, and indices out of range. A run that a guard stops is repeated on generated
//! kernels, and so gives the graph's result or the graph's error.

use std::sync::Arc;

use pleach_fusion::Subgraph;
use pleach_fusion::flow::Signature;
use pleach_graph::{
    BinaryOp, DType, Dag, Dim, Element, Graph, IndexUse, Op, Tensor, Value, with_element,
};
use pleach_plan::{Data, Device, Guard, Run};

use crate::{Context, PlanningError, Subprogram, UserKernel};

impl UserKernel {
    /// The domains that are tested in each run, with the input of `signature` that each is for.
    fn guarded_domains(&self, signature: &Signature) -> Vec<(usize, [f64; 2])> {
        let mut domains = self.domains(signature);
        domains.retain(|(input, _)| !signature.constant()[*input]);
        domains
    }

    /// Whether its launches as `signature` have a guard.
    pub(crate) fn is_guarded(&self, signature: &Signature) -> bool {
        let has_indices = !doubtful_indices(signature.body()).is_empty();
        self.recipe.guarded && (has_indices || !self.guarded_domains(signature).is_empty())
    }

    /// Why it may not read `constants`, if one of them leaves its domain.
    pub(crate) fn refusal_of(
        &self,
        signature: &Signature,
        constants: &[Option<Tensor>],
    ) -> Option<String> {
        self.domains(signature).into_iter().find_map(|(input, [least, most])| {
            let constant = constants[input].as_ref().filter(|_| self.recipe.guarded)?;
            let stray = with_element!(constant.dtype(), T => {
                let mut values = constant.as_slice::<T>().ok()?.iter().map(|x| x.to_scalar().to_f64());
                values.find(|value| !(least..=most).contains(value))
            })?;
            Some(format!("a constant holds {stray}, outside a domain of {}", self.name()))
        })
    }
}

impl Context<'_> {
    /// The guard for `signature` on `device`, if it needs one.
    pub(crate) fn guard(
        &self,
        signature: &Signature,
        device: &Device,
    ) -> Result<Option<Arc<Guard>>, PlanningError> {
        let kernel = self.rewrite.entry(signature.backing()).map(|entry| &entry.kernel);
        let Some(kernel) = kernel.filter(|own| own.is_guarded(signature)) else { return Ok(None) };
        let (body, domains) = (signature.body(), kernel.guarded_domains(signature));
        let uses = doubtful_indices(body);
        let tested = domains.iter().map(|(input, _)| body.inputs()[*input]);
        let tested: Vec<_> = tested.chain(uses.iter().map(|own| own.indices)).collect();
        let Subgraph { body: values, inputs, .. } = Subgraph::extract(body, &tested, |_| false)?;
        let graph = Graph::from(values);
        let outputs = graph.outputs().into_iter();
        let mut values = outputs.filter_map(|(name, _)| graph.remove_output(&name));
        let mut tests =
            Vec::from_iter(domains.iter().zip(&mut values).map(|(own, x)| within(x, own.1)));
        for (own, indices) in uses.iter().zip(values) {
            let (indices, [least, end]) =
                (indices.cast(DType::I64), own.range().map(|dim| graph.size(dim)));
            tests.push(indices.greater_equal(least) & indices.less(end));
        }
        let all = tests.into_iter().map(|holds| {
            let count: Dim = holds.shape().iter().product();
            holds.reshape([count]).cast(DType::F32).min(0)
        });
        graph.output("holds", all.reduce(Value::minimum).expect("it is guarded"));
        graph.check()?;
        let dispatcher = &self.compiler.dispatcher;
        let runner = Subprogram::new(dispatcher, &graph.into_dag(), device, self.sizes)?.runner();
        let inputs: Vec<usize> = inputs.iter().map(|input| input.index()).collect();
        Ok(Some(Arc::new(move |operands: &[Data], sizes| {
            let read: Vec<Data> = inputs.iter().map(|&input| operands[input].clone()).collect();
            let holds = runner.run(Run { ignores_faults: true, ..Run::new(sizes) }, &read)?;
            Ok(holds[0].get(0).to_f64() > 0.0)
        })))
    }
}

/// The ops of `body` whose indices could be out of range. Those of a sort cannot, and to test them
/// would take the sort that a kernel is there to spare.
fn doubtful_indices(body: &Dag) -> Vec<IndexUse> {
    // For integers that are known not to be negative.
    let mut greatest = body.table(None::<Dim>);
    let integers =
        body.nodes().filter(|(_, node)| matches!(node.ty.dtype, DType::I32 | DType::I64));
    for (id, node) in integers {
        let of = |operand: usize| greatest[node.args[operand]].clone();
        greatest[id] = match &node.op {
            Op::Order { .. } => body[node.args[0]].ty.shape.last().map(|length| length - 1),
            Op::Iota(length) => Some(length - 1),
            Op::Size(size) => size.is_never_negative().then(|| size.clone()),
            Op::Constant(_) => {
                node.as_scalar().map(|own| own.to_i64()).filter(|&own| own >= 0).map(Dim::from)
            }
            Op::Binary(BinaryOp::Add) => of(0).zip(of(1)).map(|(a, b)| a + b),
            Op::Binary(BinaryOp::Mul) => of(0).zip(of(1)).map(|(a, b)| a * b),
            Op::Cast(_) | Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) => of(0),
            Op::Slice { .. } | Op::Gather { .. } => of(0),
            _ => None,
        };
    }
    let is_sure = |own: &IndexUse| {
        let [_, end] = own.range();
        greatest[own.indices].as_ref().is_some_and(|most| (end - 1 - most).is_never_negative())
    };
    body.index_uses().filter(|own| !is_sure(own)).collect()
}

fn within(x: Value<'_>, [least, most]: [f64; 2]) -> Value<'_> {
    let (x, [least, most]) = match x.dtype() {
        DType::F64 => (x, [least, most]),
        float if float.is_float() => (x.cast(DType::F32), [least, most]),
        _ => (x.cast(DType::I64), [least.ceil(), most.floor()]),
    };
    let [least, most] = [least, most].map(|end| x.graph().scalar(DType::F64, end).cast(x.dtype()));
    x.greater_equal(least) & x.less_equal(most)
}
