//! A rank other than 0. It reads no input and writes no output, and runs what rank 0 decides.

use std::thread;
use std::time::Duration;

use hipgraph::Error::RanksFailed;
use hipgraph::model::{Decoder, Error};

use super::Ranks;
use super::supervisor::{self, GRACE};
use crate::Result;
use crate::args::{Command, Split};
use crate::console::exit_now;
use crate::open::{self, Model};
use crate::output::notice;
use crate::signals::Signals;

pub fn run(command: &Command, split: &Split<'_>, ranks: &Ranks) -> Result {
    if supervisor::is_child() {
        supervisor::end_with_parent();
    }
    leave_signals_to_rank_0(match command {
        Command::Serve(args) => GRACE + Duration::from_secs(args.shutdown_timeout as u64),
        _ => GRACE,
    })?;
    let device = ranks.device(split.device)?;
    let model = Model::open(split.weights, split.shape)?;
    let source = model.source();
    let source = open::quantized(&source, split.weights.quantize);
    // One message is enough on one terminal. Rank 0 prints it, and ends this process first.
    let leave_to_rank_0 = || {
        if supervisor::is_child() {
            thread::sleep(GRACE);
        }
    };
    let communicator = (ranks.join(&device, source)).inspect_err(|_| leave_to_rank_0())?;
    let Err(error) = Decoder::follow(&communicator, source, |_| ()) else {
        return Ok(());
    };
    // Rank 0 does not hear what has gone wrong with this device in a step.
    match error {
        Error::Engine(RanksFailed { .. }) => leave_to_rank_0(),
        Error::Engine(_) => {}
        _ => leave_to_rank_0(),
    }
    Err(error.into())
}

/// A terminal or a launcher signals every rank at once, and rank 0 needs the others to finish its
/// work. So the first signal takes effect only after `patience`.
fn leave_signals_to_rank_0(patience: Duration) -> Result {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let mut signals = runtime.block_on(async { Signals::new() })?;
    thread::spawn(move || {
        runtime.block_on(async {
            signals.next().await;
            let _ = tokio::time::timeout(patience, signals.next()).await;
        });
        notice!("error: a signal has ended this rank before rank 0 did");
        exit_now(1)
    });
    Ok(())
}
