//! Naming adapters, and choosing among them.
//!
//! An *adapter* is one GPU as one graphics API reaches it. Kinds and indices belong to the GPU, so
//! `discrete:1` is the same card on every API.

use std::fmt;

/// A graphics API. The earlier are preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Api {
    Metal,
    Vulkan,
    Dx12,
    Gl,
    WebGpu,
}

/// What sort of device an adapter is. The earlier are preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum AdapterKind {
    /// A GPU with memory of its own.
    Discrete,
    /// A GPU that shares the processor's memory.
    Integrated,
    /// A GPU of a virtual machine's host.
    Virtual,
    /// A GPU whose driver does not say.
    Other,
    /// A GPU imitated on the CPU.
    Software,
}

/// An adapter that has not been opened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// The name that its driver gives.
    pub name: String,
    /// What sort of device it is.
    pub kind: AdapterKind,
    /// Which of the devices of its kind it is. Adapters with the same kind and index are one device.
    pub index: usize,
    /// How it is reached.
    pub api: Api,
    /// The driver and its version.
    pub driver: String,
    /// Where on the bus it is; empty if the driver does not say.
    pub(crate) bus: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Selector {
    device: Device,
    pub api: Option<Api>,
}

#[derive(Clone, Debug, Default, PartialEq)]
enum Device {
    #[default]
    Best,
    Indexed(AdapterKind, usize),
    Named(String),
}

impl Api {
    pub(crate) const ALL: [Self; 5] =
        [Self::WebGpu, Self::Metal, Self::Vulkan, Self::Dx12, Self::Gl];
    pub(crate) const SYNTAX: &str = "`vulkan`, `metal`, `dx12`, `gl` or `webgpu`";

    pub(crate) fn parse(text: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|api| api.to_string().eq_ignore_ascii_case(text))
    }
}

impl AdapterKind {
    const ALL: [Self; 5] =
        [Self::Discrete, Self::Integrated, Self::Virtual, Self::Other, Self::Software];
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for AdapterKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl AdapterInfo {
    /// The selector for exactly this adapter, such as `discrete:0@vulkan`.
    pub fn selector(&self) -> String {
        Selector { device: Device::Indexed(self.kind, self.index), api: Some(self.api) }.to_string()
    }

    /// Whether the two could be one GPU. OpenGL adds to the name that other APIs give.
    fn resembles(&self, other: &Self) -> bool {
        if !self.bus.is_empty() && !other.bus.is_empty() {
            return self.bus == other.bus;
        }
        self.name.contains(&other.name) || other.name.contains(&self.name)
    }
}

/// Gives each of `adapters` the kind and index of its GPU. Those on preferred APIs must come first.
pub(crate) fn number(adapters: &mut [AdapterInfo]) {
    for position in 0..adapters.len() {
        let (earlier, [own, ..]) = adapters.split_at_mut(position) else { continue };
        let is_claimed = |twin: &AdapterInfo| {
            earlier.iter().any(|other| {
                (other.kind, other.index, other.api) == (twin.kind, twin.index, own.api)
            })
        };
        let of_kind = earlier.iter().filter(|other| other.kind == own.kind);
        let new = (own.kind, of_kind.map(|other| other.index + 1).max().unwrap_or(0));
        let twin = earlier.iter().find(|twin| twin.resembles(own) && !is_claimed(twin));
        (own.kind, own.index) = twin.map_or(new, |twin| (twin.kind, twin.index));
    }
}

impl Selector {
    pub const SYNTAX: &str = "a kind such as `discrete` or `discrete:1`, or part of a name, and then \
                              perhaps `@vulkan`, `@metal`, `@dx12`, `@gl` or `@webgpu`";

    pub fn parse(text: &str) -> Option<Self> {
        if let Some(api) = Api::parse(text) {
            return Some(Self { device: Device::Best, api: Some(api) });
        }
        let (device, api) = match text.rsplit_once('@') {
            Some((device, api)) => (device, Some(Api::parse(api)?)),
            None => (text, None),
        };
        let (kind, index) = device.split_once(':').unwrap_or((device, "0"));
        let kind =
            AdapterKind::ALL.into_iter().find(|each| each.to_string().eq_ignore_ascii_case(kind));
        let device = match kind {
            Some(kind) => Device::Indexed(kind, index.parse().ok()?),
            None if device.trim().is_empty() => return None,
            None => Device::Named(device.to_owned()),
        };
        Some(Self { device, api })
    }

    /// Whether it leaves the choice of a device open.
    pub fn is_for_any_device(&self) -> bool {
        self.device == Device::Best
    }

    /// The position of the best match among numbered `adapters`.
    pub fn choose(&self, adapters: &[AdapterInfo]) -> Option<usize> {
        let matches = |adapter: &AdapterInfo| match &self.device {
            _ if self.api.is_some_and(|api| api != adapter.api) => false,
            Device::Best => true,
            Device::Indexed(kind, index) => (adapter.kind, adapter.index) == (*kind, *index),
            Device::Named(part) => adapter.name.to_lowercase().contains(&part.to_lowercase()),
        };
        (0..adapters.len())
            .filter(|&at| matches(&adapters[at]))
            .min_by_key(|&at| (adapters[at].kind, adapters[at].index, adapters[at].api))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.device {
            Device::Best => return self.api.map_or(Ok(()), |api| api.fmt(f)),
            Device::Indexed(kind, index) => write!(f, "{kind}:{index}"),
            Device::Named(part) => f.write_str(part),
        }?;
        self.api.map_or(Ok(()), |api| write!(f, "@{api}"))
    }
}

#[cfg(test)]
mod tests {
    use super::AdapterKind::*;
    use super::Api::*;
    use super::*;

    fn machine(adapters: &[(&str, AdapterKind, Api, &str)]) -> Vec<AdapterInfo> {
        let adapter = |&(name, kind, api, bus): &(&str, _, _, &str)| AdapterInfo {
            name: name.to_owned(),
            kind,
            index: 0,
            api,
            driver: String::new(),
            bus: bus.to_owned(),
        };
        let mut adapters: Vec<_> = adapters.iter().map(adapter).collect();
        number(&mut adapters);
        adapters
    }

    fn workstation() -> Vec<AdapterInfo> {
        machine(&[
            ("Softpipe", Software, Vulkan, ""),
            ("Small Graphics", Integrated, Vulkan, "00:02"),
            ("Big 9000", Discrete, Vulkan, "01:00"),
            ("Big 9000", Discrete, Vulkan, "02:00"),
            ("Big 9000", Discrete, Dx12, "02:00"),
            ("Big 9000", Discrete, Dx12, "01:00"),
            ("Big 9000/PCIe", Other, Gl, ""),
        ])
    }

    #[test]
    fn a_gpu_has_one_number_on_every_api() {
        let selectors: Vec<_> = workstation().iter().map(AdapterInfo::selector).collect();
        let expected = "software:0@vulkan integrated:0@vulkan discrete:0@vulkan discrete:1@vulkan \
                        discrete:1@dx12 discrete:0@dx12 discrete:0@gl";
        assert_eq!(selectors.join(" "), expected);
    }

    #[test]
    fn selectors_choose_by_kind_name_and_api() {
        let adapters = workstation();
        let choose = |text| Selector::parse(text).unwrap().choose(&adapters);
        assert_eq!(Selector::default().choose(&adapters), Some(2));
        assert_eq!(["discrete:1", "small", "dx12", "big@gl"].map(choose), [3, 1, 5, 6].map(Some));
        assert_eq!(["discrete:2", "integrated@dx12", "metal", "tiny"].map(choose), [None; 4]);
        for (position, adapter) in adapters.iter().enumerate() {
            assert_eq!(
                Selector::parse(&adapter.selector()).unwrap().choose(&adapters),
                Some(position)
            );
        }
    }

    #[test]
    fn a_real_gpu_on_any_api_comes_before_software() {
        let adapters = machine(&[("Softpipe", Software, Vulkan, ""), ("Old Card", Other, Gl, "")]);
        assert_eq!(Selector::default().choose(&adapters), Some(1));
    }
}
