//! A worker, from inside. It describes its device or says why it did not open, and then answers each
//! task with a verdict. Each of those is a line of JSON.

use std::io;

use anyhow::Result;
use pleach::{DeviceKind, Engine};
use serde::Serialize;

use super::task::Task;
use crate::console;

pub fn serve(engine: Result<Engine>, kind: DeviceKind) -> Result<()> {
    let opened = engine.and_then(|engine| Ok((engine.device(kind)?, engine)));
    let (device, engine) = match opened {
        Ok(opened) => opened,
        Err(error) => return answer(&Err::<String, _>(format!("{error:#}"))),
    };
    let info = device.info();
    let description = format!("{}\n  {}", info.name, info.configuration);
    answer(&Ok::<_, String>(match kind {
        DeviceKind::Cpu => description,
        _ => format!("{description}\n  {}, with the driver {}", info.backend, info.driver),
    }))?;
    for line in io::stdin().lines() {
        answer(&serde_json::from_str::<Task>(&line?)?.perform(&engine))?;
    }
    Ok(())
}

/// On a new line, since drivers print things too.
fn answer(answer: &impl Serialize) -> Result<()> {
    console::print(format!("\n{}", serde_json::to_string(answer)?))
}
