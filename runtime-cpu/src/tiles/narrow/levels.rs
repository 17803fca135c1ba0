//! Tables of the levels that codes stand for, where those are not evenly spaced.

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Axis, DeviceError, Extent, Form, Index, Inst, Kernel, Role, Store, Value};

use crate::launch::{Call, Worker};
use crate::machine::Machine;
use crate::tiles::layout::{Grid, Patch};
use crate::tiles::map::TileMap;

/// The level of each packed code.
pub(super) struct Levels {
    /// As `f32`s or `i32`s.
    pub words: [u32; 256],
    /// The first of those integers, as bytes.
    pub bytes: [u8; 16],
}

/// A `level` that is a function of `codes` alone, which have this `range`.
#[derive(Clone, Copy)]
pub(super) struct Table {
    pub level: Value,
    pub codes: Value,
    pub range: (i64, i64),
}

impl Levels {
    /// Computes the level of each code, from the least, as `kernel` does.
    pub fn new(machine: &Machine, kernel: &Kernel, table: Table) -> Result<Self, DeviceError> {
        let Table { level, codes, range: (least, greatest) } = table;
        let (count, others) = (greatest - least + 1, (0..kernel.axes.len()).map(Axis).collect());
        let stores = vec![Store { output: 0, index: Index::ZERO, value: level, combine: None }];
        let mut each = Kernel { stores, form: Form::MapReduce, ..kernel.clone() };
        let code = Index::from(Axis(each.axes.len())) + Dim::from(least).into();
        each.axes.push(Extent { size: count.into(), role: Role::Column });
        let code = each.body.push(Inst::Index(code));
        let each = each.replacing(&kernel.body[codes], code);
        let (each, level) = each.projection(each.stores[0].value, others);
        let map = TileMap::new(machine, &each, [Role::Row, Role::Column], None, Some(level))?;
        let map = map.bind(&Sizes::default())?;

        let (mut words, workspace) = ([0; 256], machine.pool.allocate(map.workspace())?);
        let nothing = std::ptr::null_mut();
        let call =
            Call { operands: &[], inputs: 0, shared: nothing, workers: &[], team: &machine.team };
        let worker = Worker { scratch: nothing, workspace: workspace.as_mut_ptr() };
        let all = Patch { batch: 0, rows: 0..1, columns: 0..count as usize };
        // SAFETY: the map reads no operand, and narrow codes have no more levels than these.
        unsafe { map.run(&call, &worker, all, Grid { start: words.as_mut_ptr(), stride: 0 }) };
        Ok(Self { words, bytes: std::array::from_fn(|code| words[code] as u8) })
    }
}
