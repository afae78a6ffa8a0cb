//! The report as one page, with no script and nothing to fetch. The template escapes all text.

use horrorshow::helper::doctype;
use horrorshow::{Raw, Render, html, owned_html};

use super::digest::{Digest, Row, Section, minute};
use super::{counted, grouped};
use crate::events::Verdict;

const MOST_ROWS: usize = 500;
const MOST_BARS: i64 = 120;
/// The spans that a bar may stand for, in seconds.
const STEPS: [i64; 12] = [1, 5, 15, 30, 60, 120, 300, 600, 1800, 3600, 21_600, 86_400];

/// The parts of a bar from the bottom up, each with its class and its words.
const PARTS: [(Verdict, &str, &str); 4] = [
    (Verdict::Deny, "stop", "denied"),
    (Verdict::WouldDeny, "stop", "would be denied"),
    (Verdict::Ask, "ask", "left to the prompt"),
    (Verdict::Allow, "pass", "allowed"),
];

fn tone(section: Section) -> &'static str {
    match section {
        Section::Blocked | Section::WouldBlock => "stop",
        Section::Requests | Section::Prompted | Section::Outside => "ask",
        Section::Granted | Section::Allowed => "pass",
        Section::Quiet => "dim",
    }
}

impl Digest {
    pub fn html(&self) -> String {
        let page = html! {
            : doctype::HTML;
            html(lang = "en") {
                head {
                    meta(charset = "utf-8");
                    meta(http-equiv = "Content-Security-Policy", content = "default-src 'none'; style-src 'unsafe-inline'");
                    meta(name = "viewport", content = "width=device-width, initial-scale=1");
                    title : "egresswall report";
                    style : Raw(include_str!("page.css"));
                }
                body {
                    h1 : "egresswall report";
                    p : self.heading();
                    nav {
                        @ for (&section, tally) in &self.sections {
                            a(class = tone(section), href = format!("#{section:?}")) {
                                b : grouped(tally.total);
                                : section.title();
                            }
                        }
                    }
                    : self.timeline();
                    @ for &section in self.sections.keys() {
                        : self.section(section);
                    }
                }
            }
        };
        page.to_string()
    }

    fn section(&self, section: Section) -> impl Render {
        let (rows, rest) = self.rows(section, MOST_ROWS);
        owned_html! {
            h2(id = format!("{section:?}")) : section.title();
            table {
                tr { th(class = "count") : "Times"; th : "What"; th(class = "who") : "By"; th(class = "when") : "When"; }
                @ for each in &rows { : row(each); }
            }
            @ if let Some(rest) = &rest { p : format!("{rest}, which `report --all` lists"); }
        }
    }

    fn timeline(&self) -> Option<impl Render> {
        let (first, last) = self.span()?;
        let least = (last - first) / MOST_BARS + 1;
        let step = STEPS.into_iter().find(|step| *step >= least).unwrap_or(least);
        let start = first - first.rem_euclid(step);
        let mut bars = vec![[0_u64; 4]; ((last - start) / step + 1).max(30) as usize];
        for (second, counts) in &self.seconds {
            for (sum, count) in bars[((second - start) / step) as usize].iter_mut().zip(counts) {
                *sum = sum.saturating_add(*count);
            }
        }
        let peak = bars.iter().map(|bar| bar.iter().copied().fold(0, u64::saturating_add));
        let peak = peak.max()?.max(1);
        let time = move |bar: usize| minute(start + bar as i64 * step);
        let span = match step {
            ..60 => counted(step, "second"),
            60..3600 => counted(step / 60, "minute"),
            _ => counted(step / 3600, "hour"),
        };
        Some(owned_html! {
            figure {
                svg(viewBox = format!("0 0 {} 100", bars.len()), preserveAspectRatio = "none", role = "img", aria-label = "Events over time") {
                    @ for (x, counts) in bars.iter().enumerate() { : bar(x, time(x), *counts, peak); }
                }
                figcaption {
                    span : time(0);
                    span : format!("Denied in red, left to the prompt in amber, allowed in green. A bar is {span}; the tallest is {}.", grouped(peak));
                    span : time(bars.len());
                }
            }
        })
    }
}

fn bar(x: usize, time: String, counts: [u64; 4], peak: u64) -> impl Render {
    let (mut top, mut boxes, mut said) = (100.0, Vec::new(), Vec::new());
    for (verdict, class, words) in PARTS {
        if let count @ 1.. = counts[verdict as usize] {
            // One event has to show beside a flood.
            let height = (count as f32 / peak as f32 * 94.0).max(2.0);
            top -= height;
            boxes.push((class, top, height));
            said.push(format!("{} {words}", grouped(count)));
        }
    }
    owned_html! {
        g {
            title : format!("{time}: {}", said.join(", "));
            @ for &(class, y, height) in &boxes {
                rect(class = class, x = x, width = "0.85", y = y, height = height) {}
            }
        }
    }
}

fn row(row: &Row) -> impl Render {
    owned_html! {
        tr {
            td(class = "count") : row.group.times();
            td {
                code : &row.subject;
                @ if !row.details.is_empty() {
                    dl {
                        @ for (label, text) in &row.details {
                            dt : *label;
                            dd { @ if *label == "allow" { code : text; } else { : text; } }
                        }
                    }
                }
            }
            td : &row.who;
            td(class = "when") : row.group.when();
        }
    }
}
