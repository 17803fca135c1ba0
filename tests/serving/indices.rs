//! What the error for a bad index says.

use pleach::{DType, Error, Graph, Input, Tensor, shape};

use crate::harness::{assert_says, both, noise};

/// Two lookups in tables of one size. The second takes its indices from the first.
const LOOKUPS: &str = "input i: i32[n]
    next = i32[5] {1, 2, 77, 4, 0}
    j = gather(next, i, axis=0)
    output y = gather(i32[5] {9, 8, 7, 6, 5}, j, axis=0)";

#[test]
fn it_gives_the_op_its_origin_the_index_and_the_limit() {
    for engine in both() {
        let program = engine.compile(&LOOKUPS.parse().unwrap()).unwrap();
        for (indices, line, index) in [([0, -6, 2], 3, -6), ([0, 1, 2], 4, 77)] {
            let words = format!("gather at line {line}: the index {index} is out of range for 5");
            let borrowed = || [("i", Input::slice(&[3], &indices).unwrap())];
            let error = program.run(borrowed()).unwrap_err();
            assert!(
                matches!(error, Error::IndexOutOfRange { positions: 5, index: Some(own), .. } if own == index)
            );
            assert_says(Err::<(), _>(error), &words);
            assert_says(program.run_on_device(borrowed()).and_then(|own| own.wait()), &words);
            assert_says(pollster::block_on(program.submit(borrowed())), &words);
        }
    }
}

#[test]
fn a_sequence_that_outruns_its_positions_is_called_too_long() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape!["length", 4]);
    g.output("y", x + g.constant(noise(&[6, 4], 1)).gather(0, g.iota("length")));
    for engine in both() {
        let program = engine.compile(&g).unwrap();
        program.run([("x", Tensor::zeros(DType::F32, &[6, 4]))]).unwrap();
        let words = "the sequence is too long, with length = 7: the index 6 is out of range for 6";
        assert_says(program.run([("x", Tensor::zeros(DType::F32, &[7, 4]))]), words);
    }
}
