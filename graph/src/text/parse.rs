//! Reads statements and expressions.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use super::attributes::Attributes;
use super::literal::{self, Literal};
use super::tokens::{Name, Token, Tokens};
use super::{ParseError, Parsed, VERSION, gradients, ops, terms, undefined};
use crate::{Arm, Branch, DType, Dag, DeviceKind, Fused, Graph, GraphError, Op, Value};

/// The newest version of the weights beside a text.
pub(super) const WEIGHTS_VERSION: i64 = 1;

/// Reads a whole graph.
pub(super) fn document(tokens: &mut Tokens<'_>) -> Parsed<Dag> {
    if heading(tokens)?.is_some() && tokens.weights.is_none() {
        let problem = "its weights are in a file beside it; open it with `Graph::load`".into();
        return Err(ParseError { line: 1, problem });
    }
    statements(tokens, Token::End)
}

/// Reads what comes before the statements, and gives the hash of the weights if they are apart.
pub(super) fn heading(tokens: &mut Tokens<'_>) -> Parsed<Option<String>> {
    version(tokens, "pleach", "the text form", VERSION)?;
    if !version(tokens, "weights", "the saved form", WEIGHTS_VERSION)? {
        return Ok(None);
    }
    let hash = tokens.string()?;
    // It becomes part of a file's name.
    let is_hash = hash.chars().all(|c| c.is_ascii_hexdigit());
    if is_hash { Ok(Some(hash)) } else { Err(tokens.error("the weights' hash is not hexadecimal")) }
}

/// Reads `keyword` and the version of `format`, if they are there.
fn version(tokens: &mut Tokens<'_>, keyword: &str, format: &str, newest: i64) -> Parsed<bool> {
    let is_there =
        tokens.peek() == Token::Word(keyword) && tokens.peek_second()? != Token::Mark('=');
    if is_there {
        let start = tokens.clone();
        tokens.advance()?;
        // Looked at before it is passed, since what follows may not lex in this version.
        let version =
            if let Token::Number(text) = tokens.peek() { text.parse().ok() } else { None };
        match version {
            Some(known) if (1..=newest).contains(&known) => tokens.advance()?,
            Some(newer) if newer > newest => {
                return Err(start.error(format!(
                    "the graph is in version {newer} of {format}, and this release reads up \
                     to version {newest}; upgrade Pleach"
                )));
            }
            _ => return Err(tokens.expected("a version number")),
        }
    }
    Ok(is_there)
}

fn statements(tokens: &mut Tokens<'_>, end: Token<'_>) -> Parsed<Dag> {
    let graph = Graph::new();
    let mut scope = Scope {
        graph: &graph,
        values: HashMap::new(),
        gradients: RefCell::default(),
        statement: tokens.clone(),
    };
    while !tokens.accept(end)? {
        scope.statement(tokens)?;
    }
    Ok(graph.into_dag())
}

fn body(tokens: &mut Tokens<'_>) -> Parsed<Dag> {
    tokens.expect('{')?;
    statements(tokens, Token::Mark('}'))
}

fn branch(tokens: &mut Tokens<'_>) -> Parsed<Op> {
    let mut arms = Vec::new();
    tokens.expect('{')?;
    while tokens.accept(Token::Word("arm"))? {
        arms.push(Arm { gate: terms::gate(tokens)?, body: body(tokens)? });
    }
    tokens.expect('}')?;
    Ok(Op::Branch(Arc::new(Branch { arms })))
}

/// One graph being read. A region's body sees none of the names around it.
struct Scope<'g, 't> {
    graph: &'g Graph,
    values: HashMap<Name, Value<'g>>,
    /// By loss and target.
    gradients: RefCell<HashMap<[Value<'g>; 2], Value<'g>>>,
    /// The start of the statement being read.
    statement: Tokens<'t>,
}

enum Argument<'g, 't> {
    Value(Value<'g>),
    Literal(Literal<'t>),
}

impl<'g, 't> Scope<'g, 't> {
    fn statement(&mut self, tokens: &mut Tokens<'t>) -> Parsed<()> {
        self.statement = tokens.clone();
        let (graph, line) = (self.graph, tokens.line());
        if tokens.peek_second()? == Token::Mark('=') {
            let name = tokens.name()?;
            tokens.advance()?;
            let value = self.expression(tokens)?;
            self.define(name, value)
        } else if tokens.accept(Token::Word("input"))? {
            let name = tokens.string()?;
            tokens.expect(':')?;
            let ty = terms::ty(tokens)?;
            let value = self.build(line, || graph.input(&name, ty.dtype, ty.shape))?;
            self.define(Name::Plain(name), value)
        } else if tokens.accept(Token::Word("constant"))? {
            let name = tokens.string()?;
            tokens.expect('=')?;
            let tensor = literal::constant(tokens)?;
            let value = self.build(line, || graph.named_constant(&name, tensor))?;
            self.define(Name::Plain(name), value)
        } else if tokens.accept(Token::Word("output"))? {
            let name = tokens.string()?;
            let value = if tokens.accept(Token::Mark('='))? {
                self.expression(tokens)?
            } else {
                self.look_up(&Name::Plain(name.clone()), line)?
            };
            self.build(line, || graph.output(&name, value))
        } else if tokens.accept(Token::Word("update"))? {
            let state = self.look_up(&tokens.name()?, line)?;
            tokens.expect('=')?;
            let next = self.expression(tokens)?;
            self.build(line, || graph.update(state, next))
        } else if tokens.accept(Token::Word("pin"))? {
            let value = self.look_up(&tokens.name()?, line)?;
            tokens.word("`to`", |word| (word == "to").then_some(()))?;
            _ = value.on(tokens.word("`cpu` or `wgpu`", DeviceKind::from_name)?);
            Ok(())
        } else {
            Err(tokens.expected("`input`, `constant`, `output`, `update`, `pin` or `NAME = ...`"))
        }
    }

    fn define(&mut self, name: Name, value: Value<'g>) -> Parsed<()> {
        match self.values.insert(name.clone(), value) {
            Some(_) => Err(self.statement.error(format!("{name} is defined twice"))),
            None => Ok(()),
        }
    }

    fn look_up(&self, name: &Name, line: usize) -> Parsed<Value<'g>> {
        let missing = || ParseError { line, problem: undefined::explain(name, &self.statement) };
        self.values.get(name).copied().ok_or_else(missing)
    }

    fn expression(&self, tokens: &mut Tokens<'t>) -> Parsed<Value<'g>> {
        let line = tokens.line();
        match (tokens.peek(), tokens.peek_second()?) {
            (Token::Word(_), Token::Mark('(')) => self.call(tokens),
            (Token::Word(_), Token::Mark('[' | '{')) => {
                let tensor = literal::constant(tokens)?;
                self.build(line, || self.graph.constant(tensor))
            }
            (first, _) if Literal::starts_with(first) => Err(untyped_number(line)),
            (Token::Mark(_) | Token::End, _) => Err(tokens.expected("a value")),
            _ => self.look_up(&tokens.name()?, line),
        }
    }

    fn call(&self, tokens: &mut Tokens<'t>) -> Parsed<Value<'g>> {
        let line = tokens.line();
        let name = tokens.word("an op", Some)?;
        let (mut arguments, mut attributes) = (Vec::new(), Attributes::default());
        tokens.expect('(')?;
        tokens.list(')', |tokens| {
            if tokens.peek_second()? == Token::Mark('=') {
                return attributes.read_one(tokens);
            }
            arguments.push(if Literal::starts_with(tokens.peek()) {
                Argument::Literal(Literal::read(tokens)?)
            } else {
                Argument::Value(self.expression(tokens)?)
            });
            Ok(())
        })?;
        let operands = self.operands(name, &arguments, line)?;
        let fault = |problem| ParseError { line, problem: format!("{name:.80}: {problem}") };
        let op = match name {
            "gradient" => {
                attributes.finish().map_err(fault)?;
                let pair = operands.try_into().map_err(|_| "it takes a loss and a value".into());
                return self.gradient(pair.map_err(fault)?, line);
            }
            "branch" => branch(tokens)?,
            "if" => {
                let then = body(tokens)?;
                tokens.word("`else`", |word| (word == "else").then_some(()))?;
                ops::conditional([then, body(tokens)?], &mut attributes).map_err(fault)?
            }
            "loop" | "while" => {
                ops::repetition(name, body(tokens)?, &mut attributes).map_err(fault)?
            }
            "fused" => {
                let backing = ops::backing(&mut attributes).map_err(fault)?;
                Op::Fused(Arc::new(Fused { backing, body: body(tokens)? }))
            }
            _ => {
                let expand = || ops::shorthand(name, &operands, &mut attributes);
                if let Some(value) = self.build(line, expand)?.map_err(fault)? {
                    return attributes.finish().map(|()| value).map_err(fault);
                }
                let rank = operands.first().map_or(0, |first| first.rank());
                ops::primitive(name, rank, &mut attributes).map_err(fault)?
            }
        };
        attributes.finish().map_err(fault)?;
        self.build(line, || self.graph.apply(op, &operands))
    }

    /// The first gradient of a loss also builds those that later statements ask for.
    fn gradient(&self, pair @ [loss, target]: [Value<'g>; 2], line: usize) -> Parsed<Value<'g>> {
        if let Some(&known) = self.gradients.borrow().get(&pair) {
            return Ok(known);
        }
        let later = gradients::ahead(&self.statement).into_iter().filter_map(|[own, target]| {
            let is_wanted =
                |x: &Value| self.values.get(&own) == Some(&loss) && x.dtype().is_float();
            self.values.get(&target).copied().filter(is_wanted)
        });
        let targets: Vec<_> = [target].into_iter().chain(later).collect();
        let found = self.build(line, || self.graph.gradients(loss, &targets))?;
        let pairs = targets.into_iter().map(|target| [loss, target]);
        self.gradients.borrow_mut().extend(pairs.zip(found.iter().copied()));
        Ok(found[0])
    }

    /// Makes each bare number a constant, with the dtype of the first operand that has one.
    fn operands(
        &self,
        op: &str,
        arguments: &[Argument<'g, 't>],
        line: usize,
    ) -> Parsed<Vec<Value<'g>>> {
        let conditions = usize::from(op == "select");
        let dtype = arguments.iter().skip(conditions).find_map(|argument| match argument {
            Argument::Value(value) => Some(value.dtype()),
            Argument::Literal(_) => None,
        });
        let operand = |(position, argument): (usize, &Argument<'g, 't>)| match argument {
            Argument::Value(value) => Ok(*value),
            Argument::Literal(literal) => {
                let dtype = match (op, position) {
                    ("select" | "if" | "while", 0) => DType::Bool,
                    ("gather", 1) | ("update_slice", 2) => DType::I64,
                    _ => dtype.ok_or_else(|| untyped_number(line))?,
                };
                let tensor = literal.to_tensor(dtype)?;
                self.build(line, || self.graph.constant(tensor))
            }
        };
        arguments.iter().enumerate().map(operand).collect()
    }

    /// Calls the builder on behalf of `line`.
    fn build<T>(&self, line: usize, call: impl FnOnce() -> T) -> Parsed<T> {
        self.graph.describe_origin(Some(&format!("line {line}")));
        let built = call();
        let problem = match self.graph.check() {
            Ok(()) => return Ok(built),
            Err(GraphError::Op { op, problem, .. }) => format!("{op}: {problem}"),
            Err(other) => other.to_string(),
        };
        Err(ParseError { line, problem })
    }
}

fn untyped_number(line: usize) -> ParseError {
    ParseError {
        line,
        problem: "nothing gives this number a dtype; write it like `f32 {1.0}`".into(),
    }
}
