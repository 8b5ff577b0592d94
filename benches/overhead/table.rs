//! The table of results, printed a row at a time.

use hipgraph::DeviceInfo;

/// A figure, with the limit that it should keep to.
#[derive(Clone, Copy)]
pub enum Outcome {
    /// Nanoseconds, and what they should stay under.
    Time(f64, f64),
    /// A ratio, and the most that it should be.
    Ratio(f64, f64),
    /// A count that should be zero.
    Count(u64),
    /// It cannot be judged without a raw driver.
    Unjudged,
}

pub fn header(device: &DeviceInfo) {
    println!("{} ({}, {})", device.name, device.backend, device.arch);
    println!(
        "Medians. A step includes its parameter write, and starts on an idle stream by default.\n"
    );
    line(["case", "engine", "baseline", "result", "target", "verdict"]);
}

/// `engine` and `baseline` are in nanoseconds.
pub fn row(case: &str, engine: Option<f64>, baseline: Option<f64>, outcome: Outcome) {
    let (result, target, met) = match outcome {
        Outcome::Time(ns, limit) => (time(ns), format!("< {}", time(limit)), Some(ns < limit)),
        Outcome::Ratio(ratio, limit) => (
            format!("{ratio:.2}x"),
            format!("<= {limit:.2}x"),
            Some(ratio <= limit),
        ),
        Outcome::Count(count) => (count.to_string(), "0".into(), Some(count == 0)),
        Outcome::Unjudged => (String::new(), String::new(), None),
    };
    let [engine, baseline] = [engine, baseline].map(|ns| ns.map(time).unwrap_or_default());
    let verdict = met.map_or("", |met| if met { "met" } else { "MISSED" });
    line([case, &engine, &baseline, &result, &target, verdict]);
}

fn line([case, engine, baseline, result, target, verdict]: [&str; 6]) {
    let text = format!("{case:<52}{engine:>11}{baseline:>11}{result:>11}{target:>11}  {verdict}");
    println!("{}", text.trim_end());
}

fn time(ns: f64) -> String {
    match ns.abs() {
        ..1e3 => format!("{ns:.0} ns"),
        1e3..1e6 => format!("{:.2} µs", ns / 1e3),
        _ => format!("{:.2} ms", ns / 1e6),
    }
}
