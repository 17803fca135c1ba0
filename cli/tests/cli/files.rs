//! The files that the command line reads and writes, and bad ones.

use std::fs;

use crate::{DOUBLE, Desk, counting, desk, npy};

const RUN: &str = "run double.pleach --device cpu --input x=x.npy";
const RESULT: &str = "y/0: f32[2, 3] {1.0, 3.0, 5.0, 7.0, 9.0, 11.0}\n";

#[test]
fn arrays_in_any_order_and_text_from_any_editor_give_one_result() {
    let desk = desk();
    assert_eq!(desk.output(RUN), RESULT);
    desk.write("double.pleach", format!("\u{feff}{}", DOUBLE.replace('\n', "\r\n")));
    desk.write(
        "x.npy",
        npy(">f4", "True", [0.0_f32, 3.0, 1.0, 4.0, 2.0, 5.0].map(f32::to_be_bytes).as_flattened()),
    );
    assert_eq!(desk.output(RUN), RESULT);
    let wide = format!("\u{feff}{DOUBLE}");
    desk.write("double.pleach", Vec::from_iter(wide.encode_utf16().flat_map(u16::to_le_bytes)));
    assert_eq!(desk.output(RUN), RESULT);
}

#[test]
fn a_state_and_an_output_may_have_one_name() {
    let desk = desk();
    desk.write("double.pleach", "input x: f32[2, 3]\noutput x\nupdate x = add(x, 10.0)");
    assert_eq!(desk.output(&format!("{RUN} --output-dir out")), "");
    assert_eq!(
        desk.output("run double.pleach --device cpu --input x=out/x.next.npy"),
        "x: f32[2, 3] {10.0, 11.0, 12.0, 13.0, 14.0, 15.0}\n\
         x.next: f32[2, 3] {20.0, 21.0, 22.0, 23.0, 24.0, 25.0}\n"
    );
}

#[test]
fn a_report_overwrites_neither_the_model_nor_an_input() {
    let desk = desk();
    desk.assert_fails("explain double.pleach --html ./double.pleach", 1, "would be overwritten");
    desk.assert_fails("bench double.pleach --input x=x.npy --trace x.npy", 1, "x.npy is an input");
    assert_eq!(desk.output(RUN), RESULT);
}

#[test]
fn an_output_overwrites_no_input_under_any_name() {
    let desk = desk();
    desk.write("y_0.npy", counting());
    let run = "run double.pleach --device cpu --input x=y_0.npy --output-dir out/..";
    desk.assert_fails(run, 1, "y_0.npy is an input, and would be overwritten");
    assert_eq!(fs::read(desk.path("y_0.npy")).unwrap(), counting());
}

const TWO_STATES: &str = "input a: f32[2, 3]\ninput b: f32[2, 3]\noutput y = add(a, b)
update a = add(a, 10.0)\nupdate b = add(b, 20.0)";
const STEP: &str = "run double.pleach --device cpu --input a=a.next.npy --input b=b.next.npy";

fn desk_with_states() -> Desk {
    let desk = Desk::new();
    desk.write("double.pleach", TWO_STATES);
    desk.write("a.next.npy", counting());
    desk.write("b.next.npy", counting());
    desk
}

#[test]
fn a_state_steps_onto_its_own_file_and_no_other() {
    let desk = desk_with_states();
    (0..2).for_each(|_| assert_eq!(desk.output(&format!("{STEP} --output-dir .")), ""));
    assert!(desk.output(STEP).starts_with("y: f32[2, 3] {60.0, 62.0,"));
    let shared = STEP.replace("b=b", "b=a") + " --output-dir .";
    desk.assert_fails(&shared, 1, "a.next.npy is an input");
}

#[test]
fn a_step_that_cannot_be_saved_whole_changes_no_file() {
    let desk = desk_with_states();
    fs::rename(desk.path("b.next.npy"), desk.path("b.npy")).unwrap();
    fs::create_dir(desk.path("b.next.npy")).unwrap();
    desk.assert_fails(&(STEP.replace("b.next", "b") + " --output-dir ."), 1, "b.next.npy");
    assert_eq!(fs::read(desk.path("a.next.npy")).unwrap(), counting());
    assert!(!desk.path("y.npy").exists());
}

#[cfg(windows)]
#[test]
fn a_state_that_another_program_has_open_stops_the_whole_step() {
    use std::os::windows::fs::OpenOptionsExt;
    let desk = desk_with_states();
    // As NumPy does, it lets others read and write the file, but not replace it.
    let _reader = fs::File::options().read(true).share_mode(3).open(desk.path("b.next.npy"));
    desk.assert_fails(&format!("{STEP} --output-dir ."), 1, "b.next.npy");
    assert_eq!(fs::read(desk.path("a.next.npy")).unwrap(), counting());
    assert!(!desk.path("y.npy").exists());
}

#[test]
fn results_with_the_names_of_devices_are_files() {
    let desk = desk();
    let outputs =
        ["NUL", "con", "Com1", "lpt²", "console"].map(|it| format!("output \"{it}\" = aux\n"));
    let step = format!("input aux: f32[2, 3]\n{}update aux = add(aux, 10.0)", outputs.concat());
    desk.write("double.pleach", step);
    desk.output("run double.pleach --device cpu --input aux=x.npy --output-dir out");
    let mark = if cfg!(windows) { "_" } else { "" };
    for name in ["NUL", "con", "Com1", "lpt²", "aux.next"] {
        assert!(desk.path(format!("out/{mark}{name}.npy")).is_file(), "{name}");
    }
    assert!(desk.path("out/console.npy").is_file());
    let resumed = desk.output("run double.pleach --device cpu --resume out");
    assert!(resumed.starts_with("NUL: f32[2, 3] {10.0, 11.0,"), "{resumed}");
}

#[test]
fn a_report_may_be_thrown_away() {
    let nowhere = if cfg!(windows) { "NUL" } else { "/dev/null" };
    let desk = desk();
    desk.output(&format!("bench double.pleach --device cpu --tune off --trace {nowhere}"));
    assert_eq!(desk.output(RUN), RESULT);
}

#[test]
fn no_file_is_lost_to_a_name_that_differs_only_in_case() {
    let desk = desk();
    let ignores_case = desk.path("X.NPY").exists();
    for (outputs, refusal) in [
        ("output y = x\noutput Y = neg(x)", "would both be written to Y.npy"),
        ("output X = neg(x)", "X.npy is an input"),
    ] {
        desk.write("double.pleach", format!("input x: f32[2, 3]\n{outputs}"));
        if ignores_case {
            desk.assert_fails(&format!("{RUN} --output-dir ."), 1, refusal);
        } else {
            desk.output(&format!("{RUN} --output-dir ."));
            assert_ne!(
                fs::read(desk.path("y.npy")).unwrap(),
                fs::read(desk.path("Y.npy")).unwrap()
            );
        }
        assert_eq!(fs::read(desk.path("x.npy")).unwrap(), counting());
    }
}

#[test]
fn paths_may_be_absolute_long_and_in_any_script() {
    let desk = desk();
    let folder = desk.path(["größe und 模型"; 24].join(std::path::MAIN_SEPARATOR_STR));
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("a=b.npy"), counting()).unwrap();
    let mut run = std::process::Command::new(env!("CARGO_BIN_EXE_pleach"));
    run.arg("run").arg(desk.path("double.pleach")).args(["--device", "cpu", "--tune", "blocking"]);
    run.arg(format!("--input=x={}", folder.join("a=b.npy").display()));
    // Saving outputs asks for their folder's real path, which Wine 8 gives only if it is short.
    let outputs = if cfg!(windows) { desk.path("größe und 模型") } else { folder.clone() };
    let places = [("output-dir", &outputs), ("cache-dir", &folder), ("telemetry", &folder)];
    let places = places.map(|(option, folder)| (option, folder.join(option)));
    let run =
        run.args(places.iter().map(|(option, place)| format!("--{option}={}", place.display())));
    let output = run.output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    for (option, place) in places {
        assert!(fs::read_dir(place).unwrap().count() > 0, "{option}");
    }
}

#[cfg(unix)]
#[test]
fn a_full_disk_spares_the_old_state() {
    let desk = desk_with_states();
    let limited = format!(
        "trap '' XFSZ; ulimit -f 0; exec \"$0\" {STEP} --tune off --output-dir . --cache-dir cache"
    );
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", &limited, env!("CARGO_BIN_EXE_pleach")]).current_dir(desk.path(""));
    assert_eq!(shell.output().unwrap().status.code(), Some(1));
    assert!(desk.output(STEP).starts_with("y: f32[2, 3] {0.0, 2.0,"));
}

#[test]
fn every_missing_input_is_named_at_once() {
    let desk = desk_with_states();
    for name in ["\"a\"", "\"b\""] {
        desk.assert_fails("run double.pleach --device cpu", 1, name);
    }
}

#[test]
fn a_bf16_state_steps_through_its_f32_file() {
    let desk = desk_with_states();
    desk.write("double.pleach", TWO_STATES.replace("f32", "bf16"));
    desk.output(&format!("{STEP} --output-dir ."));
    assert!(desk.output(STEP).starts_with("y: bf16[2, 3] {30.0, 32.0,"));
    desk.write("a.next.npy", npy("<f4", "False", [0.1_f32.to_le_bytes(); 6].as_flattened()));
    desk.assert_fails(STEP, 1, "must be bf16[2, 3]");
}

#[test]
fn outputs_keep_their_names_in_any_script() {
    let desk = desk();
    let names = ["得分", "标签", "अंक", "größe"];
    let outputs = names.map(|name| format!("output \"{name}/1\" = x\n")).concat();
    desk.write("double.pleach", format!("input x: f32[2, 3]\n{outputs}"));
    desk.output(&format!("{RUN} --output-dir out"));
    assert!(names.iter().all(|name| desk.path(format!("out/{name}_1.npy")).exists()));
    assert_eq!(fs::read_dir(desk.path("out")).unwrap().count(), names.len());
}

#[test]
fn a_manifest_is_found_in_any_case_and_is_not_overwritten() {
    let desk = desk();
    fs::create_dir(desk.path("k")).unwrap();
    desk.write("k/A.TOML", "version = 9");
    desk.assert_fails(&format!("{RUN} --kernels k"), 1, "A.TOML");
    desk.assert_fails("explain double.pleach --kernels k --html k/A.TOML", 1, "is an input");
}

#[test]
fn a_bf16_input_is_read_from_pairs_of_raw_bytes() {
    let desk = desk();
    desk.write("double.pleach", DOUBLE.replace("f32", "bf16"));
    let elements = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0].map(|x| pleach::bf16::from_f32(x).to_le_bytes());
    desk.write("x.npy", npy("<V2", "False", elements.as_flattened()));
    assert_eq!(desk.output(RUN), RESULT.replace("f32", "bf16"));
}

#[test]
fn an_output_is_saved_under_a_plain_name_and_reads_back() {
    let desk = desk();
    assert_eq!(desk.output(&format!("{RUN} --output-dir out")), "");
    let twice = desk.output("run double.pleach --device cpu --input x=out/y_0.npy");
    assert_eq!(twice, "y/0: f32[2, 3] {3.0, 7.0, 11.0, 15.0, 19.0, 23.0}\n");
    desk.write("double.pleach", format!("{DOUBLE}output y_0 = %0\n"));
    desk.assert_fails(&format!("{RUN} --output-dir out"), 1, "would both be written to y_0.npy");
}

#[test]
fn a_bad_array_is_named_with_its_fault() {
    let (desk, whole) = (desk(), counting());
    let cases: [(&[u8], &str); 6] = [
        (b"PK\x03\x04", "x.npy: it is an archive such as .npz"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "x.npy: its header is longer than"),
        (b"", "x.npy: it is not an .npy file"),
        (&whole[..whole.len() - 1], "x.npy: it is cut off"),
        (&npy("<c8", "False", &[0; 48]), "x.npy: its dtype <c8 is not supported"),
        (&npy("<f8", "False", &[0; 48]), "\"x\" must be f32[rows, 3] with rows = 2, not f64[2, 3]"),
    ];
    for (contents, cause) in cases {
        desk.write("x.npy", contents);
        desk.assert_fails(RUN, 1, cause);
    }
}

#[test]
fn a_bad_call_is_told_from_a_failure() {
    let desk = desk();
    desk.assert_fails("run double.pleach", 1, "the input \"x\" (f32[rows, 3]) is missing");
    desk.assert_fails("bench double.pleach --input z=x.npy", 1, "the inputs are [\"x\"]");
    desk.assert_fails("bench double.pleach --dim cols=2", 1, "the named ones are [\"rows\"]");
    desk.assert_fails("bench double.pleach --dim rows=4000000000000000000", 1, "too large");
    desk.assert_fails(&format!("{RUN} --dim rows=5"), 1, "an input has it as 2");
    desk.assert_fails("bench double.pleach --dim rows=1 --dim rows=2", 1, "is given twice");
    desk.assert_fails(&format!("{RUN} --output-dir x.npy"), 1, "cannot make the folder x.npy");
    desk.assert_fails("demand double.pleach --json", 1, "no line of these feeds is a record");
    desk.assert_fails("kernel . --device cpu", 1, "manifest");
    desk.assert_fails("run absent.pleach", 1, "absent.pleach");
    desk.assert_fails(
        "run double.pleach --device wgpu --adapter discrete:first",
        1,
        "discrete:first",
    );
    desk.assert_fails("run double.pleach --input x", 2, "NAME=FILE.npy");
    desk.assert_fails("run double.pleach --tune-budget=-1", 2, "--tune-budget");
    desk.assert_fails("run double.pleach --threads 0", 2, "--threads");
}
