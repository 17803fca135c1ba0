use std::io::{self, Write};

use crate::{Record, Sink};

/// Writes JSON Lines. A line that a full disk cuts short counts as taken, and its rest goes out
/// before anything else, so a failure neither tears a line nor repeats a count.
pub(crate) struct Lines<W> {
    writer: W,
    unwritten: Vec<u8>,
    length: u64,
}

impl<W: Write> Lines<W> {
    pub fn new(writer: W) -> Self {
        Self { writer, unwritten: Vec::new(), length: 0 }
    }

    /// The bytes written so far.
    pub fn length(&self) -> u64 {
        self.length
    }

    fn finish_line(&mut self) -> io::Result<()> {
        while !self.unwritten.is_empty() {
            match self.writer.write(&self.unwritten) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => {
                    self.unwritten.drain(..written);
                    self.length += written as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

impl<W: Write + Send + 'static> Sink for Lines<W> {
    fn write(&mut self, record: &Record) -> io::Result<()> {
        self.finish_line()?;
        self.unwritten = serde_json::to_vec(record)?;
        self.unwritten.push(b'\n');
        let start = self.length;
        match self.finish_line() {
            Err(error) if self.length == start => {
                self.unwritten.clear();
                Err(error)
            }
            _ => Ok(()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.finish_line()?;
        self.writer.flush()
    }
}
