//! Layers that carry a state of a fixed size from one chunk of a sequence to the next.

use pleach_graph::{Dim, Value};

use super::Expansion::Many;
use super::slicing::concatenated;
use super::{Outputs, Table, along, dims, number, refuse};
use crate::Node;

pub const OPERATORS: Table = &[
    ("CausalConvWithState", Many(causal_conv)),
    ("com.microsoft.CausalConvWithState", Many(causal_conv)),
];

/// A convolution of each channel over its last few elements, which are the state.
fn causal_conv<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    refuse(node, &["state_window", "state_length", "input_channels", "state_update_capacity"])?;
    require!(
        node.int("state_channels_last").is_none_or(|layout| layout < 0),
        "its state_channels_last is not supported"
    );
    let laid_out = |x: Value<'g>| if node.flag("channels_last") { x.transpose(1, 2) } else { x };
    let (x, weights) = (laid_out(node.input(0)?), node.input(1)?);
    let ([_, _, length], [_, _, taps]) = (dims(x)?, dims(weights)?);
    let dilation = node.int("dilation").unwrap_or(1);
    require!(dilation > 0 && number(&taps)? > 0, "its window is empty");
    let history = (&taps - 1) * dilation;
    let all = match node.optional_input(3).map(laid_out) {
        Some(past) => {
            node.sizes().equate(&history, &past.dim(2));
            require!(past.dim(2) == history, "{} is not a history of {history}", past.shape());
            concatenated(node, &[past, x], 2)
        }
        None => x.pad(2, &history, 0, 0),
    };
    // One more element gives an empty chunk a window too, which is then dropped.
    let padded = all.widened().pad(2, 0, Dim::ONE, 0);
    let windows =
        padded.windows(2, number(&taps)? as usize, 1, dilation as usize).slice(2, 0, &length);
    let sums = (windows * weights.widened()).sum(3).squeeze(3);
    let y = node.optional_input(2).map_or(sums, |bias| sums + along(bias.widened(), 1, 3));
    let y = match node.string("activation").unwrap_or("none") {
        "none" => y,
        "silu" | "swish" => y.silu(),
        other => return Err(format!("the activation {other:?} is not supported")),
    };
    Ok(vec![laid_out(y.cast(x.dtype())), laid_out(all.slice(2, length, history))])
}
