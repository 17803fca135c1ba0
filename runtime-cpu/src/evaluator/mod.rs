//! The portable renderer. A vector is an array of up to a few hundred lanes in the workspace, and
//! each step is a call of a function over such arrays, so the cost of the call is spread thin.

mod invocation;
mod lanewise;
mod transfer;

use std::sync::atomic::{AtomicU32, Ordering};

use fearless_simd::Level;

pub(crate) use self::invocation::{GROUP, Invocation};
use crate::memory::LINE;
use crate::render::Runnable;
use crate::routine::{Address, Class, Op, Reg, Routine, Step, Tables};

pub(crate) struct Evaluator {
    routine: Routine,
    /// One for each step.
    actions: Vec<Action>,
    /// Where each register is in the workspace.
    homes: Vec<usize>,
    workspace: usize,
}

/// What is worked out about a step beforehand.
enum Action {
    Compute(Invocation),
    /// With the size of an element.
    Transfer(Invocation, Address, i64),
    /// The step itself says what to do. A `Loop` or `Repeat` may go on after the step given.
    Control(usize),
}

impl Evaluator {
    pub(crate) fn new(routine: Routine, level: Level) -> Self {
        let (homes, workspace) = assign_homes(&routine);
        let action = |(step, partner): (&Step, usize)| {
            let home = |reg: Reg| homes[reg.index()];
            let result = step.writes().map_or(0, home);
            let Some(invocation) = Invocation::of(&routine, step, level, &home, result) else {
                return Action::Control(partner);
            };
            match *step {
                Step::Set(_, Op::Load(access)) | Step::Store(access, _) => {
                    Action::Transfer(invocation, access.address, access.dtype.size() as i64)
                }
                _ => Action::Compute(invocation),
            }
        };
        let actions = routine.steps.iter().zip(routine.loop_ends()).map(action).collect();
        Self { routine, actions, homes, workspace }
    }

    #[inline]
    fn home(&self, workspace: *mut u8, reg: Reg) -> *mut u8 {
        workspace.wrapping_add(self.homes[reg.index()])
    }
}

/// A place for each register, and the bytes that they take. Registers whose lives do not meet
/// share a place, which keeps the workspace within the first cache.
fn assign_homes(routine: &Routine) -> (Vec<usize>, usize) {
    let (mut homes, mut size) = (vec![0; routine.registers.len()], 0_usize);
    let mut free: [Vec<usize>; 3] = Default::default();
    let mut ending: Vec<Vec<Reg>> = vec![Vec::new(); routine.steps.len()];
    let mut released = 0;
    for life in routine.lives() {
        for reg in ending[released..life.first].iter().flatten() {
            free[routine[*reg].class as usize].push(homes[reg.index()]);
        }
        released = life.first;
        let class = routine[life.reg].class;
        homes[life.reg.index()] = free[class as usize].pop().unwrap_or_else(|| {
            let bytes = match class {
                Class::Integer => size_of::<i64>(),
                Class::Narrow => 4 * routine.lanes,
                Class::Wide => 8 * routine.lanes,
            };
            size = size.next_multiple_of(bytes.min(LINE)) + bytes;
            size - bytes
        });
        ending[life.last].push(life.reg);
    }
    (homes, size)
}

impl Runnable for Evaluator {
    fn workspace(&self) -> usize {
        self.workspace
    }

    fn code(&self) -> String {
        self.routine.to_string()
    }

    unsafe fn run(&self, tables: &Tables, workspace: *mut u8) {
        let home = |reg| self.home(workspace, reg);
        // SAFETY: every register has an aligned home within the workspace. The caller vouches for
        // the tables, and for the addresses that the routine works out from them.
        unsafe {
            let get = |reg| home(reg).cast::<i64>().read();
            let set = |reg, value| home(reg).cast::<i64>().write(value);
            let pointer =
                |address: i64| std::ptr::with_exposed_provenance_mut::<u8>(address as usize);
            let mut at = 0;
            while let Some(action) = self.actions.get(at) {
                match *action {
                    Action::Compute(ref invocation) => invocation.call(workspace, workspace),
                    Action::Transfer(ref invocation, Address { base, index, offset }, size) => {
                        let element = index.map_or(0, get).wrapping_mul(size);
                        let address = get(base).wrapping_add(element).wrapping_add(offset.into());
                        invocation.call(workspace, pointer(address));
                    }
                    Action::Control(partner) => match self.routine.steps[at] {
                        Step::Set(reg, Op::Number(number)) => set(reg, number),
                        Step::Set(reg, Op::Argument(table, word)) => {
                            set(reg, tables[table as usize].add(word).read());
                        }
                        Step::Set(reg, Op::Integer(op, a, b)) => set(reg, op.apply(get(a), get(b))),
                        Step::Set(reg, Op::FirstLane(a)) => {
                            set(reg, home(a).cast::<i32>().read().into())
                        }
                        Step::Report { failed, address, code } => {
                            let mask = std::slice::from_raw_parts(
                                home(failed).cast::<u32>(),
                                self.routine.lanes,
                            );
                            if mask.iter().fold(0, |any, lane| any | lane) != 0 {
                                let fault = AtomicU32::from_ptr(pointer(get(address)).cast());
                                fault.store(get(code) as u32, Ordering::Relaxed);
                            }
                        }
                        Step::Loop { counter, start, end } => {
                            set(counter, get(start));
                            at = if get(counter) < get(end) { at } else { partner };
                        }
                        Step::Repeat { counter, end, step } => {
                            set(counter, get(counter) + i64::from(step));
                            at = if get(counter) < get(end) { partner } else { at };
                        }
                        Step::Prefetch(..) => {}
                        Step::Set(..) | Step::Store(..) => unreachable!("it has an invocation"),
                    },
                }
                at += 1;
            }
        }
    }
}
