//! The headline rows as one SVG: a panel of bars for each, all of which start at zero.

use std::{fs, io, thread};

use crate::compare::{Outcome, figure};

const MARGIN: usize = 16;
const PANEL: usize = 392;
const LABEL: usize = 150;
const LONGEST_BAR: f64 = 170.0;
const HEADING: usize = 42;
const LINE: usize = 18;

/// It brings its own background, since a page's theme need not be the browser's.
const STYLE: &str = "\
text{font:12px system-ui,sans-serif;fill:#1f2328}.title{font-size:13px;font-weight:600}\
.note{font-size:11px;fill:#59636e}.page{fill:#fff}\
.ours{fill:#0969da}.none{fill:#59636e}.peer{fill:#afb8c1}\
@media(prefers-color-scheme:dark){text{fill:#f0f6fc}.note{fill:#9198a1}.page{fill:#0d1117}\
.ours{fill:#4493f8}.none{fill:#b7bdc8}.peer{fill:#59636e}}";

pub fn write(path: &str, outcomes: &[Outcome]) -> io::Result<()> {
    let panels: Vec<_> = outcomes.iter().filter_map(|it| Some((it.headline?, it))).collect();
    if panels.is_empty() {
        return Err(io::Error::other("none of these rows is charted; name no row, to run all"));
    }
    let (mut body, mut top) = (String::new(), MARGIN);
    for pair in panels.chunks(2) {
        for (column, (heading, outcome)) in pair.iter().enumerate() {
            let (left, panel) = (MARGIN + column * PANEL, panel(heading, outcome));
            body += &format!("<g transform='translate({left} {top})'>\n{panel}</g>\n");
        }
        let bars = pair.iter().map(|(_, outcome)| outcome.medians.len()).max().unwrap_or(0);
        top += HEADING + bars * LINE + MARGIN / 2;
    }
    let (width, height) = (2 * (MARGIN + PANEL), top + 2 * MARGIN);
    let cores = thread::available_parallelism()?;
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let linux =
        release.split(|it: char| !it.is_ascii_digit()).take(2).collect::<Vec<_>>().join(".");
    let svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         viewBox='0 0 {width} {height}' role='img'>\n\
         <title>egresswall beside no firewall and its peers</title>\n<style>{STYLE}</style>\n\
         <rect class='page' width='100%' height='100%' rx='8'/>\n{body}\
         <text class='note' x='{MARGIN}' y='{}'>Medians from one run of cargo xtask bench, over a \
         veth, on {cores} cores and Linux {linux}. Each panel has its own scale, from zero.</text>\n\
         </svg>\n",
        top + MARGIN
    );
    fs::write(path, svg)
}

fn panel(heading: &str, Outcome { unit, medians, .. }: &Outcome) -> String {
    let better = if matches!(*unit, "µs" | "ms" | "s") { "shorter" } else { "longer" };
    let mut svg = format!(
        "<text class='title' y='12'>{heading}</text>\n\
         <text class='note' y='28'>{}; {better} is better</text>\n",
        unit.replace("a second", "Per second")
    );
    let longest = medians.iter().map(|(_, median)| *median).fold(0.0, f64::max);
    for (index, (name, median)) in medians.iter().enumerate() {
        let class = match name.as_str() {
            "no firewall" => "none",
            name if name.starts_with("egresswall") => "ours",
            _ => "peer",
        };
        let (line, length) = (HEADING + index * LINE + 5, LONGEST_BAR * median / longest);
        svg += &format!(
            "<text y='{line}'>{name}</text>\
             <rect class='{class}' x='{LABEL}' y='{}' width='{length:.1}' height='12'/>\
             <text x='{:.0}' y='{line}'>{}</text>\n",
            line - 10,
            LABEL as f64 + length + 5.0,
            rounded(*median)
        );
    }
    svg
}

/// At most three significant digits, with a comma before the thousands.
fn rounded(value: f64) -> String {
    if value < 999.5 {
        return figure(value);
    }
    let step = 10_f64.powf(value.log10().floor() - 2.0);
    let whole = ((value / step).round() * step) as u64;
    format!("{},{:03}", whole / 1000, whole % 1000)
}
