//! Takes samples in turns, and prints medians and ratios.

use std::sync::Mutex;

static OUTCOMES: Mutex<Vec<Outcome>> = Mutex::new(Vec::new());

/// What is asked of the first contender's figure, divided by another's.
#[derive(Clone, Copy)]
pub enum Target {
    None,
    AtMost(f64),
    AtLeast(f64),
}

struct Contender<'a> {
    name: &'a str,
    target: Target,
    sample: Box<dyn FnMut() -> f64 + 'a>,
    samples: Vec<f64>,
}

pub struct Comparison<'a> {
    outcome: Outcome,
    contenders: Vec<Contender<'a>>,
}

#[derive(Default)]
pub struct Outcome {
    pub title: String,
    pub unit: &'static str,
    /// Its heading in the chart, if it belongs there.
    pub headline: Option<&'static str>,
    pub medians: Vec<(String, f64)>,
    targets: usize,
    misses: Vec<String>,
}

impl<'a> Comparison<'a> {
    /// Starts with the contender that the others are held against.
    pub fn new(
        title: &str,
        unit: &'static str,
        name: &'a str,
        sample: impl FnMut() -> f64 + 'a,
    ) -> Self {
        let outcome = Outcome { title: title.to_owned(), unit, ..Outcome::default() };
        Self { outcome, contenders: Vec::new() }.beside(name, Target::None, sample)
    }

    /// The same work on each of several named cases, of which the first is the largest.
    pub fn across<T>(
        title: &str,
        unit: &'static str,
        cases: &'a [(&'a str, T)],
        target: Target,
        sample: impl Fn(&T) -> f64 + Copy + 'a,
    ) -> Self {
        let ((name, largest), others) = cases.split_first().expect("a case");
        let first = Self::new(title, unit, name, move || sample(largest));
        others
            .iter()
            .fold(first, |all, (name, case)| all.beside(name, target, move || sample(case)))
    }

    pub fn beside(
        mut self,
        name: &'a str,
        target: Target,
        sample: impl FnMut() -> f64 + 'a,
    ) -> Self {
        self.contenders.push(Contender {
            name,
            target,
            sample: Box::new(sample),
            samples: Vec::new(),
        });
        self
    }

    /// Gives it a place in the chart.
    pub fn headline(mut self, heading: &'static str) -> Self {
        self.outcome.headline = Some(heading);
        self
    }

    /// A machine's speed drifts, so each round samples everyone, in a new order, and a ratio is
    /// the median of the rounds' own ratios. A first round warms up, and is not counted.
    pub fn run(mut self, rounds: usize) {
        let mut random = fastrand::Rng::with_seed(0);
        let mut order: Vec<_> = (0..self.contenders.len()).collect();
        for round in 0..=rounds {
            random.shuffle(&mut order);
            for &index in &order {
                let contender = &mut self.contenders[index];
                let sample = (contender.sample)();
                contender.samples.extend((round > 0).then_some(sample));
            }
        }
        self.report(rounds);
    }

    fn report(self, rounds: usize) {
        let (ours, mut outcome) = (&self.contenders[0], self.outcome);
        println!("{} ({}, {rounds} rounds)", outcome.title, outcome.unit);
        println!("  {:<28}{:>10}{:>22}{:>8}", "", "median", "middle half", "ratio");
        for (index, Contender { name, target, samples, .. }) in self.contenders.iter().enumerate() {
            let [low, middle, high] = quartiles(samples).map(figure);
            print!("  {name:<28}{middle:>10}{:>22}", format!("{low} to {high}"));
            outcome.medians.push((name.to_string(), median(samples.iter().copied())));
            if index > 0 {
                let ratio = median(ours.samples.iter().zip(samples).map(|(a, b)| a / b));
                print!("{:>8}", figure(ratio));
                if let Some((wanted, is_met)) = target.judge(ratio) {
                    print!("  target {wanted}: {}", if is_met { "met" } else { "MISSED" });
                    let miss = format!("{}× {name}, and should be {wanted}", figure(ratio));
                    outcome.misses.extend((!is_met).then_some(miss));
                    outcome.targets += 1;
                }
            }
            println!();
        }
        println!();
        OUTCOMES.lock().unwrap().push(outcome);
    }
}

impl Target {
    /// The target in words, and whether it is met.
    fn judge(self, ratio: f64) -> Option<(String, bool)> {
        match self {
            Self::None => None,
            Self::AtMost(bound) => Some((format!("at most {}", figure(bound)), ratio <= bound)),
            Self::AtLeast(bound) => Some((format!("at least {}", figure(bound)), ratio >= bound)),
        }
    }
}

/// Takes the outcomes of the comparisons that have run.
pub fn outcomes() -> Vec<Outcome> {
    std::mem::take(&mut OUTCOMES.lock().unwrap())
}

pub fn print_misses(outcomes: &[Outcome]) {
    let targets: usize = outcomes.iter().map(|outcome| outcome.targets).sum();
    let missed: usize = outcomes.iter().map(|outcome| outcome.misses.len()).sum();
    println!("Targets missed: {missed} of {targets}");
    for Outcome { title, misses, .. } in outcomes {
        misses.iter().for_each(|miss| println!("  {title}: {miss}"));
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quartiles(&Vec::from_iter(values))[1]
}

fn quartiles(values: &[f64]) -> [f64; 3] {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| sorted[sorted.len() * quarter / 4])
}

/// Three significant digits, or the whole part if that is longer.
pub fn figure(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}
