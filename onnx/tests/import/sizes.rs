//! Named dimensions, and inputs that shapes depend on.

use pleach_graph::{Graph, Shape, Tensor, shape};
use pleach_onnx::Importer;

use crate::model::{FLOAT, INT64, Model, assert_says, floats, run};

fn shape_of(graph: &Graph, output: &str) -> Shape {
    graph.find_output(output).unwrap().shape()
}

#[test]
fn shape_arithmetic_keeps_names() {
    let model = Model::default().input("x", FLOAT, "batch length 6").ints("rest", &[-1, 3]);
    let graph = model
        .nodes("s = Shape x @end=1; t = Concat s rest @axis=0; y = Reshape x t")
        .outputs("y")
        .import();
    assert_eq!(shape_of(&graph, "y").to_string(), "[batch, 2 * length, 3]");
}

#[test]
fn an_input_becomes_a_constant_only_if_it_is_given_and_a_shape_needs_it() {
    let model = || {
        let inputs = Model::default().input("x", FLOAT, "4").input("to", INT64, "2");
        inputs.nodes("y = Reshape x to").outputs("y")
    };
    let (x, to) = (floats(&[0.0; 4]), |sizes: [i64; 2]| Tensor::from(sizes.to_vec()));
    let open = model().import_with(&Importer::new().sample("to", &to([2, 2]))).unwrap();
    assert_eq!(run(&open, &[x.clone(), to([-1, 1])]).unwrap()[0].shape(), [4, 1]);
    assert!(
        [[3, 1], [5, 1], [-2, -2]].iter().all(|&bad| run(&open, &[x.clone(), to(bad)]).is_err())
    );
    let importer = Importer::new().given("x", &x).given("to", &to([2, 2]));
    let graph = model().import_with(&importer).unwrap();
    assert!(graph.find_input("x").is_some() && graph.find_input("to").is_none());
    assert_eq!(shape_of(&graph, "y"), shape![2, 2]);
}

#[test]
fn slices_of_a_named_axis_are_clamped_as_those_of_a_numbered_one() {
    let bounds = [i64::MIN, -7, -3, -1, 0, 1, 2, 7, i64::MAX];
    for (start, end) in bounds.iter().flat_map(|&start| bounds.map(|end| (start, end))) {
        for step in [1, 2, -1, -3] {
            let sliced = |size: &str| {
                let model = Model::default().input("x", INT64, size).ints("axis", &[0]);
                let model = model.ints("a", &[start]).ints("b", &[end]).ints("step", &[step]);
                model.nodes("y = Slice x a b axis step").outputs("y").import()
            };
            let named = sliced("n");
            for size in 1..9 {
                let x = [Tensor::from(Vec::from_iter(0..size))];
                let fixed = run(&sliced(&i64::to_string(&size)), &x);
                assert_eq!(run(&named, &x), fixed, "{start}:{end}:{step} of {size}");
            }
        }
    }
}

#[test]
fn a_bound_of_either_sign_is_resolved_at_run_time() {
    let model = Model::default().input("x", INT64, "5").input("z", FLOAT, "n").ints("two", &[2]);
    let graph = model
        .ints("end", &[5])
        .nodes("n = Shape z; start = Sub n two; y = Slice x start end")
        .outputs("y")
        .import();
    let tail = |n| run(&graph, &[vec![0_i64, 1, 2, 3, 4].into(), floats(&vec![0.0; n])]).unwrap();
    assert_eq!(tail(1), [vec![4_i64].into()]);
    assert_eq!(tail(5), [vec![3_i64, 4].into()]);
}

#[test]
fn a_sequence_longer_than_its_table_is_refused() {
    let model = || {
        let model = Model::default().input("x", INT64, "n").ints("table", &[10, 20, 30]);
        let nodes = "n = Shape x; part = Slice table zero n; y = Add x part";
        model.ints("zero", &[0]).nodes(nodes).outputs("y")
    };
    assert_says(model().import_with(&Importer::new().dim("n", 4)).unwrap_err(), "is too long");
    let graph = model().import();
    assert_eq!(run(&graph, &[vec![1_i64, 2].into()]), Ok(vec![vec![11_i64, 22].into()]));
    let problem = run(&graph, &[vec![0_i64; 4].into()]).unwrap_err();
    assert_says(problem, "the sequence is too long: n must be at most 3, with n = 4");
}

/// The lengths up to 8 that `nodes` accept for both `x` and `mask`. They may read `cut = x[:5]`.
fn accepted_lengths(nodes: &str) -> Vec<usize> {
    let model = Model::default().input("x", INT64, "n").input("mask", INT64, "n");
    let model = model.ints("zero", &[0]).ints("two", &[2]).ints("five", &[5]).ints("pair", &[1, 1]);
    let graph = model.nodes("cut = Slice x zero five").nodes(nodes).outputs("y cut").import();
    let ones = |n| Tensor::from(vec![1_i64; n]);
    (1..=8).filter(|&n| run(&graph, &[ones(n), ones(n)]).is_ok()).collect()
}

#[test]
fn a_slice_restricts_its_axis_no_more_than_the_model_does() {
    assert_eq!(accepted_lengths("y = Mul mask cut"), [1, 2, 3, 4, 5]);
    assert_eq!(accepted_lengths("s = Shape mask; y = Reshape cut s"), [1, 2, 3, 4, 5]);
    assert_eq!(
        accepted_lengths("head = Slice x zero two; y = Mul head pair"),
        [2, 3, 4, 5, 6, 7, 8]
    );
    let both = "head = Slice x zero two; z = Mul head pair; y = Mul mask cut";
    assert_eq!(accepted_lengths(both), [2, 3, 4, 5]);
}

#[test]
fn a_named_bound_may_be_past_the_end() {
    let model = Model::default().input("x", INT64, "n").input("z", INT64, "m").ints("zero", &[0]);
    let graph =
        model.nodes("m = Shape z; cut = Slice x zero m; y = Add x cut").outputs("y").import();
    let inputs = [vec![1_i64, 2].into(), vec![0_i64; 3].into()];
    assert_eq!(run(&graph, &inputs), Ok(vec![vec![2_i64, 4].into()]));
}

#[test]
fn two_names_for_one_size_are_equated_unless_the_given_sizes_differ() {
    let model = || {
        let inputs = Model::default().input("a", FLOAT, "rows").input("b", FLOAT, "count");
        inputs.nodes("y = Add a b").outputs("y")
    };
    assert_eq!(model().import().find_input("b").unwrap().shape(), shape!["rows"]);
    let graph = model().import_with(&Importer::new().dim("rows", 3).dim("count", 1)).unwrap();
    assert_eq!(shape_of(&graph, "y"), shape![3]);
}

#[test]
fn a_misspelt_dimension_is_an_error_that_lists_the_names() {
    let model = Model::default().input("a", FLOAT, "batch").nodes("y = Neg a").outputs("y");
    let problem = model.import_with(&Importer::new().dim("bacth", 8)).unwrap_err();
    assert_says(problem, r#"dimension "bacth": no input has it; the named ones are ["batch"]"#);
}

#[test]
fn a_dimension_that_contradicts_an_input_is_an_error() {
    let model = Model::default().input("a", FLOAT, "n").nodes("y = Neg a").outputs("y");
    let problem = model.import_with(&Importer::new().given("a", &floats(&[0.0; 2])).dim("n", 8));
    assert_says(problem.unwrap_err(), r#"dimension "n": it is given as 8, but input "a" has 2"#);
}

#[test]
fn inputs_that_disagree_on_a_name_are_the_error() {
    let model = Model::default().input("a", FLOAT, "n").input("b", FLOAT, "n").nodes("y = Add a b");
    let importer = Importer::new().given("a", &floats(&[0.0; 2])).given("b", &floats(&[0.0; 3]));
    let problem = model.outputs("y").import_with(&importer).unwrap_err();
    assert_says(problem, r#"input "b": its shape [n] is [2] here, not [3]"#);
}

#[test]
fn sizes_that_explode_are_left_to_the_run_or_refused() {
    let mut model =
        Model::default().input("x", FLOAT, "a b c d").nodes("s = Shape x; p0 = ReduceSum s");
    for i in 0..40 {
        model = model.nodes(&format!("p{} = Mul p{i} p{i}", i + 1));
    }
    let computed = model.nodes("y = ConstantOfShape p40").outputs("y").import();
    assert!(shape_of(&computed, "y")[0].as_name().is_some());
    let huge = Model::default().ints("size", &[1 << 40, 1 << 40]).nodes("y = ConstantOfShape size");
    assert_says(huge.outputs("y").problem(), "too large");
}

#[test]
fn a_run_chooses_axes_and_refuses_those_that_do_not_suit() {
    let chosen = |nodes: &str| {
        let model = Model::default().input("x", FLOAT, "1 2 1").input("axes", INT64, "2");
        let sampled = Importer::new().sample("axes", &vec![0_i64, 2].into());
        let graph = model.nodes(nodes).outputs("y").import_with(&sampled).unwrap();
        let x = floats(&[1.0, 2.0]).reshape(&[1, 2, 1]).unwrap();
        move |axes: [i64; 2]| run(&graph, &[x.clone(), axes.to_vec().into()])
    };
    let (sum, squeeze) = (chosen("y = ReduceSum x axes @keepdims=0"), chosen("y = Squeeze x axes"));
    assert_eq!(sum([-1, 1]), Ok(vec![floats(&[3.0])]));
    assert_eq!([sum([0, 2]), squeeze([2, 0])], [(); 2].map(|()| Ok(vec![floats(&[1.0, 2.0])])));
    assert_says(sum([0, 3]).unwrap_err(), "out of range");
    assert_says(sum([1, 1]).unwrap_err(), "whose axes repeat or do not suit");
    assert_says(squeeze([0, 1]).unwrap_err(), "whose axes repeat or do not suit");
}

#[test]
fn axes_that_a_run_chooses_must_be_integers() {
    for nodes in ["y = Unsqueeze x axes", "y = Squeeze x axes", "y = ReduceSum x axes"] {
        let model = Model::default().input("x", FLOAT, "1 2 1").input("axes", FLOAT, "1");
        assert_says(model.nodes(nodes).outputs("y").problem(), "are f32[1], not integers");
    }
}
