//! Gets host bytes to the device in stream order, without holding on to the caller's memory.
//!
//! They go through a ring of pinned memory, and the host waits only when it is a whole ring ahead
//! of the device. A few bytes travel as a kernel's arguments, unless a copy is known to cost less.

use std::sync::Arc;

use super::{Queue, Stream};
use crate::Result;
use crate::backend::RawLaunch;
use crate::kernel::{Builtins, WRITE_BYTES};
use crate::memory::{Block, Mark};

const SEGMENTS: usize = 8;
const SEGMENT_BYTES: usize = 1 << 20;
/// Small, so that successive parameter writes share a cache line and a page.
const PIECE_ALIGNMENT: usize = 16;

/// Keeps its own copies of the address and the rule, so that a replay follows no pointer for them.
pub(super) struct Ring {
    _block: Arc<Block>,
    address: usize,
    /// Whether even a few bytes go this way.
    takes_all: bool,
    /// For each segment that was left, the point after its last copy.
    left_at: Box<[Option<Mark>; SEGMENTS]>,
    segment: usize,
    used_bytes: usize,
}

impl Ring {
    #[cold]
    fn new(stream: &Stream) -> Result<Self> {
        let block = Block::pinned(stream.context(), SEGMENTS * SEGMENT_BYTES)?;
        stream.adopt(&block, None)?;
        stream.timeline().stock_events()?;
        Ok(Self {
            address: block.address,
            _block: block,
            takes_all: stream.driver().rules().copies_beat_launches,
            left_at: Box::default(),
            segment: 0,
            used_bytes: 0,
        })
    }

    #[inline]
    fn has_room(&self, bytes: usize) -> bool {
        self.used_bytes + bytes <= SEGMENT_BYTES
    }

    /// Returns the address of `bytes` that no queued copy reads.
    #[inline]
    fn reserve(&mut self, bytes: usize) -> usize {
        assert!(self.has_room(bytes));
        let address = self.address + self.segment * SEGMENT_BYTES + self.used_bytes;
        self.used_bytes += bytes.next_multiple_of(PIECE_ALIGNMENT);
        address
    }

    #[cold]
    fn next_segment(&mut self, stream: &Stream) -> Result<()> {
        self.left_at[self.segment] = Some(stream.timeline().mark_now()?);
        let next = (self.segment + 1) % SEGMENTS;
        self.left_at[next].iter().try_for_each(Mark::wait)?;
        (self.segment, self.used_bytes) = (next, 0);
        Ok(())
    }
}

impl Stream {
    /// Writes the start of a block that this stream uses now, whether or not a step is recording.
    pub(crate) fn upload(&self, block: &Block, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= block.bytes);
        self.upload_at(&mut *self.lock_queue()?, block.address, bytes)
    }

    /// `address` must start `bytes.len()` bytes of a block that lists this stream as a user.
    #[inline]
    pub(super) fn upload_at(&self, queue: &mut Queue, address: usize, bytes: &[u8]) -> Result<()> {
        let prefers_ring = queue.staging.as_ref().is_some_and(|ring| ring.takes_all);
        if bytes.len() <= WRITE_BYTES && !prefers_ring {
            return self.upload_as_argument(queue, address, bytes);
        }
        match &mut queue.staging {
            Some(ring) if ring.has_room(bytes.len()) && !bytes.is_empty() => {
                self.send(ring, address, bytes)?;
                self.queued(queue);
                Ok(())
            }
            _ => self.upload_in_pieces(queue, address, bytes),
        }
    }

    #[cold]
    #[inline(never)]
    fn upload_in_pieces(&self, queue: &mut Queue, address: usize, bytes: &[u8]) -> Result<()> {
        for (index, piece) in bytes.chunks(SEGMENT_BYTES).enumerate() {
            let ring = self.ring(queue)?;
            if !ring.has_room(piece.len()) {
                ring.next_segment(self)?;
            }
            self.send(ring, address + index * SEGMENT_BYTES, piece)?;
            self.queued(queue);
        }
        Ok(())
    }

    #[inline]
    fn send(&self, ring: &mut Ring, to: usize, piece: &[u8]) -> Result<()> {
        let staged = ring.reserve(piece.len());
        // SAFETY: the ring's block is host memory, and nothing else uses the reserved range.
        unsafe { std::ptr::copy_nonoverlapping(piece.as_ptr(), staged as *mut u8, piece.len()) };
        // SAFETY: both blocks list this stream as a user, and the ring is never a destination.
        unsafe { (self.driver()).upload(self.timeline().raw, to, staged, piece.len()) }
    }

    /// The stream's ring, made on first use.
    #[inline]
    pub(super) fn ring<'q>(&self, queue: &'q mut Queue) -> Result<&'q mut Ring> {
        match &mut queue.staging {
            Some(ring) => Ok(ring),
            none => Ok(none.insert(Ring::new(self)?)),
        }
    }

    #[inline(never)]
    fn upload_as_argument(&self, queue: &mut Queue, address: usize, bytes: &[u8]) -> Result<()> {
        let mut payload = [0; WRITE_BYTES];
        payload[..bytes.len()].copy_from_slice(bytes);
        let launch = RawLaunch {
            function: &self.0.builtins.write.0.function,
            dims: Builtins::dims(bytes.len()),
            args: &[&address.to_ne_bytes(), &bytes.len().to_ne_bytes(), &payload],
            overlap: false,
        };
        // SAFETY: these are the kernel's arguments, and it writes only the range that was given.
        unsafe { self.driver().launch(self.timeline().raw, &launch) }?;
        self.queued(queue);
        Ok(())
    }
}
