//! Writes the JavaScript for a WebAssembly module, as `wasm-bindgen --target web` does. Unlike an
//! installed copy of that, it always has the version that the module was built with.

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, module, folder] = &Vec::from_iter(std::env::args_os())[..] else {
        return Err("usage: bindgen MODULE.wasm FOLDER".into());
    };
    let mut bindgen = wasm_bindgen_cli_support::Bindgen::new();
    bindgen.input_path(module).web(true)?.omit_default_module_path(false);
    Ok(bindgen.generate(folder)?)
}
