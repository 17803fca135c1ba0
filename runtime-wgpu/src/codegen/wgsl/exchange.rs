//! Combining values among the threads of a workgroup.
//!
//! Each round combines threads whose numbers differ in a few bits. The bits within a subgroup go
//! through shuffles, and the others through workgroup memory. Every thread combines the same values
//! in the same order, so all end with the same bits. All threads of the workgroup must take part.

use pleach_graph::ReduceOp;
use pleach_kernel::Ty;

use super::Shader;

/// The words that a thread puts in workgroup memory at once: 16 KiB for 1024 threads.
const WORDS_PER_THREAD: usize = 4;

/// The most threads that one round through memory combines.
const RADIX: u32 = 16;

/// Threads that combine their values: `size` of them, whose numbers are `stride` apart. Both are
/// powers of two.
#[derive(Clone, Copy)]
pub(crate) struct Team {
    pub size: u32,
    pub stride: u32,
    /// Whether to use subgroups, where the device has them.
    pub shuffles: bool,
}

/// One thread's part of a reduction.
#[derive(Clone)]
pub(crate) struct Partial {
    pub op: ReduceOp,
    pub ty: Ty,
    pub value: String,
}

impl Partial {
    fn words(&self) -> usize {
        self.ty.dtype().size().div_ceil(4)
    }
}

impl Shader<'_> {
    /// Replaces each of `partials` by its combination over the team.
    pub fn combine(&mut self, team: Team, partials: &mut [Partial]) {
        let subgroup = self.prepared.caps.subgroup_size.filter(|_| team.shuffles).unwrap_or(1);
        let (mut stride, end) = (team.stride, team.stride * team.size);
        while stride < end.min(subgroup) {
            partials.iter_mut().for_each(|partial| _ = self.shuffle(partial, stride));
            stride *= 2;
        }
        while stride < end {
            let radix = (end / stride).min(RADIX);
            let widest = partials.iter().map(Partial::words).max().unwrap_or(1);
            for batch in partials.chunks_mut(WORDS_PER_THREAD / widest) {
                let first = self.bind(format!("thread & {}u", !((radix - 1) * stride)));
                let starts = self.publish(batch);
                for (partial, start) in batch.iter_mut().zip(starts) {
                    let words = self.fetch(partial, start, &first);
                    partial.value = self.snapshot(&self.of_words(partial.ty, &words));
                    for member in 1..radix {
                        let words = self.fetch(partial, start + member * stride, &first);
                        self.absorb(partial, &words);
                    }
                }
            }
            stride *= radix;
        }
    }

    /// For a team of `size` neighbouring threads: `partial` combined over the threads before this
    /// one, and over them all.
    pub fn scan(&mut self, size: u32, partial: &Partial) -> [String; 2] {
        let identity = self.bind(self.identity(partial.op, partial.ty));
        let mut before = Partial { value: identity.clone(), ..partial.clone() };
        let mut total = partial.clone();
        let subgroup = self.prepared.caps.subgroup_size.unwrap_or(1);
        let mut stride = 1;
        while stride < size {
            let radix = if stride < subgroup { 2 } else { (size / stride).min(RADIX) };
            let own = self.bind(format!("thread / {stride}u % {radix}u"));
            let mut earlier = identity.clone();
            if stride < subgroup {
                let other = self.shuffle(&mut total, stride);
                earlier = self.bind(format!("select({identity}, {other}, {own} == 1u)"));
            } else {
                let first = self.bind(format!("thread & {}u", !((radix - 1) * stride)));
                self.publish(std::slice::from_ref(&total));
                total.value.clone_from(&identity);
                for member in 0..radix {
                    earlier = self
                        .bind(format!("select({earlier}, {}, {own} == {member}u)", total.value));
                    let words = self.fetch(partial, member * stride, &first);
                    self.absorb(&mut total, &words);
                }
            }
            before.value = self.bind(self.join(partial, &earlier, &before.value));
            stride *= radix;
        }
        [before.value, total.value]
    }

    /// `a` and `b` combined as the terms of `partial` are.
    pub fn join(&self, partial: &Partial, a: &str, b: &str) -> String {
        self.binary(partial.op.binary(), partial.ty, a, b)
    }

    /// A variable for the result of `op`, which starts as that over no terms.
    pub fn start(&mut self, op: ReduceOp, ty: Ty) -> Partial {
        Partial { op, ty, value: self.variable(&self.identity(op, ty)) }
    }

    /// Combines `term` into the variable `total`.
    pub fn update(&mut self, total: &Partial, term: &str) {
        emit!(self, "{} = {};", total.value, self.join(total, &total.value, term));
    }

    /// Combines into `partial` that of the thread `stride` away in the subgroup, and gives its name.
    fn shuffle(&mut self, partial: &mut Partial, stride: u32) -> String {
        let words: Vec<_> = (self.words(partial.ty, &partial.value).iter())
            .map(|word| self.snapshot(&format!("subgroupShuffleXor({word}, {stride}u)")))
            .collect();
        self.absorb(partial, &words)
    }

    /// Combines the value with these bits into `partial`, and gives its name.
    fn absorb(&mut self, partial: &mut Partial, words: &[String]) -> String {
        let other = self.snapshot(&self.of_words(partial.ty, words));
        partial.value = self.snapshot(&self.join(partial, &partial.value, &other));
        other
    }

    /// Puts every thread's `partials` in workgroup memory, and gives where each starts.
    fn publish(&mut self, partials: &[Partial]) -> Vec<u32> {
        self.line("workgroupBarrier();");
        let (mut starts, mut next) = (Vec::new(), 0);
        for partial in partials {
            starts.push(next);
            for word in self.words(partial.ty, &partial.value) {
                emit!(self, "exchange[{next}u + thread] = {word};");
                next += self.threads;
            }
        }
        self.exchange_words = self.exchange_words.max(next);
        self.line("workgroupBarrier();");
        starts
    }

    fn fetch(&self, partial: &Partial, start: u32, thread: &str) -> Vec<String> {
        let word = |word| format!("exchange[{}u + {thread}]", start + word * self.threads);
        (0..partial.words() as u32).map(word).collect()
    }
}
