//! Reads one file line by line, from a remembered position.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::parser::Parser;
use crate::LineError;

/// Far above any record. It keeps a file that is not a feed from being loaded whole.
const MAX_LINE_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Position {
    offset: u64,
    /// Line ends before `offset`.
    pub lines: u64,
    /// Part of a line lies at `offset`, to be read again by the next pass.
    pub torn: bool,
}

pub(super) enum LineRead {
    /// The parser holds it.
    Record,
    Blank,
    Bad(LineError),
    End,
}

#[derive(Debug)]
pub(super) struct Cursor {
    pub path: PathBuf,
    pub position: Position,
    file: BufReader<File>,
    line: Vec<u8>,
}

impl Cursor {
    /// Gives nothing for a file that an engine has trimmed since it was listed.
    pub fn open(path: &Path, position: Position) -> io::Result<Option<Self>> {
        let mut file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        // A pipe cannot seek, and need not on its one pass.
        if position.offset > 0 {
            file.seek(SeekFrom::Start(position.offset))?;
        }
        let file = BufReader::with_capacity(64 << 10, file);
        Ok(Some(Self { path: path.to_owned(), position, file, line: Vec::new() }))
    }

    pub fn read_line(&mut self, parser: &mut Parser) -> io::Result<LineRead> {
        self.line.clear();
        let length =
            (&mut self.file).take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line)? as u64;
        let ended = self.line.ends_with(b"\n");
        if !ended && length == MAX_LINE_BYTES {
            self.position.offset += length + self.file.skip_until(b'\n')? as u64;
            self.position.lines += 1;
            let cause = format!("longer than {} MiB", MAX_LINE_BYTES >> 20);
            return Ok(LineRead::Bad(LineError::Malformed(cause)));
        }
        let read = parse(&self.line, parser);
        // A last line without its line end still counts if it is whole.
        self.position.torn = !ended && matches!(read, LineRead::Bad(LineError::Malformed(_)));
        if self.position.torn || length == 0 {
            return Ok(LineRead::End);
        }
        self.position.offset += length;
        self.position.lines += u64::from(ended);
        Ok(read)
    }
}

fn parse(line: &[u8], parser: &mut Parser) -> LineRead {
    let Ok(text) = str::from_utf8(line) else {
        return LineRead::Bad(LineError::Malformed("not UTF-8".into()));
    };
    // Files joined end to end have byte-order marks in the middle too.
    match text.trim_start_matches('\u{feff}').trim_ascii_end() {
        "" => LineRead::Blank,
        text => parser.parse(text).map_or_else(LineRead::Bad, |()| LineRead::Record),
    }
}
