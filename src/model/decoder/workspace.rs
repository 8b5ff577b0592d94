//! The buffers that a step's kernels pass to each other.
//!
//! They last from step to step, because their padding and their tickets must stay zero. Every graph
//! with the same number of rows shares one set.

use super::plan::StepPlan;
use crate::model::kernels::{Attention, Row};
use crate::{Buffer, Result, Stream};

#[derive(Clone)]
pub(super) struct Workspace {
    pub rows: Buffer<Row>,
    pub turns: Buffer<f32>,
    pub residual: Buffer<f32>,
    /// The residual times a norm's gain, in the products' input type, as are the next two.
    pub normed: Buffer<u8>,
    pub attended: Buffer<u8>,
    pub gated: Buffer<u8>,
    /// The sums of squares for the norms before attention and the head, and before the MLP.
    pub layer_squares: Buffer<f32>,
    pub mlp_squares: Buffer<f32>,
    pub joined: Buffer<f32>,
    pub queries: Buffer<f32>,
    pub partials: Buffer<f32>,
    pub tickets: Buffer<u32>,
}

impl Workspace {
    pub fn new(stream: &Stream, plan: &StepPlan) -> Result<Self> {
        let StepPlan { sizes, rows, .. } = *plan;
        let floats =
            |label, per_row: usize| stream.zeros(rows * per_row).map(|it| it.labelled(label));
        let inputs = |label, pitch: usize| {
            let bytes = stream.zeros(rows * pitch * plan.embed.input.bytes());
            bytes.map(|buffer| buffer.labelled(label))
        };
        Ok(Self {
            rows: stream.zeros(rows)?.labelled("rows"),
            turns: floats("turns", sizes.head_size)?,
            residual: floats("residual", sizes.hidden_pitch)?,
            normed: inputs("normed", sizes.hidden_pitch)?,
            attended: inputs("attended", sizes.attended_pitch)?,
            gated: inputs("gated", sizes.mlp_pitch)?,
            layer_squares: floats("layer squares", plan.down.blocks())?,
            mlp_squares: floats("mlp squares", plan.out.blocks())?,
            joined: floats("joined heads", sizes.joined_pitch)?,
            queries: floats("queries", sizes.heads * sizes.head_pitch)?,
            partials: floats(
                "partials",
                Attention::max_splits(rows) * Attention::partial_len(sizes),
            )?,
            tickets: stream.zeros(rows * sizes.heads)?.labelled("tickets"),
        })
    }
}
