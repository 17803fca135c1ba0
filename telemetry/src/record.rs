//! The records of a feed, and their form as lines of JSON.
//!
//! A line is schema 2 of the crate `fuel-dispatch`, plus one object, `"pleach"`, that holds the
//! [`Details`]. Schema 1 is schema 2 without `hw`.

use std::fmt;
use std::str::FromStr;

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

const SCHEMA: u64 = 2;
const SCHEMA_WITHOUT_HARDWARE: u64 = 1;
const DETAILS_VERSION: u64 = 1;

/// The two kinds of record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Kind {
    /// A kernel ran.
    Dispatch,
    /// A kernel ran for want of a better one. The same executions also appear as dispatches.
    Miss,
}

impl Kind {
    pub(crate) const ALL: [Self; 2] = [Self::Dispatch, Self::Miss];

    /// What the names of this kind's files start with.
    pub(crate) fn plural(self) -> &'static str {
        match self {
            Self::Dispatch => "dispatches",
            Self::Miss => "misses",
        }
    }
}

/// One line of a feed. It serializes to that line, and [`str::parse`] reads it back.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Record {
    /// Dispatch or miss.
    pub kind: Kind,
    /// The region's structure key. Every miss has one.
    pub structure_key: Option<String>,
    /// What ran: a dispatch's `chosen`, a miss's `fallback`.
    pub implementation: Implementation,
    /// Everything that competed, in a detailed feed's dispatches.
    pub candidates: Vec<Candidate>,
    /// Executions since the last flush, so counts add up across records.
    pub count: u64,
    /// Where it ran. Schema 1 does not say.
    pub hardware: Option<Hardware>,
    /// What Pleach adds to the schema. Other writers' records have none.
    pub details: Option<Details>,
}

/// The identity of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Implementation {
    /// `Cpu`, `Vulkan`, `Metal`, or another back end's own name.
    pub backend: String,
    /// A name from schema 2's `OpKind`, such as `MatMul`; `RuntimeFused` for all else.
    pub op: String,
    /// The inputs' types, then the outputs', such as `F32`.
    pub dtypes: Vec<String>,
    /// The generator and schedule, or the adopted kernel's name.
    pub kernel_source: String,
    /// Changes when the kernel's code does.
    pub kernel_revision_hash: u64,
}

impl Implementation {
    /// Keeps 53 bits of `revision`, so that readers built on doubles keep it whole.
    pub fn new(
        backend: impl Into<String>,
        op: impl Into<String>,
        dtypes: impl IntoIterator<Item: Into<String>>,
        kernel_source: impl Into<String>,
        revision: u64,
    ) -> Self {
        Self {
            backend: backend.into(),
            op: op.into(),
            dtypes: dtypes.into_iter().map(Into::into).collect(),
            kernel_source: kernel_source.into(),
            kernel_revision_hash: revision % (1 << f64::MANTISSA_DIGITS),
        }
    }
}

/// A kernel that competed for a region.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Candidate {
    /// The kernel.
    #[serde(rename = "impl_id")]
    pub implementation: Implementation,
    /// Its median time, if it was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency_ns: Option<u64>,
}

/// A device and its driver.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Hardware {
    /// The processor's or adapter's name.
    pub hardware_sku: String,
    /// `n/a` on the CPU.
    pub driver_version: String,
    /// Given by CUDA writers only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_capability: Option<(u32, u32)>,
}

impl Hardware {
    /// A device by its name and its driver's version.
    pub fn new(name: impl Into<String>, driver_version: impl Into<String>) -> Self {
        Self {
            hardware_sku: name.into(),
            driver_version: driver_version.into(),
            compute_capability: None,
        }
    }
}

/// Why a better kernel is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// No specialised schedule covers the region.
    GenericSchedule,
    /// The region ran as separate kernels.
    Unfused,
    /// An adopted kernel's gate refused these operands.
    GateRefused,
    /// A kernel disagreed with the reference.
    CheckFailed,
    /// A kernel failed while running and was withdrawn.
    Quarantined,
    /// The device lacks a feature that a kernel needs.
    MissingFeature,
    /// The winner takes far longer than its floor.
    AboveFloor,
    /// A reason that this version does not know.
    #[serde(other)]
    Other,
}

/// The name that a feed uses, such as `gate_refused`.
impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// How often a region ran on operands of certain shapes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ShapeCount {
    /// Each input's shape, in the pattern's order.
    pub operands: Vec<Vec<u64>>,
    /// Executions with these shapes. A lower bound where shapes were too many to track.
    pub count: u64,
}

/// What Pleach adds to a record. It never holds the contents of a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Details {
    version: u64,
    /// The program's label.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// A miss's reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    /// The reason in words: which kernel, which condition, which feature.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub explanation: Option<String>,
    /// What the region computes, in brief, such as `add, layer norm`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ops: Option<String>,
    /// The region as a pattern in the text form.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
    /// The positions of the inputs that are constants.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub constant_operands: Vec<usize>,
    // What changes from flush to flush comes last, where the reader's parser looks for it.
    /// The random id of the engine that wrote the record.
    pub engine: String,
    /// Numbers that engine's records of this kind, from 0.
    pub sequence: u64,
    /// When the record was flushed, in milliseconds since the Unix epoch.
    pub time_ms: u64,
    /// The median time of one execution, if it was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measured_ns: Option<u64>,
    /// The least time that the device's bandwidth and peak rate allow for one execution.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub floor_ns: Option<u64>,
    /// How many live runs have been timed. Absent if the time is the tuner's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampled_runs: Option<u64>,
    /// The millionths of a run's time that all its executions in that run take.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share_ppm: Option<u64>,
    /// The most common shapes, the most common first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shapes: Vec<ShapeCount>,
    /// Executions that the engine had to drop since its previous record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropped: Option<u64>,
}

impl Details {
    pub(crate) fn blank() -> Self {
        Self {
            version: DETAILS_VERSION,
            engine: String::new(),
            sequence: 0,
            time_ms: 0,
            label: None,
            reason: None,
            explanation: None,
            ops: None,
            pattern: None,
            shapes: Vec::new(),
            constant_operands: Vec::new(),
            measured_ns: None,
            floor_ns: None,
            sampled_runs: None,
            share_ppm: None,
            dropped: None,
        }
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (key_field, implementation_field) = match self.kind {
            Kind::Dispatch => ("structure_key", "chosen"),
            Kind::Miss => ("wanted", "fallback"),
        };
        let schema = if self.hardware.is_some() { SCHEMA } else { SCHEMA_WITHOUT_HARDWARE };
        let mut line = serializer.serialize_map(None)?;
        line.serialize_entry("schema", &schema)?;
        if let Some(key) = &self.structure_key {
            line.serialize_entry(key_field, key)?;
        }
        line.serialize_entry(implementation_field, &self.implementation)?;
        if !self.candidates.is_empty() {
            line.serialize_entry("candidates", &self.candidates)?;
        }
        if let Some(hardware) = &self.hardware {
            line.serialize_entry("hw", hardware)?;
        }
        if let Some(details) = &self.details {
            line.serialize_entry("pleach", details)?;
        }
        line.serialize_entry("count", &self.count)?;
        line.end()
    }
}

/// Why a line is not a record.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LineError {
    /// The file ends in the middle of a record.
    #[error("the last line is torn")]
    Torn,
    /// The line's `schema` is neither 1 nor 2.
    #[error("unknown schema {0}")]
    UnknownSchema(u64),
    /// The line's `pleach` object comes from a later release.
    #[error("unknown version {0} of the \"pleach\" object")]
    UnknownVersion(u64),
    /// Anything else, in words.
    #[error("not a record: {0}")]
    Malformed(String),
}

/// The fields of both kinds, so that a line is parsed once.
#[derive(Deserialize)]
#[serde(expecting = "a dispatch or miss object")]
struct Line {
    schema: u64,
    structure_key: Option<String>,
    chosen: Option<Implementation>,
    wanted: Option<String>,
    fallback: Option<Implementation>,
    #[serde(default)]
    candidates: Vec<Candidate>,
    count: u64,
    hw: Option<Hardware>,
    pleach: Option<Details>,
}

impl FromStr for Record {
    type Err = LineError;

    fn from_str(text: &str) -> Result<Self, LineError> {
        let line: Line = serde_json::from_str(text).map_err(|error| diagnose(text, &error))?;
        check_versions(Some(line.schema), line.pleach.as_ref().map(|details| details.version))?;
        let (kind, structure_key, implementation) = match (line.chosen, line.wanted, line.fallback)
        {
            (Some(chosen), None, None) => (Kind::Dispatch, line.structure_key, chosen),
            (None, Some(wanted), Some(fallback)) => (Kind::Miss, Some(wanted), fallback),
            _ => {
                let expected = "expected either `chosen`, or `wanted` and `fallback`";
                return Err(LineError::Malformed(expected.into()));
            }
        };
        Ok(Self {
            kind,
            structure_key,
            implementation,
            candidates: line.candidates,
            count: line.count,
            hardware: line.hw,
            details: line.pleach,
        })
    }
}

fn check_versions(schema: Option<u64>, details: Option<u64>) -> Result<(), LineError> {
    match (schema, details) {
        (Some(schema), _) if schema != SCHEMA && schema != SCHEMA_WITHOUT_HARDWARE => {
            Err(LineError::UnknownSchema(schema))
        }
        (_, Some(version)) if version != DETAILS_VERSION => Err(LineError::UnknownVersion(version)),
        _ => Ok(()),
    }
}

/// A later schema may have other fields, so its version is a better cause than a missing field.
fn diagnose(text: &str, error: &serde_json::Error) -> LineError {
    let line: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
    check_versions(line["schema"].as_u64(), line["pleach"]["version"].as_u64())
        .err()
        .unwrap_or_else(|| {
            LineError::Malformed(error.to_string().replace(" at line 1 column ", " at column "))
        })
}
