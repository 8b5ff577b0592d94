//! Each kernel against its Rust twin, on random inputs. They need a GPU, and fail without one:
//! `HIPGRAPH_TEST_BACKEND=hip cargo test --lib -- --ignored`.

mod rig;

use bytemuck::cast_slice;

use self::rig::{Value, compare, given, gpu, input, launch, noise, output};
use super::*;
use crate::model::Config;

const SLOTS: usize = 2;

fn sizes(weight_type: DType, head_size: usize) -> Sizes {
    let mut config = Config::shape("smollm2-135m").unwrap();
    (config.hidden_size, config.vocab_size) = (120, 2100);
    (config.heads, config.kv_heads, config.head_size) = (4, 1, head_size);
    Sizes::new(&config, weight_type)
}

/// `live` consecutive positions that end at `length`, and pad rows up to `count`.
fn rows(count: usize, live: usize, length: usize) -> Value {
    let settled = (length - live) as u32;
    let row = |position| Row {
        slot: 1,
        position,
        length: position + 1,
        settled,
    };
    let mut rows: Vec<_> = (settled..length as u32).map(row).collect();
    rows.resize(count, bytemuck::Zeroable::zeroed());
    given(&rows)
}

/// The turns, queries, cache and capacity of a rotation.
fn rotation(sizes: Sizes, count: usize, live: usize, capacity: usize) -> Vec<Value> {
    let (queries, cached) = (
        sizes.heads * sizes.head_pitch,
        SLOTS * capacity * sizes.cached_per_token(),
    );
    vec![
        input(DType::F32, count * sizes.head_size),
        output(DType::F32, count * queries, live * queries),
        output(DType::F16, cached, cached),
        Value::Scalar(capacity as u32),
    ]
}

/// Checks a few outputs of a product, tiled as one with `shape` is.
fn check_product(weight_type: DType, count: usize, epilogue: Epilogue, shape: [usize; 2]) {
    let ((device, target), sizes) = (gpu(), sizes(weight_type, 10));
    let (outputs, live) = (sizes.joined_pitch, count - count / 8);
    let (mut product, [_, columns]) = (target.product(sizes, count, epilogue, shape), shape);
    product.outputs = outputs;
    product.bias = epilogue != Epilogue::Gate;
    product.parts = if epilogue == Epilogue::Residual {
        0
    } else {
        70
    };
    let per_row = |dtype, len: usize| output(dtype, count * len, live * len);
    let bound = (columns as f32).sqrt().recip() * 3.0;
    let mut values = vec![
        Value::Buffer(noise(weight_type, outputs * columns, (-bound, bound)), None),
        input(DType::F32, outputs),
        rows(count, live, 70),
        input(product.input, count * columns),
        Value::Buffer(noise(DType::F32, count * 70, (0.0, 2.0)), None),
    ];
    values.extend(match epilogue {
        Epilogue::Plain => vec![per_row(DType::F32, outputs)],
        Epilogue::Rotate => rotation(sizes, count, live, 71),
        Epilogue::Gate => vec![per_row(product.input, outputs / 2)],
        Epilogue::Residual => vec![
            input(DType::F32, outputs),
            per_row(DType::F32, outputs),
            per_row(product.input, outputs),
            per_row(DType::F32, product.blocks()),
        ],
    });
    compare(
        &device,
        sizes,
        Spec::Product(product),
        [product.blocks(), 1, 1],
        &values,
    );
}

const EPILOGUES: [Epilogue; 4] = [
    Epilogue::Plain,
    Epilogue::Rotate,
    Epilogue::Gate,
    Epilogue::Residual,
];

#[test]
#[ignore = "needs a GPU"]
fn gemv_matches_its_twin() {
    // The widest needs several waves for a weight row, and two slabs.
    for (epilogue, columns) in EPILOGUES.into_iter().zip([16_448, 64, 576, 2112]) {
        check_product(DType::Bf16, 1, epilogue, [64, columns]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_plain_batched_product_matches_its_twin() {
    for (epilogue, weight_type) in EPILOGUES
        .into_iter()
        .zip([DType::F16, DType::F32].into_iter().cycle())
    {
        check_product(weight_type, 8, epilogue, [64, 192]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_product_on_matrix_units_matches_its_twin() {
    for (epilogue, (count, columns)) in
        EPILOGUES
            .into_iter()
            .zip([(8, 2368), (16, 64), (32, 192), (64, 576)])
    {
        // The more outputs, the wider the tile and the fewer its waves.
        for outputs in [64, 3072, 8192] {
            check_product(DType::Bf16, count, epilogue, [outputs, columns]);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn attention_matches_its_twin() {
    let (device, target) = gpu();
    // One span; several; splits, some of them empty; a head that leaves lanes idle.
    for (head_size, count, length, context, splits) in [
        (64, 1, 70, 256, 1),
        (128, 1, 300, 512, 1),
        (64, 1, 400, 4096, 6),
        (20, 8, 270, 512, 2),
    ] {
        let (sizes, live) = (sizes(DType::Bf16, head_size), count.min(3));
        let attention = target.attention(sizes, count, context);
        let mut queries = noise(
            DType::F32,
            count * sizes.heads * sizes.head_pitch,
            (-6.0, 6.0),
        );
        for head in queries.chunks_mut(4 * sizes.head_pitch) {
            head[4 * head_size..].fill(0);
        }
        let attended = count * sizes.attended_pitch;
        let values = [
            rows(count, live, length),
            given(&queries),
            input(DType::F16, SLOTS * length * sizes.cached_per_token()),
            Value::Scalar(length as u32),
            output(attention.input, attended, attended),
            input(DType::F32, count * splits * Attention::partial_len(sizes)),
            given(&vec![0u32; count * sizes.heads]),
        ];
        let grid = [sizes.heads / attention.heads, splits, count];
        compare(&device, sizes, Spec::Attention(attention), grid, &values);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn head_norm_matches_its_twin() {
    let (device, sizes) = (gpu().0, sizes(DType::Bf16, 136));
    // Values are not normalised, so the second bound takes some past what the cache can hold.
    for bound in [1.0, 1e5] {
        let joined = noise(DType::F32, 3 * sizes.joined_pitch, (-bound, bound));
        let mut values = vec![rows(3, 2, 5), given(&joined), input(DType::F32, 2 * 136)];
        values.extend(rotation(sizes, 3, 2, 6));
        let grid = [sizes.joined_heads(), 3, 1];
        compare(&device, sizes, Spec::HeadNorm, grid, &values);
    }
}

fn sequences(temperature: f32, top_k: u32, top_p: f32) -> Vec<u8> {
    let sequence = Sequence {
        token: 17,
        position: 1000,
        seed: 99,
        temperature,
        top_p,
        top_k,
        unused: 0,
    };
    cast_slice(&[sequence; SLOTS]).to_vec()
}

#[test]
#[ignore = "needs a GPU"]
fn embed_matches_its_twin() {
    for (weight_type, input_type) in [(DType::Bf16, DType::Bf16), (DType::F16, DType::F32)] {
        let sizes = Sizes {
            vocab: 20,
            ..sizes(weight_type, 10)
        };
        let (pitch, prompt) = (
            sizes.hidden_pitch,
            RowRequest {
                slot: 0,
                position: 7,
                token: 3,
            },
        );
        let whole = |dtype, len: usize| output(dtype, 3 * len, 3 * len);
        let values = [
            given(&[RowRequest::next_of(1), prompt, RowRequest::PAD]),
            given(&sequences(0.0, 0, 1.0)),
            input(weight_type, sizes.vocab * pitch),
            input(DType::F32, pitch),
            input(DType::F32, 5),
            Value::Record(vec![1; 3 * size_of::<Row>()]),
            whole(DType::F32, 10),
            whole(DType::F32, pitch),
            whole(input_type, pitch),
            whole(DType::F32, 300),
        ];
        let embed = Embed {
            input: input_type,
            parts: 300,
        };
        compare(&gpu().0, sizes, Spec::Embed(embed), [3, 1, 1], &values);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cutoff_and_pick_match_their_twins() {
    let (device, sizes) = (gpu().0, sizes(DType::Bf16, 10));
    let logits = noise(DType::F32, 2 * sizes.vocab_pitch, (-9.0, 9.0));
    for (temperature, top_k, top_p) in [
        (0.0, 0, 1.0),
        (1.0, 40, 1.0),
        (0.5, 0, 0.8),
        (4.0, 900, 0.3),
    ] {
        let sequences = sequences(temperature, top_k, top_p);
        let values = [
            rows(2, 1, 9),
            given(&sequences),
            given(&logits),
            Value::Record(vec![0; 16]),
        ];
        let [ours, cutoffs] = [&device, &Device::cpu()]
            .map(|it| launch(it, sizes, Spec::Cutoff, [2, 1, 1], &values).remove(3));
        assert_eq!(ours, cutoffs, "{temperature} {top_k} {top_p}");

        let blocks = pick_blocks(sizes);
        let values = [
            rows(2, 1, 9),
            given(&logits),
            given(&cutoffs),
            Value::Scalar(1),
            Value::Record(sequences),
            Value::Record(vec![0; 2 * size_of::<Choice>()]),
            input(DType::F32, 2 * 4 * blocks),
            given(&[0u32; 2]),
        ];
        compare(&device, sizes, Spec::Pick, [blocks, 2, 1], &values);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn randomise_matches_its_twin() {
    let mut values = vec![output(DType::Bf16, 5 * 320, 5 * 320)];
    values.extend([5, 300, 320, 77].map(Value::Wide));
    values.push(Value::Scalar(2f32.to_bits()));
    compare(
        &gpu().0,
        sizes(DType::Bf16, 10),
        Spec::Randomise,
        [2, 1, 1],
        &values,
    );
}
