//! The engine's own kernels that fill and copy. The one that writes parameters is in the chain's check.

use super::expect_contents;
use crate::{Device, Engine, Rect, Result};

/// Several blocks' worth, and no whole number of their chunks.
const LEN: usize = 5003;

pub(super) fn check(device: &Device) -> Result<()> {
    let engine = Engine::new(device)?;
    let stream = engine.stream();
    let source = Vec::from_iter((0..LEN as u32).map(|it| it.wrapping_mul(2_654_435_761)));
    let (from, to) = (stream.buffer_from(&source)?, stream.zeros::<u32>(LEN)?);
    let mut expected = vec![0; LEN];
    // Each starts once where the widest loads can, and once where they cannot.
    for first in [0, 1] {
        let value = 0x0102_0304 + first as u32;
        stream.fill(&to.view(first..)?, value)?;
        expected[first..].fill(value);
        expect_contents(&engine, "a fill", &to, &expected)?;

        let rect = Rect {
            rows: 4,
            columns: 1100 + first,
            to_pitch: 1200,
            from_pitch: 1240,
        };
        stream.copy_2d(&to.view(first..)?, &from, rect)?;
        for row in 0..rect.rows {
            let line = &source[row * rect.from_pitch..][..rect.columns];
            expected[first + row * rect.to_pitch..][..rect.columns].copy_from_slice(line);
        }
        expect_contents(&engine, "a copy", &to, &expected)?;
    }
    Ok(())
}
