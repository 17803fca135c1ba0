//! Stepping until a condition holds.
//!
//! A GPU is not waited for after each short step. Several are taken on trust, and their conditions are
//! read afterwards. If one held, the session goes back, and takes only the steps up to that.

use pleach_graph::DType;
use pleach_plan::{Data, runs_per_wait, runs_to_trust};

use super::Session;
use crate::Error;

/// The most elements of a condition that can be read without waiting: those of one word.
const MAX_TRUSTED_ELEMENTS: usize = size_of::<i32>();

impl Session {
    /// Takes steps until one leaves every element of the `bool` output `condition` true, or until it
    /// has taken `most`. Gives whether the condition came to hold.
    ///
    /// Only that output is read. A GPU may take a few more steps, which are undone, though observers
    /// and the feed see them.
    ///
    /// ```
    /// # use pleach::{DType, Engine, Graph, Tensor};
    /// let g = Graph::new();
    /// let x = g.state("x", DType::F32, [1]);
    /// g.update(x, x / 2);
    /// g.output("is_small", (x / 2).less(1));
    /// let mut session = Engine::new()?.compile(&g)?.session([("x", Tensor::from(vec![100.0_f32]))])?;
    /// assert!(session.run_until("is_small", 1000)?);
    /// assert_eq!(session.steps(), 7);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn run_until(&mut self, condition: &str, most: usize) -> Result<bool, Error> {
        let interface = self.program.interface();
        let position = interface.output_position(condition)?;
        if interface.result_types[position].dtype != DType::Bool {
            return Err(Error::NotACondition(condition.into()));
        }
        let mut taken = 0;
        while taken < most {
            let count = self.steps_to_trust(position, taken).clamp(1, most - taken);
            if count > 1 && self.step_on_trust(position, count)? {
                return Ok(true);
            }
            if count == 1 {
                self.step(1)?;
                if !self.output_at(position)?.to_host()?.as_slice()?.contains(&false) {
                    return Ok(true);
                }
            }
            taken += count;
        }
        Ok(false)
    }

    /// How many steps are worth taking before the output `condition` is read, after so many were `taken`.
    fn steps_to_trust(&self, condition: usize, taken: usize) -> usize {
        let Some(bucket) = self.program.planner().newest() else { return 1 };
        let is_one_word = |data: Data| {
            data.device().is_some_and(|device| !device.is_cpu())
                && (1..=MAX_TRUSTED_ELEMENTS).contains(&data.bytes())
        };
        // A step with indices or with control flow waits by itself.
        let may_trust = self.output_at(condition).is_ok_and(is_one_word)
            && !bucket.reports_late
            && self.program.course(None).is_none();
        // The way back costs a copy of the state.
        let states = self.program.interface().states.iter();
        let kept = states.filter_map(|&input| self.values[input].data()).map(Data::bytes).sum();
        let waits = runs_per_wait(bucket.plan(), kept).filter(|_| may_trust);
        waits.map_or(1, |waits| runs_to_trust(taken, waits))
    }

    /// Takes `count` steps, or as many as make the output `condition` true. Gives whether it is.
    fn step_on_trust(&mut self, condition: usize, count: usize) -> Result<bool, Error> {
        let (before, mut readings) = (self.fork(), Vec::new());
        let outcome = (0..count).try_for_each(|_| {
            self.step(1)?;
            let output = self.output_at(condition)?;
            readings.push((output.read_later()?, output.bytes()));
            Ok(())
        });
        let mut due = None;
        for (step, (read, elements)) in (1..).zip(readings) {
            let holds = !read()?.to_le_bytes().iter().take(elements).any(|&byte| byte == 0);
            due = due.or(holds.then_some(step));
        }
        // A step that was not due may fail.
        let Some(due) = due else { return outcome.map(|()| false) };
        *self = before;
        self.step(due).map(|()| true)
    }
}
