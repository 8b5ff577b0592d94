//! The sampling settings that a checkpoint's makers recommend.

use super::Checkpoint;
use crate::model::error::Result;
use crate::model::formats::files;
use crate::model::formats::json::Settings;
use crate::model::request::{Request, Setting};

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
        let mut changed = request.clone();
        let samples = settings.parse_key("do_sample")?;
        if let Some(samples) = samples {
            changed.temperature = if samples { 1.0 } else { 0.0 };
        }
        for setting in Setting::ALL {
            let key = setting
                .gguf_key
                .map(|it| if self.is_gguf() { it } else { setting.key });
            let is_overruled = setting.key == "temperature" && samples == Some(false);
            if let Some(key) = key.filter(|_| !is_overruled)
                && let Some(value) = settings.get(key)
            {
                let value = value
                    .as_f64()
                    .ok_or_else(|| settings.invalid(&[key], "a number"))?;
                setting.set(&mut changed, value);
                if !setting.allows((setting.get)(&changed)) {
                    return Err(settings.invalid(&[key], &setting.expected()));
                }
            }
        }
        *request = changed;
        Ok(())
    }
}
