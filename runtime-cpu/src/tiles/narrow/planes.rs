//! The right-hand factor as *planes*: its codes, and the scales, shifts and offsets of its blocks.
//!
//! A tile map computes each from the kernel's inputs, whatever their format. A plane that comes
//! from one constant is packed once, in that input's place. Any other is packed at each run.

use std::sync::OnceLock;

use pleach_graph::{Dim, Sizes, Tensor, f16};
use pleach_kernel::{AxisSet, Buffer, DeviceError, Inst, Kernel, Operand, Role, Value};

use super::factors::Encoding;
use super::slice::WORD_UNIT;
use crate::launch::{Call, Packing, Worker, check_weights};
use crate::machine::Machine;
use crate::memory::whole_lines;
use crate::tiles::contraction::access::Roles;
use crate::tiles::contraction::factor::Along;
use crate::tiles::contraction::parts::Parts;
use crate::tiles::layout::{Grid, Patch};
use crate::tiles::map::{BoundTileMap, TileMap};

/// The columns of the widest panel.
const MAX_WIDTH: usize = 64;
/// The depths that are computed at once.
const CHUNK: usize = 128;
/// The scratch memory that packing takes.
pub(super) const PACKING_BYTES: usize = MAX_WIDTH * CHUNK * size_of::<u32>();
/// A large weight gives its pages back after each so many bytes, so that it is never held twice.
const ROUND_BYTES: usize = 32 << 20;

pub(super) struct Plane {
    map: TileMap,
    along: Along,
    encoding: Encoding,
    width: usize,
    /// What the sum of each column is multiplied by, if it has those.
    weight: Option<i32>,
    /// Batches, columns and depths.
    extents: [Dim; 3],
    /// What it computes.
    text: String,
    /// The inputs that it reads. None if it checks indices, and so may have a fault to report.
    inputs: Option<Vec<usize>>,
    /// The input that holds it, and from which byte, if it is packed once.
    pub home: Option<(usize, usize)>,
}

/// A [`Plane`] at given sizes: the panels of each batch in turn, then any sums of columns.
pub(super) struct BoundPlane {
    pub map: BoundTileMap,
    along: Along,
    pub encoding: Encoding,
    width: usize,
    weight: Option<i32>,
    extents: [usize; 3],
}

/// The planes that take the place of one constant input.
pub(super) struct Packed {
    pub input: usize,
    operand: Operand,
    planes: Vec<(usize, BoundPlane)>,
    name: String,
    bytes: usize,
}

/// The inputs that `values` are computed from.
pub(super) fn inputs_of(kernel: &Kernel, values: impl IntoIterator<Item = Value>) -> Vec<usize> {
    let needed = kernel.body.needed_by(values, |_| false).into_iter();
    let mut inputs = Vec::from_iter(needed.filter_map(|value| match kernel.body[value] {
        Inst::Load { input, .. } => Some(input),
        _ => None,
    }));
    inputs.sort_unstable();
    inputs.dedup();
    inputs
}

impl Plane {
    /// `value` in panels of `width` columns. It does not vary with the depth axes `within` a block.
    pub fn new(
        machine: &Machine,
        kernel: &Kernel,
        (value, encoding): (Value, Encoding),
        within: AxisSet,
        width: usize,
    ) -> Result<Self, DeviceError> {
        let (kernel, value) = kernel.projection(value, within | kernel.axes_of(Role::Row));
        let along = Along::of(&kernel, value, Roles { line: Role::Column, depth: Role::Depth });
        let roles = match along {
            Along::Depth => [Role::Column, Role::Depth],
            Along::Lines => [Role::Depth, Role::Column],
        };
        let may_fail = kernel.body.iter().any(|(_, inst)| matches!(inst, Inst::Position { .. }));
        Ok(Self {
            map: TileMap::new(machine, &kernel, roles, None, Some(value))?,
            along,
            encoding,
            width,
            weight: None,
            extents: [Role::Batch, Role::Column, Role::Depth].map(|role| kernel.extent(role)),
            text: format!("{encoding:?} in panels of {width} from {kernel}"),
            inputs: (!may_fail).then(|| inputs_of(&kernel, [value])),
            home: None,
        })
    }

    /// With the sum of each column times `weight`, if there is one.
    pub fn with_sums(self, weight: Option<i32>) -> Self {
        Self { weight, text: format!("sums times {weight:?} of {}", self.text), ..self }
    }

    pub fn code(&self) -> String {
        self.map.code()
    }

    pub fn bind(&self, sizes: &Sizes) -> Result<BoundPlane, DeviceError> {
        let [batches, columns, depth] = self.extents.each_ref().map(|dim| sizes.size(dim));
        let Self { along, encoding, width, weight, .. } = *self;
        let extents = [batches?, columns?, depth?];
        Ok(BoundPlane { map: self.map.bind(sizes)?, along, encoding, width, weight, extents })
    }
}

impl Encoding {
    /// The values that are encoded together, and the bytes that they take.
    fn group(self) -> (usize, usize) {
        match self {
            Self::Crumbs => (16, 4),
            Self::Nibbles => (8, 4),
            Self::Sixes => (16, 12),
            Self::Bytes | Self::SignedBytes => (4, 4),
            Self::Bf16 => (2, 4),
            Self::Shorts | Self::F32 => (1, 4),
            Self::Halves | Self::F16 => (1, 2),
        }
    }

    /// The bytes that it takes for each word of a slice.
    pub fn word_bytes(self) -> usize {
        match self {
            Self::Crumbs => 1,
            Self::Nibbles | Self::Halves => 2,
            Self::Sixes => 3,
            _ => 4,
        }
    }

    /// The `nth` word of a group. Nibbles go in the order of two words of bytes.
    #[inline(always)]
    fn word(self, nth: usize, value: impl Fn(usize) -> u32) -> u32 {
        let byte = |at| value(at) & 0xFF;
        let bytes = |at| byte(at) | byte(at + 1) << 8 | byte(at + 2) << 16 | value(at + 3) << 24;
        match self {
            Self::Crumbs => bytes(0) | bytes(4) << 4 | bytes(8) << 2 | bytes(12) << 6,
            Self::Nibbles => bytes(0) | bytes(4) << 4,
            Self::Sixes => bytes(4 * nth) | (bytes(12) >> (2 * nth) & 0x0303_0303) << 6,
            Self::Bytes | Self::SignedBytes => bytes(0),
            Self::Bf16 => value(0) >> 16 | value(1) & 0xFFFF_0000,
            Self::Shorts => value(0) & 0xFFFF,
            Self::F32 => value(0),
            Self::Halves | Self::F16 => f16::from_f32(f32::from_bits(value(0))).to_bits().into(),
        }
    }
}

impl BoundPlane {
    /// The panels of all the batches.
    pub fn panels(&self) -> usize {
        self.extents[0] * self.extents[1].div_ceil(self.width)
    }

    fn padded_depth(&self) -> usize {
        self.extents[2].next_multiple_of(match self.encoding {
            Encoding::Shorts | Encoding::F32 | Encoding::F16 => 1,
            Encoding::Halves => WORD_UNIT,
            Encoding::Bf16 => WORD_UNIT * 2,
            _ => WORD_UNIT * 4,
        })
    }

    fn panel_bytes(&self) -> usize {
        let (values, bytes) = self.encoding.group();
        (self.padded_depth() / values).saturating_mul(self.width * bytes)
    }

    pub fn bytes(&self) -> usize {
        let sums = self.weight.map_or(0, |_| self.width * size_of::<u32>());
        whole_lines(self.panels().saturating_mul(self.panel_bytes().saturating_add(sums)))
    }

    /// Where the panel of a batch's `column` starts.
    #[inline]
    pub fn panel_at(&self, batch: usize, column: usize) -> usize {
        (batch * self.extents[1].div_ceil(self.width) + column / self.width) * self.panel_bytes()
    }

    /// Where the sums of a batch's columns start.
    #[inline]
    pub fn sums_at(&self, batch: usize) -> usize {
        let padded = self.extents[1].next_multiple_of(self.width);
        self.panels() * self.panel_bytes() + batch * padded * size_of::<u32>()
    }

    /// Writes the `nth` of its panels, and their sums, to the plane at `to`.
    ///
    /// # Safety
    /// `call` must have the inputs that it reads, and `worker` be this thread's, with the map's
    /// workspace and [`PACKING_BYTES`] of scratch. No other thread may use that panel.
    pub unsafe fn pack(&self, call: &Call, worker: &Worker, nth: usize, to: *mut u8) {
        let (&Self { width, encoding, .. }, [_, columns, depth]) = (self, self.extents);
        let (batch, first) = (nth / columns.div_ceil(width), nth % columns.div_ceil(width) * width);
        let lines = first..columns.min(first + width);
        let (mut sums, mut panel) =
            ([0_u32; MAX_WIDTH], to.wrapping_add(self.panel_at(batch, first)));
        let start = worker.scratch.cast::<u32>();
        for at in (0..self.padded_depth()).step_by(CHUNK) {
            let depths = at..depth.min(at + CHUNK);
            // SAFETY: the caller vouches for the scratch memory, and the chunk is within the plane.
            unsafe {
                if depths.len() < CHUNK || lines.len() < width {
                    start.write_bytes(0, MAX_WIDTH * CHUNK);
                }
                let (rows, columns, stride) = match self.along {
                    Along::Depth => (lines.clone(), depths, CHUNK),
                    Along::Lines => (depths, lines.clone(), MAX_WIDTH),
                };
                self.map.run(call, worker, Patch { batch, rows, columns }, Grid { start, stride });
                let chunk = Chunk {
                    values: &*start.cast(),
                    width,
                    depth: CHUNK.min(self.padded_depth() - at),
                };
                macro_rules! encode {
                    ($($encoding:ident)*) => {
                        match (encoding, self.along) {$(
                            (Encoding::$encoding, Along::Depth) => chunk.encode(Encoding::$encoding, [CHUNK, 1], &mut sums, panel),
                            (Encoding::$encoding, Along::Lines) => chunk.encode(Encoding::$encoding, [1, MAX_WIDTH], &mut sums, panel),
                        )*}
                    };
                }
                panel = encode!(Crumbs Nibbles Sixes Bytes SignedBytes Bf16 Halves Shorts F32 F16);
            }
        }
        let Some(weight) = self.weight else { return };
        let sums = sums.map(|sum| sum.wrapping_mul(weight as u32));
        // SAFETY: the plane has a sum for each column of each panel.
        unsafe {
            to.add(self.sums_at(batch)).cast::<u32>().add(first).copy_from(sums.as_ptr(), width)
        };
    }
}

/// Some depths of a panel, as they were computed.
struct Chunk<'a> {
    values: &'a [u32; MAX_WIDTH * CHUNK],
    width: usize,
    depth: usize,
}

impl Chunk<'_> {
    /// Writes its words at `to`, adds its values to the `sums` of their columns, and gives their end.
    /// Its columns and its depths are so far `apart`.
    ///
    /// # Safety
    /// They must be writable.
    #[inline(always)]
    unsafe fn encode(
        &self,
        encoding: Encoding,
        apart: [usize; 2],
        sums: &mut [u32; MAX_WIDTH],
        mut to: *mut u8,
    ) -> *mut u8 {
        let (values, bytes) = encoding.group();
        for depth in (0..self.depth).step_by(values) {
            for (column, sum) in sums[..self.width].iter_mut().enumerate() {
                // SAFETY: the chunk is within its array, and the caller vouches for the words.
                unsafe {
                    let value = |nth: usize| {
                        *self.values.get_unchecked(column * apart[0] + (depth + nth) * apart[1])
                    };
                    *sum = (0..values).map(value).fold(*sum, u32::wrapping_add);
                    if bytes == size_of::<u16>() {
                        to.cast::<u16>().add(column).write(encoding.word(0, value) as u16);
                    }
                    for nth in 0..bytes / size_of::<u32>() {
                        let word = encoding.word(nth, value);
                        to.cast::<u32>().add(nth * self.width + column).write(word);
                    }
                }
            }
            to = to.wrapping_add(self.width * bytes);
        }
        to
    }
}

impl Packed {
    /// Gives a home to those of `planes` that can be packed once. Those inputs that are `shared`
    /// with the rest of the kernel must stay as they are.
    pub fn house(kernel: &Kernel, planes: &mut [&mut Plane], shared: &[usize]) -> Vec<Self> {
        let house = |(input, operand): (usize, &Operand)| {
            let reads = |plane: &&mut &mut Plane| {
                plane.inputs.as_ref().is_none_or(|own| own.contains(&input))
            };
            let mut own = Vec::from_iter(planes.iter_mut().filter(reads));
            let is_theirs = own.iter().all(|plane| plane.inputs == Some(vec![input]));
            (operand.constant && is_theirs && !own.is_empty() && !shared.contains(&input))
                .then_some(())?;
            let bound = own.iter().map(|plane| plane.bind(&Sizes::default()).ok());
            let bound: Vec<_> = bound.collect::<Option<_>>()?;
            let (operand, name) = (operand.clone(), own.iter().map(|plane| &*plane.text).collect());
            let mut packed = Self { input, operand, planes: Vec::new(), name, bytes: 0 };
            for (plane, bound) in own.iter_mut().zip(bound) {
                plane.home = Some((input, packed.bytes));
                packed.bytes += bound.bytes();
                packed.planes.push((packed.bytes - bound.bytes(), bound));
            }
            Some(packed)
        };
        kernel.inputs.iter().enumerate().filter_map(house).collect()
    }
}

impl Packing for Packed {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn pack(&self, machine: &Machine, tensor: &Tensor) -> Result<Buffer, DeviceError> {
        let Operand { dtype, elements, .. } = &self.operand;
        check_weights(tensor, *dtype, Sizes::default().size(elements)?)?;
        let (packed, failure) = (machine.pool.allocate(self.bytes)?, OnceLock::new());
        let operands = vec![tensor.bytes().as_ptr().cast_mut(); self.input + 1];
        let (inputs, shared) = (operands.len(), packed.as_mut_ptr());
        let call = &Call { operands: &operands, inputs, shared, workers: &[], team: &machine.team };
        for (offset, plane) in &self.planes {
            let pack = |nth| {
                let scratch = machine.pool.allocate(PACKING_BYTES)?;
                let workspace = machine.pool.allocate(plane.map.workspace())?;
                let worker =
                    Worker { scratch: scratch.as_mut_ptr(), workspace: workspace.as_mut_ptr() };
                // SAFETY: the plane reads this input alone, and each task has a panel of its own.
                unsafe { plane.pack(call, &worker, nth, call.shared.add(*offset)) };
                Ok::<_, DeviceError>(())
            };
            let rounds = Parts::new(plane.panels(), tensor.bytes().len() / ROUND_BYTES, 1);
            for panels in rounds.iter() {
                let task =
                    |nth, _| _ = pack(panels.start + nth).map_err(|error| failure.set(error));
                machine.team.parallel(panels.len(), None, &task);
                if rounds.count > 1 {
                    tensor.release();
                }
            }
        }
        failure.into_inner().map_or(Ok(packed.into()), Err)
    }
}
