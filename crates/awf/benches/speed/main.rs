//! AWF beside its peers, in the test world. Each case prints rows of a Markdown table.

mod credentials;
mod gateway;
mod launch;
mod scale;
mod soak;
mod workspace;

use std::fmt::Display;

fn main() -> std::process::ExitCode {
    let cases = [
        launch::cases(),
        gateway::cases(),
        credentials::cases(),
        workspace::cases(),
        scale::cases(),
        soak::cases(),
    ];
    awf_testkit::main(env!("CARGO_BIN_EXE_awf"), cases.into_iter().flatten().collect())
}

fn row(work: &str, ours: impl Display, peer: impl Display, ratio: f64, target: &str) {
    println!("| {work} | {ours} | {peer} | {ratio:.2}× | {target} |");
}

/// Repeated measurements of one thing, shown as their median and range.
struct Samples {
    values: Vec<f64>,
    unit: &'static str,
}

impl Samples {
    /// Takes each measurement in turn, `rounds` times, so that noise falls on all of them alike.
    fn interleave<const N: usize>(
        rounds: usize,
        unit: &'static str,
        mut measures: [&mut dyn FnMut() -> f64; N],
    ) -> [Self; N] {
        let mut all = std::array::from_fn(|_| Vec::new());
        for _ in 0..rounds {
            for (values, measure) in all.iter_mut().zip(&mut measures) {
                values.push(measure());
            }
        }
        all.map(|values| Self::new(values, unit))
    }

    fn new(mut values: Vec<f64>, unit: &'static str) -> Self {
        values.sort_by(f64::total_cmp);
        Self { values, unit }
    }

    fn median(&self) -> f64 {
        self.values[self.values.len() / 2]
    }
}

impl Display for Samples {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (median, low, high) =
            (self.median(), self.values[0], self.values[self.values.len() - 1]);
        let digits = [100.0, 10.0].iter().filter(|bound| median < **bound).count();
        write!(f, "{median:.digits$} {} ({low:.digits$}–{high:.digits$})", self.unit)
    }
}

/// How long a command takes to succeed, in milliseconds.
fn milliseconds(command: &mut std::process::Command) -> f64 {
    let start = std::time::Instant::now();
    awf_testkit::Run::run(command).ok();
    start.elapsed().as_secs_f64() * 1000.0
}
