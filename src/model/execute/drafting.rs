//! Settles where a decoder's drafts come from, and checks that a draft model fits its target.

use super::source::Source;
use crate::model::kernels::{MOST_DRAFTS, Target};
use crate::model::layers::Share;
use crate::model::request::require;
use crate::model::schedule::{
    Costs, DecoderOptions, Drafter, Drafting, ORIGIN, Pace, Round, Speculation,
};
use crate::model::{Error, Result};

/// The drafts in a round, unless the options say.
const NGRAM_DRAFTS: usize = 7;
const MODEL_DRAFTS: usize = 3;
/// Models of one family pad their vocabularies differently, and rename some special tokens. So one
/// token in so many may differ.
const TOKENS_PER_DIFFERENCE: usize = 100;
/// About how many kernels a layer launches.
const LAYER_LAUNCHES: usize = 5;

/// What one rank of a decoder loads: its model, and then any draft model.
pub(super) struct Lineup<'a> {
    pub models: Vec<(Source<'a>, Share)>,
    /// The longest round of each drafter.
    rounds: Vec<Round>,
    is_adaptive: bool,
}

impl Source<'_> {
    /// Checks that the model can speculate as `options` ask, before anything is loaded.
    ///
    /// # Errors
    /// [`Error::InvalidSetting`] for an option that cannot apply, and [`Error::UnfitDraft`].
    pub fn check_speculation(self, options: &DecoderOptions) -> Result<()> {
        Lineup::new(self, options, true).map(drop)
    }
}

impl<'a> Lineup<'a> {
    /// A share of a split model, which makes no drafts.
    pub fn split(source: Source<'a>, rank: usize, ranks: usize) -> Result<Self> {
        Ok(Self {
            models: vec![(source, source.share(rank, ranks, false)?)],
            rounds: Vec::new(),
            is_adaptive: false,
        })
    }

    /// A whole model. `Auto` takes its draft head only if there is `room_for_head`.
    pub fn new(source: Source<'a>, options: &DecoderOptions, room_for_head: bool) -> Result<Self> {
        use Speculation::{Auto, Draft, Mtp, Ngram, Off};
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

        if method == Auto && config.draft_head_fault().is_some() {
            tracing::warn!("{lack}");
        }
        let takes_head =
            method == Mtp || (method == Auto && has_head && room_for_head && draft.is_none());
        let mut models = vec![(source, source.share(0, 1, takes_head)?)];
        if let Some(draft) = draft {
            let share = (models[0].1).of_draft(draft.config().architecture()?, &draft.storage()?);
            check_fit(source, draft, &share)?;
            models.push((draft, share));
        }
        let drafters = [
            (matches!(method, Auto | Ngram), Drafter::Ngram, NGRAM_DRAFTS),
            (
                method != Off && (takes_head || draft.is_some()),
                Drafter::Model,
                MODEL_DRAFTS,
            ),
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
        })
    }

    pub fn drafting(&self, target: Target, is_gpu: bool) -> Drafting {
        Drafting {
            longest: self.rounds.clone(),
            costs: self.is_adaptive.then(|| self.costs(target, is_gpu)),
        }
    }

    fn costs(&self, target: Target, is_gpu: bool) -> Costs {
        let ((source, share), (drafter, drafter_share)) =
            (&self.models[0], &self.models[self.models.len() - 1]);
        let pace = pace(target, share, is_gpu);
        let launches = |layers: usize| ((layers + 1) * LAYER_LAUNCHES) as f32 * pace.launch_bytes;
        let ([bytes, expert_bytes], (chosen, experts)) =
            (share.step_bytes(), share.routing().unwrap_or((1, 1)));
        let groups = share.needs.groups.iter();
        let draft_layers = if drafter_share.needs.is_draft {
            drafter.config().layers
        } else {
            1
        };
        Costs {
            pace,
            step: bytes as f32 + launches(source.config().layers),
            experts: (expert_bytes * experts) as f32,
            expert_share: chosen as f32 / experts as f32,
            state: share.needs.slot_bytes as f32,
            caches: groups
                .map(|it| (it.window.unwrap_or(usize::MAX), it.token_bytes as f32))
                .collect(),
            draft: drafter_share.draft_bytes() as f32 + launches(draft_layers),
        }
    }
}

/// The CPU's are rounded up from timings with AVX2. A GPU's are well above an NVIDIA H200's, since a
/// round that does not pay costs more than one that is missed.
fn pace(target: Target, share: &Share, is_gpu: bool) -> Pace {
    let sizes = share.needs.sizes;
    let (several, each_row) = match (is_gpu, target.has_matrix_units(sizes), sizes.is_packed) {
        (false, _, false) => (0.8, 0.25),
        (false, _, true) => (0.6, 0.5),
        (true, false, _) => (1.0, 0.15),
        (true, true, false) => (1.25, 0.01),
        (true, true, true) => (1.2, 0.03),
    };
    Pace {
        several,
        each_row,
        pads: is_gpu,
        launch_bytes: if is_gpu { 6e6 } else { 0.0 },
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

fn check_fit(target: Source<'_>, draft: Source<'_>, share: &Share) -> Result<()> {
    let unfit = |cause| Err(Error::UnfitDraft { cause });
    if share.needs.slot_bytes > 0 {
        return unfit("it has recurrent state, which a draft model may not".into());
    }
    let [wanted, size] = [target, draft].map(|it| it.config().vocab_size);
    let most_differences = wanted / TOKENS_PER_DIFFERENCE;
    if wanted.abs_diff(size) > most_differences {
        return unfit(format!(
            "its `vocab_size` is {size}, and the model's is {wanted}"
        ));
    }
    // A decoder needs no tokenizer, and a wrong draft costs only time.
    let tokenizer = |source: Source<'_>| source.checkpoint()?.tokenizer().ok();
    let Some((ours, theirs)) = tokenizer(target).zip(tokenizer(draft)) else {
        return Ok(());
    };
    let common = wanted.min(size);
    let differs = |&token: &u32| ours.token_bytes(token).ok() != theirs.token_bytes(token).ok();
    match (0..common as u32).filter(differs).count() {
        count if count > most_differences => unfit(format!(
            "its tokenizer has other text for {count} of {common} tokens"
        )),
        _ => Ok(()),
    }
}
