//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};

/// Prints a result, and ends its line. If a reader such as `head` has seen enough, the command
/// goes on, so that its exit status is still the verdict.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("standard output"),
    }
}

/// Tells the user something that is not a result. Unlike `eprintln!`, it cannot panic.
pub fn tell(text: impl Display) {
    _ = writeln!(io::stderr(), "{text}");
}

/// Tells it only to a user at a terminal.
pub fn remark(text: impl Display) {
    if io::stderr().is_terminal() {
        tell(text);
    }
}
