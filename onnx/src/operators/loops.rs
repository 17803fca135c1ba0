//! `Loop` and `Scan`.
//!
//! A loop is first taken to be of the simplest kind: it has a count, what it carries keeps its shape,
//! and its sequences are only added to. Where its body shows otherwise, the import starts again.

use pleach_graph::{DType, Dim, Looping, Shape, Value};

use super::Expansion::Many;
use super::ragged::{Pile, piled};
use super::random::may_draw;
use super::{Outputs, Table, axis, moved, scalar};
use crate::Node;
use crate::known::{Join, Sequence, comes_after};

pub const OPERATORS: Table = &[("Loop", Many(repeat)), ("Scan", Many(scan))];

type Values<'g> = Vec<Value<'g>>;

/// The results of the loop of `terms`. `step` gives what is carried on, and then the rows.
fn looped<'g>(
    node: &Node<'_, 'g>,
    mut terms: Looping<'g>,
    step: impl FnOnce(Values<'g>, Values<'g>) -> Outputs<'g>,
) -> Outputs<'g> {
    let (graph, count, mut names) = (node.graph(), terms.initial.len(), Vec::new());
    for (position, first) in terms.initial.iter().enumerate() {
        let size = |(axis, size): (usize, &Dim)| {
            let key = ((node.address(), position), axis);
            let Some(&group) = node.sizes().loops().varying.get(&key) else { return size.clone() };
            names.resize_with(names.len().max(group + 1), || Dim::named(&graph.new_name("size")));
            names[group].clone()
        };
        terms.shapes.push(first.shape().iter().enumerate().map(size).collect());
    }
    let (shapes, mut outcome) = (terms.shapes.clone(), Ok(()));
    let (last, stacked) = graph.looped(terms, |carried, rows| {
        let made = node.known.in_loop(|| step(carried.clone(), rows)).and_then(|made| {
            require!(made.len() >= count, "its body gives fewer values than it carries");
            note_growth(node, &shapes, &made, &names).map(|()| made)
        });
        let mut next = made.map_err(|problem| outcome = Err(problem)).unwrap_or(carried);
        let rows = next.split_off(count);
        (next, rows)
    });
    outcome.map(|()| [last, stacked].concat())
}

/// Notes the axes whose sizes change from `shapes` to `next`, and do not yet have one of `names`.
/// Those that change alike are to share a name.
fn note_growth(node: &Node, shapes: &[Shape], next: &[Value], names: &[Dim]) -> Result<(), String> {
    let mut changes = Vec::new();
    for (position, (shape, next)) in shapes.iter().zip(next).enumerate() {
        for (axis, (size, new)) in shape.iter().zip(&*next.shape()).enumerate() {
            if size != new && !names.contains(size) {
                let change = (size.clone(), new.clone());
                let group =
                    changes.iter().position(|other| *other == change).unwrap_or(changes.len());
                changes.extend((group == changes.len()).then_some(change));
                let key = ((node.address(), position), axis);
                node.sizes().findings().loops.varying.insert(key, names.len() + group);
            }
        }
    }
    require!(changes.is_empty(), "what it carries changes its shape");
    Ok(())
}

/// The results of a loop over the rows of `sequences`, whose `step` gives what is carried on and rows.
pub fn scanned<'g>(
    node: &Node<'_, 'g>,
    initial: Values<'g>,
    mut sequences: Values<'g>,
    step: impl FnOnce(Values<'g>, Values<'g>) -> Outputs<'g>,
) -> Outputs<'g> {
    let trips = sequences.first().ok_or("it has nothing to go through")?.dim(0);
    sequences.iter().for_each(|other| node.sizes().equate(&trips, &other.dim(0)));
    let is_counted = node.proto.subgraphs().any(|body| body.nodes.iter().any(may_draw));
    sequences.extend(is_counted.then(|| node.graph().iota(&trips)));
    let terms = Looping { trips: Some(trips), initial, sequences, shapes: Vec::new() };
    looped(node, terms, |carried, mut rows| {
        let trip = rows.pop_if(|_| is_counted);
        node.known.draws.counting(trip, || step(carried, rows))
    })
}

/// How a `Loop` carries one of its values.
#[derive(Clone, Copy, PartialEq)]
enum Carried {
    Tensor,
    /// A sequence, as the tensor of its rows.
    Stacked,
    /// A sequence, not at all: each trip adds this many rows to it.
    Appended(usize),
    /// The same, where the rows have this dtype and rank, but changing sizes.
    Ragged(DType, usize),
    /// Such a sequence, as a [pile](super::ragged).
    Piled(Join),
}

fn repeat<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let (graph, known, address) = (node.graph(), node.known, node.address());
    let (limit, always) = (node.optional_input(0).map(scalar), graph.scalar(DType::Bool, true));
    let first = node.optional_input(1).map_or(always, scalar);
    let values = (2..node.inputs.len()).map(|at| node.input(at)).collect::<Result<Values, _>>()?;
    let counted = limit.filter(|_| !node.sizes().loops().conditional.contains(&address));
    let trips = counted.map(|limit| {
        let begins = known.single(first) == Some(Dim::ONE);
        let count = if begins { limit } else { first.select(limit, 0) };
        Ok::<_, String>(known.dims(count.maximum(0))?.remove(0))
    });
    let trips = trips.transpose()?;
    let going =
        |holds: Value<'g>, trip: Value<'g>| limit.map_or(holds, |most| holds & trip.less(most));

    let zero = graph.scalar(DType::I64, 0);
    let (mut initial, mut ways) = (vec![going(first, zero), zero], Vec::new());
    for (position, &value) in values.iter().enumerate() {
        let is_read = node.sizes().loops().read.contains(&(address, position));
        let join = node.sizes().loops().joined.get(&(address, position));
        let (way, tensors) = match (known.sequence(value), join) {
            (None, _) => (Carried::Tensor, vec![value]),
            _ if is_read => (Carried::Stacked, vec![known.stacked(value)?]),
            (_, Some(&join)) => (Carried::Piled(join), join.empty_pile(graph).into()),
            (_, None) => (Carried::Appended(0), Vec::new()),
        };
        ways.push(way);
        initial.extend(tensors);
    }
    let (count, mark) = (initial.len(), graph.new_name("size"));
    let steady = |size: &Dim| (!comes_after(size, &mark)).then(|| size.clone());
    let mut steady_sizes = vec![Vec::new(); ways.len()];
    let results = looped(node, Looping { trips, initial, ..Looping::default() }, |now, _| {
        let mut tensors = now[2..].iter().copied();
        let given = ways.iter().enumerate().filter_map(|(position, way)| match way {
            Carried::Tensor => tensors.next(),
            Carried::Stacked => Some(known.handle(Sequence::Stacked(tensors.next()?))),
            _ => {
                if let Carried::Piled(_) = way {
                    let _ = take_pile(&mut tensors);
                }
                Some(known.handle(Sequence::Appended((address, position), vec![])))
            }
        });
        let given = [vec![now[1], always], given.collect()].concat();
        let made = known.draws.counting(Some(now[1]), || node.call_graph("body", &given))?;
        require!(made.len() > ways.len(), "its body gives fewer values than it carries");
        if counted.is_some() && known.single(made[0]) != Some(Dim::ONE) {
            node.sizes().findings().loops.conditional.insert(address);
            return Err("its body may end it".into());
        }
        let trip = now[1] + 1;
        let (mut next, mut rows) = (vec![going(scalar(made[0]), trip), trip], Vec::new());
        for (position, (way, &value)) in ways.iter_mut().zip(&made[1..]).enumerate() {
            match (*way, known.sequence(value)) {
                (Carried::Tensor, None) => next.push(value),
                (Carried::Stacked, _) => next.push(known.stacked(value)?),
                (Carried::Appended(_), Some(Sequence::Appended(place, added)))
                    if place == (address, position) =>
                {
                    let varies =
                        |own: &&Value| own.shape().iter().any(|size| steady(size).is_none());
                    if let Some(own) = added.iter().find(varies) {
                        *way = Carried::Ragged(own.dtype(), own.rank());
                        continue;
                    }
                    *way = Carried::Appended(added.len());
                    rows.extend((!added.is_empty()).then(|| known.stack(&added, 0)).transpose()?);
                }
                (Carried::Piled(join), Some(Sequence::Appended(place, added)))
                    if place == (address, position) =>
                {
                    let mut pile = take_pile(&mut now[next.len()..].iter().copied());
                    for element in added {
                        let element = join.turned(element)?;
                        steady_sizes[position] = element.shape().iter().map(steady).collect();
                        pile = piled(pile, element);
                    }
                    next.extend(pile);
                }
                _ => {
                    node.sizes().findings().loops.read.insert((address, position));
                    return Err(format!("what it carries at {position} changes its kind"));
                }
            }
        }
        Ok([&next[..], &rows, &made[1 + ways.len()..]].concat())
    })?;

    let (mut last, mut stacks) =
        (results[2..count].iter().copied(), results[count..].iter().copied());
    let mut outputs = Vec::new();
    for (position, (way, first)) in ways.into_iter().zip(values).enumerate() {
        outputs.extend(match way {
            Carried::Tensor => last.next(),
            Carried::Stacked => last.next().map(|all| known.handle(Sequence::Stacked(all))),
            Carried::Ragged(dtype, rank) => {
                Some(known.handle(Sequence::Ragged((address, position), dtype, rank)))
            }
            Carried::Piled(join) => {
                Some(join.joined(node, first, take_pile(&mut last), &steady_sizes[position])?)
            }
            Carried::Appended(0) => Some(first),
            Carried::Appended(_) => {
                stacks.next().map(|all| appended(node, first, all)).transpose()?
            }
        });
    }
    Ok(outputs.into_iter().chain(stacks).collect())
}

fn take_pile<'g>(tensors: &mut impl Iterator<Item = Value<'g>>) -> Pile<'g> {
    std::array::from_fn(|_| tensors.next().expect("a loop carries all of a pile"))
}

/// The sequence `first`, and then the elements that `all` has for each trip.
fn appended<'g>(
    node: &Node<'_, 'g>,
    first: Value<'g>,
    all: Value<'g>,
) -> Result<Value<'g>, String> {
    let count = [all.dim(0) * all.dim(1)];
    let all = all.reshape([&count[..], all.shape().get(2..).unwrap_or_default()].concat());
    Ok(node.known.handle(Sequence::Stacked(match node.known.readable(first)? {
        Sequence::List(list) if list.is_empty() => all,
        _ => node.graph().concat(&[node.known.stacked(first)?, all], 0),
    })))
}

fn scan<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let is_batched = node.opset < 9;
    require!(!is_batched || node.optional_input(0).is_none(), "sequence_lens is not supported");
    let (inputs, count) = (node.inputs(), node.required_int("num_scan_inputs")?);
    let carried = usize::try_from(count).ok().and_then(|count| inputs.len().checked_sub(count));
    let carried =
        carried.ok_or_else(|| format!("it does not have {count} inputs to go through"))?;
    let setting =
        |name, at: usize| node.ints(name).and_then(|all| all.get(at).copied()).unwrap_or(0);
    let turned = |x: Value<'g>, name, at| if setting(name, at) == 0 { x } else { x.flip(0) };
    let one = |mut initial: Values<'g>| {
        let mut sequences = initial.split_off(carried);
        for (at, x) in sequences.iter_mut().enumerate() {
            let along = axis(setting("scan_input_axes", at), x.rank())?;

            let name = if is_batched { "directions" } else { "scan_input_directions" };
            *x = turned(moved(*x, along, 0), name, at);
        }
        let step = |now: Values<'g>, rows| node.call_graph("body", &[now, rows].concat());
        let mut results = scanned(node, initial, sequences, step)?;
        for (at, y) in results[carried..].iter_mut().enumerate() {
            let along = axis(setting("scan_output_axes", at), y.rank())?;
            *y = moved(turned(*y, "scan_output_directions", at), 0, along);
        }
        Ok(results)
    };
    if !is_batched {
        return one(inputs);
    }
    let (graph, mut outcome) = (node.graph(), Ok(()));
    let ((), results) = graph.scan((), inputs, |(), rows| {
        ((), one(rows).map_err(|problem| outcome = Err(problem)).unwrap_or_default())
    });
    outcome.map(|()| results)
}
