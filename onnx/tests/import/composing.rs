//! Imported models, edited and joined through the public interface alone.

use pleach::{DType, Engine, Graph, Operation, Placement, Sliding, Tensor, Value, shape};

use crate::model::{FLOAT, INT64, Model};

fn wave(shape: &[usize]) -> Tensor {
    Tensor::from_fn(shape, |i| (i as f32 * 0.37).sin())
}

/// Two convolutions, each with a batch norm.
fn features() -> Graph {
    let model = Model::default().input("x", FLOAT, "batch 2 5 5").weights("w", &[2, 2, 3, 3]);
    let model = ["b", "gain", "shift", "mean", "variance"]
        .iter()
        .fold(model, |model, name| model.weights(name, &[2]));
    let nodes = "c = Conv x w b; n = BatchNormalization c gain shift mean variance; r = Relu n;\
        d = Conv r w b; m = BatchNormalization d shift gain variance mean; y = Flatten m";
    model.nodes(nodes).outputs("y").import()
}

fn head() -> Graph {
    let model = Model::default().input("x", FLOAT, "n 2").weights("w", &[2, 3]);
    model.nodes("logits = MatMul x w; y = Tanh logits").outputs("y").import()
}

fn run(graph: &Graph, name: &str, input: &Tensor) -> Tensor {
    let program =
        Engine::builder().placement(Placement::Cpu).build().unwrap().compile(graph).unwrap();
    program.run([(name, input)]).unwrap()["y"].clone()
}

#[track_caller]
fn assert_near(found: &Tensor, expected: &Tensor) {
    let mut pairs = found.scalars().zip(expected.scalars());
    let is_near =
        pairs.all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-5 * (1.0 + b.to_f64().abs()));
    assert!(is_near && found.shape() == expected.shape(), "{found:?}, not {expected:?}");
}

fn operands_of<'g>(value: Value<'g>, op: &'static str) -> Option<[Value<'g>; 2]> {
    value.operands().try_into().ok().filter(|_| value.op() == Operation::Binary(op))
}

/// One convolution for `y`, if that is `(conv - mean) * gain + shift`.
fn folded(y: Value) -> Option<Value> {
    let [scaled, shift] = operands_of(y, "add")?;
    let [centred, gain] = operands_of(scaled, "mul")?;
    let [conv, mean] = operands_of(centred, "sub")?;
    let layer = conv.layer().filter(|layer| layer.name == "conv" && conv.users() == [centred])?;
    let [x, weights, bias] = layer.operands.try_into().ok()?;
    let [gain, mean, shift] = [gain, mean, shift].map(|each| each.reshape([-1]));
    let (weights, bias) = (weights * gain.reshape([-1, 1, 1, 1]), (bias - mean) * gain + shift);
    Some(x.conv(weights, Some(bias), &Sliding::new()))
}

#[test]
fn batch_norms_fold_into_their_convolutions() {
    let (model, image) = (features(), wave(&[2, 2, 5, 5]));
    let values: Vec<Value> = model.values().collect();
    let pairs = Vec::from_iter(values.into_iter().filter_map(|y| Some((y, folded(y)?))));
    assert_eq!(pairs.len(), 2);
    let edited = model.replace(pairs);
    assert_near(&run(&edited, "x", &image), &run(&model, "x", &image));
    let is_norm = |value: Value| value.op() == Operation::Binary("sub") && value.rank() == 4;
    assert!(model.values().any(is_norm) && !edited.values().any(is_norm));
}

#[test]
fn two_models_chain_behind_preprocessing_and_are_saved_as_one() {
    let (features, head, g) = (features(), head(), Graph::new());
    let pixels = g.input("pixels", DType::U8, shape!["images", 5, 5, 2]);
    let x = (pixels.cast(DType::F32) / 255).permute(&[0, 3, 1, 2]);
    g.output("y", g.call(&head, [("x", g.call(&features, [("x", x)])["y"])])["y"]);
    let folder = tempfile::tempdir().unwrap();
    g.save(folder.path().join("both")).unwrap();
    let loaded = Graph::load(folder.path().join("both")).unwrap();

    let pixels = Tensor::from_fn(&[3, 5, 5, 2], |i| (i * 37) as u8);
    let planes = |i: usize| f32::from(((i / 50 * 50 + i % 25 * 2 + i / 25 % 2) * 37) as u8) / 255.0;
    let between = run(&features, "x", &Tensor::from_fn(&[3, 2, 5, 5], planes));
    assert_near(&run(&loaded, "pixels", &pixels), &run(&head, "x", &between));
}

#[test]
fn the_gradient_of_a_loss_goes_to_its_labels() {
    let model = Model::default().input("labels", INT64, "2 2").weights("w", &[2, 3, 2]);
    let g = model.nodes("loss = NegativeLogLikelihoodLoss w labels").outputs("loss").import();
    let (loss, (_, w)) = (g.find_output("loss").unwrap(), g.constants().remove(0));
    g.output("y", -4 * loss.gradient(w));
    let labels = Tensor::new(&[2, 2], vec![0_i64, -1, 1, 2]).unwrap();
    let expected = [1.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 1.0, 0.0, 0.0, 1.0];
    assert_eq!(run(&g, "labels", &labels).as_slice::<f32>().unwrap(), expected);
}
