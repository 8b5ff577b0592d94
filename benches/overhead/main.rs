//! What the engine adds to the driver's own calls, in host time.
//!
//! On a GPU, each figure stands beside the same work done with raw driver calls in the same run.
//! Both add into one buffer, which must end up as the host computes it: a mismatch is a failure. A
//! missed target is only reported. `--quick` uses small sizes, to try a very slow device.

mod cases;
mod driver;
#[expect(dead_code, reason = "only calls are counted here")]
#[path = "../../tests/common/heap.rs"]
mod heap;
#[path = "../../examples/shared/library.rs"]
mod library;
mod raw;
mod table;
#[path = "../shared/timing.rs"]
mod timing;
mod work;

use std::process::ExitCode;
use std::{env, thread};

use hipgraph::{Device, Result};

use cases::Bench;

#[global_allocator]
static HEAP: heap::Counting = heap::Counting;

/// Before HIP 7.12, a raw instantiation recurses once for each node.
const STACK_BYTES: usize = 128 << 20;

fn run() -> Result<()> {
    let quick = env::args().any(|arg| arg == "--quick");
    let (launches, buckets) = match quick {
        true => ([2, 3, 4], [1, 2]),
        false => ([100, 1000, 10_000], [10, 1000]),
    };
    let device = Device::best()?;
    let bench = Bench::new(&device)?;
    table::header(device.info());
    bench.replay(launches)?;
    bench.run(launches)?;
    bench.capture(launches)?;
    bench.cached_buckets(buckets)?;
    bench.parameter_write(launches[0])?;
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
