//! A plan as text: `p` is a port, `s` a slot, `w` a weight and `j` a buffer of the journal.

use std::fmt::{self, Display, Formatter};

use crate::Plan;
use crate::plan::{Binding, Launches, Step, Supply};

pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn port(port: &usize) -> String {
    format!("p{port}")
}

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for step in &self.steps {
            match step {
                Step::Transfer { device, ports } => {
                    let from = list(ports.iter().map(|(from, _)| port(from)));
                    let to = list(ports.iter().map(|(_, to)| port(to)));
                    writeln!(f, "{to} = transfer {from} to {}", device.kind())
                }
                Step::Launch(launches) => launches.fmt(f),
                Step::HostCall { call, inputs, outputs } => {
                    let outputs = list(outputs.iter().flatten().map(port));
                    writeln!(f, "{outputs} = host [{}] {}", call.ops(), list(inputs))
                }
                Step::Release(ports) => writeln!(f, "release {}", list(ports.iter().map(port))),
            }?;
        }
        write!(f, "return {}", list(&self.results))
    }
}

impl Display for Launches {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let name = |&position: &usize| match &self.bindings[position] {
            Binding::Weight(_) => format!("w{position}"),
            Binding::Slot(slot) => format!("s{slot}"),
            Binding::Read(own) | Binding::Write { port: own, .. } => port(own),
            Binding::Saved(_) => format!("j{position}"),
            Binding::Flag => "flag".into(),
        };
        for (launch, call) in self.launches.iter().zip(&self.calls) {
            let [inputs, outputs] =
                [&launch.inputs, &launch.outputs].map(|own| list(own.iter().map(name)));
            if call.kernel.guard.is_some() {
                writeln!(f, "guard {inputs}")?;
            }
            writeln!(f, "{outputs} = launch [{}] {inputs}", call.ops())?;
        }
        let mut in_place = self.exports.iter().filter(|own| name(&own.binding) != port(&own.port));
        in_place.try_for_each(|own| writeln!(f, "{} = {}", port(&own.port), name(&own.binding)))
    }
}

impl Display for Supply {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(own) => f.write_str(&port(own)),
            Self::Constant(tensor) => write!(f, "constant {}", tensor.ty()),
        }
    }
}
