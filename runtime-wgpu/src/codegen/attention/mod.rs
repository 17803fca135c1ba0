//! Schedules for attention, none of which stores the scores.
//!
//! They go through the keys a *block* at a time with a running [`softmax`], and are built from the
//! same [parts](super::tiles) as contractions.

mod choose;
mod cooperative;
mod decode;
mod masked;
mod plain;
mod range_guard;
mod softmax;
mod subgroup;
mod tiled;
mod variations;

use pleach_graph::Sizes;
use pleach_kernel::{Form, Kernel, ProductTypes, Role, Schedule, Value};

pub(crate) use self::cooperative::Cooperative;
pub(crate) use self::decode::Decode;
pub(crate) use self::tiled::Tiled;
pub(crate) use self::variations::variations;
use super::capabilities::Capabilities;
use super::program::ShaderProgram;
use super::tiles::Format;
use super::wgsl::{Prepared, emit};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Attention {
    Tiled(Tiled),
    Cooperative(Cooperative),
    Decode(Decode),
}

/// The fields of [`Form::Attention`].
struct Operands {
    query: Value,
    key: Value,
    score: Value,
    value: Value,
    types: ProductTypes,
    safe: bool,
}

pub(super) fn schedules(kernel: &Kernel, sizes: &Sizes, caps: &Capabilities) -> Vec<Schedule> {
    choose::candidates(kernel, sizes, caps).into_iter().map(Schedule::from).collect()
}

pub(super) fn generate(
    kernel: &Kernel,
    schedule: &Schedule,
    caps: &Capabilities,
) -> Option<ShaderProgram> {
    let prepared = &Prepared::new(kernel.clone(), caps);
    if schedule.generic {
        return Some(plain::generate(prepared).into());
    }
    Some(match *schedule.parameters().ok().filter(|own: &&Attention| own.fits(kernel, caps))? {
        Attention::Tiled(tiled) => tiled.generate(prepared, |_| {}).into(),
        Attention::Decode(decode) => decode.generate(kernel, prepared),
        Attention::Cooperative(half) if half.format == Format::Half => {
            half.generate(prepared, None).into()
        }
        Attention::Cooperative(scaled) => with_fallback(scaled, prepared),
    })
}

/// `scaled`, and then plain `f32` for the rows that its [`range_guard`] flagged.
fn with_fallback(scaled: Cooperative, prepared: &Prepared) -> ShaderProgram {
    let mut program = ShaderProgram::default();
    let bytes = range_guard::flag_bytes(&prepared.kernel, scaled.rows);
    let flags = program.add_scratch(bytes.clone());
    let mut again = fallback_for(scaled).generate(prepared, |shader| {
        let flag = shader.read(flags, &bytes, 1, "group");
        emit!(shader, "if {flag} == 0u {{ return; }}");
    });
    again.accesses.iter_mut().for_each(|access| access.partial |= access.is_writable());
    program.passes = vec![scaled.generate(prepared, Some(flags)), again];
    program
}

/// The schedule whose workgroups have the rows of one subgroup of `scaled`.
fn fallback_for(scaled: Cooperative) -> Tiled {
    Tiled { rows: scaled.rows, keys: 64, chunk: 32, down: scaled.rows / 4, across: 16 }
}

impl From<Attention> for Schedule {
    fn from(own: Attention) -> Self {
        let (family, numbers) = match own {
            Attention::Tiled(Tiled { rows, keys, chunk, down, across }) => {
                ("tiled", format!("tile{rows}x{keys}x{chunk}/threads{down}x{across}"))
            }
            Attention::Cooperative(Cooperative { format, subgroups, rows, keys, step }) => {
                (format.name(), format!("rows{subgroups}x{rows}/keys{keys}/step{step}"))
            }
            Attention::Decode(Decode { threads, parts }) => {
                ("decode", format!("keys{threads}/parts{parts}"))
            }
        };
        Self::new(format!("attention/{family}/{numbers}"), format!("attention/{family}"), own)
    }
}

impl Attention {
    /// Whether it suits the kernel's heads, and the device can run it.
    fn fits(&self, kernel: &Kernel, caps: &Capabilities) -> bool {
        let heads = [Role::Depth, Role::Column].map(|role| head_size(kernel, role));
        match *self {
            _ if heads.contains(&0) => false,
            Self::Tiled(tiled) => caps.holds(tiled.threads(), tiled.memory_bytes(kernel)),
            Self::Cooperative(own) => {
                Format::for_product(Operands::of(kernel).types, caps) == Some(own.format)
                    && heads.iter().all(|&size| size <= tiled::MAX_COLUMNS)
                    && own.fits(kernel, caps)
                    && Self::Tiled(fallback_for(own)).fits(kernel, caps)
            }
            Self::Decode(decode) => caps.holds(decode.threads, decode.memory_bytes()),
        }
    }
}

impl Operands {
    fn of(kernel: &Kernel) -> Self {
        let Form::Attention { query, key, score, value, precision, safe } = kernel.form else {
            unreachable!("attention")
        };
        Self { query, key, score, value, types: ProductTypes::of(precision), safe }
    }
}

/// The size of a head in depth, or in columns.
fn head_size(kernel: &Kernel, role: Role) -> u32 {
    kernel.extent(role).known().expect("attention's heads are numbers") as u32
}
