//! Fourier transforms, by RustFFT. Each line is put in its place in the output, and transformed there.

use std::marker::PhantomData;
use std::sync::Arc;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Kernel, Role, Ty, Value};
use rustfft::num_complex::Complex;
use rustfft::{Fft, FftNum, FftPlanner};

use super::stretches::{Stretch, patches, share, tasks_for};
use crate::launch::{Call, Launcher, Needs, Prepared, Worker};
use crate::machine::Machine;
use crate::tiles::map::{BoundTileMap, TileMap};

struct Fourier<T> {
    parts: [TileMap; 2],
    /// The number of lines, and their length.
    shape: [Dim; 2],
    float: PhantomData<T>,
}

struct SizedFourier<T> {
    parts: [BoundTileMap; 2],
    lines: usize,
    transform: Arc<dyn Fft<T>>,
    tasks: usize,
}

pub(crate) fn compile(
    machine: &Machine,
    kernel: &Kernel,
    [real, imaginary]: [Value; 2],
) -> Result<Box<dyn Launcher>, DeviceError> {
    let roles = [Role::Row, Role::Depth];
    let map = |part| TileMap::new(machine, kernel, roles, None, Some(part));
    let (parts, shape) = ([map(real)?, map(imaginary)?], roles.map(|role| kernel.extent(role)));
    Ok(match kernel.body.ty(real) {
        Ty::F64 => Box::new(Fourier::<f64> { parts, shape, float: PhantomData }),
        _ => Box::new(Fourier::<f32> { parts, shape, float: PhantomData }),
    })
}

impl<T: FftNum> Launcher for Fourier<T> {
    fn code(&self) -> String {
        self.parts.each_ref().map(TileMap::code).join("\n")
    }

    fn prepare(&self, machine: &Machine, sizes: &Sizes) -> Result<Box<dyn Prepared>, DeviceError> {
        let (lines, length) = (sizes.size(&self.shape[0])?, sizes.size(&self.shape[1])?);
        Ok(Box::new(SizedFourier::<T> {
            parts: [self.parts[0].bind(sizes)?, self.parts[1].bind(sizes)?],
            lines,
            transform: FftPlanner::new().plan_fft_forward(if lines == 0 { 0 } else { length }),
            tasks: tasks_for(lines, length, machine.threads),
        }))
    }
}

impl<T: FftNum> Prepared for SizedFourier<T> {
    fn needs(&self) -> Needs {
        Needs {
            shared: 0,
            per_worker: self.transform.get_inplace_scratch_len() * size_of::<Complex<T>>(),
            workspace: self.parts[0].workspace().max(self.parts[1].workspace()),
        }
    }

    unsafe fn run(&self, call: &Call<'_>) {
        // SAFETY: the caller's promise, and each task has lines of its own.
        call.parallel(self.tasks, |task, worker| unsafe { self.run_task(call, worker, task) });
    }
}

impl<T: FftNum> SizedFourier<T> {
    /// # Safety
    /// That of [`Prepared::run`], with `worker` this thread's, and no other thread at `task`.
    unsafe fn run_task(&self, call: &Call<'_>, worker: &Worker, task: usize) {
        let (length, output) = (self.transform.len(), call.output(0).cast::<Complex<T>>());
        let (mut real, mut imaginary) = (Stretch::<T>::new(), Stretch::<T>::new());
        for [rows, columns] in patches(share(self.lines, task, self.tasks), 0..length) {
            // SAFETY: these are the task's lines, and the scratch is as large as was asked for.
            let (real, imaginary, lines, scratch) = unsafe {
                let room = self.transform.get_inplace_scratch_len();
                (
                    real.fill(&self.parts[0], call, worker, [&rows, &columns]),
                    imaginary.fill(&self.parts[1], call, worker, [&rows, &columns]),
                    std::slice::from_raw_parts_mut(
                        output.add(rows.start * length),
                        rows.len() * length,
                    ),
                    std::slice::from_raw_parts_mut(worker.scratch.cast(), room),
                )
            };
            for (number, (&re, &im)) in
                lines[columns.start..].iter_mut().zip(real.iter().zip(imaginary))
            {
                *number = Complex { re, im };
            }
            if columns.end == length {
                self.transform.process_with_scratch(lines, scratch);
            }
        }
    }
}
