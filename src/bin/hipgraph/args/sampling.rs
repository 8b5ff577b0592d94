//! The sampling flags of `generate` and `chat`.

use clap::{Arg, ArgMatches, Command};
use hipgraph::model::{Request, Setting};

use crate::output::notice;

#[derive(clap::Args)]
pub struct Sampling {
    #[command(flatten)]
    given: Given,
    /// Fixes the sampling, for every prompt [default: a random one, which is printed]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

/// The settings that have been given. Each has a flag.
struct Given(Vec<(&'static Setting, f64)>);

impl clap::Args for Given {
    fn augment_args(command: Command) -> Command {
        command.args(Setting::ALL.iter().map(|setting| {
            let parse = |text: &str| {
                let value = text.parse().ok().filter(|it| setting.allows(*it));
                value.ok_or_else(|| format!("give {}", setting.expected()))
            };
            Arg::new(setting.key)
                .long(&*setting.key.replace('_', "-").leak())
                .value_name(if setting.is_count() { "N" } else { "X" })
                .help(setting.help)
                .value_parser(parse)
                .allow_negative_numbers(true)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Given {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |it: &'static Setting| Some((it, *matches.get_one(it.key)?));
        Ok(Self(Setting::ALL.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| self.0.extend(given.0))
    }
}

impl Sampling {
    /// Changes the settings of `request` that are given. Reports a random seed, or an idle flag.
    pub fn apply(&self, request: &mut Request) {
        let mut given = Request::new([], 0);
        for (setting, value) in &self.given.0 {
            setting.set(request, *value);
            setting.set(&mut given, *value);
        }
        request.seed = self.seed.unwrap_or_else(|| crate::random() >> 32);

        let idle = |flags| {
            notice!("Decoding is greedy, so {flags} nothing; give --temperature to sample.")
        };
        if request.temperature > 0.0 {
            if self.seed.is_none() {
                notice!("Sampling with --seed {}.", request.seed);
            }
        } else if given.top_k > 0 || given.top_p < 1.0 {
            idle("--top-k and --top-p do");
        } else if given.min_p > 0.0 {
            idle("--min-p does");
        }
    }
}
