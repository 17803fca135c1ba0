//! The type rules: what each op requires of its operands, and the type of its result.

use crate::{
    DType, Dag, Dim, Distribution, MAX_ELEMENTS, MAX_RANK, NodeId, Op, OpClass, ReduceOp, Shape,
    Sizes, Type,
};

/// The type of `op` applied to `args`, or the requirement that they break.
pub(crate) fn result_type(dag: &Dag, op: &Op, args: &[NodeId]) -> Result<Type, String> {
    let operands: Vec<&Type> = args.iter().map(|&arg| &dag[arg].ty).collect();
    let ty = match (op, args) {
        (Op::Output(position), &[region]) => region_output(&dag[region].op, *position)?,
        _ => by_rule(op, &operands)?,
    };
    require!(ty.shape.len() <= MAX_RANK, "{} has more than {MAX_RANK} axes", ty.shape);
    ty.shape.check_product()?;
    check_sizes(op, &operands, &ty, &Sizes::default())?;
    Ok(ty)
}

/// The requirements that depend on the values of dimensions, as far as `sizes` gives them.
pub(crate) fn check_sizes(op: &Op, args: &[&Type], ty: &Type, sizes: &Sizes) -> Result<(), String> {
    let value = |dim: &Dim| dim.evaluate(sizes);
    let mut elements = 1_i64;
    for size in ty.shape.iter().filter_map(value) {
        require!(size >= 0, "the shape {} has a size of {size}", ty.shape);
        elements = elements.saturating_mul(size.max(1));
    }
    require!(elements <= MAX_ELEMENTS, "the shape {} is too large: over 2^48 elements", ty.shape);
    // Kernels compare positions along these axes in 32 bits, also those of a value that is never stored.
    let compared = match op {
        Op::Pad { axis, .. } | Op::Concat { axis } => value(&ty.shape[*axis]),
        Op::Gather { axis } => value(&args[0].shape[*axis]),
        _ => None,
    };
    if let Some(size) = compared {
        require!(i32::try_from(size).is_ok(), "an axis of {size} is too large: over 2^31 - 1");
    }
    match op {
        Op::Reshape(shape) => {
            if let (Some(from), Some(to)) =
                (value(&args[0].shape.elements()), value(&shape.elements()))
            {
                require!(from == to, "{} has {from} elements, and {shape} has {to}", args[0].shape);
            }
        }
        Op::Slice { axis, start, length, step } => {
            let size = value(&args[0].shape[*axis]);
            if let (Some(size), Some(start), Some(length @ 1..)) =
                (size, value(start), value(length))
            {
                let last = start.saturating_add((length - 1).saturating_mul(*step));
                require!(
                    (0..size).contains(&start) && (0..size).contains(&last),
                    "elements {start} to {last} are out of range for an axis of size {size}"
                );
            }
        }
        Op::Pad { before, after, .. } => {
            for amount in [before, after].into_iter().filter_map(value) {
                require!(amount >= 0, "the padding {amount} is negative");
            }
        }
        Op::Gather { .. } | Op::Scatter { .. } => {
            let axis = if let Op::Gather { axis } = op { *axis } else { 0 };
            require!(
                value(&args[0].shape[axis]) != Some(0)
                    || value(&args[1].shape.elements()).is_none_or(|count| count == 0),
                "every index is out of range for an axis of size 0"
            );
        }
        // Kernels count positions in 32 bits, also those of a value that is never stored.
        Op::Iota(_) => {
            require!(elements <= i32::MAX.into(), "{ty} is too large: over 2^31 - 1 positions")
        }
        // So they do sizes. One that is a number is folded to a constant.
        Op::Size(dim) if dim.known().is_none() => {
            let size = value(dim).unwrap_or(0);
            require!(i32::try_from(size).is_ok(), "{dim} is {size}, which is past 2^31 - 1");
        }
        Op::Order { count } => {
            if let (Some(count), Some(size)) = (value(count), args[0].shape.last().and_then(value))
            {
                require!(count <= size, "an axis of size {size} has no first {count} elements");
            }
        }
        Op::UpdateSlice { axis } => {
            let [room, length] = [0, 1].map(|arg| value(&args[arg].shape[*axis]));
            if let (Some(room), Some(length)) = (room, length) {
                require!(length <= room, "{length} elements do not fit in an axis of size {room}");
            }
        }
        _ => {}
    }
    Ok(())
}

fn by_rule(op: &Op, operands: &[&Type]) -> Result<Type, String> {
    let like = |x: &Type, shape: Shape| Type::new(x.dtype, shape);
    Ok(match (op, operands) {
        (Op::Input { ty, .. }, []) | (Op::Opaque { ty, .. }, _) => ty.clone(),
        (Op::Constant(tensor), []) => tensor.ty(),
        (Op::Size(_), []) => Type::new(DType::I64, Shape::default()),
        (Op::Iota(length), []) => Type::new(DType::I64, [length]),
        (Op::Unary(op), [x]) => {
            require!(op.accepts(x.dtype), "it is not defined on {}", x.dtype);
            let dtype = if *op == crate::UnaryOp::IsNan { DType::Bool } else { x.dtype };
            Type::new(dtype, x.shape.clone())
        }
        (Op::Binary(op), [a, b]) => {
            same_dtype(a, b)?;
            require!(op.accepts(a.dtype), "it is not defined on {}", a.dtype);
            let dtype = if op.is_comparison() { DType::Bool } else { a.dtype };
            Type::new(dtype, broadcast(&a.shape, &b.shape)?)
        }
        (Op::Select, [condition, a, b]) => {
            require!(condition.dtype == DType::Bool, "the condition is {condition}, not bool");
            same_dtype(a, b)?;
            like(a, broadcast(&condition.shape, &broadcast(&a.shape, &b.shape)?)?)
        }
        (Op::Cast(dtype), [x]) => Type::new(*dtype, x.shape.clone()),
        (&Op::Bitcast(to), [x]) => {
            let is_defined = x.dtype.size() == to.size()
                && to.size() >= 4
                && x.dtype.is_float() != to.is_float();
            require!(is_defined, "it is not defined from {} to {to}", x.dtype);
            Type::new(to, x.shape.clone())
        }
        (Op::Reduce { op, axes }, [x]) => {
            combinable(*op, x)?;
            require!(axes.is_sorted_by(|a, b| a < b), "the axes {axes:?} repeat or are unsorted");
            axes.iter().try_for_each(|&axis| size_of(x, axis).map(drop))?;
            let kept = |(axis, dim)| if axes.contains(&axis) { &Dim::ONE } else { dim };
            like(x, x.shape.iter().enumerate().map(kept).collect())
        }
        (Op::Scan { op, axis }, [x]) => {
            combinable(*op, x)?;
            size_of(x, *axis)?;
            (*x).clone()
        }
        (Op::Random(distribution), [_, _, _, _]) => {
            let mut shape = Shape::default();
            for word in operands {
                require!(word.dtype == DType::U32, "its operands must be u32, not {word}");
                shape = broadcast(&shape, &word.shape)?;
            }
            let is_bits = *distribution == Distribution::Bits;
            Type::new(if is_bits { DType::U32 } else { DType::F32 }, shape)
        }
        (Op::Order { count }, [x]) => {
            size_of(x, 0)?;
            Type::new(DType::I64, x.shape.with_axis(x.shape.len() - 1, [count]))
        }
        (Op::Dft, [x]) => {
            require!(
                matches!(x.dtype, DType::F32 | DType::F64),
                "it is not defined on {}",
                x.dtype
            );
            require!(
                matches!(&*x.shape, [.., _, parts] if parts.known() == Some(2)),
                "{x} is not a line of complex numbers: its last axis must be of size 2"
            );
            (*x).clone()
        }
        (Op::Gather { axis }, [x, indices]) => {
            size_of(x, *axis)?;
            require!(indices.dtype.is_integer(), "the indices are {indices}, not integers");
            signed_or_short(indices)?;
            like(x, x.shape.with_axis(*axis, indices.shape.iter()))
        }
        (Op::Scatter { combine }, [x, indices, updates]) => {
            size_of(x, 0)?;
            same_dtype(x, updates)?;
            combine.map_or(Ok(()), |op| combinable(op, x))?;
            require!(
                indices.dtype.is_integer() && indices.shape.len() == 1,
                "the indices are {indices}, not a vector of integers"
            );
            signed_or_short(indices)?;
            let needed = x.shape.with_axis(0, indices.shape.iter());
            require!(updates.shape == needed, "the updates are {}, not {needed}", updates.shape);
            (*x).clone()
        }
        (Op::UpdateSlice { axis }, [x, update, start]) => {
            same_but_for_axis(x, update, *axis)?;
            require!(
                start.dtype.is_integer() && start.shape.is_empty(),
                "the start is {start}, not an integer scalar"
            );
            signed_or_short(start)?;
            (*x).clone()
        }
        (Op::MatMul, [a, b]) => matmul(a, b)?,
        (Op::WithGradient, [x]) => (*x).clone(),
        (Op::WithGradient, [x, ..]) if operands.len().is_multiple_of(2) => {
            for pair in operands.chunks(2) {
                require!(pair[0] == pair[1], "{} is no gradient for {}", pair[1], pair[0]);
            }
            (*x).clone()
        }
        (Op::Branch(branch), _) => {
            let Some(first) = branch.arms.first() else { return Err("it has no arms".into()) };
            for (position, arm) in branch.arms.iter().enumerate() {
                arm.body.takes(operands)?;
                require!(
                    arm.body.output_types().eq(first.body.output_types()),
                    "arm {position} has other outputs than arm 0"
                );
            }
            region_output(op, 0)?
        }
        (Op::If(own), _) => own.check(operands).and_then(|()| region_output(op, 0))?,
        (Op::Loop(own), _) => own.check(operands).and_then(|()| region_output(op, 0))?,
        (Op::Bind(own), [x]) => own.check(x).map(|()| (*x).clone())?,
        (Op::Fused(fused), _) => {
            fused.body.takes(operands)?;
            region_output(op, 0)?
        }
        (_, [x, rest @ ..]) if op.class() == OpClass::View => like(x, view_shape(op, x, rest)?),
        _ => return Err(wrong_count(operands.len())),
    })
}

fn view_shape(op: &Op, x: &Type, rest: &[&Type]) -> Result<Shape, String> {
    Ok(match (op, rest) {
        (Op::Reshape(shape), []) => {
            shape.check_product()?;
            // Whether a quotient leaves a rest shows when its names have values.
            let counts = [shape.elements(), x.shape.elements()];
            require!(
                counts[0] == counts[1] || counts.iter().any(Dim::has_quotient),
                "{} and {shape} have different numbers of elements",
                x.shape
            );
            shape.clone()
        }
        (Op::Permute(order), []) => {
            require!(
                order.len() == x.shape.len() && (0..order.len()).all(|axis| order.contains(&axis)),
                "{order:?} is not an order of the axes of {}",
                x.shape
            );
            order.iter().map(|&axis| &x.shape[axis]).collect()
        }
        (Op::Broadcast(shape), []) => {
            require!(
                x.shape.broadcast(shape).as_ref() == Some(shape),
                "{} does not broadcast to {shape}",
                x.shape
            );
            shape.clone()
        }
        (Op::Slice { axis, length, step, .. }, []) => {
            size_of(x, *axis)?;
            require!(*step != 0, "the step is 0");
            x.shape.with_axis(*axis, [length])
        }
        (Op::Pad { axis, before, after }, [fill]) => {
            same_dtype(x, fill)?;
            require!(fill.shape.is_empty(), "the fill is {fill}, not a scalar");
            x.shape.with_axis(*axis, [size_of(x, *axis)? + before + after])
        }
        (Op::Concat { axis }, _) => {
            size_of(x, *axis)?;
            rest.iter().try_for_each(|part| same_but_for_axis(x, part, *axis))?;
            let others: Dim = rest.iter().map(|part| &part.shape[*axis]).sum();
            x.shape.with_axis(*axis, [others + &x.shape[*axis]])
        }
        (&Op::Window { axis, size, stride, dilation }, []) => {
            require!(size > 0 && stride > 0 && dilation > 0, "a size, stride or dilation is 0");
            let span = Dim::from(size - 1) * dilation + 1;
            let windows = (size_of(x, axis)? - span).floor_div(stride) + 1;
            x.shape.with_axis(axis, [windows, size.into()])
        }
        _ => return Err(wrong_count(rest.len() + 1)),
    })
}

fn matmul(a: &Type, b: &Type) -> Result<Type, String> {
    same_dtype(a, b)?;
    combinable(ReduceOp::Sum, a)?;
    let ([a_batch @ .., rows, a_inner], [b_batch @ .., b_inner, columns]) = (&*a.shape, &*b.shape)
    else {
        return Err(format!("both need two axes or more: {} and {}", a.shape, b.shape));
    };
    require!(a_inner == b_inner, "inner sizes differ: {} and {}", a.shape, b.shape);
    let batch = Shape::from(a_batch)
        .broadcast(&b_batch.into())
        .ok_or_else(|| format!("batch sizes differ: {} and {}", a.shape, b.shape))?;
    Ok(Type::new(a.dtype, batch.iter().chain([rows, columns]).collect::<Shape>()))
}

fn region_output(region: &Op, position: usize) -> Result<Type, String> {
    let ty = match (region, region.body()) {
        (Op::If(own), _) => own.result(position),
        (Op::Loop(own), _) => own.result(position),
        (_, Some(body)) => body.output_types().nth(position).cloned(),
        (other, None) => return Err(format!("{} has no further results", other.name())),
    };
    ty.ok_or(format!("there is no output {position}"))
}

impl Dag {
    /// Checks that it can be a body whose inputs are `operands`.
    pub(super) fn takes(&self, operands: &[&Type]) -> Result<(), String> {
        require!(self.inputs().len() == operands.len(), "{}", wrong_count(operands.len()));
        for ((name, &id), given) in self.inputs().iter().zip(operands) {
            require!(self[id].ty == **given, "input {name:?} is {}, not {given}", self[id].ty);
        }
        Ok(())
    }
}

fn wrong_count(count: usize) -> String {
    format!("it does not take {count} operands")
}

fn size_of(x: &Type, axis: usize) -> Result<&Dim, String> {
    x.shape.get(axis).ok_or_else(|| format!("{} has no axis {axis}", x.shape))
}

fn same_dtype(a: &Type, b: &Type) -> Result<(), String> {
    require!(a.dtype == b.dtype, "dtypes differ: {a} and {b}");
    Ok(())
}

fn same_but_for_axis(a: &Type, b: &Type, axis: usize) -> Result<(), String> {
    same_dtype(a, b)?;
    size_of(a, axis)?;
    require!(
        a.shape.with_axis(axis, [size_of(b, axis)?]) == b.shape,
        "shapes differ in more than axis {axis}: {} and {}",
        a.shape,
        b.shape
    );
    Ok(())
}

/// Kernels would take the greatest `u64`s for indices from the end.
fn signed_or_short(indices: &Type) -> Result<(), String> {
    require!(indices.dtype != DType::U64, "an index cannot be a u64: cast it to i64");
    Ok(())
}

fn combinable(op: ReduceOp, x: &Type) -> Result<(), String> {
    require!(op.binary().accepts(x.dtype), "{op} is not defined on {}", x.dtype);
    Ok(())
}

fn broadcast(a: &Shape, b: &Shape) -> Result<Shape, String> {
    a.broadcast(b).ok_or_else(|| format!("shapes do not broadcast: {a} and {b}"))
}
