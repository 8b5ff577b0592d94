//! What the engine's test targets share. A target declares `mod common;` and `use common::harness;`.
#![allow(
    dead_code,
    unused_imports,
    unused_macros,
    reason = "each test target uses a part"
)]

mod gate;
pub mod harness;
pub mod heap;
mod kernels;
mod library;
mod on_drop;
mod tensor;

use std::sync::Arc;

pub use gate::Gate;
pub(crate) use harness::cases;
pub use harness::{Case, Outcome, scaled};
pub use hipgraph::*;
pub use kernels::{Ops, program};
pub use library::Library;
pub use on_drop::OnDrop;
pub use tensor::{Framework, Style, Tensor, Words, Wrap};

/// Asserts that a result is an error of this pattern.
macro_rules! assert_fails {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {
        match &$result {
            Err($pattern) $(if $guard)? => {}
            Err(other) => panic!("expected {}, got {other:?}", stringify!($pattern)),
            Ok(_) => panic!("expected {}, got success", stringify!($pattern)),
        }
    };
}
pub(crate) use assert_fails;

/// An engine with the default settings, and the test kernels on its stream.
pub fn rig(device: &Device) -> Result<(Engine<u32>, Ops)> {
    rig_with(device, |_| {})
}

/// As [`rig`], with changed settings.
pub fn rig_with(
    device: &Device,
    change: impl FnOnce(&mut EngineOptions),
) -> Result<(Engine<u32>, Ops)> {
    let mut options = EngineOptions::default();
    change(&mut options);
    let ops = Ops::new(device)?;
    Ok((Engine::with_options(&ops, &options)?, ops))
}

/// A second device on the same card.
pub fn reopen(device: &Device, change: impl FnOnce(&mut DeviceOptions)) -> Result<Device> {
    let mut options = DeviceOptions::default();
    options.kernel_cache = None;
    change(&mut options);
    Device::open_with(device.info().backend, device.info().ordinal, &options)
}

/// An iteration count, a twentieth as large on the CPU, whose kernels run unoptimised.
pub fn repeats(device: &Device, on_gpu: u32) -> u32 {
    scaled(if is_cpu(device) { on_gpu / 20 } else { on_gpu })
}

pub fn is_cpu(device: &Device) -> bool {
    device.info().backend == Backend::Cpu
}

/// Whether a patch takes device memory, as it does on HIP and on the CPU that imitates it.
pub fn follows_hip(device: &Device) -> bool {
    device.info().backend != Backend::Cuda
}

pub fn faults(device: &Device) -> &cpu::Faults {
    device.faults().expect("the case runs only on the CPU")
}

pub fn counters(engine: &Engine<u32>) -> Counters {
    engine.counters().expect("no step is open")
}

pub fn eager_runs(engine: &Engine<u32>, reason: EagerReason) -> u64 {
    counters(engine).eager.get(&reason).copied().unwrap_or(0)
}

pub fn stats_of(engine: &Engine<u32>, bucket: u32) -> BucketStats {
    let all = engine.stats_by_bucket().expect("no step is open");
    let found = all.into_iter().find(|(key, _)| *key == bucket);
    found.expect("the bucket has had a step").1
}

/// What buffers and graphs hold once the device has caught up.
pub fn settled_bytes(device: &Device) -> Result<usize> {
    device.trim()?;
    Ok(device.memory()?.used_bytes)
}

/// Stands for whatever owns a borrowed resource, and tells whether a clone of it is still held.
#[derive(Clone, Default)]
pub struct Token(Arc<()>);

impl Token {
    pub fn is_held(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// A stream that the engine does not own, and the stream that lends its handle.
pub fn borrowed_stream(device: &Device, token: &Token) -> Result<(Stream, Stream)> {
    let lender = device.stream()?;
    // SAFETY: the owner keeps the lender alive, and no test uses it during a capture.
    let borrowed =
        unsafe { device.borrow_stream(lender.as_raw(), (lender.clone(), token.clone())) }?;
    Ok((borrowed, lender))
}

/// The memory of `lent`, as a buffer that the engine does not own.
pub fn borrowed_buffer(lender: &Stream, lent: &Buffer<u32>, token: &Token) -> Result<Buffer<u32>> {
    let (pointer, owner) = (lender.address(lent)?, (lent.clone(), token.clone()));
    lender.synchronize()?;
    // SAFETY: the owner keeps these elements alive, and the lender's work on them has ended.
    unsafe { lender.device().borrow_buffer(pointer, lent.len(), owner) }
}

/// Whether `body` panics. A panic raised by [`bail`] prints nothing.
pub fn panics<T>(body: impl FnOnce() -> T) -> bool {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err()
}

pub fn bail<T>() -> T {
    std::panic::resume_unwind(Box::new("a deliberate panic"))
}
