//! Finds the state that a stage can update in the buffer that it came in.

use std::ops::Range;

use pleach_fusion::flow::bytes_of;
use pleach_graph::Sizes;
use rustc_hash::FxHashSet;

use crate::journal_kernel;
use crate::tasks::Tasks;

/// State that a chain of scatters and slice updates writes to, each the last to read its operand.
pub(super) struct Overwritten {
    pub(super) input: usize,
    /// The tasks of the chain.
    pub(super) writers: Vec<usize>,
    /// What the last of them makes: the state's next value, and no other's.
    pub(super) next: usize,
}

impl Overwritten {
    /// Those of the tasks in `stage`. `last_use` and `ports` are by value.
    pub(super) fn within(
        tasks: &Tasks,
        stage: Range<usize>,
        last_use: &[Option<usize>],
        ports: &[Option<usize>],
        sizes: &Sizes,
    ) -> Vec<Self> {
        let writer_of = |value: usize| {
            let position = last_use[value].filter(|position| stage.contains(position))?;
            let task = &tasks.list[position];
            let (wiring, signature) = (&task.kernel.wiring, &task.kernel.signature);
            let is_read = wiring.inputs.iter().any(|&input| task.inputs[input] == value);
            if task.inputs[wiring.starts_as?] != value || is_read || task.kernel.compiled.is_none()
            {
                return None;
            }
            // Where the journal would be the larger, a copy of the state is the cheaper way back.
            let journal = journal_kernel(&signature.generated().ok()?.kernel).outputs;
            let saved = sizes.size(&(journal[0].bytes() + journal[1].bytes())).ok()?;
            (saved as f64 <= bytes_of(signature.output_types().next()?, sizes)).then_some(position)
        };
        let chain = |(input, next): (usize, usize)| {
            let (mut writers, mut value) = (Vec::new(), input);
            while writers.is_empty() || ports[value].is_none() {
                let writer = writer_of(value)?;
                writers.push(writer);
                value = tasks.list[writer].outputs.start;
            }
            let is_own = value == next && tasks.updates().filter(|own| own.1 == next).count() == 1;
            is_own.then_some(Self { input, writers, next })
        };
        let mut chains: Vec<Self> = tasks.updates().filter_map(chain).collect();
        if !chains.is_empty() {
            // What an earlier stage gave may share the state's buffer.
            let earlier = tasks.list[..stage.start].iter().flat_map(|task| &task.inputs);
            let earlier: FxHashSet<_> = earlier.collect();
            chains.retain(|chain| !earlier.contains(&chain.input));
        }
        chains
    }
}
