//! Calling one graph from another, which copies its nodes in.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};
use std::ops::{Deref, Index};
use std::sync::Arc;

use super::{Graph, Value};
use crate::{Dag, Dim, GraphError, Instance, Node, NodeId, Op, Origin, Update};

/// The outputs of a [called](Graph::call) graph by name. To index it by another name is a mistake
/// that the graph keeps.
#[derive(Clone, Debug)]
pub struct Results<'g> {
    by_name: BTreeMap<String, Value<'g>>,
    graph: &'g Graph,
    stand_in: OnceCell<Value<'g>>,
}

impl<'g> Deref for Results<'g> {
    type Target = BTreeMap<String, Value<'g>>;

    fn deref(&self) -> &Self::Target {
        &self.by_name
    }
}

impl<'g> Index<&str> for Results<'g> {
    type Output = Value<'g>;

    #[track_caller]
    fn index(&self, name: &str) -> &Value<'g> {
        if let Some(value) = self.by_name.get(name) {
            return value;
        }
        let problem = format!("there is no output {name:?}; the outputs are {:?}", self.keys());
        let failed = self.graph.fail("call", problem);
        self.stand_in.get_or_init(|| failed)
    }
}

impl Graph {
    /// The outputs of `callee` by name, for these `arguments`: a value for each of its inputs.
    ///
    /// Its named dimensions take the arguments' sizes. Its constants are shared, not copied, and keep
    /// their names, with `.2` or so added to one that is taken. State that is given no argument becomes
    /// this graph's. For state that is given one, the next value is the output `NAME.next`.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph, shape};
    /// let model: Graph = "input x: f32[n, 3] output y = softmax(x, axis=1)".parse()?;
    /// let g = Graph::new();
    /// let pixels = g.input("pixels", DType::U8, shape!["batch", 3]);
    /// let outputs = g.call(&model, [("x", pixels.cast(DType::F32) / 255.0)]);
    /// g.output("class", outputs["y"].argmax(1));
    /// assert_eq!(g.check(), Ok(()));
    /// # Ok::<(), pleach_graph::ParseError>(())
    /// ```
    #[track_caller]
    pub fn call<'g>(
        &'g self,
        callee: &Self,
        arguments: impl IntoIterator<Item = (impl AsRef<str>, Value<'g>)>,
    ) -> Results<'g> {
        let (names, values): (Vec<_>, Vec<_>) = arguments.into_iter().unzip();
        let given: Vec<_> =
            names.iter().map(AsRef::as_ref).zip(values.iter().map(|x| x.id)).collect();
        let (body, origin) = (callee.clone().into_dag(), self.origin());
        let sizes = self.new_names_for(&body);
        let is_sound = self.owns("call", &values) && self.keep_error(callee.check()).is_some();
        let inlined =
            is_sound.then(|| inline(&mut self.dag.borrow_mut(), &body, &given, sizes, &origin));
        let by_name = match inlined.and_then(|inlined| self.keep_error(inlined)) {
            Some(results) => results.into_iter().map(|(name, id)| (name, self.value(id))).collect(),
            None => {
                let states = body.inputs().keys().map(|name| next_name(name));
                let names = body.outputs().keys().map(ToString::to_string).chain(states);
                names.map(|name| (name, self.stand_in())).collect()
            }
        };
        Results { by_name, graph: self, stand_in: OnceCell::new() }
    }
}

fn next_name(state: &str) -> String {
    format!("{state}.next")
}

fn inline(
    dag: &mut Dag,
    callee: &Dag,
    given: &[(&str, NodeId)],
    mut sizes: HashMap<Arc<str>, Dim>,
    at: &Origin,
) -> Result<Vec<(String, NodeId)>, GraphError> {
    let fault = |problem| GraphError::op("call", at, problem);
    let mut moved = bind(dag, callee, given, &mut sizes).map_err(fault)?;
    let callee = &callee.substitute(&|name| sizes.get(name).cloned())?;
    for (name, id) in callee.inputs() {
        let (needed, is_state) =
            (&callee[*id].ty, callee.updates().iter().any(|it| it.state == *id));
        match moved.get(id).map(|&argument| &dag[argument].ty) {
            Some(found) if found != needed => {
                return Err(fault(format!("the input {name:?} must be {needed}, not {found}")));
            }
            None if !is_state => {
                return Err(fault(format!("the input {name:?} ({needed}) is missing")));
            }
            _ => {}
        }
    }
    let states = callee.inputs().iter().filter_map(|(name, &id)| {
        let update = callee.updates().iter().find(|update| update.state == id)?;
        Some((name, update, moved.contains_key(&id)))
    });
    let states: Vec<_> = states.collect();

    let names: HashMap<_, _> = callee.constants().iter().map(|(name, &id)| (id, name)).collect();
    let first = dag.len() as u32;
    for (id, node) in callee.nodes() {
        if moved.contains_key(&id) {
            continue;
        }
        let args: Vec<_> = node.args.iter().map(|arg| moved[arg]).collect();
        let part_of = node.part_of.map(|it| Instance { start: first + it.start, ..it });
        let copy = match names.get(&id) {
            Some(name) => shared_constant(dag, name, node)?,
            None => dag.push_like(&Node { part_of, ..node.clone() }, &args)?,
        };
        moved.insert(id, copy);
    }
    let outputs = callee.outputs().iter().map(|(name, id)| (name.to_string(), moved[id]));
    let mut results: Vec<_> = outputs.collect();
    for (name, Update { state, next }, is_given) in states {
        if is_given {
            results.push((next_name(name), moved[next]));
        } else {
            dag.add_update(Update { state: moved[state], next: moved[next] }, at)?;
        }
    }
    Ok(results)
}

/// The argument for each input of `callee` that has one. `sizes` gains what those give its names.
fn bind(
    dag: &Dag,
    callee: &Dag,
    given: &[(&str, NodeId)],
    sizes: &mut HashMap<Arc<str>, Dim>,
) -> Result<HashMap<NodeId, NodeId>, String> {
    let mut arguments = HashMap::new();
    for &(name, argument) in given {
        let unknown =
            || format!("there is no input {name:?}; the inputs are {:?}", callee.inputs().keys());
        let input = *callee.inputs().get(name).ok_or_else(unknown)?;
        if arguments.insert(input, argument).is_some() {
            return Err(format!("the input {name:?} is given twice"));
        }
        let (own, found) = (&callee[input].ty, &dag[argument].ty);
        if own.shape.len() != found.shape.len() {
            return Err(format!("the input {name:?} must be {own}, not {found}"));
        }
        for (own, found) in own.shape.iter().zip(found.shape.iter()) {
            own.as_shared_name()
                .inspect(|&name| _ = sizes.entry(name.clone()).or_insert(found.clone()));
        }
    }
    Ok(arguments)
}

/// The named `constant`, which a second call of the same graph finds already there.
fn shared_constant(dag: &mut Dag, name: &str, constant: &Node) -> Result<NodeId, GraphError> {
    let is_same = |other: &Op| matches!((other, &constant.op), (Op::Constant(a), Op::Constant(b)) if a.is_clone_of(b));
    let mut names = std::iter::once(name.to_owned()).chain((2..).map(|n| format!("{name}.{n}")));
    let name = names.find(|name| dag.source(name).is_none_or(|id| is_same(&dag[id].op)));
    let name = name.expect("there are more names than nodes");
    if let Some(id) = dag.source(&name) {
        return Ok(id);
    }
    let id = dag.push_like(constant, &[])?;
    dag.name_constant(id, &name).expect("the name is free");
    Ok(id)
}
