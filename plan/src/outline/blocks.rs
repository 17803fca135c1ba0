//! The graph of each block, once every node has its home.

use pleach_fusion::Subgraph;
use pleach_graph::{Dag, NodeId, Op, Origin, Update};

use super::cut::{Cut, Cutter, Home};
use super::release::release;
use super::{Block, Control, Outline};

impl Cutter {
    pub(super) fn finish(self, results: Vec<usize>, states: &[usize]) -> Cut<Outline> {
        let Self { flat, mut homes, mut registers, mut steps, blocks: repeated, .. } = self;
        for (id, node) in flat.nodes().filter(|(_, node)| matches!(node.op, Op::Output(_))) {
            homes[id.index()] = homes[node.args[0].index()];
        }
        // A block gives what later ones read, so those come first.
        let (mut blocks, mut given, mut seen) = (Vec::new(), vec![Vec::new(); repeated.len()], 0);
        for (block, &is_repeated) in repeated.iter().enumerate().rev() {
            for &id in &registers[std::mem::replace(&mut seen, registers.len())..] {
                if let Home::Block(home) = homes[id.index()] {
                    given[home].push(id);
                }
            }
            let outside =
                |id: NodeId| ![Home::Everywhere, Home::Block(block)].contains(&homes[id.index()]);
            let Subgraph { body, inputs, outputs } =
                Subgraph::extract(&flat, &given[block], outside)?;
            let [inputs, results] = [inputs, outputs]
                .map(|ids| ids.into_iter().map(|id| registers.insert_full(id).0).collect());
            blocks.push(Block { dag: body, inputs, results, is_repeated, writes_state: false });
        }
        blocks.reverse();
        release(&mut steps, &blocks, &results);
        let next = results[results.len() - states.len()..].iter().copied();
        let updates = Vec::from_iter(states.iter().copied().zip(next));
        for pair in Control::all(&steps).windows(2) {
            if let [Control::Run(block), Control::Release(dead)] = pair {
                // State that is written whole cannot be put back, so nothing may follow that could fail.
                let is_last = Control::last_block(&steps) == Some(*block);
                blocks[*block].allow_writing_over(dead, if is_last { &updates } else { &[] })?;
                let block = &mut blocks[*block];
                let is_state = |input: usize| states.contains(&block.inputs[input]);
                block.writes_state = block.dag.state_positions().any(is_state);
            }
        }
        Ok(Outline { steps, blocks, results, registers: registers.len() })
    }
}

impl Block {
    /// Makes state of each input in the `dead` registers of which a result is a partly new version,
    /// or that `updates` pairs with a result's register.
    fn allow_writing_over(&mut self, dead: &[usize], updates: &[(usize, usize)]) -> Cut<()> {
        let (dag, mut written) = (&mut self.dag, Vec::new());
        let outputs = dag.outputs().clone().into_iter().zip(std::mem::take(&mut self.results));
        for ((name, next), register) in outputs {
            let renewed = || {
                let &(state, _) = updates.iter().find(|update| update.1 == register)?;
                let state = dag.inputs()[self.inputs.iter().position(|&own| own == state)?];
                (dag[state].ty.bytes() == dag[next].ty.bytes()).then_some(state)
            };
            let state = written_over(dag, next).or_else(renewed).filter(|&state| {
                let input = dag.inputs().values().position(|&input| input == state);
                input.is_some_and(|input| dead.contains(&self.inputs[input]))
                    && dag.updates().iter().all(|update| update.state != state)
            });
            match state {
                Some(state) => {
                    dag.remove_output(&name);
                    let shape = Op::Reshape(dag[state].ty.shape.clone());
                    let next = dag.push(shape, &[next], Origin::Unknown)?;
                    dag.add_update(Update { state, next }, &Origin::Unknown)?;
                    written.push(register);
                }
                None => self.results.push(register),
            }
        }
        self.results.append(&mut written);
        Ok(())
    }
}

/// What `id` is a partly new version of.
fn written_over(dag: &Dag, mut id: NodeId) -> Option<NodeId> {
    let mut is_written = false;
    while let op @ (Op::Reshape(_) | Op::UpdateSlice { .. } | Op::Scatter { .. }) = &dag[id].op {
        is_written |= !matches!(op, Op::Reshape(_));
        id = dag[id].args[0];
    }
    is_written.then_some(id)
}
