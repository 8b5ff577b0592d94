//! The limits that follow from a decoder's settings, its model and the free memory.

use std::fmt::Display;

use super::options::{DecoderOptions, ORIGIN};
use super::slots::{Budget, Slots};
use super::speculation::Drafting;
use crate::Backend;
use crate::model::error::Result;
use crate::model::kernels::PAGE_TOKENS;
use crate::model::layers::{DECODE_LADDER, Group, PREFILL_LADDER};
use crate::model::request::{Request, require};

/// A place in the KV cache is a `u32`.
const MOST_PAGES: usize = u32::MAX as usize / PAGE_TOKENS;
const MOST_STEP_TOKENS: usize = PREFILL_LADDER[PREFILL_LADDER.len() - 1];
pub(crate) const MOST_BATCH: usize = DECODE_LADDER[DECODE_LADDER.len() - 1];
/// Recurrent state leaves pages for a sequence of this length, unless a context is asked for.
const LONG_CONTEXT: usize = 32 << 10;
/// How many steps are queued on the device at a time.
pub(crate) const STEPS_IN_FLIGHT: usize = 2;

/// What no step and no sequence of a decoder exceeds.
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub batch: usize,
    /// Every pool holds one sequence of this length at least.
    pub context: usize,
    /// One for each group of layers.
    pub pools: Vec<Pool>,
    /// The recurrent state of a sequence, if the model has any. There is a slot of it for each of the
    /// `batch`, and after those one for each of the `snapshots`.
    pub slot_bytes: usize,
    pub snapshots: usize,
    /// At least `batch`.
    pub step_tokens: usize,
    pub drafting: Drafting,
}

/// The pages of a group of layers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pool {
    pub pages: usize,
    pub page_bytes: usize,
    /// How many positions a row attends to, and the most pages that a sequence holds as it decodes.
    /// Both are `usize::MAX` without a window.
    pub window: usize,
    pub window_pages: usize,
}

impl Pool {
    /// With no pages yet.
    pub fn new(group: &Group) -> Self {
        // The window before a page, that page, and one that the queued steps may open.
        let span = |window: usize| (window - 1).div_ceil(PAGE_TOKENS) + 2;
        Self {
            pages: 0,
            page_bytes: PAGE_TOKENS * group.token_bytes,
            window: group.window.unwrap_or(usize::MAX),
            window_pages: group.window.map_or(usize::MAX, span),
        }
    }

    /// The longest sequence that it holds.
    pub fn context(&self) -> usize {
        match self.pages >= self.window_pages {
            true => usize::MAX,
            false => self.pages * PAGE_TOKENS,
        }
    }
}

/// Shares `bytes` out. Each pool gets as many pages as the others, except that one with a window
/// leaves to the rest what `needs` says that it cannot use, and what is over half of the bytes.
fn divide(pools: &mut [Pool], bytes: usize, needs: impl Fn(&Pool) -> [usize; 2]) {
    let even = bytes / pools.iter().map(|it| it.page_bytes).sum::<usize>();
    pools.iter_mut().for_each(|pool| pool.pages = even);
    let Some(full) = pools.iter().position(|it| it.window == usize::MAX) else {
        return;
    };
    let mut left = bytes;
    for pool in pools.iter_mut().filter(|it| it.window < usize::MAX) {
        let [one, all] = needs(pool);
        pool.pages = (bytes / 2 / pool.page_bytes).clamp(one, all).min(even);
        left -= pool.pages * pool.page_bytes;
    }
    pools[full].pages = left / pools[full].page_bytes;
}

impl Limits {
    /// The model has `groups` and `slot_bytes` of recurrent state, and allows `model_context`. Its
    /// weights leave `room_bytes`.
    pub fn new(
        options: &DecoderOptions,
        groups: &[Group],
        slot_bytes: usize,
        model_context: usize,
        room_bytes: usize,
        backend: Backend,
    ) -> Result<Self> {
        let count = |key, value: usize, most: usize| {
            let expected = format_args!("a number from 1 to {most}");
            require((1..=most).contains(&value), ORIGIN, key, value, expected).map(|()| value)
        };
        let usual_step = if backend == Backend::Cpu { 128 } else { 2048 };
        let step_tokens = options.max_step_tokens.unwrap_or(usual_step);
        let step_tokens = count("max_step_tokens", step_tokens, MOST_STEP_TOKENS)?;
        let batch = count("max_batch", options.max_batch, MOST_BATCH)?;
        let context = count("max_context_tokens", options.max_context_tokens, usize::MAX)?;
        count("max_graphs", options.max_graphs, usize::MAX)?;

        let context = context.min(model_context);
        let mut pools = Vec::from_iter(groups.iter().map(Pool::new));
        let page_bytes: usize = pools.iter().map(|it| it.page_bytes).sum();
        let budget = options.budget(page_bytes, slot_bytes, room_bytes)?;
        // The pages for `count` sequences of a `batch`, with a chunk of a prompt in flight.
        let pages = |pool: &Pool, count: usize, batch: usize, context: usize| {
            let whole = context.div_ceil(PAGE_TOKENS);
            let chunk = step_tokens.max(2 * batch).div_ceil(PAGE_TOKENS);
            (count * whole).min(count * pool.window_pages.min(whole) + chunk)
        };
        let slots = match budget {
            Some(bytes) if slot_bytes > 0 => {
                let bytes_for = |batch, context| {
                    let sized = |it: &Pool| Pool {
                        pages: pages(it, batch, batch, context),
                        ..*it
                    };
                    Self::bytes_of(&Vec::from_iter(pools.iter().map(sized)))
                };
                let is_asked = options.max_context_tokens <= model_context;
                let long = if is_asked { context } else { LONG_CONTEXT };
                let budget = Budget {
                    bytes,
                    page_bytes,
                    slot_bytes,
                    long_bytes: bytes_for(1, long.min(context)),
                };
                Slots::within(&budget, batch, |batch| bytes_for(batch, context))
            }
            _ => Slots::without_budget(batch, slot_bytes),
        };
        let batch = slots.batch;
        let needs = |pool: &Pool| [1, batch].map(|count| pages(pool, count, batch, context));
        pools.iter_mut().for_each(|it| it.pages = needs(it)[1]);
        if let Some(bytes) = budget.map(|it| it.saturating_sub(slots.bytes(slot_bytes))) {
            if options.kv_cache_bytes.is_some() {
                divide(&mut pools, bytes, needs);
            } else if bytes < Self::bytes_of(&pools) {
                divide(&mut pools, bytes, needs);
                (pools.iter_mut()).for_each(|it| it.pages = it.pages.clamp(1, needs(it)[1]));
            }
        }
        (pools.iter_mut()).for_each(|it| it.pages = it.pages.min(MOST_PAGES));
        let context = pools.iter().map(Pool::context).fold(context, usize::min);
        Ok(Self {
            batch,
            context,
            pools,
            slot_bytes,
            snapshots: slots.snapshots,
            step_tokens: step_tokens.max(2 * batch).min(batch * context),
            drafting: Drafting::default(),
        })
    }

    /// The size of the pages and the slots together.
    pub fn cache_bytes(&self) -> usize {
        let state_bytes = (self.batch + self.snapshots).saturating_mul(self.slot_bytes);
        Self::bytes_of(&self.pools).saturating_add(state_bytes)
    }

    fn bytes_of(pools: &[Pool]) -> usize {
        let each = pools
            .iter()
            .map(|it| it.pages.saturating_mul(it.page_bytes));
        each.fold(0, usize::saturating_add)
    }

    /// Cuts the steps to the largest rung of at most `rows`, but not below what the batch needs.
    pub fn with_room_for(mut self, rows: usize) -> Self {
        let rung = PREFILL_LADDER.into_iter().rfind(|rung| *rung <= rows);
        let most = rung.unwrap_or(PREFILL_LADDER[0]).max(2 * self.batch);
        self.step_tokens = self.step_tokens.min(most);
        self
    }

    /// Refuses a prompt that leaves no room for a token, naming the option to raise.
    pub fn check_prompt(&self, request: &Request, options: &DecoderOptions) -> Result<()> {
        let tokens = request.prompt.len();
        let (key, value): (_, &dyn Display) =
            match (&options.kv_cache_bytes, &options.max_kv_cache_share) {
                (Some(bytes), _) if tokens < options.max_context_tokens => {
                    ("kv_cache_bytes", bytes)
                }
                (_, Some(share)) if tokens < options.max_context_tokens => {
                    ("max_kv_cache_share", share)
                }
                _ => ("max_context_tokens", &options.max_context_tokens),
            };
        let expected = format_args!(
            "enough for the prompt's {tokens} tokens and a reply, since the context holds {} in all",
            self.context
        );
        require(tokens < self.context, ORIGIN, key, value, expected)
    }
}

#[cfg(test)]
mod tests;
