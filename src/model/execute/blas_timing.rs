//! Times a model's large products by BLAS and by the decoder's own kernel.
//!
//! It runs the model's own launches, before any step. The inputs are zeros, and so are the results,
//! so the scratch is left as it was.

mod choice;
#[cfg(test)]
mod tests;

use std::time::Duration;

use bytemuck::Zeroable;

use self::choice::{Timing, choose};
use super::model::Model;
use super::state::State;
use crate::model::kernels::Row;
use crate::model::layers::{Contest, Launch, Share};
use crate::{Engine, EngineOptions, Result, Stream};

/// A product that takes this long is timed well enough by one run.
const LONG: Duration = Duration::from_millis(4);
/// A shorter one is run for up to so many layers in a row, so that its weights leave the cache.
const MOST_LAYERS: usize = 16;
/// The fastest of these counts. A card that was idle is slow at first.
const ROUNDS: usize = 3;

impl Model {
    /// Leaves BLAS only the products that it makes faster, and drops it if there are none.
    pub(super) fn keep_faster_products(
        &mut self,
        stream: &Stream,
        state: &State,
        share: &Share,
    ) -> Result<()> {
        let Some(blas) = &self.blas else {
            return Ok(());
        };
        let contests = self.plan.contests();
        let shapes = Vec::from_iter(contests.iter().map(|Contest { gemm, kernel, .. }| {
            let question = format!("{gemm:?} in {:?}, or by {}", kernel.grid, blas.identity);
            let program = (self.plan.resources.catalog.spec(*kernel)).program(share.needs.sizes);
            (*gemm, stream.device().memo(&question, &[program]))
        }));
        let faster = choose(&shapes, |at| self.time(stream, state, &contests[at]))?;
        self.plan.limit_blas_to(share, &faster);
        self.blas.take_if(|_| self.plan.blas_parts.is_empty());
        Ok(())
    }

    fn time(&self, stream: &Stream, state: &State, contest: &Contest) -> Result<Timing> {
        let rows = self.buffer(&contest.rows).cast::<Row>()?;
        let rows = rows.view(..contest.gemm.rows)?;
        let set_lengths = |length| {
            let row = Row {
                length,
                ..Row::zeroed()
            };
            stream.write(&rows, &vec![row; rows.len()])
        };
        set_lengths(1)?;
        let timing = self.time_live_rows(stream, state, [&contest.own, &contest.blas]);
        set_lengths(0).and(timing)
    }

    /// Steps are graphs, so these are too: a library's time on the host must not count.
    fn time_live_rows(
        &self,
        stream: &Stream,
        state: &State,
        sides: [&[Vec<Launch>]; 2],
    ) -> Result<Timing> {
        let engine = Engine::with_options(stream, &EngineOptions::default())?;
        let issue = |side: usize, layers: usize| {
            let mut launches = sides[side][..layers].iter().flatten();
            launches.try_for_each(|it| self.launch(stream, None, state, it))
        };
        // The time of one product on each side, at the best of some rounds.
        let best_of = |rounds: usize, layers: usize| -> Result<[Duration; 2]> {
            (0..2).try_for_each(|side| engine.capture(side, || issue(side, layers)))?;
            let mut best = [Duration::MAX; 2];
            for side in [0, 1].repeat(rounds) {
                let start = stream.record_event()?;
                engine.replay(side)?;
                let time = stream.record_event()?.elapsed_since(&start)?;
                best[side] = best[side].min(time / layers as u32);
            }
            Ok(best)
        };

        // A library sets itself up at its first call of a shape, which a capture forbids.
        (0..2).try_for_each(|side| issue(side, 1))?;
        let [mut own, mut blas] = best_of(1, 1)?;
        let mut cost = 2 * (own + blas);
        if own.min(blas) < LONG {
            let fitting = LONG.div_duration_f32(own.max(blas)) as usize;
            let layers = fitting.clamp(1, sides[0].len().min(MOST_LAYERS));
            [own, blas] = best_of(ROUNDS, layers)?;
            cost += (ROUNDS * layers) as u32 * (own + blas);
        }
        Ok(Timing { own, blas, cost })
    }
}
