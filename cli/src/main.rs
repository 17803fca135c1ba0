//! The command line of Pleach.

mod bench;
mod check;
mod console;
mod demand;
mod devices;
mod explain;
mod html;
mod kernel;
mod model;
mod npy;
mod options;
mod outputs;
mod profile;
mod run;
mod save;
mod selftest;
mod state;
mod tune;

use std::io;
use std::process::ExitCode;
use std::time::Instant;

use clap::{CommandFactory, Parser, Subcommand};

/// Optimises, tunes and runs tensor graphs on the CPU and on GPUs.
#[derive(Parser)]
#[command(name = "pleach", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  pleach run model.onnx --input x=x.npy --output-dir out
  pleach bench model.onnx --dim batch=8 --device wgpu --profile
  pleach explain model.onnx --dim batch=8 --html model.html
  pleach devices --model model.onnx";

#[derive(Subcommand)]
enum Command {
    /// Run a model once, and print or save its outputs
    Run(run::Run),
    /// Time a model
    Bench(bench::Bench),
    /// Show a model's regions, their arms and the winners
    Explain(explain::Explain),
    /// Search for faster kernels for a model or a feed, and keep them in the tuning cache
    Tune(tune::Tune),
    /// Run cases in ONNX's test-data layout, and compare their outputs
    Check(check::Check),
    /// Check the kernels in a folder, and time them against what runs today
    Kernel(kernel::Kernels),
    /// Rank the kernels that telemetry feeds ask for
    Demand(demand::Demand),
    /// Time every device, and rank them
    Devices(devices::Devices),
    /// Test this machine with ONNX's cases and random graphs, and print a report
    Selftest(selftest::Selftest),
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell to write it for
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let start = Instant::now();
    pleach::survey::answer_probe();
    let command = Arguments::parse().command;
    let log = tracing_subscriber::fmt().with_writer(io::stderr).without_time().with_target(false);
    log.with_max_level(tracing_subscriber::filter::LevelFilter::WARN)
        .log_internal_errors(false)
        .init();
    let outcome = match command {
        Command::Run(run) => run.execute(),
        Command::Bench(bench) => bench.execute(start),
        Command::Explain(explain) => explain.execute(),
        Command::Tune(tune) => tune.execute(),
        Command::Check(check) => check.execute(),
        Command::Kernel(kernels) => kernels.execute(),
        Command::Demand(demand) => demand.execute(),
        Command::Devices(devices) => devices.execute(),
        Command::Selftest(selftest) => selftest.execute(),
        Command::Completions { shell } => completions(shell),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    console::tell(format!("error: {error:#}"));
    ExitCode::FAILURE
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "pleach", &mut script);
    console::print(String::from_utf8(script)?.trim_end())
}
