//! The state of sequences, by group of layers. What is asked of a sequence is asked of every group,
//! and the answer is the least.

use std::array::from_fn;

use super::options::Limits;
use super::pages::{PagePool, PageTable, Prefixes};
use crate::model::kernels::{MOST_GROUPS, PAGE_TOKENS};

pub(super) struct State(pub Vec<PagePool>);

/// What one sequence holds in each group.
pub(super) struct Held(pub Vec<PageTable>);

impl Held {
    /// The positions below this have room.
    pub fn room(&self) -> usize {
        self.0.iter().map(PageTable::end).min().unwrap_or(0) * PAGE_TOKENS
    }

    pub fn pages_of(&self, position: usize) -> [u32; MOST_GROUPS] {
        from_fn(|group| (self.0.get(group)).map_or(0, |it| it.page(position / PAGE_TOKENS)))
    }

    /// Those that it holds of the whole pages before `position`.
    pub fn pages_before(&self, position: usize) -> [Vec<u32>; MOST_GROUPS] {
        let pages = |it: &PageTable| {
            (it.first..position / PAGE_TOKENS)
                .map(|at| it.page(at))
                .collect()
        };
        from_fn(|group| self.0.get(group).map(pages).unwrap_or_default())
    }
}

impl State {
    pub fn new(limits: &Limits) -> Self {
        let pool = |pool| PagePool::new(pool, limits.step_tokens);
        Self(limits.pools.iter().copied().map(pool).collect())
    }

    pub fn held_pages(&self) -> usize {
        self.0.iter().map(PagePool::held).sum()
    }

    /// Room for a prompt of so many `tokens`, and how many of those are in the cache already. It
    /// leaves a page for each of the `others` that may need one to reach its length.
    pub fn admit<'a>(
        &mut self,
        prefixes: &Prefixes,
        tokens: usize,
        others: impl Iterator<Item = (&'a Held, usize)> + Clone,
    ) -> Option<(Held, usize)> {
        // The last token is always computed, for its logits. A window that has the end of one prefix
        // need not have that of a shorter one, so the groups are asked until they agree.
        let mut found = prefixes.first((tokens - 1) / PAGE_TOKENS);
        while let Some(fewer) =
            (self.0.iter().map(|it| it.reusable(found))).find(|&it| it < found.len())
        {
            found = &found[..fewer];
        }
        for (group, pool) in self.0.iter().enumerate() {
            let growing =
                (others.clone()).filter(|(held, end)| pool.may_grow(&held.0[group], *end));
            if !pool.can_open(found, tokens, growing.count()) {
                return None;
            }
        }
        let tables = self.0.iter_mut().map(|pool| pool.open(found, tokens));
        Some((Held(tables.collect()), found.len() * PAGE_TOKENS))
    }

    /// Makes room for up to so many `tokens`, as far as there is any.
    pub fn grow(&mut self, held: &mut Held, tokens: usize) {
        self.each(held, |pool, table| pool.grow(table, tokens));
    }

    /// Lets go of what no row from `position` on will attend to.
    pub fn slide(&mut self, held: &mut Held, position: usize) {
        self.each(held, |pool, table| pool.slide(table, position));
    }

    /// Offers to others what `prefixes` name. That must be in the cache.
    pub fn publish(&mut self, held: &mut Held, prefixes: &Prefixes) {
        self.each(held, |pool, table| pool.publish(table, prefixes));
    }

    pub fn release(&mut self, mut held: Held) {
        self.each(&mut held, PagePool::close);
    }

    fn each(&mut self, held: &mut Held, work: impl Fn(&mut PagePool, &mut PageTable)) {
        (self.0.iter_mut().zip(&mut held.0)).for_each(|(pool, table)| work(pool, table));
    }
}
