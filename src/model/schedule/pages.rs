//! Who holds each page of a group's KV cache, and which pages can be found again by their tokens.
//!
//! A full page is *published* under the prefix that it ends. It is never written again, so any number
//! of sequences may hold it. Once none does it is *idle*: still there to be found, until it is the
//! least recently used and its room is needed.
//!
//! In a group with a window, a sequence holds only the pages that it will still attend to.

use std::collections::{BTreeMap, HashMap, VecDeque};

use sha2::{Digest, Sha256};

use super::limits::Pool;
use crate::model::kernels::PAGE_TOKENS;

/// A hash of a request's salt and of its tokens up to the end of a page. So a page is found only
/// under the salt that wrote it.
pub(super) type Prefix = [u8; 32];

/// A sequence's salt, and then the prefix that each of its whole pages ends.
pub(super) struct Prefixes(Vec<Prefix>);

impl Prefixes {
    pub fn new(salt: [u8; 32]) -> Self {
        // Hashed, so that no salt can stand for another request's tokens.
        Self(vec![Sha256::digest(salt).into()])
    }

    /// Takes in the pages that `tokens`, which are all so far, have filled since.
    pub fn extend(&mut self, tokens: &[u32]) {
        for page in &tokens.as_chunks::<PAGE_TOKENS>().0[self.0.len() - 1..] {
            let before = Sha256::new_with_prefix(self.0[self.0.len() - 1]);
            (self.0).push(
                before
                    .chain_update(bytemuck::bytes_of(page))
                    .finalize()
                    .into(),
            );
        }
    }

    pub fn all(&self) -> &[Prefix] {
        &self.0[1..]
    }
}

#[derive(Default)]
struct Page {
    holders: usize,
    published_as: Option<Prefix>,
    /// Its key in `idle`, while it is there.
    idle_since: u64,
}

/// A sequence's pages, in order. An *entry* is a place among all of them, held or not.
pub(super) struct PageTable {
    /// The entry of the first that it holds.
    pub first: usize,
    pages: VecDeque<u32>,
    /// The entries below this were found, or have been offered to others.
    known: usize,
}

impl PageTable {
    pub fn page(&self, entry: usize) -> u32 {
        self.pages[entry - self.first]
    }

    pub fn end(&self) -> usize {
        self.first + self.pages.len()
    }
}

pub(super) struct PagePool {
    limits: Pool,
    /// The most pages that a sequence holds, which is during its prefill.
    most_held: usize,
    /// Those that have ever been used.
    pages: Vec<Page>,
    free: Vec<u32>,
    idle: BTreeMap<u64, u32>,
    published: HashMap<Prefix, u32>,
    /// Gives idle pages their order.
    clock: u64,
}

impl PagePool {
    pub fn new(limits: Pool, step_tokens: usize) -> Self {
        let chunk = step_tokens.div_ceil(PAGE_TOKENS);
        Self {
            limits,
            most_held: limits.pages.min(limits.window_pages.saturating_add(chunk)),
            pages: Vec::new(),
            free: Vec::new(),
            idle: BTreeMap::new(),
            published: HashMap::new(),
            clock: 0,
        }
    }

    /// The pages that some sequence holds.
    pub fn held(&self) -> usize {
        self.pages.len() - self.free.len() - self.idle.len()
    }

    /// The longest start of `prefixes`, in pages, that a sequence can go on from.
    pub fn reusable(&self, prefixes: &[Prefix]) -> usize {
        let (mut longest, mut after_gap) = (0, 0);
        for (end, prefix) in (1..).zip(prefixes) {
            if !self.published.contains_key(prefix) {
                after_gap = end;
            } else if after_gap <= self.first_entry(end) {
                longest = end;
            }
        }
        longest
    }

    /// Whether a table may yet need a page more than it has, to reach so many `tokens`.
    pub fn may_grow(&self, table: &PageTable, tokens: usize) -> bool {
        table.end() * PAGE_TOKENS < tokens && table.pages.len() < self.limits.window_pages
    }

    /// Whether [`open`](Self::open) would leave `spare` pages.
    pub fn can_open(&self, found: &[Prefix], tokens: usize, spare: usize) -> bool {
        let first = self.first_entry(found.len());
        let is_held = |it: &&Prefix| self.pages[self.published[*it] as usize].holders > 0;
        let wanted = (tokens.div_ceil(PAGE_TOKENS) - first).min(self.most_held);
        let taken = wanted - found[first..].iter().filter(is_held).count();
        self.held() + taken + spare <= self.limits.pages
    }

    /// A table for a prompt of so many `tokens`, which goes on from the prefixes that were `found`.
    pub fn open(&mut self, found: &[Prefix], tokens: usize) -> PageTable {
        let first = self.first_entry(found.len());
        let mut table = PageTable {
            first,
            pages: found[first..].iter().map(|it| self.published[it]).collect(),
            known: found.len(),
        };
        for &number in &table.pages {
            let page = &mut self.pages[number as usize];
            if page.holders == 0 {
                self.idle.remove(&page.idle_since);
            }
            page.holders += 1;
        }
        self.grow(&mut table, tokens);
        table
    }

    /// Adds pages until `table` has room for so many `tokens`, or may have no more, or all are held.
    pub fn grow(&mut self, table: &mut PageTable, tokens: usize) {
        while table.end() * PAGE_TOKENS < tokens && table.pages.len() < self.most_held {
            if self.free.is_empty() && self.pages.len() < self.limits.pages {
                self.free.push(self.pages.len() as u32);
                self.pages.push(Page::default());
            }
            let oldest_idle = || self.idle.pop_first().map(|(_, page)| page);
            let Some(number) = self.free.pop().or_else(oldest_idle) else {
                return;
            };
            let page = &mut self.pages[number as usize];
            if let Some(key) = page.published_as.take() {
                self.published.remove(&key);
            }
            page.holders = 1;
            table.pages.push_back(number);
        }
    }

    /// Lets go of the pages that are outside the window from the start of `position`'s page. The
    /// rest wait to be published, so that another sequence can go on from there.
    pub fn slide(&mut self, table: &mut PageTable, position: usize) {
        while table.first < self.first_entry(position / PAGE_TOKENS)
            && let Some(number) = table.pages.pop_front()
        {
            self.let_go(number);
            table.first += 1;
        }
    }

    pub fn publish(&mut self, table: &mut PageTable, prefixes: &Prefixes) {
        let prefixes = prefixes.all();
        for (entry, &prefix) in prefixes
            .iter()
            .enumerate()
            .skip(table.known.max(table.first))
        {
            // A page that was read again for want of a snapshot replaces its idle twin, which would
            // be evicted first and leave a gap.
            if let Some(&twin) = self.published.get(&prefix)
                && let page @ Page { holders: 0, .. } = &mut self.pages[twin as usize]
            {
                page.published_as = None;
                self.idle.remove(&page.idle_since);
                self.published.remove(&prefix);
                self.free.push(twin);
            }
            // If a page that is held has the same tokens, this one stays private.
            self.published.entry(prefix).or_insert_with(|| {
                self.pages[table.page(entry) as usize].published_as = Some(prefix);
                table.page(entry)
            });
        }
        table.known = prefixes.len();
    }

    /// Lets go of a table's pages. The last goes idle first, so a prefix is evicted from its end.
    pub fn close(&mut self, table: &mut PageTable) {
        table.pages.drain(..).rev().for_each(|it| self.let_go(it));
    }

    /// The first entry that the rows of `entry` attend to.
    fn first_entry(&self, entry: usize) -> usize {
        (entry * PAGE_TOKENS + 1).saturating_sub(self.limits.window) / PAGE_TOKENS
    }

    fn let_go(&mut self, number: u32) {
        let page = &mut self.pages[number as usize];
        page.holders -= 1;
        match (page.holders, page.published_as) {
            (1.., _) => {}
            (0, None) => self.free.push(number),
            (0, Some(_)) => {
                self.clock += 1;
                page.idle_since = self.clock;
                self.idle.insert(self.clock, number);
            }
        }
    }

    /// Checks that each page is free, idle or held by the given tables, and only one of these.
    #[cfg(test)]
    pub fn audit<'a>(&self, tables: impl Iterator<Item = &'a PageTable>) {
        let (mut holders, mut listed) = (vec![0; self.pages.len()], vec![0; self.pages.len()]);
        for page in tables.flat_map(|table| &table.pages) {
            holders[*page as usize] += 1;
        }
        for page in self.free.iter().chain(self.idle.values()) {
            listed[*page as usize] += 1;
        }
        assert!(self.pages.len() <= self.limits.pages);
        for (number, page) in self.pages.iter().enumerate() {
            assert_eq!(page.holders, holders[number], "holders of page {number}");
            assert_eq!(
                listed[number],
                usize::from(page.holders == 0),
                "page {number}"
            );
            assert!(page.holders <= 1 || page.published_as.is_some());
        }
        for (key, number) in &self.published {
            assert_eq!(self.pages[*number as usize].published_as, Some(*key));
            assert!(!self.free.contains(number));
        }
    }
}
