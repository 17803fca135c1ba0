//! The text of one pass, as it is being written.

use std::cell::RefCell;
use std::fmt::{Display, Write};

use indexmap::IndexSet;
use pleach_graph::Dim;
use pleach_kernel::Kernel;
use rustc_hash::FxHashMap;

use super::library;
use super::prepared::Prepared;
use crate::codegen::program::{ShaderPass, div_ceil};

/// A pass being written for a kernel. Its statements can use these `u32`s:
///
/// - `group`, the workgroup's number, and `thread`, the thread's number within it;
/// - with matrix units, `subgroup_id` and `subgroup_invocation_id`;
/// - `zero`, which the shader compiler cannot know to be 0.
pub(crate) struct Shader<'a> {
    pub prepared: &'a Prepared<'a>,
    pub threads: u32,
    /// What has been written so far.
    pub(super) pass: ShaderPass,
    /// Those that are open, the outermost first.
    blocks: Vec<Block>,
    names: usize,
    /// The functions of the [`library`] that it calls.
    called: RefCell<IndexSet<String>>,
    /// For each unpacked pair of `f16`s, the word that it came from.
    pub(super) unpacked: FxHashMap<String, String>,
    /// For each unpacked `i8`, its word and its first bit there.
    pub(super) bytes: FxHashMap<String, (String, usize)>,
    pub exchange_words: u32,
    pub(super) underway: Option<Underway>,
}

/// A [request](super::ahead) whose reads are being written, or received.
pub(super) struct Underway {
    /// What the names of its variables start with.
    pub prefix: String,
    pub reads: usize,
    pub is_received: bool,
}

struct Block {
    /// The name of each expression that is bound in it.
    names: FxHashMap<String, String>,
    /// The most times that one thread runs it, if trips are counted.
    runs: Dim,
}

impl<'a> Shader<'a> {
    pub fn new(prepared: &'a Prepared, threads: u32) -> Self {
        let pass = ShaderPass {
            extensions: IndexSet::new(),
            uses_f64: false,
            uses_subgroup_ids: false,
            declarations: String::new(),
            code: String::new(),
            threads,
            groups: Dim::ZERO,
            trips: Dim::ZERO,
            arguments: IndexSet::new(),
            accesses: Vec::new(),
        };
        let blocks = vec![Block { names: FxHashMap::default(), runs: Dim::ONE }];
        let (names, called, unpacked, bytes, exchange_words, underway) = Default::default();
        Self {
            prepared,
            threads,
            pass,
            blocks,
            names,
            called,
            unpacked,
            bytes,
            exchange_words,
            underway,
        }
    }

    /// The pass that `emit` writes and gives the workgroups of.
    pub fn write_pass(
        prepared: &'a Prepared,
        threads: u32,
        emit: impl FnOnce(&mut Self) -> Dim,
    ) -> ShaderPass {
        let mut shader = Self::new(prepared, threads);
        let groups = emit(&mut shader);
        shader.finish(groups)
    }

    pub fn kernel(&self) -> &'a Kernel {
        &self.prepared.kernel
    }

    /// The pass that runs the text in `groups` workgroups.
    pub fn finish(&mut self, groups: Dim) -> ShaderPass {
        if self.exchange_words > 0 {
            self.declare(&format!("var<workgroup> exchange: array<u32, {}>;", self.exchange_words));
        }
        let declarations = library::definitions(self.called.get_mut(), &self.prepared.caps.flaws)
            + &self.pass.declarations;
        ShaderPass { declarations, groups, ..self.pass.clone() }
    }

    /// Turns on cooperative matrices of `f16`, and the subgroup's numbers.
    pub fn use_matrix_units(&mut self) {
        self.pass.extensions.extend(["f16", "wgpu_cooperative_matrix"]);
        self.pass.uses_subgroup_ids = true;
    }

    /// A call to the function of the [`library`] that is called `prefix_name`.
    pub fn call(&self, prefix: impl Display, name: impl Display, operands: &[&str]) -> String {
        self.called.borrow_mut().insert(format!("{prefix}_{name}"));
        format!("{prefix}_{name}({})", operands.join(", "))
    }

    /// The same, if that function is a [safer](library::safer) form of an operation.
    pub(super) fn call_safer(
        &self,
        prefix: impl Display,
        name: impl Display,
        operands: &[&str],
    ) -> Option<String> {
        let mut safer = library::safer(&self.prepared.caps.flaws);
        safer
            .any(|(own, _)| own == format!("{prefix}_{name}"))
            .then(|| self.call(prefix, name, operands))
    }

    /// Adds text at module level.
    pub fn declare(&mut self, text: &str) {
        self.pass.declarations.extend([text, "\n"]);
    }

    /// Adds statements. Braces that they open must be closed before the next expression is bound.
    pub fn line(&mut self, text: &str) {
        let _ = writeln!(self.pass.code, "{:1$}{text}", "", 2 * self.blocks.len());
    }

    /// Starts a block, such as that of an `if` or a `for`.
    pub fn open(&mut self, header: &str) {
        emit!(self, "{header} {{");
        let runs = self.innermost().runs.clone();
        self.blocks.push(Block { names: FxHashMap::default(), runs });
    }

    /// Ends the innermost block.
    pub fn close(&mut self) {
        self.blocks.pop();
        self.line("}");
    }

    /// Writes `body` to run where all `conditions` hold.
    pub fn when(&mut self, conditions: &[&Option<String>], body: impl FnOnce(&mut Self)) {
        let conditions: Vec<_> = conditions.iter().filter_map(|test| test.as_deref()).collect();
        if conditions.is_empty() {
            return body(self);
        }
        self.open(&format!("if {}", conditions.join(" && ")));
        body(self);
        self.close();
    }

    /// Opens a loop from 0 to below `end`, and gives its counter.
    pub fn open_loop(&mut self, end: impl Into<Dim>, step: u32) -> String {
        let length = end.into();
        let end = self.dim(&length);
        self.open_range(["0u", &end], step, &length)
    }

    /// Opens a loop in which the workgroup's threads share out the numbers below `end`.
    pub fn open_shared_loop(&mut self, end: u32) -> String {
        self.open_range(["thread", &format!("{end}u")], self.threads, &i64::from(end).into())
    }

    /// Opens a loop from `start` to below `end`, which are at most `length` apart.
    pub fn open_range(&mut self, [start, end]: [&str; 2], step: u32, length: &Dim) -> String {
        let counter = self.name("turn");
        let runs = self.count_trips(&div_ceil(length, step));
        self.open(&format!(
            "for (var {counter} = {start}; {counter} < {end}; {counter} += {step}u)"
        ));
        self.innermost().runs = runs;
        counter
    }

    /// Counts a loop of up to `trips` here, and gives the most times that its body runs. The trip
    /// that finds the end counts too.
    pub(super) fn count_trips(&mut self, trips: &Dim) -> Dim {
        if !self.prepared.caps.software {
            return Dim::ZERO;
        }
        let runs = &self.innermost().runs * (trips + 1);
        self.pass.trips = &self.pass.trips + &runs;
        runs
    }

    fn innermost(&mut self) -> &mut Block {
        self.blocks.last_mut().expect("the outermost block")
    }

    /// A name that is not yet in use.
    pub fn name(&mut self, prefix: &str) -> String {
        format!("{prefix}{}", self.number())
    }

    /// A number that is not yet in use.
    pub(super) fn number(&mut self) -> usize {
        self.names += 1;
        self.names
    }

    /// A new variable.
    pub fn variable(&mut self, initial: &str) -> String {
        let name = self.name("a");
        emit!(self, "var {name} = {initial};");
        name
    }

    /// Declares the variable `name` for the whole entry point, unless that has been done.
    pub(super) fn declare_variable(&mut self, name: &str, ty: &str) {
        let declaration = format!("  var {name}: {ty};\n");
        if self.blocks[0].names.insert(declaration.clone(), name.to_owned()).is_none() {
            self.pass.code.insert_str(0, &declaration);
        }
    }

    /// A name for the value that `expression` has now.
    pub fn snapshot(&mut self, expression: &str) -> String {
        let name = self.name("v");
        emit!(self, "let {name} = {expression};");
        name
    }

    /// A name for `expression`, which must not read anything that changes within the open blocks.
    pub fn bind(&mut self, expression: String) -> String {
        if let Some(name) = self.bound(&expression) {
            return name.to_owned();
        }
        let name = self.snapshot(&expression);
        self.innermost().names.insert(expression, name.clone());
        name
    }

    pub(super) fn bound(&self, expression: &str) -> Option<&str> {
        self.blocks.iter().find_map(|block| block.names.get(expression)).map(String::as_str)
    }

    /// `dim` as a `u32`: a literal, or an argument of the launch.
    pub fn dim(&mut self, dim: &Dim) -> String {
        match dim.known() {
            Some(number) => format!("{}u", number as u32),
            None => argument(self.pass.arguments.insert_full(dim.clone()).0),
        }
    }

    /// `position` kept below `count`, and the condition that it was, unless `count` is a multiple of
    /// `batch`. Threads that are past the end thus repeat valid work, with no branch.
    pub fn clamp(&mut self, position: &str, count: &Dim, batch: u32) -> (String, Option<String>) {
        if count.is_multiple_of(batch.into()) {
            return (position.to_owned(), None);
        }
        let count = self.dim(count);
        let clamped = self.bind(format!("min({position}, {count} - 1u)"));
        (clamped, Some(self.bind(format!("{position} < {count}"))))
    }
}

/// The launch's argument at `position`.
pub(crate) fn argument(position: usize) -> String {
    format!("arguments[{}].{}", position / 4, ["x", "y", "z", "w"][position % 4])
}
