//! Gets host bytes to the device in stream order, without holding on to the caller's memory.
//!
//! They go through a ring of pinned memory, and the host waits only when it is a whole ring ahead
//! of the device. A few bytes travel as a kernel's arguments, unless a copy is known to cost less.

use std::sync::Arc;

use super::Queue;
use crate::Result;
use crate::backend::RawLaunch;
use crate::kernel::{Builtins, WRITE_BYTES};
use crate::memory::{Block, Mark};

const SEGMENTS: usize = 8;
const SEGMENT_BYTES: usize = 1 << 20;
/// Small, so that successive parameter writes share a cache line and a page.
const PIECE_ALIGNMENT: usize = 16;

/// One stream's way up. The ring is made on first use.
#[derive(Default)]
pub(super) struct Staging(Option<Ring>);

struct Ring {
    _block: Arc<Block>,
    address: usize,
    /// Whether even a few bytes go this way.
    takes_all: bool,
    /// For each segment that was left, the point after its last copy.
    left_at: [Option<Mark>; SEGMENTS],
    segment: usize,
    used_bytes: usize,
}

impl Ring {
    #[cold]
    fn new(queue: &Queue) -> Result<Self> {
        let block = Block::pinned(queue.context(), SEGMENTS * SEGMENT_BYTES)?;
        queue.use_block(&block)?;
        queue.timeline.stock_events()?;
        Ok(Self {
            address: block.address,
            _block: block,
            takes_all: queue.driver().rules().copies_beat_launches,
            left_at: Default::default(),
            segment: 0,
            used_bytes: 0,
        })
    }

    /// Returns the address of `bytes`, at most a segment, that no queued copy reads.
    #[inline]
    fn reserve(&mut self, queue: &Queue, bytes: usize) -> Result<usize> {
        if self.used_bytes + bytes > SEGMENT_BYTES {
            self.next_segment(queue)?;
        }
        let address = self.address + self.segment * SEGMENT_BYTES + self.used_bytes;
        self.used_bytes += bytes.next_multiple_of(PIECE_ALIGNMENT);
        Ok(address)
    }

    #[cold]
    fn next_segment(&mut self, queue: &Queue) -> Result<()> {
        self.left_at[self.segment] = Some(queue.timeline.mark_now()?);
        let next = (self.segment + 1) % SEGMENTS;
        self.left_at[next].iter().try_for_each(Mark::wait)?;
        (self.segment, self.used_bytes) = (next, 0);
        Ok(())
    }
}

impl Staging {
    /// Makes the ring now if a write of `bytes` would use it, so that no replay has to.
    pub fn prepare(&mut self, queue: &Queue, bytes: usize) -> Result<()> {
        if bytes > WRITE_BYTES || queue.driver().rules().copies_beat_launches {
            self.ring(queue)?;
        }
        Ok(())
    }

    #[inline]
    fn ring(&mut self, queue: &Queue) -> Result<&mut Ring> {
        match &mut self.0 {
            Some(ring) => Ok(ring),
            none => Ok(none.insert(Ring::new(queue)?)),
        }
    }

    /// # Safety
    /// `address` starts `bytes.len()` bytes of a block that lists this stream as a user.
    #[inline]
    pub unsafe fn upload(&mut self, queue: &Queue, address: usize, bytes: &[u8]) -> Result<()> {
        let (driver, stream) = (queue.driver(), queue.timeline.raw);
        let prefers_ring = self.0.as_ref().is_some_and(|ring| ring.takes_all);
        if bytes.len() <= WRITE_BYTES && !prefers_ring {
            // SAFETY: the caller vouches for the range.
            return unsafe { upload_as_argument(queue, address, bytes) };
        }
        let ring = self.ring(queue)?;
        for (index, piece) in bytes.chunks(SEGMENT_BYTES).enumerate() {
            let staged = ring.reserve(queue, piece.len())?;
            // SAFETY: the ring is host memory, and nothing else uses the reserved range.
            unsafe {
                std::ptr::copy_nonoverlapping(piece.as_ptr(), staged as *mut u8, piece.len())
            };
            // SAFETY: both blocks list this stream as a user, and the ring is never a destination.
            unsafe { driver.upload(stream, address + index * SEGMENT_BYTES, staged, piece.len()) }?;
            queue.timeline.note_work();
        }
        Ok(())
    }
}

/// # Safety
/// As for [`Staging::upload`].
#[inline(never)]
unsafe fn upload_as_argument(queue: &Queue, address: usize, bytes: &[u8]) -> Result<()> {
    let mut payload = [0; WRITE_BYTES];
    payload[..bytes.len()].copy_from_slice(bytes);
    let launch = RawLaunch {
        function: queue.builtins.write.function(),
        dims: Builtins::dims(bytes.len()),
        args: &[&address.to_ne_bytes(), &bytes.len().to_ne_bytes(), &payload],
        overlap: false,
    };
    // SAFETY: these are the kernel's arguments, and it writes only the caller's range.
    unsafe { queue.driver().launch(queue.timeline.raw, &launch) }?;
    queue.timeline.note_work();
    Ok(())
}
