//! Sequences and empty optionals, which graphs do not have. A *handle* stands for each: a value that
//! means nothing itself, and that only the operators on these may read.

use pleach_graph::{DType, Dim, Value};

use super::Known;

/// What a handle stands for.
#[derive(Clone)]
pub enum Sequence<'g> {
    /// These tensors.
    List(Vec<Value<'g>>),
    /// The rows of this one.
    Stacked(Value<'g>),
    /// Within a loop: what the loop carries at this place, and then these.
    Appended(Place, Vec<Value<'g>>),
    /// What a loop has added at this place, whose sizes change from trip to trip, and one's dtype and rank.
    Ragged(Place, DType, usize),
    /// Such a sequence, already joined into this tensor.
    Joined(Join, Value<'g>),
    /// An optional that holds nothing.
    Absent,
}

/// How elements of one `dtype` and `rank` are joined: along an `axis`, which may be new.
#[derive(Clone, Copy, PartialEq)]
pub struct Join {
    pub axis: i64,
    pub is_new: bool,
    pub dtype: DType,
    pub rank: usize,
}

/// A loop, by the address of its node, and a position among what it carries.
pub type Place = (usize, usize);

impl<'g> Known<'g> {
    pub fn handle(&self, sequence: Sequence<'g>) -> Value<'g> {
        let handle = self.graph.scalar(DType::Bool, false);
        self.sequences.borrow_mut().insert(handle.id(), sequence);
        handle
    }

    /// What `value` stands for, if it is a handle.
    pub fn sequence(&self, value: Value<'g>) -> Option<Sequence<'g>> {
        self.sequences.borrow().get(&value.id()).cloned()
    }

    /// The sequence `value` as a list or a stack, whose elements can be read.
    pub fn readable(&self, value: Value<'g>) -> Result<Sequence<'g>, String> {
        match self.sequence(value) {
            Some(Sequence::Appended(place, _)) => {
                self.sizes.findings.borrow_mut().loops.read.insert(place);
                Err("a loop reads a sequence that starts empty or has several shapes".into())
            }
            Some(Sequence::Ragged(..) | Sequence::Joined(..)) => Err(
                "a sequence that a loop fills with several shapes can only be joined, in one way"
                    .into(),
            ),
            Some(Sequence::Absent) | None => Err("a sequence is needed".into()),
            Some(sequence) => Ok(sequence),
        }
    }

    /// The elements of the sequence `value`, whose length must be a number.
    pub fn list(&self, value: Value<'g>) -> Result<Vec<Value<'g>>, String> {
        match self.readable(value)? {
            Sequence::List(list) => Ok(list),
            _ => {
                let all = self.stacked(value)?;
                let rows = 0..super::number(&all.dim(0))?;
                require!(rows.end <= MAX_LISTED, "the sequence has over {MAX_LISTED} elements");
                Ok(rows.map(|row| all.slice(0, row, Dim::ONE).squeeze(0)).collect())
            }
        }
    }

    /// The elements of the sequence `value` as the rows of one tensor.
    pub fn stacked(&self, value: Value<'g>) -> Result<Value<'g>, String> {
        match self.readable(value)? {
            Sequence::Stacked(all) => Ok(all),
            _ => self.stack(&self.list(value)?, 0),
        }
    }

    /// `list` joined along a new `axis`.
    pub fn stack(&self, list: &[Value<'g>], axis: isize) -> Result<Value<'g>, String> {
        let first = list.first().ok_or("the sequence is empty")?;
        for other in list {
            first.shape().iter().zip(&*other.shape()).for_each(|(a, b)| self.sizes.equate(a, b));
        }
        Ok(self.graph.concat(&Vec::from_iter(list.iter().map(|one| one.unsqueeze(axis))), axis))
    }
}

/// The most elements that a sequence is taken apart into. Each adds nodes to the graph.
pub const MAX_LISTED: i64 = 1 << 16;
