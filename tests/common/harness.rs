//! Runs one list of cases on every back end, as `cpu::name`, `cuda::name` and `hip::name`.
//!
//! A back end with no device shows as ignored, and fails if it is run anyway. A target needs
//! `harness = false`, and a `main` that returns [`run`].
//!
//! | Variable | Effect |
//! |---|---|
//! | `HIPGRAPH_TEST_BACKEND=cpu\|cuda\|hip` | keeps only that back end; a missing device is a failure |
//! | `HIPGRAPH_TEST_SCALE=N` | divides iteration counts by `N`, for slow devices |
#![allow(dead_code, reason = "each test target uses a part of the harness")]

use std::env;
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, LazyLock};

use hipgraph::{Backend, Device, DeviceOptions};
use libtest_mimic::{Arguments, Failed, Trial};
use parking_lot::Mutex;

/// What a case returns, so that it can use `?` on any error.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// One promise, checked on a device of its own.
#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    pub body: fn(&Device) -> Outcome,
    pub reach: Reach,
}

/// The back ends that a case is listed for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Everywhere,
    /// It needs an injected fault.
    Cpu,
    /// It needs a compiler or a vendor's runtime.
    Gpus,
    /// It needs one of NVIDIA's libraries.
    Nvidia,
    /// It needs a call that only HIP has.
    Amd,
    /// Everywhere, but so long on a GPU that it is ignored there unless asked for.
    GpusOnRequest,
    /// It needs a download, so it is ignored everywhere unless asked for.
    OnRequest,
}

/// Lists functions as cases: `cases![Everywhere: one, two; Cpu: three]`.
macro_rules! cases {
    ($($reach:ident: $($body:ident),+ $(,)?);+ $(;)?) => {
        &[$($($crate::harness::Case {
            name: stringify!($body),
            body: $body,
            reach: $crate::harness::Reach::$reach,
        },)+)+]
    };
}
pub(crate) use cases;

/// `count` divided by `HIPGRAPH_TEST_SCALE`, and at least 1.
pub fn scaled(count: u32) -> u32 {
    static SCALE: LazyLock<u32> = LazyLock::new(|| match env::var("HIPGRAPH_TEST_SCALE") {
        Ok(text) => (text.parse().ok().filter(|scale| *scale > 0))
            .expect("HIPGRAPH_TEST_SCALE is a whole number above zero"),
        Err(_) => 1,
    });
    count.div_ceil(*SCALE).max(1)
}

/// Parses the command line and runs the cases that it selects.
pub fn run(lists: &[&[Case]]) -> ExitCode {
    let arguments = Arguments::from_args();
    let named = env::var("HIPGRAPH_TEST_BACKEND").ok();
    let mut backends = vec![Backend::Cpu, Backend::Cuda, Backend::Hip];
    backends.retain(|backend| named.iter().all(|name| *name == backend.to_string()));
    if backends.is_empty() {
        eprintln!("HIPGRAPH_TEST_BACKEND must be cpu, cuda or hip");
        return ExitCode::FAILURE;
    }

    // Each program compiles once in a run, and the user's own cache is left alone.
    let cache = Arc::new(tempfile::tempdir().expect("a temporary folder"));
    let mut trials = Vec::new();
    for backend in backends {
        let absent = named.is_none() && backend.device_count().is_err();
        for &case in lists.iter().copied().flatten() {
            let ignored = match (case.reach, backend == Backend::Cpu) {
                (Reach::Cpu, false) | (Reach::Gpus, true) => continue,
                (Reach::Nvidia, _) if backend != Backend::Cuda => continue,
                (Reach::Amd, _) if backend != Backend::Hip => continue,
                (Reach::GpusOnRequest, false) | (Reach::OnRequest, _) => true,
                _ => absent,
            };
            let (name, cache) = (format!("{backend}::{}", case.name), cache.clone());
            let trial = Trial::test(name, move || check(case, backend, cache.path()));
            trials.push(trial.with_ignored_flag(ignored));
        }
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn check(case: Case, backend: Backend, cache: &Path) -> Result<(), Failed> {
    // Cases measure the card's free memory, and on HIP one can spoil another's capture.
    static GPU: Mutex<()> = Mutex::new(());
    let _alone = (backend != Backend::Cpu).then(|| GPU.lock());

    let mut options = DeviceOptions::default();
    if env::var_os("HIPGRAPH_CACHE_DIR").is_none() {
        options.kernel_cache = Some(cache.into());
    }
    let device = Device::open_with(backend, backend.strongest_device()?, &options)?;
    if let Some(faults) = device.faults() {
        faults.poison_freed_memory(true);
    }
    Ok((case.body)(&device)?)
}
