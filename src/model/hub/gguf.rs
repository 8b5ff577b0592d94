//! Chooses one GGUF model of a hub repository, and fetches only its files.

use std::path::PathBuf;

use super::cache::Cache;
use super::remote::{MAIN, Remote};
use super::snapshot::Snapshot;
use super::{Progress, weights};
use crate::model::error::{Error, Result};
use crate::model::formats::gguf::names;

/// Noted as absent from a repository that has one model, which then needs no choice.
const SECOND_MODEL: &str = "a second model";

/// The first file of a model that is wholly in the cache.
pub(super) fn cached(snapshot: &Snapshot, choice: Option<&str>) -> Option<PathBuf> {
    if choice.is_none() && !snapshot.is_known_absent(SECOND_MODEL) {
        return None;
    }
    let [first] = &matching(&snapshot.files(), choice)[..] else {
        return None;
    };
    let is_whole = names::parts(first).iter().all(|it| snapshot.is_whole(it));
    is_whole.then(|| snapshot.dir().join(first))
}

/// Whether a repository with these files has GGUF models and no other that could be used.
pub(super) fn is_only_format(files: &[String]) -> bool {
    !matching(files, None).is_empty() && !files.iter().any(|name| name.ends_with(".safetensors"))
}

/// Fetches the one model among a repository's `files` that `choice` leaves.
pub(super) fn download(
    remote: &Remote,
    cache: &Cache,
    files: &[String],
    choice: Option<&str>,
    progress: &dyn Fn(Progress),
) -> Result<PathBuf> {
    let first = choose(&remote.id, files, choice)?;
    let cure = "its list of files calls for this one, so tell the model's owner";
    let described = remote.describe(MAIN, &first)?;
    // Every part comes from this commit, even if the model changes meanwhile.
    let commit = described
        .ok_or_else(|| remote.lacking(&first, cure))?
        .commit;
    let snapshot = cache.snapshot(&commit);
    let model = snapshot.dir().join(&first);
    let parts = names::parts(&first);
    let parts = Vec::from_iter(parts.iter().map(String::as_str));
    weights::fetch(remote, cache, &snapshot, &model, &parts, progress)?;
    if is_only_format(files) && matching(files, None).len() == 1 {
        snapshot.note_absent(SECOND_MODEL);
    }
    Ok(model)
}

fn choose(id: &str, files: &[String], choice: Option<&str>) -> Result<String> {
    let (mut found, all) = (matching(files, choice), matching(files, None));
    let (problem, choices) = match (choice, found.len()) {
        (_, 1) => return Ok(found.remove(0)),
        _ if all.is_empty() => {
            return Err(Error::Download {
                id: id.into(),
                file: choice.unwrap_or_default().into(),
                cause: "the model has no GGUF files".into(),
                cure: "leave out the colon and what follows it, or use a GGUF version of the model",
            });
        }
        (None, _) => ("has several GGUF models".into(), all),
        (Some(choice), 0) => (format!("has no GGUF model `{choice}`"), all),
        (Some(choice), _) => (format!("has several GGUF models `{choice}`"), found),
    };
    Err(Error::ChooseFile {
        model: format!("`{id}`"),
        problem: format!("{problem}; write {id}:TYPE, with the type or the name of one of these"),
        choices,
    })
}

/// The models that `choice` could mean, each by the name of its first part.
fn matching(files: &[String], choice: Option<&str>) -> Vec<String> {
    let files = files.iter();
    let Some(choice) = choice else {
        return names::models(files.cloned());
    };
    // The first rule that finds any model decides, so a whole name is never ambiguous.
    let rules = [str::eq_ignore_ascii_case, has_words];
    let found =
        rules.map(|rule| names::models(files.clone().filter(|it| rule(it, choice)).cloned()));
    found
        .into_iter()
        .find(|it| !it.is_empty())
        .unwrap_or_default()
}

/// Whether `name` has `words` whole, in any case: `F16` is not in `m-BF16`, nor `Q6_K` in `Q6_K_L`.
fn has_words(name: &str, words: &str) -> bool {
    let (name, words) = (name.to_ascii_lowercase(), words.to_ascii_lowercase());
    name.match_indices(&words).any(|(start, _)| {
        let (before, after) = (&name[..start], &name[start + words.len()..]);
        (before.is_empty() || before.ends_with(['-', '.', '_', '/']))
            && (after.is_empty() || after.starts_with(['-', '.', '/']))
    })
}
