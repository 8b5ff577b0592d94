//! Chooses whether a decode step is a round, and which.

use super::costs::Costs;
use super::job::Running;
use super::limits::Limits;
use super::speculation::{Drafter, Round};

/// What a model's acceptance is taken to be until there is evidence, and how many drafts that is worth.
const HOPE: (f32, f32) = (0.75, 2.0);
/// How much of the evidence is left after each sequence's round.
const MEMORY: f32 = 0.95;
const TRIAL: Round = Round {
    drafter: Drafter::Model,
    drafts: 1,
};
/// While a model's drafts do not pay, this share of the time goes to trying them.
const TRIAL_SHARE: f32 = 0.004;
/// They are tried only if they would pay at this acceptance.
const BEST_ACCEPTANCE: f32 = 0.9;

/// What is known of the acceptance of a model's drafts. Those of n-grams are each sequence's own.
#[derive(Default)]
pub(super) struct Policy {
    accepted: f32,
    refused: f32,
    /// The time that trials may take, in plain steps.
    savings: f32,
}

impl Policy {
    /// The round for `sequences`, which are all decoding. `None` is a plain step.
    pub fn choose(&mut self, limits: &Limits, sequences: &mut [&mut Running]) -> Option<Round> {
        let room = sequences.iter().map(|it| it.room(limits.context)).min()?;
        let count = sequences.len();
        let keepers = sequences.iter().filter(|it| it.job.keeps_drafts()).count();
        let rounds = || (limits.drafting.rounds(count)).filter(move |it| it.drafts < room);
        let longest = rounds().last().filter(|_| keepers > 0)?;
        let Some(costs) = &limits.drafting.costs else {
            return Some(longest);
        };
        let length = sequences.iter().map(|it| it.settled()).sum::<usize>() / count;
        let echoes = Vec::from_iter(sequences.iter_mut().map(|it| it.echo()));
        let plain = costs.of_step(count, 1, length);
        let best = |acceptance: f32| {
            let rate = |round: Round| {
                let tokens = match round.drafter {
                    Drafter::Model => {
                        let gain = mean_yield(acceptance, round.drafts) - 1.0;
                        count as f32 + keepers as f32 * gain
                    }
                    // The text may have stopped repeating in the step that is still on the device.
                    Drafter::Ngram => (echoes.iter())
                        .map(|&it| 1.0 + it * (mean_yield(it, round.drafts) - 1.0))
                        .sum(),
                };
                tokens / cost(costs, count, round, length)
            };
            let rates = rounds().map(|it| (rate(it), Some(it)));
            rates
                .fold(
                    (count as f32 / plain, None),
                    |a, b| if b.0 > a.0 { b } else { a },
                )
                .1
        };

        let evidence = self.accepted + self.refused;
        match best((self.accepted + HOPE.0 * HOPE.1) / (evidence + HOPE.1)) {
            Some(round) if round.drafter == Drafter::Model && evidence == 0.0 => {
                return Some(TRIAL);
            }
            Some(round) => return Some(round),
            None => self.savings += TRIAL_SHARE,
        }
        if self.savings < cost(costs, count, TRIAL, length) / plain - 1.0 {
            return None;
        }
        // Old evidence fades, so that one trial can turn it.
        (self.savings, self.accepted, self.refused) =
            (0.0, self.accepted / 2.0, self.refused / 2.0);
        best(BEST_ACCEPTANCE).and_then(|it| (it.drafter == Drafter::Model).then_some(TRIAL))
    }

    /// Takes in how many of a sequence's drafts a round has `accepted`.
    pub fn observe(&mut self, round: Round, accepted: usize) {
        if round.drafter == Drafter::Model {
            self.accepted = self.accepted * MEMORY + accepted as f32;
            self.refused = self.refused * MEMORY + f32::from(accepted < round.drafts);
        }
    }
}

/// The tokens of a round in which each of the `drafts` stands with this `chance`, if the last one did.
fn mean_yield(chance: f32, drafts: usize) -> f32 {
    (0..drafts).fold(1.0, |later, _| 1.0 + chance * later)
}

fn cost(costs: &Costs, sequences: usize, round: Round, length: usize) -> f32 {
    let drafting = match round.drafter {
        Drafter::Ngram => 0.0,
        Drafter::Model => round.drafts as f32 * costs.of_draft(sequences),
    };
    drafting + costs.of_step(sequences, round.drafts + 1, length)
}

#[cfg(test)]
mod tests;
