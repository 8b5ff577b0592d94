//! `kernels/rowwise/embed.hip`.

use bytemuck::Zeroable;

use super::arguments::arguments;
use super::cpu::Matrix;
use super::source::{KernelSource, Recipe, float};
use super::{GROUP_ROWS, NONE, PAGE_TOKENS, Row, RowRequest, Sequence, Sizes, Tile};
use crate::cpu::Call;
use crate::model::quant::DType;
use crate::model::quant::number::{Number, with_number};
use crate::model::quant::packing::Packing;

arguments! {
    requests: "const RowRequest*",
    /// Null, unless each row is for the next draft of one of these runs of requests.
    runs: "const Tile*",
    sequences: "const Sequence*",
    /// Whether decode rows are those of the step that has just moved their sequences on.
    repeats: "u32",
    /// `[slot][position]`. Unless it is null, a row's token is there, `lead` past its position.
    text: "const u32*",
    text_pitch: "u32",
    lead: "u32",
    embedding: "const Weight::Stored*",
    /// The token of its first row.
    first_token: "u32",
    /// Of the first norm.
    gain: "const float*",
    frequencies: "const float*",
    /// `[slot][group][entry]`, with `table_pitch` for each slot.
    tables: "u32*",
    table_pitch: "u32",
    rows: "Row*",
    rope: "Pair*",
    residual: "float*",
    input: "Input::Stored*",
    squares: "float*",
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Embed {
    pub input: DType,
    /// What the embedding is multiplied by.
    pub scale: f32,
    /// How many sums of squares the first product adds up, or 0 if `add_norm` comes first.
    pub parts: usize,
    pub packing: Option<Packing>,
    /// The rows of the table that a rank holds, at most.
    pub vocab_share: usize,
    /// The groups of layers.
    pub groups: usize,
}

impl Embed {
    pub(super) fn source(self, sizes: Sizes) -> KernelSource {
        let recipe = Recipe {
            name: format!("embed-{}", self.parts),
            input: self.input,
            packing: self.packing,
            macros: vec![("EMBEDDING_SCALE", float(self.scale))],
            defines: vec![
                ("PARTS", self.parts),
                ("VOCAB_SHARE", self.vocab_share),
                ("CACHE_GROUPS", self.groups),
            ],
            // The others read this kernel's rows before they wait, so it must have ended by then.
            overlap: false,
            ..Recipe::new("embed", "rowwise/embed.hip", PARAMETERS)
        };
        recipe.build(
            sizes,
            move |call| with_number!(self.input, I => twin::<I>(self, sizes, call)),
        )
    }
}

/// Describes a live row for each group of layers, and enters its pages. Returns its token.
fn resolve<'a>(
    call: &Call,
    mut request: RowRequest,
    rows: impl ExactSizeIterator<Item = &'a mut Row>,
) -> usize {
    let (slot, mut settled) = (request.slot as usize, 0);
    let mut entry = request.position as usize / PAGE_TOKENS;
    let (is_decode, lead) = (request.position == NONE, call.value::<u32>(AT.lead));
    if is_decode {
        // SAFETY: a live request names one of the sequences.
        let sequence = unsafe { call.pointer::<Sequence>(AT.sequences).add(slot).read() };
        entry = request.token as usize;
        settled = match call.value::<u32>(AT.repeats) {
            1.. => sequence.start,
            0 if call.pointer::<Tile>(AT.runs).is_null() => sequence.position,
            0 => sequence.position + sequence.drafted - lead,
        };
        (request.token, request.position) = (sequence.token, settled + request.ahead);
    }
    let (position, text) = (request.position as usize, call.pointer::<u32>(AT.text));
    if !text.is_null() {
        let first = slot * call.value::<u32>(AT.text_pitch) as usize;
        // SAFETY: each slot's text has room for a token after every row.
        request.token = unsafe { text.add(first + position + lead as usize).read() };
    }
    let (own_entry, offset) = (position / PAGE_TOKENS, position % PAGE_TOKENS);
    let pitch = call.value::<u32>(AT.table_pitch) as usize;
    // SAFETY: each slot has its tables, and nothing else borrows them.
    let tables = unsafe { call.slice_mut::<u32>(AT.tables, (slot + 1) * pitch) };
    let tables = tables[slot * pitch..].chunks_mut(pitch / rows.len());
    for ((row, table), page) in rows.zip(tables).zip(request.pages) {
        if is_decode || offset == 0 {
            table[entry] = page;
        }
        let page = if entry == own_entry {
            page
        } else {
            table[own_entry]
        };
        *row = Row {
            slot: request.slot,
            length: request.position + 1,
            place: page * PAGE_TOKENS as u32 + offset as u32,
            settled,
        };
    }
    request.token as usize
}

fn twin<I: Number>(embed: Embed, sizes: Sizes, call: &Call) {
    let (count, parts) = (call.grid().x as usize, embed.parts);
    let (pitch, pairs) = (sizes.hidden_pitch, sizes.rope_pairs);
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (embedding, gain, frequencies, rows, rope, residual, input, squares) = unsafe {
        (
            Matrix::of(
                call,
                AT.embedding,
                0,
                sizes,
                embed.packing,
                [sizes.pitch(embed.vocab_share), pitch],
            ),
            call.slice::<f32>(AT.gain, pitch),
            call.slice::<f32>(AT.frequencies, pairs),
            call.slice_mut::<Row>(AT.rows, (embed.groups - 1) * GROUP_ROWS + count),
            call.slice_mut::<[f32; 2]>(AT.rope, count * pairs),
            call.slice_mut::<f32>(AT.residual, count * pitch),
            call.slice_mut::<I>(AT.input, count * pitch),
            call.slice_mut::<f32>(AT.squares, count * parts),
        )
    };
    let (requests, runs) = (
        call.pointer::<RowRequest>(AT.requests),
        call.pointer::<Tile>(AT.runs),
    );
    for index in 0..count {
        // SAFETY: each row has a request, or a run of them if there are runs.
        let request = unsafe {
            match (!runs.is_null()).then(|| runs.add(index).read()) {
                Some(Tile { count: 0, .. }) => RowRequest::PAD,
                run => requests
                    .add(run.map_or(index, |it| it.first as usize))
                    .read(),
            }
        };
        let residual = &mut residual[index * pitch..][..pitch];
        let its_rows = rows[index..].iter_mut().step_by(GROUP_ROWS);
        residual.fill(0.0);
        if request.slot == NONE {
            its_rows.for_each(|row| *row = Row::zeroed());
        } else {
            let token = resolve(call, request, its_rows);
            let line = token.wrapping_sub(call.value::<u32>(AT.first_token) as usize);
            if line < embed.vocab_share {
                (residual.iter_mut().zip(embedding.row(line)))
                    .for_each(|(to, x)| *to = x * embed.scale);
            }
        }
        let position = rows[index].length.saturating_sub(1);
        for (turn, frequency) in rope[index * pairs..].iter_mut().zip(frequencies) {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            *turn = [cos, sin];
        }
        if parts > 0 {
            for ((to, x), gain) in input[index * pitch..].iter_mut().zip(&*residual).zip(gain) {
                *to = I::narrow(x * gain / I::HEADROOM);
            }
            let squares = &mut squares[index * parts..][..parts];
            squares.fill(0.0);
            squares[0] = residual.iter().map(|x| x * x).sum();
        }
    }
}
