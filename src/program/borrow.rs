//! Runs that read and write the caller's own memory.

use pleach_graph::{DType, DeviceKind};
use pleach_kernel::Buffer;
use pleach_plan::{Data, Device, DeviceData, RunError};
use smallvec::SmallVec;

use super::Program;
use super::execute::{Delivery, copy_of};
use crate::input::Given;
use crate::interface::{Arranged, Inputs};
use crate::{Destination, Error, Input, Outputs};

impl Program {
    /// Like [`run`](Self::run), but puts the named outputs in the caller's slices, which must have
    /// exactly their lengths. The CPU writes there directly. After an error they may hold anything.
    ///
    /// The name of a state stands for its next value.
    pub fn run_into<'a, 'b>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
        outputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Destination<'b>>)>,
    ) -> Result<(), Error> {
        let interface = self.interface();
        let (mut wanted, mut slices) = (Vec::new(), Vec::<Destination<'b>>::new());
        for (name, slice) in outputs {
            let slice = slice.into();
            wanted.push((
                interface.result_position(name.as_ref())?,
                slice.dtype,
                slice.length,
                name,
            ));
            slices.push(slice);
        }
        let is_lent: Vec<bool> = slices
            .iter_mut()
            .map(|slice| slice.bytes().is_some() && interface.may_borrow)
            .collect();
        let lent =
            slices.iter_mut().filter(|_| interface.may_borrow).filter_map(Destination::bytes);
        let mut lent: Vec<_> = lent.collect();
        let results =
            self.borrowing(interface.arrange(inputs)?, &mut lent, |inputs, buffers| {
                let (request, _permit) = (self.request(inputs, false)?, self.admit()?);
                let (mut buffers, mut placed) = (buffers.iter(), Vec::new());
                for (&(position, dtype, length, ref name), &is_lent) in wanted.iter().zip(&is_lent)
                {
                    // A size that comes from data is checked afterwards.
                    let ty = &interface.result_types[position];
                    if ty.shape.elements().evaluate(&request.sizes).is_some() {
                        let shape = request.sizes.shape(&ty.shape)?;
                        check_fit(name.as_ref(), (ty.dtype, &shape), (dtype, length))?;
                    }
                    placed.extend(
                        is_lent.then(|| buffers.next()).flatten().map(|t| (position, t.clone())),
                    );
                }
                let delivery = Delivery { destinations: &placed, recording: None, borrows: true };
                self.execute(request, inputs, delivery, |_, position, data| {
                    let is_there = |(_, own): &&(usize, DeviceData)| data.is_in(own);
                    let asked = wanted.iter().filter(|(own, ..)| *own == position).count();
                    match placed.iter().find(is_there) {
                        _ if asked == 0 => Ok(None),
                        Some((own, _)) if *own == position && asked == 1 => Ok(None),
                        Some(_) => copy_of(&data.to_host()?).map(Some),
                        None => data.to_host().map(Some),
                    }
                })
            })?;
        for (&(position, dtype, length, ref name), slice) in wanted.iter().zip(&mut slices) {
            if let Some(result) = &results.tensors[position] {
                check_fit(name.as_ref(), (result.dtype(), result.shape()), (dtype, length))?;
                slice.fill(result)?;
            }
        }
        Ok(())
    }

    /// Runs it on `inputs`, and gives what `deliver` makes of each result.
    pub(super) fn run_given<T>(
        &self,
        inputs: Arranged<'_>,
        outputs_stay: bool,
        deliver: fn(&Device, Data) -> Result<T, RunError>,
    ) -> Result<Outputs<T>, Error> {
        let borrows = inputs.iter().any(|input| input.borrowed_bytes().is_some());
        self.borrowing(inputs, &mut [], |inputs, _| {
            let (request, _permit) = (self.request(inputs, outputs_stay)?, self.admit()?);
            let delivery = Delivery { borrows, ..Delivery::default() };
            self.execute(request, inputs, delivery, |device, _, data| deliver(device, data))
        })
    }

    /// Calls `work` with `inputs` as tensors, and a tensor of bytes over each of `written`. It must
    /// let none of them out.
    fn borrowing<T>(
        &self,
        inputs: Arranged<'_>,
        written: &mut [&mut [u8]],
        work: impl Fn(&[Data], &[DeviceData]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let planner = self.planner();
        let read: SmallVec<[_; 4]> = inputs.iter().filter_map(Input::borrowed_bytes).collect();
        if !self.interface().may_borrow || read.is_empty() && written.is_empty() {
            let inputs: Result<Inputs, _> = inputs.into_iter().map(Input::into_data).collect();
            return work(&inputs?, &[]);
        }
        let cpu = planner.shared.dispatcher.devices.first_of(DeviceKind::Cpu)?;
        let lengths: SmallVec<[_; 4]> = written.iter().map(|bytes| bytes.len()).collect();
        let attempt = |buffers: &[Buffer]| {
            let mut buffers = buffers.iter();
            let inputs = inputs.iter().map(|input| match &input.0 {
                Given::Shared(data) => Ok(data.clone()),
                Given::Borrowed { dtype, shape, .. } => {
                    let buffer = buffers.next().expect("one for each slice");
                    cpu.runtime().download(buffer, *dtype, shape).map(Data::Host)
                }
            });
            let inputs = inputs.collect::<Result<Inputs, _>>()?;
            let written = buffers.zip(&lengths).map(|(buffer, &length)| {
                DeviceData::new(cpu.clone(), buffer.clone(), DType::U8, &[length])
            });
            work(&inputs, &written.collect::<SmallVec<[_; 2]>>())
        };
        let mut outcome = None;
        cpu.runtime().borrow(&read, written, &mut |buffers| outcome = Some(attempt(buffers)))?;
        outcome.expect("a runtime that borrows calls the work")
    }
}

/// Checks that the result called `name` fills a slice of this dtype and length.
fn check_fit(
    name: &str,
    (needed, shape): (DType, &[usize]),
    (dtype, length): (DType, usize),
) -> Result<(), Error> {
    let count = shape.iter().fold(1, |count, &size| size.saturating_mul(count));
    if (needed, count) == (dtype, length) {
        return Ok(());
    }
    let problem = format!("must hold {count} of {needed}, not {length} of {dtype}");
    Err(Error::Destination { name: name.into(), problem })
}
