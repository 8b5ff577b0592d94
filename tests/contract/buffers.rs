//! Buffers, views, pinned memory, fills and copies.

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_new_buffer_is_zeroed_even_when_its_memory_is_reused,
        buffers_of_any_length_are_aligned_and_keep_their_bytes,
        an_upload_longer_than_the_staging_ring_arrives_whole,
        a_view_shares_its_memory_and_keeps_it_alive,
        a_view_outside_its_buffer_is_refused,
        a_cast_keeps_the_bytes_and_checks_alignment_and_length,
        a_length_mismatch_is_an_error_and_copies_nothing,
        a_fill_repeats_its_value_and_stays_inside_its_view,
        unaligned_copies_are_exact_eagerly_and_in_a_graph,
        a_2d_copy_moves_its_rectangle_and_nothing_else,
        a_copy_that_overlaps_or_overruns_is_refused,
        kernels_and_copies_reach_pinned_memory,
        another_stream_waits_for_a_buffers_first_contents,
        what_belongs_to_another_device_is_refused;
];

fn a_new_buffer_is_zeroed_even_when_its_memory_is_reused(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let old = ops.address(&ops.buffer_from(&[7u32; 100])?)?;
    let new = ops.zeros::<u32>(100)?;
    assert_eq!(ops.address(&new)?, old);
    assert_eq!(ops.get(&new)?, [0; 100]);
    Ok(())
}

fn buffers_of_any_length_are_aligned_and_keep_their_bytes(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    for len in [0, 1, 255, 256, 257, 4099, (64 << 10) + 1] {
        let buffer = ops.buffer_from(&bytes(len))?;
        assert_eq!((buffer.len(), buffer.is_empty()), (len, len == 0));
        assert_eq!(ops.address(&buffer)? as usize % 256, 0);
        assert_eq!(ops.get(&buffer)?, bytes(len));
    }
    Ok(())
}

fn an_upload_longer_than_the_staging_ring_arrives_whole(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let data = bytes(251).repeat(40_000);
    assert!(ops.get(&ops.buffer_from(&data)?)? == data);
    Ok(())
}

fn a_view_shares_its_memory_and_keeps_it_alive(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let whole = ops.buffer_from(&[1u32, 2, 3, 4, 5])?;
    let part = whole.view(1..)?.view(1..=2)?;
    ops.add(&part, 10)?;
    assert_eq!(ops.get(&whole)?, [1, 2, 13, 14, 5]);
    drop(whole);
    device.trim()?;
    let _other = ops.buffer_from(&[9u32; 5])?;
    assert_eq!(ops.get(&part)?, [13, 14]);
    Ok(())
}

fn a_view_outside_its_buffer_is_refused(device: &Device) -> Outcome {
    let buffer = device.stream()?.zeros::<u32>(4)?;
    let len = buffer.len();
    assert!(buffer.view(len..)?.is_empty());
    assert_fails!(buffer.view(..5), Error::OutOfRange { .. });
    assert_fails!(buffer.view(len..1), Error::OutOfRange { .. });
    assert_fails!(buffer.view(..=usize::MAX), Error::OutOfRange { .. });
    Ok(())
}

fn a_cast_keeps_the_bytes_and_checks_alignment_and_length(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let buffer = ops.buffer_from(&[1u8, 0, 0, 0, 2, 1, 0, 0])?;
    assert_eq!(ops.get(&buffer.cast::<u32>()?)?, [1, 258]);
    assert_fails!(buffer.view(1..5)?.cast::<u32>(), Error::InvalidArgument(_));
    assert_fails!(buffer.view(..6)?.cast::<u32>(), Error::InvalidArgument(_));
    Ok(())
}

fn a_length_mismatch_is_an_error_and_copies_nothing(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let (short, long) = (ops.buffer_from(&[1u32; 2])?, ops.buffer_from(&[2u32; 3])?);
    assert_fails!(
        ops.copy(&short, &long),
        Error::LengthMismatch {
            expected: 2,
            actual: 3,
            ..
        }
    );
    assert_fails!(ops.copy(&long, &short), Error::LengthMismatch { .. });
    assert_fails!(ops.write(&long, &[5]), Error::LengthMismatch { .. });
    assert_fails!(
        device.pinned::<u32>(2)?.write(&[5]),
        Error::LengthMismatch { .. }
    );
    assert_eq!(
        (ops.get(&short)?, ops.get(&long)?),
        (vec![1; 2], vec![2; 3])
    );
    Ok(())
}

fn a_fill_repeats_its_value_and_stays_inside_its_view(device: &Device) -> Outcome {
    fn check<const N: usize>(ops: &Ops) -> Outcome {
        let value: [u8; N] = std::array::from_fn(|at| at as u8 + 1);
        for start in [0, 3, 16] {
            let whole = ops.zeros::<u8>(start + 37 * N + 5)?;
            ops.fill(&whole.view(start..start + 37 * N)?.cast()?, value)?;
            assert_eq!(
                ops.get(&whole)?,
                [vec![0; start], value.repeat(37), vec![0; 5]].concat()
            );
        }
        Ok(())
    }
    let ops = Ops::new(device)?;
    for check in [check::<1>, check::<2>, check::<3>, check::<16>, check::<64>] {
        check(&ops)?;
    }
    let long: [u8; 65] = std::array::from_fn(|at| at as u8);
    assert_fails!(ops.fill(&ops.zeros(1)?, long), Error::InvalidArgument(_));
    Ok(())
}

fn unaligned_copies_are_exact_eagerly_and_in_a_graph(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let from = ops.buffer_from(&bytes(5000))?;
    for (to_at, from_at, len) in [
        (0, 0, 4096),
        (4, 8, 100),
        (1, 2, 4099),
        (16, 3, 1),
        (5, 5, 0),
    ] {
        let mut expected = vec![0; 5000];
        expected[to_at..][..len].copy_from_slice(&bytes(5000)[from_at..][..len]);
        let step = || {
            let to = ops.zeros::<u8>(5000)?;
            ops.copy(
                &to.view(to_at..to_at + len)?,
                &from.view(from_at..from_at + len)?,
            )?;
            Ok(to)
        };
        assert_eq!(ops.get(&step()?)?, expected);
        assert_eq!(ops.get(&engine.run(0, step)?)?, expected);
    }
    Ok(())
}

fn a_2d_copy_moves_its_rectangle_and_nothing_else(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let from = ops.buffer_from(&bytes(200))?;
    for (columns, to_pitch, from_pitch) in [(3, 5, 7), (4, 8, 12), (16, 32, 48), (0, 1, 1)] {
        let mut expected = vec![0; 200];
        for row in 0..4 {
            expected[row * to_pitch..][..columns]
                .copy_from_slice(&bytes(200)[row * from_pitch..][..columns]);
        }
        let step = || {
            let to = ops.zeros::<u8>(200)?;
            ops.copy_2d(
                &to,
                &from,
                Rect {
                    rows: 4,
                    columns,
                    to_pitch,
                    from_pitch,
                },
            )?;
            Ok(to)
        };
        assert_eq!(ops.get(&step()?)?, expected);
        assert_eq!(ops.get(&engine.run(0, step)?)?, expected);
    }
    Ok(())
}

fn a_copy_that_overlaps_or_overruns_is_refused(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let (a, b) = (ops.zeros::<u32>(10)?, ops.zeros::<u32>(10)?);
    let rect = |rows, to_pitch| Rect {
        rows,
        columns: 2,
        to_pitch,
        from_pitch: 2,
    };
    assert_fails!(
        ops.copy(&a.view(..5)?, &a.view(4..9)?),
        Error::InvalidArgument(_)
    );
    assert_fails!(ops.copy_2d(&a, &a, rect(2, 2)), Error::InvalidArgument(_));
    assert_fails!(ops.copy_2d(&a, &b, rect(2, 1)), Error::OutOfRange { .. });
    assert_fails!(
        ops.copy_2d(&a, &b, rect(4, 3)),
        Error::LengthMismatch { .. }
    );
    assert_fails!(
        ops.copy_2d(&a, &b, rect(2, usize::MAX)),
        Error::LengthMismatch { .. }
    );
    ops.copy_2d(&a, &b, rect(3, 4))?;
    ops.copy(&a.view(..5)?, &a.view(5..)?)?;
    Ok(())
}

fn kernels_and_copies_reach_pinned_memory(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (input, output) = (device.pinned::<u32>(2)?, device.pinned::<u32>(2)?);
    assert_eq!(input.to_vec()?, [0, 0]);
    engine.capture(0, || ops.copy(&output, &ops.plus(&input, 1)?))?;
    for value in 0..4 {
        input.write(&[value, 2 * value])?;
        engine.replay(0)?;
        input.write(&[99, 99])?;
        assert_eq!(output.to_vec()?, [value + 1, 2 * value + 1]);
    }
    Ok(())
}

fn another_stream_waits_for_a_buffers_first_contents(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let other = device.stream()?;
    // The third `run` hands out memory that the other stream has used before.
    for value in 0..4u32 {
        let make = || ops.buffer_from(&[value]);
        let gate = Gate::close(&ops)?;
        let _earlier = ops.record_event()?;
        let buffer = if value == 0 {
            make()?
        } else {
            engine.run(0, make)?
        };
        let ticket = other.read(&buffer)?;
        gate.assert(!ticket.is_done()?);
        drop(gate);
        assert_eq!(ticket.wait()?, [value]);
    }
    Ok(())
}

fn what_belongs_to_another_device_is_refused(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let stranger = Ops::new(&reopen(device, |_| {})?)?;
    let (own, event) = (ops.word(0)?, stranger.record_event()?);
    assert_fails!(ops.add(&stranger.word(0)?, 1), Error::InvalidArgument(_));
    assert_fails!(stranger.on(&ops).add(&own, 1), Error::InvalidLaunch { .. });
    assert_fails!(ops.wait_event(&event), Error::InvalidArgument(_));
    assert_fails!(
        ops.record_event()?.elapsed_since(&event),
        Error::InvalidArgument(_)
    );
    Ok(())
}

/// A pattern whose period is no power of two.
fn bytes(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8 + 1).collect()
}
