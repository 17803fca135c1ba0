//! The bodies within ops, and the names that ops give and use.

use std::sync::Arc;

use indexmap::IndexSet;

use crate::{Bind, Dag, Dim, GraphError, If, Loop, Node, NodeId, Op, OpClass, Table, Trips};

impl Op {
    /// The bodies of a conditional or a loop.
    pub fn nested(&self) -> &[Dag] {
        match self {
            Self::If(own) => &own.branches,
            Self::Loop(own) => std::slice::from_ref(&own.body),
            _ => &[],
        }
    }

    /// The names that it gives values.
    pub fn given_names(&self) -> impl Iterator<Item = &Arc<str>> {
        let (names, open, count): (&[_], &[_], _) = match self {
            Self::If(own) => (&[], &own.sizes, None),
            Self::Bind(own) => (&own.names, &[], None),
            Self::Loop(own) => match &own.trips {
                Trips::Counted(_) => (&own.varying, &[], None),
                Trips::While(count) => (&own.varying, &[], Some(count)),
            },
            _ => (&[], &[], None),
        };
        names.iter().chain(open.iter().flatten()).chain(count)
    }

    /// The names that must have values before it runs.
    pub fn used_names(&self) -> Vec<Arc<str>> {
        let mut names = Vec::new();
        match self {
            Self::Constant(_) | Self::If(_) => {}
            Self::Loop(own) if matches!(own.trips, Trips::Counted(_)) => {
                names = own.count().names()
            }
            Self::Bind(own) => names.extend(own.at_most.iter().flat_map(Dim::names)),
            _ => drop(self.map_dims(&mut |dim| {
                names.extend(dim.names());
                Dim::ZERO
            })),
        }
        let varying = if let Self::Loop(own) = self { &own.varying[..] } else { &[] };
        let within = self.nested().iter().flat_map(Dag::dimension_names);
        names.extend(within.filter(|name| !varying.contains(name)));
        names
    }

    /// The op with named dimensions replaced, in its bodies too. One that it gives can only be renamed.
    pub fn substitute(
        &self,
        replacement: &dyn Fn(&str) -> Option<Dim>,
    ) -> Result<Self, GraphError> {
        let rename = |name: &Arc<str>| {
            replacement(name).and_then(|dim| dim.as_shared_name().cloned()).unwrap_or(name.clone())
        };
        let renamed = |names: &[Arc<str>]| names.iter().map(rename).collect::<Vec<_>>();
        Ok(match self {
            Self::If(own) => {
                let [a, b] = own.branches.each_ref().map(|body| body.substitute(replacement));
                let sizes = own.sizes.iter().map(|name| name.as_ref().map(rename)).collect();
                Self::If(Arc::new(If { branches: [a?, b?], sizes }))
            }
            Self::Loop(own) => {
                let trips = match &own.trips {
                    Trips::Counted(count) => Trips::Counted(count.substitute(replacement)),
                    Trips::While(count) => Trips::While(rename(count)),
                };
                let (body, varying) = (own.body.substitute(replacement)?, renamed(&own.varying));
                Self::Loop(Arc::new(Loop { trips, body, varying, ..**own }))
            }
            Self::Bind(own) => {
                let at_most = own.at_most.as_ref().map(|most| most.substitute(replacement));
                Self::Bind(Arc::new(Bind { names: renamed(&own.names), at_most }))
            }
            _ => self.map_dims(&mut |dim| dim.substitute(replacement)),
        })
    }
}

impl Dag {
    /// The names that its own nodes give values.
    pub fn given_names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.nodes().flat_map(|(_, node)| node.op.given_names())
    }

    /// It, and its bodies at any depth.
    pub fn with_nested(&self) -> Vec<&Self> {
        let mut all = vec![self];
        let mut next = 0;
        while let Some(&dag) = all.get(next) {
            all.extend(dag.nodes().flat_map(|(_, node)| node.op.nested()));
            next += 1;
        }
        all
    }

    /// Whether it has a conditional, a loop or a size from data.
    pub fn has_control_flow(&self) -> bool {
        self.nodes().any(|(_, node)| node.op.class() == OpClass::Control)
    }

    /// `roots`, what they are computed from, and what gives those their sizes.
    pub fn needed_for(&self, roots: Vec<NodeId>) -> Table<bool> {
        let mut needed = self.ancestors(roots, |_| true);
        if self.given_names().next().is_some() {
            let mut used = IndexSet::new();
            for (id, Node { op, args, .. }) in self.nodes().rev() {
                needed[id] |= op.given_names().any(|name| used.contains(name));
                if needed[id] {
                    args.iter().for_each(|&arg| needed[arg] = true);
                }
                // An importer states what it assumes as the length of a value that is never used.
                if needed[id] || matches!(op, Op::Iota(_)) {
                    used.extend(op.used_names());
                }
            }
        }
        needed
    }
}
