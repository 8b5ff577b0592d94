//! The numbers by which GGUF names a tensor's type.

use crate::model::quant::blocks::BlockType;
use crate::model::quant::{DType, Format};

/// The type with this number, or its name if it is not implemented.
pub(super) fn format_of(number: u32) -> Result<Format, String> {
    Ok(match number {
        0 => Format::Plain(DType::F32),
        1 => Format::Plain(DType::F16),
        30 => Format::Plain(DType::Bf16),
        2 => Format::Blocks(BlockType::Q4_0),
        3 => Format::Blocks(BlockType::Q4_1),
        6 => Format::Blocks(BlockType::Q5_0),
        7 => Format::Blocks(BlockType::Q5_1),
        8 => Format::Blocks(BlockType::Q8_0),
        10 => Format::Blocks(BlockType::Q2_K),
        11 => Format::Blocks(BlockType::Q3_K),
        12 => Format::Blocks(BlockType::Q4_K),
        13 => Format::Blocks(BlockType::Q5_K),
        14 => Format::Blocks(BlockType::Q6_K),
        18 => Format::Blocks(BlockType::IQ3_XXS),
        20 => Format::Blocks(BlockType::IQ4_NL),
        21 => Format::Blocks(BlockType::IQ3_S),
        23 => Format::Blocks(BlockType::IQ4_XS),
        39 => Format::Blocks(BlockType::MXFP4),
        _ => return Err(name_of(number).map_or_else(|| format!("type {number}"), Into::into)),
    })
}

fn name_of(number: u32) -> Option<&'static str> {
    Some(match number {
        9 => "Q8_1",
        15 => "Q8_K",
        16 => "IQ2_XXS",
        17 => "IQ2_XS",
        19 => "IQ1_S",
        22 => "IQ2_S",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        29 => "IQ1_M",
        31 => "Q4_0_4_4",
        32 => "Q4_0_4_8",
        33 => "Q4_0_8_8",
        34 => "TQ1_0",
        35 => "TQ2_0",
        40 => "NVFP4",
        41 => "Q1_0",
        42 => "Q2_0",
        _ => return None,
    })
}
