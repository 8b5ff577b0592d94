//! Settles where a decoder's drafts come from.

mod costs;
mod fit;

use super::source::Source;
#[cfg(doc)]
use crate::model::Error;
use crate::model::Result;
use crate::model::kernels::{MOST_DRAFTS, Target};
use crate::model::layers::Share;
use crate::model::request::require;
use crate::model::schedule::{DecoderOptions, Drafter, Drafting, ORIGIN, Round, Speculation};

/// The drafts in a round, unless the options say.
const NGRAM_DRAFTS: usize = 7;
const MODEL_DRAFTS: usize = 3;

/// What one rank of a decoder loads: its model, and then any draft model.
pub(super) struct Lineup<'a> {
    pub models: Vec<(Source<'a>, Share)>,
    /// The longest round of each drafter.
    rounds: Vec<Round>,
    is_adaptive: bool,
    /// Why `Auto` does without a drafter.
    pub fault: Option<String>,
}

impl Source<'_> {
    /// Checks that the model can speculate as `options` ask, before anything is loaded.
    ///
    /// # Errors
    /// [`Error::InvalidSetting`] for an option that cannot apply, and [`Error::UnfitDraft`].
    pub fn check_speculation(self, options: &DecoderOptions) -> Result<()> {
        Lineup::new(self, options).map(drop)
    }
}

impl<'a> Lineup<'a> {
    /// A share of a split model, which makes no drafts.
    pub fn split(source: Source<'a>, rank: usize, ranks: usize) -> Result<Self> {
        Ok(Self {
            models: vec![(source, source.share(rank, ranks, false)?)],
            rounds: Vec::new(),
            is_adaptive: false,
            fault: None,
        })
    }

    /// A whole model.
    pub fn new(source: Source<'a>, options: &DecoderOptions) -> Result<Self> {
        use Speculation::{Auto, Draft, Mtp, Ngram};
        let (method, draft, config) = (options.speculate, source.draft(), source.config());
        let has_head = config.architecture()?.draft_head.is_some();
        let check = |holds, expected: &str| {
            require(
                holds,
                ORIGIN,
                "speculate",
                format_args!("{method:?}"),
                expected,
            )
        };
        match draft {
            Some(_) => check(
                matches!(method, Auto | Draft),
                "Auto or Draft, since there is a draft model",
            ),
            None => check(method != Draft, "another method, or give a draft model"),
        }?;
        let lack = match config.draft_head_fault() {
            Some(fault) => format!("the model's MTP head cannot be used: {fault}"),
            None => "the model has no MTP head".into(),
        };
        check(
            method != Mtp || has_head,
            &format!("another method, since {lack}"),
        )?;

        let wants_head = matches!(method, Auto | Mtp) && draft.is_none();
        let takes_head = wants_head && has_head;
        let mut models = vec![(source, source.share(0, 1, takes_head)?)];
        if let Some(draft) = draft {
            let share = (models[0].1).of_draft(draft.config().architecture()?, &draft.storage()?);
            fit::check(source, draft, &share)?;
            models.push((draft, share));
        }
        let drafters = [
            (matches!(method, Auto | Ngram), Drafter::Ngram, NGRAM_DRAFTS),
            (takes_head || draft.is_some(), Drafter::Model, MODEL_DRAFTS),
        ];
        let round = |(is_used, drafter, usual): (bool, _, _)| {
            let drafts = options.draft_tokens.unwrap_or(usual);
            is_used.then_some(Round { drafter, drafts })
        };
        let rounds = Vec::from_iter(drafters.into_iter().filter_map(round));
        check_counts(options, &rounds)?;
        Ok(Self {
            models,
            rounds,
            is_adaptive: method == Auto,
            fault: (wants_head && config.draft_head_fault().is_some()).then_some(lack),
        })
    }

    /// Saves memory by doing without the draft head, or else without n-grams. Returns false if there
    /// is no drafter that `Auto` took unasked.
    pub fn drop_drafter(&mut self) -> Result<bool> {
        let ([(source, share)], true) = (&mut self.models[..], self.is_adaptive) else {
            return Ok(false);
        };
        *share = source.share(0, 1, false)?;
        self.rounds.pop();
        self.is_adaptive = !self.rounds.is_empty();
        let lost = match self.is_adaptive {
            true => "its MTP head",
            false => "drafts",
        };
        self.fault = Some(format!("the model fits its memory only without {lost}"));
        Ok(true)
    }

    pub fn drafting(&self, target: Target, is_gpu: bool) -> Drafting {
        Drafting {
            longest: self.rounds.clone(),
            costs: self
                .is_adaptive
                .then(|| costs::of(&self.models, target, is_gpu)),
        }
    }
}

fn check_counts(options: &DecoderOptions, rounds: &[Round]) -> Result<()> {
    if let Some(drafts) = options.draft_tokens {
        let expected = format_args!("a number from 1 to {MOST_DRAFTS}");
        require(
            (1..=MOST_DRAFTS).contains(&drafts),
            ORIGIN,
            "draft_tokens",
            drafts,
            expected,
        )?;
    }
    let Some(mean) = options.synthetic_acceptance else {
        return Ok(());
    };
    let most = rounds.iter().map(|it| it.drafts + 1).max().unwrap_or(1);
    let expected = format_args!("a number from 1 to {most}, which is the most tokens of a round");
    require(
        (1.0..=most as f32).contains(&mean),
        ORIGIN,
        "synthetic_acceptance",
        mean,
        expected,
    )
}
