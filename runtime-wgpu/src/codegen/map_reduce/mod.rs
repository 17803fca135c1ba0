//! Schedules for map-reduces and serial kernels.
//!
//! A schedule suits any kernel of its form: a number that does not fit, such as lanes that do not
//! divide an axis, is lowered until it does. Its numbers are powers of two, but for a window's places.
//!
//! Its name is its family and those numbers, such as `row/along256/lanes4/unroll4`, without any that is 1.
//!
//! | family | its numbers |
//! | --- | --- |
//! | [`map`], `transpose` | a thread computes `lanes` neighbours in each of `rows` rows, in workgroups `width` threads wide |
//! | `row` | `along` threads share a row; `/memory` combines without subgroups. See [`reduce`] |
//! | `column` | the same, with neighbouring threads on neighbouring columns |
//! | `split-row`, `split-column` | `chunks` workgroups write partial results, and a second pass combines them |
//! | [`window`] | a thread computes `lanes` channels at each of several `places` |
//! | [`scan`] | a long row is cut into `chunks` |
//! | `scatter` | the targets are shared among `owners` threads. See [`serial`] |
//! | `sorted-scatter`, `atomic-scatter` | the second adds into `copies` of the totals. See [`scatter`] |
//! | `fourier` | a map for each factor of the length |
//! | `generic` | one thread for each result |

mod choose;
mod map;
mod reduce;
mod scan;
mod scatter;
mod serial;
mod traffic;
mod variations;
mod window;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Axis, AxisSet, Form, Kernel, MultiPass, Role, Schedule, Slot, Stores};

pub(crate) use self::choose::within_one_workgroup;
pub(crate) use self::map::Map;
use self::reduce::Chunks;
pub(crate) use self::reduce::Reduce;
pub(crate) use self::scan::Scan;
pub(crate) use self::variations::variations;
use self::window::Slide;
pub(crate) use self::window::Window;
use super::capabilities::Capabilities;
use super::program::{ShaderPass, ShaderProgram};
use super::wgsl::{Prepared, Shader};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MapReduce {
    Map(Map),
    Reduce(Reduce),
    /// A reduction cut across so many workgroups.
    Split(Reduce, u32),
    Window(Window),
    Scan(Scan),
    /// A serial kernel whose targets are shared out among so many threads.
    Scatter(u32),
    /// A scatter whose updates are first sorted by target.
    SortedScatter,
    /// A scatter that adds atomically, into so many copies of its totals.
    AtomicScatter(u32),
}

pub(super) fn schedules(kernel: &Kernel, sizes: &Sizes, caps: &Capabilities) -> Vec<Schedule> {
    choose::candidates(kernel, sizes, caps).into_iter().map(Schedule::from).collect()
}

/// The generic schedule has one thread for each parallel position.
pub(super) fn generate(
    kernel: &Kernel,
    schedule: &Schedule,
    caps: &Capabilities,
) -> Option<ShaderProgram> {
    let kernel = as_map_reduce(kernel)?;
    let plain = Reduce::plain(caps.threads());
    let plain = [MapReduce::Map(Map::PLAIN), MapReduce::Reduce(plain), MapReduce::Scatter(1)];
    let wanted = if schedule.generic { &plain[..] } else { &[*schedule.parameters().ok()?] };
    let (suited, mut program) = (wanted.iter().find(|own| own.suits(&kernel))?, Default::default());
    suited.append(&mut program, &Prepared::new(kernel, caps));
    Some(program)
}

/// The program of the plain map-reduces that `kernel` comes to.
pub(super) fn in_passes(kernel: &Kernel, caps: &Capabilities) -> ShaderProgram {
    let whole = Prepared::new(kernel.clone(), caps);
    in_parts(&whole, Some(kernel.as_map_reduces()), |_| unreachable!("no plain pass is chunked"))
}

/// The program of one `pass` over `whole`, or else that of its `split` form.
pub(super) fn in_parts(
    whole: &Prepared,
    split: Option<MultiPass>,
    pass: impl Fn(&Prepared) -> ShaderPass,
) -> ShaderProgram {
    let Some(split) = split else { return pass(whole).into() };
    let mut program = ShaderProgram::default();
    append_passes(&mut program, whole, split, pass);
    program
}

/// Adds the passes of `split`, which stands for `whole`. Those that are chunked are made by `chunked`,
/// and the others get the most promising schedule.
fn append_passes(
    program: &mut ShaderProgram,
    whole: &Prepared,
    split: MultiPass,
    mut chunked: impl FnMut(&Prepared) -> ShaderPass,
) {
    let caps = whole.caps;
    let scratch = Vec::from_iter(split.scratch.iter().map(|own| program.add_scratch(own.bytes())));
    for mut pass in split.passes {
        for slot in pass.inputs.iter_mut().chain(&mut pass.outputs) {
            *slot = match *slot {
                Slot::Input(input) => whole.inputs[input],
                Slot::Output(output) => whole.outputs[output],
                Slot::Scratch(array) => scratch[array],
            };
        }
        if pass.chunked {
            program.passes.push(chunked(&Prepared::new(pass, caps)));
        } else {
            let best = choose::candidates(&pass.kernel, &Sizes::default(), caps)[0];
            best.append(program, &Prepared::new(pass, caps));
        }
    }
}

/// `kernel` as a map-reduce or a serial kernel, which attention cannot be.
pub(super) fn as_map_reduce(kernel: &Kernel) -> Option<Kernel> {
    match kernel.form {
        Form::MapReduce | Form::Serial => Some(kernel.clone()),
        _ => kernel.as_sum_of_products(),
    }
}

impl From<MapReduce> for Schedule {
    /// The label is its family and those of its numbers that are not 1.
    fn from(own: MapReduce) -> Self {
        let (family, numbers) = match own {
            MapReduce::Map(Map { lanes, rows, width, repeats }) => (
                if width > 1 { "transpose" } else { "map" },
                vec![("lanes", lanes), ("rows", rows), ("width", width), ("repeats", repeats)],
            ),
            MapReduce::Reduce(reduce) => {
                (if reduce.columns { "column" } else { "row" }, reduce.numbers(1))
            }
            MapReduce::Split(reduce, chunks) => {
                (if reduce.columns { "split-column" } else { "split-row" }, reduce.numbers(chunks))
            }
            MapReduce::Window(Window { lanes, places }) => {
                ("window", vec![("lanes", lanes), ("places", places)])
            }
            MapReduce::Scan(Scan { along, lanes, chunks }) => {
                ("scan", vec![("along", along), ("lanes", lanes), ("chunks", chunks)])
            }
            MapReduce::Scatter(owners) => ("scatter", vec![("owners", owners)]),
            MapReduce::SortedScatter => ("sorted-scatter", Vec::new()),
            MapReduce::AtomicScatter(copies) => ("atomic-scatter", vec![("copies", copies)]),
        };
        let mut name = family.to_owned();
        for (key, number) in numbers.into_iter().filter(|&(_, number)| number != 1) {
            name += &format!("/{key}{number}");
        }
        if matches!(own, MapReduce::Reduce(it) | MapReduce::Split(it, _) if !it.shuffles) {
            name += "/memory";
        }
        Self::new(name, family, own)
    }
}

impl MapReduce {
    fn suits(self, kernel: &Kernel) -> bool {
        let has = |role| !kernel.axes_of(role).is_empty();
        match self {
            Self::Map(_) => !has(Role::Reduced) && !has(Role::Serial),
            Self::Reduce(_) | Self::Split(..) => has(Role::Reduced),
            Self::Window(_) => Slide::of(kernel).is_some(),
            Self::Scan(_) => has(Role::Serial) && scan::running(kernel).is_some(),
            Self::Scatter(owners) => {
                has(Role::Serial) && (owners == 1 || kernel.as_scatter().is_some())
            }
            Self::SortedScatter => kernel.as_scatter().is_some(),
            Self::AtomicScatter(_) => scatter::adds_integers_or_f32(kernel),
        }
    }

    fn append(self, program: &mut ShaderProgram, prepared: &Prepared) {
        let threads = match self {
            Self::Reduce(reduce) | Self::Split(reduce, _) => reduce.along * reduce.across,
            _ => prepared.caps.threads(),
        };
        match self {
            Self::Scan(scan) => scan.append(program, prepared),
            Self::SortedScatter => scatter::append_sorted(program, prepared),
            Self::AtomicScatter(copies) => scatter::append_atomic(program, prepared, copies),
            Self::Split(reduce, count) => {
                let split = prepared.kernel.split_reduction(&i64::from(count).into(), Stores::Late);
                let axis = Axis(prepared.kernel.axes.len());
                // Before a last map, passes go in alternate directions, so that each starts on what
                // the cache still holds.
                let mut stages = split.passes.iter().filter(|pass| pass.chunked).count();
                let has_map = split.passes.len() > 2 * stages;
                append_passes(program, prepared, split, |pass| {
                    let chunks = Chunks { axis, count, backwards: has_map && stages % 2 == 1 };
                    stages -= 1;
                    Shader::write_pass(pass, threads, |shader| reduce.emit(shader, Some(chunks)))
                });
            }
            _ => program.passes.push(Shader::write_pass(prepared, threads, |it| self.emit(it))),
        }
    }

    /// Writes a schedule of a single pass, and gives its workgroups.
    pub(super) fn emit(self, shader: &mut Shader) -> Dim {
        match self {
            Self::Map(map) => map.emit(shader),
            Self::Reduce(reduce) => reduce.emit(shader, None),
            Self::Window(window) => window.emit(shader),
            Self::Scatter(owners) => serial::emit(shader, owners),
            _ => unreachable!("{self:?} takes several passes"),
        }
    }
}

/// The most lanes, up to `wanted`, that divide the innermost of `axes`.
fn fit_lanes(kernel: &Kernel, axes: AxisSet, wanted: u32) -> u32 {
    let Some(inner) = axes.iter().next_back() else { return 1 };
    let mut powers = (0..=wanted.ilog2()).rev().map(|exponent| 1_u32 << exponent);
    powers.find(|&lanes| kernel.axes[inner.0].size.is_multiple_of(lanes.into())).unwrap_or(1)
}
