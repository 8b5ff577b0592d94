//! A checkpoint in block-scaled FP8, which `scripts/make_fp8.py` writes with its references.
//! `split.rs` has it too.

use hipgraph::Device;
use hipgraph::model::Error;
use safetensors::Dtype;

use crate::gguf::in_batches;
use crate::harness::{Case, Outcome, cases};
use crate::references::matches;
use crate::scheduling::request;
use crate::scratch::Scratch;
use crate::{answer, ids, load, tiny};

pub const CASES: &[Case] = cases![
    Everywhere:
        fp8_matches_alone,
        fp8_with_a_nan_among_its_codes_is_an_error;
    Gpus:
        fp8_matches_in_batches;
    Cpu:
        fp8_experts_may_lie_beside_unquantised_ones;
];

const NAME: &str = "qwen3_fp8";

fn fp8_matches_alone(device: &Device) -> Outcome {
    matches(device, &tiny(NAME)?, &format!("{NAME}/reference.json"))
}

fn fp8_matches_in_batches(device: &Device) -> Outcome {
    in_batches(device, NAME)
}

fn fp8_with_a_nan_among_its_codes_is_an_error(device: &Device) -> Outcome {
    let model = Scratch::of(NAME).edit_tensors(|tensors| {
        let (.., codes) = tensors
            .get_mut("model.layers.0.mlp.down_proj.weight")
            .unwrap();
        *codes.last_mut().unwrap() = 0xff;
    });
    let mut decoder = load(device, &model.open()?, |_| ())?;
    let error = answer(&mut decoder, &request(3..9, 2)).unwrap_err();
    assert!(
        matches!(error.downcast_ref(), Some(Error::NotFinite)),
        "{error}"
    );
    Ok(())
}

/// One expert's matrix is all zeros, in FP8 and then in f32.
fn fp8_experts_may_lie_beside_unquantised_ones(device: &Device) -> Outcome {
    for expert in [0, 2] {
        let name = format!("model.layers.1.mlp.experts.{expert}.up_proj.weight");
        let answer_with = |dtype: Dtype| {
            let model = Scratch::of(NAME).edit_tensors(|tensors| {
                let (stored, _, bytes) = tensors.get_mut(&name).unwrap();
                (*stored, *bytes) = (dtype, vec![0; bytes.len() * dtype.bitsize() / 8]);
                if dtype == Dtype::F32 {
                    tensors.remove(&format!("{name}_scale_inv"));
                }
            });
            answer(
                &mut load(device, &model.open()?, |_| ())?,
                &request(3..9, 4),
            )
        };
        let (ours, expected) = (answer_with(Dtype::F32)?, answer_with(Dtype::F8_E4M3)?);
        assert_eq!(ids(&ours), ids(&expected));
        assert!((ours.iter().zip(&expected)).all(|(a, b)| (a.logprob - b.logprob).abs() < 0.01));
    }
    Ok(())
}
