//! The settings of sampling. This table serves a request's checks, a checkpoint's recommendations,
//! the command's flags and the server's fields.

use super::Request;

/// One setting of sampling, which is a field of a [`Request`].
///
/// ```
/// use hipgraph::model::{Request, Setting};
///
/// let mut request = Request::new([1], 8);
/// let top_p = Setting::ALL.iter().find(|it| it.key == "top_p").unwrap();
/// assert!(!top_p.allows(1.5));
/// top_p.set(&mut request, 0.5);
/// assert_eq!(request.top_p, 0.5);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// The field's name, which is also its key in JSON.
    pub key: &'static str,
    /// What it does, in a line.
    pub help: &'static str,
    /// Its key in GGUF, if a checkpoint can recommend it.
    pub(crate) gguf_key: Option<&'static str>,
    pub(crate) get: fn(&Request) -> f64,
    set: fn(&mut Request, f64),
    range: Range,
}

#[derive(Clone, Copy, Debug)]
enum Range {
    Within(f32, f32),
    /// Above 0, and at most 1.
    Share,
    Count,
}

macro_rules! settings {
    ($($key:ident, $gguf_key:expr, $range:expr, $help:literal;)+) => {
        &[$(Setting {
            key: stringify!($key),
            help: $help,
            gguf_key: $gguf_key,
            get: |request| request.$key as f64,
            set: |request, value| request.$key = value as _,
            range: $range,
        }),+]
    };
}

impl Setting {
    /// Every setting.
    pub const ALL: &[Self] = settings! {
        temperature, Some("general.sampling.temp"), Range::Within(0.0, 1e6),
            "Sample at this temperature; 0 takes the likeliest token";
        top_k, Some("general.sampling.top_k"), Range::Count,
            "Sample among this many of the likeliest tokens; 0 keeps all";
        top_p, Some("general.sampling.top_p"), Range::Share,
            "Sample among the fewest tokens that make up this share of the probability";
        min_p, Some("general.sampling.min_p"), Range::Within(0.0, 1.0),
            "Sample among the tokens that are at least this share as likely as the best";
        repetition_penalty, Some("general.sampling.penalty_repeat"), Range::Within(0.01, 100.0),
            "Scale down the logits of the tokens in the prompt or the answer; 1 does nothing";
        presence_penalty, None, Range::Within(-2.0, 2.0),
            "Take this from the logits of the tokens in the answer";
        frequency_penalty, None, Range::Within(-2.0, 2.0),
            "Take this from a token's logit for each time that it is in the answer";
    };

    /// Whether it is a whole number.
    pub fn is_count(&self) -> bool {
        matches!(self.range, Range::Count)
    }

    /// Whether a request may have this value.
    pub fn allows(&self, value: f64) -> bool {
        match self.range {
            Range::Within(least, most) => (least..=most).contains(&(value as f32)),
            Range::Share => value as f32 > 0.0 && value as f32 <= 1.0,
            Range::Count => value >= 0.0 && value.fract() == 0.0,
        }
    }

    /// The values that it allows, in words.
    pub fn expected(&self) -> String {
        match self.range {
            Range::Within(least, most) => format!("a number from {least} to {most}"),
            Range::Share => "a number above 0 and at most 1".into(),
            Range::Count => "a whole number that is not negative".into(),
        }
    }

    /// Changes the field. A count below 0, which some files write for no limit, becomes 0.
    pub fn set(&self, request: &mut Request, value: f64) {
        (self.set)(request, value);
    }
}
