//! Finds what an operator means: the user's importer, a local function or a standard operator.

use std::collections::{BTreeSet, HashMap, HashSet};

use pleach_graph::Value;

use crate::operators::{self, Expansion};
use crate::{ImportError, Node, OPSETS, proto};

pub type Custom = dyn for<'g> Fn(&Node<'_, 'g>) -> Result<Vec<Value<'g>>, String> + Send + Sync;

pub enum Meaning<'m> {
    Custom(&'m Custom),
    Function(&'m proto::Function),
    Standard(Expansion),
    If,
}

pub struct Library<'m> {
    custom: HashMap<(&'m str, &'m str), &'m Custom>,
    functions: HashMap<(&'m str, &'m str, &'m str), &'m proto::Function>,
    standard: HashMap<&'static str, Expansion>,
}

impl<'m> Library<'m> {
    pub fn new(
        model: &'m proto::Model,
        custom: &'m HashMap<(String, String), Box<Custom>>,
    ) -> Self {
        let key = |f: &'m proto::Function| (proto::domain(&f.domain), &*f.name, &*f.overload);
        Self {
            custom: custom.iter().map(|((domain, name), f)| ((&**domain, &**name), &**f)).collect(),
            functions: model.functions.iter().map(|function| (key(function), function)).collect(),
            standard: operators::all().collect(),
        }
    }

    pub fn find(&self, node: &'m proto::Node) -> Option<Meaning<'m>> {
        let (domain, name) = (proto::domain(&node.domain), node.operator.as_str());
        if let Some(&custom) = self.custom.get(&(domain, name)) {
            return Some(Meaning::Custom(custom));
        }
        match (domain, name, self.standard.get(name)) {
            ("", "If", _) => Some(Meaning::If),
            ("", _, Some(&expansion)) => Some(Meaning::Standard(expansion)),
            _ => self.functions.get(&(domain, name, &node.overload)).map(|&f| Meaning::Function(f)),
        }
    }

    /// Checks that every operator that the model can reach has a meaning.
    pub fn check(
        &self,
        model: &'m proto::Model,
        main: &'m proto::Graph,
    ) -> Result<(), ImportError> {
        let (mut missing, mut called) = (BTreeSet::new(), HashSet::new());
        let mut bodies = vec![(&main.nodes, &model.opsets)];
        while let Some((nodes, opsets)) = bodies.pop() {
            if let Some(opset) = opset(opsets, "").filter(|opset| !OPSETS.contains(opset)) {
                return Err(ImportError::Opset(opset));
            }
            for node in nodes {
                bodies.extend(node.subgraphs().map(|graph| (&graph.nodes, opsets)));
                match (self.find(node), proto::domain(&node.domain)) {
                    (Some(Meaning::Function(f)), _) if called.insert(std::ptr::from_ref(f)) => {
                        bodies.push((&f.nodes, &f.opsets));
                    }
                    (Some(Meaning::Standard(_)), _) => {
                        let (name, since) =
                            (&node.operator, operators::earliest_opset(&node.operator));
                        if opset(opsets, "").is_some_and(|opset| opset < since) {
                            missing.insert(format!("{name} before opset {since}"));
                        }
                    }
                    (Some(_), _) => {}
                    (None, "") => _ = missing.insert(node.operator.clone()),
                    (None, domain) => _ = missing.insert(format!("{domain}.{}", node.operator)),
                }
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        Err(ImportError::MissingOperators(missing.into_iter().collect()))
    }
}

/// The version of `domain` among `opsets`.
pub fn opset(opsets: &[proto::Opset], domain: &str) -> Option<i64> {
    let is_wanted = |opset: &&proto::Opset| proto::domain(&opset.domain) == proto::domain(domain);
    opsets.iter().find(is_wanted).map(|opset| opset.version)
}
