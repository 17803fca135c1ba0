//! What a run gives.

use std::ops::Index;
use std::sync::Arc;

use pleach_graph::Tensor;

use crate::interface::ResultNames;
use crate::{DeviceTensor, Error};

/// The outputs of one run, by name: `outputs["y"]`.
#[derive(Clone, Debug)]
pub struct Outputs<T = Tensor> {
    pub(crate) names: Arc<ResultNames>,
    /// The outputs, and then the next values of the state.
    pub(crate) tensors: Vec<T>,
}

impl<T> Outputs<T> {
    /// The output called `name`.
    pub fn get(&self, name: &str) -> Option<&T> {
        self.iter().find(|(own, _)| *own == name).map(|(_, tensor)| tensor)
    }

    /// The outputs with their names, in the graph's order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &T)> {
        self.names.outputs.iter().map(AsRef::as_ref).zip(&self.tensors)
    }

    /// The next value of each state that has an update, with its name, to give to the next run.
    pub fn next_state(&self) -> impl ExactSizeIterator<Item = (&str, &T)> {
        self.names.states.iter().map(AsRef::as_ref).zip(&self.tensors[self.names.outputs.len()..])
    }
}

impl Outputs<DeviceTensor> {
    /// Waits until all are computed, and reports a bad index.
    pub fn wait(&self) -> Result<(), Error> {
        self.tensors.iter().try_for_each(DeviceTensor::wait)
    }

    /// All of them in host memory.
    pub fn to_host(&self) -> Result<Outputs, Error> {
        let tensors = self.tensors.iter().map(DeviceTensor::to_host).collect::<Result<_, _>>()?;
        Ok(Outputs { names: Arc::clone(&self.names), tensors })
    }
}

impl<T> IntoIterator for Outputs<T> {
    type Item = (String, T);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    /// The outputs with their names, in the graph's order.
    fn into_iter(self) -> Self::IntoIter {
        let names = self.names.outputs.iter().map(ToString::to_string);
        Vec::from_iter(names.zip(self.tensors)).into_iter()
    }
}

impl<T> Index<&str> for Outputs<T> {
    type Output = T;

    /// # Panics
    /// If there is no such output.
    #[track_caller]
    fn index(&self, name: &str) -> &T {
        match self.get(name) {
            Some(tensor) => tensor,
            None => panic!("there is no output {name:?}; the outputs are {:?}", self.names.outputs),
        }
    }
}
