//! `kernels/rowwise/embed.hip`.

use bytemuck::Zeroable;

use super::arguments::arguments;
use super::cpu::Matrix;
use super::source::{KernelSource, Recipe, float};
use super::{GROUP_ROWS, NONE, PAGE_TOKENS, Row, RowRequest, Sequence, Sizes};
use crate::cpu::Call;
use crate::model::quant::DType;
use crate::model::quant::number::{Number, with_number};
use crate::model::quant::packing::Packing;

arguments! {
    requests: "const RowRequest*",
    sequences: "const Sequence*",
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
    let is_decode = request.position == NONE;
    if is_decode {
        // SAFETY: a live request names one of the sequences.
        let sequence = unsafe { call.pointer::<Sequence>(AT.sequences).add(slot).read() };
        entry = request.token as usize;
        (request.token, request.position) = (sequence.token, sequence.position);
        settled = sequence.position;
    }
    let position = request.position as usize;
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
    let (requests, embedding, gain, frequencies, rows, rope, residual, input, squares) = unsafe {
        (
            call.slice::<RowRequest>(AT.requests, count),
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
    for (index, &request) in requests.iter().enumerate() {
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
