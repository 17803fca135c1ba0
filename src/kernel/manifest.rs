//! Manifests: TOML files that describe WGSL kernels and rewrites. `docs/kernels.md` lists the keys.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use pleach_dispatch::AdoptError;
use pleach_fusion::Pattern;
use pleach_runtime_wgpu::Wgsl;
use serde::Deserialize;

use super::Kernel;

/// The newest format that is read.
const VERSION: u32 = 1;

/// The largest manifest or shader. Drivers take minutes over far smaller ones.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// A manifest did not give an adopted kernel.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum ManifestError {
    /// A file or folder could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Read {
        /// Which.
        path: PathBuf,
        /// Why not.
        cause: io::Error,
    },
    /// The manifest is malformed.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    Invalid {
        /// The manifest.
        path: PathBuf,
        /// The key at fault, and what is wrong with it.
        problem: String,
    },
    /// The engine refused the kernel.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Refused {
        /// The manifest.
        path: PathBuf,
        /// Why.
        cause: AdoptError,
    },
}

pleach_graph::debug_as_display!(ManifestError);

/// The one key that every format has.
#[derive(Deserialize)]
struct Header {
    version: u32,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct Manifest {
    version: u32,
    name: String,
    pattern: String,
    gate: Option<String>,
    wgsl: Option<PathBuf>,
    replacement: Option<String>,
    tolerance: Option<f64>,
    #[serde(default)]
    pinned: bool,
    #[serde(default)]
    unguarded: bool,
    #[serde(default)]
    pass: Vec<Pass>,
    #[serde(default)]
    scratch: BTreeMap<String, Expression>,
    #[serde(default)]
    tunables: BTreeMap<String, Vec<u32>>,
    #[serde(default)]
    domains: BTreeMap<String, [f64; 2]>,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct Pass {
    entry: String,
    grid: Vec<Expression>,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(untagged, expecting = "a whole number, or a size in quotes such as \"4 * rows\"")]
enum Expression {
    Number(u64),
    Text(String),
}

impl Expression {
    fn text(&self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text.clone(),
        }
    }
}

/// What a manifest and its shader say. Files that differ only in how they were saved are equal.
#[derive(Debug, PartialEq)]
pub(super) struct Revision {
    path: PathBuf,
    manifest: Manifest,
    /// The shader, or the replacement.
    source: String,
}

impl Kernel {
    /// The kernel that the manifest at `path` describes.
    pub fn from_manifest(path: impl AsRef<Path>) -> Result<Self, ManifestError> {
        Revision::read(path.as_ref())?.kernel()
    }
}

impl Revision {
    pub(super) fn read(path: &Path) -> Result<Self, ManifestError> {
        let invalid = |problem: String| ManifestError::Invalid { path: path.into(), problem };
        let text = read_text(path)?;
        if let Ok(Header { version }) = toml::from_str(&text)
            && version != VERSION
        {
            return Err(invalid(format!(
                "`version` is {version}, and this release reads {VERSION}"
            )));
        }
        let manifest: Manifest = toml::from_str(&text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            invalid(format!("line {}: {}", before.split('\n').count(), error.message()))
        })?;
        let has_passes = !manifest.pass.is_empty();
        let source = match (&manifest.wgsl, &manifest.replacement) {
            (Some(wgsl), None) if has_passes => read_text(&beside(path, wgsl))
                .map_err(|error| invalid(format!("`wgsl`: {error}")))?,
            (None, Some(replacement)) if !has_passes && manifest.scratch.is_empty() => {
                replacement.clone()
            }
            _ => {
                return Err(invalid(
                    "it needs either `wgsl` and a `pass`, or a `replacement`".into(),
                ));
            }
        };
        Ok(Self { path: path.into(), manifest, source })
    }

    pub(super) fn kernel(&self) -> Result<Kernel, ManifestError> {
        let Manifest {
            name, pattern, gate, tolerance, pinned, unguarded, tunables, domains, ..
        } = &self.manifest;
        let invalid = |key: &str, problem: &dyn std::fmt::Display| ManifestError::Invalid {
            path: self.path.clone(),
            problem: format!("`{key}`: {problem}"),
        };
        let pattern: Pattern = pattern.parse().map_err(|error| invalid("pattern", &error))?;
        let mut kernel = match &self.manifest.wgsl {
            Some(file) => Kernel::wgsl(name, pattern.clone(), self.shader(file)),
            None => {
                let graph = self.source.parse().map_err(|error| invalid("replacement", &error))?;
                Kernel::rewrite(name, pattern.clone(), graph)
            }
        };
        if let Some(gate) = gate {
            kernel = kernel.gate(gate.parse().map_err(|error| invalid("gate", &error))?);
        }
        for (constant, values) in tunables {
            kernel = kernel.tunable(constant, values.iter().copied());
        }
        for (hole, [least, greatest]) in domains {
            let input = pattern.templates()[0].holes().position(|(name, _)| name == hole);
            let unknown = || invalid("domains", &format!("the pattern has no input {hole:?}"));
            kernel = kernel.domain(input.ok_or_else(unknown)?, *least..=*greatest);
        }
        kernel.0.tolerance = tolerance.unwrap_or(kernel.0.tolerance);
        (kernel.0.pinned, kernel.0.guarded) = (*pinned, !unguarded);
        Ok(kernel)
    }

    fn shader(&self, wgsl: &Path) -> Wgsl {
        let Manifest { pass, scratch, .. } = &self.manifest;
        let shader = Wgsl::new(&self.source).file(beside(&self.path, wgsl).display().to_string());
        let shader = scratch
            .iter()
            .fold(shader, |shader, (name, bytes)| shader.scratch(name, &bytes.text()));
        pass.iter().fold(shader, |shader, Pass { entry, grid }| {
            shader.pass(entry, grid.iter().map(Expression::text))
        })
    }
}

fn beside(manifest: &Path, file: &Path) -> PathBuf {
    manifest.parent().unwrap_or(manifest).join(file)
}

/// The text, with plain line ends.
fn read_text(path: &Path) -> Result<String, ManifestError> {
    let read = || match fs::metadata(path)? {
        file if !file.is_file() => Err(io::Error::other("it is not a file")),
        file if file.len() > MAX_FILE_BYTES => Err(io::Error::other("it is larger than 16 MiB")),
        _ => pleach_graph::read_text(path),
    };
    let text = read().map_err(|cause| ManifestError::Read { path: path.into(), cause })?;
    Ok(text.replace("\r\n", "\n"))
}
