//! The importer, on models that the tests write. The operators' values are checked by the scripts in
//! `tests/checks/`.

mod composing;
mod files;
mod model;
mod operators;
#[allow(dead_code, reason = "the tests only write messages")]
#[path = "../../src/proto.rs"]
mod proto;
mod sizes;
mod state;
mod structure;

/// The importer only notes where this field is. The tests write it.
mod raw_data {
    #[derive(prost::Oneof)]
    pub enum RawData {
        #[prost(bytes, tag = "9")]
        Bytes(Vec<u8>),
    }
}
