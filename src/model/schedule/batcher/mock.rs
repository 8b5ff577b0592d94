//! A device whose caches hold a hash of each position's whole prefix. Reading any page that is not
//! the sequence's own changes the tokens that it chooses. So does its recurrent state, which is a hash
//! of every token that a slot has seen.

use std::collections::HashMap;

use crate::model::kernels::{Choice, NONE, PAGE_TOKENS, RowRequest, Sequence};
use crate::model::request::Request;
use crate::model::schedule::{Batch, Limits, Round};

pub const END_TOKEN: u32 = 0;
/// In a prompt, it makes every later logit NaN.
pub const POISON: u32 = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Entry {
    hash: u64,
    token: u32,
    is_poisoned: bool,
}

fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash ^ value ^ 0x9e37).wrapping_mul(0x2545_f491_4f6c_dd1d);
    product.rotate_left(23)
}

impl Entry {
    fn then(self, token: u32) -> Self {
        Self {
            hash: mix(self.hash, token.into()),
            token,
            is_poisoned: self.is_poisoned || token == POISON,
        }
    }
}

/// What the model chooses after `length` positions. `cached(group, position)` gives each, and
/// `state` has seen them all.
fn choose(
    limits: &Limits,
    length: usize,
    seed: u64,
    state: Entry,
    cached: impl Fn(usize, usize) -> Entry,
) -> Choice {
    let mut sum = match limits.slot_bytes {
        0 => seed,
        _ => mix(seed, state.hash),
    };
    for (group, pool) in limits.pools.iter().enumerate() {
        let window = length.saturating_sub(pool.window)..length;
        sum = window.fold(sum, |sum, at| mix(sum, cached(group, at).hash));
    }
    let is_poisoned = cached(0, length - 1).is_poisoned;
    Choice {
        token: (sum % 97) as u32,
        logprob: if is_poisoned { f32::NAN } else { -1.0 },
    }
}

/// What a request gets with no pages and no others: its tokens, or `None` for a failure.
pub fn solo(request: &Request, limits: &Limits) -> Option<Vec<u32>> {
    let (mut cached, mut tokens) = (Vec::<Entry>::new(), request.prompt.clone());
    for position in 0..limits.context - 1 {
        cached.push(
            cached
                .last()
                .copied()
                .unwrap_or_default()
                .then(tokens[position]),
        );
        if cached.len() == tokens.len() {
            let choice = choose(
                limits,
                cached.len(),
                request.seed,
                cached[position],
                |_, at| cached[at],
            );
            tokens.push(Some(choice).filter(|it| !it.logprob.is_nan())?.token);
            let is_last = tokens.len() == request.prompt.len() + request.max_tokens;
            if is_last || (request.stop_at_end_token && choice.token == END_TOKEN) {
                break;
            }
        }
    }
    Some(tokens.split_off(request.prompt.len()))
}

pub struct MockDevice {
    limits: Limits,
    /// By group and place.
    caches: Vec<Vec<Entry>>,
    /// By slot, group and entry.
    tables: Vec<Vec<Vec<usize>>>,
    sequences: HashMap<usize, Sequence>,
    /// By slot, with the seed of the sequence that wrote each.
    states: Vec<(Entry, u64)>,
    /// By group and page, the seed of the sequence that last wrote there: its request's number.
    pub writers: HashMap<(usize, usize), u64>,
}

impl MockDevice {
    pub fn new(limits: Limits) -> Self {
        let cache = |pages: usize| vec![Entry::default(); pages * PAGE_TOKENS];
        let table = vec![0; limits.context.div_ceil(PAGE_TOKENS)];
        Self {
            caches: limits.pools.iter().map(|it| cache(it.pages)).collect(),
            tables: vec![vec![table; limits.pools.len()]; limits.batch],
            sequences: HashMap::new(),
            states: vec![(Entry::default().then(POISON), 0); limits.batch + limits.snapshots],
            writers: HashMap::new(),
            limits,
        }
    }

    /// The seed of the sequence that wrote a snapshot.
    pub fn writer_of(&self, snapshot: u32) -> u64 {
        self.states[snapshot as usize].1
    }

    /// Gives the tokens of each sampled row.
    pub fn run(&mut self, batch: &Batch) -> Vec<Vec<Choice>> {
        assert!(batch.round.is_some() || batch.rows.len() <= self.limits.step_tokens);
        for it in &batch.admitted {
            self.sequences.insert(it.slot, it.sequence);
            let start = it.snapshot.map(|slot| self.states[slot as usize].0);
            self.states[it.slot] = (start.unwrap_or_default(), it.sequence.seed);
            for (table, pages) in self.tables[it.slot].iter_mut().zip(&it.shared_pages) {
                let entries = table[..it.reused_pages].iter_mut().rev();
                entries
                    .zip(pages.iter().rev())
                    .for_each(|(to, page)| *to = *page as usize);
            }
        }
        let (mut choices, mut spans, mut end) = (Vec::new(), Vec::new(), 0);
        for rows in batch.rows.chunk_by(|a, b| a.slot == b.slot) {
            let slot = rows[0].slot as usize;
            end += rows.len() as u32;
            if rows[0].position == NONE {
                let first = self.sequences[&slot].position as usize;
                choices.push(self.decode(rows, batch));
                spans.push((slot, first..self.sequences[&slot].position as usize));
                continue;
            }
            for row in rows {
                self.enter(row, row.position as usize / PAGE_TOKENS);
                self.write(slot, row.position as usize, row.token);
                self.advance(row, row.position as usize, row.token);
            }
            let first = rows[0].position as usize;
            if batch.sampled_rows.contains(&(end - 1)) {
                assert!(first + rows.len() <= batch.context);
                choices.push(vec![self.pick(slot, first + rows.len())]);
            }
            spans.push((slot, first..first + rows.len()));
        }
        // A real step writes all its rows before any attends, so none may overwrite another's window.
        for (slot, span) in spans.into_iter().filter(|it| !it.1.is_empty()) {
            for (group, pool) in self.limits.pools.iter().enumerate() {
                for at in (span.start + 1).saturating_sub(pool.window) + 1..span.end {
                    let [before, entry] = [at - 1, at].map(|at| self.cached(slot, group, at));
                    assert_eq!(before.then(entry.token), entry);
                }
            }
        }
        choices
    }

    /// Writes every row, and keeps some of them.
    fn decode(&mut self, rows: &[RowRequest], batch: &Batch) -> Vec<Choice> {
        let (row, slot) = (rows[0], rows[0].slot as usize);
        self.enter(&row, row.token as usize);
        let Sequence {
            position, token, ..
        } = self.sequences[&slot];
        let (first, end) = (position as usize, position as usize + rows.len());
        assert_eq!(rows.len(), Round::width(batch.round));
        assert!(end <= batch.context && batch.context < self.limits.context);
        assert!(end <= (row.token as usize + 1) * PAGE_TOKENS);
        let kept = first + 1 + token as usize % rows.len();
        let mut choices = Vec::new();
        for at in first..end {
            self.write(
                slot,
                at,
                self.sequences[&slot].token + u32::from(at >= kept),
            );
            if at < kept {
                self.advance(&rows[at - first], at, self.sequences[&slot].token);
                choices.push(self.pick(slot, at + 1));
            }
        }
        choices
    }

    /// Shows a token to the recurrent state, and takes the row's snapshot.
    fn advance(&mut self, row: &RowRequest, position: usize, token: u32) {
        let state = &mut self.states[row.slot as usize];
        state.0 = state.0.then(token);
        if row.snapshot != NONE && (position + 1).is_multiple_of(PAGE_TOKENS) {
            self.states[row.snapshot as usize] = *state;
        }
    }

    fn enter(&mut self, row: &RowRequest, entry: usize) {
        for (table, page) in self.tables[row.slot as usize].iter_mut().zip(row.pages) {
            table[entry] = page as usize;
        }
    }

    fn cached(&self, slot: usize, group: usize, position: usize) -> Entry {
        let page = self.tables[slot][group][position / PAGE_TOKENS];
        self.caches[group][page * PAGE_TOKENS + position % PAGE_TOKENS]
    }

    fn write(&mut self, slot: usize, position: usize, token: u32) {
        for group in 0..self.caches.len() {
            let before = (position.checked_sub(1)).map(|it| self.cached(slot, group, it));
            let page = self.tables[slot][group][position / PAGE_TOKENS];
            self.caches[group][page * PAGE_TOKENS + position % PAGE_TOKENS] =
                before.unwrap_or_default().then(token);
            self.writers
                .insert((group, page), self.sequences[&slot].seed);
        }
    }

    fn pick(&mut self, slot: usize, length: usize) -> Choice {
        let cached = |group, at| self.cached(slot, group, at);
        let (seed, state) = (self.sequences[&slot].seed, self.states[slot].0);
        let choice = choose(&self.limits, length, seed, state, cached);
        let sequence = self.sequences.get_mut(&slot).unwrap();
        (sequence.token, sequence.position) = (choice.token, length as u32);
        choice
    }
}
