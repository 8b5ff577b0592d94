//! The third stage: a step whose buffers have memory. It pins all that it names but the scratch
//! arena, which it is told of before each use.

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use super::binding::Binding;
use super::op::{LiveClosures, Op};
use super::packing::Packing;
use super::recording::LocalKind;
use super::{Action, Guide, Purpose, Recording, Value, invoke};
use crate::backend::Raw;
use crate::memory::{Block, Charge, Hold, Lease, Ledger};
use crate::param::PatchedValue;
use crate::queue::Queue;
use crate::{Error, Result};

/// The memory that a [`Recording`] needs to become a [`Placed`], apart from scratch.
pub(crate) struct Placement {
    homes: Vec<Home>,
    pub scratch_bytes: usize,
}

/// Where a local lives.
pub(super) enum Home {
    /// At this offset in the scratch arena.
    Temporary(usize),
    Output(Arc<Block>),
    Addressed(Arc<Block>),
    /// With the bytes that the block holds.
    Upload(Arc<Block>, Vec<u8>),
}

impl Home {
    pub fn block(&self) -> Option<&Arc<Block>> {
        match self {
            Self::Temporary(_) => None,
            Self::Output(block) | Self::Addressed(block) | Self::Upload(block, _) => Some(block),
        }
    }

    /// The block, if the user may have a buffer that points to it.
    fn visible_block(&self) -> Option<&Arc<Block>> {
        self.block().filter(|_| !matches!(self, Self::Upload(..)))
    }
}

pub(super) struct PlacedLocal {
    pub home: Home,
    pub bytes: usize,
    pub label: Option<Arc<str>>,
    /// The index of the first operation after it was made.
    pub made_before: usize,
}

pub(crate) struct Placed {
    pub queue: Arc<Queue>,
    /// `Capture` or `Run`.
    pub origin: Purpose,
    pub(super) ops: Arc<Vec<Op>>,
    pub(super) closures: LiveClosures,
    pub(super) locals: Vec<PlacedLocal>,
    /// Of each local, with the arena at `scratch_address`.
    pub(super) addresses: Vec<usize>,
    scratch_address: usize,
    scratch_bytes: usize,
    pub(super) kept: Vec<Arc<Block>>,
    counts_borrowed: bool,
    /// The outputs of other steps that it names.
    pub(super) inputs: Vec<Lease>,
    /// On all of `inputs`, or none. A captured step holds them for life, because nothing would tell
    /// it of other inputs. One from `run` holds them only while it is being queued.
    pub(super) holds: Vec<Hold>,
    pub(super) bindings: Vec<Binding>,
    /// Where its memory is counted, if its engine has a byte limit.
    ledger: Option<Arc<Ledger>>,
    charges: Vec<Charge>,
}

impl Recording {
    /// Allocates a block for each output and upload.
    pub fn find_memory(&self, packing: Packing, queue: &Queue) -> Result<Placement> {
        let mut homes = Vec::with_capacity(self.locals.len());
        for (local, offset) in self.locals.iter().zip(packing.offsets) {
            let home = match &local.kind {
                LocalKind::Temporary => Home::Temporary(offset),
                LocalKind::Output(_) => Home::Output(new_output(queue, local.bytes)?),
                LocalKind::Addressed(block) => Home::Addressed(block.clone()),
                LocalKind::Upload(bytes) => {
                    let block = queue.allocate(bytes.len())?;
                    queue.lock()?.write_block(&block, bytes)?;
                    Home::Upload(block, bytes.clone())
                }
            };
            // Nothing writes the outputs of a captured step until its first replay.
            if let (Purpose::Capture, Some(block)) = (self.origin, home.visible_block()) {
                queue.lock()?.clear_block(block)?;
                block.users.ready_after(&queue.timeline);
            }
            homes.push(home);
        }
        Ok(Placement {
            homes,
            scratch_bytes: packing.bytes,
        })
    }

    /// Points the buffers that outlive the step at their memory. `placement` is this recording's.
    pub fn place(
        self,
        placement: Placement,
        queue: &Arc<Queue>,
        ledger: Option<&Arc<Ledger>>,
    ) -> Placed {
        let locals = self
            .locals
            .into_iter()
            .zip(placement.homes)
            .map(|(local, home)| {
                if let (LocalKind::Output(handle), Home::Output(block)) = (&local.kind, &home) {
                    handle.place(block.clone());
                }
                PlacedLocal {
                    home,
                    bytes: local.bytes,
                    label: local.label,
                    made_before: local.made_before,
                }
            });
        let mut placed = Placed {
            queue: queue.clone(),
            origin: self.origin,
            ops: Arc::new(self.ops.into_vec()),
            closures: self.closures.on(queue),
            locals: locals.collect(),
            addresses: Vec::new(),
            scratch_address: 0,
            scratch_bytes: placement.scratch_bytes,
            kept: self.kept,
            counts_borrowed: self.counts_borrowed,
            inputs: self
                .inputs
                .iter()
                .map(|hold| hold.lease().clone())
                .collect(),
            holds: self.inputs,
            bindings: self.bindings,
            ledger: ledger.cloned(),
            charges: Vec::new(),
        };
        placed.locate();
        placed.recharge();
        placed
    }
}

pub(super) fn new_output(queue: &Queue, bytes: usize) -> Result<Arc<Block>> {
    let block = queue.allocate(bytes)?;
    block.start_lease();
    Ok(block)
}

impl Placed {
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    pub fn addresses(&self) -> &[usize] {
        &self.addresses
    }

    /// How much of the arena its temporaries need.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    pub fn has_foreign_calls(&self) -> bool {
        !self.closures.foreign.is_empty()
    }

    /// Whether it holds the closure of any eager break.
    pub fn holds_breaks(&self) -> bool {
        !self.closures.breaks.is_empty()
    }

    /// Drops the closures of eager breaks, which may own the step's outputs. It cannot be issued
    /// again until an update gives it new ones.
    pub fn release_breaks(&mut self) {
        self.closures.breaks.clear();
    }

    /// Whether dropping it could free device memory, apart from scratch.
    pub fn may_own_memory(&self) -> bool {
        let LiveClosures {
            foreign,
            foreign_breaks,
            breaks,
        } = &self.closures;
        foreign.len() + foreign_breaks.len() + breaks.len() + self.bindings.len() > 0
            || self.blocks().any(|block| block.is_orphan())
    }

    /// Every allocation that it pins, with repeats.
    pub fn blocks(&self) -> impl Iterator<Item = &Arc<Block>> {
        let named = self
            .ops
            .iter()
            .flat_map(|op| &op.args)
            .filter_map(Value::block);
        let homes = self.locals.iter().filter_map(|local| local.home.block());
        let all = named.chain(homes).chain(&self.kept);
        all.filter(|block| self.counts_borrowed || !block.is_borrowed())
    }

    /// The bytes that a local holds from the host, if it is an upload.
    pub fn upload(&self, local: usize) -> Option<&[u8]> {
        match &self.locals.get(local)?.home {
            Home::Upload(_, bytes) => Some(bytes),
            _ => None,
        }
    }

    pub fn guide(&self, purpose: Purpose) -> Guide {
        let locals = self
            .locals
            .iter()
            .enumerate()
            .filter(|_| purpose == Purpose::Check);
        let addressed = locals.filter_map(|(index, local)| match &local.home {
            Home::Addressed(block) => Some((index, block.clone())),
            _ => None,
        });
        Guide {
            ops: self.ops.clone(),
            origin: self.origin,
            addressed: addressed.collect(),
        }
    }

    /// Works `addresses` out again.
    pub(super) fn locate(&mut self) {
        let address = |local: &PlacedLocal| match &local.home {
            Home::Temporary(offset) => self.scratch_address + offset,
            Home::Output(block) | Home::Addressed(block) | Home::Upload(block, _) => block.address,
        };
        self.addresses = self.locals.iter().map(address).collect();
    }

    /// Brings the ledger up to date with [`blocks`](Self::blocks).
    pub(super) fn recharge(&mut self) {
        if let Some(ledger) = &self.ledger {
            let charges = Block::distinct(self.blocks()).map(|block| ledger.charge(block));
            self.charges = charges.collect();
        }
    }

    /// Puts the temporaries in `arena`, and returns the operations that this changes if they moved.
    #[inline]
    pub fn move_to(&mut self, arena: Option<&Block>) -> Option<Vec<usize>> {
        assert!(
            self.scratch_bytes <= arena.map_or(0, |block| block.bytes),
            "the arena fits"
        );
        let address = arena.filter(|_| self.scratch_bytes > 0)?.address;
        (address != self.scratch_address).then(|| self.move_scratch(address))
    }

    #[cold]
    fn move_scratch(&mut self, address: usize) -> Vec<usize> {
        self.scratch_address = address;
        self.locate();
        self.users_of(|local| matches!(self.locals[local].home, Home::Temporary(_)))
    }

    /// Whether it has an input or a patched parameter, which can change between two uses.
    #[inline]
    pub fn can_change(&self) -> bool {
        !(self.inputs.is_empty() && self.bindings.is_empty())
    }

    /// The operations that name any local which `is_wanted`.
    pub(super) fn users_of(&self, is_wanted: impl Fn(usize) -> bool) -> Vec<usize> {
        let names = |op: &Op| op.args.iter().filter_map(Value::local).any(&is_wanted);
        (0..self.ops.len())
            .filter(|index| names(&self.ops[*index]))
            .collect()
    }

    /// Keeps `run` from reusing the step's inputs, until [`release_inputs`](Self::release_inputs).
    pub fn hold_inputs(&mut self) -> Result<()> {
        for input in &self.inputs[self.holds.len()..] {
            self.holds.push(input.hold().ok_or(Error::Stale)?);
        }
        Ok(())
    }

    /// Fails if an input has been handed out again.
    pub fn check_inputs(&self) -> Result<()> {
        let is_intact = self.inputs.iter().all(|input| input.hold().is_some());
        is_intact.then_some(()).ok_or(Error::Stale)
    }

    #[inline]
    pub fn release_inputs(&mut self) {
        if self.origin == Purpose::Run {
            self.holds.clear();
        }
    }

    /// Takes in the patched parameters that were set, and adds the operations that changed to
    /// `changed`, even if it then fails.
    pub fn refresh_bindings(&mut self, changed: &mut Vec<usize>) -> Result<()> {
        let mut rebound = false;
        let outcome = self.bindings.iter_mut().try_for_each(|binding| {
            let version = binding.version;
            changed.extend(
                binding
                    .refresh(&mut self.ops, &self.queue)?
                    .then_some(binding.op),
            );
            rebound |=
                binding.version != version && matches!(binding.value, PatchedValue::Buffer(_));
            Ok(())
        });
        if rebound {
            self.recharge();
        }
        outcome
    }

    /// Runs some of the operations eagerly. Before a break, other streams are made to wait for the
    /// buffers that the step has made since the last one. `published` counts those locals.
    ///
    /// # Safety
    /// The arena that it was last moved to is alive, and its inputs are held.
    pub unsafe fn issue(
        &mut self,
        ops: Range<usize>,
        published: &mut usize,
        capture_stream: Option<Raw>,
    ) -> Result<()> {
        for index in ops {
            if self.ops[index].is_break() {
                let made = self
                    .locals
                    .partition_point(|local| local.made_before <= index);
                self.publish(std::mem::replace(published, made)..made);
            }
            let (op, closures) = (&self.ops[index], &mut self.closures);
            // SAFETY: it was recorded on this stream. The caller vouches for the temporaries, and
            // the other locals are pinned here.
            unsafe { op.issue(&self.queue, &self.addresses, closures, capture_stream) }?;
        }
        Ok(())
    }

    /// Makes other streams wait for what has been queued before they use the step's outputs.
    #[inline]
    pub fn publish_outputs(&self) {
        if !self.locals.is_empty() {
            self.publish(0..self.locals.len());
        }
    }

    fn publish(&self, locals: Range<usize>) {
        for block in self.locals[locals]
            .iter()
            .filter_map(|local| local.home.visible_block())
        {
            block.users.ready_after(&self.queue.timeline);
        }
    }

    /// Calls foreign operation `index` on a stream that is being captured. The inner error is the
    /// closure's own.
    pub fn capture_foreign(&mut self, index: usize, stream: Raw) -> Result<Result<()>> {
        let Op {
            action: Action::Foreign(_, call),
            args,
        } = &self.ops[index]
        else {
            unreachable!("the operation is a foreign call")
        };
        let addresses = args.iter().map(|arg| arg.address(&self.addresses));
        invoke(
            &mut self.closures.foreign[*call].body,
            &self.queue,
            stream,
            addresses,
        )
    }

    /// Runs the warm-up hook of operation `index`, if it has one. The inner error is the hook's own.
    pub fn warm_up(&mut self, index: usize, capture_stream: Option<Raw>) -> Result<Result<()>> {
        let Op {
            action: Action::Foreign(_, call),
            args,
        } = &self.ops[index]
        else {
            return Ok(Ok(()));
        };
        let Some(hook) = &mut self.closures.foreign[*call].warm_up else {
            return Ok(Ok(()));
        };
        let (queue, addresses) = (
            &self.queue,
            args.iter().map(|arg| arg.address(&self.addresses)),
        );
        queue.call_library(capture_stream, |stream| {
            invoke(hook, queue, stream, addresses)
        })
    }
}

impl Drop for Placed {
    /// A replay may still be running, so its memory stays in use until the stream has passed it.
    fn drop(&mut self) {
        let pinned = (
            take(&mut self.ops),
            take(&mut self.locals),
            take(&mut self.kept),
        );
        drop(self.queue.retiring(pinned));
    }
}
