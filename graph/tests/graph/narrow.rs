//! Packing numbers that have no dtype.

use pleach_graph::{DType, Graph, Narrow, Sizes, Tensor, Value, reference};

fn apply(x: impl Into<Tensor>, op: impl Fn(Value<'_>) -> Value<'_>) -> Tensor {
    let g = Graph::new();
    g.output("y", op(g.constant(x)));
    reference::evaluate(&g.finish().unwrap(), &[], &Sizes::default()).unwrap().remove(0)
}

fn packed(x: impl Into<Tensor>, narrow: Narrow) -> Vec<u8> {
    apply(x, |x| x.pack(narrow)).as_slice().unwrap().to_vec()
}

#[test]
fn packed_bytes_are_those_that_the_formats_define() {
    assert_eq!(packed(vec![1_u8, 2, 15, 0x13], Narrow::U4), [0x21, 0x3F]);
    assert_eq!(packed(vec![-8_i8, 7, -1, 0], Narrow::I4), [0x78, 0x0F]);
    assert_eq!(packed(vec![0_u8, 1, 2, 3], Narrow::U2), [0b11_10_01_00]);
    assert_eq!(packed(vec![-2_i8, -1, 0, 1], Narrow::I2), [0b01_00_11_10]);
    let floats = || vec![1.0, -2.0, 1e9, f32::NEG_INFINITY, f32::NAN, -1e-30];
    assert_eq!(packed(floats(), Narrow::F8E4M3), [0x38, 0xC0, 0x7E, 0xFE, 0x7F, 0x80]);
    assert_eq!(packed(floats(), Narrow::F8E4M3Fnuz), [0x40, 0xC8, 0x7F, 0xFF, 0x80, 0]);
    assert_eq!(packed(floats(), Narrow::F8E5M2), [0x3C, 0xC0, 0x7B, 0xFC, 0x7F, 0x80]);
    assert_eq!(packed(floats(), Narrow::F8E5M2Fnuz), [0x40, 0xC4, 0x7F, 0xFF, 0x80, 0]);
    assert_eq!(packed(floats(), Narrow::F4E2M1), [0xC2, 0xF7, 0x80]);
    assert_eq!(packed(vec![1.0, 7.9, 0.25, f32::NAN], Narrow::F8E8M0), [127, 129, 125, 255]);
}

#[test]
fn every_byte_of_numbers_comes_back_from_unpacking() {
    for &narrow in Narrow::ALL {
        let numbers = apply(Vec::from_iter(0..=u8::MAX), |x| x.unpack(narrow));
        for (byte, again) in packed(numbers.clone(), narrow).into_iter().enumerate() {
            let is_nan = narrow.bits() == 8 && numbers.get(byte).to_f64().is_nan();
            assert!(is_nan || usize::from(again) == byte, "{narrow}: {byte} became {again}");
        }
    }
}

#[test]
fn a_float_is_packed_as_its_nearer_neighbour_or_the_even_one() {
    for narrow in [Narrow::F8E4M3, Narrow::F8E4M3Fnuz, Narrow::F8E5M2, Narrow::F8E5M2Fnuz] {
        let levels = apply(Vec::from_iter(0..0x80_u8), |x| x.unpack(narrow));
        let pairs = (0_u8..).zip(levels.as_slice::<f32>().unwrap().windows(2));
        for (low, pair) in pairs.filter(|(_, pair)| pair[1].is_finite()) {
            let tie = pair[0].midpoint(pair[1]);
            let codes = packed(vec![tie.next_down(), tie, tie.next_up()], narrow);
            assert_eq!(codes, [low, low + low % 2, low + 1], "{narrow} around {tie}");
        }
    }
}

#[test]
fn packing_needs_whole_bytes_of_the_right_dtype() {
    for (dtype, shape) in [(DType::I8, &[2, 3][..]), (DType::U8, &[4]), (DType::I8, &[])] {
        let g = Graph::new();
        g.output("y", g.input("x", dtype, shape).pack(Narrow::I4));
        let error = g.check().unwrap_err().to_string();
        assert!(error.contains("narrow.rs") && error.contains("not rows of i8"), "{error}");
    }
}
