//! The sizes at which a kernel is tried.

use std::sync::Arc;

use indexmap::IndexSet;
use pleach_fusion::flow::{Signature, bucket};
use pleach_graph::{Condition, Dag, Sizes};

use super::recipe::UserKernel;

/// Small, odd and unlike, so that mixing up two axes or rounding one shows.
const ODD: [i64; 8] = [3, 7, 5, 11, 9, 13, 6, 10];

/// Just past the usual sizes of vectors, tiles and workgroups.
const PAST_A_TILE: [i64; 2] = [67, 1031];

/// The most elements of a value in a trial at adoption, unless the gate admits nothing smaller.
const MAX_ELEMENTS: i64 = 1 << 20;

/// How far from a wanted size one that the gate admits is looked for.
const MAX_DETOUR: i64 = 256;

/// Gives a size from a name's position, its range, and how many sizes the gate has refused.
type Choice = fn(usize, (i64, i64), i64) -> i64;

impl UserKernel {
    /// Sizes for the pattern's own names: odd ones first, then ones, squares and a tail on each.
    pub(crate) fn sizes_for_adoption(&self, signature: &Signature) -> Vec<Sizes> {
        let names = self.template.names();
        let odd: Vec<_> = ODD.iter().copied().cycle().take(names.len()).collect();
        let mut wanted = vec![odd.clone(), odd.iter().rev().map(|size| size + 12).collect()];
        wanted.extend([1, 4, 32].map(|size| vec![size; names.len()]));
        for (position, long) in (0..names.len()).flat_map(|i| PAST_A_TILE.map(|long| (i, long))) {
            wanted.push(odd.clone());
            wanted.last_mut().expect("just pushed")[position] = long;
        }
        // A pattern's own ops, such as a slice or a reshape, may need long or even axes.
        let admitted = wanted.iter().filter_map(|wanted| {
            (0..=8).find_map(|doublings| {
                let size = |(name, size): (&Arc<str>, &i64)| {
                    (name.clone(), self.nearest_admitted(name, size << doublings))
                };
                Some(names.iter().zip(wanted).map(size).collect())
                    .filter(|s| self.admits(signature, s))
            })
        });
        let admitted: IndexSet<Sizes> = admitted.collect();
        let least = admitted.iter().map(|sizes| largest_value(signature.body(), sizes)).min();
        let limit = MAX_ELEMENTS.max(least.unwrap_or(0));
        admitted
            .into_iter()
            .filter(|sizes| largest_value(signature.body(), sizes) <= limit)
            .collect()
    }

    /// `sizes`, both ends of their bucket, odd lengths within it, and a mix of the ends.
    pub(crate) fn sizes_in_bucket(&self, signature: &Signature, sizes: &Sizes) -> Vec<Sizes> {
        let names = signature.body().dimension_names();
        let range = |name: &str| {
            let greatest = bucket(sizes.get(name).unwrap_or(0));
            (greatest.min(greatest / 2 + 1), greatest)
        };
        let choices: [Choice; 5] = [
            |_, (least, _), detour| least + detour,
            |_, (_, greatest), detour| greatest - detour,
            |i, (least, greatest), detour| (least.midpoint(greatest) | 1) + 2 * i as i64 + detour,
            |i, (least, greatest), detour| [least + detour, greatest - detour][i % 2],
            |i, (least, greatest), detour| [greatest - 1 - detour, least + detour][i % 2],
        ];
        let admitted = choices.into_iter().filter_map(|choice| {
            (0..MAX_DETOUR).find_map(|detour| {
                let size = |(position, name): (usize, &Arc<str>)| {
                    let (least, greatest) = range(name);
                    (
                        name.clone(),
                        choice(position, (least, greatest), detour).clamp(least, greatest),
                    )
                };
                Some(names.iter().enumerate().map(size).collect())
                    .filter(|s| self.admits(signature, s))
            })
        });
        let own = names.iter().filter_map(|name| Some((name.clone(), sizes.get(name)?))).collect();
        let all: IndexSet<Sizes> = [own].into_iter().chain(admitted).collect();
        all.into_iter().collect()
    }

    /// The `given` sizes, and for the other names ones at which the kernel is worth timing.
    pub(crate) fn typical_sizes(
        &self,
        signature: &Signature,
        given: &[(String, usize)],
    ) -> Result<Sizes, String> {
        let at = |typical: i64| -> Sizes {
            let size = |name: &Arc<str>| match given.iter().rfind(|(own, _)| **own == **name) {
                Some(&(_, size)) => size.try_into().unwrap_or(i64::MAX),
                None => self.nearest_admitted(name, typical),
            };
            self.template.names().iter().map(|name| (name.clone(), size(name))).collect()
        };
        let admitted = (4..=MAX_ELEMENTS.ilog2()).map(|power| at(1 << power));
        let admitted: Vec<_> = admitted.filter(|sizes| self.admits(signature, sizes)).collect();
        let modest =
            admitted.iter().rfind(|sizes| largest_value(signature.body(), sizes) <= MAX_ELEMENTS);
        modest.or(admitted.first()).cloned().ok_or_else(|| match self.refusal(signature, &at(16)) {
            Some(condition) => format!("its gate needs {condition}"),
            None => "its pattern does not fit these sizes".into(),
        })
    }

    fn admits(&self, signature: &Signature, sizes: &Sizes) -> bool {
        signature.body().verify_sizes(sizes).is_ok() && self.refusal(signature, sizes).is_none()
    }

    /// The size nearest to `wanted` that the gate's conditions on the axes called `name` allow.
    fn nearest_admitted(&self, name: &str, wanted: i64) -> i64 {
        let is_named = |input: usize, axis: isize| {
            let shape = self.template.holes().nth(input).map(|(_, ty)| &ty.shape);
            let dim = shape.and_then(|shape| {
                shape.get(if axis < 0 {
                    shape.len().checked_add_signed(axis)?
                } else {
                    axis as usize
                })
            });
            dim.and_then(|dim| dim.as_name()).is_some_and(|own| own == name)
        };
        let (mut low, mut high, mut step) = (1, pleach_kernel::MAX_INDEX as usize, 1_usize);
        for condition in self.gate.conditions() {
            match *condition {
                Condition::Between { input, axis, least, greatest } if is_named(input, axis) => {
                    (low, high) = (low.max(least), high.min(greatest));
                }
                Condition::MultipleOf { input, axis, factor } if is_named(input, axis) => {
                    let common = (1..=factor.min(1 << 16)).map(|times| step.saturating_mul(times));
                    step = { common }.find(|size| size.is_multiple_of(factor)).unwrap_or(step);
                }
                _ => {}
            }
        }
        let size = (wanted as usize).max(low).min(high).next_multiple_of(step);
        (if size > high { size - step } else { size }) as i64
    }
}

fn largest_value(dag: &Dag, sizes: &Sizes) -> i64 {
    let elements = dag.nodes().filter_map(|(_, node)| node.ty.shape.elements().evaluate(sizes));
    elements.max().unwrap_or(0)
}
