//! Node order, functions, branches, and the user's own operators.

use pleach_graph::Tensor;
use pleach_onnx::Importer;

use crate::model::{FLOAT, Model, assert_says, floats, names, node, opsets, run};
use crate::proto;

fn of_x(nodes: &str) -> Model {
    Model::default().input("x", FLOAT, "2").nodes(nodes).outputs("y")
}

fn function(name: &str, body: &str) -> proto::Function {
    proto::Function {
        name: name.into(),
        domain: "local".into(),
        inputs: names("a"),
        outputs: names("b"),
        nodes: body.split(';').map(node).collect(),
        opsets: opsets(),
        ..Default::default()
    }
}

#[test]
fn nodes_may_come_in_any_order() {
    let graph = of_x("y = Mul t t; t = Add x x").import();
    assert_eq!(run(&graph, &[floats(&[1.0, 2.0])]), Ok(vec![floats(&[4.0, 16.0])]));
}

#[test]
fn an_output_that_is_listed_twice_is_given_once() {
    let graph = of_x("y = Neg x").outputs("y y").import();
    assert_eq!(run(&graph, &[floats(&[1.0, 2.0])]), Ok(vec![floats(&[-1.0, -2.0])]));
}

#[test]
fn malformed_graphs_say_what_is_wrong() {
    assert_says(of_x("y = Add x t; t = Neg y").problem(), "cycle");
    assert_says(of_x("y = Add x ghost").problem(), r#""ghost" is undefined"#);
    assert_says(of_x("y = Neg x; y = Abs x").problem(), "defined twice");
    assert_says(of_x("y = Gather x i").ints("i", &[2]).problem(), "out of range");
    let misnamed = of_x("y = Neg x").import_with(&Importer::new().given("z", &floats(&[])));
    assert_says(misnamed.unwrap_err(), r#"its inputs are ["x"]"#);
}

#[test]
fn one_error_lists_every_missing_operator() {
    let mut model = of_x("t = Unheard x; u = local.Outer t; v = Unheard u; y = local.Odd v");
    model.functions.push(function("Outer", "b = Unseen a"));
    assert_says(model.problem(), ": Unheard, Unseen, local.Odd");
}

#[test]
fn functions_take_their_callers_attributes() {
    let mut model = of_x("y = local.Convert x @type=7");
    model.functions.push(function("Convert", "b = Cast a @to=@type"));
    assert_eq!(run(&model.import(), &[floats(&[1.5, 2.5])]), Ok(vec![vec![1_i64, 2].into()]));

    let mut endless = of_x("y = local.Again x");
    endless.functions.push(function("Again", "b = local.Again a"));
    assert_says(endless.problem(), "calls itself");
}

#[test]
fn a_branch_is_chosen_by_a_condition_on_shapes() {
    for (size, expected) in [(2, [-1.0, 2.0]), (3, [1.0, 2.0])] {
        let mut model = of_x("n = Shape x; c = Equal n size; y = If c").ints("size", &[size]);
        for (name, body) in [("then_branch", "r = Neg x"), ("else_branch", "r = Abs x")] {
            let graph = Some(Box::new(Model::default().nodes(body).outputs("r").graph));
            let attribute = proto::Attribute { name: name.into(), graph, ..Default::default() };
            model.graph.nodes[2].attributes.push(attribute);
        }
        assert_eq!(run(&model.import(), &[floats(&[1.0, -2.0])]), Ok(vec![floats(&expected)]));
    }
}

#[test]
fn a_branch_that_fails_says_why() {
    for bodies in [["r = Neg ghost", "r = Abs x"], ["r = Abs x", "r = Neg ghost"]] {
        let mut model = of_x("y = If c").input("c", crate::model::BOOL, "");
        for (name, body) in ["then_branch", "else_branch"].into_iter().zip(bodies) {
            let graph = Some(Box::new(Model::default().nodes(body).outputs("r").graph));
            let attribute = proto::Attribute { name: name.into(), graph, ..Default::default() };
            model.graph.nodes[0].attributes.push(attribute);
        }
        assert_says(model.problem(), r#""ghost" is undefined"#);
    }
}

#[test]
fn a_sequence_of_even_parts_takes_one_of_another_shape() {
    let nodes = "s = SplitToSequence x; t = SequenceInsert s x; y = ConcatFromSequence t @axis=0";
    let joined = floats(&[1.0, 2.0, 1.0, 2.0]);
    assert_eq!(run(&of_x(nodes).import(), &[floats(&[1.0, 2.0])]), Ok(vec![joined]));
}

#[test]
fn a_text_attribute_that_is_misspelled_is_refused() {
    let model = Model::default().input("x", FLOAT, "1 2 2");
    let mut model = model.nodes("y = TensorScatter x x").outputs("y");
    let (string, kind) = (b"round".into(), proto::AttributeKind::String as i32);
    let attribute = proto::Attribute { name: "mode".into(), string, kind, ..Default::default() };
    model.graph.nodes[0].attributes.push(attribute);
    assert_says(model.problem(), r#"its mode "round" is none of ["linear", "circular"]"#);
}

#[test]
fn users_add_operators_and_build_on_the_result() {
    let importer = Importer::new().operator("local", "Power", |node| {
        Ok(vec![node.input(0)?.pow(node.int("of").ok_or("no power")?)])
    });
    let graph = of_x("y = local.Power x @of=3").import_with(&importer).unwrap();
    graph.output("total", graph.remove_output("y").unwrap().sum(0));
    assert_eq!(run(&graph, &[floats(&[1.0, 2.0])]), Ok(vec![floats(&[9.0])]));
}

#[test]
fn an_initializer_is_a_constant_unless_its_input_is_given() {
    let model = || {
        let inputs = Model::default().input("w", crate::model::INT64, "1").ints("w", &[5]);
        inputs.nodes("y = Neg w").outputs("y")
    };
    assert_eq!(run(&model().import(), &[]), Ok(vec![vec![-5_i64].into()]));
    let other = Tensor::from(vec![7_i64]);
    let graph = model().import_with(&Importer::new().given("w", &other)).unwrap();
    assert_eq!(run(&graph, &[other]), Ok(vec![vec![-7_i64].into()]));
}

#[test]
fn a_long_chain_fits_a_small_stack() {
    let mut model = Model::default().ints("v0", &[2]);
    for i in (0..20_000).rev() {
        model = model.nodes(&format!("v{} = Identity w{i}; w{i} = Abs v{i}", i + 1));
    }
    let graph = model.nodes("y = ConstantOfShape v20000").outputs("y").import();
    assert_eq!(run(&graph, &[]), Ok(vec![floats(&[0.0; 2])]));
}

#[test]
fn batch_norm_with_statistics_for_each_element_refuses_those_for_each_channel() {
    let model = Model::default().input("x", FLOAT, "1 2 2 2").input("p", FLOAT, "2");
    let model = model.nodes("y = BatchNormalization x p p p p @spatial=0").outputs("y");
    assert_says(model.problem(), "must be of the shape [2, 2, 2], not [2]");
}

#[test]
fn each_node_and_each_random_state_draws_its_own_numbers() {
    let nodes = "a = RandomUniformLike x; b = RandomUniformLike x";
    let graph = Model::default().input("x", FLOAT, "2").nodes(nodes).outputs("a b").import();
    let draw = |state: u32| run(&graph, &[floats(&[0.0; 2]), vec![state; 2].into()]).unwrap();
    assert_eq!(draw(0), draw(0));
    assert_ne!(draw(0)[0], draw(0)[1]);
    assert_ne!(draw(0)[0], draw(1)[0]);
    let dropout = Model::default().input("x", FLOAT, "2").nodes("y = Dropout x").outputs("y");
    assert_eq!(dropout.import().inputs().len(), 1);
}
