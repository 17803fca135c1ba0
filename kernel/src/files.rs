//! Writing the files in which runtimes and the dispatcher keep what they have learnt.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use pleach_graph::rename_over;

/// Writes the file `name` in `folder`, which is made if need be, so that a reader sees all of the old
/// file or all of the new.
pub fn replace_file(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    // The default is a file for its owner alone, but others may share or copy the folder.
    let create = |path: &Path| File::create_new(path);
    let mut unfinished = tempfile::Builder::new().prefix(name).make_in(folder, create)?;
    unfinished.write_all(bytes)?;
    rename_over(&unfinished.into_temp_path(), &folder.join(name))
}
