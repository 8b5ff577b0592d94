//! The masks of the requests that have a grammar: which tokens each may choose next.
//!
//! A mask follows from the request's last token, and is made on a pool of threads while the device
//! runs the body of the next step. The device waits for it only briefly. A request whose mask is *late*
//! sits out the steps that follow, and gets that one token on a thread of its own, from the step's logits.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::model::kernels::{Choice, draw};
use crate::model::schedule::Round;
use crate::model::text::grammar::{Grammar, Matcher};
use crate::model::{Error, Result};

/// More threads than this cost more to wake than they save.
const MOST_THREADS: usize = 12;

/// A grammar as far as a request has come, and the tokens that it allows there.
pub(super) struct Mask {
    matcher: Matcher,
    pub words: Vec<u32>,
}

enum Stage {
    Coming(Receiver<Result<Mask>>),
    /// A step has been given it.
    Used(Box<Mask>),
    Late,
}

/// What a step has brought for a request, apart from its choice.
pub(super) struct Arrival {
    pub request: usize,
    pub round: Option<Round>,
    pub likeliest: Vec<(u32, f32)>,
}

type LateChoice = (Arrival, Result<(Mask, Choice)>);

pub(super) struct Masks {
    /// Started by the first request with a grammar.
    pool: Option<ThreadPool>,
    /// By request.
    stages: HashMap<usize, Stage>,
    late: (Sender<LateChoice>, Receiver<LateChoice>),
    /// Runs before each mask of a request is made.
    #[cfg(test)]
    pub delay: Option<std::sync::Arc<dyn Fn(usize) + Send + Sync>>,
}

impl Masks {
    pub fn new() -> Self {
        Self {
            pool: None,
            stages: HashMap::new(),
            late: mpsc::channel(),
            #[cfg(test)]
            delay: None,
        }
    }

    /// Starts on a request's first mask.
    pub fn open(&mut self, request: usize, grammar: &Grammar) -> Result<()> {
        if self.pool.is_none() {
            let cores = thread::available_parallelism().map_or(1, usize::from);
            let pool = ThreadPoolBuilder::new()
                .num_threads(cores.clamp(2, MOST_THREADS))
                .thread_name(|_| "hipgraph-mask".into())
                // The request learns of a panic from its closed channel.
                .panic_handler(drop);
            self.pool = Some(pool.build().map_err(crate::Error::other)?);
        }
        let grammar = grammar.clone();
        self.make(request, move || Ok(grammar.start()));
        Ok(())
    }

    /// Forgets a request that has ended.
    pub fn close(&mut self, request: usize) {
        self.stages.remove(&request);
    }

    pub fn clear(&mut self) {
        self.stages.clear();
    }

    /// Whether the request has a grammar, and has not ended.
    pub fn has(&self, request: usize) -> bool {
        self.stages.contains_key(&request)
    }

    /// Waits for a request's next mask, for up to `patience`, of which it leaves none.
    pub fn wait(&mut self, request: usize, patience: &mut Duration) -> Result<Option<&Mask>> {
        let Some(stage) = self.stages.get_mut(&request) else {
            return Ok(None);
        };
        if let Stage::Coming(mask) = stage {
            match mask.recv_timeout(std::mem::take(patience)) {
                Ok(mask) => *stage = Stage::Used(mask?.into()),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(panicked()),
            }
        }
        Ok(match stage {
            Stage::Used(mask) => Some(mask),
            _ => None,
        })
    }

    /// Starts on the mask that follows `token`, if the request has a grammar.
    pub fn push(&mut self, request: usize, token: u32) -> Result<()> {
        let Some(Stage::Used(mask)) = self.stages.remove(&request) else {
            return Ok(());
        };
        let Mask { mut matcher, words } = *mask;
        if !draw::allows(&words, token) {
            let cause = "`logit_bias` bans every token that it allows".into();
            return Err(Error::InvalidConstraint { cause });
        }
        self.make(request, move || matcher.push(token).map(|()| matcher));
        Ok(())
    }

    /// Has `choose` run on another thread, once the late mask of a request has come.
    pub fn choose_late(
        &mut self,
        arrival: Arrival,
        choose: impl FnOnce(&[u32]) -> Choice + Send + 'static,
    ) -> Result<()> {
        let Some(Stage::Coming(mask)) = self.stages.insert(arrival.request, Stage::Late) else {
            unreachable!("only a mask that is still coming is late");
        };
        let sender = self.late.0.clone();
        let work = move || {
            let chosen = mask.recv().unwrap_or_else(|_| Err(panicked())).map(|mask| {
                let choice = choose(&mask.words);
                (mask, choice)
            });
            // The scheduler may be gone.
            let _ = sender.send((arrival, chosen));
        };
        let thread = thread::Builder::new().name("hipgraph-late".into());
        Ok(thread.spawn(work).map(drop).map_err(crate::Error::other)?)
    }

    /// Whether some request waits for [`choose_late`](Self::choose_late).
    pub fn has_late(&self) -> bool {
        self.stages.values().any(|it| matches!(it, Stage::Late))
    }

    /// One of the choices that that has made, if any comes within `patience`.
    pub fn next_late(&mut self, patience: Duration) -> Option<(Arrival, Result<Choice>)> {
        loop {
            let (arrival, chosen) = self.late.1.recv_timeout(patience).ok()?;
            if let Some(stage) = self.stages.get_mut(&arrival.request) {
                let choice = chosen.map(|(mask, choice)| {
                    *stage = Stage::Used(mask.into());
                    choice
                });
                return Some((arrival, choice));
            }
        }
    }

    fn make(&mut self, request: usize, matcher: impl FnOnce() -> Result<Matcher> + Send + 'static) {
        let (sender, mask) = mpsc::sync_channel(1);
        self.stages.insert(request, Stage::Coming(mask));
        #[cfg(test)]
        let delay = self.delay.clone();
        let pool = self.pool.as_ref().expect("the request was opened");
        pool.spawn(move || {
            #[cfg(test)]
            delay.inspect(|it| it(request));
            let mask = matcher().and_then(|mut matcher| {
                let words = matcher.mask()?;
                Ok(Mask { matcher, words })
            });
            // The request may have ended.
            let _ = sender.send(mask);
        });
    }
}

fn panicked() -> Error {
    let cause = "its matcher has panicked".into();
    Error::InvalidConstraint { cause }
}
