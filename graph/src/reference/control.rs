//! What control flow means, for the interpreter of whole tensors and for the judge alike.

use std::sync::Arc;

use crate::{Dag, Dim, GraphError, Loop, NodeId, Op, Shape, Sizes, Tensor, Trips, Type};

/// A way to go through a graph.
pub(super) trait Interpreter {
    type Value: Clone;

    /// The results of `dag`. The names that it gives are added to `sizes`.
    fn run(
        &mut self,
        dag: &Dag,
        inputs: &[Self::Value],
        sizes: &mut Sizes,
    ) -> Result<Vec<Self::Value>, GraphError>;

    /// The result of a primitive whose dimensions are numbers.
    fn apply(
        &mut self,
        op: Op,
        operands: &[Self::Value],
        ty: &Type,
    ) -> Result<Self::Value, GraphError>;

    /// The elements of `value`, unless rounding leaves them open.
    fn integers(&mut self, value: &Self::Value) -> Result<Option<Vec<i64>>, GraphError>;

    /// The results of the control node `id`.
    fn follow(
        &mut self,
        dag: &Dag,
        id: NodeId,
        operands: &[Self::Value],
        sizes: &mut Sizes,
    ) -> Result<Vec<Self::Value>, GraphError> {
        let node = &dag[id];
        let fault = |problem: String| GraphError::op(node.op.name(), &node.origin, problem);
        let decide = |own: &mut Self, value: &Self::Value| {
            own.integers(value)?.ok_or_else(|| fault("rounding may decide it either way".into()))
        };
        let results = match &node.op {
            Op::Bind(bind) => {
                bind.apply(decide(self, &operands[0])?.into_iter(), sizes).map_err(fault)?;
                operands.to_vec()
            }
            Op::If(own) => {
                let taken = usize::from(decide(self, &operands[0])? == [0]);
                let branch = &own.branches[taken];
                enter(self, branch, &operands[1..], &own.sizes_after(taken), sizes)?
            }
            Op::Loop(own) => {
                let first = own.sizes_of(node.args.iter().map(|&arg| &dag[arg].ty));
                assign(&first, &sizes.clone(), sizes)?;
                repeat(self, own, operands, sizes, decide)?
            }
            _ => unreachable!("it is a control node"),
        };
        dag.verify_sizes(sizes).map(|()| results)
    }
}

/// Runs `body`, and then gives each of `names` the size that it stands for there.
fn enter<I: Interpreter + ?Sized>(
    interpreter: &mut I,
    body: &Dag,
    inputs: &[I::Value],
    names: &[(Arc<str>, Dim)],
    sizes: &mut Sizes,
) -> Result<Vec<I::Value>, GraphError> {
    body.verify_sizes(sizes)?;
    let mut within = sizes.clone();
    let results = interpreter.run(body, inputs, &mut within)?;
    assign(names, &within, sizes).map(|()| results)
}

fn assign(names: &[(Arc<str>, Dim)], from: &Sizes, to: &mut Sizes) -> Result<(), GraphError> {
    names.iter().try_for_each(|(name, dim)| from.size(dim).map(|n| to.set(name.clone(), n as i64)))
}

fn repeat<I: Interpreter + ?Sized>(
    interpreter: &mut I,
    own: &Loop,
    operands: &[I::Value],
    sizes: &mut Sizes,
    decide: impl Fn(&mut I, &I::Value) -> Result<Vec<i64>, GraphError>,
) -> Result<Vec<I::Value>, GraphError> {
    let (mut inputs, next_sizes) = (operands.to_vec(), own.sizes_of(own.body.output_types()));
    let (mut trips, mut stacks) = (0, vec![Vec::new(); own.body.outputs().len() - own.carried]);
    // The type of one row of `ty` for each of `count` trips.
    let rows = |ty: &Type, count: usize, sizes: &Sizes| -> Result<Type, GraphError> {
        let shape = [count].into_iter().chain(sizes.shape(&ty.shape)?);
        Ok(Type::new(ty.dtype, shape.collect::<Shape>()))
    };
    while match &own.trips {
        Trips::Counted(count) => trips < sizes.size(count)?,
        Trips::While(_) => decide(interpreter, &inputs[0])? != [0],
    } {
        for (at, ty) in own.body.input_types().enumerate().skip(own.carried).take(own.sequences) {
            let slice = Op::Slice { axis: 0, start: trips.into(), length: Dim::ONE, step: 1 };
            let one = rows(ty, 1, sizes)?;
            let row = interpreter.apply(slice, &operands[at..=at], &one)?;
            let ty = Type::new(ty.dtype, &one.shape[1..]);
            inputs[at] = interpreter.apply(Op::Reshape(ty.shape.clone()), &[row], &ty)?;
        }
        let results = enter(interpreter, &own.body, &inputs, &next_sizes, sizes)?;
        inputs[..own.carried].clone_from_slice(&results[..own.carried]);
        let made = results.into_iter().zip(own.body.output_types()).skip(own.carried);
        for (stack, (row, ty)) in stacks.iter_mut().zip(made) {
            let one = rows(ty, 1, sizes)?;
            stack.push(interpreter.apply(Op::Reshape(one.shape.clone()), &[row], &one)?);
        }
        trips += 1;
    }
    if let Trips::While(name) = &own.trips {
        sizes.set(name.clone(), trips as i64);
    }
    inputs.truncate(own.carried);
    for (stack, ty) in stacks.iter().zip(own.body.output_types().skip(own.carried)) {
        let ty = rows(ty, trips, sizes)?;
        let op = match trips {
            0 => Op::Constant(Tensor::zeros(ty.dtype, &sizes.shape(&ty.shape)?)),
            _ => Op::Concat { axis: 0 },
        };
        inputs.push(interpreter.apply(op, stack, &ty)?);
    }
    Ok(inputs)
}
