//! Sessions: a program's inputs, kept on its devices from step to step.

mod dimensions;
mod save;
mod step;
mod submit;
mod until;

use std::fmt;
use std::sync::Arc;

use pleach_dispatch::Residence;
use pleach_graph::{Sizes, Tensor};
use pleach_plan::{Data, DeviceData, Extents, Journal, Spares, check_indexable};
use smallvec::SmallVec;

use self::submit::Loan;
pub use self::submit::PendingSteps;
use crate::planner::Request;
use crate::{Cancellation, DeviceTensor, Error, Input, Outputs, Program};

/// A [`Program`] with values for its inputs. Each step runs it, and gives its state the next values.
///
/// Any number of sessions may share one program. A tensor that is given to a session, or read from
/// it, never changes: the session works on a copy for as long as someone else has it. A step that
/// fails on its inputs leaves the session as it was.
pub struct Session {
    program: Program,
    /// By input.
    start: Vec<Value>,
    values: Vec<Value>,
    /// Those that were set.
    dimensions: Sizes,
    /// Those of the last step.
    outputs: Vec<Output>,
    /// What a step that fails goes back to.
    earlier_outputs: Vec<Output>,
    earlier_states: Vec<(usize, Value)>,
    journal: Journal,
    /// A step's results, as they come.
    results: Vec<Data>,
    spares: Spares,
    /// There while every input has a value, and none has changed its type.
    request: Option<Request>,
    steps: u64,
    /// There if this only stands in for a session that a page could not wait to have back.
    loan: Option<Arc<Loan>>,
}

#[derive(Clone)]
enum Value {
    Unset,
    /// A device failed while it was writing it.
    Lost,
    Held(Data),
}

impl Value {
    fn data(&self) -> Option<&Data> {
        if let Self::Held(data) = self { Some(data) } else { None }
    }

    fn into_data(self) -> Option<Data> {
        if let Self::Held(data) = self { Some(data) } else { None }
    }
}

#[derive(Clone)]
enum Output {
    Held(Data),
    /// The value of this input, in this shape. To hold it would keep it from being written in place.
    State(usize, Extents),
}

impl Output {
    fn data(&self) -> Option<&Data> {
        if let Self::Held(data) = self { Some(data) } else { None }
    }

    fn into_data(self) -> Option<Data> {
        if let Self::Held(data) = self { Some(data) } else { None }
    }
}

impl Program {
    /// A session that starts with these values of any of the inputs. State that is given no value
    /// starts as zeros. To give none, pass [`NO_INPUTS`](crate::NO_INPUTS).
    pub fn session<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> Result<Session, Error> {
        let mut session = Session::new(self, Value::Unset);
        for (name, input) in inputs {
            let position = session.program.interface().position(name.as_ref())?;
            if session.values[position].data().is_some() {
                return Err(Error::RepeatedInput(name.as_ref().into()));
            }
            session.set(name.as_ref(), input)?;
        }
        session.sizes()?;
        session.start.clone_from(&session.values);
        Ok(session)
    }
}

impl Session {
    /// One with `value` for every input.
    fn new(program: &Program, value: Value) -> Self {
        let values = vec![value; program.inputs().len()];
        Self {
            program: program.clone(),
            start: values.clone(),
            values,
            dimensions: Sizes::default(),
            outputs: Vec::new(),
            earlier_outputs: Vec::new(),
            earlier_states: Vec::new(),
            journal: Journal::default(),
            results: Vec::new(),
            spares: Spares::default(),
            request: None,
            steps: 0,
            loan: None,
        }
    }

    /// A session that goes on from here by itself, as a beam or a shared prefix does. Nothing is
    /// copied until one of the two writes a state that the other still has.
    pub fn fork(&self) -> Self {
        Self {
            start: self.start.clone(),
            values: self.values.clone(),
            dimensions: self.dimensions.clone(),
            outputs: self.outputs.clone(),
            request: self.request.clone(),
            steps: self.steps,
            ..Self::new(&self.program, Value::Unset)
        }
    }

    /// Gives an input or a state a new value, for all the steps that follow. Its named dimensions
    /// may change; the next step checks them against the other inputs. A borrowed slice is copied.
    pub fn set<'a>(&mut self, name: &str, value: impl Into<Input<'a>>) -> Result<(), Error> {
        self.replace(name, value.into()).map(drop)
    }

    /// Like [`set`](Self::set), and gives the input's position and its old value.
    fn replace(&mut self, name: &str, value: Input<'_>) -> Result<(usize, Value), Error> {
        self.take_back()?;
        let (interface, data) = (self.program.interface(), value.into_data()?);
        let position = interface.position(name)?;
        self.program.check_device(position, &data)?;
        let old = self.values[position].data();
        if old.is_none_or(|old| (old.dtype(), old.shape()) != (data.dtype(), data.shape())) {
            interface.sizes((0..=position).map(|input| (input == position).then_some(&data)))?;
            self.request = None;
        }
        for output in 0..self.outputs.len() {
            if matches!(self.outputs[output], Output::State(input, _) if input == position) {
                self.outputs[output] = Output::Held(self.output_at(output)?);
            }
        }
        Ok((position, std::mem::replace(&mut self.values[position], Value::Held(data))))
    }

    /// Takes `count` steps. No value passes through the host between them. If one fails, those
    /// before it stand, and [`steps`](Self::steps) tells how far it came.
    pub fn step(&mut self, count: usize) -> Result<(), Error> {
        self.advance(count, self.program.cancellation.clone().as_ref())
    }

    /// Like [`step`](Self::step), but stops after a whole step once `cancellation` says so.
    /// [`steps`](Self::steps) tells how far it came.
    pub fn step_until(&mut self, count: usize, cancellation: &Cancellation) -> Result<(), Error> {
        self.advance(count, Some(cancellation))
    }

    /// Sets `inputs`, takes one step, and waits for the outputs. The state stays where it is. If the
    /// step fails, the inputs are not set either.
    pub fn run<'a>(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> Result<Outputs<Tensor>, Error> {
        let mut replaced = SmallVec::<[_; 4]>::new();
        let set = |(name, input): (_, _)| {
            self.replace(AsRef::as_ref(&name), Into::into(input)).map(|old| replaced.push(old))
        };
        if let Err(error) = inputs.into_iter().try_for_each(set).and_then(|()| self.step(1)) {
            replaced.into_iter().rev().for_each(|(position, old)| self.values[position] = old);
            self.request = None;
            return Err(error);
        }
        let outputs =
            (0..self.outputs.len()).map(|output| Ok(self.output_at(output)?.to_host()?));
        let tensors = outputs.collect::<Result<_, Error>>()?;
        Ok(Outputs { names: Arc::clone(&self.program.interface().results), tensors })
    }

    /// An output of the last step.
    pub fn output(&self, name: &str) -> Result<DeviceTensor, Error> {
        self.share(&self.output_at(self.program.interface().output_position(name)?)?)
    }

    fn output_at(&self, position: usize) -> Result<Data, Error> {
        let data = self.outputs.get(position).and_then(|output| match output {
            Output::Held(data) => Some(data.clone()),
            Output::State(input, shape) => self.values[*input].data()?.reshape(shape).ok(),
        });
        let names = &self.program.interface().results.outputs;
        data.ok_or_else(|| Error::NoOutputYet(names[position].to_string()))
    }

    /// The current value of a state, or of any other input.
    pub fn state(&self, name: &str) -> Result<DeviceTensor, Error> {
        let position = self.program.interface().position(name)?;
        match &self.values[position] {
            Value::Held(data) => self.share(data),
            _ => self.stand_in(position, &self.sizes()?).map(DeviceTensor::new),
        }
    }

    /// Returns to the values that it started with.
    pub fn reset(&mut self) {
        self.values.clone_from(&self.start);
        self.outputs.clear();
        self.loan = None;
        (self.dimensions, self.request, self.steps) = Default::default();
    }

    /// How many steps it has taken since it started, or was reset.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    fn sizes(&self) -> Result<Sizes, Error> {
        self.program.interface().sizes_beside(&self.dimensions, self.values.iter().map(Value::data))
    }

    /// Gives every input a value, and says what plan those need.
    fn complete(&mut self) -> Result<Request, Error> {
        self.forget_shapes();
        let (sizes, interface) = (self.sizes()?, self.program.interface());
        let is_set = |position: usize| !matches!(self.values[position], Value::Unset);
        if let Some((position, state)) = interface.next_random_state(is_set) {
            self.values[position] = Value::Held(Data::Host(state));
        }
        let is_missing = |position: &usize| {
            matches!(self.values[*position], Value::Unset)
                && !(self.starts_as_zeros(*position)
                    && interface.inputs[*position].shape.evaluate(&sizes).is_some())
        };
        interface.refuse_missing((0..self.values.len()).filter(is_missing))?;
        for position in 0..self.values.len() {
            if self.values[position].data().is_none() {
                self.values[position] = Value::Held(Data::Device(self.stand_in(position, &sizes)?));
            }
        }
        Ok(Request::new(sizes, Residence::settled()))
    }

    /// Zeros, if the input at `position` starts so, was never set, and has a known shape.
    fn stand_in(&self, position: usize, sizes: &Sizes) -> Result<DeviceData, Error> {
        let planner = self.program.planner();
        let (interface, ty) =
            (self.program.interface(), &self.program.interface().inputs[position]);
        if self.loan.is_some() {
            return Err(Error::SessionAway);
        }
        if matches!(self.values[position], Value::Lost) {
            return Err(Error::StateLost(interface.inputs.keys()[position].to_string()));
        }
        let shape = ty.shape.evaluate(sizes).filter(|_| self.starts_as_zeros(position));
        interface.refuse_missing(shape.is_none().then_some(position).into_iter())?;
        check_indexable(ty, sizes)?;
        let device = planner.first_device()?;
        let buffer = device.filled(sizes.size(&ty.bytes())?, 0)?;
        Ok(DeviceData::new(device, buffer, ty.dtype, &sizes.shape(&ty.shape)?))
    }

    fn share(&self, data: &Data) -> Result<DeviceTensor, Error> {
        let device =
            data.device().cloned().map_or_else(|| self.program.planner().first_device(), Ok);
        Ok(DeviceTensor::new(data.to_device(&device?)?))
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Session");
        fields.field("program", &self.program).field("steps", &self.steps).finish_non_exhaustive()
    }
}
