//! Plans as the names of schedules, such as `contraction/tiled/tile64x64x16/threads8x8x1/parts2`.

use pleach_kernel::Schedule;

/// The greatest number in a name, which keeps products of a few of them from overflowing.
const MAX_NUMBER: u32 = 1024;

/// The schedule of `group` with these labelled numbers.
pub(crate) fn schedule(group: String, fields: &[(&str, &[u32])]) -> Schedule {
    let mut name = group.clone();
    for (label, numbers) in fields {
        let numbers: Vec<_> = numbers.iter().map(u32::to_string).collect();
        name.extend(["/", label, &numbers.join("x")]);
    }
    Schedule::new(name, group, ())
}

/// The family in `name` and all its numbers, which must be powers of two.
pub(crate) fn parse(name: &str) -> Option<(&str, Vec<u32>)> {
    let family = name.split('/').nth(1)?;
    let numbers = name.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
    let number = |digits: &str| {
        digits.parse().ok().filter(|&n: &u32| n.is_power_of_two() && n <= MAX_NUMBER)
    };
    Some((family, numbers.map(number).collect::<Option<_>>()?))
}
