//! An existing cudarc program gains graphs. `Solver` is that program, and knows nothing of
//! hipgraph; the engine borrows its stream and wraps its step. It needs an NVIDIA GPU.

use std::error::Error;
use std::process::ExitCode;
use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DriverError, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use hipgraph::benchmark::{Benchmark, Mode};
use hipgraph::{Backend, Compiler, Device, Engine, EngineOptions};

type Result<T, E = Box<dyn Error>> = std::result::Result<T, E>;

const CELLS: u32 = 4096;
/// Even, so that a step ends with the two slices in the roles that they started with.
const LAUNCHES: usize = 200;
const STEPS: usize = 100;

const SOURCE: &str = r#"
// Heat spreads round a ring of cells, and enters at the first.
extern "C" __global__ void diffuse(float* to, const float* from, unsigned cells) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= cells) return;
  float around = from[(i + cells - 1) % cells] + from[(i + 1) % cells];
  to[i] = 0.5f * from[i] + 0.25f * around + (i == 0 ? 1.0f : 0.0f);
}"#;

struct Solver {
    stream: Arc<CudaStream>,
    diffuse: CudaFunction,
    heat: CudaSlice<f32>,
    spare: CudaSlice<f32>,
}

impl Solver {
    fn new(stream: &Arc<CudaStream>, diffuse: &CudaFunction) -> Result<Self> {
        Ok(Self {
            stream: stream.clone(),
            diffuse: diffuse.clone(),
            heat: stream.alloc_zeros(CELLS as usize)?,
            spare: stream.alloc_zeros(CELLS as usize)?,
        })
    }

    fn step(&mut self) -> Result<(), DriverError> {
        let cells = CELLS;
        for _ in 0..LAUNCHES {
            let mut launch = self.stream.launch_builder(&self.diffuse);
            launch.arg(&mut self.spare).arg(&self.heat).arg(&cells);
            // SAFETY: the types are the kernel's, and both slices have `cells` elements.
            unsafe { launch.launch(LaunchConfig::for_num_elems(cells)) }?;
            std::mem::swap(&mut self.heat, &mut self.spare);
        }
        Ok(())
    }

    fn reset(&mut self) -> Result<()> {
        Ok(self.stream.memset_zeros(&mut self.heat)?)
    }

    fn read(&self) -> Result<Vec<f32>> {
        let heat = self.stream.clone_dtoh(&self.heat)?;
        self.stream.synchronize()?;
        Ok(heat)
    }
}

fn run() -> Result<()> {
    // This comes first because cudarc panics where there is no driver.
    let device = Device::open(Backend::Cuda, 0)
        .map_err(|error| format!("this example needs an NVIDIA GPU, and {error}"))?;

    let context = CudaContext::new(0)?;
    // By default cudarc orders the uses of a slice with events. A capture may not wait for an
    // event from outside it, so tracking goes off before the first slice is made.
    // SAFETY: every slice is made, used and freed on one stream, which orders them.
    unsafe { context.disable_event_tracking() };
    // cudarc's default stream is the null stream, which cannot be captured.
    let stream = context.new_stream()?;
    // A cubin, unlike PTX, loads even where NVRTC is newer than the driver.
    let cubin = Compiler::new(&device.info().arch)?.compile(SOURCE)?;
    let module = context.load_module(Ptx::from_binary(cubin.bytes().to_vec()))?;
    let diffuse = module.load_function("diffuse")?;

    let mut solver = Solver::new(&stream, &diffuse)?;
    // SAFETY: the stream is this device's, its `Arc` keeps it alive, and one thread uses it.
    let borrowed = unsafe { device.borrow_stream(stream.cu_stream().cast(), stream.clone()) }?;
    let engine = Engine::with_options(&borrowed, &EngineOptions::default())?;
    let benchmark = Benchmark::new(STEPS);
    let report = benchmark.run(
        engine.stream(),
        &mut solver,
        |solver| solver.reset(),
        |solver, mode, _| match mode {
            Mode::Eager => Ok(solver.step()?),
            Mode::Replay => {
                // SAFETY: the step passes its slices as arguments, and the solver outlives the engine.
                unsafe { engine.step_framework((), || solver.step()) }?;
                Ok(())
            }
        },
        |solver| solver.read(),
    )?;

    assert!(solver.read()?[0] > 1.0, "no heat entered the ring");
    let replays = engine.stats()?.counters.replays;
    // The first step through the engine is its warm-up.
    let due = STEPS * (benchmark.warm_up_rounds + benchmark.rounds) - 1;
    assert_eq!(replays, due as u64, "{:?}", engine.stats_by_bucket()?);
    println!("cudarc on 1 GPU, {}", device.info().name);
    println!("{replays} replays of {LAUNCHES} launches equal eager. A step counts as a token.");
    println!("{report}");
    Ok(())
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
