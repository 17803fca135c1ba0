//! From a graph to the judge's list of primitives. Regions are inlined, and so is each body as often
//! as it runs.

use smallvec::SmallVec;

use super::demand::Memo;
use super::primitives::{Primitive, PrimitiveId, freedoms};
use crate::reference::control::Interpreter;
use crate::reference::with_numbers;
use crate::{Dag, GraphError, Op, OpClass, Sizes, Table, Type};

pub(super) struct Inliner {
    pub(super) primitives: Vec<Primitive>,
    /// What was evaluated to follow the control flow.
    pub(super) memo: Memo,
}

impl Interpreter for Inliner {
    type Value = PrimitiveId;

    fn run(
        &mut self,
        dag: &Dag,
        inputs: &[PrimitiveId],
        sizes: &mut Sizes,
    ) -> Result<Vec<PrimitiveId>, GraphError> {
        let (live, (roundings, weights)) = (dag.live(), freedoms(dag));
        let mut made: Table<SmallVec<[PrimitiveId; 2]>> = dag.table(SmallVec::new());
        for (&id, &input) in dag.inputs().values().zip(inputs) {
            made[id].push(input);
        }
        for (id, node) in dag.nodes().filter(|&(id, _)| live[id]) {
            let args: SmallVec<[_; 4]> = node.args.iter().map(|&arg| made[arg][0]).collect();
            made[id] = match (&node.op, node.op.body()) {
                (Op::Input { .. }, _) => continue,
                (Op::Output(position), _) => [made[node.args[0]][*position]][..].into(),
                (_, Some(body)) => self.run(body, &args, sizes)?.into(),
                (op, None) if op.class() == OpClass::Control => {
                    self.follow(dag, id, &args, sizes)?.into()
                }
                (op, None) => {
                    let ty = Type::new(node.ty.dtype, &sizes.shape(&node.ty.shape)?[..]);
                    let added = self.apply(with_numbers(op, sizes)?, &args, &ty)?;
                    let own = &mut self.primitives[added];
                    (own.origin, own.rounding) = (node.origin.clone(), roundings[id]);
                    own.is_weight = weights[id];
                    [added][..].into()
                }
            };
        }
        Ok(dag.results().map(|id| made[id][0]).collect())
    }

    fn apply(
        &mut self,
        op: Op,
        args: &[PrimitiveId],
        ty: &Type,
    ) -> Result<PrimitiveId, GraphError> {
        let shape = Sizes::default().shape(&ty.shape)?;
        self.primitives.push(Primitive::new(&self.primitives, op, args.into(), ty.dtype, shape));
        Ok(self.primitives.len() - 1)
    }

    fn integers(&mut self, &id: &PrimitiveId) -> Result<Option<Vec<i64>>, GraphError> {
        let elements = (0..self.primitives[id].len()).map(|position| {
            let element = self.memo.element(&self.primitives, id, position)?;
            Ok(element.filter(|own| own.is_exact()).map(|own| own.value.to_i64()))
        });
        elements.collect()
    }
}
