//! The checks on a launch, its arguments, and overlap.

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_shape_past_a_limit_is_refused_eagerly_and_in_a_step,
        arguments_of_every_size_arrive_eagerly_and_through_patches,
        overlapped_kernels_stay_in_order_through_capture_and_patching,
        a_graph_keeps_its_module_loaded;
    Gpus:
        the_number_and_sizes_of_arguments_are_checked,
        kernels_really_overlap_where_the_device_says_so;
];

fn a_shape_past_a_limit_is_refused_eagerly_and_in_a_step(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let total = ops.word(0)?;
    let shapes = [
        Launch::new(0, 1),
        Launch::new(1, 0),
        Launch::new(1, 1025),
        Launch::new(1, (1, 1, 65)),
        Launch::new((1, 65_536), 1),
        Launch::new(1u32 << 31, 1),
        Launch::new(1 << 30, 4),
        Launch::new(1, 1).shared_bytes(device.info().max_shared_bytes + 1),
    ];
    for shape in shapes {
        let step = || ops.count_blocks(&total, shape.clone());
        assert_fails!(step(), Error::InvalidLaunch { kernel, .. } if kernel == "count_blocks");
        assert_fails!(engine.capture(0, step), Error::InvalidLaunch { .. });
    }
    ops.count_blocks(
        &total,
        Launch::new(3, 1).shared_bytes(device.info().max_shared_bytes),
    )?;
    assert_eq!(ops.get(&total)?, [3]);
    Ok(())
}

fn the_number_and_sizes_of_arguments_are_checked(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let (word, fold) = (ops.word(0)?, ops.kernel("fold"));
    let wrong: [&[&dyn Arg]; 3] = [
        &[&word, &word],
        &[&word, &word, &0u32, &0u32],
        &[&word, &word, &0u64],
    ];
    for args in wrong {
        // SAFETY: on a GPU the engine refuses these lists, so nothing runs.
        let launched = unsafe { ops.launch(&fold, (1, 1), args) };
        assert_fails!(launched, Error::InvalidLaunch { .. });
    }
    Ok(())
}

fn arguments_of_every_size_arrive_eagerly_and_through_patches(device: &Device) -> Outcome {
    const SOURCE: &str = r#"
        struct Triple { unsigned words[3]; };
        extern "C" __global__ void gather(
            unsigned long long* to, unsigned char a, double b, short c, Triple d, long long e) {
            to[0] = a; to[1] = b; to[2] = c; to[3] = d.words[2]; to[4] = e;
        }"#;
    let program = Program::new(SOURCE).cpu("gather", |call| {
        // SAFETY: the launch below passes five words.
        unsafe { call.slice_mut::<u64>(0, 5) }.copy_from_slice(&[
            call.value::<u8>(1).into(),
            call.value::<f64>(2) as u64,
            call.value::<i16>(3) as u64,
            call.value::<[u32; 3]>(4)[2].into(),
            call.value(5),
        ]);
    });
    let (engine, ops) = rig(device)?;
    let (kernel, to) = (
        device.compile(program)?.kernel("gather")?,
        ops.zeros::<u64>(5)?,
    );
    for n in 1..4u8 {
        let (b, c, d, e) = (
            f64::from(n + 1),
            i16::from(n + 2),
            u32::from(n + 3),
            i64::from(n) << 40,
        );
        // SAFETY: these are the kernel's types, and it writes five words.
        let step =
            || unsafe { ops.launch(&kernel, (1, 1), &[&to, &n, &b, &c, &ByValue([0, 0, d]), &e]) };
        if n == 1 {
            step()?
        } else {
            engine.run(0, step)?
        }
        let n = u64::from(n);
        assert_eq!(ops.get(&to)?, [n, n + 1, n + 2, n + 3, n << 40]);
    }
    assert_eq!(counters(&engine).patches, 1);
    Ok(())
}

fn overlapped_kernels_stay_in_order_through_capture_and_patching(device: &Device) -> Outcome {
    let ops = Ops::of(device, program().overlap())?;
    let engine = Engine::with_options(&ops, &EngineOptions::default())?;
    let (a, b, term) = (
        ops.zeros::<u32>(256)?,
        ops.zeros::<u32>(256)?,
        Patched::scalar(0u32),
    );
    let step = || {
        (0..4).try_for_each(|_| {
            ops.affine(&b, &a, 3, &term)?;
            ops.affine(&a, &b, 5, 1)
        })
    };
    engine.capture(0, step)?;
    let mut expected = 0u32;
    for value in 0..9 {
        term.set(value)?;
        if value % 3 == 0 {
            step()?
        } else {
            engine.replay(0)?
        }
        (0..4).for_each(|_| expected = expected.wrapping_mul(15).wrapping_add(5 * value + 1));
    }
    assert_eq!(ops.get(&a)?, [expected; 256]);
    let counters = counters(&engine);
    assert_eq!(
        (counters.captures, counters.replays, counters.patches),
        (1, 6, 24)
    );
    Ok(())
}

fn kernels_really_overlap_where_the_device_says_so(device: &Device) -> Outcome {
    // The first kernel looks, for a bounded time, for a sign that the second has started. Only
    // this test's kernels may write before they wait. compute-sanitizer runs one kernel at a time,
    // so skip this case there.
    const SOURCE: &str = r#"
        extern "C" __global__ void look(volatile unsigned* sign, unsigned* seen, unsigned turn) {
            hipgraph_release();
            hipgraph_wait();
            for (int i = 0; i < LOOKS && *sign != turn; i++) {}
            *seen += *sign == turn;
        }
        extern "C" __global__ void signal(volatile unsigned* sign, unsigned turn) {
            *sign = turn;
            hipgraph_wait();
        }"#;
    let overlaps = device.info().overlaps_launches;
    let program = Program::new(SOURCE).define("LOOKS", if overlaps { 500_000 } else { 50 });
    let module = device.compile(program.overlap())?;
    let (look, signal) = (module.kernel("look")?, module.kernel("signal")?);
    let (engine, ops) = rig(device)?;
    let (sign, seen) = (ops.word(0)?, ops.word(0)?);
    // The first step is captured, and the others are patched.
    for turn in 1..=4u32 {
        // SAFETY: these are the kernels' types, and each pointer leads to the one word they touch.
        engine.run(0, || unsafe {
            ops.launch(&look, (1, 1), &[&sign, &seen, &turn])?;
            ops.launch(&signal, (1, 1), &[&sign, &turn])
        })?;
    }
    assert_eq!(ops.get(&seen)?, [if overlaps { 4 } else { 0 }]);
    assert_eq!(counters(&engine).patches, 6);
    Ok(())
}

fn a_graph_keeps_its_module_loaded(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let word = ops.word(0)?;
    let short_lived = Ops::new(device)?.on(&ops);
    engine.capture(0, || short_lived.add(&word, 3))?;
    drop(short_lived);
    device.trim()?;
    engine.replay(0)?;
    engine.clear()?;
    assert_eq!(ops.get(&word)?, [3]);
    Ok(())
}
