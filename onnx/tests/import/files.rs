//! Files that are damaged, and weights wherever they lie.

use std::fs;
use std::path::Path;

use pleach_onnx::{Importer, import};

use crate::model::{FLOAT, Model, assert_says, floats, run};
use crate::proto;
use crate::raw_data::RawData;

const WEIGHTS: [f32; 3] = [1.5, -2.0, 4.0];

fn weight_bytes() -> Vec<u8> {
    WEIGHTS.iter().flat_map(|weight| weight.to_le_bytes()).collect()
}

fn holding(tensor: proto::Tensor) -> Model {
    let mut model = Model::default().outputs(&tensor.name);
    let dims = if tensor.dims.is_empty() { vec![3] } else { tensor.dims };
    model.graph.initializers.push(proto::Tensor { dims, data_type: FLOAT, ..tensor });
    model
}

fn external_tensor(location: &str, offset: usize) -> proto::Tensor {
    let entries = [("location", location.into()), ("offset", offset.to_string())];
    let external_data = entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
    proto::Tensor { name: "w".into(), is_external: true, external_data, ..Default::default() }
}

fn external(location: &str, offset: usize) -> Vec<u8> {
    holding(external_tensor(location, offset)).bytes()
}

/// Enough elements to be mapped.
const MANY: usize = 1 << 16;

/// Saves a model whose output is `MANY` times `value`, `shift` bytes further into its file.
fn save_large(path: &Path, value: f32, is_external: bool, shift: usize) {
    let (bytes, dims) = (value.to_le_bytes().repeat(MANY), vec![MANY as i64]);
    let tensor = if is_external {
        fs::write(path.with_file_name("data"), [vec![0; shift], bytes].concat()).unwrap();
        external_tensor("data", shift)
    } else {
        let (name, raw_data) = ("w".repeat(shift + 1), Some(RawData::Bytes(bytes)));
        proto::Tensor { name, raw_data, ..Default::default() }
    };
    fs::write(path, holding(proto::Tensor { dims, ..tensor }).bytes()).unwrap();
}

#[test]
fn a_model_keeps_its_weights_when_its_files_are_saved_over_or_emptied() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.onnx");
    for (is_external, shift) in [false, true].into_iter().flat_map(|e| (0..4).map(move |s| (e, s)))
    {
        save_large(&path, 1.0, is_external, shift);
        let weights = run(&import(&path).unwrap(), &[]).unwrap().remove(0);
        save_large(&path, 2.0, is_external, shift);
        weights.release();
        assert_eq!(weights, floats(&[1.0; MANY]));
        for name in ["m.onnx", "data"] {
            fs::write(path.with_file_name(name), []).unwrap();
        }
        weights.release();
        assert_eq!(weights, floats(&[1.0; MANY]));
    }
}

#[test]
#[allow(unsafe_code)]
fn weights_can_be_mapped_in_place() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.onnx");
    for shift in [0, 1, 4] {
        save_large(&path, 3.0, true, shift);
        // SAFETY: The graph is gone before the files are written again.
        let graph = unsafe { Importer::new().map_in_place() }.import(&path).unwrap();
        assert_eq!(run(&graph, &[]), Ok(vec![floats(&[3.0; MANY])]));
    }
}

#[test]
fn a_model_lists_its_data_files() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.onnx");
    fs::write(&path, external("below/data", 0)).unwrap();
    assert_eq!(pleach_onnx::data_files(&path).unwrap(), [folder.path().join("below/data")].into());
}

#[cfg(unix)]
#[test]
fn external_data_is_found_in_a_download_cache_and_nowhere_else() {
    let (own, shared) = ("hub/models--a--b/blobs/", "hub/blobs/");
    let open = |model: String, data: String| {
        let root = tempfile::tempdir().unwrap();
        let snapshot = root.path().join("hub/models--a--b/snapshots/abc/onnx");
        for (name, real, bytes) in
            [("m.onnx", model, external("w", 0)), ("w", data, weight_bytes())]
        {
            let real = root.path().join(real);
            fs::create_dir_all(&snapshot).unwrap();
            fs::create_dir_all(real.with_file_name("")).unwrap();
            fs::write(&real, bytes).unwrap();
            std::os::unix::fs::symlink(real, snapshot.join(name)).unwrap();
        }
        import(snapshot.join("m.onnx")).map(|graph| run(&graph, &[]).unwrap())
    };
    for model in [format!("{own}61"), format!("{shared}61/61")] {
        for data in [format!("{own}a3"), format!("{shared}a3/a3")] {
            assert_eq!(open(model.clone(), data).unwrap(), [floats(&WEIGHTS)]);
        }
        for data in ["token", "hub/token", "hub/models--c--d/blobs/a3", "blobs/a3/a3"] {
            assert_says(
                open(model.clone(), data.into()).unwrap_err(),
                "outside the model's folder",
            );
        }
    }
}

#[test]
fn weights_are_read_at_every_alignment() {
    let folder = tempfile::tempdir().unwrap();
    for shift in 0..4 {
        let (name, raw_data) = ("w".repeat(shift + 1), Some(RawData::Bytes(weight_bytes())));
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
fn external_data_is_found_however_its_path_is_spelt() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("my 模型");
    fs::create_dir_all(folder.join("größe 1")).unwrap();
    fs::write(folder.join("größe 1/w"), weight_bytes()).unwrap();
    let native = format!("größe 1{}w", std::path::MAIN_SEPARATOR);
    for location in ["größe 1/w", "./größe 1/w", &native] {
        fs::write(folder.join("m.onnx"), external(location, 0)).unwrap();
        // On Windows a canonical path starts with `\\?\`, and then `/` and `.` are plain characters.
        for folder in [folder.clone(), folder.join("größe 1/.."), folder.canonicalize().unwrap()]
        {
            let graph = import(folder.join("m.onnx")).unwrap();
            assert_eq!(run(&graph, &[]), Ok(vec![floats(&WEIGHTS)]));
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
    #[cfg(windows)]
    for location in [r"..\outside", r"\outside", "C:outside", r"\\?\C:\outside"] {
        assert_says(problem(location), "outside the model's folder");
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
    let raw_data = Some(RawData::Bytes(weight_bytes()));
    let whole = holding(proto::Tensor { name: "w".into(), raw_data, ..Default::default() }).bytes();
    (1..whole.len() - 20).for_each(|length| assert_says(problem(&whole[..length]), "cut off"));
}

#[test]
fn data_of_the_wrong_length_is_refused() {
    let raw_data = Some(RawData::Bytes(vec![0; 8]));
    let short = proto::Tensor { name: "w".into(), raw_data, ..Default::default() };
    let problem = holding(short).import_with(&Importer::new()).unwrap_err();
    assert_says(problem, "2 elements do not fill the shape [3]");
}
