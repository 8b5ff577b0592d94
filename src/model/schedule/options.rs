//! A decoder's settings.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::speculation::Speculation;
use crate::model::error::Result;
use crate::model::kernels::PAGE_TOKENS;
use crate::model::request::require;

pub(crate) const ORIGIN: &str = "the `DecoderOptions`";

/// Settings for [`Decoder::new`](crate::model::Decoder::new). Start from `default()` and change fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DecoderOptions {
    /// How many sequences decode together: 1, the default, to 256. With recurrent state, it is cut
    /// if the cache's size is given and is short: see
    /// [`Decoder::max_batch`](crate::model::Decoder::max_batch).
    pub max_batch: usize,
    /// The most tokens in a sequence's prompt and output. It is cut to what the model allows and the
    /// KV cache holds. The default is 2,048.
    pub max_context_tokens: usize,
    /// The size of the KV cache, which all sequences share. The default, `None`, holds `max_batch`
    /// whole contexts. With less, requests take turns; more keeps more prefixes for reuse.
    ///
    /// A model's recurrent state comes out of it too: a slot for each of the batch, and snapshots for
    /// reusing prefixes. There are 4 of those by default, and up to `2 * max_batch + 2` within this
    /// size or the share below.
    pub kv_cache_bytes: Option<usize>,
    /// Keeps that default within a share of the memory that the weights leave free: above 0, and at
    /// most 1. The default, `None`, cuts nothing.
    pub max_kv_cache_share: Option<f64>,
    /// The most tokens in a step that reads prompts, up to 4,096. Fewer make prompts slower and hold
    /// up running requests less. It is cut if device memory is short, and raised to twice
    /// `max_batch`. The default, `None`, is 2,048 on a GPU and 128 on the CPU.
    pub max_step_tokens: Option<usize>,
    /// Whether large products may go to cuBLAS or rocBLAS, if that is installed. On by default.
    pub blas: bool,
    /// How many graphs to keep. The default is 64.
    pub max_graphs: usize,
    /// Where drafts come from. The default is [`Speculation::Auto`]. A split model makes none.
    pub speculate: Speculation,
    /// How many tokens a round drafts for a sequence, from 1 to 15, or with `Auto` the most. A large
    /// batch or the context's end cuts it. The default, `None`, is 7 for n-grams and 3 for the others.
    pub draft_tokens: Option<usize>,
    /// For timing only, since **the tokens are then wrong**: makes rounds yield this many tokens on
    /// average, whatever was drafted. From 1 to one more than the drafts. The default is `None`.
    pub synthetic_acceptance: Option<f32>,
}

impl Default for DecoderOptions {
    fn default() -> Self {
        Self {
            max_batch: 1,
            max_context_tokens: 2048,
            kv_cache_bytes: None,
            max_kv_cache_share: None,
            max_step_tokens: None,
            blas: true,
            max_graphs: 64,
            speculate: Speculation::default(),
            draft_tokens: None,
            synthetic_acceptance: None,
        }
    }
}

impl DecoderOptions {
    /// The most that the cache may take, if that is given. It needs a page of each group, which take
    /// `page_bytes` together, and a slot.
    pub(super) fn budget(
        &self,
        page_bytes: usize,
        slot_bytes: usize,
        room_bytes: usize,
    ) -> Result<Option<usize>> {
        let least = page_bytes + slot_bytes;
        let state = if slot_bytes > 0 {
            " and one sequence's recurrent state"
        } else {
            ""
        };
        let mut budget = None;
        if let Some(share) = self.max_kv_cache_share {
            let check = |holds, expected: &dyn Display| {
                require(holds, ORIGIN, "max_kv_cache_share", share, expected)
            };
            check(
                share > 0.0 && share <= 1.0,
                &"a number above 0 and at most 1",
            )?;
            let bytes = (room_bytes as f64 * share) as usize;
            // If no share would do, it is the model that is too large.
            if slot_bytes > 0 && self.kv_cache_bytes.is_none() && least <= room_bytes {
                let expected = format_args!(
                    "enough for {least} of the {room_bytes} free bytes, which hold {PAGE_TOKENS} \
                     tokens{state}"
                );
                check(bytes >= least, &expected)?;
            }
            budget = Some(bytes);
        }
        if let Some(bytes) = self.kv_cache_bytes {
            let expected =
                format_args!("at least {least}, which holds {PAGE_TOKENS} tokens{state}");
            require(bytes >= least, ORIGIN, "kv_cache_bytes", bytes, expected)?;
        }
        Ok(self.kv_cache_bytes.or(budget))
    }
}
