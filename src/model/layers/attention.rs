//! Grouped-query attention with rope, over pages of keys and values.
//!
//! Query, key and value are one matrix, with each rope pair in adjacent rows. A rank has some of the
//! heads: rows of that matrix, and columns of the output's.

use std::ops::Range;

use super::builder::{Builder, Emit, Pass};
use super::launch::Operand;
use super::needs::{Linear, Needs, Obstacle};
use super::rope::Rope;
use super::weights::{Name, Order};
use crate::model::kernels::attention::{self, Scores};
use crate::model::kernels::rotate::Rotation;
use crate::model::kernels::{Family, Heads, Spec};
use crate::model::quant::DType;

const QUERY: Name = Name("self_attn.q_proj", "attn_q");
const KEY: Name = Name("self_attn.k_proj", "attn_k");
const VALUE: Name = Name("self_attn.v_proj", "attn_v");
/// What the converter's `--fuse-qkv` makes of those three.
const GGUF_QKV: &str = "attn_qkv";
const OUTPUT: Name = Name("self_attn.o_proj", "attn_output");
const QUERY_NORM: Name = Name("self_attn.q_norm", "attn_q_norm");
const KEY_NORM: Name = Name("self_attn.k_norm", "attn_k_norm");
const SINKS: Name = Name("self_attn.sinks", "attn_sinks");

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub biases: Biases,
    /// Whether each query and key head is normalised before rope.
    pub head_norms: bool,
    /// Whether each value head is too, with no gain.
    pub norms_values: bool,
    /// Whether the keys' matrix also makes the values.
    pub keys_are_values: bool,
    /// Whether each head has a learnt score that attends to nothing.
    pub has_sinks: bool,
    /// Whether the queries' matrix also makes a gate for each output. That needs head norms and no
    /// biases, and so does a rope on part of the head.
    pub is_gated: bool,
    pub rope: Rope,
    /// What the product of a query and a key is multiplied by.
    pub scale: f32,
    /// How many positions a query attends to, its own included, unless that is all.
    pub window: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Biases {
    pub qkv: bool,
    pub output: bool,
}

impl Biases {
    /// A GGUF file says which there are only by holding them.
    pub fn in_gguf(has: impl Fn(&str) -> bool) -> Self {
        let has = |name: Name| has(&name.spelt(Some(0), "bias")[1]);
        Self {
            qkv: has(QUERY) || has(Name("", GGUF_QKV)),
            output: has(OUTPUT),
        }
    }
}

/// Whether a GGUF file has no matrix for the values of `layer`.
pub(crate) fn gguf_lacks_values(layer: usize, has: impl Fn(&str) -> bool) -> bool {
    let has = |name: Name| has(&name.spelt(Some(layer), "weight")[1]);
    !has(VALUE) && !has(Name("", GGUF_QKV))
}

pub(super) struct Declared {
    qkv: Linear,
    /// Null without head norms, as are the sinks without those.
    gains: Operand,
    sinks: Operand,
    output: Linear,
    rotation: Rotation,
    scores: Scores,
    cache: (Operand, usize),
}

impl Attention {
    pub(super) fn declare(&self, needs: &mut Needs) -> Result<Declared, Obstacle> {
        let Self {
            heads,
            kv_heads,
            head_size: size,
            ..
        } = *self;
        let ranks = needs.ranks;
        if !heads.is_multiple_of(ranks) {
            return Err(format!(
                "its {heads} heads (num_attention_heads) do not divide"
            ));
        }
        if !kv_heads.is_multiple_of(ranks) && !ranks.is_multiple_of(kv_heads) {
            return Err(format!(
                "its {kv_heads} KV heads (num_key_value_heads) neither divide nor repeat evenly"
            ));
        }
        let (queries, keys) = (needs.part_of(heads), needs.part_of(kv_heads));
        let held = Heads::new(needs.sizes, queries.len(), keys.len(), size, self.is_gated);
        let (query_rows, paired) = (size << u8::from(self.is_gated), self.rope.paired(size));
        let piece = |name, all, held: &Range<usize>, rows| {
            (name, all * rows, held.start * rows..held.end * rows)
        };
        let order = Order::Paired {
            distance: if needs.storage.pairs_are_adjacent {
                1
            } else {
                paired / 2
            },
            head_rows: [query_rows, size],
        };

        let pieces = [
            piece(QUERY, heads, &queries, query_rows),
            piece(KEY, kv_heads, &keys, size),
            piece(
                if self.keys_are_values { KEY } else { VALUE },
                kv_heads,
                &keys,
                size,
            ),
        ];
        let mut qkv = needs.join(pieces, order);
        if !self.keys_are_values {
            qkv.gguf_whole = |_| Some(GGUF_QKV);
        }
        let sinks = needs.join([(SINKS, heads, queries)], Order::Stacked);
        let gains = needs.join([QUERY_NORM, KEY_NORM].map(|it| (it, size, 0..size)), order);
        let gains = match self.head_norms {
            true => needs.vector(gains, 2 * size, needs.gain_offset, 1.0),
            false => Operand::Null,
        };
        // Rope multiplies the pairs of both the query and the key by its magnitude. The scores' scale
        // does that for the whole head, and the query's gains undo it for the rest.
        let square = self.rope.magnitude().powi(2);
        needs.adjust(gains, move |at, gain| match (paired..size).contains(&at) {
            true => gain / square,
            false => gain,
        });
        Ok(Declared {
            qkv: needs.input_matrix(qkv, held.joined_pitch, self.biases.qkv),
            gains,
            sinks: match self.has_sinks {
                true => needs.vector(sinks, held.queries, 0.0, 1.0),
                false => Operand::Null,
            },
            output: needs.output_matrix(OUTPUT, heads * size, self.biases.output)?,
            rotation: Rotation {
                heads: held,
                first_pair: needs.rope(self.rope.frequencies(size)),
                norms_values: self.norms_values,
            },
            scores: Scores {
                heads: held,
                scale: self.scale * square,
                window: self.window,
                has_sinks: self.has_sinks,
            },
            cache: needs.cache(self.window, held.kv * 2 * held.pitch * DType::F16.bytes()),
        })
    }
}

impl Declared {
    fn queries(&self, builder: &mut Builder) -> Operand {
        let heads = self.scores.heads;
        builder.padded("queries", heads.queries * heads.pitch, DType::F32)
    }
}

impl Emit for Declared {
    fn emit(&self, builder: &mut Builder) {
        let (heads, (cache, group)) = (self.scores.heads, self.cache);
        let queries = self.queries(builder);
        let target = builder.target.for_family(Family::Attention);
        let (input, rows) = (builder.input_type(), builder.rows);
        let (mut kernel, splits, tiles) = match builder.pass {
            Pass::Decode { context } | Pass::Verify { context, .. } => {
                let context = context.min(self.scores.window.unwrap_or(context));
                let kernel = target.decode_attention(self.scores, input, rows, context);
                (kernel, target.context_splits(&kernel, rows, context), rows)
            }
            Pass::Prefill { batch } => {
                let kernel = target.prefill_attention(self.scores, input);
                let (tokens, tiles) = builder.tiles(kernel.tokens, batch);
                (kernel, tokens.div_ceil(kernel.tokens), tiles)
            }
        };
        // A row of drafts needs the keys of the rows before it, which other blocks would be making.
        let joined = (kernel.can_rotate() && !matches!(builder.pass, Pass::Verify { .. }))
            .then(|| builder.joined_heads(self.qkv, self.gains))
            .flatten();
        let [joined, bias, gains, rope] = match joined {
            Some(joined) => {
                kernel.rotation = Some(self.rotation);
                [joined, self.qkv.bias, self.gains, builder.rope()]
            }
            None => {
                let joined =
                    builder.rotate(self.qkv, self.rotation, self.gains, queries, self.cache);
                [joined, Operand::Null, Operand::Null, Operand::Null]
            }
        };
        let partials = if kernel.merges {
            splits * kernel.partial_len()
        } else {
            0
        };
        let args = attention::Named {
            rows: builder.row_list(group),
            tiles: Operand::Tiles,
            tables: Operand::Tables(group),
            table_pitch: Operand::TablePitch,
            joined,
            bias,
            gains,
            rope,
            queries,
            cache,
            sinks: self.sinks,
            output: self.input(builder),
            partials: builder.words("partials", partials),
            arrivals: builder.words("arrivals", heads.queries),
        };
        builder.launch(Spec::Attention(kernel), kernel.grid(splits, tiles), args);
    }

    fn emit_state(&self, builder: &mut Builder) {
        let queries = self.queries(builder);
        builder.rotate(self.qkv, self.rotation, self.gains, queries, self.cache);
    }

    fn input(&self, builder: &mut Builder) -> Operand {
        builder.padded("attended", self.output.shape[1], builder.input_type())
    }

    fn output(&self) -> Linear {
        self.output
    }
}
