//! What the engine adds to the driver's own calls, in host time.
//!
//! On a GPU, each figure stands beside the same work done with raw driver calls in the same run.
//! Both add into one buffer, which must end up as the host computes it: a mismatch is a failure. A
//! missed target is only reported.
//!
//! `--seconds N` gives each row longer than half a second, `--replay` measures nothing else, and
//! `--quick` uses small sizes, to try a very slow device.

mod cases;
mod driver;
mod estimate;
#[expect(dead_code, reason = "only calls are counted here")]
#[path = "../../tests/common/heap.rs"]
mod heap;
#[path = "../../examples/shared/library.rs"]
mod library;
mod raw;
mod table;
mod timing;
mod work;

use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use hipgraph::{Device, Error, Result};

use cases::Bench;

#[global_allocator]
static HEAP: heap::Counting = heap::Counting;

/// Before HIP 7.12, a raw instantiation recurses once for each node.
const STACK_BYTES: usize = 128 << 20;

fn time_for_each_row() -> Result<Duration> {
    let mut args = env::args().skip_while(|arg| arg != "--seconds");
    if args.next().is_none() {
        return Ok(Duration::from_millis(500));
    }
    let seconds = args.next().and_then(|text| text.parse().ok());
    (seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
        .ok_or_else(|| Error::other("`--seconds` takes a number that is not negative"))
}

fn run() -> Result<()> {
    let given = |flag| env::args().any(|arg| arg == flag);
    let (launches, buckets) = match given("--quick") {
        true => ([2, 3, 4], [1, 2]),
        false => ([100, 1000, 10_000], [10, 1000]),
    };
    let device = Device::best()?;
    let bench = Bench::new(&device, time_for_each_row()?)?;
    table::header(device.info());
    bench.replay(launches)?;
    if !given("--replay") {
        bench.run(launches)?;
        bench.capture(launches)?;
        bench.cached_buckets(buckets)?;
        bench.parameter_write(launches[0])?;
    }
    println!("\nEvery step left the right sums on the device.");
    Ok(())
}

fn main() -> ExitCode {
    let roomy = thread::Builder::new().stack_size(STACK_BYTES).spawn(run);
    match roomy.expect("a thread can be started").join() {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => eprintln!("error: {error}"),
        Err(_already_printed) => {}
    }
    ExitCode::FAILURE
}
