//! Turns lines into records, without parsing again what an engine repeats.
//!
//! An engine writes each of its entries at every flush. Such a line is a long *head* that never
//! changes (kernel, hardware, pattern) and a short *tail* that does (stamps, times, shapes, count). The
//! parser keeps the record of each head that it has seen, and updates it from the tail alone. Any
//! line whose keys are in another order is parsed in full.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use serde::Deserialize;

use crate::{LineError, Record, ShapeCount};

const TAIL_STARTS: &str = "\"engine\":";
/// Some 25,000 entries. Lines with further heads are parsed in full.
const MAX_HEAD_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub(super) struct Parser {
    by_head: IndexMap<Box<str>, Record, FxBuildHasher>,
    head_bytes: usize,
    tail_json: String,
    /// The last line's record is at this index of `by_head`, or else in `parsed`.
    current: Option<usize>,
    parsed: Option<Record>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tail<'a> {
    #[serde(borrow)]
    pleach: Stamps<'a>,
    count: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Stamps<'a> {
    engine: &'a str,
    sequence: u64,
    time_ms: u64,
    measured_ns: Option<u64>,
    floor_ns: Option<u64>,
    sampled_runs: Option<u64>,
    share_ppm: Option<u64>,
    #[serde(default)]
    shapes: Vec<ShapeCount>,
    dropped: Option<u64>,
}

impl Parser {
    /// Makes `line` the [current](Self::record) record.
    pub fn parse(&mut self, line: &str) -> Result<(), LineError> {
        let previous = self.current.take();
        // Freed now, while they are in the cache, and not at the entry's next turn.
        if let Some(details) = previous.and_then(|entry| self.by_head[entry].details.as_mut()) {
            details.shapes = Vec::new();
        }
        // Entries come in the same order at each flush, so a guess usually saves a search and a hash.
        let guess = previous.map_or(0, |entry| entry + 1);
        let (entry, head_length) = match self.by_head.get_index(guess) {
            Some((head, _)) if line.starts_with(&**head) => (Some(guess), Some(head.len())),
            _ => {
                let length = line.rfind(TAIL_STARTS);
                (length.and_then(|length| self.by_head.get_index_of(&line[..length])), length)
            }
        };
        let Some((head, tail)) = head_length.and_then(|at| split(line, at, &mut self.tail_json))
        else {
            self.parsed = Some(line.parse()?);
            return Ok(());
        };
        if let Some(entry) = entry {
            tail.apply(&mut self.by_head[entry]);
            self.current = Some(entry);
            return Ok(());
        }
        let record: &Record = self.parsed.insert(line.parse()?);
        if self.head_bytes < MAX_HEAD_BYTES && leaves_stamps_to_tail(head, record) {
            self.head_bytes += head.len();
            self.by_head.insert(head.into(), record.clone());
        }
        Ok(())
    }

    /// A number that the current record shares only with records of the same head.
    pub fn entry(&self) -> Option<usize> {
        self.current
    }

    pub fn record(&self) -> Option<&Record> {
        self.current.map(|index| &self.by_head[index]).or(self.parsed.as_ref())
    }
}

/// Whether `head` ends inside the `pleach` object and has none of a tail's fields. If so, it parses
/// with a tail that has them all, and takes that tail's engine.
fn leaves_stamps_to_tail(head: &str, record: &Record) -> bool {
    let Some(details) = &record.details else { return false };
    let other_engine = if details.engine == "a" { "b" } else { "a" };
    let times = r#""measured_ns":0,"floor_ns":0,"sampled_runs":0,"share_ppm":0"#;
    let rest = r#""sequence":0,"time_ms":0,"shapes":[],"dropped":0},"count":0}"#;
    let probe = format!(r#"{head}"engine":"{other_engine}",{times},{rest}"#).parse::<Record>();
    probe.ok().and_then(|probe| probe.details).is_some_and(|probe| probe.engine == other_engine)
}

fn split<'line, 'tail>(
    line: &'line str,
    at: usize,
    tail_json: &'tail mut String,
) -> Option<(&'line str, Tail<'tail>)> {
    let (head, tail) = line.split_at(at);
    tail_json.clear();
    tail_json.extend(["{\"pleach\":{", tail]);
    Some((head, serde_json::from_str(tail_json).ok()?))
}

impl Tail<'_> {
    fn apply(self, record: &mut Record) {
        record.count = self.count;
        if let Some(details) = &mut record.details {
            let stamps = self.pleach;
            stamps.engine.clone_into(&mut details.engine);
            details.sequence = stamps.sequence;
            details.time_ms = stamps.time_ms;
            details.measured_ns = stamps.measured_ns;
            details.floor_ns = stamps.floor_ns;
            details.sampled_runs = stamps.sampled_runs;
            details.share_ppm = stamps.share_ppm;
            details.shapes = stamps.shapes;
            details.dropped = stamps.dropped;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_head_gives_what_a_full_parse_gives() {
        let head = r#"{"schema":1,"wanted":"k","fallback":{"backend":"Cpu","op":"Copy","dtypes":[],"kernel_source":"s","kernel_revision_hash":1},"pleach":{"version":1,"label":"l","#;
        let stamps = r#""engine":"a","sequence":0,"time_ms":5"#;
        let tails = [
            // These six have heads that must not be kept.
            format!(r#"{stamps}}},"other":{{"engine":"c","sequence":7,"time_ms":8}},"count":4}}"#),
            format!(r#"{stamps}}},"other":{{"engine":"d","sequence":8,"time_ms":9}},"count":5}}"#),
            format!(r#""dropped":1,{stamps}}},"count":6}}"#),
            format!(r#""dropped":1,{stamps}}},"count":7}}"#),
            format!(r#""measured_ns":1,{stamps}}},"count":8}}"#),
            format!(r#""measured_ns":1,{stamps}}},"count":9}}"#),
            format!(
                r#"{stamps},"shapes":[{{"operands":[[2]],"count":1}}],"dropped":4}},"count":1}}"#
            ),
            r#""engine":"b","sequence":1,"time_ms":6},"count":2}"#.into(),
            format!(r#"{stamps},"floor_ns":9}},"count":3}}"#),
            format!(r#"{stamps},"measured_ns":8,"sampled_runs":3,"share_ppm":5}},"count":3}}"#),
            format!(r#"{stamps},"ops":"exp"}},"count":3}}"#),
            format!(r#"{stamps},"label":"twice"}},"count":3}}"#),
            format!(r#"{stamps}}},"count":-3}}"#),
        ];
        let mut parser = Parser::default();
        let mut shortcuts = 0;
        for line in tails.map(|tail| format!("{head}{tail}")) {
            let parsed = parser.parse(&line).map(|()| parser.record().unwrap().clone());
            assert_eq!(parsed, line.parse(), "{line}");
            shortcuts += usize::from(parser.entry().is_some());
        }
        assert_eq!(shortcuts, 3);
    }
}
