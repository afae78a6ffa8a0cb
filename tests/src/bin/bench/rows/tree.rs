//! Starting and ending a sandbox in a large project, with a pattern that has to be searched for.

use std::fs;
use std::time::Instant;

use lab::{Cmd, Lab};

use crate::compare::{Comparison, Target};

/// 20,000 directories, four levels deep, with ten files each. Fifty of the files are denied.
fn plant(lab: &Lab) {
    lab.client.enter(|| {
        for number in 0..20_000 {
            let [a, b, c, d] = [2000, 200, 20, 1].map(|unit| number / unit);
            let directory = lab.project().join(format!("large/{a}/{b}/{c}/{d}"));
            fs::create_dir_all(&directory).expect("make a directory");
            for file in 0..10 {
                let name = if file == 0 && number % 400 == 0 {
                    ".env.local".into()
                } else {
                    format!("source-{file}.ts")
                };
                fs::write(directory.join(name), "").expect("make a file");
            }
        }
    });
}

/// The milliseconds until its first line, and until its end.
fn time(command: Cmd) -> [f64; 2] {
    let start = Instant::now();
    let mut process = command.spawn();
    process.read_line();
    let started = start.elapsed();
    process.wait().succeeded();
    [started, start.elapsed()].map(|time| time.as_secs_f64() * 1e3)
}

pub fn row() {
    let lab = Lab::new();
    plant(&lab);
    lab.write("empty/file", "");
    lab.write("/srv/deny.toml", "[filesystem]\ndeny_read = ['**/.env*']");
    let run = |flags: &str, directory: &str| {
        time(lab.egresswall(format!("run {flags} -- echo")).dir(directory))
    };
    let deny = "--policy /srv/deny.toml";
    let find = || time(lab.sh("find -name '.env*' > /dev/null; echo").dir("large"));

    for (index, title) in
        ["Start among 200,000 files", "Start and end among 200,000 files"].into_iter().enumerate()
    {
        Comparison::new(title, "ms", "**/.env* denied", || run(deny, "large")[index])
            .beside("nothing denied", Target::None, || run("", "large")[index])
            .beside("an empty project", Target::None, || run(deny, "empty")[index])
            .beside("find alone", Target::None, || find()[index])
            .run(11);
    }
}
