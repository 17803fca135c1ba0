//! Cooperative matrices in plain WGSL, so that their schedules are tested on adapters without them.

use naga::valid::{self, ValidationFlags, Validator};
use pleach_graph::Sizes;

use crate::codegen::program::ShaderPass;
use crate::codegen::{Capabilities, link};

const REPLACEMENTS: [(&str, &str); 12] = [
    ("coopLoadT<coop_mat16x16<f16, A>>(&halves[", "load_left(true, "),
    ("coopLoad<coop_mat16x16<f16, A>>(&halves[", "load_left(false, "),
    ("coopLoadT<coop_mat16x16<f16, B>>(&halves[", "Right(true, "),
    ("coopLoad<coop_mat16x16<f16, B>>(&halves[", "Right(false, "),
    ("coopLoadT<coop_mat16x16<f32, C>>(&pool[", "load_sums("),
    ("coop_mat16x16<f32, C>", "mat2x4<f32>"),
    ("coopStoreT", "store_sums"),
    ("coopMultiplyAdd", "multiply_add"),
    ("subgroupBarrier", "workgroupBarrier"),
    ("subgroupAny", "vote"),
    ("subgroup_invocation_id == 0u", "true"),
    ("subgroup_invocation_id", "own"),
];

/// Has naga translate `pass` as it is, and then replaces what the adapter lacks.
pub(super) fn emulate(pass: &mut ShaderPass, caps: &Capabilities) {
    let source = link::pass(pass, caps, &Sizes::default()).source;
    let module = naga::front::wgsl::parse_str(&source)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
    let valid =
        Validator::new(ValidationFlags::all(), valid::Capabilities::all()).validate(&module);
    valid.unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));

    pass.extensions.retain(|extension| *extension == "f16");
    pass.uses_subgroup_ids = false;
    pass.declarations += include_str!("emulation.wgsl");
    let lines = pass.code.lines().map(|line| {
        let has_pointer = line.contains("coopLoad") || line.contains("coopStore");
        let line =
            REPLACEMENTS.iter().fold(line.to_owned(), |line, (from, to)| line.replace(from, to));
        let line = line.replace("subgroup_id", "(thread / 32u)") + "\n";
        if has_pointer { line.replace("&pool[", "").replace(']', "") } else { line }
    });
    pass.code = "own = thread % 32u;\n".to_owned() + &lines.collect::<String>();
}
