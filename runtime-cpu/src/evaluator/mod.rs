//! The portable renderer. A vector is an array of up to a few hundred lanes in the workspace, and
//! each statement is a call of a handler over such arrays, so the cost of the call is spread thin.

mod invocation;
mod lanewise;
mod transfer;

use std::sync::atomic::{AtomicU32, Ordering};

use fearless_simd::Level;

pub(crate) use self::invocation::Invocation;
use crate::memory::LINE;
use crate::vector_ir::{
    Access, Address, Class, Function, Lanes, Op, Reg, Runnable, Statement, Table, Tables,
};

pub(crate) struct Evaluator {
    function: Function,
    /// One for each statement.
    actions: Vec<Action>,
    /// Where each register is in the workspace.
    homes: Vec<usize>,
    workspace: usize,
}

/// What is worked out about a statement beforehand.
enum Action {
    Compute(Invocation),
    /// With the size of an element.
    Transfer(Invocation, Address, i64),
    /// The statement itself says what to do. A `Loop` or `Repeat` may go on after the statement given.
    Control(usize),
}

impl Evaluator {
    pub(crate) fn new(function: Function, level: Level) -> Self {
        let (homes, workspace) = assign_homes(&function);
        let action = |(statement, partner): (&Statement, usize)| {
            let home = |reg: Reg| homes[reg.index()];
            let result = statement.writes().map_or(0, home);
            let Some(invocation) = Invocation::of(&function, statement, level, &home, result)
            else {
                return Action::Control(partner);
            };
            match *statement {
                Statement::Set(_, Op::Load(access)) | Statement::Store(access, _) => {
                    Action::Transfer(invocation, access.address, access.dtype.size() as i64)
                }
                _ => Action::Compute(invocation),
            }
        };
        let actions = function.statements.iter().zip(function.loop_ends()).map(action).collect();
        Self { function, actions, homes, workspace }
    }

    #[inline]
    fn home(&self, workspace: *mut u8, reg: Reg) -> *mut u8 {
        workspace.wrapping_add(self.homes[reg.index()])
    }
}

impl Invocation {
    /// That of `statement`, with its operands at `home`; none if it sets an integer or branches.
    pub(crate) fn of(
        function: &Function,
        statement: &Statement,
        level: Level,
        home: &dyn Fn(Reg) -> usize,
        result: usize,
    ) -> Option<Self> {
        let (mut inputs, mut varying) = ([0; 3], [usize::MAX; 3]);
        let (mut lanes, mut word) = (function.lanes, 0);
        let mut describe = |access: &Access| match access.lanes {
            Lanes::Strided { stride, count } => (word, lanes) = (stride.into(), count),
            Lanes::Masked(mask) => inputs[1] = home(mask),
            Lanes::Scattered { offsets, mask } => inputs = [0, home(mask), home(offsets)],
        };
        let handler = match *statement {
            Statement::Set(_, Op::Load(access)) => {
                describe(&access);
                transfer::load(access.dtype, access.lanes)
            }
            Statement::Store(access, value) => {
                describe(&access);
                inputs[0] = home(value);
                transfer::store(access.dtype, access.lanes)
            }
            Statement::Set(reg, op) => {
                for (position, read) in op.reads().into_iter().enumerate() {
                    inputs[position] = home(read);
                    varying[position] = if function[read].is_uniform { 0 } else { usize::MAX };
                }
                word = function[reg].constant.unwrap_or(0) as i64;
                lanewise::handler(op, function[reg].class, level)?
            }
            _ => return None,
        };
        Some(Self { handler, result, inputs, varying, lanes, word, level })
    }
}

/// A place for each register, and the bytes that they take. Registers whose lives do not meet
/// share a place, which keeps the workspace within the first cache.
fn assign_homes(function: &Function) -> (Vec<usize>, usize) {
    let (mut homes, mut size) = (vec![0; function.registers.len()], 0_usize);
    let mut free: [Vec<usize>; 3] = Default::default();
    let mut ending: Vec<Vec<Reg>> = vec![Vec::new(); function.statements.len()];
    let mut released = 0;
    for life in function.lives() {
        for reg in ending[released..life.first].iter().flatten() {
            free[function[*reg].class as usize].push(homes[reg.index()]);
        }
        released = life.first;
        let class = function[life.reg].class;
        homes[life.reg.index()] = free[class as usize].pop().unwrap_or_else(|| {
            let bytes = match class {
                Class::Integer => size_of::<i64>(),
                Class::Narrow => 4 * function.lanes,
                Class::Wide => 8 * function.lanes,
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
        self.function.to_string()
    }

    unsafe fn run(&self, tables: &Tables, workspace: *mut u8) {
        let home = |reg| self.home(workspace, reg);
        // SAFETY: every register has an aligned home within the workspace. The caller vouches for
        // the tables, and for the addresses that the function works out from them.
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
                    Action::Control(partner) => match self.function.statements[at] {
                        Statement::Set(reg, Op::Number(number)) => set(reg, number),
                        Statement::Set(reg, Op::Argument(Table::Operands, word)) => {
                            let operands = tables[Table::Operands as usize].cast::<*mut u8>();
                            set(reg, operands.add(word).read().expose_provenance() as i64);
                        }
                        Statement::Set(reg, Op::Argument(table, word)) => {
                            set(reg, tables[table as usize].add(word).read());
                        }
                        Statement::Set(reg, Op::Integer(op, a, b)) => {
                            set(reg, op.apply(get(a), get(b)))
                        }
                        Statement::Set(reg, Op::FirstLane(a)) => {
                            set(reg, home(a).cast::<i32>().read().into())
                        }
                        Statement::Report { failed, address, code } => {
                            let mask = std::slice::from_raw_parts(
                                home(failed).cast::<u32>(),
                                self.function.lanes,
                            );
                            if mask.iter().fold(0, |any, lane| any | lane) != 0 {
                                let fault = AtomicU32::from_ptr(pointer(get(address)).cast());
                                fault.store(get(code) as u32, Ordering::Relaxed);
                            }
                        }
                        Statement::Loop { counter, start, end } => {
                            set(counter, get(start));
                            at = if get(counter) < get(end) { at } else { partner };
                        }
                        Statement::Repeat { counter, end, step } => {
                            set(counter, get(counter) + i64::from(step));
                            at = if get(counter) < get(end) { partner } else { at };
                        }
                        Statement::Prefetch(..) => {}
                        Statement::Set(..) | Statement::Store(..) => {
                            unreachable!("it has an invocation")
                        }
                    },
                }
                at += 1;
            }
        }
    }
}
