//! The small kernels that work on each row by itself.

use super::rig::{Card, Case};
use super::values::{GREEDY, Value, cache, given, input, noise, output, rotation, rows, sizes};
use crate::model::kernels::*;
use crate::model::quant::DType::{self, Bf16, F16, F32};
use crate::model::quant::packing::Packing;

fn record<T>(count: usize) -> Value {
    Value::Record(vec![1; count * size_of::<T>()])
}

pub fn rotations(_: &Card, cases: &mut Vec<Case>) {
    // Values are not normalised, so the large bound takes some past what the cache can hold.
    for (head_size, bound, splits, has_gains) in [
        (136, 1.0, 1, true),
        (136, 1e5, 1, true),
        (10, 1.0, 5, false),
        (512, 1.0, 1, true),
    ] {
        let sizes = Sizes {
            rope_pairs: 260,
            ..sizes(Bf16)
        };
        let kernel @ rotate::Rotation { heads, .. } = rotation(sizes, head_size);
        let (joined, queries) = (heads.joined_pitch, heads.queries * heads.pitch);
        let args = rotate::Named {
            rows: rows(3, 2),
            sums: given(&noise(F32, splits * 3 * joined, (-bound, bound))),
            splits: Value::Scalar(splits as u32),
            bias: input(F32, joined).only_if(!has_gains),
            gains: input(F32, 2 * head_size).only_if(has_gains),
            rope: input(F32, 3 * 2 * sizes.rope_pairs),
            queries: output(F32, 3 * queries, 3 * queries),
            cache: cache(heads, 2),
        };
        cases.push(Case::comparing(
            sizes,
            Spec::Rotate(kernel),
            kernel.grid(3),
            args.into_list(),
        ));
    }
}

pub fn add_norms(_: &Card, cases: &mut Vec<Case>) {
    for (dtype, pitch, splits, post_norm, scale) in [
        (Bf16, 128, 0, false, 1.0),
        (F16, 2112, 5, false, 1.0),
        (F32, 576, 1, false, 0.22),
        (F16, 2560, 2, true, 1.0),
        (Bf16, 2816, 8, true, 1.0),
    ] {
        // The last is Gemma 4's, with all that it can have.
        let (has_beside, norms) = if splits == 8 { (true, 3) } else { (false, 1) };
        let sizes = Sizes {
            hidden: pitch,
            hidden_pitch: pitch,
            ..sizes(dtype)
        };
        let args = add_norm::Named {
            rows: rows(3, 2),
            sums: input(F32, splits.max(1) * 3 * pitch),
            splits: Value::Scalar(splits as u32),
            bias: input(F32, pitch).only_if(splits > 1),
            post_gain: input(F32, pitch).only_if(post_norm),
            beside_sums: input(F32, 2 * 3 * pitch).only_if(has_beside),
            beside_splits: Value::Scalar(2),
            beside_gains: input(F32, 2 * pitch).only_if(has_beside),
            residual_scale: given(&[0.7f32]).only_if(has_beside),
            gain: input(F32, norms * pitch),
            residual: output(F32, 3 * pitch, 3 * pitch),
            normed: output(dtype, norms * 3 * pitch, norms * 3 * pitch),
        };
        cases.push(Case::comparing(
            sizes,
            Spec::AddNorm(add_norm::AddNorm {
                input: dtype,
                post_norm,
                scale,
                has_beside,
                norms,
            }),
            [3, 1, 1],
            args.into_list(),
        ));
    }
}

pub fn gates(_: &Card, cases: &mut Vec<Case>) {
    use gate::Activation::{Gelu, Silu};
    for (dtype, activation) in [(Bf16, Silu), (F16, Gelu), (F32, Silu), (F32, Gelu)] {
        let sizes = sizes(dtype);
        let kernel = gate::Gate {
            input: dtype,
            activation,
            pitch: 2112,
        };
        let len = 3 * kernel.pitch;
        let args = gate::Named {
            rows: rows(3, 2),
            pairs: given(&noise(dtype, 2 * len, (-100.0, 100.0))),
            output: output(dtype, len, len),
        };
        cases.push(Case::comparing(
            sizes,
            Spec::Gate(kernel),
            kernel.grid(3),
            args.into_list(),
        ));
    }
}

pub fn gathers(_: &Card, cases: &mut Vec<Case>) {
    for (from, to) in [(Bf16, F32), (F16, F16)] {
        let sizes = sizes(from);
        let (hidden, inner) = (sizes.hidden_pitch, 64);
        let args = gather::Named {
            sampled: given(&[1, 4, NONE]),
            from_rows: rows(6, 5),
            from_residual: input(F32, 6 * hidden),
            from_inner: input(from, 6 * inner),
            rows: record::<Row>(3),
            residual: output(F32, 3 * hidden, 3 * hidden),
            inner: output(to, 3 * inner, 3 * inner),
        };
        cases.push(Case::comparing(
            sizes,
            Spec::Gather(gather::Gather {
                from,
                to,
                inner_pitch: inner,
            }),
            [3, 1, 1],
            args.into_list(),
        ));
    }
}

pub fn embeddings(_: &Card, cases: &mut Vec<Case>) {
    for (weight_type, dtype, parts) in [(Bf16, Bf16, 0), (F16, F16, 300), (F16, F32, 3)] {
        let sizes = sizes(weight_type);
        let table = input(weight_type, sizes.vocab_pitch * sizes.hidden_pitch);
        cases.push(embedding(sizes, dtype, parts, None, table));
    }
}

pub(super) fn embedding(
    sizes: Sizes,
    dtype: DType,
    parts: usize,
    packing: Option<Packing>,
    embedding: Value,
) -> Case {
    let embed = embed::Embed {
        input: dtype,
        scale: 1.5,
        parts,
        packing,
        vocab_share: sizes.vocab,
        groups: 1 + parts % 2,
    };
    let pitch = sizes.hidden_pitch;
    let prompt = RowRequest {
        ahead: 0,
        snapshot: NONE,
        slot: 0,
        position: 7,
        token: 27,
        pages: [2, 6],
    };
    let whole = |dtype: DType, len: usize| output(dtype, 3 * len, 3 * len);
    let args = embed::Named {
        requests: given(&[
            RowRequest::decode(1, 31 + u32::from(parts == 0), [5, 3]),
            prompt,
            RowRequest::PAD,
        ]),
        runs: Value::Null,
        sequences: given(&[GREEDY; 2]),
        repeats: Value::Scalar(0),
        text: Value::Null,
        text_pitch: Value::Scalar(0),
        lead: Value::Scalar(0),
        embedding,
        // One of the two live rows has an earlier token.
        first_token: Value::Scalar(20),
        gain: input(F32, pitch),
        frequencies: input(F32, sizes.rope_pairs),
        tables: Value::Record(vec![0; 2 * 80 * size_of::<u32>()]),
        table_pitch: Value::Scalar(80),
        rows: record::<Row>(GROUP_ROWS + 3),
        rope: whole(F32, 2 * sizes.rope_pairs),
        residual: whole(F32, pitch),
        input: whole(embed.input, pitch),
        squares: whole(F32, 300),
    };
    Case::comparing(sizes, Spec::Embed(embed), [3, 1, 1], args.into_list())
}

pub fn random_weights(_: &Card, cases: &mut Vec<Case>) {
    let args = random::Named {
        weights: output(Bf16, 5 * 320, 5 * 320),
        rows: Value::Wide(5),
        columns: Value::Wide(300),
        pitch: Value::Wide(320),
        seed: Value::Wide(77),
        bound: Value::Scalar(2f32.to_bits()),
    };
    cases.push(Case::comparing(
        sizes(Bf16),
        Spec::Randomise,
        [2, 1, 1],
        args.into_list(),
    ));
}

pub fn fold_and_cap(_: &Card, cases: &mut Vec<Case>) {
    let sizes = sizes(Bf16);
    let len = 3 * 2 * sizes.hidden_pitch;
    let args = fold::Named {
        sums: output(F32, len, len),
        splits: Value::Scalar(3),
    };
    cases.push(Case::comparing(
        sizes,
        Spec::Fold,
        [2, 1, 1],
        args.into_list(),
    ));

    let len = 2 * sizes.vocab_pitch;
    let args = cap::Named {
        logits: output(F32, len, len),
    };
    cases.push(Case::comparing(
        sizes,
        Spec::Cap(0.4),
        cap::grid(sizes, 2),
        args.into_list(),
    ));
}
