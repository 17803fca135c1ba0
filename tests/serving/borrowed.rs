//! Inputs and outputs in the caller's own memory.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use pleach::{
    DType, Destination, DeviceKind, Graph, Input, Observer, Opaque, ProgramOptions, Tensor, shape,
};

use crate::harness::{assert_says, both, cpu, noise};

/// Has a result of every kind: computed, the same twice, an input, a constant, and `bool`s.
fn assorted() -> Graph {
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape!["n", 3]);
    let y = x.matmul(g.constant(noise(&[3, 3], 1))).tanh();
    let outputs = [("y", y), ("again", y), ("same", x), ("sign", x.less(0))];
    outputs.into_iter().for_each(|(name, value)| g.output(name, value));
    g.output("fixed", g.constant(noise(&[37, 3], 2)));
    g
}

#[test]
fn slices_give_what_tensors_give() {
    for engine in both() {
        let (program, x) = (engine.compile(&assorted()).unwrap(), noise(&[37, 3], 3));
        let expected = program.run([("x", &x)]).unwrap();
        // One element in, so that nothing is aligned for vectors.
        let mut memory = [&[0.0], x.as_slice::<f32>().unwrap()].concat();
        let input = || [("x", Input::slice(&[37, 3], &memory[1..]).unwrap())];

        let names = ["y", "again", "same", "fixed"];
        let (mut floats, mut signs) = ([[7.0_f32; 113]; 4], [false; 111]);
        let slices = floats.iter_mut().map(|slice| Destination::from(&mut slice[1..112]));
        let slices = names.into_iter().zip(slices).chain([("sign", signs[..].as_mut().into())]);
        program.run_into(input(), slices).unwrap();
        for (name, floats) in names.iter().zip(&floats) {
            assert_eq!(floats[1..112], *expected[name].as_slice::<f32>().unwrap(), "{name}");
            assert_eq!([floats[0], floats[112]], [7.0; 2]);
        }
        assert_eq!(signs, expected["sign"].as_slice::<bool>().unwrap());

        let (now, later) = (program.run(input()).unwrap(), program.submit(input()));
        let on_device = program.run_on_device(input()).unwrap();
        memory.fill(0.0);
        for outputs in [now, pollster::block_on(later).unwrap(), on_device.to_host().unwrap()] {
            assert!(outputs.iter().eq(expected.iter()));
        }
    }
}

#[test]
fn the_cpu_works_in_the_slices_themselves() {
    const LENGTH: usize = 1 << 18;
    let g = Graph::new();
    g.output("y", g.input("x", DType::I32, shape![LENGTH]) * 2);
    let (engine, x, mut y) = (cpu(), vec![21; LENGTH], vec![0; LENGTH]);
    let program = engine.compile(&g).unwrap();
    program.run_into([("x", Input::slice(&[LENGTH], &x).unwrap())], [("y", &mut y[..])]).unwrap();
    assert_eq!(y, vec![42; LENGTH]);
    let memory = engine.device(DeviceKind::Cpu).unwrap().memory();
    assert!(memory.in_use + memory.pooled < size_of_val(&y[..]) as u64, "{memory:?}");
}

#[test]
fn users_code_may_keep_its_operands_or_panic() {
    let kept = Arc::new(Mutex::new(Vec::new()));
    let keeper = Arc::clone(&kept);
    let keep = move |operands: &[Tensor]| {
        keeper.lock().unwrap().push(operands[0].clone());
        Ok(operands[0].clone())
    };
    let g = Graph::new();
    let op = Opaque::new("keep", |types| Ok(types[0].clone()), keep);
    g.output("y", g.opaque(&op, &[g.input("x", DType::I32, shape![2])]));
    let (mut x, mut y) = ([1, 2], [0, 0]);
    let program = cpu().compile(&g).unwrap();
    program.run_into([("x", Input::slice(&[2], &x).unwrap())], [("y", &mut y[..])]).unwrap();
    x.fill(0);
    assert_eq!((y, kept.lock().unwrap().pop()), ([1, 2], Some(Tensor::from(vec![1, 2]))));

    let panics = ProgramOptions::new().observer(Observer::new(|_| panic!("as planned")));
    let program = cpu().compile_with(&assorted(), panics).unwrap();
    let run = || program.run([("x", Input::slice(&[1, 3], &[0.0_f32; 3]).unwrap())]);
    assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
}

#[test]
fn slices_that_do_not_fit_are_named() {
    let (program, x) = (cpu().compile(&assorted()).unwrap(), [("x", noise(&[2, 3], 1))]);
    assert_says(Input::slice(&[2, 3], &[0.0_f32; 5]), "5 elements do not fill the shape [2, 3]");
    let short = program.run_into(x.clone(), [("y", &mut [0.0_f32; 5][..])]);
    assert_says(short, r#"for "y" must hold 6 of f32, not 5 of f32"#);
    assert_says(program.run_into(x.clone(), [("y", &mut [0; 6][..])]), "not 6 of i32");
    assert_says(program.run_into(x, [("z", &mut [0; 6][..])]), r#"there is no output "z""#);
}
