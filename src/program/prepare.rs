//! Making plans ahead of the runs that need them.

use pleach_dispatch::Residence;
use pleach_graph::Sizes;
use pleach_plan::Control;

use super::Program;
use crate::Error;
use crate::interface::Interface;
use crate::planner::Request;

impl Program {
    /// [Prepares](Self::prepare) every size bucket within the
    /// [declared ranges](crate::ProgramOptions::range), so that no later run compiles or tunes.
    /// Combinations of sizes that the graph does not allow are left out.
    ///
    /// What has a size from data is prepared if that has a bound or a declared range too.
    pub fn warm_up(&self) -> Result<(), Error> {
        let Interface { dimensions, ranges, .. } = self.interface();
        ranges.require(dimensions)?;
        let mut ranges = ranges.clone();
        for step in self.owner.outline.iter().flat_map(|outline| Control::all(&outline.steps)) {
            if let Control::Bind { bind, .. } = step
                && let Some(bound) = &bind.at_most
            {
                bind.names.iter().for_each(|name| ranges.bound(name, bound));
            }
        }
        for (block, planner) in self.planners().iter().enumerate() {
            let dimensions = &planner.interface.dimensions;
            if ranges.require(dimensions).is_ok() {
                let mut samples = ranges.of(dimensions).samples()?;
                let first = planner.size_rules.verify(&samples[0]);
                samples.retain(|sizes| planner.size_rules.verify(sizes).is_ok());
                if samples.is_empty() && self.owner.outline.is_none() {
                    first?;
                }
                samples.iter().try_for_each(|sizes| self.prepare_block(block, sizes))?;
            }
        }
        Ok(())
    }

    /// Compiles and tunes for these values of the named dimensions, without running the graph or
    /// allocating its working memory. What has a size from data is prepared if that is among them.
    pub fn prepare(&self, sizes: &[(&str, usize)]) -> Result<(), Error> {
        let sizes = self.interface().named_sizes(sizes)?;
        for (block, planner) in self.planners().iter().enumerate() {
            let own = planner.interface.dimensions.iter().map(|n| Some((n.clone(), sizes.get(n)?)));
            // A branch that does not allow the sizes is not taken at them.
            let allows = |own: &Sizes| block == 0 || planner.size_rules.verify(own).is_ok();
            if let Some(own) = own.collect::<Option<Sizes>>().filter(allows) {
                self.prepare_block(block, &own)?;
            }
        }
        Ok(())
    }

    fn prepare_block(&self, block: usize, sizes: &Sizes) -> Result<(), Error> {
        let (run, steps) = (Residence::default(), Residence::settled());
        let residences = match self.owner.outline.as_ref().map(|own| &own.blocks[block]) {
            Some(own) if own.is_repeated => vec![steps],
            Some(_) => vec![Residence { outputs_stay: true, ..run }],
            None if self.interface().states.is_empty() => vec![run],
            None => vec![run, steps],
        };
        residences.into_iter().try_for_each(|residence| {
            let request = Request::new(sizes.clone(), residence);
            self.planners()[block].prepare(&request, self.cancellation.as_ref())
        })
    }
}
