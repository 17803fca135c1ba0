//! Graphs that stand for one kernel, so that it can be timed without the model that it came from.

use std::fmt::Display;

use pleach_fusion::flow::Signature;
use pleach_graph::{Backing, DType, Dag, Dim, Graph, KernelId, Op, Origin, Sizes};
use pleach_telemetry::Demand;

use crate::check::{InputMaker, Values};
use crate::{Dispatcher, Interrupt, KernelFault, PlanningError, UserKernel};

impl Dispatcher {
    /// The pattern of a kernel as a graph with no named dimensions, in which its gate holds.
    pub fn example_for(
        &self,
        id: KernelId,
        given: &[(String, usize)],
    ) -> Result<Graph, KernelFault> {
        let fault = |problem: &dyn Display| KernelFault::Declaration(problem.to_string());
        let entry = self.table.load().entries.get(&id).cloned();
        let kernel = &entry.as_ref().ok_or_else(|| fault(&"it is not adopted"))?.kernel;
        let signature = kernel.own_signature();
        let sizes = kernel.typical_sizes(&signature, given).map_err(|problem| fault(&problem))?;
        let sized = signature.body().substitute(&|name| sizes.get(name).map(Dim::from));
        let sized = sized.map_err(|error| fault(&error))?;
        self.with_weights(&sized, &signature, &sizes, Some(kernel)).map_err(|error| fault(&error))
    }

    /// The pattern of `demand` as a graph, and its sizes for each of the shapes that were seen.
    pub fn example_of(&self, demand: &Demand) -> Result<(Graph, Vec<Sizes>), String> {
        let text = demand.pattern.as_deref().ok_or("its records have no pattern")?;
        let body = text.parse::<Dag>().map_err(|error| error.to_string())?;
        let constant = (0..body.inputs().len()).map(|own| demand.constant_operands.contains(&own));
        let constant = constant.collect();
        let signature = Signature::new(body, constant, Backing::Generated);
        let solved =
            demand.shapes.iter().filter_map(|seen| sizes_for(signature.body(), &seen.operands));
        let sizes: Vec<_> = solved.collect();
        let first = sizes.first().ok_or("its records have no shapes that fit its pattern")?;
        let graph = self.with_weights(signature.body(), &signature, first, None);
        let graph = graph.map_err(|error| error.to_string())?;
        // A name may stand only in products, and a graph needs an axis that gives it.
        for (name, _) in first.iter() {
            _ = graph.input(&format!("size of {name}"), DType::U8, [Dim::named(name)]);
        }
        Ok((graph, sizes))
    }

    /// `body`, with made-up constants for the inputs that are constant in `signature`.
    fn with_weights(
        &self,
        body: &Dag,
        signature: &Signature,
        sizes: &Sizes,
        adopted: Option<&UserKernel>,
    ) -> Result<Graph, PlanningError> {
        let (constant, known) = (signature.constant(), &vec![None; signature.constant().len()]);
        let (threads, interrupt) = (self.threads, Interrupt::NEVER);
        let maker = InputMaker { signature, known, adopted, threads, interrupt };
        let values = constant.contains(&true).then(|| maker.make(sizes, Values::Signed));
        let mut values = values.transpose()?.into_iter().flatten().zip(constant);
        let graph = body.rebuild(|new, id, args| {
            let value = matches!(body[id].op, Op::Input { .. }).then(|| values.next()).flatten();
            match value {
                Some((tensor, true)) => new.push(Op::Constant(tensor), &[], Origin::Unknown),
                _ => new.push_like(&body[id], args),
            }
        });
        Ok(graph?.into())
    }
}

/// Values of the names of `body` at which its inputs have `shapes`. Where those leave a choice,
/// as for `batch * length`, all but the last name are 1.
pub fn sizes_for(body: &Dag, shapes: &[Vec<u64>]) -> Option<Sizes> {
    let types = body.inputs().values().map(|&id| &body[id].ty);
    let axes = types.zip(shapes).flat_map(|(ty, own)| ty.shape.iter().zip(own));
    let mut axes: Vec<(&Dim, i64)> =
        axes.map(|(dim, &size)| Some((dim, size.try_into().ok()?))).collect::<Option<_>>()?;
    axes.sort_by_key(|(dim, _)| (dim.as_name().is_none(), dim.names().len()));
    let mut sizes = Sizes::default();
    for (dim, size) in axes {
        let mut unknown = dim.names();
        unknown.retain(|name| sizes.get(name).is_none());
        unknown.iter().for_each(|name| sizes.set(name.clone(), 1));
        if let Some(name) = unknown.last() {
            let (mut least, mut most) = (0, i64::from(i32::MAX));
            while least < most {
                let middle = least.midpoint(most);
                sizes.set(name.clone(), middle);
                let falls_short = dim.evaluate(&sizes).is_some_and(|own| own < size);
                (least, most) = if falls_short { (middle + 1, most) } else { (least, middle) };
            }
            sizes.set(name.clone(), least);
        }
        (dim.evaluate(&sizes) == Some(size)).then_some(())?;
    }
    let is_bound = body.dimension_names().iter().all(|name| sizes.get(name).is_some());
    is_bound.then_some(sizes)
}
