//! Copies of sequences' recurrent state: where they are taken, and which are kept.
//!
//! That state cannot be cut back to a prefix as pages can, so a sequence can go on only from where a
//! snapshot was taken, which is at the end of a page. A snapshot is published as pages are. Until
//! then it is its writer's, and it is dropped if that ends or is preempted first.
//!
//! Nobody holds a published snapshot. An admission copies it before its step, so that very step may
//! overwrite it.

use super::limits::Limits;
use super::pages::{Prefix, Prefixes};
use crate::model::kernels::PAGE_TOKENS;

/// How much of a prompt's end a chat template may rewrite in the next turn.
const REWRITTEN_TOKENS: usize = 16;
/// Replies evict other kinds only to get one slot in so many.
const SLOTS_PER_REPLY: usize = 3;

/// Why a snapshot is kept, from the least reason to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// A longer prompt has gone on from it, and takes its own.
    Passed,
    /// The furthest that a sequence has come past its prompt's snapshot.
    Reply,
    /// Where a chat's next turn goes on from, whatever becomes of the reply.
    Prompt,
    /// Where prompts part, as after a shared system prompt.
    Branch,
}

#[derive(Clone, Copy)]
struct Snapshot {
    kind: Kind,
    /// How many the state has seen.
    pages: usize,
    /// A decode row's is not known until its token has arrived.
    prefix: Option<Prefix>,
    is_published: bool,
    last_used: u64,
}

impl Snapshot {
    fn is_along(&self, prefixes: &[Prefix]) -> bool {
        self.is_published && self.prefix.as_ref() == prefixes.get(self.pages - 1)
    }
}

/// A sequence's snapshots. Places are counts of pages, and 0 is nowhere.
pub(super) struct Trail {
    /// The slot that its state starts as.
    pub start: Option<u32>,
    branch: usize,
    prompt_end: usize,
    /// Its published [`Kind::Reply`], which the next replaces.
    reply: Option<Prefix>,
    /// Those that its rows write, in order, until they are published.
    writing: Vec<usize>,
}

pub(super) struct SnapshotPool {
    /// The device's number for the first.
    first_slot: usize,
    slots: Vec<Option<Snapshot>>,
    clock: u64,
}

impl SnapshotPool {
    pub fn new(limits: &Limits) -> Self {
        Self {
            first_slot: limits.batch,
            slots: vec![None; limits.snapshots],
            clock: 0,
        }
    }

    /// The longest start of `prefixes`, in pages, that a sequence can go on from.
    pub fn reusable(&self, prefixes: &[Prefix]) -> usize {
        let along = (self.slots.iter().flatten()).filter(|it| it.is_along(prefixes));
        along.map(|it| it.pages).max().unwrap_or(0)
    }

    /// Starts a sequence from the prefixes that were `found`. The KV cache had its first
    /// `cached_pages`, and it was submitted with `prompt_tokens`.
    pub fn open(&mut self, found: &[Prefix], cached_pages: usize, prompt_tokens: usize) -> Trail {
        let prompt_end = prompt_tokens.saturating_sub(REWRITTEN_TOKENS) / PAGE_TOKENS;
        let branch = cached_pages.min(prompt_end);
        let mut trail = Trail {
            start: None,
            // A chat's last turn may have left a page past its snapshot, which is no branch.
            branch: if branch > found.len() + 1 { branch } else { 0 },
            prompt_end,
            reply: None,
            writing: Vec::new(),
        };
        self.clock += 1;
        for (number, slot) in (self.first_slot as u32..).zip(&mut self.slots) {
            let Some(snapshot) = slot.as_mut().filter(|it| it.is_along(found)) else {
                continue;
            };
            let is_start = snapshot.pages == found.len();
            if is_start {
                trail.start = Some(number);
            }
            if is_start || snapshot.pages == prompt_end {
                snapshot.last_used = self.clock;
            }
            snapshot.kind = match snapshot.kind {
                Kind::Branch => Kind::Branch,
                Kind::Passed if is_start => Kind::Branch,
                _ if found.len() < prompt_end => Kind::Passed,
                _ if is_start && found.len() * PAGE_TOKENS < prompt_tokens => Kind::Prompt,
                kind => kind,
            };
            if is_start && snapshot.kind == Kind::Reply {
                trail.reply = snapshot.prefix;
            }
        }
        trail
    }

    /// The slot for the state after the row at `position`, if that is worth one and there is one.
    /// `prefixes` have the sequence's tokens as far as they have arrived.
    pub fn take(&mut self, trail: &mut Trail, prefixes: &Prefixes, position: usize) -> Option<u32> {
        if !(position + 1).is_multiple_of(PAGE_TOKENS) {
            return None;
        }
        let (pages, known) = ((position + 1) / PAGE_TOKENS, prefixes.all());
        let kind = match pages {
            _ if pages == trail.branch => Kind::Branch,
            _ if pages == trail.prompt_end => Kind::Prompt,
            _ if pages >= known.len() => Kind::Reply,
            _ => return None,
        };
        let prefix = known.get(pages - 1).copied();
        if prefix.is_some_and(|it| self.renew(it, kind)) {
            return None;
        }
        let index = self.victim(trail, kind)?;
        self.slots[index] = Some(Snapshot {
            kind,
            pages,
            prefix,
            is_published: false,
            last_used: 0,
        });
        trail.writing.push(index);
        Some((self.first_slot + index) as u32)
    }

    /// Offers to others the sequence's snapshots that `prefixes` reach. Those must be sound.
    pub fn publish(&mut self, trail: &mut Trail, prefixes: &Prefixes) {
        while let Some(&index) = trail.writing.first()
            && let Some(snapshot) = self.slots[index]
            && let Some(&prefix) = prefixes.all().get(snapshot.pages - 1)
        {
            trail.writing.remove(0);
            self.slots[index] = None;
            if snapshot.kind == Kind::Reply {
                if let Some(older) = self.reply_of(trail) {
                    self.slots[older] = None;
                }
                trail.reply = Some(prefix);
            }
            if !self.renew(prefix, snapshot.kind) {
                self.slots[index] = Some(Snapshot {
                    prefix: Some(prefix),
                    is_published: true,
                    last_used: self.clock,
                    ..snapshot
                });
            }
        }
    }

    /// Drops what a sequence has not published. A queued step may still write there, but it does so
    /// before the next owner's.
    pub fn close(&mut self, trail: Trail) {
        (trail.writing.into_iter()).for_each(|index| self.slots[index] = None);
    }

    /// Whether `prefix` has a snapshot, or will. That then counts as a new one of `kind`.
    fn renew(&mut self, prefix: Prefix, kind: Kind) -> bool {
        self.clock += 1;
        let same = (self.slots.iter_mut().flatten()).find(|it| it.prefix == Some(prefix));
        same.map(|it| (it.kind, it.last_used) = (it.kind.max(kind), self.clock))
            .is_some()
    }

    fn reply_of(&self, trail: &Trail) -> Option<usize> {
        self.oldest(|it| it.kind == Kind::Reply && it.prefix == trail.reply)
    }

    /// The slot that costs least to overwrite with a snapshot of `kind`.
    fn victim(&self, trail: &Trail, kind: Kind) -> Option<usize> {
        let taken = || self.slots.iter().flatten();
        let writing = taken().filter(|it| !it.is_published).count();
        // The last is left for the prompt's end.
        if kind == Kind::Branch
            && trail.branch < trail.prompt_end
            && writing + 1 >= self.slots.len()
        {
            return None;
        }
        let unwanted = (self.slots.iter().position(Option::is_none))
            .or_else(|| self.oldest(|it| it.kind == Kind::Passed));
        let replies = taken().filter(|it| it.kind == Kind::Reply).count();
        let share = self.slots.len() / SLOTS_PER_REPLY;
        let reply = || self.oldest(|it| it.kind == Kind::Reply);
        let other = || self.oldest(|it| it.kind > Kind::Reply);
        unwanted.or_else(|| match kind {
            Kind::Reply if replies < share => self.reply_of(trail).or_else(other),
            Kind::Reply => self.reply_of(trail).or_else(reply),
            _ if replies > share => reply().or_else(other),
            _ => other().or_else(reply),
        })
    }

    /// The least recently used of the published snapshots that match.
    fn oldest(&self, matches: impl Fn(&Snapshot) -> bool) -> Option<usize> {
        let ages = self.slots.iter().enumerate().filter_map(|(index, slot)| {
            let snapshot = slot.as_ref().filter(|it| it.is_published && matches(it))?;
            Some((snapshot.last_used, index))
        });
        ages.min().map(|(_, index)| index)
    }

    /// Checks that each unpublished snapshot has one writer among `trails`, and no other has any.
    #[cfg(test)]
    pub fn audit<'a>(&self, trails: impl Iterator<Item = &'a Trail>) {
        let mut writing = Vec::from_iter(trails.flat_map(|it| it.writing.clone()));
        writing.sort_unstable();
        let is_unpublished = |at: &usize| self.slots[*at].is_some_and(|it| !it.is_published);
        let unpublished = (0..self.slots.len()).filter(is_unpublished);
        assert_eq!(writing, Vec::from_iter(unpublished));
    }
}
