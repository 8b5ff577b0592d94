//! Keys and values at the edge of what the f16 cache can hold.
//!
//! Multiplying one bf16 matrix by a power of two and dividing its partner by the same is exact, so
//! transformers gives the scaled model the tokens of the plain one.

use std::fs;

use half::bf16;
use hipgraph::Device;
use hipgraph::model::{Checkpoint, Error};
use safetensors::SafeTensors;

use crate::harness::{Case, Outcome, cases};
use crate::load;
use crate::references::{Reference, check};

pub const CASES: &[Case] = cases![Everywhere:
    huge_keys_give_the_right_tokens_or_an_error,
    huge_values_give_the_right_tokens_or_an_error,
];

fn huge_keys_give_the_right_tokens_or_an_error(device: &Device) -> Outcome {
    right_or_refused(device, "k_proj", "q_proj")
}

fn huge_values_give_the_right_tokens_or_an_error(device: &Device) -> Outcome {
    right_or_refused(device, "v_proj", "o_proj")
}

fn right_or_refused(device: &Device, grown: &str, shrunk: &str) -> Outcome {
    let reference = Reference::all("llama/reference.json")?.remove(0);
    let mut refused = Vec::new();
    for power in [12, 14, 15, 20] {
        let folder = tempfile::tempdir()?;
        let config = folder.path().join("config.json");
        fs::copy("tests/fixtures/llama/config.json", config)?;
        let mut weights = fs::read("tests/fixtures/llama/model.safetensors")?;
        scale(&mut weights, grown, 2f32.powi(power))?;
        scale(&mut weights, shrunk, 2f32.powi(-power))?;
        fs::write(folder.path().join("model.safetensors"), weights)?;

        let mut decoder = load(device, &Checkpoint::open(folder.path())?, |_| ())?;
        if let Err(error) = check(&mut decoder, &[(&reference, reference.tokens.len())]) {
            let is_refusal = matches!(error.downcast_ref(), Some(Error::NotFinite));
            assert!(is_refusal, "times 2^{power}: {error}");
            refused.push(power);
        }
    }
    assert!(
        !refused.contains(&12) && refused.contains(&20),
        "{refused:?}"
    );
    Ok(())
}

/// Multiplies each tensor with `part` in its name, in a safetensors file of bf16.
fn scale(file: &mut [u8], part: &str, factor: f32) -> Outcome {
    let (header_bytes, metadata) = SafeTensors::read_metadata(file)?;
    let data = &mut file[size_of::<u64>() + header_bytes..];
    for (_, tensor) in metadata.tensors().iter().filter(|it| it.0.contains(part)) {
        let (start, end) = tensor.data_offsets;
        for bytes in data[start..end].as_chunks_mut().0 {
            *bytes = (bf16::from_le_bytes(*bytes) * bf16::from_f32(factor)).to_le_bytes();
        }
    }
    Ok(())
}
