//! Powers, remainders, and exact quotients and roots.

use super::*;

fn expanded(op: BinaryOp, ty: Ty, machine: Machine) -> Kernel {
    machine.expand(&kernel(ty, |body, x, y| body.binary(op, x, y)))
}

fn power_by_constant(ty: Ty, machine: Machine, exponent: Scalar) -> Kernel {
    machine.expand(&kernel(ty, |body, x, _| {
        let exponent = body.constant(ty, exponent);
        body.binary(BinaryOp::Pow, x, exponent)
    }))
}

fn landmark_pairs(ty: Ty) -> Vec<(f64, f64)> {
    let values = landmarks(ty);
    values.iter().flat_map(|&x| values.iter().map(move |&y| (x, y))).collect()
}

fn check_power(ty: Ty, machine: Machine, kernel: &Kernel, x: f64, y: f64) {
    let (actual, exact) = (float_result(machine, kernel, x, y), libm::pow(x, y));
    let error = ulps(ty, actual, exact);
    let allowed = 4.0 + 3.0 * (y * x.abs().ln()).abs().min(y.abs() * 0.35).min(1e3);
    assert!(
        error <= allowed,
        "{x:e}^{y:e} is {actual:e}, {error} ulp off in {ty:?} on {machine:?}"
    );
}

#[test]
fn powers_are_within_their_bound() {
    for (ty, machine) in every_target() {
        let kernel = expanded(BinaryOp::Pow, ty, machine);
        let mut random = fastrand::Rng::with_seed(2);
        let mut pairs = landmark_pairs(ty);
        for _ in 0..1000 {
            let log_of_result = (2.0 * random.f64() - 1.0) * 1.1 * limits(ty)[1].ln();
            let (any, ordinary) = (any_float(ty, &mut random).abs(), 4.0 * random.f64());
            pairs.extend([any, ordinary].map(|x| (x, log_of_result / x.ln())));
            pairs.push((ordinary, 4.0 * random.f64() - 2.0));
            pairs.push((-ordinary, random.i32(-40..40).into()));
        }
        for (x, y) in pairs {
            check_power(ty, machine, &kernel, rounded(ty, x), rounded(ty, y));
        }
    }
}

#[test]
fn constant_exponents_keep_the_special_cases() {
    for (ty, machine) in every_target() {
        for y in landmarks(ty).into_iter().chain([4.0, 5.0]) {
            let kernel = power_by_constant(ty, machine, Scalar::Float(y));
            landmarks(ty).into_iter().for_each(|x| check_power(ty, machine, &kernel, x, y));
        }
    }
}

#[test]
fn whole_powers_that_fit_are_exact() {
    for (ty, machine) in every_target() {
        let kernel = expanded(BinaryOp::Pow, ty, machine);
        let power = |x: i32, y: i32| float_result(machine, &kernel, x.into(), y.into());
        for (x, y) in (-12..=12).flat_map(|x| (0..34).map(move |y| (x, y))) {
            let exact = i128::from(x).pow(y as u32);
            if rounded(ty, exact as f64) as i128 == exact {
                assert_eq!(power(x, y), exact as f64, "{x}^{y} in {ty:?} on {machine:?}");
            }
        }
        (-126..=127).for_each(|y| assert_eq!(power(2, y), libm::ldexp(1.0, y)));
    }
}

#[test]
fn integer_powers_wrap_and_truncate() {
    let values = [0, 1, -1, 2, -2, 3, -7, 31, 64, 1_000_003, i32::MIN.into(), i64::MAX, i64::MIN];
    let machine = MACHINES[0];
    for ty in [Ty::I32, Ty::U32, Ty::I64] {
        let values = values.map(|value| Scalar::Int(value).cast(ty.dtype()));
        let general = expanded(BinaryOp::Pow, ty, machine);
        for y in values {
            let special = power_by_constant(ty, machine, y);
            for x in values {
                let exact = match (x.to_i64(), y.to_i64()) {
                    (x @ (1 | -1), y) => x.pow((y & 1) as u32),
                    (_, ..0) => 0,
                    (x, y) => {
                        let high = x.wrapping_pow(1 << 16).wrapping_pow(1 << 16);
                        high.wrapping_pow((y >> 32) as u32).wrapping_mul(x.wrapping_pow(y as u32))
                    }
                };
                let results = [&general, &special].map(|kernel| machine.run(kernel, [x, y]));
                assert_eq!(results, [Scalar::Int(exact).cast(ty.dtype()); 2], "{x}^{y} in {ty:?}");
            }
        }
    }
}

#[test]
fn remainders_are_exact() {
    for (ty, machine) in every_target() {
        let kernel = expanded(BinaryOp::Rem, ty, machine);
        let mut random = fastrand::Rng::with_seed(3);
        let mut pairs = landmark_pairs(ty);
        for _ in 0..1000 {
            let [x, y] = [(); 2].map(|()| any_float(ty, &mut random));
            let subnormal = limits(ty)[0] * random.f64().powi(4);
            pairs.extend([(x, y), (x, subnormal), (y * f64::from(random.u8(..)), y)]);
        }
        for (x, y) in pairs.into_iter().map(|(x, y)| (rounded(ty, x), rounded(ty, y))) {
            let (actual, exact) = (float_result(machine, &kernel, x, y), libm::fmod(x, y));
            assert_eq!(ulps(ty, actual, exact), 0.0, "{x:e} % {y:e} in {ty:?} on {machine:?}");
        }
    }
}

#[test]
fn exact_quotients_and_roots_are_correctly_rounded() {
    for (ty, machine) in every_target() {
        let quotient = machine.expand(&kernel(ty, |body, x, y| body.push(Inst::ExactDiv(x, y))));
        let root = machine.expand(&kernel(ty, |body, x, _| body.push(Inst::ExactSqrt(x))));
        let mut random = fastrand::Rng::with_seed(4);
        let mut pairs = landmark_pairs(ty);
        for _ in 0..2000 {
            let [x, y] = [(); 2].map(|()| any_float(ty, &mut random));
            let [m, n] = [(); 2].map(|()| f64::from(random.u16(1..4096)));
            pairs.extend([(x, y), (m * n, n), (n * n, -m), (rounded(ty, (m + 0.5) * y), y)]);
        }
        for (x, y) in pairs {
            for (kernel, exact) in [(&quotient, x / y), (&root, x.sqrt())] {
                let error = ulps(ty, float_result(machine, kernel, x, y), rounded(ty, exact));
                let is_tiny = exact != 0.0 && exact.abs() < limits(ty)[0];
                let allowed = if is_tiny { 1.0 } else { 0.0 };
                assert!(error <= allowed, "{exact:e} from {x:e} and {y:e}, {ty:?} on {machine:?}");
            }
        }
    }
}
