//! Keeps kernels off the matrix units of a card on which they give wrong results.
//!
//! Each kernel that uses them is compared with its twin once, and the verdict is kept in a memo.

use rayon::prelude::*;

use crate::model::kernels::checks::UnitCheck;
use crate::model::kernels::{Family, Kernels, Target};
use crate::model::layers::Plan;
use crate::{Device, Memo, Result};

/// The answer is how it differs, or empty.
const QUESTION: &str = "Does it disagree with its twin?";
/// What the tests' tolerances are multiplied by. A false alarm would cost speed at every start, and a
/// wrong kernel is wrong by far more.
const SLACK: f32 = 2.0;

/// The families that do without matrix units, each with the reason.
#[derive(Clone, Debug, Default)]
pub(crate) struct Barred(Vec<(Family, String)>);

impl Barred {
    pub fn everything(reason: String) -> Self {
        Self(vec![(Family::Products, reason)])
    }

    /// A bit for each family.
    pub fn bits(&self) -> u32 {
        self.0.iter().map(|it| 1 << it.0 as u32).sum()
    }

    /// What a user is told.
    pub fn fault(&self) -> Option<String> {
        let each = self.0.iter().map(|it| it.1.as_str());
        (!self.0.is_empty()).then(|| Vec::from_iter(each).join("; "))
    }

    pub(super) fn apply_to(&self, target: Target) -> Target {
        self.0
            .iter()
            .fold(target, |target, it| target.barring(it.0))
    }

    /// Bars `family` if the `verdict` on one of its kernels is a fault, and returns whether it is.
    fn heed(&mut self, family: Family, verdict: String) -> bool {
        let is_fault = !verdict.is_empty();
        if is_fault && self.0.iter().all(|it| it.0 != family) {
            self.0.push((family, verdict));
        }
        is_fault
    }
}

/// The checks that have not been run on this card, each with the number of its plan.
pub(super) struct Unchecked(Vec<(usize, UnitCheck, Memo)>);

impl Unchecked {
    /// `None` if a kernel of these plans is known to be wrong. Its family is then barred.
    pub fn of(device: &Device, plans: &[Plan], barred: &mut Barred) -> Option<Self> {
        let (mut unchecked, mut has_fault) = (Vec::new(), false);
        for (number, plan) in plans.iter().enumerate() {
            let checks = UnitCheck::all(&plan.resources.catalog);
            let memo = |check: &UnitCheck| device.memo(QUESTION, &check.programs());
            let memos: Vec<_> = checks.par_iter().map(memo).collect();
            for (check, memo) in checks.into_iter().zip(memos) {
                match memo.recall() {
                    Some(verdict) => has_fault |= barred.heed(check.family, verdict),
                    None => unchecked.push((number, check, memo)),
                }
            }
        }
        (!has_fault).then_some(Self(unchecked))
    }

    /// Takes the `kernels` of each plan. Returns whether all are right, and bars those that are not.
    pub fn run(&self, device: &Device, kernels: &[Kernels], barred: &mut Barred) -> Result<bool> {
        let mut has_fault = false;
        for (number, check, memo) in &self.0 {
            let verdict = check
                .run(device, &kernels[*number], SLACK)?
                .unwrap_or_default();
            memo.keep(&verdict);
            has_fault |= barred.heed(check.family, verdict);
        }
        if !self.0.is_empty() {
            // The limits were worked out without the cases' buffers.
            device.trim()?;
        }
        Ok(!has_fault)
    }
}

#[cfg(test)]
mod tests;
