//! Loads that are made well before their values are needed.
//!
//! A thread waits for a load at the first instruction that uses it, even one that only unpacks it or
//! puts 0 in place of padding. So a *request* leaves the words in variables just as they come, and
//! all else is done when they are *received*.

use pleach_kernel::{Inst, Value};

use super::shader::Underway;
use super::{Point, Shader};

/// The variables of one request, by the start of their names.
pub(crate) struct Request(String);

impl Shader<'_> {
    pub fn new_request(&mut self) -> Request {
        Request(self.name("ahead"))
    }

    /// Starts the loads that `roots` need at `points`, but for those that depend on a product.
    pub fn request(&mut self, request: &Request, points: &[Point], roots: &[Value]) {
        self.underway = Some(Underway { prefix: request.0.clone(), reads: 0, is_received: false });
        self.preload(points, roots);
        self.underway = None;
    }

    /// Gives `points` what was last requested. They must be made as those of the request were.
    pub fn receive(&mut self, request: &Request, points: &mut [&mut Point], roots: &[Value]) {
        self.underway = Some(Underway { prefix: request.0.clone(), reads: 0, is_received: true });
        let loads = self.early_loads(roots);
        let plain = Vec::from_iter(points.iter().map(|point| Point::clone(point)));
        let known = self.evaluate_all(&plain, &loads);
        self.underway = None;
        for (point, known) in points.iter_mut().zip(known) {
            point.given.extend(loads.iter().map(|&load| (load, known[load.index()].clone())));
        }
    }

    /// Makes the same loads as a request, for use later in this block.
    pub fn preload(&mut self, points: &[Point], roots: &[Value]) {
        self.evaluate_all(points, &self.early_loads(roots));
    }

    fn early_loads(&self, roots: &[Value]) -> Vec<Value> {
        let body = &self.kernel().body;
        let mut is_late = vec![false; body.len()];
        let mut needed = body.needed_by(roots.iter().copied(), |_| false);
        for &value in &needed {
            is_late[value.index()] = matches!(body[value], Inst::Product(_) | Inst::Attended)
                || body[value].operands().iter().any(|operand| is_late[operand.index()]);
        }
        needed.retain(|&value| matches!(body[value], Inst::Load { .. }) && !is_late[value.index()]);
        needed
    }

    /// A name for the so many `words` that `read` gives.
    pub(super) fn hold(&mut self, read: String, words: u32) -> String {
        let Some(Underway { prefix, reads, is_received }) = &mut self.underway else {
            return self.bind(read);
        };
        *reads += 1;
        let variable = format!("{prefix}_{reads}");
        if !*is_received {
            let ty = if words == 1 { "u32".to_owned() } else { format!("vec{words}<u32>") };
            self.declare_variable(&variable, &ty);
            emit!(self, "{variable} = {read};");
        }
        self.snapshot(&variable)
    }
}
