//! Finds the state that a stage can update in the buffer that it came in.

use std::ops::Range;
use std::sync::Arc;

use pleach_kernel::Compiled;
use rustc_hash::FxHashSet;

use super::tasks::Tasks;

/// State that a chain of scatters and slice updates writes to, each the last to read its operand.
pub(super) struct Overwritten {
    pub(super) input: usize,
    /// The tasks of the chain.
    pub(super) writers: Vec<usize>,
    /// What the last of them makes. It is the only value of the chain that leaves the stage.
    pub(super) last_value: usize,
    /// A kernel that copies the state.
    pub(super) copy: Arc<dyn Compiled>,
}

impl Overwritten {
    /// Those of the tasks in `stage`. `last_use` and `ports` are by value.
    pub(super) fn within(
        tasks: &Tasks,
        stage: Range<usize>,
        last_use: &[Option<usize>],
        ports: &[Option<usize>],
    ) -> Vec<Self> {
        let writer_of = |value: usize| {
            let position = last_use[value].filter(|position| stage.contains(position))?;
            let task = &tasks.list[position];
            let wiring = &task.pick.wiring;
            let is_read = wiring.inputs.iter().any(|&input| task.inputs[input] == value);
            (task.inputs[wiring.starts_as?] == value && !is_read).then_some(position)
        };
        let chain = |input: usize| {
            let (mut writers, mut value) = (Vec::new(), input);
            while writers.is_empty() || ports[value].is_none() {
                let writer = writer_of(value)?;
                writers.push(writer);
                value = tasks.list[writer].outputs.start;
            }
            let copy = Arc::clone(tasks.list[writers[0]].pick.copy.as_ref()?.compiled()?);
            Some(Self { input, writers, last_value: value, copy })
        };
        let mut chains: Vec<Self> = tasks.states.iter().copied().filter_map(chain).collect();
        if !chains.is_empty() {
            // What an earlier stage gave may share the state's buffer.
            let earlier = tasks.list[..stage.start].iter().flat_map(|task| &task.inputs);
            let earlier: FxHashSet<_> = earlier.collect();
            chains.retain(|chain| !earlier.contains(&chain.input));
        }
        chains
    }
}
