//! The command line, from outside.

mod commands;
mod files;
mod kernels;
mod pipes;
mod selftest;
mod shared_cache;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

/// A folder to run `pleach` in.
struct Desk(tempfile::TempDir);

impl Desk {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// `pleach` with these words as its arguments, and a cache of the desk's own.
    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pleach"));
        command.current_dir(self.0.path()).args(words.split(' '));
        if !words.starts_with("demand") && !words.starts_with("selftest") {
            command.args(["--cache-dir", "cache"]);
        }
        command
    }

    #[track_caller]
    fn output(&self, words: &str) -> String {
        let Output { status, stdout, stderr } = self.command(words).output().unwrap();
        assert!(status.success(), "{words}: {status}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    fn json(&self, words: &str) -> serde_json::Value {
        serde_json::from_str(&self.output(words)).unwrap()
    }

    #[track_caller]
    fn assert_fails(&self, words: &str, status: i32, cause: &str) {
        let output = self.command(words).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(message.contains(cause) && output.stdout.is_empty(), "{words}: {message}");
        assert_eq!(output.status.code(), Some(status), "{words}: {message}");
    }
}

const DOUBLE: &str = "pleach 1
input x: f32[rows, 3]
%0 = mul(x, 2.0)
%1 = add(%0, 1.0)
output \"y/0\" = %1
";

/// An `.npy` file of 2 by 3 elements.
fn npy(dtype: &str, fortran_order: &str, elements: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': '{dtype}', 'fortran_order': {fortran_order}, 'shape': (2, 3), }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), elements]
        .concat()
}

fn counting() -> Vec<u8> {
    npy("<f4", "False", [0.0_f32, 1.0, 2.0, 3.0, 4.0, 5.0].map(f32::to_le_bytes).as_flattened())
}

/// A desk with the graph `double.pleach`, and `x.npy` for its input.
fn desk() -> Desk {
    let desk = Desk::new();
    desk.write("double.pleach", DOUBLE);
    desk.write("x.npy", counting());
    desk
}
