//! The command line in a pipeline.

use std::io::{self, PipeWriter};

use crate::desk;

fn closed_pipe() -> PipeWriter {
    io::pipe().unwrap().1
}

#[test]
fn the_exit_status_is_the_verdict_even_if_nobody_reads() {
    let desk = desk();
    desk.write("model.onnx", "not a model");
    let status = |words| {
        desk.command(words).stdout(closed_pipe()).stderr(closed_pipe()).status().unwrap().code()
    };
    assert_eq!(status("check . --device cpu"), Some(1));
    assert_eq!(status("run absent.pleach"), Some(1));
    // A file in place of the cache's folder costs a warning.
    desk.write("cache", "");
    assert_eq!(status("run double.pleach --device cpu --input x=x.npy"), Some(0));
}

#[cfg(unix)]
#[test]
fn an_input_may_come_through_a_pipe() {
    let (desk, (reader, mut writer)) = (desk(), io::pipe().unwrap());
    io::Write::write_all(&mut writer, &crate::counting()).unwrap();
    let mut run = desk.command("run double.pleach --device cpu --input x=/dev/stdin");
    let printed = String::from_utf8(run.stdin(reader).output().unwrap().stdout).unwrap();
    assert_eq!(printed, "y/0: f32[2, 3] {1.0, 3.0, 5.0, 7.0, 9.0, 11.0}\n");
}
