//! How to open a GPU.

use std::path::PathBuf;

use super::error::GpuError;
use super::selector::{Api, Selector};

/// Long enough for a decoder's token, and short enough not to trip a desktop's watchdog.
const DEFAULT_SUBMIT_BATCH: usize = 256;

/// How to open a GPU. A setting that is left alone comes from its environment variable, if it has one.
#[derive(Clone, Debug, Default)]
pub struct GpuOptions {
    adapter: Option<String>,
    api: Option<Api>,
    webgpu_limits: Option<bool>,
    validation: Option<bool>,
    submit_batch: Option<usize>,
    pub(crate) pipeline_cache: Option<PathBuf>,
    pub(crate) reduced_precision: bool,
    pub(crate) pool_bytes: Option<u64>,
    /// What a broken driver makes of a shader.
    #[cfg(test)]
    pub(crate) miscompile: Option<fn(&str) -> String>,
}

/// The settings that have environment variables, resolved.
#[derive(Debug, PartialEq)]
pub(crate) struct Settings {
    pub selector: Selector,
    pub webgpu_limits: bool,
    pub validation: bool,
    pub submit_batch: usize,
    pub shader_folder: Option<PathBuf>,
}

impl GpuOptions {
    /// Which adapter: a kind (`discrete`, `integrated`, `virtual`, `other`, `software`) with an
    /// optional `:INDEX`, or part of a name, either with an optional `@API`; or an API alone.
    /// `PLEACH_ADAPTER`.
    pub fn adapter(self, selector: impl Into<String>) -> Self {
        Self { adapter: Some(selector.into()), ..self }
    }

    /// The only graphics API to use. `PLEACH_GPU_API`.
    pub fn api(self, api: Api) -> Self {
        Self { api: Some(api), ..self }
    }

    /// Whether to keep to WebGPU's default limits, with no optional features.
    /// `PLEACH_GPU_LIMITS`, as `webgpu` or `full`.
    pub fn webgpu_limits(self, on: bool) -> Self {
        Self { webgpu_limits: Some(on), ..self }
    }

    /// Whether to turn on the driver's validation layers. `PLEACH_GPU_VALIDATION`, as `1` or `0`.
    pub fn validation(self, on: bool) -> Self {
        Self { validation: Some(on), ..self }
    }

    /// The most launches in one submit; 256 by default. `PLEACH_GPU_SUBMIT_BATCH`.
    pub fn submit_batch(self, launches: usize) -> Self {
        Self { submit_batch: Some(launches), ..self }
    }

    /// A folder in which the driver's compiled pipelines, and the result of its probe, outlive the
    /// process.
    pub fn pipeline_cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { pipeline_cache: Some(folder.into()), ..self }
    }

    /// Whether `f32` matrix products may round their operands to 16 bits. Off by default.
    pub fn reduced_precision(self, on: bool) -> Self {
        Self { reduced_precision: on, ..self }
    }

    /// The most bytes of unused buffers that are kept for reuse. By default, 2 GiB on a discrete GPU
    /// and 512 MiB on others.
    pub fn pool_bytes(self, bytes: u64) -> Self {
        Self { pool_bytes: Some(bytes), ..self }
    }

    /// Whether they, or the environment, name an adapter or an API.
    #[doc(hidden)]
    pub fn chooses_adapter(&self) -> bool {
        self.settings().is_ok_and(|settings| settings.selector != Selector::default())
    }

    /// Reports a malformed setting, without starting any driver.
    pub fn check(&self) -> Result<(), GpuError> {
        self.settings().map(drop)
    }

    pub(crate) fn settings(&self) -> Result<Settings, GpuError> {
        self.resolve(&|name| std::env::var_os(name).map(|text| text.to_string_lossy().into_owned()))
    }

    fn resolve(&self, environment: &dyn Fn(&str) -> Option<String>) -> Result<Settings, GpuError> {
        let variables = Variables(environment);
        let in_code = self.adapter.as_ref().map(|text| {
            Selector::parse(text).ok_or_else(|| invalid("the adapter", text, Selector::SYNTAX))
        });
        let in_code = in_code.transpose()?;
        let api_in_code = in_code.as_ref().and_then(|selector| selector.api);
        let mut selector =
            (variables.unless(in_code, "PLEACH_ADAPTER", Selector::SYNTAX, Selector::parse)?)
                .unwrap_or_default();
        if let (Some(named), Some(pinned)) = (api_in_code, self.api)
            && named != pinned
        {
            return Err(invalid(
                "the adapter",
                &selector.to_string(),
                &format!("on {pinned}, the chosen API"),
            ));
        }
        selector.api = variables.unless(
            self.api.or(selector.api),
            "PLEACH_GPU_API",
            Api::SYNTAX,
            Api::parse,
        )?;

        let switch = |on: &'static str, off: &'static str| {
            move |text: &str| (text == on || text == off).then_some(text == on)
        };
        let limits = switch("webgpu", "full");
        let webgpu_limits = variables.unless(
            self.webgpu_limits,
            "PLEACH_GPU_LIMITS",
            "`webgpu` or `full`",
            limits,
        )?;
        let validation = variables.unless(
            self.validation,
            "PLEACH_GPU_VALIDATION",
            "`1` or `0`",
            switch("1", "0"),
        )?;

        let positive = "a whole number above 0";
        let count = |text: &str| text.parse().ok().filter(|&count| count > 0);
        let submit_batch =
            variables.unless(self.submit_batch, "PLEACH_GPU_SUBMIT_BATCH", positive, count)?;
        if submit_batch == Some(0) {
            return Err(invalid("the submit batch", "0", positive));
        }
        Ok(Settings {
            selector,
            webgpu_limits: webgpu_limits.unwrap_or(false),
            validation: validation.unwrap_or(false),
            submit_batch: submit_batch.unwrap_or(DEFAULT_SUBMIT_BATCH),
            shader_folder: variables
                .unless(None, "PLEACH_GPU_SHADERS", "a folder", |text| Some(text.into()))?,
        })
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// The variable `name`, unless the setting is `given` or the variable is empty.
    fn unless<T>(
        &self,
        given: Option<T>,
        name: &'static str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, GpuError> {
        match (given, self.0(name).filter(|text| !text.is_empty())) {
            (None, Some(text)) => {
                parse(&text).map(Some).ok_or_else(|| invalid(name, &text, expected))
            }
            (given, _) => Ok(given),
        }
    }
}

fn invalid(setting: &'static str, value: &str, expected: &str) -> GpuError {
    GpuError::InvalidConfiguration {
        setting,
        value: value.to_owned(),
        expected: expected.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(options: GpuOptions, variables: &[(&str, &str)]) -> Result<Settings, GpuError> {
        options.resolve(&|name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).to_owned())
        })
    }

    #[test]
    fn code_overrides_the_environment() {
        let variables = [
            ("PLEACH_ADAPTER", "discrete:1"),
            ("PLEACH_GPU_API", "gl"),
            ("PLEACH_GPU_LIMITS", "webgpu"),
            ("PLEACH_GPU_VALIDATION", "1"),
            ("PLEACH_GPU_SUBMIT_BATCH", "7"),
        ];
        let summary = |settings: Settings| {
            (
                settings.selector.to_string(),
                settings.webgpu_limits,
                settings.validation,
                settings.submit_batch,
            )
        };
        let unset = resolve(GpuOptions::default(), &variables).unwrap();
        assert_eq!(summary(unset), ("discrete:1@gl".to_owned(), true, true, 7));
        let options = GpuOptions::default().adapter("software@vulkan").webgpu_limits(false);
        let set = resolve(options.validation(false).submit_batch(3), &variables).unwrap();
        assert_eq!(summary(set), ("software:0@vulkan".to_owned(), false, false, 3));
    }

    #[test]
    fn a_malformed_setting_is_named() {
        for variable in [
            ("PLEACH_ADAPTER", "discrete:first"),
            ("PLEACH_ADAPTER", "discrete@glide"),
            ("PLEACH_GPU_API", "glide"),
            ("PLEACH_GPU_LIMITS", "none"),
            ("PLEACH_GPU_VALIDATION", "yes"),
            ("PLEACH_GPU_SUBMIT_BATCH", "0"),
        ] {
            let message = resolve(GpuOptions::default(), &[variable]).unwrap_err().to_string();
            assert!(
                message.starts_with(&format!("{} is `{}`", variable.0, variable.1)),
                "{message}"
            );
        }
        let contradictory = GpuOptions::default().adapter("discrete@gl").api(Api::Vulkan);
        assert!(matches!(resolve(contradictory, &[]), Err(GpuError::InvalidConfiguration { .. })));
    }
}
