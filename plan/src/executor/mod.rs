//! Running a plan. Each run borrows a [`Workspace`] from a pool, so runs never wait for one another.

mod budget;
mod launches;
mod relay;
mod run;
mod workspace;

use std::sync::Arc;

use parking_lot::Mutex;
use pleach_telemetry::recording::PlanCounter;

pub use self::budget::Budget;
use self::budget::{Pool, Share};
pub use self::relay::Relay;
pub use self::run::{Issue, Run, Seen, Watcher};
pub use self::workspace::Workspace;
use crate::{Plan, RunError};

/// How many workspaces a pool keeps. More runs than this at once make and drop their own.
const KEPT_WORKSPACES: usize = 64;

/// Runs one plan, on any number of threads at once.
pub struct Executor {
    plan: Arc<Plan>,
    counter: PlanCounter,
    budget: Arc<Budget>,
    pool: Arc<WorkspacePool>,
}

/// Nothing waits for a place. The holder of one of the platform's locks would never let a page go on.
struct WorkspacePool([Mutex<Option<Box<Workspace>>>; KEPT_WORKSPACES]);

impl Pool for WorkspacePool {
    fn drop_an_idle_workspace(&self) -> bool {
        self.0.iter().find_map(|place| place.try_lock()?.take()).is_some()
    }
}

impl Executor {
    /// One that counts its runs in `counter`, and keeps their memory within `budget`.
    pub fn new(plan: Arc<Plan>, counter: PlanCounter, budget: &Arc<Budget>) -> Self {
        let pool = Arc::new(WorkspacePool(std::array::from_fn(|_| Mutex::default())));
        budget.add_pool(Arc::downgrade(&pool) as _);
        Self { plan, counter, budget: Arc::clone(budget), pool }
    }

    /// What it runs.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Gives the memory of the workspaces that no run is using back to their devices.
    pub fn drop_idle_workspaces(&self) {
        while self.pool.drop_an_idle_workspace() {}
    }

    /// Lends `work` a workspace, without waiting for one.
    pub fn with_workspace<T>(
        &self,
        work: impl FnOnce(&mut Workspace) -> Result<T, RunError>,
    ) -> Result<T, RunError> {
        let mut place = self.pool.0.iter().find_map(Mutex::try_lock);
        // Taken out, so that one that a panic left halfway through a run is not used again.
        let mut workspace = place.as_deref_mut().and_then(Option::take).unwrap_or_else(|| {
            Box::new(Workspace::new(&self.plan, &self.counter, Share::new(&self.budget)))
        });
        let outcome = work(&mut workspace);
        if let Some(place) = place.as_deref_mut().filter(|_| workspace.is_sized()) {
            *place = Some(workspace);
        }
        outcome
    }
}
