//! The caching pool, and what a device says about itself.

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_device_describes_itself,
        sizes_of_one_class_share_memory,
        trim_gives_back_idle_memory_and_nothing_else,
        idle_memory_stays_under_its_cap,
        an_unpooled_buffer_is_neither_rounded_to_a_class_nor_cached,
        memory_in_use_on_one_stream_is_not_given_to_another,
        an_impossible_allocation_is_an_error_and_harms_nothing;
    Cpu:
        unpooled_zeros_are_zeros_without_poison_and_at_every_replay,
        a_full_device_is_trimmed_and_tried_again;
];

fn a_device_describes_itself(device: &Device) -> Outcome {
    let (info, memory) = (device.info(), device.memory()?);
    let (prefix, waves) = match info.backend {
        Backend::Hip => ("gfx", [32, 64]),
        Backend::Cuda => ("sm_", [32, 32]),
        _ => ("cpu", [1, 1]),
    };
    assert!(
        info.arch.starts_with(prefix) && waves.contains(&info.wave_size),
        "{info:?}"
    );
    assert!(!info.name.is_empty() && info.multiprocessors > 0 && info.max_shared_bytes >= 48 << 10);
    assert!(
        0 < memory.free_bytes && memory.free_bytes <= memory.total_bytes,
        "{memory:?}"
    );
    let (probe, count) = (info.backend.probe(), info.backend.device_count()?);
    assert!(
        probe.problems.is_empty() && probe.devices.len() == count,
        "{probe:?}"
    );
    assert_fails!(Device::open(info.backend, count), Error::Unavailable { .. });
    Ok(())
}

fn sizes_of_one_class_share_memory(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let first = ops.address(&ops.zeros::<u8>(4100)?)?;
    let larger_class = ops.zeros::<u8>(4609)?;
    let same_class = ops.zeros::<u8>(4608)?;
    assert_ne!(ops.address(&larger_class)?, first);
    assert_eq!(ops.address(&same_class)?, first);
    assert_eq!(device.memory()?.used_bytes, 4608 + 5120);
    Ok(())
}

fn trim_gives_back_idle_memory_and_nothing_else(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let held = ops.word(5)?;
    drop(ops.zeros::<u8>(8192)?);
    assert_eq!(device.memory()?.idle_bytes, 8192);
    device.trim()?;
    let memory = device.memory()?;
    assert_eq!((memory.used_bytes, memory.idle_bytes), (256, 0));
    assert_eq!(ops.get(&held)?, [5]);
    Ok(())
}

fn idle_memory_stays_under_its_cap(device: &Device) -> Outcome {
    let device = reopen(device, |options| options.max_idle_bytes = 10_000)?;
    let stream = device.stream()?;
    drop(
        (0..8)
            .map(|_| stream.zeros::<u8>(4096))
            .collect::<Result<Vec<_>>>()?,
    );
    stream.synchronize()?;
    assert_eq!(device.memory()?.idle_bytes, 8192);
    Ok(())
}

fn an_unpooled_buffer_is_neither_rounded_to_a_class_nor_cached(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let buffer = ops.zeros_unpooled::<u8>(4352)?;
    assert_eq!(device.memory()?.used_bytes, 4352);
    assert_eq!(ops.get(&buffer)?, [0; 4352]);
    drop(buffer);
    ops.synchronize()?;
    let memory = device.memory()?;
    assert_eq!((memory.used_bytes, memory.idle_bytes), (0, 0));
    Ok(())
}

/// Without poison the CPU's new memory holds zeros, and only a step still fills it.
fn unpooled_zeros_are_zeros_without_poison_and_at_every_replay(device: &Device) -> Outcome {
    device.faults().unwrap().poison_freed_memory(false);
    let engine = Engine::new(device)?;
    let stream = engine.stream();
    for _ in 0..3 {
        let buffer = stream.zeros_unpooled::<u8>(4352)?;
        assert_eq!(stream.read(&buffer)?.wait()?, [0; 4352]);
        stream.fill(&buffer, 7)?;
        drop(buffer);
        device.trim()?;
    }
    let seen = stream.buffer_from(&[1u32])?;
    engine.capture((), || {
        let buffer = stream.zeros_unpooled::<u32>(1)?;
        stream.copy(&seen, &buffer)?;
        stream.fill(&buffer, 7)
    })?;
    for _ in 0..2 {
        engine.replay(())?;
        assert_eq!(stream.read(&seen)?.wait()?, [0]);
    }
    Ok(())
}

fn memory_in_use_on_one_stream_is_not_given_to_another(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let other = ops.on(&device.stream()?);
    let (input, output) = (ops.word(5)?, ops.word(0)?);
    let address = ops.address(&input)?;
    let gate = Gate::close(&ops)?;
    ops.copy(&output, &input)?;
    drop(input);
    let newcomer = other.word(9)?;
    gate.assert(other.address(&newcomer)? != address);
    drop(gate);
    assert_eq!(ops.get(&output)?, [5]);
    Ok(())
}

fn an_impossible_allocation_is_an_error_and_harms_nothing(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let word = ops.word(1)?;
    for len in [1 << 44, usize::MAX / 4, usize::MAX] {
        assert_fails!(ops.zeros::<u32>(len), Error::OutOfMemory { .. });
        assert_fails!(ops.zeros_unpooled::<u32>(len), Error::OutOfMemory { .. });
        assert_fails!(
            engine.capture(0, || ops.add_via(&word, 1, len)),
            Error::OutOfMemory { .. }
        );
    }
    engine.run(0, || ops.add_via(&word, 1, 1))?;
    assert_eq!(ops.get(&word)?, [2]);
    Ok(())
}

fn a_full_device_is_trimmed_and_tried_again(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    faults(device).set_memory_limit(100 << 10);
    drop(ops.zeros::<u8>(64 << 10)?);
    let _held = ops.zeros::<u8>(80 << 10)?;
    assert_eq!(device.memory()?.idle_bytes, 0);
    assert_fails!(
        ops.zeros::<u8>(32 << 10),
        Error::OutOfMemory {
            requested_bytes: 32_768,
            free_bytes: 20_480,
            ..
        }
    );
    Ok(())
}
