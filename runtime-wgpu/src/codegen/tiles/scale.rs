//! `f32` products on matrix units that take only `f16`.
//!
//! Each operand is scaled by a power of two that suits the workgroup's panels, and written as
//! `high + low / 2048`. Three products of those planes keep the precision of `f32`.
//!
//! They do not keep its range. A scaled element below 2^-13 is *tiny*: it is off by up to 2^-36,
//! however small it is. That is lost in the rounding of a sum whose terms are large enough, and a
//! result that reaches a *threshold* proves that they are. A *range guard* sees to the other results.

use crate::codegen::wgsl::{Shader, emit};

/// What the low plane is multiplied by.
pub(crate) const LOW_WEIGHT: &str = "0x1p-11f";

/// The error of a tiny element, over that of one rounding in `f32`.
pub(crate) const TINY_ERROR: &str = "0x1p-12f";

/// The greatest of a `u32` over the workgroup.
pub(crate) struct Greatest(String);

impl Greatest {
    pub const MEMORY_BYTES: u32 = 16;

    pub fn new(shader: &mut Shader) -> Self {
        let name = shader.name("greatest");
        shader.declare(&format!("var<workgroup> {name}: atomic<u32>;"));
        emit!(shader, "if thread == 0u {{ atomicStore(&{name}, 0u); }}");
        Self(name)
    }

    /// Has every thread contribute its own value to each of `offers`.
    pub fn share(shader: &mut Shader, offers: &[(&Self, String)]) {
        shader.line("workgroupBarrier();");
        for (Self(name), own) in offers {
            let greatest = shader.snapshot(&format!("subgroupMax({own})"));
            emit!(shader, "if subgroup_invocation_id == 0u {{ atomicMax(&{name}, {greatest}); }}");
        }
        shader.line("workgroupBarrier();");
    }

    pub fn load(&self) -> String {
        format!("atomicLoad(&{})", self.0)
    }
}

/// The power of two by which a workgroup scales an operand.
pub(crate) struct Scale {
    pub exponent: String,
    pub factor: String,
    /// The greatest magnitude that this thread has seen, and that any has shared.
    own: String,
    shared: Greatest,
}

impl Scale {
    pub fn new(shader: &mut Shader) -> Self {
        let [exponent, factor, own] = ["0i", "1f", "0f"].map(|initial| shader.variable(initial));
        Self { exponent, factor, own, shared: Greatest::new(shader) }
    }

    pub fn observe(&self, shader: &mut Shader, quad: &str) {
        emit!(shader, "{0} = max({0}, split_greatest({quad}));", self.own);
    }

    /// What this thread has seen, to [share](Greatest::share).
    pub fn offer(&self) -> (&Greatest, String) {
        (&self.shared, format!("bitcast<u32>({})", self.own))
    }

    /// Suits `scales` to what all threads have seen.
    pub fn guess(shader: &mut Shader, scales: [&Self; 2]) {
        Greatest::share(shader, &scales.map(Self::offer));
        scales.iter().for_each(|scale| scale.adjust(shader));
    }

    /// The magnitude that was shared, scaled.
    pub fn greatest(&self) -> String {
        format!("(bitcast<f32>({}) * {})", self.shared.load(), self.factor)
    }

    /// Suits it to the magnitude that was shared.
    pub fn adjust(&self, shader: &mut Shader) {
        let Self { exponent, factor, .. } = self;
        emit!(shader, "{exponent} = {};", self.wanted());
        emit!(shader, "{factor} = power_of_two({exponent});");
    }

    /// Whether the magnitude that was shared neither overflows nor wastes much of the range.
    pub fn fits(&self) -> String {
        format!("(abs({} - {}) <= 5i)", self.wanted(), self.exponent)
    }

    fn wanted(&self) -> String {
        format!("split_exponent(bitcast<f32>({}))", self.shared.load())
    }
}
