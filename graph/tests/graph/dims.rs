//! A dimension's canonical form has the value of the expression that it came from.

use pleach_graph::{Dim, Sizes};
use proptest::prelude::*;

/// An expression, and its value worked out on plain integers for `a = 7` and `b = 0`.
fn expressions() -> impl Strategy<Value = (Dim, i64)> {
    let leaves = prop_oneof![
        (-4..9_i64).prop_map(|number| (number.into(), number)),
        Just((Dim::named("a"), 7)),
        Just((Dim::named("b"), 0)),
    ];
    leaves.prop_recursive(3, 12, 2, |inner| {
        (0..6, inner.clone(), inner).prop_map(|(op, (x, i), (y, j))| match op {
            0 => (x + y, i + j),
            1 => (x - y, i - j),
            2 => (x * y, i * j),
            3 if j > 0 => (x.floor_div(y), i.div_euclid(j)),
            4 => (x.at_most(y), i.min(j)),
            _ => (x.at_least(y), i.max(j)),
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..Default::default() })]

    #[test]
    fn evaluating_substituting_and_printing_agree((dim, value) in expressions()) {
        let sizes = Sizes::from_iter([("a", 7), ("b", 0)]);
        prop_assert_eq!(dim.evaluate(&sizes), Some(value));
        prop_assert_eq!(dim.substitute(&|name| sizes.get(name).map(Dim::from)), Dim::from(value));
        prop_assert_eq!(dim.to_string().parse(), Ok(dim.clone()));
        prop_assert!(value >= 0 || !dim.is_never_negative());
    }

    #[test]
    fn a_product_divides_exactly((x, _) in expressions(), (y, _) in expressions()) {
        prop_assume!(y != Dim::ZERO);
        prop_assert_eq!((&x * &y).exact_div(&y), Some(x));
    }
}
