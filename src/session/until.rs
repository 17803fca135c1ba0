//! Stepping until a condition holds.

use pleach_graph::Tensor;

use super::Session;
use crate::Error;

impl Session {
    /// Takes steps until one leaves every element of the `bool` output `condition` true, or until it
    /// has taken `most`. Gives whether the condition came to hold.
    ///
    /// Only that output is read after each step. To spare a GPU even that, write a
    /// [`while_loop`](crate::Graph::while_loop).
    ///
    /// ```
    /// # use pleach::{DType, Engine, Graph, Tensor};
    /// let g = Graph::new();
    /// let x = g.state("x", DType::F32, [1]);
    /// g.update(x, x / 2);
    /// g.output("is_small", (x / 2).less(1));
    /// let mut session = Engine::new()?.compile(&g)?.session([("x", Tensor::from(vec![100.0_f32]))])?;
    /// assert!(session.run_until("is_small", 1000)?);
    /// assert_eq!(session.steps(), 7);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn run_until(&mut self, condition: &str, most: usize) -> Result<bool, Error> {
        let interface = self.program.interface();
        let position = interface.output_position(condition)?;
        // Refused before any step is taken.
        let none = Tensor::zeros(interface.result_types[position].dtype, &[0]);
        none.as_slice::<bool>()?;
        for _ in 0..most {
            self.step(1)?;
            if self.output_at(position)?.to_host()?.as_slice()?.iter().all(|&holds: &bool| holds) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
