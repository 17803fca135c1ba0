//! Users' kernels: WGSL whose variables are bound by name.

use std::fmt::Write;

use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, GlobalVariable, Module, ScalarKind, StorageAccess, TypeInner};
use pleach_graph::Dim;
use pleach_kernel::{Port, Slot, UserRegion};

use super::linked::{Binding, Grid, LinkedProgram, LinkedShader};
use super::program::div_ceil;

/// A variable called `x_as_vec4` is another view of the buffer `x`.
pub(crate) const VIEW_MARK: &str = "_as_";

/// A shader, and the passes that compute a pattern with it.
///
/// Each storage variable of group 0 is bound to the input, output or scratch buffer of its name. The
/// one uniform variable is a struct of `u32`s, each given the pattern's dimension of its name.
/// Grids and sizes are expressions over those dimensions and the kernel's tunable constants, with
/// `+`, `-`, `*`, `div`, `min` and `max`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Wgsl {
    source: String,
    file: String,
    passes: Vec<(String, Vec<String>)>,
    scratch: Vec<(String, String)>,
}

impl Wgsl {
    /// A shader with no passes yet.
    pub fn new(source: impl Into<String>) -> Self {
        Self { source: source.into(), file: "wgsl".into(), passes: Vec::new(), scratch: Vec::new() }
    }

    /// Has errors in the shader name `file`.
    pub fn file(self, file: impl Into<String>) -> Self {
        Self { file: file.into(), ..self }
    }

    /// Adds a pass, which sees what the earlier ones wrote. `grid` is the number of invocations of
    /// the function `entry` along one to three axes; each is rounded up to whole workgroups.
    pub fn pass(mut self, entry: &str, grid: impl IntoIterator<Item: Into<String>>) -> Self {
        self.passes.push((entry.into(), grid.into_iter().map(Into::into).collect()));
        self
    }

    /// Adds a buffer of `bytes` for the passes to share. It starts each run with any contents.
    pub fn scratch(mut self, name: &str, bytes: &str) -> Self {
        self.scratch.push((name.into(), bytes.into()));
        self
    }

    /// Text that is equal for shaders that do the same.
    #[doc(hidden)]
    pub fn identity(&self) -> String {
        format!("{:?}", (&self.source, &self.passes, &self.scratch))
    }

    /// Its passes as they are launched at `region`, or what is wrong with them.
    pub(crate) fn link(&self, region: &UserRegion) -> Result<LinkedProgram, String> {
        let parsed = Parsed::new(self, region)?;
        let shaders = self.passes.iter().map(|(entry, grid)| {
            parsed.pass(entry, grid).map_err(|problem| format!("pass {entry:?}: {problem}"))
        });
        let prepared = |(input, port): (_, &Port)| Some((input, port.preparation.clone()?));
        Ok(LinkedProgram {
            shaders: shaders.collect::<Result<_, _>>()?,
            scratch: parsed.scratch,
            preparations: region.inputs.iter().enumerate().filter_map(prepared).collect(),
        })
    }
}

/// A valid shader, with one setting of its tunable constants.
struct Parsed<'a> {
    shader: &'a Wgsl,
    region: &'a UserRegion,
    text: String,
    module: Module,
    info: ModuleInfo,
    scratch: Vec<Dim>,
}

impl<'a> Parsed<'a> {
    fn new(shader: &'a Wgsl, region: &'a UserRegion) -> Result<Self, String> {
        if shader.passes.is_empty() {
            return Err("the shader has no passes".into());
        }
        // The constants go last, so that errors give the user's own line numbers.
        let mut text = shader.source.clone();
        for (name, value) in &region.tunables {
            if !name.chars().all(|c| c.is_alphanumeric() || c == '_') {
                return Err(format!("the tunable constant {name:?} has no name in WGSL"));
            }
            _ = write!(text, "\nconst {name} = {value};");
        }
        let module = naga::front::wgsl::parse_str(&text)
            .map_err(|error| error.emit_to_string_with_path(&text, &shader.file))?;
        let info = Validator::new(ValidationFlags::all(), Capabilities::all())
            .validate(&module)
            .map_err(|error| error.emit_to_string_with_path(&text, &shader.file))?;
        let scratch = shader.scratch.iter().map(|(name, bytes)| {
            size(bytes, region).map_err(|problem| format!("scratch buffer {name:?}: {problem}"))
        });
        Ok(Self { shader, region, text, module, info, scratch: scratch.collect::<Result<_, _>>()? })
    }

    fn pass(&self, entry: &str, grid: &[String]) -> Result<LinkedShader, String> {
        let entries = &self.module.entry_points;
        let position = entries.iter().position(|point| point.name == entry);
        let position = position.ok_or("the shader has no entry point of that name")?;
        if entries[position].workgroup_size_overrides.is_some() {
            return Err("its workgroup size must be a `const`, such as a tunable constant".into());
        } else if !(1..=3).contains(&grid.len()) {
            return Err(format!("its grid must have 1 to 3 axes, not {}", grid.len()));
        }
        let mut groups = [Dim::ONE; 3];
        for (axis, invocations) in grid.iter().enumerate() {
            let threads = entries[position].workgroup_size[axis].max(1);
            groups[axis] = div_ceil(&size(invocations, self.region)?, threads);
        }
        let (mut bindings, mut arguments) = (Vec::new(), None);
        let uses = self.info.get_entry_point(position);
        for (handle, variable) in self.module.global_variables.iter() {
            let Some(place) = variable.binding.filter(|_| !uses[handle].is_empty()) else {
                continue;
            };
            let bound = match variable.space {
                _ if place.group != 0 => Err("it must be in group 0".to_owned()),
                AddressSpace::Storage { access } => {
                    self.binding(variable, place.binding, access).map(|it| bindings.push(it))
                }
                AddressSpace::Uniform if arguments.is_none() => {
                    self.arguments(variable).map(|words| arguments = Some((place.binding, words)))
                }
                _ => Err("only storage buffers and one uniform struct are bound".to_owned()),
            };
            bound.map_err(|problem| {
                let line = self.module.global_variables.get_span(handle).location(&self.text);
                let name = variable.name.as_deref().unwrap_or_default();
                format!("{}:{}: `{name}`: {problem}", self.shader.file, line.line_number)
            })?;
        }
        let (source, entry_point, grid) =
            (self.text.clone(), entry.to_owned(), Grid::Exact(groups));
        Ok(LinkedShader { source, entry_point, is_generated: false, bindings, arguments, grid })
    }

    fn binding(
        &self,
        variable: &GlobalVariable,
        number: u32,
        access: StorageAccess,
    ) -> Result<Binding, String> {
        let ports = |ports: &'a [Port], slot: fn(usize) -> Slot| {
            ports.iter().enumerate().map(move |(i, port)| {
                (&*port.name, slot(i), port.preparation.is_none().then(|| port.buffer.bytes()))
            })
        };
        let scratch = self.shader.scratch.iter().zip(&self.scratch).enumerate();
        let scratch =
            scratch.map(|(i, ((name, _), size))| (&**name, Slot::Scratch(i), Some(size.clone())));
        let buffers: Vec<_> = ports(&self.region.inputs, Slot::Input)
            .chain(ports(&self.region.outputs, Slot::Output))
            .chain(scratch)
            .collect();
        let find = |name: &str| buffers.iter().find(|(own, ..)| *own == name);
        let name = variable.name.as_deref().unwrap_or_default();
        let Some((_, slot, bytes)) = find(name).or_else(|| find(name.rsplit_once(VIEW_MARK)?.0))
        else {
            let names: Vec<_> = buffers.iter().map(|(name, ..)| name).collect();
            return Err(format!("no buffer has that name; the buffers are {names:?}"));
        };
        let writable = access.contains(StorageAccess::STORE);
        if writable && matches!(slot, Slot::Input(_)) {
            return Err("an input must be declared `read`".into());
        }
        let (exact, bytes) = (bytes.is_some(), bytes.clone().unwrap_or(Dim::ZERO));
        Ok(Binding { number, slot: *slot, offset: 0, bytes, writable, exact })
    }

    /// The words of the uniform struct.
    fn arguments(&self, variable: &GlobalVariable) -> Result<Vec<Dim>, String> {
        let TypeInner::Struct { members, span } = &self.module.types[variable.ty].inner else {
            return Err("a uniform variable must be a struct of sizes".into());
        };
        let mut words = vec![Dim::ZERO; *span as usize / 4];
        for member in members {
            let name = member.name.as_deref().unwrap_or_default();
            match self.module.types[member.ty].inner {
                TypeInner::Scalar(naga::Scalar {
                    kind: ScalarKind::Uint | ScalarKind::Sint,
                    width: 4,
                }) => {
                    words[member.offset as usize / 4] = value(name, self.region)?;
                }
                _ => return Err(format!("its member `{name}` must be a `u32` or an `i32`")),
            }
        }
        Ok(words)
    }
}

/// The expression `text`, in terms of the region's names.
fn size(text: &str, region: &UserRegion) -> Result<Dim, String> {
    let dim = text.parse::<Dim>().map_err(|error| format!("{text:?}: {}", error.problem()))?;
    dim.names().iter().try_for_each(|name| value(name, region).map(drop))?;
    Ok(dim.substitute(&|name| region.value(name)))
}

fn value(name: &str, region: &UserRegion) -> Result<Dim, String> {
    region.value(name).ok_or_else(|| {
        let sizes = region.sizes.iter().map(|(name, _)| name);
        let names: Vec<_> = sizes.chain(region.tunables.iter().map(|(name, _)| name)).collect();
        format!("there is no size {name:?}; the sizes are {names:?}")
    })
}
