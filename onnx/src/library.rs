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
        let function = self.functions.get(&(domain, name, &node.overload));
        match self.standard.get(&*full_name(node)) {
            Some(&expansion) if domain.is_empty() || function.is_none() => {
                Some(Meaning::Standard(expansion))
            }
            _ => function.map(|&function| Meaning::Function(function)),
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
                match self.find(node) {
                    Some(Meaning::Function(f)) if called.insert(std::ptr::from_ref(f)) => {
                        bodies.push((&f.nodes, &f.opsets));
                    }
                    Some(_) => {}
                    None => _ = missing.insert(with_reason(full_name(node))),
                }
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        Err(ImportError::MissingOperators(missing.into_iter().collect()))
    }
}

/// The name of the node's operator, after its domain unless that is the standard one.
fn full_name(node: &proto::Node) -> String {
    match proto::domain(&node.domain) {
        "" => node.operator.clone(),
        domain => format!("{domain}.{}", node.operator),
    }
}

/// The name of a missing operator, and why it is missing if that is by design.
fn with_reason(name: String) -> String {
    let reason = match name.rsplit_once('.').unwrap_or(("", &name)) {
        ("", "RegexFullMatch" | "StringConcat" | "StringNormalizer" | "StringSplit")
        | ("", "TfIdfVectorizer")
        | ("ai.onnx.ml", "CategoryMapper")
        | ("com.microsoft", "Tokenizer") => "strings are out of scope: process the text first",
        ("ai.onnx.ml", "CastMap" | "DictVectorizer") => "maps are out of scope: give a tensor",
        ("", "ImageDecoder") => "image decoding is out of scope: give the pixels",
        ("ai.onnx.preview.training", _) => "ONNX's training operators are out of scope",
        ("com.microsoft.nchwc", _) => {
            "its layout is one processor's: have ONNX Runtime optimize at ORT_ENABLE_EXTENDED"
        }
        _ => return name,
    };
    format!("{name} ({reason})")
}

/// The version of `domain` among `opsets`. ONNX Runtime's tools may leave out their own, which has one.
pub fn opset(opsets: &[proto::Opset], domain: &str) -> Option<i64> {
    let is_wanted = |opset: &&proto::Opset| proto::domain(&opset.domain) == proto::domain(domain);
    let listed = opsets.iter().find(is_wanted).map(|opset| opset.version);
    listed.or((domain == "com.microsoft").then_some(1))
}
