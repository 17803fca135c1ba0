//! What a browser tells of its GPU, and wgpu does not pass on.

use js_sys::Reflect;
use js_sys::wasm_bindgen::JsValue;

/// The name of `device`, such as `nvidia ampere`, and the browser that drives it.
pub(super) fn name_and_driver(device: &wgpu::Device) -> Option<(String, String)> {
    let info = field(device.as_webgpu()?, "adapterInfo")?;
    let parts = ["vendor", "architecture", "device", "description"];
    let parts = parts.map(|part| field(&info, part).and_then(|text| text.as_string()));
    let name = Vec::from_iter(parts.into_iter().flatten().filter(|part| !part.is_empty()));
    let agent = field(&field(&js_sys::global(), "navigator")?, "userAgent")?.as_string()?;
    // The products and their versions follow the description of the system.
    Some((name.join(" "), agent.rsplit(')').next()?.trim().to_owned()))
}

fn field(object: &JsValue, name: &str) -> Option<JsValue> {
    Reflect::get(object, &name.into()).ok()
}
