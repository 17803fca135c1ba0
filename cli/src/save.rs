//! Writes files so that nothing is lost: what a command reads is not overwritten, and old files are
//! replaced only once all the new ones are whole.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

/// New files, each waiting in a hidden folder beside the place that it is for.
#[derive(Default)]
pub struct Staged {
    folders: HashMap<PathBuf, TempDir>,
    moves: Vec<(PathBuf, PathBuf)>,
}

impl Staged {
    /// Has `write` fill the file that is to be at `path`. Adding one path twice gives an error of the
    /// kind `AlreadyExists`, however the file system compares names.
    pub fn add(&mut self, path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        self.stage(path, write).with_context(|| path.display().to_string())
    }

    fn stage(&mut self, path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        // What could not be written to is found out now, before anything is replaced.
        let (place, permissions) = match File::options().write(true).open(path) {
            Ok(device) if is_device(&device) => return write(&device),
            Ok(old) => {
                #[cfg(windows)]
                ensure_replaceable(path)?;
                (path.canonicalize()?, Some(old.metadata()?.permissions()))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => (path.to_owned(), None),
            Err(error) => return Err(error.into()),
        };
        let folder = match self.folders.entry(place.with_file_name(".").canonicalize()?) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let folder = TempDir::new_in(new.key())?;
                new.insert(folder)
            }
        };
        let staged = folder.path().join(place.file_name().context("it is not a file's name")?);
        let file = File::create_new(&staged)?;
        permissions.map_or(Ok(()), |permissions| file.set_permissions(permissions))?;
        write(&file)?;
        file.sync_all()?;
        self.moves.push((staged, place));
        Ok(())
    }

    /// Puts each file in its place.
    pub fn commit(self) -> Result<()> {
        self.moves.iter().try_for_each(|(staged, place)| {
            pleach::rename_over(staged, place).with_context(|| place.display().to_string())
        })
    }
}

/// Windows has no metadata for a device such as `NUL`.
fn is_device(file: &File) -> bool {
    file.metadata().map_or(cfg!(windows), |metadata| !metadata.is_file())
}

/// A program that has a file open may let others write to it, and yet not replace it.
#[cfg(windows)]
fn ensure_replaceable(path: &Path) -> io::Result<()> {
    use std::os::windows::fs::OpenOptionsExt;
    const DELETE: u32 = 0x1_0000;
    File::options().access_mode(DELETE).open(path).map(drop)
}

/// Whether `error` is that of [`Staged::add`] for a path that it already has.
pub fn is_collision(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == ErrorKind::AlreadyExists)
}

pub fn text(path: &Path, text: &str) -> Result<()> {
    let mut staged = Staged::default();
    staged.add(path, |mut file| Ok(file.write_all(text.as_bytes())?))?;
    staged.commit()
}

pub fn make_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot make the folder {}", path.display()))
}

/// The files that a command reads, by their real paths, each with the inputs that it gives.
#[derive(Default)]
pub struct ReadFiles(HashMap<PathBuf, Vec<Option<String>>>);

impl ReadFiles {
    pub fn add(&mut self, path: &Path, input: Option<&str>) {
        if let Ok(real) = path.canonicalize() {
            self.0.entry(real).or_default().push(input.map(String::from));
        }
    }

    /// Refuses to write to one of them, unless it gives only `state`, whose next value is written.
    pub fn ensure_spared(&self, written: &Path, state: Option<&str>) -> Result<()> {
        let uses = written.canonicalize().ok().and_then(|real| self.0.get(&real));
        let is_stepped = |input: &Option<String>| state.is_some() && input.as_deref() == state;
        ensure!(
            uses.into_iter().flatten().all(is_stepped),
            "{} is an input, and would be overwritten",
            written.display()
        );
        Ok(())
    }
}
