//! A layer for few rows: five kernels, with the norms, rotation and gating in their epilogues.

use super::Forward;
use crate::model::decoder::plan::Fused;
use crate::model::decoder::weights::{Layer, Matrix};
use crate::model::kernels::epilogue::{gating, plain, residual, rotation};
use crate::model::kernels::{Arguments, Planned, product};
use crate::{Arg, Buffer, Result};

/// What a product reads: its rows and, if they are to be normalised, their sums of squares.
type Input<'a> = (&'a Buffer<u8>, Option<&'a Buffer<f32>>);

impl Fused {
    /// Makes the queries, and appends the keys and values to the cache.
    pub(super) fn project(
        &self,
        on: &Forward<'_>,
        layer: &Layer,
        cache: &Buffer<u16>,
    ) -> Result<()> {
        let (work, qkv) = (on.work, self.layers[layer.index].qkv);
        let normed = (&work.normed, Some(&work.layer_squares));
        if let Some(rotate) = self.rotate {
            multiply(
                on,
                qkv,
                &layer.qkv,
                normed,
                plain::Args { output: &work.sums },
            )?;
            return on.rotate(rotate, 1, None, layer, cache);
        }
        let targets = rotation::Args {
            turns: &work.turns,
            queries: &work.queries,
            cache,
        };
        multiply(on, qkv, &layer.qkv, normed, targets)
    }

    pub(super) fn finish_layer<'a>(&self, on: &Forward<'a>, layer: &'a Layer) -> Result<()> {
        let (work, kernels) = (on.work, &self.layers[layer.index]);
        let add_norm = |gain: &'a Buffer<f32>, next_squares: &'a Buffer<f32>| residual::Args {
            gain,
            residual: &work.residual,
            next_input: &work.normed,
            next_squares,
        };
        let to_mlp = add_norm(&layer.mlp_gain, &work.mlp_squares);
        let to_next = add_norm(&layer.next_gain, &work.layer_squares);
        let normed = (&work.normed, Some(&work.mlp_squares));
        let to_gated = gating::Args {
            output: &work.gated,
        };
        multiply(on, kernels.out, &layer.out, (&work.attended, None), to_mlp)?;
        multiply(on, kernels.gate_up, &layer.gate_up, normed, to_gated)?;
        multiply(on, kernels.down, &layer.down, (&work.gated, None), to_next)
    }

    pub(super) fn logits(&self, on: &Forward<'_>) -> Result<()> {
        let normed = (&on.work.normed, Some(&on.work.layer_squares));
        let output = &on.state.logits;
        multiply(
            on,
            self.head,
            &on.weights.head,
            normed,
            plain::Args { output },
        )
    }
}

fn multiply<'a>(
    on: &'a Forward<'_>,
    kernel: Planned,
    matrix: &'a Matrix,
    (input, squares): Input<'a>,
    targets: impl Arguments<&'a dyn Arg>,
) -> Result<()> {
    let args = product::Args {
        weights: &matrix.values,
        bias: &matrix.bias,
        rows: &on.work.rows,
        input,
        squares: squares.map_or(&None::<&Buffer<f32>>, |squares| squares as &dyn Arg),
    };
    on.launch(kernel, (args, targets))
}
