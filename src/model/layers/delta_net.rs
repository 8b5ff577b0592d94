//! A gated delta-net: linear attention whose state is a matrix for each head, and no KV cache.
//!
//! Queries, keys, values and gates are one matrix. A rank has some of the value heads, and the key
//! heads that those read. `kernels/delta/heads.hip` gives the layouts.

use std::ops::Range;

use super::builder::{Builder, Emit, Pass};
use super::launch::Operand::{self, Null, Number};
use super::needs::{Linear, Needs, Obstacle};
use super::weights::{Joined, Name, Order};
use crate::model::kernels::Spec;
use crate::model::kernels::delta::{self, Delta, DeltaHeads, SOLVED_BYTES};
pub(crate) use crate::model::kernels::delta::{HEAD_SIZES, MOST_RATIO, TAPS};

const QKV: Name = Name("linear_attn.in_proj_qkv", "attn_qkv");
const OUTPUT_GATE: Name = Name("linear_attn.in_proj_z", "attn_gate");
const BETA: Name = Name("linear_attn.in_proj_b", "ssm_beta");
const TIME: Name = Name("linear_attn.in_proj_a", "ssm_alpha");
const CONVOLUTION: Name = Name("linear_attn.conv1d", "ssm_conv1d");
/// GGUF has the rates themselves, and safetensors the logarithms of their sizes.
const RATES: Name = Name("linear_attn.A_log", "ssm_a");
const TIME_BIASES: Name = Name("linear_attn.dt_bias", "ssm_dt.bias");
const NORM: Name = Name("linear_attn.norm", "ssm_norm");
const OUTPUT: Name = Name("linear_attn.out_proj", "ssm_out");

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeltaNet {
    pub key_heads: usize,
    /// A multiple of the key heads.
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
}

pub(super) struct Declared {
    heads: DeltaHeads,
    first_head: usize,
    joined: Linear,
    taps: Operand,
    rates: Operand,
    time_biases: Operand,
    gain: Operand,
    /// Where its state begins in a slot.
    first_byte: usize,
    output: Linear,
}

impl DeltaNet {
    pub(super) fn declare(&self, needs: &mut Needs) -> Result<Declared, Obstacle> {
        let Self {
            key_heads,
            value_heads,
            key_size,
            value_size,
        } = *self;
        if !value_heads.is_multiple_of(needs.ranks) {
            return Err(format!(
                "its {value_heads} value heads (linear_num_value_heads) do not divide"
            ));
        }
        let ratio = value_heads / key_heads;
        // GGUF's converter reorders the value heads. Neighbours then read different key heads.
        let is_tiled = needs.storage.is_gguf && ratio > 1;
        let keys = match is_tiled || !key_heads.is_multiple_of(needs.ranks) {
            true => 0..key_heads,
            false => needs.part_of(key_heads),
        };
        let values = needs.part_of(value_heads);
        let heads = DeltaHeads {
            keys: keys.len(),
            values: values.len(),
            key_size,
            value_size,
            ratio,
            is_tiled,
        };

        let (key_width, value_width) = (key_heads * key_size, value_heads * value_size);
        let rows =
            |first, held: &Range<usize>, size| first + held.start * size..first + held.end * size;
        let channels = |name| {
            let held = [
                rows(0, &keys, key_size),
                rows(key_width, &keys, key_size),
                rows(2 * key_width, &values, value_size),
            ];
            held.map(|it| (name, 2 * key_width + value_width, it))
        };
        let by_head = |name| (name, value_heads, values.clone());
        let gates = [
            (OUTPUT_GATE, value_width, rows(0, &values, value_size)),
            by_head(BETA),
            by_head(TIME),
        ];
        let joined = Joined {
            gguf_whole: |name| match name {
                BETA | TIME => Some("ssm_beta_alpha"),
                _ => Some("attn_qkv_gate"),
            },
            ..needs.join([channels(QKV), gates].concat(), Order::Stacked)
        };
        let taps = Joined {
            row_shape: &[1, TAPS],
            ..needs.join(channels(CONVOLUTION), Order::Stacked)
        };
        let gain = needs.join([(NORM, value_size, 0..value_size)], Order::Stacked);
        let [rates, time_biases] = [RATES, TIME_BIASES].map(|name| {
            let joined = needs.join([by_head(name)], Order::Stacked);
            needs.vector(joined.with_suffix(""), heads.values, 0.0, 1.0)
        });
        if !needs.storage.is_gguf {
            needs.adjust(rates, |_, log| -log.exp());
        }
        Ok(Declared {
            heads,
            first_head: values.start - keys.start * ratio,
            joined: needs.input_matrix(joined, heads.joined_pitch(needs.sizes), false),
            taps: needs.vector(taps, heads.channels() * TAPS, 0.0, 1.0),
            rates,
            time_biases,
            gain: needs.vector(gain, value_size, 0.0, 1.0),
            first_byte: needs.slot(heads.values * heads.state_len() * size_of::<f32>()),
            output: needs.output_matrix(OUTPUT, value_width, false)?,
        })
    }
}

impl Declared {
    /// `counts` are the most sequences and the most chunks in the step.
    fn launch(&self, builder: &mut Builder, kernel: Delta, sums: Operand, counts: [usize; 2]) {
        let heads = self.heads;
        // All of a model's delta-nets have the same heads.
        let in_heads = |bytes| bytes / size_of::<f32>() / heads.state_len();
        let slot_heads = in_heads(builder.needs.slot_bytes);
        let (journal, sequences) = match builder.pass {
            Pass::Verify { .. } => {
                let per_row = slot_heads / heads.values * heads.entry_len();
                (builder.shared_words("journal", per_row), Operand::Sequences)
            }
            _ => (Null, Null),
        };
        let mut scratch = |label, bytes: usize| match kernel.is_chunked() {
            true => builder.words(label, bytes / 4),
            false => Null,
        };
        let args = delta::Named {
            mixed: scratch("mixed", 2 * heads.channels()),
            solved: scratch("solved", SOLVED_BYTES * heads.values),
            journal,
            sequences,
            requests: builder.requests(),
            rows: builder.row_list(0),
            runs: Operand::Runs,
            chunks: Operand::Chunks,
            sums,
            taps: self.taps,
            rates: self.rates,
            time_biases: self.time_biases,
            gain: self.gain,
            first_head: Number(self.first_head as u32),
            states: Operand::Slots,
            slot_heads: Number(slot_heads as u32),
            first_state: Number(in_heads(self.first_byte) as u32),
            output: self.input(builder),
        };
        let grid = kernel.grid(builder.rows, counts, slot_heads);
        builder.launch(Spec::Delta(kernel), grid, args);
    }
}

impl Emit for Declared {
    fn emit(&self, builder: &mut Builder) {
        let (heads, rows, sizes, target) =
            (self.heads, builder.rows, builder.sizes, builder.target);
        let sums = builder.unsplit_sums(self.joined);
        let (kernels, counts) = match builder.pass {
            Pass::Decode { .. } => (target.delta(sizes, heads, rows, false), [rows; 2]),
            Pass::Prefill { batch } => (
                target.delta(sizes, heads, rows, true),
                builder.runs_and_chunks(batch),
            ),
            Pass::Verify { batch, .. } => {
                let [verify, _] = target.delta_round(sizes, heads, rows);
                (vec![verify], [batch; 2])
            }
        };
        for kernel in kernels {
            self.launch(builder, kernel, sums, counts);
        }
    }

    /// The model's first delta-net does it for all.
    fn emit_commit(&self, builder: &mut Builder) {
        if let (0, Pass::Verify { batch, .. }) = (self.first_byte, builder.pass) {
            let [_, commit] = builder
                .target
                .delta_round(builder.sizes, self.heads, builder.rows);
            self.launch(builder, commit, Null, [batch; 2]);
        }
    }

    fn input(&self, builder: &mut Builder) -> Operand {
        builder.padded("remembered", self.output.shape[1], builder.input_type())
    }

    fn output(&self) -> Linear {
        self.output
    }
}
