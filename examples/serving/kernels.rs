//! The program in `kernels.hip`, with its twins for the CPU back end.

use hipgraph::Program;
use hipgraph::cpu::Call;

use crate::model::{self, CACHE_LEN, EMBEDDINGS_LEN, MAX_BATCH, PAGE_TOKENS, TABLE_LEN};

const WIDTH: usize = model::WIDTH as usize;

pub fn program() -> Program {
    Program::new(include_str!("kernels.hip"))
        .named("paged_attention")
        .define("WIDTH", WIDTH)
        .define("PAGE_TOKENS", PAGE_TOKENS)
        .define("TABLE_LEN", TABLE_LEN)
        .cpu("append", append)
        .cpu("attend", attend)
}

/// What the first five arguments of either kernel say about one live row.
struct Row<'a> {
    position: u32,
    table: &'a [u32],
    embedding: &'a [f32],
}

impl Row<'_> {
    fn entry_at(&self, position: u32) -> usize {
        let page = self.table[(position / PAGE_TOKENS) as usize];
        (page * PAGE_TOKENS + position % PAGE_TOKENS) as usize * 2 * WIDTH
    }
}

fn live_rows(call: &Call) -> impl Iterator<Item = Row<'_>> {
    let (rows, table_len) = (MAX_BATCH as usize, TABLE_LEN as usize);
    // SAFETY: the model makes its parameters and embeddings this long, and no kernel writes them.
    let (live, tokens, positions, tables, embeddings) = unsafe {
        (
            call.slice::<u32>(0, 1),
            call.slice::<u32>(1, rows),
            call.slice::<u32>(2, rows),
            call.slice::<u32>(3, rows * table_len),
            call.slice::<f32>(4, EMBEDDINGS_LEN),
        )
    };
    (0..live[0].min(call.grid().x) as usize).map(move |row| Row {
        position: positions[row],
        table: &tables[row * table_len..][..table_len],
        embedding: &embeddings[tokens[row] as usize * 3 * WIDTH..][..3 * WIDTH],
    })
}

fn append(call: &Call) {
    // SAFETY: the cache is this long, and is no other argument.
    let cache = unsafe { call.slice_mut::<f32>(5, CACHE_LEN) };
    for row in live_rows(call) {
        cache[row.entry_at(row.position)..][..2 * WIDTH].copy_from_slice(&row.embedding[WIDTH..]);
    }
}

fn attend(call: &Call) {
    // SAFETY: the cache is this long, and this kernel only reads it.
    let cache = unsafe { call.slice::<f32>(5, CACHE_LEN) };
    // SAFETY: `hidden` has a row for each block, and is no other argument.
    let hidden = unsafe { call.slice_mut::<f32>(6, call.grid().x as usize * WIDTH) };
    for (row, hidden) in live_rows(call).zip(hidden.chunks_mut(WIDTH)) {
        let query = &row.embedding[..WIDTH];
        let (mut sums, mut total) = ([0.0; WIDTH], 0.0);
        for position in 0..(row.position + 1).min(call.value(7)) {
            let (key, value) = cache[row.entry_at(position)..][..2 * WIDTH].split_at(WIDTH);
            let dot: f32 = query.iter().zip(key).map(|(q, k)| q * k).sum();
            let score = (dot / (WIDTH as f32).sqrt()).exp();
            for (sum, value) in sums.iter_mut().zip(value) {
                *sum += score * value;
            }
            total += score;
        }
        for ((output, query), sum) in hidden.iter_mut().zip(query).zip(sums) {
            *output = query + sum / total;
        }
    }
}
