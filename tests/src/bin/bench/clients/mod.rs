//! `bench client NAME ARGUMENT…`: programs that hold the stopwatch inside the lab.

mod connections;
mod datagrams;
mod lookups;
mod requests;

use std::net::{SocketAddr, ToSocketAddrs};
use std::process::{self, Command, Stdio};
use std::time::Instant;

pub use self::datagrams::BURST;
pub use self::requests::{BODY, HOST};
use crate::compare::median;

/// Prints the one figure that the client measures.
pub fn run(name: &str, arguments: &[String]) {
    // A thread that fails must not leave the others waiting for it.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        process::exit(1);
    }));
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let count = |word: &str| word.parse::<usize>().expect("a number");
    let figure = match (name, &arguments[..]) {
        ("fetch" | "refused", [family, target, proxy @ ..]) => {
            connections::fetch(family, target, proxy.first().copied(), name == "fetch")
        }
        ("hello", [name, size]) => connections::hello(name, count(size)),
        ("send", [target, how]) => datagrams::send(target, *how == "connected"),
        ("echo", [target]) => datagrams::echo(target),
        ("lookups", [file, server, passes]) => lookups::rate(file, server, count(passes)),
        ("requests", [how]) => requests::steady(*how == "close"),
        ("burst", [clients]) => requests::burst(count(clients)),
        ("time", [times, program, rest @ ..]) => {
            let mut command = Command::new(program);
            command.args(rest).stdout(Stdio::null());
            median_time(count(times), || assert!(command.status().expect("start").success())) / 1e3
        }
        _ => panic!("no client takes {name} {arguments:?}"),
    };
    println!("{figure}");
}

/// In microseconds.
fn median_time(times: usize, mut work: impl FnMut()) -> f64 {
    median((0..times).map(|_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64() * 1e6
    }))
}

/// The address of `HOST:PORT` in a family, `-4` or `-6`.
fn resolve(family: &str, target: &str) -> SocketAddr {
    let mut addresses = target.to_socket_addrs().expect("resolve");
    addresses.find(|it| it.is_ipv4() == (family == "-4")).expect("an address of that family")
}
