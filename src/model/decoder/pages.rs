//! Who holds each page of the KV cache, and which pages can be found again by their tokens.
//!
//! A full page is *published* under its own tokens and the prefix before it. It is never written
//! again, so any number of sequences may hold it. Once none does it is *idle*: still there to be
//! found, until it is the least recently used and its room is needed.
//!
//! A prefix starts with its request's salt, so a page is found only under the salt that wrote it.

use std::collections::{BTreeMap, HashMap};

use crate::model::kernels::PAGE_TOKENS;

type PageTokens = [u32; PAGE_TOKENS];

/// Names the tokens of a run of whole pages from the start of a sequence. No number is used twice,
/// so what follows an evicted prefix can never be taken for part of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Prefix {
    /// No tokens yet, only the salt.
    Start([u8; 32]),
    Numbered(u64),
}

#[derive(Default)]
struct Page {
    holders: usize,
    published_as: Option<(Prefix, PageTokens)>,
    /// Its key in `idle`, while it is there.
    idle_since: u64,
}

/// A sequence's pages, in order.
pub(super) struct PageTable {
    pages: Vec<u32>,
    /// How many of them were found or have been offered to others, and what those hold.
    known: usize,
    prefix: Prefix,
}

impl PageTable {
    pub fn pages(&self) -> &[u32] {
        &self.pages
    }

    /// The pages that were found, when the table is new.
    pub fn known_pages(&self) -> &[u32] {
        &self.pages[..self.known]
    }
}

pub(super) struct PagePool {
    capacity: usize,
    /// Those that have ever been used.
    pages: Vec<Page>,
    free: Vec<u32>,
    idle: BTreeMap<u64, u32>,
    /// Each published page, and the prefix that it completes.
    published: HashMap<(Prefix, PageTokens), (u32, Prefix)>,
    /// Gives prefixes their numbers and idle pages their order.
    clock: u64,
}

impl PagePool {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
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

    /// A table for `tokens`, unless that would leave fewer than `spare` pages. It starts with the
    /// longest published prefix under `salt` that leaves the last token to be read.
    pub fn open(&mut self, tokens: &[u32], salt: [u8; 32], spare: usize) -> Option<PageTable> {
        let mut table = PageTable {
            pages: Vec::new(),
            known: 0,
            prefix: Prefix::Start(salt),
        };
        for chunk in tokens[..tokens.len() - 1].as_chunks().0 {
            let Some(&(page, prefix)) = self.published.get(&(table.prefix, *chunk)) else {
                break;
            };
            table.pages.push(page);
            (table.known, table.prefix) = (table.known + 1, prefix);
        }
        let is_held = |page: &&u32| self.pages[**page as usize].holders > 0;
        let wanted = tokens.len().div_ceil(PAGE_TOKENS);
        let taken = wanted - table.pages.iter().filter(is_held).count();
        if self.held() + taken + spare > self.capacity {
            return None;
        }
        for &number in &table.pages {
            let page = &mut self.pages[number as usize];
            if page.holders == 0 {
                self.idle.remove(&page.idle_since);
            }
            page.holders += 1;
        }
        while table.pages.len() < wanted && self.grow(&mut table) {}
        Some(table)
    }

    /// Adds a page to `table`. Returns false if every page is held.
    pub fn grow(&mut self, table: &mut PageTable) -> bool {
        if self.free.is_empty() && self.pages.len() < self.capacity {
            self.free.push(self.pages.len() as u32);
            self.pages.push(Page::default());
        }
        let oldest_idle = || self.idle.pop_first().map(|(_, page)| page);
        let Some(number) = self.free.pop().or_else(oldest_idle) else {
            return false;
        };
        let page = &mut self.pages[number as usize];
        if let Some(key) = page.published_as.take() {
            self.published.remove(&key);
        }
        page.holders = 1;
        table.pages.push(number);
        true
    }

    /// Publishes the pages that `tokens` fill. Their keys and values must be in the cache.
    pub fn publish(&mut self, table: &mut PageTable, tokens: &[u32]) {
        for chunk in &tokens.as_chunks().0[table.known..] {
            let (key, number) = ((table.prefix, *chunk), table.pages[table.known]);
            // If another page has the same tokens, this one stays private.
            let (_, prefix) = self.published.entry(key).or_insert_with(|| {
                self.pages[number as usize].published_as = Some(key);
                self.clock += 1;
                (number, Prefix::Numbered(self.clock))
            });
            (table.known, table.prefix) = (table.known + 1, *prefix);
        }
    }

    /// Lets go of a table's pages. The last goes idle first, so a prefix is evicted from its end.
    pub fn close(&mut self, table: PageTable) {
        for number in table.pages.into_iter().rev() {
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
        assert!(self.pages.len() <= self.capacity);
        for (number, page) in self.pages.iter().enumerate() {
            assert_eq!(page.holders, holders[number], "holders of page {number}");
            assert_eq!(
                listed[number],
                usize::from(page.holders == 0),
                "page {number}"
            );
            assert!(page.holders <= 1 || page.published_as.is_some());
        }
        for (key, (number, _)) in &self.published {
            assert_eq!(self.pages[*number as usize].published_as, Some(*key));
            assert!(!self.free.contains(number));
        }
    }
}
