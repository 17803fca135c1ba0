//! How threads and memory meet the matrix units.
//!
//! A *fragment* is a square matrix that one subgroup holds. Threads cannot reach its elements, so it
//! is loaded from workgroup memory and stored there: operands in `halves`, and sums in `pool`.
//!
//! Where the driver may pick the size of a subgroup, a workgroup has the threads for the largest, and
//! work is shared out for the smallest. Subgroups that are then left over only fetch operands, and
//! lanes that are left over repeat others, but store no result.

use crate::codegen::MatrixUnits;
use crate::codegen::wgsl::{Shader, emit};

impl MatrixUnits {
    /// The threads of a workgroup that has at least so many subgroups.
    pub fn threads(self, subgroups: u32) -> u32 {
        subgroups * self.most_lanes
    }

    /// The type of a fragment of `scalar`s in the `role` `A`, `B` or `C`.
    pub fn fragment(self, scalar: &str, role: &str) -> String {
        format!("coop_mat{0}x{0}<{scalar}, {role}>", self.side)
    }

    /// A fragment of zeros to add products to.
    pub fn no_sums(self) -> String {
        self.fragment("f32", "C") + "()"
    }

    /// The operands that tell a load or a store where a fragment is. Both numbers count quads.
    pub(super) fn place(self, array: &str, at: &str, stride: u32) -> String {
        match self.takes_quads {
            true => format!("&{array}[{at}], {stride}u"),
            false => format!("&{array}[4u * {at}], {}u", 4 * stride),
        }
    }

    /// Declares `halves` and `pool` with so many quads, and functions that get and put one.
    pub fn declare_memory(self, shader: &mut Shader, halves: u32, pool: u32) {
        shader.use_matrix_units();
        for (name, scalar, quads) in [("halves", "f16", halves), ("pool", "f32", pool)] {
            let quad = format!("vec4<{scalar}>");
            let (array, get, put) = if self.takes_quads {
                (format!("{quad}, {quads}"), format!("{name}[at]"), format!("{name}[at] = quad;"))
            } else {
                let places = [0, 1, 2, 3].map(|lane| format!("{name}[4u * at + {lane}u]"));
                let puts = (0..).zip(&places).map(|(lane, at)| format!("{at} = quad[{lane}]; "));
                (format!("{scalar}, {}", 4 * quads), places.join(", "), puts.collect())
            };
            shader.declare(&format!(
                "var<workgroup> {name}: array<{array}>;\n\
                 fn {name}_get(at: u32) -> {quad} {{ return {quad}({get}); }}\n\
                 fn {name}_put(at: u32, quad: {quad}) {{ {put} }}"
            ));
        }
    }
}

/// A thread's place among the subgroups that multiply.
#[derive(Clone)]
pub(crate) struct Seat {
    pub units: MatrixUnits,
    pub subgroup: String,
    pub lane: String,
    /// The conditions on which its subgroup has something to multiply.
    pub is_working: Vec<String>,
    /// If lanes may be left over, the condition that this is not one of them.
    pub is_needed: Option<String>,
}

impl Seat {
    pub fn new(shader: &mut Shader, units: MatrixUnits, subgroups: u32) -> Self {
        let may_be_left_over = units.lanes < units.most_lanes;
        let [(subgroup, is_working), (lane, is_needed)] =
            [("subgroup_id", subgroups), ("subgroup_invocation_id", units.lanes)].map(|(id, n)| {
                match may_be_left_over {
                    true => (shader.bind(format!("{id} % {n}u")), Some(format!("({id} < {n}u)"))),
                    false => (id.to_owned(), None),
                }
            });
        Self { units, subgroup, lane, is_working: Vec::from_iter(is_working), is_needed }
    }

    /// Writes `body` for the subgroups that are working.
    pub fn work(&self, shader: &mut Shader, body: impl FnOnce(&mut Shader)) {
        if self.is_working.is_empty() {
            return body(shader);
        }
        subgroup_if(shader, &self.is_working.join(" & "), body);
    }
}

/// Writes `body` to run where `condition` holds, which is the same for a whole subgroup. That takes a
/// loop that runs once, because naga refuses fragments in such an `if`.
pub(crate) fn subgroup_if(shader: &mut Shader, condition: &str, body: impl FnOnce(&mut Shader)) {
    shader.open("loop");
    emit!(shader, "if !({condition}) {{ break; }}");
    body(shader);
    shader.line("break;");
    shader.close();
}

/// Opens a loop that runs once. NVIDIA's compiler unrolls the innermost loop around a product eight
/// times, which makes it five times as slow to build and no faster to run.
pub(crate) fn open_once(shader: &mut Shader) {
    shader.open_loop(1, 1);
}

/// Makes what a subgroup's threads wrote to workgroup memory visible to one another. On a software
/// adapter they are the lanes of one vector, and lavapipe takes this barrier for the workgroup's.
pub(crate) fn synchronize(shader: &mut Shader) {
    if !shader.prepared.caps.software {
        shader.line("subgroupBarrier();");
    }
}

/// A subgroup's own part of `pool`, to which it spills sums so that threads can reach their elements.
#[derive(Clone, Copy)]
pub(crate) struct Spill {
    pub rows: u32,
    pub columns: u32,
    /// The quads between lines. Two keep the stores of a fragment in different banks.
    pub padding: u32,
}

impl Spill {
    pub fn quads(&self) -> u32 {
        self.rows * self.line_quads()
    }

    fn line_quads(&self) -> u32 {
        self.columns / 4 + self.padding
    }

    /// The position of the quad at these offsets.
    pub fn position(&self, shader: &mut Shader, seat: &Seat, row: &str, column: &str) -> String {
        let (subgroup, quads, line) = (&seat.subgroup, self.quads(), self.line_quads());
        shader.bind(format!("{subgroup} * {quads}u + ({row}) * {line}u + ({column}) / 4u"))
    }

    /// Puts `sums` at this row and column, counted in fragments.
    pub fn put(&self, shader: &mut Shader, seat: &Seat, at: [u32; 2], sums: &str) {
        let (place, sums) = (self.place(shader, seat, at), shader.snapshot(sums));
        emit!(shader, "coopStoreT({sums}, {place});");
    }

    /// The sums at this row and column, counted in fragments.
    pub fn take(&self, shader: &mut Shader, seat: &Seat, at: [u32; 2]) -> String {
        format!("coopLoadT<{}>({})", seat.units.fragment("f32", "C"), self.place(shader, seat, at))
    }

    fn place(&self, shader: &mut Shader, seat: &Seat, at: [u32; 2]) -> String {
        let [row, column] = at.map(|at| format!("{}u", at * seat.units.side));
        seat.units.place("pool", &self.position(shader, seat, &row, &column), self.line_quads())
    }
}
