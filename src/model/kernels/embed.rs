//! `kernels/embed.hip`.

use bytemuck::Zeroable;

use super::number::{Number, with_number};
use super::{KernelSource, Row, RowRequest, Sequence, Sizes};
use crate::cpu::Call;
use crate::model::checkpoint::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::model) struct Embed {
    pub input: DType,
    /// How many sums of squares the first product adds up.
    pub parts: usize,
}

impl Embed {
    pub(super) fn source(self, sizes: Sizes) -> KernelSource {
        KernelSource {
            entry: "embed",
            files: &[include_str!("../../../kernels/embed.hip")],
            threads: 256,
            input: self.input,
            defines: vec![("PARTS", self.parts)],
            // The others read this kernel's rows before they wait, so it must have ended by then.
            overlap: false,
            twin: Box::new(
                move |call| with_number!(sizes.weight_type, W => with_number!(self.input, I => self.twin::<W, I>(sizes, call))),
            ),
        }
    }

    fn twin<W: Number, I: Number>(self, sizes: Sizes, call: &Call) {
        let (count, pitch, pairs) = (
            call.grid().x as usize,
            sizes.hidden_pitch,
            sizes.head_size / 2,
        );
        // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
        let (requests, table, gain, frequencies, rows, turns, residual, input, squares) = unsafe {
            (
                call.slice::<RowRequest>(0, count),
                call.slice::<W>(2, sizes.vocab * pitch),
                call.slice::<f32>(3, pitch),
                call.slice::<f32>(4, pairs),
                call.slice_mut::<Row>(5, count),
                call.slice_mut::<[f32; 2]>(6, count * pairs),
                call.slice_mut::<f32>(7, count * pitch),
                call.slice_mut::<I>(8, count * pitch),
                call.slice_mut::<f32>(9, count * self.parts),
            )
        };
        for (
            index,
            &RowRequest {
                slot,
                position,
                token,
            },
        ) in requests.iter().enumerate()
        {
            let at = |position, settled| Row {
                slot,
                position,
                length: position + 1,
                settled,
            };
            let (row, token) = match (slot, position) {
                (RowRequest::NONE, _) => (Row::zeroed(), None),
                (_, RowRequest::NONE) => {
                    // SAFETY: a request names one of the sequences.
                    let sequence = unsafe { call.pointer::<Sequence>(1).add(slot as usize).read() };
                    (
                        at(sequence.position, sequence.position),
                        Some(sequence.token),
                    )
                }
                _ => (at(position, position - index as u32), Some(token)),
            };
            rows[index] = row;

            let mut sum = 0.0;
            for i in 0..pitch {
                let x = token.map_or(0.0, |token| table[token as usize * pitch + i].widen());
                residual[index * pitch + i] = x;
                input[index * pitch + i] = I::narrow(x * gain[i]);
                sum += x * x;
            }
            for (turn, frequency) in turns[index * pairs..].iter_mut().zip(frequencies) {
                let (sin, cos) = (row.position as f32 * frequency).sin_cos();
                *turn = [cos, sin];
            }
            let squares = &mut squares[index * self.parts..][..self.parts];
            squares.fill(0.0);
            squares[0] = sum;
        }
    }
}
