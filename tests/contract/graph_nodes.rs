//! What the engine makes of each kind of node that a framework can put in the driver's graph.

use bytemuck::bytes_of;

use crate::common::*;

pub const CASES: &[Case] = cases![
    Gpus:
        a_frameworks_copies_and_memsets_are_replayed,
        a_frameworks_copies_with_pinned_memory_are_replayed,
        a_frameworks_copies_with_pageable_memory_are_refused,
        a_driver_allocation_that_outlives_the_step_is_refused,
        a_host_callback_in_a_frameworks_step_is_refused,
        a_frameworks_branches_are_replayed_in_order,
        memory_that_a_framework_freed_to_the_driver_is_an_error,
        a_frameworks_kernel_may_share_its_name_with_another,
        a_frameworks_kernel_may_have_a_very_long_name,
        a_wait_in_a_frameworks_step_is_named;
    Amd:
        a_frameworks_memset_of_several_slices_is_refused;
];

fn on_the_driver(device: &Device) -> Result<(Engine<u32>, Framework)> {
    let (engine, ops) = rig(device)?;
    Ok((engine, Framework::new(&ops, Style::Driver)?))
}

/// Asserts that `step` is refused with these words, and that the engine works afterwards.
fn assert_refused<T: Send + Sync + 'static>(
    (engine, it): (&Engine<u32>, &Framework),
    words: &str,
    step: impl FnOnce() -> Result<T>,
) -> Outcome {
    assert_fails!(engine.wrap(0, step), error @ Error::Uncapturable { .. } if error.to_string().contains(words));
    let state = it.tensor(&[1])?;
    engine.wrap(0, || it.advance(&state, &state, 0))?;
    engine.replay(0)?;
    assert_eq!(state.get()?, [34]);
    Ok(())
}

fn a_frameworks_copies_and_memsets_are_replayed(device: &Device) -> Outcome {
    let (engine, it) = on_the_driver(device)?;
    let (state, stream, library) = (it.tensor(&[0; 8])?, it.ops.as_raw(), &it.library);
    engine.wrap(0, || {
        let temporary = it.empty(8)?;
        // SAFETY: every range lies in a tensor of eight words.
        unsafe {
            library.set_words(stream, temporary.address, 0x0102_0304, 8)?;
            library.set_rows(stream, (temporary.address + 4, 8), 5, (4, 3))?;
            library.copy(stream, temporary.address + 28, state.address, 4)?;
            library.copy(stream, state.address, temporary.address, 32)
        }
    })?;
    (0..2).try_for_each(|_| engine.replay(0))?;
    let (word, row) = (0x0102_0304, 0x0505_0505);
    assert_eq!(state.get()?, [word, row, word, row, word, row, word, word]);
    Ok(())
}

fn a_frameworks_memset_of_several_slices_is_refused(device: &Device) -> Outcome {
    let (engine, it) = on_the_driver(device)?;
    let (state, stream) = (it.tensor(&[0; 4])?, it.ops.as_raw());
    // SAFETY: each extent below is four words.
    let set = |extent| unsafe { it.library.set_slices(stream, state.address, 1, extent) };
    for extent in [[4, 2, 2], [4, 1, 4]] {
        assert_refused((&engine, &it), "a memset in three dimensions", || {
            set(extent)
        })?;
    }
    engine.wrap(0, || set([8, 2, 1]))?;
    engine.replay(0)?;
    assert_eq!(state.get()?, [0x0101_0101; 4]);
    Ok(())
}

fn a_frameworks_copies_with_pinned_memory_are_replayed(device: &Device) -> Outcome {
    let (engine, it) = on_the_driver(device)?;
    let (ops, pinned) = (&it.ops, device.pinned::<u32>(2)?);
    let (stream, host) = (ops.as_raw(), ops.address(&pinned)? as usize);
    engine.wrap(0, || {
        let input = it.empty(1)?;
        // SAFETY: each side has a word at that address.
        unsafe {
            it.library.copy(stream, input.address, host, 4)?;
            (it.library).copy(stream, host + 4, it.sum(&input, &input, 1)?.address, 4)
        }
    })?;
    for value in [3, 10] {
        ops.fill(&pinned, value)?;
        engine.replay(0)?;
        assert_eq!(ops.get(&pinned)?, [value, 2 * value + 1]);
    }
    Ok(())
}

fn a_frameworks_copies_with_pageable_memory_are_refused(device: &Device) -> Outcome {
    let (engine, it) = on_the_driver(device)?;
    let (state, mut host) = (it.tensor(&[0])?, vec![7u32]);
    let (stream, host) = (it.ops.as_raw(), host.as_mut_ptr() as usize);
    let step = |to, from| {
        it.advance(&state, &state, 0)?;
        // SAFETY: each side has a word, for as long as this test lasts.
        unsafe { it.library.copy(stream, to, from, 4) }
    };
    let words = "after launch 2 (`combine`), it uploads from pageable host memory";
    assert_refused((&engine, &it), words, || step(state.address, host))?;
    assert_refused((&engine, &it), "reads into pageable", || {
        step(host, state.address)
    })
}

fn a_driver_allocation_that_outlives_the_step_is_refused(device: &Device) -> Outcome {
    let (engine, it) = on_the_driver(device)?;
    let input = it.tensor(&[1; 3])?;
    assert_refused((&engine, &it), "12 bytes", || it.sum(&input, &input, 0))
}

fn a_host_callback_in_a_frameworks_step_is_refused(device: &Device) -> Outcome {
    let (engine, it) = on_the_driver(device)?;
    assert_refused((&engine, &it), "a host callback", || {
        it.library.call_back(it.ops.as_raw())
    })
}

fn a_frameworks_branches_are_replayed_in_order(device: &Device) -> Outcome {
    let (engine, it) = on_the_driver(device)?;
    let side = Framework::new(&it.ops.on(&device.stream()?), Style::Driver)?;
    let (main_stream, side_stream) = (it.ops.as_raw(), side.ops.as_raw());
    let (state, weight) = (it.tensor(&[0])?, it.tensor(&[1])?);
    engine.wrap(0, || {
        let (shared, left) = (it.sum(&weight, &weight, 0)?, it.empty(1)?);
        it.library.order_after(side_stream, main_stream)?;
        side.combine_into(&left, (&shared, 10), &weight, 0)?;
        let right = it.sum(&shared, &shared, 0)?;
        it.library.order_after(main_stream, side_stream)?;
        it.combine_into(&state, (&left, 100), &right, 0)
    })?;
    engine.replay(0)?;
    assert_eq!(state.get()?, [2104]);
    Ok(())
}

fn memory_that_a_framework_freed_to_the_driver_is_an_error(device: &Device) -> Outcome {
    let (engine, it) = on_the_driver(device)?;
    let (library, stream) = (&it.library, it.ops.as_raw());
    let weight = library.allocate_now(1 << 21)?;
    // SAFETY: the word lies in the allocation, and the engine notices when that is freed.
    engine.wrap(0, || unsafe {
        library.raw_add(stream, (weight + 64) as *mut u32, 0)
    })?;
    engine.replay(0).and_then(|()| it.ops.synchronize())?;
    // SAFETY: the replay has ended.
    unsafe { library.free_now(weight) }?;
    assert_fails!(engine.replay(0), Error::MemoryFreed(at) if (&*at.kernel, at.argument) == ("affine", Some(0)));
    let successor = library.allocate_now(1 << 21)?;
    assert_fails!(engine.replay(0), Error::MemoryFreed(_));
    // SAFETY: nothing has used it.
    Ok(unsafe { library.free_now(successor) }?)
}

fn a_frameworks_kernel_may_share_its_name_with_another(device: &Device) -> Outcome {
    // The engine has a `fill` of its own, with other arguments.
    let source =
        r#"extern "C" __global__ void fill(unsigned* to, unsigned value) { *to = value; }"#;
    let ((engine, it), fill) = (
        on_the_driver(device)?,
        device.compile(source)?.kernel("fill")?,
    );
    let state = it.tensor(&[0])?;
    let args = [bytes_of(&state.address), bytes_of(&9u32)];
    // SAFETY: these are the kernel's arguments.
    engine.wrap(0, || unsafe {
        it.library.launch(it.ops.as_raw(), &fill, &args, false)
    })?;
    engine.replay(0)?;
    assert_eq!(state.get()?, [9]);
    Ok(())
}

/// Copies and pitched memsets are what HIP is asked to print a graph for.
fn a_frameworks_kernel_may_have_a_very_long_name(device: &Device) -> Outcome {
    let name = "long".repeat(2000);
    let source = format!(r#"extern "C" __global__ void {name}(unsigned* to) {{ *to = 9; }}"#);
    let (engine, it) = on_the_driver(device)?;
    let kernel = device.compile(source.as_str())?.kernel(&name)?;
    let (state, stream, library) = (it.tensor(&[0; 4])?, it.ops.as_raw(), &it.library);
    // SAFETY: this is the kernel's argument, and every range lies in the tensor.
    engine.wrap(0, || unsafe {
        library.launch(stream, &kernel, &[bytes_of(&state.address)], false)?;
        library.set_rows(stream, (state.address + 4, 8), 1, (4, 2))?;
        library.copy(stream, state.address + 8, state.address, 4)
    })?;
    engine.replay(0)?;
    assert_eq!(state.get()?, [9, 0x0101_0101, 9, 0x0101_0101]);
    Ok(())
}

fn a_wait_in_a_frameworks_step_is_named(device: &Device) -> Outcome {
    let (engine, it) = on_the_driver(device)?;
    let wait = || it.library.wait(it.ops.as_raw());
    if !follows_hip(device) {
        return assert_refused((&engine, &it), "waited", wait);
    }
    assert_fails!(engine.wrap(0, wait), Error::StreamStuck { cause, .. } if cause.contains("waited"));
    let (engine, it) = on_the_driver(device)?;
    let state = it.tensor(&[1])?;
    engine.wrap(0, || it.advance(&state, &state, 0))?;
    engine.replay(0)?;
    assert_eq!(state.get()?, [34]);
    Ok(())
}
