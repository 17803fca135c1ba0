//! Streams the records of any number of feeds.
//!
//! A *pass* lists the feeds' files and reads each from where the last pass left it. Files are only
//! ever appended to, so following a live folder across rotations is just one pass after another.

mod cursor;
mod parser;
mod report;
mod sequences;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use cursor::{Cursor, LineRead, Position};
use parser::Parser;
pub use report::{Gap, Report, SkippedLine};
use sequences::Sequences;

use crate::sink::TRIMMED_MARKER;
use crate::{Error, Record};

/// An iterator over the records of one or more feeds, without duplicates.
///
/// It yields an error only for a file that cannot be read, and then goes on to the next. Lines that
/// are not records, and records that are missing, go in its [report](Self::report). Each engine's
/// records of one kind come in order; there is no order across engines or kinds.
#[derive(Debug)]
pub struct Reader {
    feeds: Vec<PathBuf>,
    positions: BTreeMap<PathBuf, Position>,
    /// The files still to be read in this pass, the next one last.
    queue: Vec<PathBuf>,
    cursor: Option<Cursor>,
    parser: Parser,
    sequences: Sequences,
    report: Report,
}

impl Reader {
    /// Opens feeds: folders, whose `.jsonl` files are read, or single files.
    pub fn open(feeds: impl IntoIterator<Item: AsRef<Path>>) -> Result<Self, Error> {
        let feeds: Vec<_> = feeds.into_iter().map(|feed| feed.as_ref().to_owned()).collect();
        // Looked for only now: what is trimmed later, a follower has read or will see as a gap.
        let trimmed = feeds.iter().filter(|f| f.join(TRIMMED_MARKER).exists()).cloned().collect();
        let mut reader = Self {
            feeds,
            positions: BTreeMap::new(),
            queue: Vec::new(),
            cursor: None,
            parser: Parser::default(),
            sequences: Sequences::default(),
            report: Report { trimmed, ..Report::default() },
        };
        reader.refresh()?;
        Ok(reader)
    }

    /// Looks at the feeds again, so that the iterator goes on with what has been written since.
    pub fn refresh(&mut self) -> Result<(), Error> {
        self.close_file();
        // Keyed by the real path, so that a file named twice is read once.
        let mut files = BTreeMap::new();
        for feed in &self.feeds {
            for file in files_of(feed).map_err(Error::file(feed))? {
                files.entry(file.canonicalize().unwrap_or_else(|_| file.clone())).or_insert(file);
            }
        }
        self.queue = files.into_values().rev().collect();
        let mut earlier = std::mem::take(&mut self.positions);
        for file in &self.queue {
            self.positions.insert(file.clone(), earlier.remove(file).unwrap_or_default());
        }
        for (file, position) in earlier {
            self.report.skip_torn_line(&file, position);
        }
        Ok(())
    }

    /// Yields records without end, and looks for more every `period` once it has caught up.
    pub fn follow(&mut self, period: Duration) -> impl Iterator<Item = Result<Record, Error>> {
        std::iter::repeat_with(move || {
            loop {
                if let Some(record) = self.next() {
                    return record;
                }
                std::thread::sleep(period);
                self.refresh()?;
            }
        })
    }

    /// What has been read so far, and what was wrong with it.
    pub fn report(&self) -> Report {
        let mut report = self.report.clone();
        report.files = self.positions.len();
        report.gaps = self.sequences.gaps();
        // These are not final: a live engine may yet finish the line.
        for (file, position) in &self.positions {
            report.skip_torn_line(file, *position);
        }
        report
    }

    fn close_file(&mut self) {
        if let Some(cursor) = self.cursor.take() {
            self.positions.insert(cursor.path, cursor.position);
        }
    }

    /// Lends the next record, which saves the iterator's copy of it. Records that come with the same
    /// number differ only in their stamps, shapes and counts.
    pub(crate) fn next_record(&mut self) -> Result<Option<(&Record, Option<usize>)>, Error> {
        loop {
            let Some(cursor) = &mut self.cursor else {
                let Some(file) = self.queue.pop() else { return Ok(None) };
                self.cursor =
                    Cursor::open(&file, self.positions[&file]).map_err(Error::file(file))?;
                continue;
            };
            let line = cursor.position.lines + 1;
            match cursor.read_line(&mut self.parser) {
                Ok(LineRead::Record) => {
                    if let Some(Record { kind, details: Some(details), .. }) = self.parser.record()
                    {
                        if !self.sequences.insert(details, *kind) {
                            self.report.duplicates += 1;
                            continue;
                        }
                        let dropped = details.dropped.unwrap_or(0);
                        self.report.dropped = self.report.dropped.saturating_add(dropped);
                    }
                    self.report.records += 1;
                    return Ok(self.parser.record().map(|record| (record, self.parser.entry())));
                }
                Ok(LineRead::Blank) => {}
                Ok(LineRead::Bad(error)) => self.report.skip(&cursor.path, line, error),
                Ok(LineRead::End) => self.close_file(),
                Err(cause) => {
                    let error = Error::file(&cursor.path)(cause);
                    self.close_file();
                    return Err(error);
                }
            }
        }
    }
}

impl Iterator for Reader {
    type Item = Result<Record, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_record().map(|next| next.map(|(record, _)| record.clone())).transpose()
    }
}

fn files_of(feed: &Path) -> io::Result<Vec<PathBuf>> {
    if !fs::metadata(feed)?.is_dir() {
        return Ok(vec![feed.to_owned()]);
    }
    let mut files =
        fs::read_dir(feed)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("jsonl"))
    });
    Ok(files)
}
