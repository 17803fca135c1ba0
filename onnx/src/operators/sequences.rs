//! Operators on sequences and optionals. An optional that holds something is that thing.

use pleach_graph::{DType, Dim, Value};

use super::Expansion::{Many, One};
use super::{Output, Outputs, Table, axis, moved, number, regrouped, scalar};
use crate::Node;
use crate::known::{Join, MAX_LISTED, Sequence};

pub const OPERATORS: Table = &[
    ("ConcatFromSequence", One(concat)),
    ("Optional", One(|node| Ok(node.optional_input(0).unwrap_or_else(|| absent(node))))),
    ("OptionalGetElement", One(|node| held(node).ok_or("the optional is empty".into()))),
    ("OptionalHasElement", One(|node| Ok(node.graph().scalar(DType::Bool, held(node).is_some())))),
    ("SequenceAt", One(element)),
    ("SequenceConstruct", One(|node| Ok(node.known.handle(Sequence::List(node.inputs()))))),
    ("SequenceEmpty", One(|node| Ok(node.known.handle(Sequence::List(Vec::new()))))),
    ("SequenceErase", One(erase)),
    ("SequenceInsert", One(insert)),
    ("SequenceLength", One(|node| Ok(node.graph().size(length(node, node.input(0)?)?)))),
    ("SequenceMap", Many(map)),
    ("SplitToSequence", One(split)),
];

fn absent<'g>(node: &Node<'_, 'g>) -> Value<'g> {
    node.known.handle(Sequence::Absent)
}

fn held<'g>(node: &Node<'_, 'g>) -> Option<Value<'g>> {
    node.optional_input(0).filter(|&x| !matches!(node.known.sequence(x), Some(Sequence::Absent)))
}

fn length<'g>(node: &Node<'_, 'g>, sequence: Value<'g>) -> Result<Dim, String> {
    match node.known.readable(sequence)? {
        Sequence::List(list) => Ok(list.len().into()),
        _ => Ok(node.known.stacked(sequence)?.dim(0)),
    }
}

/// `position` counted from the start of `count` elements, where it must be below `end`.
fn place(position: i64, count: usize, end: usize) -> Result<usize, String> {
    let place = usize::try_from(if position < 0 { position + count as i64 } else { position });
    let misfit = || format!("a sequence of {count} has no position {position}");
    place.ok().filter(|&place| place < end).ok_or_else(misfit)
}

fn element<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (sequence, position) = (node.input(0)?, scalar(node.input(1)?));
    let fixed = node.known.single(position).and_then(|position| position.known());
    match (node.known.readable(sequence)?, fixed) {
        (Sequence::List(list), Some(fixed)) => Ok(list[place(fixed, list.len(), list.len())?]),
        _ => Ok(node.known.stacked(sequence)?.gather(0, position)),
    }
}

fn insert<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (sequence, new, position) = (node.input(0)?, node.input(1)?, node.optional_input(2));
    Ok(node.known.handle(match (node.known.sequence(sequence), position) {
        (Some(Sequence::Appended(place, list)), None) => {
            Sequence::Appended(place, [list, vec![new]].concat())
        }
        // A stack of a known length becomes a list, to take an element of another shape.
        (Some(Sequence::Stacked(all)), None)
            if all.dim(0).known().is_none() || all.shape().get(1..) == Some(&new.shape()[..]) =>
        {
            Sequence::Stacked(node.graph().concat(&[all, new.unsqueeze(0)], 0))
        }
        _ => {
            let mut list = node.known.list(sequence)?;
            let position = position.map_or(Ok(list.len() as i64), |own| node.known_int(own))?;
            list.insert(place(position, list.len(), list.len() + 1)?, new);
            Sequence::List(list)
        }
    }))
}

fn erase<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let position = node.optional_input(1).map_or(Ok(-1), |position| node.known_int(position))?;
    Ok(node.known.handle(match (node.known.readable(node.input(0)?)?, position) {
        (Sequence::Stacked(all), -1 | 0) => {
            Sequence::Stacked(all.slice(0, position + 1, all.dim(0) - 1))
        }
        _ => {
            let mut list = node.known.list(node.input(0)?)?;
            let _ = list.remove(place(position, list.len(), list.len())?);
            Sequence::List(list)
        }
    }))
}

fn concat<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (sequence, along) = (node.input(0)?, node.required_int("axis")?);
    let is_new = node.flag("new_axis");
    match node.known.sequence(sequence) {
        Some(Sequence::Joined(join, all)) if (join.axis, join.is_new) == (along, is_new) => {
            return Ok(all);
        }
        Some(Sequence::Ragged(place, dtype, rank)) => {
            let mut findings = node.sizes().findings();
            // Elements that are stacked have one shape, which an assumption may yet show.
            if !is_new || findings.wanted_level.is_none() {
                findings.loops.joined.insert(place, Join { axis: along, is_new, dtype, rank });
            }
        }
        _ => {}
    }
    if let Sequence::List(list) = node.known.readable(sequence)? {
        let along = along as isize;
        return if is_new {
            node.known.stack(&list, along)
        } else {
            Ok(node.graph().concat(&list, along))
        };
    }
    let all = node.known.stacked(sequence)?;
    let along = axis(along, all.rank() - usize::from(!is_new))?;
    let all = moved(all, 0, along);
    if is_new {
        return Ok(all);
    }
    let shape = all.shape();
    let joined = [&shape[along] * &shape[along + 1]];
    Ok(all.reshape([&shape[..along], &joined, &shape[along + 2..]].concat()))
}

fn split<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let along = node.axis(x, 0)?;
    let (size, given) = (x.dim(along as isize), node.optional_input(1));
    let mut lengths = given.map_or(Ok(vec![Dim::ONE]), |lengths| node.known_dims(lengths))?;
    if given.is_none_or(|each| each.rank() == 0) {
        let each = lengths.remove(0);
        require!(each.known().is_none_or(|each| each > 0), "its parts are {each} long");
        if let Some(count) = size.exact_div(&each) {
            let keeps_axis = given.is_some() || node.int("keepdims") != Some(0);
            let cut = regrouped(x, along, &[count, each][..1 + usize::from(keeps_axis)]);

            return Ok(node.known.handle(Sequence::Stacked(moved(cut, along, 0))));
        }
        let (size, each) = (number(&size)?, number(&each)?);
        require!(size / each < MAX_LISTED, "the sequence has over {MAX_LISTED} elements");
        lengths.extend((0..=size / each).map(|part| Dim::from(each.min(size - part * each))));
    }
    Ok(node.known.handle(Sequence::List(super::slicing::parts(node, x, along as isize, &lengths)?)))
}

fn map<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let (known, inputs) = (node.known, node.inputs());
    let is_sequence = |input: &Value<'g>| known.sequence(*input).is_some();
    let sequences = inputs.iter().copied().filter(is_sequence);
    let call = |rows: Vec<Value<'g>>| {
        let mut rows = rows.into_iter();
        let row =
            |input: &Value<'g>| is_sequence(input).then(|| rows.next()).flatten().unwrap_or(*input);
        node.call_graph("body", &Vec::from_iter(inputs.iter().map(row)))
    };
    if let Sequence::Stacked(_) = known.readable(node.input(0)?)? {
        let stacks = sequences.map(|own| known.stacked(own)).collect::<Result<_, _>>()?;
        let made = super::loops::scanned(node, Vec::new(), stacks, |_, rows| call(rows))?;
        return Ok(made.into_iter().map(|all| known.handle(Sequence::Stacked(all))).collect());
    }
    let lists = sequences.map(|own| known.list(own)).collect::<Result<Vec<_>, _>>()?;
    require!(lists.iter().all(|own| own.len() == lists[0].len()), "its sequences differ in length");
    let mut made = vec![Vec::new(); node.output_count()];
    for position in 0..lists[0].len() {
        let results = call(lists.iter().map(|list| list[position]).collect())?;
        made.iter_mut().zip(results).for_each(|(list, result)| list.push(result));
    }
    Ok(made.into_iter().map(|list| known.handle(Sequence::List(list))).collect())
}
