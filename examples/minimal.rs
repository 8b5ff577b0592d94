//! The smallest complete use: capture a step once, and replay it with a changing parameter.
//! It runs on an AMD or NVIDIA GPU, or else on the CPU.

use hipgraph::cpu::Call;
use hipgraph::{Device, Engine, Program, Result};

const SOURCE: &str = r#"
extern "C" __global__ void add(unsigned* sums, const unsigned* amount) {
  sums[threadIdx.x] += *amount * threadIdx.x;
}"#;

/// The same kernel, for the CPU back end.
fn add(call: &Call) {
    let threads = call.block().x as usize;
    // SAFETY: the launch gives a buffer with an element for each thread, and a parameter.
    let (sums, amount) = unsafe { (call.slice_mut::<u32>(0, threads), call.slice::<u32>(1, 1)) };
    for (thread, sum) in (0..).zip(sums) {
        *sum += amount[0] * thread;
    }
}

fn main() -> Result<()> {
    let device = Device::best()?;
    let engine = Engine::new(&device)?;
    let stream = engine.stream();
    let module = device.compile(Program::new(SOURCE).cpu("add", add))?;
    let kernel = module.kernel("add")?;
    let sums = stream.zeros::<u32>(4)?;
    let amount = engine.param(0u32)?;

    // Any `Hash + Eq` value can name a graph.
    engine.capture("step", || {
        // SAFETY: the types are the kernel's, and `sums` has an element for each thread.
        unsafe { stream.launch(&kernel, (1, 4), &[&sums, &amount]) }
    })?;
    for value in 1..=10 {
        amount.set(value)?;
        engine.replay("step")?;
    }

    let sums = stream.read(&sums)?.wait()?;
    assert_eq!(sums, [0, 55, 110, 165]);
    let (replays, name) = (engine.stats()?.counters.replays, &device.info().name);
    println!("{replays} replays on {name} gave {sums:?}");
    Ok(())
}
