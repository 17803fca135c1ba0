//! The schedules that are offered for a kernel, and the generator that builds each.

use pleach_graph::Sizes;
use pleach_kernel::{DeviceError, Form, Kernel, ProductTypes, Role, Schedule, Variation};

use crate::launch::Launcher;
use crate::machine::Machine;
use crate::map_reduce;
use crate::tiles::contraction::{self, Extents, small};
use crate::tiles::serial::{fourier, scatter, sort};
use crate::tiles::{attention, narrow};

/// How many of a map-reduce's schedules are offered beside the many that an `f32` product has.
const MAX_MAP_REDUCES: usize = 3;

/// The parameters of a [`Schedule`] of this runtime.
#[derive(Clone)]
enum Parameters {
    /// A loop nest. A product then runs as a sum of products.
    MapReduce(map_reduce::LoopPlan),
    Product(contraction::Recipe),
    Narrow(narrow::Recipe),
    /// A batch of small matrices.
    Small,
    Attention(attention::Recipe),
    Sort,
    Fourier,
    /// A scatter that adds, with totals for each thread.
    Totals,
}

impl From<Parameters> for Schedule {
    fn from(parameters: Parameters) -> Self {
        let (group, details) = match &parameters {
            Parameters::MapReduce(plan) => plan.label(),
            Parameters::Product(recipe) => recipe.label(),
            Parameters::Narrow(recipe) => recipe.label(),
            Parameters::Small => ("contraction/small".into(), String::new()),
            Parameters::Attention(recipe) => recipe.label(),
            Parameters::Sort => ("sort".into(), String::new()),
            Parameters::Fourier => ("fourier".into(), String::new()),
            Parameters::Totals => ("scatter/totals".into(), String::new()),
        };
        Self::new(format!("{group}{details}"), group, parameters)
    }
}

/// See [`Runtime::schedules`](pleach_kernel::Runtime::schedules).
pub(crate) fn offer(
    machine: &Machine,
    kernel: &Kernel,
    sizes: &Sizes,
) -> Result<Vec<Schedule>, DeviceError> {
    let (narrow, is_likely) = narrow::Recipe::ranked(machine, kernel, sizes)?;
    let kernel = &*kernel.for_tiles(&contraction::tiles());
    let mut offered = match kernel.form {
        Form::Contraction { .. } => for_product(machine, kernel, sizes)?,
        Form::Attention { .. } => {
            let recipes = attention::recipes(machine, kernel, sizes)?;
            recipes.into_iter().map(Parameters::Attention).collect()
        }
        Form::MapReduce | Form::Serial => {
            let plans = map_reduce::plans(machine, kernel, sizes);
            let mut offered = Vec::from_iter(plans.into_iter().map(Parameters::MapReduce));
            if let Some(is_likely) = scatter::may_win(machine, kernel, sizes) {
                offered.insert(usize::from(!is_likely), Parameters::Totals);
            }
            offered
        }
        Form::Sort { .. } => vec![Parameters::Sort],
        Form::Fourier { .. } => vec![Parameters::Fourier],
    };
    let at = if is_likely { 0 } else { offered.len() };
    offered.splice(at..at, narrow.into_iter().map(Parameters::Narrow));
    Ok(offered.into_iter().map(Schedule::from).collect())
}

fn for_product(
    machine: &Machine,
    kernel: &Kernel,
    sizes: &Sizes,
) -> Result<Vec<Parameters>, DeviceError> {
    let extents = Extents::at(&Extents::of(kernel, [Role::Row, Role::Column]), sizes)?;
    let recipes = contraction::Recipe::ranked(machine, kernel, extents);
    let mut offered: Vec<_> = recipes.iter().copied().map(Parameters::Product).collect();
    if let Some(is_likely) = small::may_win(kernel, extents) {
        offered.insert(if is_likely { 0 } else { offered.len() }, Parameters::Small);
    }
    // Whether a map-reduce is likely to win, if it may, and how many to offer.
    let (is_likely, most) = if kernel.product_types() == Some(ProductTypes::F64) {
        (Some(false), usize::MAX)
    } else {
        let mut verdicts =
            recipes.iter().map(|recipe| recipe.yields_to_a_map_reduce(kernel, extents));
        let best = verdicts.next().flatten();
        (best.or_else(|| verdicts.flatten().next().map(|_| false)), MAX_MAP_REDUCES)
    };
    if let (Some(is_likely), Some(sum)) = (is_likely, kernel.as_sum_of_products()) {
        let plans = map_reduce::plans(machine, &sum, sizes).into_iter().take(most);
        let at = if is_likely { 0 } else { offered.len() };
        offered.splice(at..at, plans.map(Parameters::MapReduce));
    }
    Ok(offered)
}

/// See [`Runtime::variations`](pleach_kernel::Runtime::variations).
pub(crate) fn vary(machine: &Machine, kernel: &Kernel, offered: &Schedule) -> Vec<Variation> {
    let kernel = &*kernel.for_tiles(&contraction::tiles());
    let variation = |numbers, own: Parameters| Variation { schedule: own.into(), numbers };
    match offered.parameters() {
        Ok(Parameters::MapReduce(plan)) => {
            let others = plan.variations(kernel.as_sum_of_products().as_ref().unwrap_or(kernel));
            let plans = [plan.clone()].into_iter().chain(others);
            plans.map(|plan| variation(plan.numbers(), Parameters::MapReduce(plan))).collect()
        }
        Ok(&Parameters::Product(recipe)) => {
            let numbers =
                |own: contraction::Recipe| vec![own.micro.height as u32, own.slice as u32];
            let recipes = [recipe].into_iter().chain(recipe.variations(machine));
            recipes.map(|own| variation(numbers(own), Parameters::Product(own))).collect()
        }
        _ => Vec::new(),
    }
}

/// See [`Runtime::compile`](pleach_kernel::Runtime::compile).
pub(crate) fn compile(
    machine: &Machine,
    kernel: &Kernel,
    schedule: &Schedule,
) -> Result<Box<dyn Launcher>, DeviceError> {
    let (whole, kernel) = (kernel, &*kernel.for_tiles(&contraction::tiles()));
    match kernel.form {
        Form::Sort { key } => return sort::compile(machine, kernel, key),
        _ if schedule.generic => return map_reduce::compile_generic(machine, kernel),
        Form::Fourier { parts } => return fourier::compile(machine, kernel, parts),
        _ => {}
    }
    match schedule.parameters()? {
        Parameters::MapReduce(plan) => map_reduce::compile(machine, kernel, plan),
        Parameters::Product(recipe) => contraction::compile(machine, kernel, *recipe),
        Parameters::Narrow(recipe) => narrow::compile(machine, whole, *recipe),
        Parameters::Small => small::compile(machine, kernel),
        Parameters::Attention(recipe) => attention::compile(machine, kernel, *recipe),
        Parameters::Totals => scatter::compile(machine, kernel),
        Parameters::Sort | Parameters::Fourier => Err(schedule.misfit()),
    }
}
