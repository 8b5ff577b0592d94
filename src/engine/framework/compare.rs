//! Says whether a new capture of a framework's step would do what an older one's graph does.
//!
//! Each capture has its temporaries at addresses of its own. So two words also count as the same if
//! they lie at one offset in the allocation that each step made at the same point. What is compared
//! is a copy of the new capture, and its own bytes stay as they are.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::Operation;
use super::nodes::Layout;
use super::ranges::Ranges;
use crate::backend::Function;
use crate::record::{Action, LocalKind, Op, Placed, Purpose, Recording, Value};
use crate::{Backend, Difference};

/// What is known of a capture besides its operations.
pub(super) struct Trace {
    pub layout: Layout,
    /// The addresses of all that the step allocated, in an order that is the same for equal steps.
    pub allocations: Vec<Range<usize>>,
    /// That of the thread which called the closure.
    pub stack: Range<usize>,
    /// The framework's own account of the step.
    pub operations: Option<Vec<Operation>>,
}

/// The addresses of this thread's stack; none if the system does not tell.
pub(super) fn this_stack() -> Range<usize> {
    let (mut attributes, mut start, mut bytes) = (MaybeUninit::uninit(), std::ptr::null_mut(), 0);
    // SAFETY: the attributes are read and destroyed only if the first call has filled them in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut bytes);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    start as usize..start as usize + bytes
}

/// What a check makes of things that it cannot see into.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Doubt {
    /// The user has asked what differs.
    Passes,
    /// Replays will rest on the answer.
    Fails,
}

/// Which words of a new capture stand for which of an old one.
struct Translation {
    /// For each distance by which allocations have moved: their old addresses, ends included.
    moves: HashMap<usize, Ranges>,
    /// The old and the new. cuBLAS passes the addresses of its scale factors even when a kernel
    /// cannot read them, and they change with the depth of the call.
    stacks: Option<[Range<usize>; 2]>,
}

impl Translation {
    fn new(old: &Trace, new: &Trace, overlooks_stacks: bool) -> Self {
        let mut moves = HashMap::<usize, Vec<_>>::new();
        for (was, now) in old.allocations.iter().zip(&new.allocations) {
            let distance = now.start.wrapping_sub(was.start);
            (moves.entry(distance).or_default()).push(was.start..was.end + 1);
        }
        let merged = |(distance, ranges)| (distance, Ranges::from_iter(ranges));
        Self {
            moves: moves.into_iter().map(merged).collect(),
            stacks: overlooks_stacks.then(|| [old.stack.clone(), new.stack.clone()]),
        }
    }

    fn is_same(&self, was: usize, now: usize) -> bool {
        let moved = self.moves.get(&now.wrapping_sub(was));
        moved.is_some_and(|ranges| ranges.contains(was))
            || (self.stacks.as_ref())
                .is_some_and(|[old, new]| old.contains(&was) && new.contains(&now))
    }

    fn bytes(&self, old: &[u8], new: &mut [u8]) {
        for (was, now) in old.as_chunks().0.iter().zip(new.as_chunks_mut().0) {
            if was != now && self.is_same(usize::from_ne_bytes(*was), usize::from_ne_bytes(*now)) {
                *now = *was;
            }
        }
    }

    fn op(&self, old: &Op, new: &mut Op) {
        for (was, now) in old.args.iter().zip(&mut new.args) {
            match (was, now) {
                (Value::Plain(was), Value::Plain(now)) => self.bytes(was, now),
                (Value::Memory(..), now @ Value::Memory(..))
                    if self.is_same(was.address(&[]), now.address(&[])) =>
                {
                    *now = was.clone();
                }
                _ => {}
            }
        }
    }
}

/// The first way in which a replay of `graph` would not do what `recording` does.
pub(super) fn first_difference(
    (graph, old): (&Placed, &Trace),
    (recording, new): (&Recording, &Trace),
    doubt: Doubt,
) -> Option<Difference> {
    let mut ops = Vec::from_iter(recording.ops.iter().cloned());
    let accounts = old.operations.as_ref().zip(new.operations.as_ref());
    if let Some((was, now)) = accounts {
        let in_launches = || between_launches(graph.ops(), &ops, &new.layout.own_ops);
        if let Some(difference) = between_operations(was, now).or_else(in_launches) {
            return Some(difference);
        }
        // That leaves what the step did on the engine's stream, which the framework has not seen.
        let (old_places, new_places) = (&old.layout.own_ops, &new.layout.own_ops);
        if old_places.len() == new_places.len() {
            let all = std::mem::replace(&mut ops, graph.ops().to_vec());
            for (to, from) in old_places.iter().zip(new_places) {
                ops[*to] = all[*from].clone();
            }
        }
    }
    let is_doubtful = |index: &usize| {
        is_opaque(&ops[*index]) && (accounts.is_none() || old.layout.own_ops.contains(index))
    };
    let doubtful = (0..ops.len()).find(|index| doubt == Doubt::Fails && is_doubtful(index));

    let reads_stacks = graph.queue.device.info().backend == Backend::Cpu;
    let translation = Translation::new(old, new, doubt == Doubt::Passes || !reads_stacks);
    (graph.ops().iter().zip(&mut ops)).for_each(|(was, now)| translation.op(was, now));
    let mut copy = Recording::new(Purpose::Check, ops.into_iter().collect());
    copy.locals.clone_from(&recording.locals);
    for (index, local) in copy.locals.iter_mut().enumerate() {
        if let (Some(was), LocalKind::Upload(now)) = (graph.upload(index), &mut local.kind) {
            translation.bytes(was, now);
        }
    }

    let at = |launch: usize, detail: &str| Difference {
        launch,
        kernel: copy.ops.get(launch).map_or("none", Op::name).into(),
        argument: None,
        detail: detail.into(),
    };
    let sizes = |trace: &Trace| Vec::from_iter(trace.allocations.iter().map(Range::len));
    let allocates_otherwise = accounts.is_none() && sizes(old) != sizes(new);
    (graph.first_difference(&copy))
        .or_else(|| {
            allocates_otherwise.then(|| at(0, "the step allocates other sizes than it did"))
        })
        .or_else(|| doubtful.map(|op| at(op, "it is a closure, whose values cannot be compared")))
}

/// Whether the operation is a closure, which may have taken any value with it.
fn is_opaque(op: &Op) -> bool {
    match &op.action {
        Action::Launch(kernel, _) => {
            kernel.is_found() && matches!(kernel.function(), Function::Cpu(_))
        }
        Action::Foreign(id, _) => id.key.is_none(),
        Action::ForeignBreak(..) | Action::Break(_) => true,
    }
}

fn between_operations(old: &[Operation], new: &[Operation]) -> Option<Difference> {
    let launch = (0..old.len().max(new.len())).find(|at| old.get(*at) != new.get(*at))?;
    let mut argument = None;
    let detail = match (old.get(launch), new.get(launch)) {
        (Some(was), Some(now)) if was.name != now.name => format!("it is now `{}`", now.name),
        (Some(was), Some(now)) => {
            argument = (was.operands.iter().zip(&now.operands)).position(|(a, b)| a != b);
            match argument {
                Some(at) => format!("it was {}, now {}", was.operands[at], now.operands[at]),
                None => "it has another number of operands".into(),
            }
        }
        _ => format!("the step had {} operations, now {}", old.len(), new.len()),
    };
    Some(Difference {
        launch,
        kernel: old.get(launch).or(new.get(launch))?.name.clone(),
        argument,
        detail,
    })
}

/// Looks at the parts of a framework's launches that hold neither an address nor padding: the
/// kernel, its shape, and its arguments of 32 bits. A kernel that the framework does not list, such
/// as one in Triton, takes its host values there.
fn between_launches(old: &[Op], new: &[Op], own_ops: &[usize]) -> Option<Difference> {
    let shape = |op: &Op| match &op.action {
        Action::Launch(_, dims) => Some(*dims),
        _ => None,
    };
    let scalar = |value: &Value| match value {
        Value::Plain(bytes) => bytes[..].try_into().ok().map(u32::from_ne_bytes),
        _ => None,
    };
    let compare = |was: &Op, now: &Op| {
        if was.name() != now.name() {
            return Some((None, format!("it is now `{}`", now.name())));
        }
        if let Some((was, now)) = shape(was).zip(shape(now)).filter(|(a, b)| a != b) {
            return Some((None, format!("it had {was}, now {now}")));
        }
        let mut pairs = (was.args.iter().map(scalar)).zip(now.args.iter().map(scalar));
        let at = pairs.position(|(was, now)| was != now)?;
        let (was, now) = scalar(&was.args[at]).zip(scalar(&now.args[at]))?;
        Some((Some(at), format!("it was {was}, now {now}")))
    };
    let mut launches = (0..old.len().max(new.len())).filter(|at| !own_ops.contains(at));
    launches.find_map(|launch| {
        let (argument, detail) = match old.get(launch).zip(new.get(launch)) {
            Some((was, now)) => compare(was, now)?,
            None => (
                None,
                format!("the step had {} launches, now {}", old.len(), new.len()),
            ),
        };
        Some(Difference {
            launch,
            kernel: old.get(launch).or(new.get(launch))?.name().into(),
            argument,
            detail,
        })
    })
}

/// What a graph's copies would read from pinned host memory now.
pub(super) struct HostBytes(Vec<(usize, Range<usize>, Vec<u8>)>);

impl HostBytes {
    /// # Safety
    /// That memory has not been freed, and nothing is writing it.
    pub unsafe fn read(trace: &Trace) -> Self {
        let read = |(op, addresses): &(usize, Range<usize>)| {
            // SAFETY: the caller vouches for it.
            (*op, addresses.clone(), unsafe { peek(addresses) }.to_vec())
        };
        Self(trace.layout.host_reads.iter().map(read).collect())
    }

    /// A closure that writes such memory passes a host value, since a replay skips that write.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    pub unsafe fn first_change(&self) -> Option<Difference> {
        // SAFETY: the caller vouches for it.
        let changed = (self.0.iter()).find(|(_, addresses, was)| unsafe { peek(addresses) } != was);
        changed.map(|(op, ..)| Difference {
            launch: *op,
            kernel: "copy".into(),
            argument: Some(1),
            detail: "the closure writes other bytes into the host memory that it reads".into(),
        })
    }
}

/// # Safety
/// The host can read these addresses, and nothing writes them while the result lives.
unsafe fn peek(addresses: &Range<usize>) -> &[u8] {
    // SAFETY: the caller vouches for it.
    unsafe { std::slice::from_raw_parts(addresses.start as *const u8, addresses.len()) }
}
