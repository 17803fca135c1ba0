//! Graphs and tensors in files, and what a failure leaves behind.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use pleach_graph::{DType, Graph, Scalar, Tensor, load_tensors, save_tensors};

fn model(weight: f32) -> Graph {
    let g = Graph::new();
    let x = g.input("x", DType::F32, [12]);
    let scaled = x * g.named_constant("layer.0/scale", [weight]) + g.constant(vec![weight; 12]);
    g.output("y", scaled.stop_gradient() * 2.0);
    g
}

fn files_in(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name());
    let mut names = Vec::from_iter(names.map(|name| name.into_string().unwrap()));
    names.sort();
    names
}

fn loaded(path: &Path) -> String {
    Graph::load(path).map_or_else(|error| error.to_string(), |graph| graph.to_string())
}

#[test]
fn a_saved_graph_loads_with_every_bit_and_name() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.pleach");
    for weight in [1.0, f32::from_bits(0x7fc0_0001)] {
        model(weight).save(&path).unwrap();
        assert_eq!(loaded(&path), model(weight).to_string());
    }
    assert_eq!(files_in(folder.path()), ["model.pleach", "model.pleach.safetensors"]);
    let weights = load_tensors(path.with_added_extension("safetensors")).unwrap();
    assert_eq!(Vec::from_iter(weights.keys()), ["%1", "layer.0/scale"]);
    let error = fs::read_to_string(&path).unwrap().parse::<Graph>().unwrap_err();
    assert!(error.problem().contains("Graph::load"));
}

#[test]
fn the_first_saved_form_still_loads() {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/saved-v1/model.pleach");
    assert_eq!(loaded(&path), model(1.5).to_string());
}

#[test]
fn a_save_that_stops_leaves_the_old_graph_or_the_new() {
    let folder = tempfile::tempdir().unwrap();
    let (path, weights) = (folder.path().join("m"), folder.path().join("m.safetensors"));
    fs::create_dir(&path).unwrap();
    assert_eq!(model(1.0).save(&path).unwrap_err().path(), path);
    assert_eq!(files_in(folder.path()), ["m"]);

    fs::rename(&path, &weights).unwrap();
    assert_eq!(model(2.0).save(&path).unwrap_err().path(), weights);
    assert_eq!(loaded(&path), model(2.0).to_string());

    let broken = model(3.0);
    broken.set_constant("missing", 0);
    assert!(broken.save(&path).unwrap_err().problem().contains("no input or constant"));
    assert_eq!(loaded(&path), model(2.0).to_string());
}

/// Opens a file as most programs do, so that on Windows it cannot be replaced.
fn hold(path: &Path) -> fs::File {
    let mut options = fs::File::options();
    #[cfg(windows)]
    std::os::windows::fs::OpenOptionsExt::share_mode(&mut options, 3);
    options.read(true).open(path).unwrap()
}

#[test]
fn a_save_outlasts_a_reader_of_the_old_files() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m");
    model(1.0).save(&path).unwrap();
    for (name, weight) in [("m", 2.0), ("m.safetensors", 3.0)] {
        let reader = hold(&folder.path().join(name));
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(100));
            drop(reader);
        });
        model(weight).save(&path).unwrap();
        assert_eq!(loaded(&path), model(weight).to_string());
    }
}

#[cfg(windows)]
#[test]
fn a_file_that_stays_open_is_named_and_a_graph_still_loads() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m");
    model(1.0).save(&path).unwrap();
    for (name, survivor) in [("m", 1.0), ("m.safetensors", 2.0)] {
        let _reader = hold(&folder.path().join(name));
        assert_eq!(model(2.0).save(&path).unwrap_err().path(), folder.path().join(name));
        assert_eq!(loaded(&path), model(survivor).to_string());
    }
    assert!(files_in(folder.path()).iter().all(|name| name.starts_with('m')));
}

#[test]
fn a_path_may_be_long_and_in_any_script() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join(["größe und 模型"; 24].join("/"));
    fs::create_dir_all(&folder).unwrap();
    for path in [folder.join("my model"), root.path().canonicalize().unwrap().join("मॉडल")]
    {
        model(1.0).save(&path).unwrap();
        assert_eq!(loaded(&path), model(1.0).to_string());
    }
}

#[test]
fn weights_that_do_not_belong_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let [path, weights, other] =
        ["m", "m.safetensors", "other"].map(|name| folder.path().join(name));
    model(1.0).save(&path).unwrap();
    model(2.0).save(&other).unwrap();
    let bytes = fs::read(other.with_added_extension("safetensors")).unwrap();
    fs::write(&weights, &bytes).unwrap();
    assert!(loaded(&path).contains("was saved with another graph"));
    let mut flipped = bytes.clone();
    *flipped.last_mut().unwrap() ^= 1;
    fs::write(other.with_added_extension("safetensors"), flipped).unwrap();
    assert!(loaded(&other).contains("other.safetensors: it is damaged"));
    fs::write(&weights, &bytes[..bytes.len() - 1]).unwrap();
    assert!(loaded(&path).contains("m.safetensors: it is cut off"));
    save_tensors(&weights, [("layer.0/scale", 1.0_f32)]).unwrap();
    assert!(loaded(&path).contains("the weight \"layer.0/scale\" is f32[], not f32[1]"));
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("weights 1", "weights 2")).unwrap();
    assert!(
        loaded(&path)
            .contains("version 2 of the saved form, and this release reads up to version 1")
    );
}

#[test]
fn tensors_of_every_dtype_come_back_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tensors.safetensors");
    let shapes: [&[usize]; 3] = [&[], &[0, 2], &[3, 1]];
    let tensors = DType::ALL.iter().flat_map(|&dtype| {
        shapes.map(|shape| Tensor::from_scalars(dtype, shape, |i| Scalar::Int(i as i64)))
    });
    let tensors: std::collections::BTreeMap<_, _> =
        tensors.map(|tensor| (tensor.ty().to_string(), tensor)).collect();
    save_tensors(&path, &tensors).unwrap();
    assert_eq!(load_tensors(&path), Ok(tensors));
}
