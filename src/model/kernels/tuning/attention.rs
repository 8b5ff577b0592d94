//! Which attention kernel a step takes, and how it shares out the work.

use super::Target;
use super::products::HOPPER_MULTIPROCESSORS;
use crate::model::kernels::attention::{Attention, Scores};
use crate::model::kernels::source::Pipeline;
use crate::model::kernels::structs::Unit;
use crate::model::quant::DType;

const MAX_SPLITS: usize = 64;

/// Whether flash attention's sums take half of a thread's registers or more.
fn is_wide(scores: Scores) -> bool {
    scores.heads.pitch > 128
}

/// Whether they would take all, so that blocks must share a head.
fn is_huge(scores: Scores) -> bool {
    scores.heads.pitch > 256
}

impl Target {
    /// Attention for `rows` rows of different sequences, of up to `context` tokens.
    pub fn decode_attention(
        &self,
        scores: Scores,
        input: DType,
        rows: usize,
        context: usize,
    ) -> Attention {
        let plain = Self::plain_attention(scores, input, rows, context);
        if self.unit == Some(Unit::Mma) && (8..=16).contains(&rows) {
            return Self::few_rows_attention(plain, rows, context);
        }
        let Some(unit) = self.unit.filter(|_| rows >= 64 && !is_huge(scores)) else {
            return plain;
        };
        // One wave has all the queries, and the others only bring keys and values.
        let (threads, keys, stages) = match (unit, is_wide(scores)) {
            (Unit::Mma, false) => (64, 32, 3),
            (Unit::Mma, true) => (64, 32, 2),
            (Unit::Wmma3 | Unit::Wmma4, true) => (128, 16, 1),
            _ => (256, 32, 1),
        };
        Attention {
            block_heads: Self::heads_per_block(scores, 16),
            keys,
            keeps_queries: is_wide(scores) && unit != Unit::Mfma,
            threads,
            query_threads: threads,
            resident: if is_wide(scores) { 1 } else { 2 },
            merges: context > 1024,
            pipeline: Some(Pipeline {
                unit,
                wgmma: false,
                stages,
            }),
            ..plain
        }
    }

    /// Adapts `plain` to 8 or 16 rows on NVIDIA, of which speculation often leaves half as pad rows.
    fn few_rows_attention(plain: Attention, rows: usize, context: usize) -> Attention {
        let scores @ Scores { heads, .. } = plain.scores;
        let mut kernel = Attention {
            sharing_rows: rows,
            ..plain
        };
        if context > 2048 && !is_wide(scores) {
            kernel.block_heads = Self::heads_per_block(scores, 16);
            (kernel.keys, kernel.threads, kernel.query_threads) = (32, 128, 128);
            kernel.pipeline = Some(Pipeline {
                unit: Unit::Mma,
                wgmma: false,
                stages: 3,
            });
        } else if rows == 8 && context <= 1024 && !is_huge(scores) {
            let most_heads = if context <= 512 { 1 } else { 2 };
            (kernel.block_heads, kernel.keys) = (Self::heads_per_block(scores, most_heads), 4);
            // A few small heads have a multiprocessor each, which reads all in less time than a merge takes.
            if kernel.merges && heads.pitch <= 64 && rows * heads.queries <= HOPPER_MULTIPROCESSORS
            {
                (kernel.block_heads, kernel.keys, kernel.threads) = (1, 8, 512);
                (kernel.resident, kernel.merges) = (1, false);
            }
        }
        kernel
    }

    /// Attention for a step that reads prompts.
    pub fn prefill_attention(&self, scores: Scores, input: DType) -> Attention {
        let plain = Attention {
            merges: false,
            ..Self::plain_attention(scores, input, usize::MAX, usize::MAX)
        };
        let Some(unit) = self.unit else {
            return plain;
        };
        let is_small = scores.heads.pitch <= 64;
        let (waves, keys, stages, resident) = match unit {
            Unit::Mma if is_huge(scores) && self.is_hopper => (8, 32, 2, 1),
            Unit::Mma if is_huge(scores) => (2, 16, 2, 1),
            Unit::Wmma3 | Unit::Wmma4 if is_huge(scores) => (2, 16, 1, 1),
            Unit::Mma if is_small => (8, 64, 3, 2),
            Unit::Mma if is_wide(scores) && self.is_hopper => (8, 64, 2, 1),
            Unit::Mma if is_wide(scores) => (4, 32, 2, 1),
            Unit::Wmma3 | Unit::Wmma4 if is_wide(scores) => (4, 16, 1, 1),
            Unit::Mfma if is_wide(scores) => (4, 32, 1, 1),
            Unit::Mma => (4, 64, 2, 2),
            _ => (8, 32, 1, 1),
        };
        let heads = Self::heads_per_block(scores, 16);
        Attention {
            block_heads: heads,
            tokens: 16 * waves / heads,
            keys,
            value_parts: 1 + usize::from(is_huge(scores)),
            // RDNA's copies pass through registers, so more threads share those of a huge head.
            threads: if is_huge(scores) && matches!(unit, Unit::Wmma3 | Unit::Wmma4) {
                256
            } else {
                waves * self.wave
            },
            query_threads: waves * self.wave,
            keeps_queries: self.is_hopper || (is_wide(scores) && unit != Unit::Mfma),
            resident,
            pipeline: Some(Pipeline {
                unit,
                wgmma: self.is_hopper && !is_huge(scores),
                stages,
            }),
            ..plain
        }
    }

    /// The most query heads of one KV head, up to `most`, that share out evenly.
    fn heads_per_block(scores: Scores, most: usize) -> usize {
        let group = scores.heads.queries / scores.heads.kv;
        let heads = (1..=most).rfind(|heads| group.is_multiple_of(*heads));
        heads.unwrap_or(1)
    }

    fn plain_attention(scores: Scores, input: DType, rows: usize, context: usize) -> Attention {
        // With little to read, more blocks beat sharing each key among the heads of its group.
        let (most_heads, keys) = match rows {
            _ if rows.saturating_mul(context) <= 1024 => (1, 4),
            _ if is_huge(scores) => (2, 2),
            1 => (2, 8),
            _ => (4, 2),
        };
        Attention {
            scores,
            rotation: None,
            input,
            block_heads: Self::heads_per_block(scores, most_heads),
            tokens: 1,
            value_parts: 1,
            keys,
            threads: 256,
            query_threads: 0,
            resident: 2,
            merges: context > 256 && rows <= 2 * MAX_SPLITS,
            sharing_rows: 0,
            keeps_queries: false,
            pipeline: None,
        }
    }

    /// Into how many parts to cut a context of up to `context` tokens, to fill the device.
    pub fn context_splits(&self, attention: &Attention, rows: usize, context: usize) -> usize {
        if !attention.merges {
            return 1;
        }
        if attention.pipeline.is_some() && attention.sharing_rows == 0 {
            // The rows fill the device, but one long sequence must not hold up the rest.
            return context.div_ceil(1024).min(8);
        }
        let blocks = rows * attention.scores.heads.queries / attention.block_heads;
        let most = (4 * MAX_SPLITS / rows).min(MAX_SPLITS);
        let filling = (attention.resident * self.compute_units / blocks).clamp(1, most);
        let span = match attention.pipeline {
            Some(_) => attention.keys,
            None => attention.threads / attention.lanes() * attention.keys,
        };
        context.div_ceil(span).min(filling)
    }
}
