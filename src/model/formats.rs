//! A model's files: JSON, safetensors and GGUF. These are names and bytes, and know no family.

pub(crate) mod files;
pub(crate) mod gguf;
pub(crate) mod json;
pub(crate) mod shards;
pub(crate) mod weights_file;
