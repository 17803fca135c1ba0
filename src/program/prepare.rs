//! Making plans ahead of the runs that need them.

use pleach_dispatch::Residence;
use pleach_graph::Sizes;

use super::Program;
use crate::Error;
use crate::planner::Request;

impl Program {
    /// [Prepares](Self::prepare) every size bucket within the
    /// [declared ranges](crate::ProgramOptions::range), so that no later run compiles or tunes.
    /// Combinations of sizes that the graph does not allow are left out.
    pub fn warm_up(&self) -> Result<(), Error> {
        let planner = self.planner();
        let interface = &planner.interface;
        let mut samples = interface.ranges.samples(&interface.dimensions)?;
        let first = planner.size_rules.verify(&samples[0]);
        samples.retain(|sizes| planner.size_rules.verify(sizes).is_ok());
        if samples.is_empty() {
            first?;
        }
        samples.into_iter().try_for_each(|sizes| self.prepare_sizes(sizes))
    }

    /// Compiles and tunes for these values of the named dimensions, without running the graph or
    /// allocating its working memory.
    pub fn prepare(&self, sizes: &[(&str, usize)]) -> Result<(), Error> {
        self.prepare_sizes(self.planner().interface.named_sizes(sizes)?)
    }

    fn prepare_sizes(&self, sizes: Sizes) -> Result<(), Error> {
        let planner = self.planner();
        let for_sessions = (!planner.interface.states.is_empty()).then(Residence::settled);
        [Residence::default()].into_iter().chain(for_sessions).try_for_each(|residence| {
            let request = Request::new(sizes.clone(), residence);
            planner.prepare(&request, self.cancellation.as_ref())
        })
    }
}
