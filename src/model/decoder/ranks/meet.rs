//! How ranks start: they check that they are alike, and stay in touch while they load.

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use super::fingerprint;
use super::orders::{Channel, PROTOCOL};
use crate::Error;
use crate::model::{Result, Source};

/// What a rank can say at a time. This and the first thing said stay the same in every version.
const TEXT_BYTES: usize = 512;
const ROLL_CALL: Duration = Duration::from_millis(100);
const LOADING: &str = "loading";
const READY: &str = "ready";

/// What each rank says.
fn hear(channel: &Channel, text: &str) -> crate::Result<Vec<String>> {
    let mut bytes = [0u8; TEXT_BYTES];
    bytes
        .iter_mut()
        .zip(text.bytes())
        .for_each(|(to, byte)| *to = byte);
    let all = channel.communicator.exchange(&channel.stream, bytes)?;
    let text = |bytes: &[u8; _]| String::from_utf8_lossy(bytes).replace('\0', "");
    Ok(all.iter().map(text).collect())
}

/// Fails the ranks unless all have the same version, card and model. Cards that differ would plan
/// other graphs, and might choose other tokens.
pub(super) fn compare(channel: &Channel, source: Source<'_>) -> Result<()> {
    let info = channel.communicator.device().info();
    let version = format!("{}, protocol {PROTOCOL}", env!("CARGO_PKG_VERSION"));
    require_same(channel, "version of hipgraph", &version)?;
    let card = format!("{}, {} compute units", info.arch, info.multiprocessors);
    require_same(channel, "card", &card)?;

    // The settings come first, since reading the weights can take minutes.
    let config = source.config();
    let sizes = format!("{} layers of width {}", config.layers, config.hidden_size);
    let settings = fingerprint::of_settings(source);
    require_same(
        channel,
        "model",
        &format!("{sizes}, settings {settings:016x}"),
    )?;
    if let Some(checkpoint) = source.checkpoint() {
        let hash = || Ok(fingerprint::of_weights(checkpoint, &channel.communicator)?);
        let weights = while_loading(channel, hash)?;
        require_same(
            channel,
            "model",
            &format!("{sizes}, weights {weights:016x}"),
        )?;
    }
    Ok(())
}

fn require_same(channel: &Channel, what: &str, ours: &str) -> crate::Result<()> {
    let all = hear(channel, ours)?;
    if let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) {
        channel.communicator.abort(format!(
            "rank {rank} has another {what} ({}) than rank 0 ({}); give them all the same",
            all[rank], all[0]
        ));
    }
    channel.communicator.check()
}

/// Runs `load`, and returns when every rank has done so or one has failed. That may take much longer
/// than the timeout, so another thread calls the roll meanwhile.
pub(super) fn while_loading<T>(channel: &Channel, load: impl FnOnce() -> Result<T>) -> Result<T> {
    thread::scope(|scope| {
        let (report, outcome) = mpsc::channel();
        let roll = scope.spawn(move || call_the_roll(channel, &outcome));
        let loaded = load();
        // The thread has ended if the ranks have failed.
        let _ = report.send(
            loaded
                .as_ref()
                .map_or_else(ToString::to_string, |_| READY.into()),
        );
        let others = roll
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let loaded = loaded?;
        Ok(others.map(|()| loaded)?)
    })
}

fn call_the_roll(channel: &Channel, outcome: &Receiver<String>) -> Result<(), Error> {
    let mut state = LOADING.to_owned();
    loop {
        match outcome.recv_timeout(ROLL_CALL) {
            Ok(news) => state = news,
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => state = "it panicked".into(),
        }
        let all = hear(channel, &state)?;
        if let Some(rank) = all.iter().position(|it| it != LOADING && it != READY) {
            (channel.communicator).abort(format!("rank {rank} cannot load: {}", all[rank]));
            return channel.communicator.check();
        }
        if all.iter().all(|it| it == READY) {
            return Ok(());
        }
    }
}
