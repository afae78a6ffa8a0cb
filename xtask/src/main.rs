//! `cargo xtask`: set-up, tests and benchmarks. Each task first installs what it lacks.

mod bench;
mod check;
mod e2e;
mod ebpf;
mod fuzz;
mod image;
mod kubernetes;
mod package;
mod run;
mod setup;
mod shell;
mod vm;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Runs `egresswall run ARGUMENTS`, or with none, an example in a lab
    #[command(disable_help_flag = true)]
    Run {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Runs the unit tests, the lab tests, and the kernel's share of those on Linux 6.1
    Test,
    /// Runs the lab tests on this kernel
    Lab {
        /// Filters and options for the test program
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Runs lab tests on Linux 6.1, in QEMU
    Vm {
        /// Filters and options for the test program [default: those that `test` uses]
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Runs a command on Linux 6.1, as root, in a throw-away view of this machine's files
    VmExec {
        /// Run it in the scenarios' Debian 12 instead, with this machine's files at /host
        #[arg(long)]
        debian: bool,
        #[arg(required = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Runs a slow scenario, such as the package under real systemd in a guest
    E2e(e2e::E2e),
    /// Builds the Debian package, and prints its path
    Package {
        /// The `egresswall` to put in it [default: a new release build]
        #[arg(long, value_name = "FILE")]
        binary: Option<PathBuf>,
    },
    /// Builds the container image for Kubernetes, and prints the path of its archive
    Image,
    /// Writes deploy/kubernetes.yaml from the Helm chart
    Manifest,
    /// Measures egresswall beside no firewall and its peers
    Bench {
        /// The rows to measure [default: all], and `--chart FILE` for an SVG of the main ones
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Runs mixed traffic through a daemon in a lab, with churn, reloads and kills
    Soak {
        #[arg(long, value_name = "N", default_value_t = 20, value_parser = 1..=1440)]
        minutes: i64,
    },
    /// Fuzzes the parsers with libFuzzer, on one core
    Fuzz {
        /// The targets [default: all]
        targets: Vec<String>,
        /// How long to run each
        #[arg(long, value_name = "N", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
    },
    /// Compiles the eBPF programs into the object that the binary embeds
    BuildEbpf {
        /// Make a separate object that logs each verdict
        #[arg(long)]
        debug: bool,
    },
    /// Runs rustfmt and clippy, with warnings denied
    Lint,
    /// Installs what the tests need
    Setup,
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        // Taken again from the command line, because clap drops a leading `--`.
        Task::Run { .. } => run::run(&std::env::args_os().skip(2).collect::<Vec<_>>()),
        Task::Test => check::all(),
        Task::Lab { arguments } => check::lab(&arguments),
        Task::Vm { arguments } => check::old_kernel(&arguments),
        Task::VmExec { debian: false, command } => vm::exec(&command),
        Task::VmExec { debian: true, command } => {
            vm::quoted(&command).and_then(|job| vm::exec_in_debian(&job))
        }
        Task::E2e(e2e) => e2e.run(),
        Task::Package { binary } => {
            package::build(binary).map(|path| println!("{}", path.display()))
        }
        Task::Image => image::build(false).map(|path| println!("{}", path.display())),
        Task::Manifest => kubernetes::write_manifest(),
        Task::Bench { arguments } => bench::run(&arguments),
        Task::Soak { minutes } => check::soak(minutes),
        Task::Fuzz { targets, seconds } => fuzz::run(&targets, seconds),
        Task::BuildEbpf { debug: false } => ebpf::build(),
        Task::BuildEbpf { debug: true } => ebpf::build_debug(),
        Task::Lint => check::lint(),
        Task::Setup => setup::lab(setup::VM),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
