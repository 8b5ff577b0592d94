//! Finds each expert's part of a tensor. A file may have a tensor for each expert or one for all,
//! with gate and up apart or together.

use super::Checkpoint;
use crate::model::error::Result;
use crate::model::layers::Stored;
use crate::model::quant::blocks::{BlockType, GROUP};
use crate::model::quant::{Arrangement, Format, Rows, Tensor};

/// How a file holds one of the tensors that have a part for each expert.
pub(super) struct Stack {
    /// One for each expert, or one for all.
    names: Vec<String>,
    is_stacked: bool,
    /// Those of MXFP4 in safetensors, in which case the tensor has only the codes.
    scales: Option<String>,
    experts: usize,
    /// Of an expert's part, with gate and up together if they are, and not transposed.
    shape: Vec<usize>,
    first_row: usize,
    row_step: usize,
    is_transposed: bool,
}

/// A tensor that a file must have, with its shape, and whether that counts bytes.
pub(super) type Expected = (String, Vec<usize>, bool);

impl Stack {
    /// `None` if `stored` has no experts. `has` tells which tensors the file has.
    pub fn find(stored: &Stored, is_gguf: bool, has: impl Fn(&str) -> bool) -> Option<Self> {
        let (experts, rows) = (stored.experts.as_ref()?, stored.shape[0]);
        let mut stack = Self {
            names: vec![[&stored.name, &stored.gguf_name][usize::from(is_gguf)].clone()],
            is_stacked: true,
            scales: None,
            experts: experts.count,
            shape: stored.shape.clone(),
            first_row: 0,
            row_step: 1,
            is_transposed: false,
        };
        let own = |expert| stored.name_for(expert).filter(|_| !is_gguf);
        if (0..2).filter_map(own).any(|it| has(&it)) {
            stack.names = (0..experts.count).filter_map(own).collect();
            stack.is_stacked = false;
            return Some(stack);
        }
        let is_interleaved = experts.is_interleaved && !is_gguf;
        if let Some((names, piece)) = &experts.pair
            && (!is_gguf || has(&names[1]))
        {
            (stack.names[0], stack.shape[0]) = (names[usize::from(is_gguf)].clone(), 2 * rows);
            (stack.first_row, stack.row_step) = if is_interleaved {
                (*piece, 2)
            } else {
                (piece * rows, 1)
            };
        }
        if let (Some(stem), [_, columns]) =
            (stack.names[0].strip_suffix("weight"), &stack.shape[..])
        {
            let [codes, scales] = ["blocks", "scales"].map(|it| format!("{stem}{it}"));
            if !is_gguf && columns % GROUP == 0 && (has(&codes) || has(&scales)) {
                (stack.names[0], stack.scales) = (codes, Some(scales));
            } else {
                stack.is_transposed = is_interleaved;
            }
        }
        Some(stack)
    }

    pub fn expected(&self) -> Vec<Expected> {
        let mut shape = self.shape.clone();
        if self.is_transposed {
            shape.reverse();
        }
        if self.is_stacked {
            shape.insert(0, self.experts);
        }
        let Some(scales) = &self.scales else {
            return Vec::from_iter(
                self.names
                    .iter()
                    .map(|it| (it.clone(), shape.clone(), false)),
            );
        };
        shape[2] /= GROUP;
        let codes = (
            self.names[0].clone(),
            [&shape[..], &[GROUP / 2]].concat(),
            true,
        );
        vec![codes, (scales.clone(), shape, true)]
    }

    pub fn rows<'a>(&self, checkpoint: &'a Checkpoint, expert: usize) -> Result<Rows<'a>> {
        let part = |bytes: &'a [u8]| {
            let len = bytes.len() / self.experts;
            &bytes[expert * len..][..len]
        };
        if !self.is_stacked {
            return checkpoint.own_rows(&self.names[expert]);
        }
        let (whole, arrangement) = match &self.scales {
            Some(scales) => {
                let (format, bytes) = (
                    Format::Blocks(BlockType::MXFP4),
                    checkpoint.bytes(&self.names[0])?,
                );
                let scales = part(checkpoint.bytes(scales)?);
                (Tensor { format, bytes }, Arrangement::ScalesApart(scales))
            }
            None if self.is_transposed => {
                (checkpoint.tensor(&self.names[0])?, Arrangement::Transposed)
            }
            None => (checkpoint.tensor(&self.names[0])?, Arrangement::RowMajor),
        };
        Ok(Rows {
            tensor: Tensor {
                bytes: part(whole.bytes),
                ..whole
            },
            first: self.first_row,
            step: self.row_step,
            arrangement,
        })
    }
}
