//! What a kernel is told of its match.

use pleach_graph::{Backing, Dim, Shape, Type};

use super::Template;
use super::strides::contiguous;

/// How the body of an adopted Fused node fills its template.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    /// The value of each of the template's [names](Template::names).
    pub sizes: Vec<Dim>,
    /// The site's axis for the first op that has one, or 0.
    pub axis: usize,
    /// Where the elements of each hole are.
    pub holes: Vec<Placement>,
}

/// Where the elements of a hole are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The position of the node's operand that holds them.
    pub operand: usize,
    /// The position of the first.
    pub offset: Dim,
    /// The distance between neighbours, along each axis of the hole.
    pub strides: Vec<Dim>,
}

impl Binding {
    /// That of a Fused node with this backing, which was made for `template`.
    pub fn of(template: &Template, backing: &Backing) -> Option<Self> {
        let Backing::Adopted { arguments, .. } = backing else { return None };
        let mut rest = &arguments[..];
        let mut take = |count: usize| rest.split_off(..count).map(<[Dim]>::to_vec);
        let number = |dims: Vec<Dim>| usize::try_from(dims[0].known()?).ok();
        let (sizes, axis) = (take(template.names().len())?, number(take(1)?)?);
        let holes = template.holes().map(|(_, ty)| {
            let operand = number(take(1)?)?;
            Some(Placement { operand, offset: take(1)?.pop()?, strides: take(ty.shape.len())? })
        });
        Some(Self { sizes, axis, holes: holes.collect::<Option<_>>()? })
    }

    /// That of a template's own graph.
    pub fn identity(template: &Template) -> Self {
        let dag = template.dag();
        let placement = |(operand, (_, ty)): (usize, (&str, &Type))| Placement {
            operand,
            offset: Dim::ZERO,
            strides: contiguous(&ty.shape),
        };
        Self {
            sizes: template.names().iter().map(|name| Dim::named(name)).collect(),
            axis: dag
                .nodes()
                .find_map(|(_, n)| super::shapes::axes(&n.op).first())
                .map_or(0, |a| *a),
            holes: template.holes().enumerate().map(placement).collect(),
        }
    }

    pub(crate) fn to_arguments(&self) -> Shape {
        let holes = self.holes.iter().flat_map(|Placement { operand, offset, strides }| {
            [Dim::from(*operand), offset.clone()].into_iter().chain(strides.iter().cloned())
        });
        self.sizes.iter().cloned().chain([self.axis.into()]).chain(holes).collect()
    }
}
