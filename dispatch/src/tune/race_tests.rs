use super::*;

/// A made-up candidate: its group, and its time at each sample. Past the list the last time
/// repeats, and `FAILS` is a launch that fails.
#[derive(Clone, Copy)]
enum Fake {
    Runs(&'static str, &'static [f64]),
    Broken(&'static str),
    Wrong(&'static str),
}
use Fake::*;

const FAILS: f64 = -1.0;

/// A sample whose timestamp is lost.
const BY_THE_WALL: f64 = 60e3;

struct FakeCourse {
    field: Vec<Fake>,
    sampled: Vec<usize>,
}

impl Course for FakeCourse {
    fn enter(&mut self, candidate: usize) -> Result<(), Outcome> {
        match self.field[candidate] {
            Runs(..) => Ok(()),
            Broken(_) => Err(Outcome::Failed("no".into())),
            Wrong(_) => Err(Outcome::Wrong("off by one".into())),
        }
    }

    fn sample(&mut self, candidate: usize) -> Result<Timing, Outcome> {
        let earlier = self.sampled.iter().filter(|&&other| other == candidate).count();
        self.sampled.push(candidate);
        let ns = match self.field[candidate] {
            Runs(_, times) => times[earlier.min(times.len() - 1)],
            _ => 1.0,
        };
        if ns == FAILS {
            Err(Outcome::Failed("late".into()))
        } else {
            Ok(Timing {
                ns,
                clock: if ns == BY_THE_WALL { Clock::Wall } else { Clock::Timestamps },
            })
        }
    }

    fn leave(&mut self, _: usize) {}
}

struct Finish {
    records: Vec<CandidateRecord>,
    stop: Stop,
    sampled: Vec<usize>,
}

impl Finish {
    fn outcomes(&self) -> Vec<Outcome> {
        self.records.iter().map(|record| record.outcome.clone()).collect()
    }

    fn samples(&self) -> Vec<usize> {
        self.records.iter().map(|record| record.samples).collect()
    }

    fn winner(&self) -> Option<usize> {
        self.records.iter().position(|record| record.outcome == Outcome::Won)
    }
}

fn run_alone(field: &[Fake], floor: Option<f64>, tuning: &Tuning) -> Finish {
    let schedules =
        field.iter().enumerate().map(|(i, Runs(group, _) | Broken(group) | Wrong(group))| {
            Schedule { generic: *group == "generic", ..Schedule::new(i.to_string(), *group, ()) }
        });
    let mut course = FakeCourse { field: field.to_vec(), sampled: Vec::new() };
    let (records, stop) = race(&schedules.collect::<Vec<_>>(), floor, tuning, &mut course);
    Finish { records, stop, sampled: course.sampled }
}

/// Also races the field with a fast wrong candidate at each place, which must change nothing.
fn run(field: &[Fake], floor: Option<f64>, tuning: &Tuning) -> Finish {
    let finish = run_alone(field, floor, tuning);
    for place in 0..=field.len() {
        let mut with_cheat = field.to_vec();
        with_cheat.insert(place, Wrong("a"));
        let mut records = run_alone(&with_cheat, floor, tuning).records;
        let cheat = records.remove(place);
        assert!(cheat.outcome != Outcome::Won && cheat.time.is_none(), "{cheat:?}");
        let outcomes: Vec<_> = records.into_iter().map(|record| record.outcome).collect();
        assert_eq!(outcomes, finish.outcomes());
    }
    finish
}

const LOW_FLOOR: Option<f64> = Some(1.0);

#[test]
fn a_sample_by_another_clock_is_taken_again() {
    let field = [Runs("a", &[100.0]), Runs("b", &[BY_THE_WALL, BY_THE_WALL, BY_THE_WALL, 50.0])];
    assert_eq!(run(&field, LOW_FLOOR, &Tuning::default().samples(3, 5)).winner(), Some(1));
}

#[test]
fn close_candidates_are_sampled_in_turns_and_compared_by_median() {
    let field = [Runs("a", &[10.0, 110.0]), Runs("b", &[900.0, 100.0])];
    let finish = run(&field, LOW_FLOOR, &Tuning::default().samples(3, 5));
    assert_eq!(finish.sampled, [&[0; 3][..], &[0, 1].repeat(3 + 5)].concat());
    assert_eq!(finish.winner(), Some(1));
    assert_eq!(finish.records[1].time, Some(Timing { ns: 100.0, clock: Clock::Timestamps }));
}

#[test]
fn a_change_in_the_machines_speed_does_not_decide() {
    // The machine gets five times faster, or slower, just before the second candidate enters.
    let faster = [Runs("a", &[500.0, 500.0, 500.0, 100.0]), Runs("b", &[150.0])];
    assert_eq!(run(&faster, LOW_FLOOR, &Tuning::default()).winner(), Some(0));
    let slower = [Runs("a", &[150.0, 150.0, 150.0, 750.0]), Runs("b", &[500.0])];
    assert_eq!(run(&slower, LOW_FLOOR, &Tuning::default()).winner(), Some(1));
}

#[test]
fn clear_losers_leave_after_the_least_samples() {
    let field = [Runs("a", &[100.0]), Runs("b", &[200.0]), Runs("c", &[105.0])];
    assert_eq!(
        run(&field, LOW_FLOOR, &Tuning::default().samples(2, 7)).samples(),
        [2 + 2 + 2 + 7, 2, 2 + 7]
    );
}

#[test]
fn long_launches_are_sampled_less() {
    let field = [Runs("a", &[60e6]), Runs("b", &[61e6])];
    assert_eq!(run(&field, LOW_FLOOR, &Tuning::default()).samples(), [2 + 2 + 2, 2 + 2]);
}

#[test]
fn patience_ends_a_group_after_losses_in_a_row() {
    let slow = Runs("a", &[500.0]);
    let field = [
        Runs("a", &[100.0]),
        slow,
        Runs("a", &[90.0]),
        slow,
        slow,
        Runs("a", &[5.0]),
        Runs("b", &[80.0]),
    ];
    let finish = run(&field, LOW_FLOOR, &Tuning::default().patience(2));
    assert_eq!(finish.records[4].outcome, Outcome::Lost);
    assert_eq!(finish.records[5].outcome, Outcome::OutOfPatience);
    assert_eq!(finish.winner(), Some(6));
}

#[test]
fn a_failure_is_not_a_loss() {
    let field = [Runs("a", &[100.0]), Broken("a"), Runs("a", &[FAILS]), Runs("a", &[50.0])];
    assert_eq!(run(&field, LOW_FLOOR, &Tuning::default().patience(1)).winner(), Some(3));
}

#[test]
fn a_group_whose_timed_members_all_fail_gets_its_rest_tried() {
    let field = [Runs("b", &[100.0]), Runs("a", &[110.0, 110.0, 110.0, FAILS]), Runs("a", &[50.0])];
    let finish = run(&field, LOW_FLOOR, &Tuning::default().patience(1));
    assert_eq!(finish.outcomes(), [Outcome::Lost, Outcome::Failed("late".into()), Outcome::Won]);
}

#[test]
fn a_candidate_near_the_floor_ends_the_search_unless_that_is_off() {
    let field = [Runs("a", &[104.0]), Runs("b", &[101.0])];
    let finish = run(&field, Some(100.0), &Tuning::default());
    assert_eq!(
        (finish.outcomes(), finish.stop),
        (vec![Outcome::Won, Outcome::NotNeeded], Stop::NearFloor)
    );
    assert_eq!(run(&field, Some(100.0), &Tuning::default().near_floor(None)).winner(), Some(1));
}

#[test]
fn the_generic_schedule_runs_only_when_nothing_else_does() {
    let generic = Runs("generic", &[900.0]);
    let tuning = Tuning::default();
    assert_eq!(run(&[Runs("a", &[100.0]), generic], LOW_FLOOR, &tuning).samples(), [3, 0]);
    assert_eq!(run(&[Broken("a"), generic], LOW_FLOOR, &tuning).winner(), Some(1));
}

#[test]
fn without_a_floor_everything_is_timed() {
    let field = [Runs("a", &[1.0]), Runs("a", &[500.0]), Runs("a", &[400.0])];
    assert_eq!(run(&field, None, &Tuning::default().patience(1)).samples(), [3 + 3 + 3, 3, 3]);
}

#[test]
fn exhaustive_mode_times_everything_equally() {
    let field =
        [Runs("a", &[1.0]), Runs("a", &[60e6]), Runs("a", &[400.0]), Runs("generic", &[9.0])];
    let tuning = Tuning::default().patience(1).exhaustive(true);
    assert_eq!(run(&field, LOW_FLOOR, &tuning).samples(), [9; 4]);
}

#[test]
fn there_is_no_winner_when_all_fail() {
    assert_eq!(
        run(&[Broken("a"), Runs("b", &[FAILS])], LOW_FLOOR, &Tuning::default()).winner(),
        None
    );
}
