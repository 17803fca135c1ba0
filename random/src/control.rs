//! Moves that add control flow. Their bodies are other moves, so they nest.

use pleach_graph::{DType, Dim, Looping, ReduceOp, Value};

use super::{Action, Draft, Fill};

/// The moves, and how likely each is.
pub const ACTIONS: &[(u32, Action)] = &[
    (8, conditional),
    (3, uneven_conditional),
    (6, repeat),
    (8, scan),
    (6, count_down),
    (3, grow),
    (6, select_slices),
];

/// A value of the type of `x`, from a few moves on it.
fn alike<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Value<'g> {
    let mut y = x;
    draft.nesting -= 1;
    for _ in 0..draft.random.usize(..3) {
        y = (0..8).find_map(|_| draft.try_action(y).filter(|y| y.ty() == x.ty())).unwrap_or(y);
    }
    (draft.nesting, draft.overflowed) = (draft.nesting + 1, false);
    y
}

/// A number up to `most` that only a run knows.
fn number<'g>(draft: &mut Draft<'g>, most: usize) -> Value<'g> {
    draft.input(DType::I32, Default::default(), Fill::UpTo(most.into()))
}

/// What `first` and `second` make, which are the branches of one conditional.
fn either<'g, const N: usize>(
    draft: &mut Draft<'g>,
    first: impl FnOnce(&mut Draft<'g>) -> [Value<'g>; N],
    second: impl FnOnce(&mut Draft<'g>) -> [Value<'g>; N],
) -> [Value<'g>; N] {
    let (graph, condition) = (draft.graph, number(draft, 1).equal(1));
    let draft = std::cell::RefCell::new(draft);
    graph.if_else(condition, || first(&mut draft.borrow_mut()), || second(&mut draft.borrow_mut()))
}

fn conditional<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let results = either(draft, |own| [alike(own, x), x], |own| [x, x].map(|x| alike(own, x)));
    Some(draft.pick(&results))
}

fn uneven_conditional<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(x)?;
    let twice = |own: &mut Draft<'g>| [own.graph.concat(&[x, alike(own, x)], axis)];
    let [y] = either(draft, |own| [alike(own, x)], twice);
    Some(y.reduce(ReduceOp::Max, &[axis]))
}

/// Two values that change places, and at times the number of the trip.
fn repeat<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let trips = if draft.one_in(3) { number(draft, 3).to_dim() } else { draft.dim(4) };
    let other = draft.exactly(x.dtype(), x.shape());
    let last = draft.graph.repeat(trips, [x, other], |trip, [a, b]| {
        let next = alike(draft, a);
        [b, if draft.one_in(3) { trip.equal(1).select(b, next) } else { next }]
    });
    Some(draft.pick(&last))
}

fn scan<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let shape = x.shape();
    let (_, row) = shape.split_first().filter(|(length, _)| draft.greatest(length) <= 17)?;
    let start = draft.exactly(x.dtype(), row.into());
    let (last, [rows, earlier]) = draft.graph.scan(start, x, |most, row| {
        let row = alike(draft, row);
        (most.maximum(row), [row, most])
    });
    Some(draft.pick(&[last, rows, earlier]))
}

/// A while loop, whose rows may outgrow their first room.
fn count_down<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (graph, is_long) =
        (draft.graph, draft.one_in(4) && draft.fits(&[x.shape().elements() * 150].into()));
    let left = number(draft, if is_long { 150 } else { 4 });
    if !is_long && draft.one_in(2) {
        let step = |[left, x]: [Value<'g>; 2]| [left - 1, alike(draft, x)];
        return Some(graph.while_loop([left, x], |[left, _]| left.greater(0), step)[1]);
    }
    let terms = Looping { initial: vec![left.greater(0), left, x], ..Looping::default() };
    let (_, stacked) = graph.looped(terms, |now, _| {
        let next = if is_long { now[2] } else { alike(draft, now[2]) };
        (vec![now[1].greater(1), now[1] - 1, next], vec![now[1].equal(2).select(x, next)])
    });
    Some(stacked[0].reduce(ReduceOp::Min, &[0]).squeeze(0))
}

/// A loop that carries a longer value after each trip.
fn grow<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (graph, axis) = (draft.graph, draft.axis(x)?);
    let shapes = vec![x.shape().with_axis(axis as usize, [Dim::named(&graph.new_name("size"))])];
    let terms = Looping { trips: Some(draft.dim(3)), initial: vec![x], shapes, sequences: vec![] };
    let (last, _) = graph
        .looped(terms, |now, _| (vec![graph.concat(&[now[0], alike(draft, x)], axis)], vec![]));
    Some(last[0].slice(axis, last[0].dim(axis) - x.dim(axis), x.dim(axis)))
}

/// Slices that data picks or repeats, cut or padded to the old length.
fn select_slices<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(x)?;
    let counts = draft.input(DType::I32, [x.dim(axis)].into(), Fill::UpTo(2.into()));
    let y = match draft.random.u8(..3) {
        0 => x.compress(axis, counts.equal(1)),
        1 => x.repeat_each(axis, counts),
        _ => x.gather(axis, counts.unique().firsts),
    };
    Some(y.pad(axis, 0, x.dim(axis), 0).slice(axis, 0, x.dim(axis)))
}
