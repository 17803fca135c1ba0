//! Matrix products and convolutions, on every schedule.

use pleach_graph::{DType, Graph, Sliding, Value, shape};
use pleach_kernel::Runtime;

use super::{check, check_at, random};
use crate::harness::runtime;

fn input<'g>(g: &'g Graph, name: &str, shape: &[usize]) -> Value<'g> {
    g.input(name, DType::F32, shape)
}

fn weights<'g>(g: &'g Graph, shape: &[usize]) -> Value<'g> {
    g.constant(random(DType::F32, shape))
}

/// Rows, depth and columns: every tile height, tails of each kind, several slices and patches.
const SIZES: [[usize; 3]; 17] = [
    [1, 1, 1],
    [1, 67, 150],
    [2, 33, 64],
    [3, 130, 49],
    [4, 5, 33],
    [5, 64, 16],
    [11, 17, 100],
    [33, 4, 3],
    [23, 1100, 19],
    [150, 9, 270],
    [70, 45, 1],
    [70, 45, 3],
    [70, 45, 7],
    [1, 5000, 1],
    [7, 9000, 5],
    [2, 2101, 37],
    [13, 70, 72],
];

#[test]
fn products_of_any_size_in_any_layout() {
    for [rows, depth, columns] in SIZES {
        for (turned, is_constant) in (0..4).flat_map(|turned| [(turned, false), (turned, true)]) {
            let g = Graph::new();
            let operand = |name, shape: [usize; 2], is_turned: bool| {
                let stored = if is_turned { [shape[1], shape[0]] } else { shape };
                let is_weights = is_constant && (name == "b") == (rows <= 7 * columns);
                let x = if is_weights { weights(&g, &stored) } else { input(&g, name, &stored) };
                if is_turned { x.transpose(0, 1) } else { x }
            };
            let a = operand("a", [rows, depth], turned & 1 != 0);
            g.output("y", a.matmul(operand("b", [depth, columns], turned & 2 != 0)));
            check(&g);
        }
    }
}

#[test]
fn small_matrices_are_read_where_they_lie() {
    for [rows, depth, columns] in [[17, 17, 17], [30, 1, 5], [14, 40, 33], [20, 9, 64]] {
        for flipped in [None, Some(0), Some(1)] {
            let g = Graph::new();
            let (a, b) = (input(&g, "a", &[5, rows, depth]), input(&g, "b", &[5, depth, columns]));
            g.output("y", a.matmul(flipped.map_or(b, |axis| b.flip(axis))));
            check(&g);
        }
    }
}

#[test]
fn batches_of_small_matrices_with_every_shape_of_tile() {
    for columns in [8, 9, 16, 23, 31, 57] {
        let g = Graph::new();
        let a = g.input("a", DType::F32, shape!["batch", "rows", "depth"]);
        g.output("y", a.matmul(g.input("b", DType::F32, shape!["batch", "depth", columns])));
        let heights = (0..=7).map(|rows| [3, rows, 11]);
        let sizes = Vec::from_iter(heights.chain([[2, 4, 0], [90, 13, 10]]));
        check_at(&g, ["batch", "rows", "depth"], &sizes);
    }
}

#[test]
fn batches_of_small_matrices_through_views_and_epilogues() {
    let heads = |g, name| input(g, name, &[2, 13, 3, 13]).transpose(1, 2);
    let graphs: [Graph; 3] = Default::default();
    let [strided, turned, biased] = &graphs;
    strided.output("y", heads(strided, "a").matmul(heads(strided, "b")));
    turned.output("y", heads(turned, "a").transpose(2, 3).flip(2).matmul(heads(turned, "b")));
    let product = heads(biased, "a").matmul(heads(biased, "b"));
    biased.output("y", (product + input(biased, "bias", &[3, 1, 13])).relu());
    graphs.iter().for_each(check);
}

#[test]
fn a_patch_of_several_bands() {
    let g = Graph::new();
    g.output("y", input(&g, "a", &[3072, 150]).transpose(0, 1).matmul(input(&g, "b", &[3072, 9])));
    check(&g);
}

#[test]
fn named_sizes_may_change_or_be_zero() {
    let g = Graph::new();
    let a = g.input("a", DType::F32, shape!["batch", "rows", "depth"]);
    let b = g.input("b", DType::F32, shape!["batch", "depth", "columns"]);
    g.output("y", a.matmul(b) + 1.0);
    let sizes = [
        [2, 13, 40, 35],
        [3, 1, 40, 64],
        [1, 30, 20, 2],
        [2, 3, 0, 5],
        [2, 3, 0, 40],
        [0, 3, 4, 5],
        [2, 0, 4, 5],
        [2, 3, 4, 0],
        [300, 2, 3, 2],
    ];
    check_at(&g, ["batch", "rows", "depth", "columns"], &sizes);
}

#[test]
fn epilogues_with_several_outputs() {
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape!["batch", "length", 40]);
    let skip = g.input("skip", DType::F32, shape!["batch", "length", 52]);
    let y = x.matmul(weights(&g, &[40, 52])) + weights(&g, &[52]);
    g.output("y", y.gelu() + skip);
    g.output("narrow", y.cast(DType::F16));
    check_at(&g, ["batch", "length"], &[[2, 9], [1, 1]]);
}

#[test]
fn narrow_and_quantised_weights() {
    for (rows, is_turned) in [1, 5, 14].into_iter().flat_map(|rows| [(rows, false), (rows, true)]) {
        let stored = if is_turned { [70, 90] } else { [90, 70] };
        for dtype in [DType::F16, DType::BF16, DType::I8] {
            let g = Graph::new();
            let narrow = g.constant(random(dtype, &stored));
            let narrow = if is_turned { narrow.transpose(0, 1) } else { narrow };
            let y = match dtype {
                DType::I8 => {
                    input(&g, "x", &[rows, 90]).matmul(narrow.cast(DType::F32) * weights(&g, &[70]))
                }
                _ => g.input("x", dtype, [rows, 90]).matmul(narrow),
            };
            g.output("y", y);
            check(&g);
        }
    }
}

#[test]
fn products_of_doubles() {
    let g = Graph::new();
    let a = g.input("a", DType::F64, shape!["batch", "depth", "rows"]).transpose(1, 2);
    g.output("y", a.matmul(g.input("b", DType::F64, shape!["batch", "depth", "columns"])));
    let sizes = [[2, 13, 300, 35], [1, 110, 20, 140], [2, 9, 0, 9], [0, 9, 9, 9]];
    check_at(&g, ["batch", "rows", "depth", "columns"], &sizes);
}

#[test]
fn factors_read_through_views() {
    let g = Graph::new();
    let heads = input(&g, "heads", &[2, 3, 10, 8]).permute(&[0, 2, 1, 3]).reshape([2, 10, 24]);
    g.output("y", heads.matmul(weights(&g, &[30, 60]).slice(0, 3, 24).slice(1, 5, 41).flip(0)));
    check(&g);

    let g = Graph::new();
    let x = input(&g, "x", &[9, 20]).pad(0, 2, 3, 0.0).flip(1);
    g.output("y", x.matmul(input(&g, "w", &[18, 21]).pad(0, 1, 1, 0.5)));
    check(&g);
}

#[test]
fn a_constant_that_the_epilogue_reads_too_is_not_packed() {
    let g = Graph::new();
    let w = weights(&g, &[20, 20]);
    g.output("y", input(&g, "x", &[20, 20]).matmul(w) + w);
    check(&g);
}

#[test]
fn convolutions() {
    let padded = || Sliding::new().padding([1]);
    let cases: [(&[usize], &[usize], Sliding); 8] = [
        (&[2, 9, 11, 20], &[24, 20, 3, 3], padded()),
        (&[1, 5, 4, 600], &[5, 600, 3, 3], padded()),
        (&[1, 14, 13, 3], &[18, 3, 7, 7], Sliding::new().stride([2]).padding([3])),
        (&[1, 9, 9, 16], &[33, 16, 1, 1], Sliding::new().stride([2])),
        (&[2, 10, 7, 1], &[6, 1, 3, 3], padded()),
        (&[2, 31, 6], &[17, 6, 5], padded().dilation([2])),
        (&[1, 4, 5, 6, 7], &[9, 7, 3, 2, 3], padded()),
        (&[2, 6, 7, 24], &[36, 8, 3, 3], padded()),
    ];
    for ((image, filters, sliding), is_channels_last) in
        cases.iter().flat_map(|case| [(case, true), (case, false)])
    {
        let g = Graph::new();
        let last = image.len() - 1;
        let order: Vec<_> = [0, last].into_iter().chain(1..last).collect();
        let x = if is_channels_last {
            input(&g, "x", image).permute(&order)
        } else {
            input(&g, "x", &order.iter().map(|&axis| image[axis]).collect::<Vec<_>>())
        };
        // One kernel gives the product, and leaves its result in that layout.
        let mut y = x.conv(weights(&g, filters), None, sliding);
        while y.definition().0 != pleach_graph::Op::MatMul {
            y = y.definition().1[0];
        }
        g.output("y", y.relu());
        check(&g);
    }
}

#[test]
fn doubles_have_tiles_with_any_operands_and_an_epilogue() {
    for [rows, depth, columns] in [[6, 1, 6], [13, 300, 37], [150, 70, 9], [7, 5000, 8]] {
        let g = Graph::new();
        let a = g.input("a", DType::F32, [rows, depth]).cast(DType::F64);
        let b = g.input("b", DType::F64, [columns, depth]).transpose(0, 1);
        g.output("y", (a.matmul(b) + g.input("bias", DType::F64, [columns])).cast(DType::F32));
        let kernel = pleach_fusion::lower(&g.finish().unwrap()).unwrap().kernel;
        let offered = runtime(true).schedules(&kernel, &Default::default()).unwrap();
        assert_eq!(offered[0].name, "contraction/f64");
        check(&g);
    }
}
