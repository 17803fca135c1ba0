//! Pairs of past and present values as state.

use pleach_graph::{Dim, Tensor};
use pleach_onnx::Importer;

use crate::model::{FLOAT, INT64, Model, assert_says, floats, run};

fn appending() -> Model {
    let inputs = Model::default().input("past.0", FLOAT, "seen").input("x", FLOAT, "new");
    inputs.nodes("present.0 = Concat past.0 x @axis=0").outputs("y present.0")
}

fn with_room(capacity: usize) -> Importer {
    Importer::new().state("past.", "present.", capacity)
}

#[test]
fn a_cache_is_appended_to_and_its_length_read_off_the_mask() {
    let model = appending().input("mask", FLOAT, "total").nodes("y = Mul present.0 mask");
    let graph = model.import_with(&with_room(4)).unwrap();
    let step =
        |mask: &[f32]| run(&graph, &[floats(&[1.0, 2.0, 9.0, 9.0]), floats(&[3.0]), floats(mask)]);
    let expected = vec![floats(&[1.0, 0.0, 3.0]), floats(&[1.0, 2.0, 3.0, 9.0])];
    assert_eq!(step(&[1.0, 0.0, 1.0]), Ok(expected));
    assert_says(step(&[1.0; 5]).unwrap_err(), r#""past.0" is full: its capacity is 4"#);
}

#[test]
fn with_no_mask_the_length_is_an_input() {
    let graph = appending().nodes("y = Neg present.0").import_with(&with_room(3)).unwrap();
    assert!(graph.find_input("seen").is_some());
    let results =
        run(&graph, &[floats(&[1.0, 9.0, 9.0]), floats(&[2.0]), Tensor::from(vec![true])]);
    assert_eq!(results, Ok(vec![floats(&[-1.0, -2.0]), floats(&[1.0, 2.0, 9.0])]));
}

#[test]
fn a_pair_of_one_type_is_plain_state() {
    let model = || Model::default().input("past.h", FLOAT, "1").nodes("present.h = Neg past.h");
    let graph = model().outputs("present.h").import_with(&with_room(0)).unwrap();
    assert_eq!(graph.finish().unwrap().updates().len(), 1);
    assert_eq!(run(&graph, &[floats(&[2.0])]), Ok(vec![floats(&[-2.0])]));
    let unpaired = model().outputs("past.h").import_with(&with_room(0));
    assert_says(unpaired.unwrap_err(), r#"no output "present.h""#);
}

#[test]
fn a_model_builders_cache_keeps_its_names_and_becomes_state() {
    let nodes = "l = ReduceSum mask one @keepdims=0; last = Sub l one;\
        s = Shape mask @start=1; \
        y present.k present.v = GroupQueryAttention x x x past.k past.v last s \
        @num_heads=2 @kv_num_heads=2";
    let mut model = (Model::default().input("x", FLOAT, "batch length 8"))
        .input("mask", INT64, "batch total")
        .input("past.k", FLOAT, "batch 2 past head")
        .input("past.v", FLOAT, "batch 2 past head")
        .ints("one", &[1])
        .nodes(nodes)
        .outputs("y present.k present.v");
    model.graph.nodes[3].domain = "com.microsoft".into();
    let importer = Importer::new().dim("total", Dim::named("past") + "length");
    let graph = model.import_with(&importer.state("past.", "present.", 16)).unwrap();
    assert_eq!(graph.find_input("past.k").unwrap().shape().to_string(), "[batch, 2, 16, 4]");
}
