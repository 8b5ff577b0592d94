//! The tensors of a checkpoint, which only the decoder sees.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use super::Checkpoint;
use crate::model::formats::gguf::open_part;
use crate::model::formats::weights_file::Contents;
use crate::model::quant::blocks::BlockType;
use crate::model::quant::{Arrangement, DType, Format, Rows, Tensor};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

pub(super) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures")
        .join(name)
}

/// The tied `llama` fixture with a stored head: the embedding after `edit`.
fn with_stored_head(dir: &Path, edit: impl Fn(&mut [u8])) -> Checkpoint {
    let bytes = fs::read(fixture("llama/model.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let embedding = file.tensor(EMBEDDING).unwrap();
    let mut head = embedding.data().to_vec();
    edit(&mut head);
    let mut tensors = file.tensors();
    let view = TensorView::new(embedding.dtype(), embedding.shape().into(), &head).unwrap();
    tensors.push((HEAD.into(), view));
    safetensors::serialize_to_file(tensors, None, &dir.join("model.safetensors")).unwrap();
    fs::copy(fixture("llama/config.json"), dir.join("config.json")).unwrap();
    Checkpoint::open(dir).unwrap()
}

#[test]
fn each_type_converts_from_unaligned_bytes() {
    for (dtype, padded) in [
        (DType::Bf16, &[9, 0xC0, 0x3F, 0x00, 0xC0][..]),
        (DType::F16, &[9, 0x00, 0x3E, 0x00, 0xC0]),
        (DType::F32, &[9, 0, 0, 0xC0, 0x3F, 0, 0, 0, 0xC0]),
    ] {
        let bytes = &padded[1..];
        let format = Format::Plain(dtype);
        assert_eq!(Tensor { format, bytes }.to_f32(), [1.5, -2.0]);
        assert_eq!(bytes.len(), 2 * dtype.bytes());
    }
}

#[test]
fn every_shard_gives_the_bytes_that_safetensors_reads() {
    let checkpoint = Checkpoint::open(fixture("llama3")).unwrap();
    assert!(checkpoint.files.len() > 1);
    for file in &checkpoint.files {
        let bytes = fs::read(file.path()).unwrap();
        for (name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
            assert_eq!(
                checkpoint.tensor(&name).unwrap().bytes,
                view.data(),
                "{name}"
            );
        }
    }
}

#[test]
fn a_released_tensor_still_reads_the_same() {
    for name in ["llama3", "gguf/llama3"] {
        let checkpoint = Checkpoint::open(fixture(name)).unwrap();
        let tensor = checkpoint.tensor(HEAD).unwrap();
        let before = tensor.to_f32();

        checkpoint.release(tensor.bytes);

        assert_eq!(tensor.to_f32(), before);
    }
}

#[test]
fn a_stored_head_equal_to_the_embedding_stays_tied() {
    let dir = tempfile::tempdir().unwrap();
    let checkpoint = with_stored_head(dir.path(), |_| ());

    assert!(checkpoint.config.tied_head);
    assert!(checkpoint.tensor(HEAD).is_err());
}

#[test]
fn a_stored_head_that_differs_is_used() {
    let dir = tempfile::tempdir().unwrap();
    let checkpoint = with_stored_head(dir.path(), |head| *head.last_mut().unwrap() ^= 0x80);

    assert!(!checkpoint.config.tied_head);
    let [head, embedding] = [HEAD, EMBEDDING].map(|name| checkpoint.tensor(name).unwrap().bytes);
    assert_ne!(head, embedding);
}

#[test]
fn each_gguf_type_unpacks_to_the_values_that_the_gguf_package_gives() {
    let (file, _) = open_part(&fixture("gguf/blocks.gguf"), &Contents::map)
        .unwrap()
        .unwrap();
    let tensor = |name: &str| {
        let (_, entry) = file.entries().iter().find(|(it, _)| it == name).unwrap();
        file.tensor(name, entry).unwrap()
    };
    for name in [
        "F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K",
        "MXFP4", "IQ4_NL", "IQ4_XS", "Q3_K", "Q2_K", "IQ3_S", "IQ3_XXS",
    ] {
        let unpacked = tensor(&format!("{name}.unpacked")).bytes;
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(unpacked);
        let half = expected.len() / 2;
        assert!(half >= 512);
        assert_eq!(tensor(name).to_f32(), expected, "{name}");
        assert_eq!(
            tensor(name).row(1, half).to_f32(),
            expected[half..],
            "{name}"
        );
    }
}

#[test]
fn any_slice_of_fp8_unpacks_to_the_values_that_pytorch_gives() {
    let bytes = fs::read(fixture("fp8_codes.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let tensor = |name, format| Tensor {
        format,
        bytes: file.tensor(name).unwrap().data(),
    };
    let floats = |name| tensor(name, Format::Plain(DType::F32));
    let rows = Rows {
        first: 1,
        arrangement: Arrangement::ScaledSquares(floats("scales")),
        ..tensor("codes", Format::Blocks(BlockType::FP8)).into()
    };
    for (row, held) in
        (0..129).flat_map(|row| [0..131, 0..70, 70..131, 128..131].map(|it| (row, it)))
    {
        let (format, bytes) = &rows.row(row, 131, held.clone());
        let values = Tensor {
            format: *format,
            bytes,
        }
        .to_f32();
        let (values, padding) = values.split_at(held.len());
        assert_eq!(values, &floats("unpacked").row(1 + row, 131).to_f32()[held]);
        assert!(padding.iter().all(|it| *it == 0.0));
    }
}

#[test]
fn quantising_gives_the_blocks_that_the_gguf_package_gives() {
    let values = Vec::from_iter((0..32).map(|at| ((at * at * 37) % 101 - 60) as f32 / 64.0));
    let q8_0 = "8f1f81cfe4c139a3a94ce01108c722442cdc283b15b6f3f8c32a834e0b8ead94178c";
    let q4_0 = "802fb0c596347c7243bd06d999143a1c9b16";
    for (kind, hex) in [(BlockType::Q8_0, q8_0), (BlockType::Q4_0, q4_0)] {
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let block = Vec::from_iter((0..hex.len()).step_by(2).map(byte));
        let (ours, theirs) = (kind.quantize(&values), kind.group(&block, 0));
        assert_eq!((ours.codes, ours.steps), (theirs.codes, theirs.steps));
        assert_eq!(kind.values(&kind.quantize(&[0.0; 5])), [0.0; 32]);
        assert!(kind.values(&kind.quantize(&[1.0, f32::NAN, 2.0]))[1].is_nan());
    }
}
