//! Whether one model can draft for another.

use crate::model::execute::source::Source;
use crate::model::layers::Share;
use crate::model::{Error, Result};

/// Models of one family pad their vocabularies differently, and rename some special tokens. So one
/// token in so many may differ.
const TOKENS_PER_DIFFERENCE: usize = 100;

/// `share` is the draft model's.
pub(super) fn check(target: Source<'_>, draft: Source<'_>, share: &Share) -> Result<()> {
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
