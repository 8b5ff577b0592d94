//! The twins of the delta-net's kernels that go row by row.

use std::ops::Range;

use rayon::prelude::*;

use super::{AT, Delta, DeltaHeads, Stage, TAPS};
use crate::cpu::Call;
use crate::model::kernels::cpu::sigmoid;
use crate::model::kernels::gate::Activation;
use crate::model::kernels::{NONE, PAGE_TOKENS, Row, RowRequest, Sequence, Sizes, Tile};
use crate::model::quant::number::Number;

/// The work of a block: one head of one sequence.
struct Task<'a> {
    call: &'a Call,
    heads: DeltaHeads,
    requests: &'a [RowRequest],
    rows: Range<usize>,
    slot: u32,
    slot_heads: usize,
    /// The head's place in a slot, in its layer, and among those of the rank's key heads.
    index: usize,
    head: usize,
    reader: usize,
}

impl Task<'_> {
    fn for_each(heads: DeltaHeads, has_runs: bool, call: &Call, work: impl Fn(Task) + Sync) {
        let [first_head, slot_heads, first_state] =
            [AT.first_head, AT.slot_heads, AT.first_state].map(|at| call.value::<u32>(at) as usize);
        let grid = call.grid();
        let runs = match has_runs {
            // SAFETY: there is a run for each y of the grid.
            true => unsafe { call.slice::<Tile>(AT.runs, grid.y as usize) }.to_vec(),
            false => Vec::from_iter((0..grid.y).map(|first| Tile { first, count: 1 })),
        };
        let runs = Vec::from_iter(
            runs.iter()
                .filter(|it| it.count > 0)
                .map(|it| it.first as usize..(it.first + it.count) as usize),
        );
        let count = runs.iter().map(|it| it.end).max().unwrap_or(0);
        // SAFETY: each row of a run has a request.
        let requests = unsafe { call.slice::<RowRequest>(AT.requests, count) };
        let live = runs.par_iter().filter(|it| requests[it.start].slot != NONE);
        live.for_each(|rows| {
            (0..grid.x as usize).into_par_iter().for_each(|x| {
                work(Task {
                    call,
                    heads,
                    requests,
                    rows: rows.clone(),
                    slot: requests[rows.start].slot,
                    slot_heads,
                    index: first_state + x,
                    head: x % heads.values,
                    reader: first_head + x % heads.values,
                });
            });
        });
    }

    /// The columns of its query, key and value.
    fn columns(&self) -> Vec<usize> {
        let heads = self.heads;
        let key_head = match heads.is_tiled {
            true => self.reader % heads.keys,
            false => self.reader / heads.ratio,
        };
        let part = |first: usize, size: usize| first..first + size;
        let [query, key] = [0, heads.keys].map(|it| (it + key_head) * heads.key_size);
        let value = 2 * heads.keys * heads.key_size + self.head * heads.value_size;
        let keys = part(query, heads.key_size).chain(part(key, heads.key_size));
        keys.chain(part(value, heads.value_size)).collect()
    }

    fn state_in(&self, slot: u32) -> *mut f32 {
        let at = (slot as usize * self.slot_heads + self.index) * self.heads.state_len();
        self.call.pointer::<f32>(AT.states).wrapping_add(at)
    }

    fn load(&self) -> Vec<f32> {
        // SAFETY: a request's slot is in the buffer, and no other task has this head of it.
        unsafe { std::slice::from_raw_parts(self.state_in(self.slot), self.heads.state_len()) }
            .to_vec()
    }

    fn store(&self, slot: u32, state: &[f32]) {
        // SAFETY: as in `load`, which holds of a request's snapshot too.
        unsafe { self.state_in(slot).copy_from(state.as_ptr(), state.len()) }
    }

    /// Takes the snapshot that a `row` asks for, if the sequence's `length` with it is whole pages.
    fn snapshot(&self, row: usize, length: usize, state: &[f32]) {
        let slot = self.requests[row].snapshot;
        if slot != NONE && length.is_multiple_of(PAGE_TOKENS) {
            self.store(slot, state);
        }
    }

    /// Where the journal has a row's inputs and its update, both by column, and its decay.
    fn entry(&self, row: usize) -> [*mut f32; 3] {
        let heads = self.heads;
        let first = (row * self.slot_heads + self.index) / heads.values * heads.entry_len();
        let updates = heads.channels() - heads.keys * heads.key_size;
        let journal = self.call.pointer::<f32>(AT.journal);
        [0, updates, updates + heads.channels() + self.head]
            .map(|at| journal.wrapping_add(first + at))
    }

    /// Notes in the journal what [`commit`] needs of a row.
    fn note(&self, row: usize, columns: &[usize], sums: &[f32], update: &[f32], decay: f32) {
        let (heads, [inputs, updates, decays]) = (self.heads, self.entry(row));
        // Of the heads that share a query and a key, the first notes them.
        let is_first = match heads.is_tiled {
            true => self.head < heads.keys,
            false => self.head == 0 || self.reader.is_multiple_of(heads.ratio),
        };
        let first = if is_first { 0 } else { 2 * heads.key_size };
        // SAFETY: the journal has an entry for this row, and no other task writes these parts of it.
        unsafe {
            for (channel, &column) in columns.iter().enumerate().skip(first) {
                *inputs.add(column) = sums[column];
                if channel >= heads.key_size {
                    *updates.add(column) = update[channel - heads.key_size];
                }
            }
            *decays = decay;
        }
    }
}

/// Of `recurrent.hip` and `verify.hip`.
pub(super) fn recurrent<I: Number>(kernel: Delta, sizes: Sizes, call: &Call) {
    let heads = kernel.heads;
    let has_runs = kernel.stage != Stage::Recurrent { has_runs: false };
    let verifies = matches!(kernel.stage, Stage::Verify(_));
    let (pitch, output_pitch) = (heads.joined_pitch(sizes), heads.output_pitch(sizes));
    let (key_size, size) = (heads.key_size, heads.value_size);
    Task::for_each(heads, has_runs, call, |task| {
        // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
        let (rows, sums, taps, rates, time_biases, gain) = unsafe {
            (
                call.slice::<Row>(AT.rows, task.rows.end),
                call.slice::<f32>(AT.sums, task.rows.end * pitch),
                call.slice::<[f32; TAPS]>(AT.taps, heads.channels()),
                call.slice::<f32>(AT.rates, heads.values),
                call.slice::<f32>(AT.time_biases, heads.values),
                call.slice::<f32>(AT.gain, size),
            )
        };
        let (head, columns, mut state) = (task.head, task.columns(), task.load());
        for index in task.rows.clone() {
            let row = &sums[index * pitch..][..pitch];
            let (lines, history) = state.split_at_mut(size * key_size);
            let mut mixed = convolve(&columns, taps, row, history);
            remember(history, columns.iter().map(|&it| row[it]));
            let (gates, head_gates) = row[heads.channels()..].split_at(heads.values * size);
            let time = head_gates[heads.values + head] + time_biases[head];
            let softplus = if time > 20.0 {
                time
            } else {
                time.exp().ln_1p()
            };
            let (decay, beta) = ((rates[head] * softplus).exp(), sigmoid(head_gates[head]));
            let results = delta_rule(lines, &mut mixed, key_size, decay, beta);
            let scale = (dot(&results, &results) / size as f32 + sizes.epsilon).sqrt();
            for (at, result) in (head * size..).zip(results) {
                let gated = Activation::Silu.glu(gates[at], result / scale * gain[at % size]);
                // SAFETY: the output has this row, and one task has each head of it.
                unsafe {
                    *call.pointer::<I>(AT.output).add(index * output_pitch + at) = I::narrow(gated)
                };
            }
            match verifies {
                true => task.note(index, &columns, row, &mixed[key_size..], decay),
                false => task.snapshot(index, rows[index].length as usize, &state),
            }
        }
        if !verifies {
            task.store(task.slot, &state);
        }
    });
}

pub(super) fn commit(heads: DeltaHeads, call: &Call) {
    let size = heads.key_size;
    Task::for_each(heads, true, call, |task| {
        let slot = task.slot as usize;
        // SAFETY: there is a sequence for each slot of the batch.
        let sequence = unsafe { call.slice::<Sequence>(AT.sequences, slot + 1) }[slot];
        let accepted = sequence.position.wrapping_sub(sequence.start).max(1) as usize;
        let (columns, mut state) = (task.columns(), task.load());
        for (row, length) in task
            .rows
            .clone()
            .take(accepted)
            .zip(sequence.start as usize + 1..)
        {
            // SAFETY: the journal has an entry for this row, which nothing writes now.
            let read = |part: *mut f32, at: usize| unsafe { *part.add(at) };
            let [inputs, updates, decay] = task.entry(row);
            let (lines, history) = state.split_at_mut(heads.value_size * size);
            remember(history, columns.iter().map(|&it| read(inputs, it)));
            let update = Vec::from_iter(columns[size..].iter().map(|&it| read(updates, it)));
            for (line, &written) in lines.chunks_mut(size).zip(&update[size..]) {
                write(line, &update[..size], read(decay, 0), written);
            }
            task.snapshot(row, length, &state);
        }
        task.store(task.slot, &state);
    });
}

/// The activations of these `columns` of a `row`.
fn convolve(columns: &[usize], taps: &[[f32; TAPS]], row: &[f32], history: &[f32]) -> Vec<f32> {
    let each = columns.iter().enumerate().map(|(at, &column)| {
        let [a, b, c] = [0, 1, 2].map(|it| history[it * columns.len() + at]);
        Activation::Silu.glu(dot(&taps[column], &[a, b, c, row[column]]), 1.0)
    });
    each.collect()
}

/// Adds a row's `inputs` to a `history`, and drops the oldest.
fn remember(history: &mut [f32], inputs: impl ExactSizeIterator<Item = f32>) {
    history.copy_within(inputs.len().., 0);
    let newest = history.len() - inputs.len();
    (history[newest..].iter_mut().zip(inputs)).for_each(|(to, it)| *to = it);
}

/// Writes the key and the value of `mixed` into the state's `lines`, and reads those with its query.
/// Each value is replaced by how much of the key was written to its line.
fn delta_rule(
    lines: &mut [f32],
    mixed: &mut [f32],
    size: usize,
    decay: f32,
    beta: f32,
) -> Vec<f32> {
    for part in mixed.chunks_mut(size).take(2) {
        let length = (dot(part, part) + 1e-6).sqrt();
        part.iter_mut().for_each(|x| *x /= length);
    }
    let (query_and_key, values) = mixed.split_at_mut(2 * size);
    let (query, key) = query_and_key.split_at(size);
    let each = lines.chunks_mut(size).zip(values).map(|(line, value)| {
        *value = beta * (*value - decay * dot(line, key));
        write(line, key, decay, *value);
        dot(line, query) / (size as f32).sqrt()
    });
    each.collect()
}

fn write(line: &mut [f32], key: &[f32], decay: f32, written: f32) {
    for (to, k) in line.iter_mut().zip(key) {
        *to = *to * decay + k * written;
    }
}

/// Of a multiple of four terms, in a form that the compiler can vectorise.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; 4];
    for (a, b) in a.as_chunks::<4>().0.iter().zip(b.as_chunks::<4>().0) {
        lanes = [
            lanes[0] + a[0] * b[0],
            lanes[1] + a[1] * b[1],
            lanes[2] + a[2] * b[2],
            lanes[3] + a[3] * b[3],
        ];
    }
    lanes.iter().sum()
}
