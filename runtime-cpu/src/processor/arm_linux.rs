//! An Arm core has no name, but a *main ID* with the numbers of its maker and its design.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

/// The number of Arm itself as a maker, and some of its designs.
const ARM: u64 = 0x41;
const DESIGNS: [(u64, &str); 20] = [
    (0xD03, "Cortex-A53"),
    (0xD05, "Cortex-A55"),
    (0xD07, "Cortex-A57"),
    (0xD08, "Cortex-A72"),
    (0xD09, "Cortex-A73"),
    (0xD0B, "Cortex-A76"),
    (0xD0C, "Neoverse N1"),
    (0xD0D, "Cortex-A77"),
    (0xD40, "Neoverse V1"),
    (0xD41, "Cortex-A78"),
    (0xD44, "Cortex-X1"),
    (0xD46, "Cortex-A510"),
    (0xD47, "Cortex-A710"),
    (0xD48, "Cortex-X2"),
    (0xD49, "Neoverse N2"),
    (0xD4D, "Cortex-A715"),
    (0xD4E, "Cortex-X3"),
    (0xD4F, "Neoverse V2"),
    (0xD80, "Cortex-A520"),
    (0xD81, "Cortex-A720"),
];

pub(crate) fn identify() -> (Option<String>, Option<usize>) {
    let (mut ids, cache) = survey(Path::new("/sys/devices/system/cpu"));
    if ids.is_empty() {
        ids.extend(own_id());
    }
    (name(&ids), cache)
}

/// The main ID of every core, so that the name is the same on large and small ones, and the
/// largest cache of any.
fn survey(cores: &Path) -> (Vec<u64>, Option<usize>) {
    let within = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let (mut ids, mut cache) = (Vec::new(), None);
    for core in within(cores).map(|entry| entry.path()) {
        let id = fs::read_to_string(core.join("regs/identification/midr_el1")).ok();
        ids.extend(id.and_then(|id| u64::from_str_radix(id.trim().strip_prefix("0x")?, 16).ok()));
        for level in within(&core.join("cache")) {
            let size = fs::read_to_string(level.path().join("size")).ok();
            let kib = size.and_then(|size| size.trim().strip_suffix('K')?.parse::<usize>().ok());
            cache = cache.max(kib.map(|kib| kib << 10));
        }
    }
    (ids, cache)
}

/// That of the core that this thread is on, for where a sandbox hides the others.
fn own_id() -> Option<u64> {
    // SAFETY: with this capability, the kernel answers for the register.
    unsafe {
        (libc::getauxval(libc::AT_HWCAP) & libc::HWCAP_CPUID != 0).then(|| {
            let id;
            std::arch::asm!("mrs {}, midr_el1", out(reg) id, options(nomem, nostack));
            id
        })
    }
}

fn name(ids: &[u64]) -> Option<String> {
    let kinds = BTreeSet::from_iter(ids.iter().map(|id| (id >> 24 & 0xFF, id >> 4 & 0xFFF)));
    let names = kinds.into_iter().map(|(maker, design)| {
        match DESIGNS.iter().find(|known| (ARM, known.0) == (maker, design)) {
            Some((_, name)) => format!("Arm {name}"),
            None => format!("Arm core {maker:#04x}:{design:#05x}"),
        }
    });
    names.reduce(|all, next| all + " + " + &next)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_core_is_named_once() {
        let folder = tempfile::tempdir().unwrap();
        let cores = [("414fd0b0", 4096), ("412fd050", 128), ("611f0221", 64), ("411fd050", 128)];
        for (nth, (id, kib)) in cores.into_iter().enumerate() {
            let (id, size) = (format!("0x00000000{id}\n"), format!("{kib}K\n"));
            for (file, text) in [("regs/identification/midr_el1", id), ("cache/index2/size", size)] {
                let path = folder.path().join(format!("cpu{nth}/{file}"));
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, text).unwrap();
            }
        }
        let (ids, cache) = survey(folder.path());
        let expected = "Arm Cortex-A55 + Arm Cortex-A76 + Arm core 0x61:0x022";
        assert_eq!((name(&ids).as_deref(), cache), (Some(expected), Some(4 << 20)));
    }

    #[test]
    fn this_processor_has_a_name() {
        assert!(identify().0.unwrap().starts_with("Arm "));
    }
}
