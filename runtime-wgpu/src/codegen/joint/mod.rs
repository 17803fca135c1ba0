//! Brief launches, joined into one.
//!
//! A dispatch costs several microseconds whatever it does, and none overlaps the one before it. So
//! launches that do not depend on each other become *branches* of a *joint* launch, each with
//! workgroups of its own. Tiny kernels that they read, such as a norm, become its *prologue*: every
//! workgroup runs that for itself, into its own memory.
//!
//! The products for queries, keys and values are such branches. A product whose epilogue reads
//! another's results, as in a gated MLP, follows that one in the same threads.

mod member;

use indexmap::IndexMap;
use pleach_graph::Dim;
use pleach_kernel::{Pass, Slot};

pub(crate) use self::member::Member;
use super::capabilities::Capabilities;
use super::contraction::ThinProduct;
use super::program::ShaderProgram;
use super::tiles::{QUAD_BYTES, declare_pool};
use super::wgsl::{Prepared, Shader, emit};
use super::{chain, map_reduce};

/// A member, and the output of the joint launch that each of its operands is.
pub(crate) struct Placed<'a> {
    pub member: &'a Member,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

/// No buffer is written twice. One that is written is read only after the prologue that writes it,
/// or by a [follower](Member::can_follow).
pub(crate) struct Joint<'a> {
    /// In order.
    pub prologue: Vec<Placed<'a>>,
    /// Each is one member, or a product and its follower.
    pub branches: Vec<Vec<Placed<'a>>>,
    /// For each buffer that the prologue writes, its size and the most that this may be.
    pub locals: IndexMap<usize, (Dim, u32)>,
}

/// A member that is ready to be written.
struct Ready<'a> {
    prepared: Prepared<'a>,
    product: Option<ThinProduct>,
}

impl Joint<'_> {
    /// Its program, unless a workgroup has too little memory for that.
    pub fn generate(&self, caps: &Capabilities) -> Option<ShaderProgram> {
        let prologue = Vec::from_iter(self.prologue.iter().map(|own| self.ready(own, None, caps)));
        let branches = Vec::from_iter(self.branches.iter().map(|branch| {
            Vec::from_iter(branch.iter().map(|own| self.ready(own, Some(branch[0].member), caps)))
        }));
        let shader = &mut Shader::new(&branches[0][0].prepared, caps.threads());
        let products = branches.iter().flatten().flat_map(|own| &own.product);
        let pool_bytes = products.map(ThinProduct::memory_bytes).max().unwrap_or(0);
        if pool_bytes > 0 {
            declare_pool(shader, pool_bytes / QUAD_BYTES);
        }
        for Ready { prepared, .. } in &prologue {
            chain::emit_alone(shader, prepared);
            shader.line("workgroupBarrier();");
        }
        self.keep_locals(shader);

        let mut start = Dim::ZERO;
        for branch in &branches {
            let (groups, first) = (branch[0].groups(), shader.dim(&start));
            let group = shader.snapshot(&format!("group - {first}"));
            let end = shader.dim(&groups);
            for (position, member) in branch.iter().enumerate() {
                shader.open(&format!("if {group} < {end}"));
                emit!(shader, "let group = {group};");
                if position > 0 {
                    shader.line("workgroupBarrier();");
                }
                member.emit(shader);
                shader.close();
            }
            start = start + groups;
        }
        let local_bytes: u32 =
            self.locals.values().map(|(_, most)| most.next_multiple_of(16)).sum();
        let fits = caps.holds(shader.threads, pool_bytes + local_bytes + 4 * shader.exchange_words);
        // What the prologue makes must be stored even at sizes that leave no branch any work.
        let kept: Dim = self.locals.values().map(|(bytes, _)| bytes.clone()).sum();
        let mut pass = shader.finish(start.at_least(kept.at_most(1)));
        for access in &mut pass.accesses {
            if let Slot::Scratch(local) = access.slot {
                access.local_bytes = Some(self.locals[local].1);
            }
        }
        fits.then(|| pass.into())
    }

    /// A product takes the schedule of its branch's `leader`.
    fn ready<'c>(
        &self,
        own: &Placed,
        leader: Option<&Member>,
        caps: &'c Capabilities,
    ) -> Ready<'c> {
        let slot =
            |at: &usize| self.locals.get_index_of(at).map_or(Slot::Output(*at), Slot::Scratch);
        let outputs = own.outputs.iter().map(slot).collect();
        match (own.member, leader) {
            (Member::Thin(product, inputs), Some(Member::Thin(leader, _))) => {
                let inputs = inputs.iter().map(|&input| slot(&own.inputs[input])).collect();
                let (prepared, product) = product.like(leader).prepare(inputs, outputs, caps);
                Ready { prepared, product: Some(product) }
            }
            (member, _) => {
                let (kernel, inputs) =
                    (member.kernel().clone(), own.inputs.iter().map(slot).collect());
                let pass = Pass { kernel, inputs, outputs, chunked: false };
                Ready { prepared: Prepared::new(pass, caps), product: None }
            }
        }
    }

    /// Has one workgroup store what the prologue made, since later launches may read it too.
    fn keep_locals(&self, shader: &mut Shader) {
        for (local, (&output, (bytes, most))) in self.locals.iter().enumerate() {
            let words = if bytes.is_multiple_of(16) { 4 } else { 1 };
            let count = shader.dim(&bytes.floor_div(i64::from(4 * words)));
            shader.open("if group == 0u");
            let length = i64::from(most / 4 / words).into();
            let at = shader.open_range(["thread", &count], shader.threads, &length);
            let read = shader.read(Slot::Scratch(local), bytes, words, &at);
            let unit = shader.snapshot(&read);
            let word = |word| if words == 1 { unit.clone() } else { format!("{unit}[{word}]") };
            let write = shader.write(
                Slot::Output(output),
                bytes,
                &at,
                &Vec::from_iter((0..words).map(word)),
            );
            shader.line(&write);
            shader.close();
            shader.close();
        }
    }
}

impl<'a> Ready<'a> {
    fn groups(&self) -> Dim {
        match &self.product {
            Some(product) => product.groups(),
            None => self.emit(&mut Shader::new(&self.prepared, self.prepared.caps.threads())),
        }
    }

    fn emit(&'a self, shader: &mut Shader<'a>) -> Dim {
        let Prepared { kernel, caps, .. } = &self.prepared;
        shader.prepared = &self.prepared;
        match &self.product {
            Some(product) => product.emit(shader),
            None => map_reduce::within_one_workgroup(kernel, shader.threads, caps).emit(shader),
        }
    }
}
