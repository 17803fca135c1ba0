//! Edits. A graph only grows, so each gives a new one, without the values that nothing needs.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Graph, Value};
use crate::{Dag, Dim, GraphError, Node, NodeId, Op, Origin, Table, Update};

impl Graph {
    /// The graph with the second of each pair wherever the first was read, outputs included.
    ///
    /// The two have one type. The new value may be computed from the old, and still reads the old.
    /// An input that is replaced, and that nothing reads any more, is an input no longer.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph, shape};
    /// let model: Graph = "input x: f32[n, 3] output y = softmax(x, axis=1)".parse()?;
    /// let x = model.find_input("x").unwrap();
    /// let pixels = model.input("pixels", DType::U8, x.shape());
    /// let model = model.replace([(x, pixels.cast(DType::F32) / 255.0)]);
    /// assert_eq!(model.inputs()[0].0, "pixels");
    /// # Ok::<(), pleach_graph::ParseError>(())
    /// ```
    #[must_use = "it gives a new graph"]
    #[track_caller]
    pub fn replace<'g>(&'g self, pairs: impl IntoIterator<Item = (Value<'g>, Value<'g>)>) -> Self {
        let (mut replacements, mut values) = (HashMap::new(), Vec::new());
        for (old, new) in pairs {
            values.extend([old, new]);
            if old.ty() != new.ty() {
                let problem = format!("{} is {}, not {}", old.described(), old.ty(), new.ty());
                return self.failed("replace", problem);
            }
            if replacements.insert(old.id, new.id).is_some() {
                return self.failed("replace", format!("{} is replaced twice", old.described()));
            }
        }
        self.edited("replace", &values, |dag, at| {
            let mut copying = Copying::new(dag, &replacements, at);
            for &id in dag.inputs().values() {
                copying.copy(id)?;
            }
            for (id, _) in dag.nodes() {
                copying.resolve(id)?;
            }
            let Copying { mut new, copies, .. } = copying;
            let copy = |id: NodeId| copies[id].expect("every node is copied");
            let read = |id: NodeId| copy(*replacements.get(&id).unwrap_or(&id));
            new.copy_names(dag, |id| copies[id]);
            dag.outputs().iter().try_for_each(|(name, &id)| new.add_output(name, read(id), at))?;
            for &Update { state, next } in dag.updates() {
                new.add_update(Update { state: copy(state), next: read(next) }, at)?;
            }
            let kept = dag.inputs().values().filter(|id| !replacements.contains_key(id));
            pruned(&new, &kept.map(|&id| copy(id)).collect())
        })
    }

    /// The part of the graph that computes `outputs` from `inputs`, each with its name there.
    ///
    /// It keeps the constants, inputs and state that it needs besides.
    #[must_use = "it gives a new graph"]
    #[track_caller]
    pub fn extract<'g>(
        &'g self,
        inputs: &[(&str, Value<'g>)],
        outputs: &[(&str, Value<'g>)],
    ) -> Self {
        let values: Vec<_> = inputs.iter().chain(outputs).map(|&(_, value)| value).collect();
        self.edited("extract", &values, |dag, at| {
            let (mut part, mut moved) = (Dag::default(), dag.table(None));
            for &(name, value) in inputs {
                let input = Op::Input { name: name.into(), ty: value.ty() };
                moved[value.id] = Some(part.push(input, &[], at.clone())?);
            }
            let (cut, kept) = (moved.clone(), part.inputs().values().copied().collect());
            let mut copies = dag.table(None);
            for (id, node) in dag.nodes() {
                let mut node = node.clone();
                // A value on the way may take the name of the input that it comes from.
                while let Op::Input { name, .. } = &mut node.op
                    && part.source(name).is_some()
                {
                    *name = format!("{name}.whole").into();
                }
                let read = if node.is_later_result() { &copies } else { &moved };
                let args: Vec<_> = node.args.iter().filter_map(|&arg| read[arg]).collect();
                copies[id] = Some(part.push_like(&node, &args)?);
                moved[id] = cut[id].or(copies[id]);
            }
            let copy = |id: NodeId| moved[id].expect("every node is copied");
            part.copy_names(dag, |id| moved[id]);
            outputs
                .iter()
                .try_for_each(|(name, value)| part.add_output(name, copy(value.id), at))?;
            let mut stateful = part.clone();
            let updates = dag.updates().iter().filter(|update| cut[update.state].is_none());
            let updates = updates.map(|it| Update { state: copy(it.state), next: copy(it.next) });
            updates.into_iter().try_for_each(|update| stateful.add_update(update, at))?;
            let is_read = stateful.ancestors(part.results().collect(), |_| true);
            let mut read = stateful.updates().iter().filter(|update| is_read[update.state]);
            read.try_for_each(|&update| part.add_update(update, at))?;
            pruned(&part, &kept)
        })
    }

    #[track_caller]
    fn edited(
        &self,
        op: &str,
        values: &[Value<'_>],
        edit: impl FnOnce(&Dag, &Origin) -> Result<Dag, GraphError>,
    ) -> Self {
        let is_own = |x: &Value| std::ptr::eq(x.graph, self) && !self.bodies.borrow().holds(x.id);
        if !values.iter().all(is_own) {
            return self.failed(op, "a value belongs to another graph, or to a body".into());
        }
        let origin = self.origin();
        match self.check().and_then(|()| edit(&self.dag.borrow(), &origin)) {
            Ok(dag) => dag.into(),
            Err(error) => Self { first_error: Some(error).into(), ..self.clone() },
        }
    }

    /// A copy that has this problem, unless it had an earlier one.
    #[track_caller]
    fn failed(&self, op: &str, problem: String) -> Self {
        let copy = self.clone();
        _ = copy.fail(op, problem);
        copy
    }
}

/// Copies nodes after their operands, although a replacement may stand later than its readers.
struct Copying<'a> {
    old: &'a Dag,
    replacements: &'a HashMap<NodeId, NodeId>,
    /// The nodes that give names their values. Each must come before what uses its names.
    givers: HashMap<&'a Arc<str>, NodeId>,
    at: &'a Origin,
    new: Dag,
    copies: Table<Option<NodeId>>,
}

impl<'a> Copying<'a> {
    fn new(old: &'a Dag, replacements: &'a HashMap<NodeId, NodeId>, at: &'a Origin) -> Self {
        let givers =
            old.nodes().flat_map(|(id, node)| node.op.given_names().map(move |name| (name, id)));
        Self {
            old,
            replacements,
            givers: givers.collect(),
            at,
            new: Dag::default(),
            copies: old.table(None),
        }
    }

    /// Copies `id`, and what replaces it.
    fn resolve(&mut self, id: NodeId) -> Result<(), GraphError> {
        self.copy(id)?;
        self.replacements.get(&id).map_or(Ok(()), |&new| self.copy_for(new, Some(id)))
    }

    fn copy(&mut self, id: NodeId) -> Result<(), GraphError> {
        self.copy_for(id, None)
    }

    /// Copies `root`. If it is part of what replaces `own`, it reads `own` itself.
    fn copy_for(&mut self, root: NodeId, own: Option<NodeId>) -> Result<(), GraphError> {
        let (mut pending, mut begun) = (vec![(root, own)], HashSet::new());
        while let Some(&(id, own)) = pending.last() {
            let node = &self.old[id];
            let read = |&arg: &NodeId| match self.replacements.get(&arg) {
                Some(&new) if own != Some(arg) && !node.is_later_result() => (new, Some(arg)),
                _ => (arg, own),
            };
            let reads: Vec<_> = node.args.iter().map(read).collect();
            let names = if self.givers.is_empty() { Vec::new() } else { node.op.used_names() };
            let givers = names.iter().filter_map(|name| Some((*self.givers.get(name)?, own)));
            let missing =
                reads.iter().copied().chain(givers).find(|(read, _)| self.copies[*read].is_none());
            match missing {
                _ if self.copies[id].is_some() => {}
                Some(missing) if !begun.insert(missing) => {
                    let problem =
                        "two of the new values are each computed from the other's old one";
                    return Err(GraphError::op("replace", self.at, problem));
                }
                Some(missing) => {
                    pending.push(missing);
                    continue;
                }
                None => {
                    let args: Vec<_> =
                        reads.iter().filter_map(|&(id, _)| self.copies[id]).collect();
                    self.copies[id] = Some(self.new.push_like(node, &args)?);
                }
            }
            pending.pop();
        }
        Ok(())
    }
}

/// `dag` without the values that no result needs. The inputs in `kept` stay, and so do those that
/// alone give a dimension its size.
fn pruned(dag: &Dag, kept: &HashSet<NodeId>) -> Result<Dag, GraphError> {
    let mut stays = dag.live();
    let states = dag.updates().iter().map(|update| update.state);
    kept.iter().copied().chain(states).for_each(|id| stays[id] = true);
    let (mut used, mut given) = (HashSet::new(), HashSet::new());
    let axes =
        |node: &Node| Vec::from_iter(node.ty.shape.iter().filter_map(Dim::as_shared_name).cloned());
    for (_, node) in dag.nodes().filter(|&(id, _)| stays[id]) {
        used.extend(node.op.used_names());
        given.extend(node.op.given_names().cloned());
        given.extend(matches!(node.op, Op::Input { .. }).then(|| axes(node)).unwrap_or_default());
    }
    for (id, node) in dag.nodes() {
        match &node.op {
            Op::Input { .. }
                if axes(node).iter().any(|name| used.contains(name) && !given.contains(name)) =>
            {
                stays[id] = true;
                given.extend(axes(node));
            }
            // An importer states what it assumes as the length of a value that is never used.
            Op::Iota(length) if !length.is_never_negative() => {
                stays[id] |= length.names().iter().all(|name| used.contains(name));
            }
            _ => {}
        }
    }
    dag.rebuild_where(|id| stays[id], |new, id, args| new.push_like(&dag[id], args))
}
