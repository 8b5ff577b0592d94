//! The state of sequences, by group of layers. What is asked of a sequence is asked of every group,
//! and of the snapshots if the model has recurrent state, and the answer is the least.

use std::array::from_fn;

use super::limits::Limits;
use super::pages::{PagePool, PageTable, Prefix, Prefixes};
use super::snapshots::{SnapshotPool, Trail};
use crate::model::kernels::{MOST_GROUPS, NONE, PAGE_TOKENS};

pub(super) struct State {
    pub pools: Vec<PagePool>,
    /// Only with recurrent state, and then even if it has no slots.
    pub snapshots: Option<SnapshotPool>,
}

/// What one sequence holds in each group, and among the snapshots.
pub(super) struct Held {
    pub tables: Vec<PageTable>,
    pub trail: Option<Trail>,
}

/// Of a prompt, in tokens. One that was preempted has grown by its reply.
pub(super) struct Lengths {
    pub submitted: usize,
    pub now: usize,
    /// The first row whose logits are wanted, which must be computed whatever the cache holds.
    pub first_wanted: usize,
}

impl Held {
    /// The positions below this have room.
    pub fn room(&self) -> usize {
        self.tables.iter().map(PageTable::end).min().unwrap_or(0) * PAGE_TOKENS
    }

    pub fn pages_of(&self, position: usize) -> [u32; MOST_GROUPS] {
        from_fn(|group| (self.tables.get(group)).map_or(0, |it| it.page(position / PAGE_TOKENS)))
    }

    /// Those that it holds of the whole pages before `position`.
    pub fn pages_before(&self, position: usize) -> [Vec<u32>; MOST_GROUPS] {
        let pages = |it: &PageTable| {
            (it.first..position / PAGE_TOKENS)
                .map(|at| it.page(at))
                .collect()
        };
        from_fn(|group| self.tables.get(group).map(pages).unwrap_or_default())
    }
}

impl State {
    pub fn new(limits: &Limits) -> Self {
        let pool = |pool| PagePool::new(pool, limits.step_tokens);
        Self {
            pools: limits.pools.iter().copied().map(pool).collect(),
            snapshots: (limits.slot_bytes > 0).then(|| SnapshotPool::new(limits)),
        }
    }

    pub fn held_pages(&self) -> usize {
        self.pools.iter().map(PagePool::held).sum()
    }

    /// Room for a prompt, and how many of its tokens are in the cache already. It
    /// leaves a page for each of the `others` that may need one to reach its length.
    pub fn admit<'a>(
        &mut self,
        prefixes: &Prefixes,
        lengths: Lengths,
        others: impl Iterator<Item = (&'a Held, usize)> + Clone,
    ) -> Option<(Held, usize)> {
        let tokens = lengths.now;
        let cached = self.cached(&prefixes.all()[..lengths.first_wanted / PAGE_TOKENS]);
        let mut found = cached;
        while let Some(snapshots) = &self.snapshots
            && let fewer = snapshots.reusable(found)
            && fewer < found.len()
        {
            found = self.cached(&found[..fewer]);
        }
        for (group, pool) in self.pools.iter().enumerate() {
            let growing =
                (others.clone()).filter(|(held, end)| pool.may_grow(&held.tables[group], *end));
            if !pool.can_open(found, tokens, growing.count()) {
                return None;
            }
        }
        let tables = self.pools.iter_mut().map(|pool| pool.open(found, tokens));
        let held = Held {
            tables: tables.collect(),
            trail: (self.snapshots.as_mut())
                .map(|it| it.open(found, cached.len(), lengths.submitted)),
        };
        Some((held, found.len() * PAGE_TOKENS))
    }

    /// The slot that gets a snapshot after the row at `position`, or [`NONE`].
    pub fn snapshot(&mut self, held: &mut Held, prefixes: &Prefixes, position: usize) -> u32 {
        let both = self.snapshots.as_mut().zip(held.trail.as_mut());
        both.and_then(|(pool, trail)| pool.take(trail, prefixes, position))
            .unwrap_or(NONE)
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
        if let (Some(pool), Some(trail)) = (&mut self.snapshots, &mut held.trail) {
            pool.publish(trail, prefixes);
        }
    }

    pub fn release(&mut self, mut held: Held) {
        self.each(&mut held, PagePool::close);
        if let (Some(pool), Some(trail)) = (&mut self.snapshots, held.trail) {
            pool.close(trail);
        }
    }

    /// The longest start of `prefixes` that every group has the pages for. A window that has the end
    /// of one prefix need not have that of a shorter one, so the groups are asked until they agree.
    fn cached<'a>(&self, mut prefixes: &'a [Prefix]) -> &'a [Prefix] {
        while let Some(fewer) =
            (self.pools.iter().map(|it| it.reusable(prefixes))).find(|&it| it < prefixes.len())
        {
            prefixes = &prefixes[..fewer];
        }
        prefixes
    }

    fn each(&mut self, held: &mut Held, work: impl Fn(&mut PagePool, &mut PageTable)) {
        (self.pools.iter_mut().zip(&mut held.tables)).for_each(|(pool, table)| work(pool, table));
    }
}
