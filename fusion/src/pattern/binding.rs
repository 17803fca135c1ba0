//! What a kernel is told of its site, and the Fused node that carries it.

use std::sync::Arc;

use indexmap::IndexMap;
use pleach_graph::{Backing, Dag, Dim, Fused, NodeId, Op, Origin, Shape, Type};
use rustc_hash::FxHashMap;

use super::strides::{contiguous, in_place};
use super::{Match, Template};
use crate::offer::Offer;
use crate::region::cone;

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

    fn to_arguments(&self) -> Shape {
        let holes = self.holes.iter().flat_map(|Placement { operand, offset, strides }| {
            [Dim::from(*operand), offset.clone()].into_iter().chain(strides.iter().cloned())
        });
        self.sizes.iter().cloned().chain([self.axis.into()]).chain(holes).collect()
    }
}

/// A Fused node for a match, and its operands: the site's values, each with the shape that it must
/// have been broadcast to.
#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) op: Op,
    pub(crate) operands: IndexMap<NodeId, Shape>,
}

impl Match {
    /// The node that runs `offer` here. Its body is the site's own nodes, not the template's, so
    /// that the kernel is checked against what the graph says.
    pub(crate) fn call(&self, dag: &Dag, offer: &Offer) -> Option<Call> {
        let template = &offer.template;
        let size = |name: &str| {
            template.names().iter().position(|own| **own == *name).map(|i| self.sizes[i].clone())
        };
        let (mut holes, mut operands) = (Vec::new(), IndexMap::new());
        for (filling, (_, ty)) in self.holes.iter().zip(template.holes()) {
            let strided = offer.strided.then(|| in_place(dag, filling)).flatten();
            let shape = strided.as_ref().map_or(&filling.shape, |(id, ..)| &dag[*id].ty.shape);
            let (source, offset, strides) = strided.unwrap_or_else(|| {
                let dims: Vec<_> = ty.shape.iter().map(|dim| dim.substitute(&size)).collect();
                (filling.node, Dim::ZERO, contiguous(&dims))
            });
            let (operand, earlier) = operands.insert_full(source, shape.clone());
            // One value cannot be an operand in two shapes.
            earlier.is_none_or(|earlier| earlier == *shape).then_some(())?;
            holes.push(Placement { operand, offset, strides });
        }

        let (mut body, mut moved) = (Dag::default(), FxHashMap::default());
        for (position, (&id, shape)) in operands.iter().enumerate() {
            let ty = Type::new(dag[id].ty.dtype, shape.clone());
            let input = Op::Input { name: format!("in{position}").into(), ty };
            moved.insert(id, body.push(input, &[], Origin::Unknown).ok()?);
        }
        for id in cone(dag, &self.outputs, |id| operands.contains_key(&id)) {
            if !operands.contains_key(&id) {
                let args: Vec<_> = dag[id].args.iter().map(|arg| moved[arg]).collect();
                moved.insert(id, body.push_like(&dag[id], &args).ok()?);
            }
        }
        for (position, output) in self.outputs.iter().enumerate() {
            (body[moved[output]].ty == dag[*output].ty).then_some(())?;
            body.add_output(&format!("out{position}"), moved[output], &Origin::Unknown).ok()?;
        }
        let arguments =
            Binding { sizes: self.sizes.clone(), axis: self.axis, holes }.to_arguments();
        let backing = Backing::Adopted { id: offer.id, name: offer.name.clone(), arguments };
        Some(Call { op: Op::Fused(Arc::new(Fused { backing, body })), operands })
    }
}
