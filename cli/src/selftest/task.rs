//! The tasks of a self-test, and how each is done.

use std::fmt;
use std::path::PathBuf;

use pleach::Engine;
use pleach_random::{lacks_f64, try_graph};
use serde::{Deserialize, Serialize};

use crate::check;

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// A folder in ONNX's test-data layout.
    Case(PathBuf),
    /// The random graph with this number.
    Graph(u64),
}

#[derive(Serialize, Deserialize)]
pub enum Verdict {
    /// With the elements that were right, and those that the judge could not tell. Cases count none.
    Passed {
        matched: usize,
        ill_conditioned: usize,
    },
    /// It needs `f64`, which is optional on a GPU.
    Skipped,
    Failed(String),
}

impl Task {
    pub fn perform(&self, engine: &Engine) -> Verdict {
        let outcome = match self {
            Self::Case(folder) => match check::check(engine, folder) {
                Ok(()) => Ok(Verdict::Passed { matched: 0, ill_conditioned: 0 }),
                Err(fault) => Err(format!("{fault:#}")),
            },
            &Self::Graph(number) => try_graph(engine, number).map(|report| Verdict::Passed {
                matched: report.matched,
                ill_conditioned: report.ill_conditioned,
            }),
        };
        outcome.unwrap_or_else(|fault| {
            if lacks_f64(&fault) { Verdict::Skipped } else { Verdict::Failed(fault) }
        })
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Case(folder) => {
                write!(f, "case {}", folder.file_name().unwrap_or_default().display())
            }
            Self::Graph(number) => write!(f, "graph {number}"),
        }
    }
}
