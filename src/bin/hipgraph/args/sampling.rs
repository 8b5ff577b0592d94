//! The sampling flags of `generate` and `chat`.

use std::ops::RangeInclusive;

use hipgraph::model::Request;

use crate::output::notice;

#[derive(clap::Args)]
pub struct Sampling {
    /// Sample at this temperature; 0 takes the likeliest token
    #[arg(long, value_name = "T", value_parser = within(0.0..=1e6), allow_negative_numbers = true)]
    pub temperature: Option<f32>,
    /// Sample among the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// Sample among the fewest tokens that make up this share of the probability
    #[arg(long, value_name = "P", value_parser = share, allow_negative_numbers = true)]
    pub top_p: Option<f32>,
    /// Sample among the tokens that are at least this share as likely as the best
    #[arg(long, value_name = "P", value_parser = within(0.0..=1.0), allow_negative_numbers = true)]
    pub min_p: Option<f32>,
    /// Scale down the logits of the tokens in the prompt or the answer; 1 does nothing
    #[arg(long, value_name = "X", value_parser = within(0.01..=100.0), allow_negative_numbers = true)]
    pub repetition_penalty: Option<f32>,
    /// Take this from the logits of the tokens in the answer
    #[arg(long, value_name = "X", value_parser = within(-2.0..=2.0), allow_negative_numbers = true)]
    pub presence_penalty: Option<f32>,
    /// Take this from a token's logit for each time that it is in the answer
    #[arg(long, value_name = "X", value_parser = within(-2.0..=2.0), allow_negative_numbers = true)]
    pub frequency_penalty: Option<f32>,
    /// Fixes the sampling, for every prompt [default: a random one, which is printed]
    #[arg(long, value_name = "S")]
    pub seed: Option<u64>,
}

impl Sampling {
    /// Changes the settings of `request` that are given. Reports a random seed, or an idle flag.
    pub fn apply(&self, request: &mut Request) {
        for (field, given) in [
            (&mut request.temperature, self.temperature),
            (&mut request.top_p, self.top_p),
            (&mut request.min_p, self.min_p),
            (&mut request.repetition_penalty, self.repetition_penalty),
            (&mut request.presence_penalty, self.presence_penalty),
            (&mut request.frequency_penalty, self.frequency_penalty),
        ] {
            *field = given.unwrap_or(*field);
        }
        request.top_k = self.top_k.unwrap_or(request.top_k);
        request.seed = self.seed.unwrap_or_else(|| crate::random() >> 32);

        let idle = |flags| {
            notice!("Decoding is greedy, so {flags} nothing; give --temperature to sample.")
        };
        if request.temperature > 0.0 {
            if self.seed.is_none() {
                notice!("Sampling with --seed {}.", request.seed);
            }
        } else if self.top_k > Some(0) || self.top_p.is_some_and(|it| it < 1.0) {
            idle("--top-k and --top-p do");
        } else if self.min_p > Some(0.0) {
            idle("--min-p does");
        }
    }
}

fn within(range: RangeInclusive<f32>) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("give a number from {} to {}", range.start(), range.end()))
    }
}

fn share(text: &str) -> Result<f32, &'static str> {
    let number = text
        .parse()
        .ok()
        .filter(|number| *number > 0.0 && *number <= 1.0);
    number.ok_or("give a number above 0 and at most 1")
}
