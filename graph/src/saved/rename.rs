//! Renaming a file over another.

use std::path::Path;
use std::time::Duration;
use std::{fs, io, thread};

/// The pauses double from a millisecond up to this, and so take a second in all.
const LONGEST_PAUSE: Duration = Duration::from_millis(512);

/// Renames the file `from` to `to`, in place of any that is there.
///
/// Windows may refuse while either is open, as they often are for a moment: to a reader, or to a
/// virus scanner. So it is asked again.
pub fn rename_over(from: &Path, to: &Path) -> io::Result<()> {
    let mut pause = Duration::from_millis(1);
    loop {
        match fs::rename(from, to) {
            Err(error) if may_be_in_use(&error) && pause <= LONGEST_PAUSE => thread::sleep(pause),
            outcome => return outcome,
        }
        pause *= 2;
    }
}

fn may_be_in_use(error: &io::Error) -> bool {
    const ACCESS_DENIED: i32 = 5;
    const SHARING_VIOLATION: i32 = 32;
    cfg!(windows) && matches!(error.raw_os_error(), Some(ACCESS_DENIED | SHARING_VIOLATION))
}
