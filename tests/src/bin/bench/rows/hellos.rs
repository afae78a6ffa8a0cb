//! The check of a TLS server name, with no cryptography to hide its cost.

use std::io::{self, Write};
use std::net::TcpListener;
use std::thread;

use lab::{Family, OK};

use crate::compare::{Comparison, Target};
use crate::rig::{self, client};

pub fn row() {
    let lab = rig::lab();
    let listener = lab.internet.enter(|| TcpListener::bind(OK.at(Family::V4, 443))).expect("bind");
    thread::spawn(move || -> io::Result<()> {
        loop {
            let (mut stream, _) = listener.accept()?;
            let received = io::copy(&mut stream, &mut io::sink())?;
            stream.write_all(&received.to_be_bytes())?;
        }
    });
    let (sandbox, outside) = (lab.sandbox("--allow ok.example.com"), lab.probe());

    for size in [512, 2048, 16_384] {
        let time = |probe| client(probe, format!("hello ok.example.com {size}"));
        let title = format!("New connection and a hello of {size} bytes");
        Comparison::new(&title, "µs", "egresswall", || time(&sandbox))
            .beside("no firewall", Target::None, || time(&outside))
            .run(31);
    }
}
