//! Sessions: a program's inputs, kept on its devices from step to step.

mod step;

use std::fmt;
use std::sync::Arc;

use pleach_graph::{Sizes, Tensor};

use crate::plan::{Request, Spares, check_indexable};
use crate::select::Residence;
use crate::tensor::Data;
use crate::{Cancellation, DeviceTensor, Error, Input, Outputs, Program};

/// A [`Program`] with values for its inputs. Each step runs it, and gives its state the next values.
///
/// Any number of sessions may share one program. A tensor that is given to a session, or read from
/// it, never changes: the session works on a copy for as long as someone else has it.
pub struct Session {
    program: Program,
    /// By input.
    start: Vec<Value>,
    values: Vec<Value>,
    /// Those of the last step. During a step, the next values of the state follow them.
    results: Vec<Data>,
    spares: Spares,
    /// There while every input has a value, and none has changed its type.
    request: Option<Request>,
    steps: u64,
}

#[derive(Clone)]
enum Value {
    Unset,
    /// A step failed while it was writing it.
    Lost,
    Held(Data),
}

impl Value {
    fn data(&self) -> Option<&Data> {
        if let Self::Held(data) = self { Some(data) } else { None }
    }
}

impl Session {
    pub(crate) fn new<'a>(
        program: Program,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> Result<Self, Error> {
        let values = vec![Value::Unset; program.inputs().len()];
        let (start, results, spares) = Default::default();
        let mut session = Self { program, start, values, results, spares, request: None, steps: 0 };
        for (name, input) in inputs {
            let position = session.program.planner().signature.position(name.as_ref())?;
            if session.values[position].data().is_some() {
                return Err(Error::RepeatedInput(name.as_ref().into()));
            }
            session.set(name.as_ref(), input)?;
        }
        session.sizes()?;
        session.start.clone_from(&session.values);
        Ok(session)
    }

    /// Gives an input or a state a new value, for all the steps that follow. Its named dimensions
    /// may change; the next step checks them against the other inputs. A borrowed slice is copied.
    pub fn set<'a>(&mut self, name: &str, value: impl Into<Input<'a>>) -> Result<(), Error> {
        let (signature, data) = (&self.program.planner().signature, value.into().into_data()?);
        let position = signature.position(name)?;
        self.program.check_device(position, &data)?;
        let old = self.values[position].data();
        if old.is_none_or(|old| (old.dtype(), old.shape()) != (data.dtype(), data.shape())) {
            signature.sizes((0..=position).map(|input| (input == position).then_some(&data)))?;
            self.request = None;
        }
        self.values[position] = Value::Held(data);
        Ok(())
    }

    /// Takes `count` steps. Nothing passes through the host between them, and a GPU is not waited
    /// for, so there a bad index is reported when a value that depends on it is read.
    pub fn step(&mut self, count: usize) -> Result<(), Error> {
        self.advance(count, self.program.cancellation.clone().as_ref())
    }

    /// Like [`step`](Self::step), but stops after a whole step once `cancellation` says so.
    /// [`steps`](Self::steps) tells how far it came.
    pub fn step_until(&mut self, count: usize, cancellation: &Cancellation) -> Result<(), Error> {
        self.advance(count, Some(cancellation))
    }

    /// Sets `inputs`, takes one step, and waits for the outputs. The state stays where it is.
    pub fn run<'a>(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> Result<Outputs<Tensor>, Error> {
        inputs.into_iter().try_for_each(|(name, input)| self.set(name.as_ref(), input))?;
        self.step(1)?;
        let tensors = self.results.iter().map(Data::to_host).collect::<Result<_, _>>()?;
        Ok(Outputs { names: Arc::clone(&self.program.planner().signature.results), tensors })
    }

    /// An output of the last step.
    pub fn output(&self, name: &str) -> Result<DeviceTensor, Error> {
        let position = self.program.planner().signature.output_position(name)?;
        self.share(self.results.get(position).ok_or_else(|| Error::NoOutputYet(name.into()))?)
    }

    /// The current value of a state, or of any other input.
    pub fn state(&self, name: &str) -> Result<DeviceTensor, Error> {
        let position = self.program.planner().signature.position(name)?;
        match &self.values[position] {
            Value::Held(data) => self.share(data),
            _ => self.stand_in(position, &self.sizes()?),
        }
    }

    /// Returns to the values that it started with.
    pub fn reset(&mut self) {
        self.values.clone_from(&self.start);
        self.results.clear();
        (self.request, self.steps) = (None, 0);
    }

    /// How many steps it has taken since it started, or was reset.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    fn sizes(&self) -> Result<Sizes, Error> {
        self.program.planner().signature.sizes(self.values.iter().map(Value::data))
    }

    /// Gives every input a value, and says what plan those need.
    fn complete(&mut self) -> Result<Request, Error> {
        let sizes = self.sizes()?;
        for position in 0..self.values.len() {
            if self.values[position].data().is_none() {
                self.values[position] = Value::Held(Data::Device(self.stand_in(position, &sizes)?));
            }
        }
        Ok(Request { sizes, residence: Residence::settled() })
    }

    /// Zeros, if the input at `position` is state that was never set and whose shape is known.
    fn stand_in(&self, position: usize, sizes: &Sizes) -> Result<DeviceTensor, Error> {
        let planner = self.program.planner();
        let (signature, ty) = (&planner.signature, &planner.signature.inputs[position]);
        if matches!(self.values[position], Value::Lost) {
            return Err(Error::StateLost(signature.inputs.keys()[position].to_string()));
        }
        let shape = ty.shape.evaluate(sizes).filter(|_| signature.states.contains(&position));
        let shape = shape.ok_or_else(|| signature.missing(position))?;
        check_indexable(ty, sizes)?;
        let device = planner.first_device()?;
        let buffer = device.zeros(ty.bytes().evaluate(sizes).unwrap_or(0) as usize)?;
        Ok(DeviceTensor::new(device, buffer, ty.dtype, &shape))
    }

    fn share(&self, data: &Data) -> Result<DeviceTensor, Error> {
        match data {
            Data::Device(tensor) => Ok(tensor.clone()),
            Data::Host(tensor) => self.program.planner().first_device()?.upload(tensor),
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Session");
        fields.field("program", &self.program).field("steps", &self.steps).finish_non_exhaustive()
    }
}
