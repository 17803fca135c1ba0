//! Kernels of the user's own, and the engine's methods for adopting them.

#[cfg(feature = "wgpu")]
mod folder;
#[cfg(feature = "wgpu")]
mod manifest;
#[cfg(feature = "wgpu")]
mod scaffold;
#[cfg(feature = "wgpu")]
mod wgsl;

use std::any::Any;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use pleach_dispatch::{AdoptError, AdoptedKernel, Body, Build, Recipe};
use pleach_fusion::Pattern;
use pleach_graph::{DeviceKind, Gate, KernelId, Sizes, Tensor};
use pleach_kernel::{DeviceError, Runtime};
use pleach_runtime_cpu::{Closure, CpuCall, CpuRuntime};
use pleach_telemetry::Demand;
use xxhash_rust::xxh3::xxh3_64;

#[cfg(feature = "wgpu")]
pub use self::folder::{FolderChanges, KernelFolder};
#[cfg(feature = "wgpu")]
pub use self::manifest::ManifestError;
#[cfg(feature = "wgpu")]
pub use self::scaffold::Scaffold;
use crate::{Engine, Graph, KernelFault};

/// Room for a kernel's own grouping of operations, and for the math functions of its platform.
const DEFAULT_TOLERANCE: f64 = 8.0;

/// A kernel of your own: a pattern, and code that computes it. See [`Engine::adopt`].
///
/// ```
/// use pleach::{DType, Engine, Gate, Kernel, Pattern};
///
/// let pattern = Pattern::new(|[a, b]| a * b - a)?;
/// let kernel = Kernel::cpu("scale_less_one", pattern, |call| {
///     let (a, b) = (call.input::<f32>(0), call.input::<f32>(1));
///     for (y, (a, b)) in call.output::<f32>(0).iter_mut().zip(a.iter().zip(b)) {
///         *y = a * b - a;
///     }
/// });
/// let engine = Engine::builder().build()?;
/// let adopted = engine.adopt(kernel.gate(Gate::dtype(DType::F32)))?;
/// engine.revoke(adopted);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Kernel(Recipe);

impl Kernel {
    /// A kernel that runs `closure` on the CPU.
    pub fn cpu(
        name: &str,
        pattern: Pattern,
        closure: impl Fn(&CpuCall<'_>) + Send + Sync + 'static,
    ) -> Self {
        let closure: Arc<Closure> = Arc::new(closure);
        let build: Arc<Build> = Arc::new(move |runtime, region| {
            Ok(downcast::<CpuRuntime>(runtime)?.compile_user(Arc::clone(&closure), region))
        });
        Self::new(name, pattern, Body::Code(DeviceKind::Cpu, build))
    }

    /// A kernel that computes `pattern` by the generated kernels of `replacement`, on any device. The
    /// two must have the same types of holes and of outputs, in the same order.
    ///
    /// ```
    /// use pleach::{Engine, Kernel, Pattern, shape};
    ///
    /// let shapes = || [shape!["m", "k"], shape!["k", "n"], shape!["n", "p"]];
    /// let written = Pattern::shaped(shapes(), |[a, b, c]| [a.matmul(b).matmul(c)])?;
    /// let replacement = Pattern::shaped(shapes(), |[a, b, c]| [a.matmul(b.matmul(c))])?;
    /// let kernel = Kernel::rewrite("right first", written, replacement);
    /// // The two differ where `a` or `c` has an infinity.
    /// Engine::new()?.adopt(kernel.domain(0, -1e6..=1e6).domain(2, -1e6..=1e6))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn rewrite(name: &str, pattern: Pattern, replacement: Pattern) -> Self {
        let revision = Some(xxh3_64(replacement.to_string().as_bytes()));
        Self(Recipe { revision, ..Self::new(name, pattern, Body::Graph(replacement)).0 })
    }

    fn new(name: &str, pattern: Pattern, body: Body) -> Self {
        Self(Recipe {
            name: name.into(),
            pattern,
            gate: Gate::default(),
            strided: false,
            pinned: false,
            guarded: true,
            audit: None,
            tolerance: DEFAULT_TOLERANCE,
            domains: Vec::new(),
            tunables: Vec::new(),
            preparations: Vec::new(),
            revision: None,
            body,
        })
    }

    /// The name that it was given.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// What it computes.
    pub fn pattern(&self) -> &Pattern {
        &self.0.pattern
    }

    /// Runs only where `gate` holds of the operands, in the pattern's shapes. Gates that were given
    /// before must still hold.
    ///
    /// A kernel serves one dtype for each hole. If its pattern stands for several, the gate chooses;
    /// the default is `f32`.
    pub fn gate(self, gate: Gate) -> Self {
        let gate = gate.conditions().iter().cloned().fold(self.0.gate.clone(), Gate::and);
        Self(Recipe { gate, ..self.0 })
    }

    /// Reads transposed, sliced and broadcast inputs in place, through [`CpuCall::strides`].
    /// Otherwise the engine copies them, and counts that in the kernel's time. For CPU kernels that
    /// prepare no input.
    pub fn accept_strides(self) -> Self {
        Self(Recipe { strided: true, ..self.0 })
    }

    /// Runs only where the elements of an input are within `range`. Checks then use no others, and a
    /// run that has others goes without the kernel.
    pub fn domain(mut self, input: usize, range: RangeInclusive<f64>) -> Self {
        self.0.domains.push((input, range));
        self
    }

    /// Spares each run the test of the kernel's domains and indices. A run that breaks one then gives
    /// whatever the kernel makes of it.
    pub fn unguarded(self) -> Self {
        Self(Recipe { guarded: false, ..self.0 })
    }

    /// Allows `factor` times the error that a generated kernel may have: 8 by default.
    pub fn tolerance(self, factor: f64) -> Self {
        Self(Recipe { tolerance: factor, ..self.0 })
    }

    /// Makes each of `values` for the constant `name` a candidate of its own. WGSL sees it as a
    /// `const`, and a closure through [`CpuCall::size`].
    pub fn tunable(mut self, name: &str, values: impl IntoIterator<Item = u32>) -> Self {
        self.0.tunables.push((name.into(), values.into_iter().collect()));
        self
    }

    /// Has the kernel read `repack(tensor)` in place of an input, which must then be a constant.
    /// The result may have any dtype and shape, and is made once for each constant, not each run.
    pub fn prepare(
        mut self,
        input: usize,
        repack: impl Fn(&Tensor) -> Tensor + Send + Sync + 'static,
    ) -> Self {
        self.0.preparations.push((input, Arc::new(repack)));
        self.0.revision = None;
        self
    }

    /// Audits one live run in `runs`, besides the first two, and quarantines the kernel if it is wrong.
    /// That run waits for the judgement, and finishes on another arm if it must.
    pub fn audit(self, runs: u64) -> Self {
        Self(Recipe { audit: Some(runs), ..self.0 })
    }

    /// Wins wherever it is right, even if it is slower.
    pub fn pinned(self) -> Self {
        Self(Recipe { pinned: true, ..self.0 })
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.0.name).finish()
    }
}

fn downcast<R: Runtime>(runtime: &dyn Runtime) -> Result<&R, DeviceError> {
    let any: &dyn Any = runtime;
    any.downcast_ref().ok_or_else(|| DeviceError::Unsupported("it is for another runtime".into()))
}

/// Adopting kernels. None of these methods blocks a run.
impl Engine {
    /// Checks `kernel` against its pattern, and offers it to every program of this engine, compiled
    /// already or not. It runs in the regions where it passes a second check and is the fastest.
    /// For the plans that there are, that is settled by the time that this returns.
    pub fn adopt(&self, kernel: Kernel) -> Result<KernelId, AdoptError> {
        self.edit_kernels(|own| own.adopt(kernel.0, None))
    }

    /// Adopts `kernel` and revokes `old` in one step. If `kernel` is refused, `old` stays.
    pub fn replace(&self, old: KernelId, kernel: Kernel) -> Result<KernelId, AdoptError> {
        self.edit_kernels(|own| own.adopt(kernel.0, Some(old)))
    }

    /// Withdraws a kernel: no run that starts after this returns uses it. Gives whether it was there.
    pub fn revoke(&self, id: KernelId) -> bool {
        self.edit_kernels(|own| own.revoke(|other| other == id))
    }

    /// Revokes every kernel.
    pub fn clear_kernels(&self) {
        self.edit_kernels(|own| own.revoke(|_| true));
    }

    /// Sets whether a kernel wins wherever it is right, even if it is slower. Gives whether it is
    /// there.
    pub fn pin(&self, id: KernelId, pinned: bool) -> bool {
        self.edit_kernels(|own| own.pin(id, pinned))
    }

    /// The adopted kernels, oldest first.
    pub fn kernels(&self) -> Vec<AdoptedKernel> {
        self.dispatcher().kernels()
    }

    /// A graph in which to time a kernel: its pattern at `sizes`, and at typical ones for the other
    /// dimensions, with made-up values for the inputs that must be constants.
    #[doc(hidden)]
    pub fn example_for(
        &self,
        id: KernelId,
        sizes: &[(String, usize)],
    ) -> Result<Graph, KernelFault> {
        self.dispatcher().example_for(id, sizes)
    }

    /// A graph in which to tune for a row of demand, and its sizes for each shape that was seen.
    #[doc(hidden)]
    pub fn example_of(&self, demand: &Demand) -> Result<(Graph, Vec<Sizes>), String> {
        self.dispatcher().example_of(demand)
    }
}
