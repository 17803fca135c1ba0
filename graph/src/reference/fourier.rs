//! The discrete Fourier transform, in `f64`. A complex number is its real and then its imaginary part.

use std::f64::consts::TAU;

type Complex = [f64; 2];

/// The transform of the complex numbers whose parts are in `line`.
pub(super) fn transform(line: &[f64]) -> Vec<f64> {
    let numbers: &[Complex] = line.as_chunks().0;
    let root = |power: usize| {
        let (sin, cos) = libm::sincos(-TAU * power as f64 / numbers.len() as f64);
        [cos, sin]
    };
    let roots = Vec::from_iter((0..numbers.len()).map(root));
    of_every(numbers, 1, &roots).into_flattened()
}

/// How many products [`transform`] takes for each of `length` numbers.
pub(super) fn products_for_each(mut length: usize) -> usize {
    let mut products = 0;
    while length > 1 {
        products += least_factor(length);
        length /= least_factor(length);
    }
    products
}

/// The transform of every `step`th number, from those of the interleaved parts that it has.
fn of_every(numbers: &[Complex], step: usize, roots: &[Complex]) -> Vec<Complex> {
    let length = roots.len() / step;
    if length <= 1 {
        return numbers[..length].to_vec();
    }
    let (count, mut sums) = (least_factor(length), vec![[0.0; 2]; length]);
    for nth in 0..count {
        let part = of_every(&numbers[nth * step..], step * count, roots);
        for (frequency, sum) in sums.iter_mut().enumerate() {
            let ([a, b], [c, d]) =
                (part[frequency % part.len()], roots[nth * frequency % length * step]);
            *sum = [sum[0] + (a * c - b * d), sum[1] + (a * d + b * c)];
        }
    }
    sums
}

fn least_factor(number: usize) -> usize {
    (2..=number.isqrt()).find(|&factor| number.is_multiple_of(factor)).unwrap_or(number)
}
