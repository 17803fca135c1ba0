//! Finds out which index was bad.
//!
//! A kernel only raises a flag, which costs it next to nothing. After that, the graph's indices are
//! computed once more, by themselves and on the CPU, and searched for the first that is out of range.

use std::sync::Arc;

use pleach_dispatch::{Dispatcher, PlanningError, Subprogram};
use pleach_fusion::Subgraph;
use pleach_graph::{
    Dag, DeviceKind, GraphError, IndexUse, Node, NodeId, Op, Origin, Sizes, Tensor,
};
use pleach_plan::{BadIndex, Data, Diagnosis, Run};

/// The indices of one graph.
pub(crate) struct Indices {
    dispatcher: Arc<Dispatcher>,
    /// Computes them: an output for each of `uses`.
    dag: Dag,
    /// The graph's inputs that it reads.
    inputs: Vec<usize>,
    uses: Vec<Use>,
}

/// A gather, scatter or slice update.
struct Use {
    op: &'static str,
    origin: Origin,
    terms: IndexUse,
    /// The state that it writes to.
    state: Option<Arc<str>>,
    /// Whether its indices come from the sizes of the inputs alone.
    counts_positions: bool,
}

impl Indices {
    pub(crate) fn of(source: &Dag, dispatcher: &Arc<Dispatcher>) -> Result<Self, GraphError> {
        let (live, mut reads_inputs) = (source.live(), source.table(false));
        for (id, node) in source.nodes() {
            reads_inputs[id] =
                matches!(node.op, Op::Input { .. }) || node.args.iter().any(|&a| reads_inputs[a]);
        }
        let uses = source.index_uses().filter(|terms| live[terms.node]).map(|terms| {
            let Node { op, origin, args, .. } = &source[terms.node];
            let state = terms.length.as_ref().and_then(|_| state_beneath(source, args[0]));
            let counts_positions = !reads_inputs[terms.indices];
            Use { op: op.name(), origin: origin.clone(), terms, state, counts_positions }
        });
        let uses: Vec<Use> = uses.collect();
        let indices: Vec<NodeId> = uses.iter().map(|own| own.terms.indices).collect();
        let Subgraph { body: dag, inputs, .. } = Subgraph::extract(source, &indices, |_| false)?;
        let position = |id: &NodeId| source.inputs().values().position(|own| own == id);
        let inputs = inputs.iter().filter_map(position).collect();
        Ok(Self { dispatcher: Arc::clone(dispatcher), dag, inputs, uses })
    }

    /// The search in a run of `inputs`, for now or later. `keep` gives what may outlive the run.
    pub(crate) fn diagnosis<'a, E>(
        self: &Arc<Self>,
        inputs: impl Iterator<Item = &'a Data>,
        sizes: &Sizes,
        keep: impl Fn(Data) -> Result<Data, E>,
    ) -> Result<Diagnosis, E> {
        let all: Vec<&Data> = inputs.collect();
        let kept = self.inputs.iter().map(|&input| keep(all[input].unchecked()));
        let (kept, sizes, own) =
            (kept.collect::<Result<Vec<_>, E>>()?, sizes.clone(), self.clone());
        let bytes = kept.iter().map(Data::bytes).sum();
        let find = move || {
            let indices = own.compute(&kept, &sizes).ok()?;
            own.uses.iter().zip(&indices).find_map(|(own, indices)| own.refusal(indices, &sizes))
        };
        Ok(Diagnosis { find: Arc::new(find), bytes })
    }

    fn compute(&self, inputs: &[Data], sizes: &Sizes) -> Result<Vec<Tensor>, PlanningError> {
        let cpu = self.dispatcher.devices.first_of(DeviceKind::Cpu)?;
        let runner = Subprogram::new(&self.dispatcher, &self.dag, &cpu, sizes)?.runner();
        Ok(runner.run(Run { ignores_faults: true, ..Run::new(sizes) }, inputs)?)
    }
}

impl Use {
    /// The first of `indices` that is out of range.
    fn refusal(&self, indices: &Tensor, sizes: &Sizes) -> Option<BadIndex> {
        let Self { op, origin, terms, .. } = self;
        let (room, [least, end]) = (terms.room.evaluate(sizes)?, terms.range());
        let length = terms.length.as_ref().and_then(|length| length.evaluate(sizes));
        let valid = least.evaluate(sizes)?..end.evaluate(sizes)?;
        let index = indices.scalars().map(|own| own.to_i64()).find(|own| !valid.contains(own))?;
        let problem = match length {
            Some(0) => return None,
            Some(length) => {
                format!("{length} from the index {index} do not fit in {room} positions")
            }
            None => format!("the index {index} is out of range for {room} positions"),
        };
        let cause = match &self.state {
            Some(state) if index >= 0 => format!("the cache {state:?} is full: "),
            _ if index >= 0 && self.counts_positions && *sizes != Sizes::default() => {
                format!("the sequence is too long, with {sizes}: ")
            }
            _ => String::new(),
        };
        let description = format!("{op} at {origin}: {cause}{problem}");
        Some(BadIndex { positions: valid.end as usize, index: Some(index), description })
    }
}

/// The name of the state that `id` is, reshaped or partly written over.
fn state_beneath(dag: &Dag, mut id: NodeId) -> Option<Arc<str>> {
    while let Op::Reshape(_) | Op::UpdateSlice { .. } | Op::Scatter { .. } = dag[id].op {
        id = dag[id].args[0];
    }
    let Op::Input { name, .. } = &dag[id].op else { return None };
    dag.updates().iter().any(|update| update.state == id).then(|| name.clone())
}
