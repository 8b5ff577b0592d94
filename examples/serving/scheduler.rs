//! Continuous batching on the host: which sequences step next, and which pages they hold.
//! Nothing here knows about graphs.

use std::collections::VecDeque;
use std::ops::Range;

use hipgraph::Bucket;

use crate::model::{Inputs, MAX_BATCH, MAX_CONTEXT, PAGE_TOKENS, PAGES, TABLE_LEN, VOCABULARY};

/// A request arrives after this many steps, or sooner if the server is idle.
const ARRIVAL_STEPS: u32 = 3;

struct Sequence {
    /// The prompt, and then what was generated.
    tokens: Vec<u32>,
    /// The position of the token that its next step takes in.
    position: u32,
    final_len: u32,
    pages: Vec<u32>,
}

impl Sequence {
    /// A made-up request.
    fn new(id: u32) -> Self {
        let prompt = (0..2 + id % 5).map(|at| (id * 31 + at * 7) % VOCABULARY);
        Self {
            tokens: prompt.collect(),
            position: 0,
            final_len: 8 + id * 23 % (MAX_CONTEXT - 7),
            pages: Vec::new(),
        }
    }
}

/// The sequences of one step.
pub struct Batch(Vec<Sequence>);

impl Batch {
    /// Its true shape, before rounding.
    pub fn shape(&self) -> Bucket {
        let lengths = self.0.iter().map(|sequence| sequence.position + 1);
        Bucket {
            batch: self.0.len() as u32,
            context: lengths.max().unwrap_or(0),
        }
    }

    pub fn inputs(&self) -> Inputs {
        let mut inputs = Inputs::default();
        for sequence in &self.0 {
            let (position, tables) = (sequence.position, &mut inputs.tables);
            inputs.tokens.push(sequence.tokens[position as usize]);
            inputs.positions.push(position);
            tables.extend(&sequence.pages);
            tables.resize(inputs.tokens.len() * TABLE_LEN as usize, 0);
        }
        inputs
    }
}

pub struct Scheduler {
    to_arrive: Range<u32>,
    /// Sequences that have no step in flight.
    ready: VecDeque<Sequence>,
    free_pages: Vec<u32>,
    running: u32,
    steps: u32,
}

impl Scheduler {
    pub fn new(requests: u32) -> Self {
        Self {
            to_arrive: 0..requests,
            ready: VecDeque::new(),
            free_pages: (0..PAGES).collect(),
            running: 0,
            steps: 0,
        }
    }

    /// Admits a request if one is due, and takes the sequences that can step now.
    pub fn next_batch(&mut self) -> Option<Batch> {
        let due = self.ready.is_empty() || self.steps.is_multiple_of(ARRIVAL_STEPS);
        let has_room = (self.running + 1) * TABLE_LEN <= PAGES;
        if due
            && has_room
            && let Some(id) = self.to_arrive.next()
        {
            self.ready.push_back(Sequence::new(id));
            self.running += 1;
        }
        let rows = self.ready.len().min(MAX_BATCH as usize);
        let mut sequences: Vec<_> = self.ready.drain(..rows).collect();
        for sequence in &mut sequences {
            if sequence.position.is_multiple_of(PAGE_TOKENS) {
                let page = self.free_pages.pop().expect("admission left room");
                sequence.pages.push(page);
            }
        }
        self.steps += 1;
        (rows > 0).then_some(Batch(sequences))
    }

    /// Chooses each sequence's next token, and takes back the pages of those that have finished.
    pub fn advance(&mut self, batch: Batch, logits: &[f32]) {
        for (mut sequence, row) in batch.0.into_iter().zip(logits.chunks(VOCABULARY as usize)) {
            sequence.position += 1;
            if sequence.position == sequence.final_len {
                self.free_pages.append(&mut sequence.pages);
                self.running -= 1;
                continue;
            }
            if sequence.position as usize == sequence.tokens.len() {
                let best = (0..).zip(row).max_by(|a, b| a.1.total_cmp(b.1));
                sequence.tokens.extend(best.map(|(token, _)| token));
            }
            self.ready.push_back(sequence);
        }
    }
}
