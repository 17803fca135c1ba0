//! Scatters with a thread for each update, which still give the same bits on every run.
//!
//! One way sorts the updates by target, and the first of each target combines them all in order. The
//! other adds integers atomically, in whatever order. For that, an `f32` is put in fixed point, in
//! units that suit the greatest term of its own total.

use pleach_graph::{DType, Dim, ReduceOp};
use pleach_kernel::{Extent, Form, Inst, Kernel, Pass, Role, Scatter, Slot, Store, Ty};

use crate::codegen::program::{ShaderProgram, div_ceil};
use crate::codegen::sort::Sort;
use crate::codegen::wgsl::{Point, Prepared, Shader};

/// A thread reads this many updates before it combines any, so that the reads overlap.
const UPDATES_AHEAD: u32 = 8;

/// The scratch memory of an atomic scatter.
struct Totals {
    /// Of the output.
    elements: Dim,
    copies: u32,
    /// Two words for each element of each copy.
    sums: Slot,
    /// For floats, the bits of the size of each element's greatest term.
    greatest: Option<Slot>,
}

pub(super) fn adds_integers_or_f32(kernel: &Kernel) -> bool {
    kernel.as_scatter().is_some_and(|scatter| scatter.combine == Some(ReduceOp::Sum))
        && (kernel.outputs[0].dtype.is_integer() || kernel.outputs[0].dtype == DType::F32)
}

pub(super) fn append_sorted(program: &mut ShaderProgram, prepared: &Prepared) {
    let (kernel, scatter) = (&prepared.kernel, scatter(prepared));
    let (serial, count) = (kernel.axes_of(Role::Serial), kernel.extent(Role::Serial));
    let (bytes, ty) = (&count * 8, kernel.body.ty(scatter.update));
    let order = program.add_scratch(bytes.clone());
    let sort = Sort {
        key: scatter.target,
        axes: [Default::default(), serial],
        wanted: count.clone(),
        output: order,
    };
    sort.append(program, prepared, u32::MAX);

    for_each_update(program, prepared, |shader, row, nth| {
        let end = shader.dim(&count);
        // The point of the update at a place in the order, and its target.
        let find = |shader: &mut Shader, place: &str| {
            let turn = shader.read(order, &bytes, 2, &format!("min({place}, {end} - 1u)"));
            let point = [shader.locate(row, serial, &format!("{turn}.x"), 1)];
            (shader.evaluate(&point, scatter.target).remove(0), point)
        };
        let (target, mut point) = find(shader, nth);
        // The last update of a target replaces it, or the first combines them all.
        let neighbour = format!("{nth} {} 1u", if scatter.combine.is_some() { '-' } else { '+' });
        let (other, _) = find(shader, &neighbour);
        shader.open(&format!("if {neighbour} >= {end} || {other} != {target}"));
        if let Some(op) = scatter.combine {
            let total = shader.start(op, ty);
            let first = shader.open_range([nth, &end], UPDATES_AHEAD, &count);
            let ahead = Vec::from_iter((0..UPDATES_AHEAD).map(|offset| {
                let (own, later) = find(shader, &format!("{first} + {offset}u"));
                let is_other = format!("{first} + {offset}u >= {end} || {own} != {target}");
                (is_other, shader.evaluate_terms(&later, scatter.update).remove(0))
            }));
            for (is_other, update) in ahead {
                shader.line(&format!("if {is_other} {{ break; }}"));
                shader.update(&total, &update);
            }
            shader.close();
            shader.give(&mut point[0], scatter.update, &total.value);
            shader.give(&mut point[0], scatter.target, &target);
        }
        shader.store(&point, &kernel.stores);
        shader.close();
    });
}

pub(super) fn append_atomic(program: &mut ShaderProgram, prepared: &Prepared, copies: u32) {
    let (kernel, scatter) = (&prepared.kernel, scatter(prepared));
    let (elements, ty) = (kernel.outputs[0].elements.clone(), kernel.body.ty(scatter.update));
    let sums = program.add_scratch(&elements * i64::from(8 * copies));
    let greatest = (ty == Ty::F32).then(|| program.add_scratch(&elements * 4));
    let totals = Totals { elements, copies, sums, greatest };
    // The element that an update is for, and its term.
    let update = |shader: &mut Shader, row: &Point, nth: &str| {
        let point = [shader.locate(row, kernel.axes_of(Role::Serial), nth, 1)];
        let [target, term] =
            [scatter.target, scatter.update].map(|value| shader.evaluate(&point, value).remove(0));
        let width = shader.dim(&kernel.extent(Role::Parallel).at_least(1));
        (shader.snapshot(&format!("u32({target}) * {width} + task % {width}")), term)
    };
    for_each(program, prepared, &(&totals.elements * i64::from(copies)), |shader| {
        totals.clear(shader)
    });
    if let Some(greatest) = greatest {
        for_each_update(program, prepared, |shader, row, nth| {
            let (element, term) = update(shader, row, nth);
            // Only its exponent counts, and whether it is a NaN. So few terms need to write.
            let size = shader.snapshot(&format!("bitcast<u32>({term}) & 0x7fffffffu"));
            let size = shader.snapshot(&format!(
                "select({size} & 0x7f800000u, 0x7fc00000u, {size} > 0x7f800000u)"
            ));
            let so_far = shader.read(greatest, &(&totals.elements * 4), 1, &element);
            shader.open(&format!("if {size} > {so_far}"));
            shader.update_word(greatest, &(&totals.elements * 4), "Max", &element, &size);
            shader.close();
        });
    }
    for_each_update(program, prepared, |shader, row, nth| {
        let (element, term) = update(shader, row, nth);
        totals.add(shader, &element, ty, &term);
    });
    totals.append_last(program, prepared, ty);
}

fn scatter(prepared: &Prepared) -> Scatter {
    prepared.kernel.as_scatter().expect("the schedule suits the kernel")
}

/// Adds a pass with a thread for each `task` below `count`.
fn for_each(
    program: &mut ShaderProgram,
    prepared: &Prepared,
    count: &Dim,
    emit: impl FnOnce(&mut Shader),
) {
    let threads = prepared.caps.threads();
    program.passes.push(Shader::write_pass(prepared, threads, |shader| {
        let end = shader.dim(count);
        shader.line(&format!("let task = group * {threads}u + thread;"));
        shader.open(&format!("if task < {end}"));
        emit(shader);
        shader.close();
        div_ceil(count, threads)
    }));
}

/// Adds a pass with a thread for each column of each update. `emit` is given a point in that column,
/// and the number of the update.
fn for_each_update(
    program: &mut ShaderProgram,
    prepared: &Prepared,
    emit: impl FnOnce(&mut Shader, &Point, &str),
) {
    let kernel = &prepared.kernel;
    let counts = [Role::Parallel, Role::Serial].map(|role| kernel.extent(role));
    let has_elements = kernel.outputs[0].elements.at_most(1);
    for_each(program, prepared, &(&counts[0] * &counts[1] * has_elements), |shader| {
        let digits = shader.digits("task", &counts);
        let row =
            shader.locate(&Point::origin(kernel), kernel.axes_of(Role::Parallel), &digits[0], 1);
        emit(shader, &row, &digits[1]);
    });
}

impl Totals {
    fn sum_bytes(&self) -> Dim {
        &self.elements * i64::from(8 * self.copies)
    }

    fn read_greatest(&self, shader: &mut Shader, element: &str) -> Option<String> {
        self.greatest.map(|slot| shader.read(slot, &(&self.elements * 4), 1, element))
    }

    fn clear(&self, shader: &mut Shader) {
        let (zeros, elements) = (["0u".to_owned(), "0u".to_owned()], shader.dim(&self.elements));
        let write = shader.write(self.sums, &self.sum_bytes(), "task", &zeros);
        shader.line(&write);
        if let Some(greatest) = self.greatest {
            let write = shader.write(greatest, &(&self.elements * 4), "task", &zeros[..1]);
            shader.line(&format!("if task < {elements} {{ {write} }}"));
        }
    }

    /// The high word needs an addition only if the term is wide, or the low word wraps.
    fn add(&self, shader: &mut Shader, element: &str, ty: Ty, term: &str) {
        let words = match self.read_greatest(shader, element) {
            Some(greatest) => shader.call("fixed", "of_f32", &[term, &greatest]),
            None if ty == Ty::I64 => term.to_owned(),
            None => format!("vec2({}, 0u)", shader.words(ty, term)[0]),
        };
        let (words, elements) = (shader.snapshot(&words), shader.dim(&self.elements));
        let at =
            shader.snapshot(&format!("2u * (group % {}u * {elements} + {element})", self.copies));
        let before =
            shader.update_word(self.sums, &self.sum_bytes(), "Add", &at, &format!("{words}.x"));
        let high = shader.snapshot(&format!("{words}.y + u32({before} + {words}.x < {before})"));
        shader.open(&format!("if {high} != 0u"));
        shader.update_word(self.sums, &self.sum_bytes(), "Add", &format!("{at} + 1u"), &high);
        shader.close();
    }

    /// Adds the pass that adds each total to the output of `whole`.
    fn append_last(&self, program: &mut ShaderProgram, whole: &Prepared, ty: Ty) {
        let mut kernel =
            Kernel::empty(vec![Extent { size: self.elements.clone(), role: Role::Parallel }]);
        let (index, value) =
            (kernel.flat_index_over(&[Role::Parallel]), kernel.body.push(Inst::Product(ty)));
        kernel.stores.push(Store { output: 0, index, value, combine: Some(ReduceOp::Sum) });
        (kernel.form, kernel.outputs) = (Form::Serial, whole.kernel.outputs[..1].to_vec());
        let last = Prepared::new(
            Pass { outputs: whole.outputs[..1].to_vec(), ..kernel.into() },
            whole.caps,
        );
        for_each(program, &last, &self.elements, |shader| {
            let (sum, elements) = (shader.variable("vec2(0u)"), shader.dim(&self.elements));
            let copy = shader.open_loop(i64::from(self.copies), 1);
            let part = shader.read(
                self.sums,
                &self.sum_bytes(),
                2,
                &format!("{copy} * {elements} + task"),
            );
            shader.line(&format!("{sum} = {};", shader.call("i64", "add", &[&sum, &part])));
            shader.close();
            let greatest = self.read_greatest(shader, "task");
            let total = match &greatest {
                Some(greatest) => shader.call("fixed", "to_f32", &[&sum, greatest]),
                None if ty == Ty::I64 => sum,
                None => shader.of_words(ty, &[format!("{sum}.x")]),
            };
            let mut point = shader.locate(
                &Point::origin(&last.kernel),
                last.kernel.axes_of(Role::Parallel),
                "task",
                1,
            );
            shader.give(&mut point, value, &total);
            // An element that nothing is added to keeps its bits.
            let is_changed = greatest.map(|greatest| format!("{greatest} != 0u"));
            shader.when(&[&is_changed], |shader| shader.store(&[point], &last.kernel.stores));
        });
    }
}
