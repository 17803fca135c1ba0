//! Which files a model may name as its external data. It must not be able to read any other.

use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use crate::ImportError;

/// The real path of the file that the model at `model` calls `location`.
pub fn locate(model: &Path, location: &str) -> Result<PathBuf, String> {
    let outside = format!("its external data {location:?} is outside the model's folder");
    let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    require!(Path::new(location).components().all(descends), "{outside}");
    let real = |path: &Path| path.canonicalize().map_err(|e| ImportError::io(path)(e).to_string());
    let data = real(&model.with_file_name(location))?;
    // The model may be a link, with its data linked to the same place.
    let folders = [real(&model.with_file_name("."))?, real(model)?.with_file_name("")];
    let holds_data = |folder: &Path| data.starts_with(folder);
    let is_own =
        |folder: &PathBuf| holds_data(folder) || stores(folder).iter().any(|s| holds_data(s));
    require!(folders.iter().any(is_own), "{outside}");
    Ok(data)
}

/// Where the links in `folder` lead, if it is within a Hugging Face cache. There the links in
/// `CACHE/models--NAME/snapshots` lead to `CACHE/models--NAME/blobs`, or on to `CACHE/blobs/XX`.
fn stores(folder: &Path) -> Vec<PathBuf> {
    fn name(path: &Path) -> &str {
        path.file_name().and_then(OsStr::to_str).unwrap_or_default()
    }
    let mut stores = Vec::new();
    for (inner, outer) in folder.ancestors().zip(folder.ancestors().skip(1)) {
        match (name(outer), name(inner)) {
            (repository, "snapshots" | "blobs") if repository.contains("--") => {
                stores.extend([outer.join("blobs"), outer.with_file_name("blobs")]);
            }
            ("blobs", prefix) if prefix.len() == 2 && inner == folder => stores.push(outer.into()),
            _ => {}
        }
    }
    stores
}
