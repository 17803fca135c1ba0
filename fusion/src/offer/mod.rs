//! Adopted kernels in the rewrite.
//!
//! A match may cut through several of the search's regions. [`merge`] joins those into one, so that
//! one Branch decides about them all, and [`arms`] gives that Branch the arms that use the matches.

pub(crate) mod arms;
mod call;
pub(crate) mod merge;

use std::sync::Arc;

use pleach_graph::{Dag, DeviceKind, GraphError, KernelId};

use crate::pattern::{Index, Match, NearMiss, Subject, Template};
use crate::simplify::{canonicalise, simplify};

/// An adopted kernel, as far as the rewrite needs to know it.
#[derive(Clone, Debug)]
pub struct Offer {
    /// Its entry in the binding table.
    pub id: KernelId,
    /// The name that the user gave it.
    pub name: Arc<str>,
    /// Where it runs, if not everywhere.
    pub device: Option<DeviceKind>,
    /// What it computes.
    pub template: Arc<Template>,
    /// Whether it reads its operands in place, through strides.
    pub strided: bool,
}

/// Offers, indexed once for any number of graphs.
pub struct Catalog {
    offers: Vec<Offer>,
    index: Index,
}

impl FromIterator<Offer> for Catalog {
    fn from_iter<I: IntoIterator<Item = Offer>>(offers: I) -> Self {
        let offers = Vec::from_iter(offers);
        let index = Index::new(offers.iter().map(|offer| Arc::clone(&offer.template)).collect());
        Self { offers, index }
    }
}

/// For each of `templates`, why it matches nowhere in `dag` as written; `None` if it does match.
pub fn near_misses(
    dag: &Dag,
    templates: &[&Template],
) -> Result<Vec<Option<NearMiss>>, GraphError> {
    if templates.is_empty() {
        return Ok(Vec::new());
    }
    let canonical = canonicalise(dag)?;
    let subject = Subject::new(&canonical);
    Ok(templates.iter().map(|template| template.near_miss(&subject)).collect())
}

/// `dag` simplified, and the matches in it.
///
/// Folding a weight or moving a view can destroy a match. The nodes of a pattern that loses one
/// that way are left as they were written.
pub(crate) fn simplify_and_match(
    dag: &Dag,
    Catalog { index, .. }: &Catalog,
) -> Result<(Dag, Vec<(usize, Match)>), GraphError> {
    let canonical = canonicalise(dag)?;
    let simplified = simplify(&canonical, |_| false)?;
    let (before, after) = (index.matches(&canonical), index.matches(&simplified));
    let mut lost = vec![0_isize; index.len()];
    before.iter().for_each(|(offer, _)| lost[*offer] += 1);
    after.iter().for_each(|(offer, _)| lost[*offer] -= 1);
    if lost.iter().all(|&count| count <= 0) {
        return Ok((simplified, after));
    }
    let mut frozen = canonical.table(false);
    for (_, found) in before.iter().filter(|(offer, _)| lost[*offer] > 0) {
        found.covered.iter().for_each(|&id| frozen[id] = true);
    }
    let simplified = simplify(&canonical, |id| frozen[id])?;
    let matches = index.matches(&simplified);
    Ok((simplified, matches))
}
