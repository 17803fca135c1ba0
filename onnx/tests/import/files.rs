//! Files that are damaged, and weights wherever they lie.

use std::fs;

use pleach_onnx::{Importer, import};

use crate::model::{FLOAT, Model, assert_says, floats, run};
use crate::proto;

const WEIGHTS: [f32; 3] = [1.5, -2.0, 4.0];

fn weight_bytes() -> Vec<u8> {
    WEIGHTS.iter().flat_map(|weight| weight.to_le_bytes()).collect()
}

fn holding(tensor: proto::Tensor) -> Model {
    let mut model = Model::default().outputs(&tensor.name);
    model.graph.initializers.push(proto::Tensor { dims: vec![3], data_type: FLOAT, ..tensor });
    model
}

fn external(location: &str, offset: usize) -> Vec<u8> {
    let entries = [("location", location.into()), ("offset", offset.to_string())];
    let external_data = entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
    holding(proto::Tensor {
        name: "w".into(),
        is_external: true,
        external_data,
        ..Default::default()
    })
    .bytes()
}

#[test]
fn weights_are_read_at_every_alignment() {
    let folder = tempfile::tempdir().unwrap();
    for shift in 0..4 {
        let (name, raw_data) = ("w".repeat(shift + 1), weight_bytes().into());
        let inline = holding(proto::Tensor { name, raw_data, ..Default::default() }).bytes();
        let data = format!("data{shift}");
        fs::write(folder.path().join(&data), [vec![0; shift], weight_bytes()].concat()).unwrap();
        for (kind, bytes) in [("inline", inline), ("external", external(&data, shift))] {
            let path = folder.path().join(format!("{kind}{shift}.onnx"));
            fs::write(&path, bytes).unwrap();
            assert_eq!(run(&import(path).unwrap(), &[]), Ok(vec![floats(&WEIGHTS)]));
        }
    }
}

#[test]
fn external_data_stays_within_the_models_folder() {
    let root = tempfile::tempdir().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("outside"));
    fs::create_dir(&folder).unwrap();
    fs::write(&outside, weight_bytes()).unwrap();
    let problem = |location: &str| {
        fs::write(folder.join("m.onnx"), external(location, 0)).unwrap();
        import(folder.join("m.onnx")).unwrap_err()
    };
    assert_says(problem("../outside"), "outside the model's folder");
    assert_says(problem(outside.to_str().unwrap()), "outside the model's folder");
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
        assert_says(problem("link"), "outside the model's folder");
    }
    fs::write(folder.join("short"), [0; 8]).unwrap();
    assert_says(problem("short"), "cut off");
    assert_says(problem("absent"), "absent");
}

#[test]
fn damaged_files_are_named_with_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let problem = |bytes: &[u8]| {
        fs::write(folder.path().join("m.onnx"), bytes).unwrap();
        import(folder.path().join("m.onnx")).unwrap_err()
    };
    assert_says(problem(b""), "m.onnx is empty");
    assert_says(problem(b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer");
    let whole = Model::default().input("x", FLOAT, "2").nodes("y = Neg x").outputs("y").bytes();
    assert_says(problem(&whole[..whole.len() / 2]), "cut off");
}

#[test]
fn data_of_the_wrong_length_is_refused() {
    let short =
        proto::Tensor { name: "w".into(), raw_data: vec![0; 8].into(), ..Default::default() };
    let problem = holding(short).import_with(&Importer::new()).unwrap_err();
    assert_says(problem, "2 elements do not fill the shape [3]");
}
