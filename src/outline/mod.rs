//! One run of a program that has control flow: it follows the outline, and runs each block by its plan.
//!
//! A run that fails in a way that another plan may mend starts again. Of its inputs it writes only the
//! state that a session lends it, and the session puts that back.

mod blocks;
mod loops;

use std::any::Any;
use std::sync::Arc;

use pleach_dispatch::Residence;
use pleach_graph::{GraphError, Sizes, Tensor};
use pleach_plan::{Control, Data, Device, Journal, Outline, RunError, Spares};

use crate::interface::Interface;
use crate::planner::{Planner, Request};
use crate::{Cancellation, Error};

/// What a run follows.
#[derive(Clone, Copy)]
pub(crate) struct Course<'a> {
    pub(crate) outline: &'a Outline,
    /// By block.
    pub(crate) planners: &'a [Arc<Planner>],
    pub(crate) interface: &'a Interface,
    pub(crate) cancellation: Option<&'a Cancellation>,
}

/// The GPU that must do all the work, and the command encoder that it is recorded in.
pub(crate) type Recording<'a> = (&'a Device, &'a mut dyn Any);

/// A run under way.
struct Walk<'a, 'r> {
    course: Course<'a>,
    /// What the plans of all the blocks must avoid.
    terms: &'a mut Request,
    recording: Option<&'a mut Recording<'r>>,
    registers: Vec<Option<Data>>,
    /// The inputs that nothing but their lender has, and what has been written over in them.
    lent: &'a [usize],
    journal: &'a mut Journal,
    /// Of the inputs, and of every name that has been given a value since.
    sizes: Sizes,
    /// The buffers that earlier trips have left.
    spares: Spares,
    /// How many loops it is in.
    depth: usize,
    /// Values on their way from one register to another.
    passing: Vec<Data>,
    /// Values that are also someone else's, kept for the launches that are held back.
    held: Vec<Data>,
    /// By block: what it last asked a plan for.
    requests: Vec<Request>,
}

/// Why a walk ends early.
enum Halt {
    /// Another plan may succeed.
    Retry,
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Halt {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl Course<'_> {
    /// The results on `inputs`, each in its shape.
    pub(crate) fn run(
        self,
        request: &mut Request,
        inputs: &[Data],
        mut recording: Option<&mut Recording<'_>>,
    ) -> Result<Vec<Data>, Error> {
        loop {
            let (journal, recording) = (&mut Journal::default(), recording.as_deref_mut());
            if let Some(results) = self.attempt(request, inputs, (&[], journal), recording)? {
                return Ok(results);
            }
        }
    }

    /// Like [`run`](Self::run), or `None` if it is to be tried again. It may write over the inputs
    /// that are `lent`, and saves what they held in the `journal`.
    pub(crate) fn attempt(
        self,
        request: &mut Request,
        inputs: &[Data],
        (lent, journal): (&[usize], &mut Journal),
        recording: Option<&mut Recording<'_>>,
    ) -> Result<Option<Vec<Data>>, Error> {
        let mut registers = vec![None; self.outline.registers];
        registers.iter_mut().zip(inputs).for_each(|(own, input)| *own = Some(input.clone()));
        let blank = Request::new(Sizes::default(), Residence::settled());
        let mut walk = Walk {
            course: self,
            sizes: request.sizes.clone(),
            terms: request,
            recording,
            registers,
            lent,
            journal,
            spares: Spares::default(),
            depth: 0,
            passing: Vec::new(),
            held: Vec::new(),
            requests: vec![blank; self.planners.len()],
        };
        match walk.follow(&self.outline.steps) {
            Ok(()) => {
                let shaped = |(position, &register): (usize, &usize)| {
                    self.interface.shaped(position, walk.value(register), &walk.sizes)
                };
                Ok(Some(
                    self.outline
                        .results
                        .iter()
                        .enumerate()
                        .map(shaped)
                        .collect::<Result<_, _>>()?,
                ))
            }
            Err(Halt::Failed(error)) => Err(error),
            Err(Halt::Retry) => Ok(None),
        }
    }
}

impl Walk<'_, '_> {
    fn follow(&mut self, steps: &[Control]) -> Result<(), Halt> {
        for step in steps {
            match step {
                Control::Run(block) => _ = self.run_block(*block, 1, &[], None)?,
                Control::If { condition, branches } => {
                    self.follow(&branches[usize::from(!self.holds(*condition)?)])?;
                }
                Control::Repeat { count, body } => {
                    let count = self.sizes.size(count)?;
                    self.in_loop(|walk| walk.repeat(body, count))?;
                }
                Control::While { going, count, body } => {
                    self.in_loop(|walk| walk.repeat_while(body, *going, *count))?;
                }
                Control::Require(rule) => rule.verify_sizes(&self.sizes)?,
                Control::Bind { register, bind, origin } => {
                    let elements = self.read(*register)?;
                    bind.apply(elements.scalars().map(|own| own.to_i64()), &mut self.sizes)
                        .map_err(|problem| GraphError::op("bind", origin, problem))?;
                    self.course.interface.ranges.check(&self.sizes)?;
                }
                Control::Pass { sizes, .. } => {
                    let values = sizes.iter().map(|(_, size)| self.sizes.size(size));
                    let values = values.collect::<Result<smallvec::SmallVec<[_; 8]>, _>>()?;
                    for ((name, _), value) in sizes.iter().zip(values) {
                        self.sizes.set(name.clone(), value as i64);
                    }
                    self.move_values(step);
                }
                Control::Release(_) => self.move_values(step),
            }
        }
        Ok(())
    }

    /// Does what `step` does to the registers, if it is a pass or a release.
    fn move_values(&mut self, step: &Control) {
        match step {
            Control::Pass { registers, .. } => {
                let mut passing = std::mem::take(&mut self.passing);
                passing.extend(registers.iter().map(|&(from, _)| self.value(from).clone()));
                for (&(_, to), value) in registers.iter().zip(passing.drain(..)) {
                    self.store(to, Some(value));
                }
                self.passing = passing;
            }
            Control::Release(dead) => dead.iter().for_each(|&register| self.store(register, None)),
            _ => {}
        }
    }

    fn store(&mut self, register: usize, value: Option<Data>) {
        let old = std::mem::replace(&mut self.registers[register], value);
        old.into_iter().filter(|_| self.depth > 0).for_each(|old| self.spares.retire(old));
    }

    fn value(&self, register: usize) -> &Data {
        self.registers[register].as_ref().expect("a register is filled before it is read")
    }

    /// Waits for the value in `register`.
    fn read(&self, register: usize) -> Result<Tensor, RunError> {
        self.value(register).to_host()
    }

    fn holds(&self, condition: usize) -> Result<bool, RunError> {
        Ok(self.read(condition)?.as_slice::<bool>()?[0])
    }
}
