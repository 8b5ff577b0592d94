//! `hipgraph doctor`: what this machine has, and a test of its device. It fails if the test does.

mod child;
mod page;
mod private;
mod report;
mod worker;

use std::time::Duration;

use hipgraph::{Backend, DeviceInfo, Probe, SelfTest};
use serde_json::{Map, Value, json};

use crate::args::Doctor;
use crate::output::Results;
use crate::{Result, open};

/// The variables that choose libraries and devices, or change how HIP runs graphs.
const VARIABLES: &[&str] = &[
    "ROCM_PATH",
    "HIP_PATH",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
    "HIP_FORCE_DEV_KERNARG",
    "DEBUG_CLR_GRAPH_PACKET_CAPTURE",
    "DEBUG_HIP_FORCE_GRAPH_QUEUES",
    "DEBUG_HIP_GRAPH_CLASSIC_PATH",
    "GPU_MAX_HW_QUEUES",
    "HIPGRAPH_NCCL_LIBRARY",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDA_VISIBLE_DEVICES",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "HIPGRAPH_CACHE_DIR",
];

pub fn run(args: &Doctor) -> Result {
    match &args.report {
        Some(file) => report::write(file, &args.device),
        None if args.worker => worker::run(&args.device),
        None => print(args),
    }
}

fn print(args: &Doctor) -> Result {
    let version = env!("CARGO_PKG_VERSION");
    let system = format!("{} {}", std::env::consts::OS, std::env::consts::ARCH);
    let read = |name: &&str| Some((name.to_string(), std::env::var(name).ok()?.into()));
    let environment: Map<String, Value> = VARIABLES.iter().filter_map(read).collect();
    let probes: Vec<_> = Backend::ALL
        .iter()
        .map(|backend| (backend, backend.probe()))
        .collect();

    // The text so far is printed before the test, in case a driver takes the process down.
    let mut out = Results::new();
    if !args.json {
        writeln!(out, "hipgraph {version} on {system}")?;
        for (name, value) in &environment {
            writeln!(out, "{name}={value}")?;
        }
        for (backend, probe) in &probes {
            print_probe(&mut out, **backend, probe)?;
        }
    }
    let tested =
        open::device(&args.device).map(|device| (device.info().clone(), device.self_test()));
    if args.json {
        let report = json!({
            "version": version,
            "system": system,
            "environment": environment,
            "backends": Vec::from_iter(probes.iter().map(|(backend, probe)| probe_json(**backend, probe))),
            "self_test": tested.as_ref().ok().map(|(info, test)| test_json(info, test)),
        });
        writeln!(out, "{report}")?;
    } else if let Ok((info, test)) = &tested {
        print_test(&mut out, info, test)?;
    }
    match tested?.1.passed() {
        true => Ok(()),
        false => {
            Err("the device failed its test; use `--mode eager`, and report this output".into())
        }
    }
}

fn microseconds(time: Option<Duration>) -> Option<f64> {
    time.map(|time| time.as_secs_f64() * 1e6)
}

fn print_probe(out: &mut Results, backend: Backend, probe: &Probe) -> Result {
    let verdict = if probe.problems.is_empty() {
        "usable"
    } else {
        "not usable"
    };
    writeln!(out, "\n{backend}: {verdict}")?;
    for (library, refusal) in &probe.libraries {
        writeln!(
            out,
            "  library   {library}: {}",
            refusal.as_deref().unwrap_or("loaded")
        )?;
    }
    for (part, version) in [
        ("runtime", &probe.runtime_version),
        ("compiler", &probe.compiler_version),
    ] {
        if let Some(version) = version {
            writeln!(out, "  {part:9} {version}")?;
        }
    }
    for DeviceInfo {
        ordinal,
        name,
        arch,
        multiprocessors,
        wave_size,
        ..
    } in &probe.devices
    {
        writeln!(
            out,
            "  device {ordinal}  {name}: {arch}, {multiprocessors} units, waves of {wave_size}"
        )?;
    }
    for problem in &probe.problems {
        writeln!(out, "  problem   {problem}")?;
    }
    Ok(())
}

fn print_test(out: &mut Results, info: &DeviceInfo, test: &SelfTest) -> Result {
    writeln!(
        out,
        "\nself-test of {} device {}, {}",
        info.backend, info.ordinal, info.name
    )?;
    for check in &test.checks {
        match &check.failure {
            None => writeln!(out, "  passed    {}", check.name),
            Some(failure) => writeln!(out, "  FAILED    {}: {failure}", check.name),
        }?;
    }
    if let Some((launch, node)) = microseconds(test.launch_time).zip(microseconds(test.node_time)) {
        writeln!(
            out,
            "  cost      {launch:.2} us an eager launch, {node:.2} us a replayed node"
        )?;
    }
    Ok(())
}

fn device_json(info: &DeviceInfo) -> Value {
    json!({
        "backend": info.backend.to_string(),
        "ordinal": info.ordinal,
        "name": info.name,
        "arch": info.arch,
        "multiprocessors": info.multiprocessors,
        "wave_size": info.wave_size,
    })
}

fn probe_json(backend: Backend, probe: &Probe) -> Value {
    let library =
        |(name, refusal): &(String, Option<String>)| json!({"name": name, "problem": refusal});
    json!({
        "backend": backend.to_string(),
        "usable": probe.problems.is_empty(),
        "libraries": Vec::from_iter(probe.libraries.iter().map(library)),
        "runtime_version": probe.runtime_version,
        "compiler_version": probe.compiler_version,
        "devices": Vec::from_iter(probe.devices.iter().map(device_json)),
        "problems": Vec::from_iter(probe.problems.iter().map(ToString::to_string)),
    })
}

fn test_json(info: &DeviceInfo, test: &SelfTest) -> Value {
    let checks = test
        .checks
        .iter()
        .map(|check| json!({"name": check.name, "failure": check.failure}));
    json!({
        "device": device_json(info),
        "passed": test.passed(),
        "checks": Vec::from_iter(checks),
        "launch_microseconds": microseconds(test.launch_time),
        "node_microseconds": microseconds(test.node_time),
    })
}
