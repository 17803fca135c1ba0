//! A run's results: its outputs, and the next value of each state.

use std::path::Path;

use anyhow::{Result, anyhow};
use pleach::{Outputs, Tensor};

use crate::npy;
use crate::save::{self, ReadFiles, Staged};

/// Each result's name and value, and the state that it is the next value of.
pub fn results(outputs: &Outputs) -> impl Iterator<Item = (String, &Tensor, Option<&str>)> {
    let states =
        outputs.next_state().map(|(name, next)| (format!("{name}.next"), next, Some(name)));
    outputs.iter().map(|(name, tensor)| (name.into(), tensor, None)).chain(states)
}

/// Writes all of the results to `folder`, or none.
pub fn save(outputs: &Outputs, folder: &Path, read: &ReadFiles) -> Result<()> {
    save::make_folder(folder)?;
    let mut staged = Staged::default();
    for (name, tensor, state) in results(outputs) {
        let file = file_name(&name);
        read.ensure_spared(&folder.join(&file), state)?;
        staged.add(&folder.join(&file), |file| npy::write(file, tensor)).map_err(|error| {
            if !save::is_collision(&error) {
                return error;
            }
            anyhow!("the output {name:?} and an earlier one would both be written to {file}")
        })?;
    }
    staged.commit()
}

pub fn file_name(output: &str) -> String {
    let stays = |c: char| match c {
        '\0'..='\x7f' => c.is_ascii_alphanumeric() || "._-".contains(c),
        _ => !c.is_control() && !c.is_whitespace(),
    };
    let name = output.replace(|c| !stays(c), "_") + ".npy";
    if cfg!(windows) && names_a_device(&name) { format!("_{name}") } else { name }
}

/// Whether Windows takes `file` for a device, as it does in any folder and with any extension.
fn names_a_device(file: &str) -> bool {
    let stem = file.split('.').next().unwrap_or_default().to_ascii_uppercase();
    match stem.strip_suffix(|c: char| c.is_ascii_digit() || "¹²³".contains(c)) {
        Some(port) => matches!(port, "COM" | "LPT"),
        None => matches!(&*stem, "AUX" | "CON" | "NUL" | "PRN"),
    }
}
