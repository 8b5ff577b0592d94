//! Fetches the files of a model's weights: every header first, and the rest only if it can be run.

use std::path::Path;

use super::cache::Cache;
use super::download::{Download, Kind};
use super::remote::{Remote, is_failed_transfer};
use super::snapshot::Snapshot;
use crate::model::checkpoint::Checkpoint;
use crate::model::error::Result;
use crate::model::formats::weights_file::Contents;
use crate::model::progress::Progress;

/// Fetches those of `names` that `snapshot` lacks, and makes it the snapshot of the main branch.
///
/// `model` is the folder or the first GGUF file that they belong to.
pub(super) fn fetch(
    remote: &Remote,
    cache: &Cache,
    snapshot: &Snapshot,
    model: &Path,
    names: &[&str],
    progress: &dyn Fn(Progress),
) -> Result<()> {
    let mut downloads = Vec::new();
    let mut done_bytes = 0_u64;
    for name in names {
        if snapshot.is_whole(name) {
            done_bytes += snapshot
                .dir()
                .join(name)
                .metadata()
                .map_or(0, |it| it.len());
            continue;
        }
        let cure = "its other files call for this one, so tell the model's owner";
        let file = remote.describe(snapshot.commit(), name)?;
        let file = file.ok_or_else(|| remote.lacking(name, cure))?;
        downloads.push(Download::new(remote, cache, file, Kind::Weights));
    }

    let sizes = downloads.iter().filter_map(Download::size);
    let total_bytes = sizes.fold(done_bytes, u64::saturating_add);
    let report = |bytes| progress(Progress::of_bytes(bytes, total_bytes.max(bytes)));
    if !downloads.is_empty() {
        report(done_bytes);
        check_headers(snapshot, model, &downloads)?;
    }
    for download in &downloads {
        download.finish(&|bytes| report(done_bytes + bytes))?;
        done_bytes += download.size().unwrap_or(0);
        report(done_bytes);
    }
    (cache.set_main(snapshot)).map_err(|failure| failure.explain(&remote.id, "the files"))
}

/// Keeps nothing of a model that is refused.
fn check_headers(snapshot: &Snapshot, model: &Path, downloads: &[Download]) -> Result<()> {
    let open = |path: &Path| {
        let is_at_path = |it: &&Download| snapshot.dir().join(it.name()) == path;
        match downloads.iter().find(is_at_path) {
            Some(download) => download.header(),
            None => Contents::map(path),
        }
    };
    match Checkpoint::check(model, &open) {
        Err(refusal) if !is_failed_transfer(&refusal) => {
            // The fault may lie in what an earlier run left, and not in the hub's file.
            let was_resumed = downloads.iter().any(Download::is_resumed);
            downloads.iter().try_for_each(Download::discard)?;
            match was_resumed {
                true => check_headers(snapshot, model, downloads),
                false => Err(refusal),
            }
        }
        outcome => outcome,
    }
}
