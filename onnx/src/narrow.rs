//! Element types of fewer than 8 bits, and 8-bit floats.
//!
//! Such a value has the dtype that its [`Narrow`] kind unpacks to, and is *marked* with that kind.

use std::cell::RefCell;
use std::collections::HashMap;

use pleach_graph::{Graph, Narrow, NodeId, OpClass, Sizes, Tensor, Value, reference};

use crate::proto;

/// An initializer with more elements than this stays packed.
const MAX_UNPACKED: usize = 1 << 14;

/// The kind that ONNX numbers `code`, if that is a narrow one.
pub fn kind(code: i64) -> Option<Narrow> {
    Some(match code {
        17 => Narrow::F8E4M3,
        18 => Narrow::F8E4M3Fnuz,
        19 => Narrow::F8E5M2,
        20 => Narrow::F8E5M2Fnuz,
        21 => Narrow::U4,
        22 => Narrow::I4,
        23 => Narrow::F4E2M1,
        24 => Narrow::F8E8M0,
        25 => Narrow::U2,
        26 => Narrow::I2,
        _ => return None,
    })
}

/// Whether an initializer of this `shape` is unpacked in the graph, and not ahead of it.
pub fn stays_packed(shape: &[usize]) -> bool {
    elements(shape) > MAX_UNPACKED
}

/// The bytes of a tensor.
pub fn bytes(kind: Narrow, shape: &[usize]) -> usize {
    elements(shape).div_ceil(8 / kind.bits())
}

fn elements(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

/// The numbers in the vector `bytes`, whose last byte may have room to spare.
fn unpacked<'g>(bytes: Value<'g>, kind: Narrow, shape: &[usize]) -> Value<'g> {
    bytes.unpack(kind).slice(0, 0, elements(shape)).reshape(shape)
}

/// The same, worked out now.
pub fn unpacked_tensor(bytes: Tensor, kind: Narrow, shape: &[usize]) -> Result<Tensor, String> {
    let graph = Graph::new();
    graph.output("numbers", unpacked(graph.constant(bytes), kind, shape));
    let numbers = graph.finish().and_then(|dag| reference::evaluate(&dag, &[], &Sizes::default()));
    Ok(numbers.map_err(|error| error.to_string())?.remove(0))
}

/// The kinds of the values of one graph.
#[derive(Default)]
pub struct Marks(RefCell<HashMap<NodeId, Narrow>>);

impl Marks {
    /// `value`, which is of the element type that ONNX numbers `code`.
    pub fn typed<'g>(&self, value: Value<'g>, code: i64) -> Value<'g> {
        self.marked(value, kind(code))
    }

    /// The value of the initializer `proto`, whose data is the constant `stored`.
    pub fn initializer<'g>(&self, proto: &proto::Tensor, stored: Value<'g>) -> Value<'g> {
        let shape = Vec::from_iter(proto.dims.iter().map(|&size| size as usize));
        let kind = kind(proto.data_type.into());
        let packed = kind.filter(|_| stays_packed(&shape));
        self.marked(packed.map_or(stored, |kind| unpacked(stored, kind, &shape)), kind)
    }

    pub fn marked<'g>(&self, value: Value<'g>, kind: Option<Narrow>) -> Value<'g> {
        self.0.borrow_mut().extend(kind.map(|kind| (value.id(), kind)));
        value
    }

    /// The kind of `value`, or of the value whose elements it rearranges.
    pub fn kind(&self, mut value: Value) -> Option<Narrow> {
        let marks = self.0.borrow();
        while !marks.is_empty() && !marks.contains_key(&value.id()) {
            let (op, operands) = value.definition();
            value = *operands
                .first()
                .filter(|_| matches!(op.class(), OpClass::View | OpClass::Gather))?;
        }
        marks.get(&value.id()).copied()
    }
}
