//! Counts the runs of one plan, by the sizes that they ran with.
//!
//! Each set of sizes has a *cell*, an atomic that the table and any number of counters share. A cell
//! leaves the table only when no counter holds it, so no run is ever lost.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Keeps a look-up a short scan when every run has new sizes, as in decoding. Past it, the rarest
/// sizes are forgotten and their runs are counted without shapes.
const TRACKED_SIZES: usize = 64;

#[derive(Debug)]
pub(super) struct Cell {
    sizes: Box<[u64]>,
    pub runs: AtomicU64,
}

#[derive(Debug, Default)]
pub(super) struct Runs {
    cells: Vec<Arc<Cell>>,
    of_forgotten_sizes: u64,
}

/// The runs since the last flush.
pub(super) struct Taken {
    pub total: u64,
    pub by_sizes: Vec<(Box<[u64]>, u64)>,
}

impl Runs {
    pub fn cell(&mut self, sizes: &[u64]) -> Arc<Cell> {
        if let Some(cell) = self.cells.iter().find(|cell| *cell.sizes == *sizes) {
            return Arc::clone(cell);
        }
        if self.cells.len() >= TRACKED_SIZES {
            self.forget_rarest();
        }
        let cell = Arc::new(Cell { sizes: sizes.into(), runs: AtomicU64::new(0) });
        self.cells.push(Arc::clone(&cell));
        cell
    }

    fn forget_rarest(&mut self) {
        let unheld = self.cells.iter_mut().enumerate().filter_map(|(index, cell)| {
            Arc::get_mut(cell).map(|cell| (*cell.runs.get_mut(), index))
        });
        if let Some((runs, index)) = unheld.min() {
            self.of_forgotten_sizes += runs;
            self.cells.remove(index);
        }
    }

    pub fn take(&mut self) -> Taken {
        let mut total = std::mem::take(&mut self.of_forgotten_sizes);
        let mut by_sizes = Vec::new();
        self.cells.retain_mut(|cell| {
            // Asked before the count is read: a cell that nobody holds can gain no more runs.
            let held = Arc::get_mut(cell).is_none();
            let runs = cell.runs.swap(0, Relaxed);
            if runs > 0 {
                total += runs;
                by_sizes.push((cell.sizes.clone(), runs));
            }
            held
        });
        Taken { total, by_sizes }
    }

    pub fn has_counters(&self) -> bool {
        !self.cells.is_empty()
    }
}
