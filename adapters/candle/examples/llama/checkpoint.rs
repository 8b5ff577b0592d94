//! A Llama checkpoint, from a folder or the Hugging Face hub.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Config, LlamaConfig};
use serde_json::Value;
use tokenizers::Tokenizer;

pub struct Checkpoint {
    folder: PathBuf,
}

impl Checkpoint {
    /// `model` is a folder, or else the name of a model on the hub.
    pub fn locate(model: &str) -> Result<Self> {
        #[cfg(feature = "hub")]
        let folder = hipgraph::model::locate(model, |_| {})?;
        #[cfg(not(feature = "hub"))]
        let folder = PathBuf::from(model);
        ensure!(
            folder.is_dir(),
            "{model} is not a folder; to download it from the hub, build with `--features hub`"
        );
        Ok(Self { folder })
    }

    pub fn config(&self) -> Result<Config> {
        let json = self.json("config.json")?;
        ensure!(
            json["model_type"] == "llama"
                && json["attention_bias"] != true
                && json["mlp_bias"] != true,
            "{} is not a Llama without biases, which is all that this example runs",
            self.folder.display()
        );
        let config: LlamaConfig = serde_json::from_value(json).context("config.json")?;
        let config = config.into_config(false);
        let (heads, kv_heads) = (config.num_attention_heads, config.num_key_value_heads);
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "config.json: {heads} heads cannot share {kv_heads} key and value heads"
        );
        Ok(config)
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::from_file(self.file("tokenizer.json")?)
            .map_err(|error| anyhow!("tokenizer.json: {error}"))
    }

    pub fn weights(&self, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
        let mut tensors = HashMap::new();
        for path in self.weight_files()? {
            let loaded = candle_core::safetensors::load(&path, device);
            tensors.extend(loaded.with_context(|| path.display().to_string())?);
        }
        Ok(VarBuilder::from_tensors(tensors, dtype, device))
    }

    /// The one file of a small model, or the shards of a large one.
    fn weight_files(&self) -> Result<Vec<PathBuf>> {
        let no_single_file = match self.file("model.safetensors") {
            Ok(path) => return Ok(vec![path]),
            Err(error) => error,
        };
        let index = (self.json("model.safetensors.index.json")).context(no_single_file)?;
        let shards = (index["weight_map"].as_object()).context("the index has no weight_map")?;
        let shards = BTreeSet::from_iter(shards.values().filter_map(Value::as_str));
        shards.into_iter().map(|name| self.file(name)).collect()
    }

    fn json(&self, name: &str) -> Result<Value> {
        let bytes = std::fs::read(self.file(name)?)?;
        serde_json::from_slice(&bytes).with_context(|| format!("{name} is not JSON"))
    }

    fn file(&self, name: &str) -> Result<PathBuf> {
        let path = self.folder.join(name);
        ensure!(path.is_file(), "{} has no {name}", self.folder.display());
        Ok(path)
    }
}
