//! The table of results, printed a row at a time.

use hipgraph::DeviceInfo;

use crate::estimate::Estimate;

/// A figure, with the limit that it should keep to.
#[derive(Clone, Copy)]
pub enum Outcome {
    /// A time, and the nanoseconds that it should stay under.
    Time(Estimate, f64),
    /// A ratio, and the most that it should be.
    Ratio(f64, f64),
    /// A count that should be zero.
    Count(u64),
    /// It cannot be judged without a raw driver.
    Unjudged,
}

pub fn header(device: &DeviceInfo) {
    println!("{} ({}, {})", device.name, device.backend, device.arch);
    println!("Medians, with 95% intervals. A step includes its parameter write.");
    println!("If an interval holds its target, give the rows longer with `--seconds`.\n");
    line(["case", "engine", "baseline", "result", "target", "verdict"]);
}

/// `engine` and `baseline` are in nanoseconds.
pub fn row(case: &str, engine: Option<f64>, baseline: Option<f64>, outcome: Outcome) {
    let judge = |met| if met { "met" } else { "MISSED" }.to_owned();
    let (result, target, verdict) = match outcome {
        Outcome::Time(Estimate { median, low, high }, limit) => {
            let verdict = match (low..=high).contains(&limit) {
                true => "unclear".into(),
                false => judge(median < limit),
            };
            let verdict = format!("{verdict} ({} to {})", time(low), time(high));
            (time(median), format!("< {}", time(limit)), verdict)
        }
        Outcome::Ratio(ratio, limit) => (
            format!("{ratio:.2}x"),
            format!("<= {limit:.2}x"),
            judge(ratio <= limit),
        ),
        Outcome::Count(count) => (count.to_string(), "0".into(), judge(count == 0)),
        Outcome::Unjudged => Default::default(),
    };
    let [engine, baseline] = [engine, baseline].map(|ns| ns.map(time).unwrap_or_default());
    line([case, &engine, &baseline, &result, &target, &verdict]);
}

/// A row whose result is `engine` over `baseline`, which should be at most `limit`.
pub fn ratio_row(case: &str, engine: f64, baseline: f64, limit: f64) {
    let outcome = Outcome::Ratio(engine / baseline, limit);
    row(case, Some(engine), Some(baseline), outcome);
}

fn line([case, engine, baseline, result, target, verdict]: [&str; 6]) {
    let text = format!("{case:<60}{engine:>11}{baseline:>11}{result:>11}{target:>11}  {verdict}");
    println!("{}", text.trim_end());
}

fn time(ns: f64) -> String {
    match ns.abs() {
        ..1e3 => format!("{ns:.0} ns"),
        1e3..1e6 => format!("{:.2} µs", ns / 1e3),
        _ => format!("{:.2} ms", ns / 1e6),
    }
}
