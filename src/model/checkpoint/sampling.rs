//! The sampling settings that a checkpoint's makers recommend.

use super::Checkpoint;
use crate::model::json::Settings;
use crate::model::{Error, Request, Result, files};

/// Each setting's key in `generation_config.json`, which is also its field in a [`Request`], and its
/// key in a GGUF file.
const KEYS: [(&str, &str); 5] = [
    ("temperature", "general.sampling.temp"),
    ("top_k", "general.sampling.top_k"),
    ("top_p", "general.sampling.top_p"),
    ("min_p", "general.sampling.min_p"),
    ("repetition_penalty", "general.sampling.penalty_repeat"),
];

impl Checkpoint {
    /// Gives `request` those of temperature, top-k, top-p, min-p and repetition penalty that the
    /// checkpoint names, in `generation_config.json` or its GGUF metadata. `do_sample` set to false
    /// means a temperature of 0, and set to true with no temperature, of 1.
    ///
    /// # Errors
    ///
    /// If the file is damaged, or one of those settings is impossible. `request` is then unchanged.
    pub fn apply_sampling(&self, request: &mut Request) -> Result<()> {
        let settings = match &self.gguf {
            Some(metadata) => &metadata.settings,
            None => &Settings::read_or_empty(&self.path.join(files::GENERATION_CONFIG))?,
        };
        let keys = KEYS.map(|(json, gguf)| if self.is_gguf() { gguf } else { json });
        let number = |key| match settings.get(key).map(serde_json::Value::as_f64) {
            Some(None) => Err(settings.invalid(&[key], "a number")),
            number => Ok(number.flatten().map(|it| it as f32)),
        };
        let [temperature, top_k, top_p, min_p, repetition_penalty] = keys.map(number);

        let mut changed = request.clone();
        changed.temperature = match settings.parse_key("do_sample")? {
            Some(false) => 0.0,
            Some(true) => temperature?.unwrap_or(1.0),
            None => temperature?.unwrap_or(request.temperature),
        };
        // Some files write -1 for no top-k, which the cast turns into 0.
        changed.top_k = top_k?.map_or(request.top_k, |it| it as usize);
        changed.top_p = top_p?.unwrap_or(request.top_p);
        changed.min_p = min_p?.unwrap_or(request.min_p);
        changed.repetition_penalty = repetition_penalty?.unwrap_or(request.repetition_penalty);

        if let Err(Error::InvalidSetting { key, expected, .. }) = changed.check_sampling()
            && let Some(at) = KEYS.iter().position(|(field, _)| *field == key)
            && settings.get(keys[at]).is_some()
        {
            return Err(settings.invalid(&[keys[at]], &expected));
        }
        *request = changed;
        Ok(())
    }
}
