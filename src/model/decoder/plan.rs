//! Which kernels make up a step of a given shape.

use crate::Bucket;
use crate::model::Config;
use crate::model::kernels::{Attention, Embed, Epilogue, Product, Sizes, Spec, Target};

pub(super) const MAX_ROWS: usize = 64;
/// A matrix unit takes eight rows at the price of two, so there is nothing between 1 and 8.
pub(super) const BATCH_LADDER: [u32; 5] = [1, 8, 16, 32, MAX_ROWS as u32];

/// What a step is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    /// Reads consecutive tokens of one prompt into the KV cache, and makes no logits.
    Prompt,
    /// Chooses the next token of each sequence. Top-k and top-p take one more kernel.
    Decode { cutoff: bool },
}

/// The key of a step's graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct StepKey {
    pub kind: Kind,
    pub bucket: Bucket,
}

#[derive(Clone, Copy)]
pub(super) struct StepPlan {
    pub sizes: Sizes,
    pub rows: usize,
    pub context: usize,
    pub embed: Embed,
    pub qkv: Product,
    pub head_norm: bool,
    pub attention: Attention,
    pub out: Product,
    pub gate_up: Product,
    pub down: Product,
    pub head: Product,
}

impl StepPlan {
    pub fn new(config: &Config, sizes: Sizes, target: Target, bucket: Bucket) -> Self {
        let (rows, context, hidden) = (
            bucket.batch as usize,
            bucket.context as usize,
            sizes.hidden_pitch,
        );
        let product = |epilogue, shape, bias, norm_of: Option<&Product>| {
            let mut product = target.product(sizes, rows, epilogue, shape);
            product.bias = bias;
            product.parts = norm_of.map_or(0, Product::blocks);
            product
        };
        let out = product(
            Epilogue::Residual,
            [hidden, sizes.attended_pitch],
            config.out_bias,
            None,
        );
        let down = product(Epilogue::Residual, [hidden, sizes.mlp_pitch], false, None);
        let after_qkv = if config.qk_norm {
            Epilogue::Plain
        } else {
            Epilogue::Rotate
        };
        Self {
            sizes,
            rows,
            context,
            embed: Embed {
                input: down.input,
                parts: down.blocks(),
            },
            qkv: product(
                after_qkv,
                [sizes.joined_pitch, hidden],
                config.qkv_bias,
                Some(&down),
            ),
            head_norm: config.qk_norm,
            attention: target.attention(sizes, rows, context),
            out,
            gate_up: product(
                Epilogue::Gate,
                [2 * sizes.mlp_pitch, hidden],
                false,
                Some(&out),
            ),
            down,
            head: product(
                Epilogue::Plain,
                [sizes.vocab_pitch, hidden],
                false,
                Some(&down),
            ),
        }
    }

    /// The kernels of every [`Kind`] of step with this shape.
    pub fn specs(self) -> impl Iterator<Item = Spec> {
        let products = [self.qkv, self.out, self.gate_up, self.down, self.head].map(Spec::Product);
        let others = [
            Spec::Embed(self.embed),
            Spec::Attention(self.attention),
            Spec::Cutoff,
            Spec::Pick,
        ];
        (products.into_iter().chain(others)).chain(self.head_norm.then_some(Spec::HeadNorm))
    }
}
