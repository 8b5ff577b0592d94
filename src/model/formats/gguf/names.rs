//! What the names of GGUF files say: which are parts of one model, and how each is quantised.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::model::error::{Error, Result};

const EXTENSION: &str = ".gguf";

/// A name without its `.gguf`, if it has that ending.
pub(crate) fn stem(name: &str) -> Option<&str> {
    let (stem, extension) = name.split_at_checked(name.len().checked_sub(EXTENSION.len())?)?;
    extension.eq_ignore_ascii_case(EXTENSION).then_some(stem)
}

/// The `model` and the 3 of `model-00002-of-00003.gguf`.
fn split(name: &str) -> Option<(&str, usize)> {
    let number = |digits: &str| {
        let is_number = digits.len() == 5 && digits.bytes().all(|it| it.is_ascii_digit());
        digits.parse().ok().filter(|&it| is_number && it > 0)
    };
    let (rest, count) = stem(name)?.rsplit_once("-of-")?;
    let (model, part) = rest.rsplit_once('-')?;
    number(part).and(Some((model, number(count)?)))
}

fn part(name: &str, number: usize) -> String {
    split(name).map_or(name.into(), |(model, count)| {
        let extension = &name[name.len() - EXTENSION.len()..];
        format!("{model}-{number:05}-of-{count:05}{extension}")
    })
}

/// The names of all parts of the model that `name` belongs to, in order.
pub(crate) fn parts(name: &str) -> Vec<String> {
    let count = split(name).map_or(1, |(_, count)| count);
    (1..=count).map(|number| part(name, number)).collect()
}

/// The models among some files, each by the name of its first part.
pub(crate) fn models(names: impl IntoIterator<Item = String>) -> Vec<String> {
    let file_name = |name: &str| name.rsplit('/').next().unwrap_or(name).to_ascii_lowercase();
    // Vision projectors, draft heads and importance matrices lie beside a model in the same format.
    let is_model = |name: &String| {
        let name = file_name(name);
        let is_part = name.contains("mmproj") || name.starts_with("mtp-");
        stem(&name).is_some() && !name.starts_with('.') && !is_part
    };
    let firsts = names.into_iter().filter(is_model).map(|it| part(&it, 1));
    let (matrices, models): (Vec<_>, _) = BTreeSet::from_iter(firsts)
        .into_iter()
        .partition(|name| file_name(name).contains("imatrix"));
    // Some models have that word in their own name.
    if models.is_empty() { matrices } else { models }
}

/// The one model that `dir` holds, or `None` if it has no GGUF file.
pub(crate) fn in_folder(dir: &Path) -> Result<Option<PathBuf>> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let names = entries.filter(|entry| !entry.path().is_dir());
    let choices = models(names.filter_map(|entry| entry.file_name().into_string().ok()));
    match &choices[..] {
        [] => Ok(None),
        [only] => Ok(Some(dir.join(only))),
        _ => Err(Error::ChooseFile {
            model: dir.display().to_string(),
            problem: "holds several GGUF models; pass the path of one".into(),
            choices,
        }),
    }
}
