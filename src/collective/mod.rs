//! Collectives between the ranks of a model that is split over GPUs, by RCCL or NCCL.
//!
//! This file is the public face. [`nccl`] binds the library, and the [`watchdog`] turns a wait for a
//! lost rank into an error.
#![allow(unsafe_code)]

mod nccl;
mod watchdog;

use std::collections::HashSet;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytemuck::Pod;
use parking_lot::Mutex;

use self::nccl::{Collective, Kind};
use self::watchdog::{Health, Watchdog};
use crate::sync::thread::{in_capture, noted, outside_step};
use crate::{Backend, Buffer, Device, Engine, Error, Foreign, ForeignCall, Plan, Result, Stream};

const MOST_RANKS: usize = 1 << 16;
const NEEDS_WARM_UP: &str = "a collective of this size has never run, and its first run may wait \
                             for other ranks; run the step eagerly once before capturing it";

/// The type of the numbers that [`Communicator::all_reduce`] adds up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Float {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
}

impl Float {
    fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }
}

/// One rank's end of a group of processes, each with a GPU. Clones share everything.
///
/// Every rank must make the same calls, with the same sizes and in the same order.
///
/// ```
/// use std::time::Duration;
/// use hipgraph::{Communicator, Device, Engine, Float};
///
/// let (device, rank, ranks) = (Device::best()?, 0, 1);
/// let communicator = Communicator::join(&device, rank, ranks, Duration::from_secs(60))?;
/// let engine = Engine::new(&device)?;
/// let stream = engine.stream();
/// let sums = stream.zeros::<f32>(2)?;
/// let step = || communicator.all_reduce(stream, &sums, Float::F32);
///
/// communicator.watch(step)?; // The warm-up.
/// let has_graph = communicator.capture(&engine, "step", step)?;
/// stream.write(&sums, &[1.0, 2.0])?;
/// let total = communicator.watch(|| {
///     if has_graph { engine.replay("step")? } else { step()? }
///     stream.read(&sums)?.wait()
/// })?;
/// assert_eq!(total, [ranks as f32, 2.0 * ranks as f32]);
/// # Ok::<(), hipgraph::Error>(())
/// ```
#[derive(Clone)]
pub struct Communicator {
    device: Device,
    rank: usize,
    ranks: usize,
    group: Arc<Group>,
}

/// Each collective shares this, so that it outlives every graph which holds the library's kernels.
struct Group {
    health: Arc<Health>,
    /// The collectives that have run eagerly, for which the library has made its connections.
    warm: Mutex<HashSet<Collective>>,
    /// Whether a capture has met one that had not.
    met_cold: AtomicBool,
    _watchdog: Option<Watchdog>,
}

impl Communicator {
    /// Waits for all `ranks` to join. Rank 0 listens at the `HOST:PORT` in the environment variable
    /// `NCCL_COMM_ID`, and nothing there is authenticated. A lone rank needs no library or address.
    ///
    /// With several ranks, `timeout` limits this wait, and each [`watch`](Self::watch). On an MI300
    /// or MI350, start the program with `HSA_NO_SCRATCH_RECLAIM=1`, or RCCL may refuse its firmware.
    ///
    /// # Errors
    /// [`Error::RanksFailed`] if they do not meet. [`Error::Unavailable`] if RCCL or NCCL is missing,
    /// is older than 2.22 or does not start. [`Error::InvalidArgument`] without the address, or if
    /// this process is a rank already.
    pub fn join(device: &Device, rank: usize, ranks: usize, timeout: Duration) -> Result<Self> {
        outside_step("join the ranks", "do it before the step")?;
        if rank >= ranks || ranks > MOST_RANKS {
            return Err(Error::invalid(format!(
                "there is no rank {rank} of {ranks}; count up to {MOST_RANKS} ranks from 0"
            )));
        }
        let health = Arc::<Health>::default();
        let join = || Watchdog::join(device, [rank, ranks], timeout, health.clone());
        let group = Group {
            _watchdog: (ranks > 1).then(join).transpose()?,
            health,
            warm: Mutex::default(),
            met_cold: false.into(),
        };
        Ok(Self {
            device: device.clone(),
            rank,
            ranks,
            group: Arc::new(group),
        })
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Queues a sum over all ranks, in place. `buffer` is read as numbers of type `float`.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if its elements are narrower than that type or misaligned for it,
    /// or if `stream` is another device's; [`Error::RanksFailed`]; and the library's.
    pub fn all_reduce<T: Pod>(
        &self,
        stream: &Stream,
        buffer: &Buffer<T>,
        float: Float,
    ) -> Result<()> {
        if !size_of::<T>().is_multiple_of(float.bytes()) {
            return Err(noted(Error::invalid(format!(
                "elements of {} bytes cannot hold {float:?} numbers; use a buffer of that width",
                size_of::<T>()
            ))));
        }
        let aligned = match float {
            Float::F32 => buffer.cast::<u32>().map(drop),
            Float::F16 | Float::Bf16 => buffer.cast::<u16>().map(drop),
        };
        aligned.map_err(noted)?;
        self.queue(stream, buffer, Kind::AllReduce(float))
    }

    /// Queues an exchange in place. `buffer` has an equal part for each rank, in their order. This
    /// rank's part goes to the others, and theirs fill the rest.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the ranks do not divide its length, and as for `all_reduce`.
    pub fn all_gather<T: Pod>(&self, stream: &Stream, buffer: &Buffer<T>) -> Result<()> {
        let (len, ranks) = (buffer.len(), self.ranks);
        if !len.is_multiple_of(ranks) {
            return Err(noted(Error::invalid(format!(
                "{len} elements are not an equal part for each of {ranks} ranks; pad the buffer"
            ))));
        }
        self.queue(stream, buffer, Kind::AllGather)
    }

    /// Queues a copy of rank 0's `buffer` to every other rank's.
    ///
    /// # Errors
    /// As for `all_reduce`.
    pub fn broadcast<T: Pod>(&self, stream: &Stream, buffer: &Buffer<T>) -> Result<()> {
        self.queue(stream, buffer, Kind::Broadcast)
    }

    /// Waits for every rank's `value`, and returns them in order. It is for decisions between steps.
    ///
    /// # Errors
    /// [`Error::InsideStep`], and as for [`watch`](Self::watch).
    pub fn exchange<T: Pod>(&self, stream: &Stream, value: T) -> Result<Vec<T>> {
        outside_step("wait for the other ranks", "do it between steps")?;
        self.watch(|| {
            let values = stream.buffer_from(&vec![value; self.ranks])?;
            self.all_gather(stream, &values)?;
            stream.read(&values)?.wait()
        })
    }

    /// [`Engine::capture`] on all ranks or on none. Returns whether they have the graph; if not, each
    /// must run that step eagerly. An error of `step` is only logged, and gives `false`.
    ///
    /// The engine is left [frozen](Engine::set_frozen), so that no rank captures or evicts by itself.
    /// If this call has left the ranks with different older graphs, they all drop those. So ask
    /// [`Engine::contains`] before each replay, and give `K` the same hash in every process.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the step's collectives have not run eagerly before, and as for
    /// [`watch`](Self::watch).
    pub fn capture<K: Hash + Eq + Clone>(
        &self,
        engine: &Engine<K>,
        bucket: K,
        step: impl FnOnce() -> Result<()>,
    ) -> Result<bool> {
        self.group.met_cold.store(false, SeqCst);
        let [has_graph, was_warm] = self.watch(|| {
            engine.set_frozen(false)?;
            let captured = (engine.capture(bucket.clone(), step))
                .inspect_err(|error| tracing::warn!(%error, "no graph on this rank"));
            engine.set_frozen(true)?;
            // `capture` also succeeds when only the driver's part has failed.
            let has_graph = captured.is_ok() && engine.plan(bucket.clone())? == Plan::Replay;
            let was_warm = !self.group.met_cold.load(SeqCst);
            keep_common_graphs(self, engine, &bucket, [has_graph, was_warm])
        })?;
        match was_warm {
            true => Ok(has_graph),
            false => Err(Error::invalid(NEEDS_WARM_UP)),
        }
    }

    /// Runs `work`, which queues collectives or waits for them. If that takes longer than the
    /// timeout, the ranks have failed: the collectives are aborted, and so its waits return.
    ///
    /// An error of `work` ends the ranks too, since this one would be out of step. A wait outside any
    /// watch has no limit.
    ///
    /// A call that is waiting inside the library, as it may while it connects, cannot be aborted. If
    /// one is still there 8 s after a failure, the process prints the cause and aborts.
    ///
    /// # Errors
    /// Its own, or [`Error::RanksFailed`], after which its results mean nothing.
    pub fn watch<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check()?;
        let _watch = self.group.health.watch();
        let outcome = work();
        self.check()?;
        outcome.inspect_err(|error| self.abort(format!("rank {} failed: {error}", self.rank)))
    }

    /// Says whether this rank knows of a failure. Waits for nothing.
    ///
    /// # Errors
    /// [`Error::RanksFailed`].
    pub fn check(&self) -> Result<()> {
        self.group.health.check()
    }

    /// Fails this rank for `cause`, from any thread. Another rank finds out when one of its watches
    /// times out, or sooner if a connection closes.
    pub fn abort(&self, cause: impl Into<String>) {
        self.group.health.fail(cause.into());
    }

    fn queue<T: Pod>(&self, stream: &Stream, buffer: &Buffer<T>, kind: Kind) -> Result<()> {
        self.check().map_err(noted)?;
        if !Arc::ptr_eq(stream.0.context(), self.device.context()) {
            let message = "this stream is of another device; use one of the communicator's";
            return Err(noted(Error::invalid(message)));
        }
        let bytes = buffer.len() * size_of::<T>();
        if self.ranks == 1 || bytes == 0 {
            return Ok(());
        }
        let (group, collective) = (self.group.clone(), Collective { kind, bytes });
        let is_cpu = self.device.info().backend == Backend::Cpu;
        let queue = move |call: &ForeignCall| {
            group.admit(collective)?;
            let (health, buffer, stream) = (&group.health, call.addresses()[0], call.stream());
            // SAFETY: the call declares a buffer of these bytes, on a stream of this rank's device.
            unsafe {
                match is_cpu {
                    true => health.clone().queue_on_cpu(collective, buffer, stream),
                    false => health.queue_on_gpu(collective, buffer, stream),
                }
            }
        };
        let name = match kind {
            Kind::AllReduce(_) => "all_reduce",
            Kind::AllGather => "all_gather",
            Kind::Broadcast => "broadcast",
        };
        let call = Foreign::new(name, queue).key((collective, Arc::as_ptr(&self.group)));
        // SAFETY: the collective goes on the stream that it is handed, and touches only `buffer` and
        // the communicator's own memory. On the CPU it takes turns with other transfers.
        unsafe { stream.foreign(call, &[buffer]) }
    }
}

impl Group {
    /// The library connects to other ranks when a size first needs it. That must not happen in a
    /// capture, which holds HIP's gate, and which another rank may have given up.
    fn admit(&self, collective: Collective) -> Result<()> {
        let mut warm = self.warm.lock();
        if in_capture() && !warm.contains(&collective) {
            self.met_cold.store(true, SeqCst);
            return Err(Error::invalid(NEEDS_WARM_UP));
        }
        warm.insert(collective);
        Ok(())
    }
}

/// The vote after a capture of `newest`. Returns whether every rank has that graph, and whether
/// every rank's collectives were warm.
fn keep_common_graphs<K: Hash + Eq + Clone>(
    communicator: &Communicator,
    engine: &Engine<K>,
    newest: &K,
    [has_newest, was_warm]: [bool; 2],
) -> Result<[bool; 2]> {
    let buckets = engine.stats_by_bucket()?.into_iter().map(|(key, _)| key);
    let older = Vec::from_iter(buckets.filter(|key| key != newest));
    // Unlike a map's hasher, this one is the same in every process.
    let (hasher, mut digest) = (BuildHasherDefault::<DefaultHasher>::new(), 0);
    for key in &older {
        if engine.contains(key.clone())? {
            digest ^= hasher.hash_one((key, engine.plan(key.clone())? == Plan::Replay));
        }
    }
    let vote = [has_newest.into(), was_warm.into(), digest];
    let votes = communicator.exchange(engine.stream(), vote)?;
    if votes.iter().any(|[.., theirs]| *theirs != digest) {
        for key in older {
            engine.invalidate(key)?;
        }
    }
    let [all_have_it, all_warm] = [0, 1].map(|at| votes.iter().all(|vote| vote[at] == 1));
    if !all_have_it {
        engine.invalidate(newest.clone())?;
    }
    Ok([all_have_it, all_warm])
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank)
            .field("ranks", &self.ranks)
            .finish_non_exhaustive()
    }
}
