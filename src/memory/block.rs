//! One allocation. Buffers and graphs share it, and the last to let go releases it.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::{ALIGNMENT, Context, Owner, Timeline, Users, size_class};
use crate::Result;
use crate::backend::Space;

/// Larger requests cannot succeed, and would overflow when rounded.
const MAX_BYTES: usize = isize::MAX as usize / 2;

/// Where a block's memory goes back to.
pub(crate) enum Origin {
    Pool(Space),
    Driver,
    Borrowed(Option<Owner>),
}

pub(crate) struct Block {
    pub context: Arc<Context>,
    pub address: usize,
    pub bytes: usize,
    pub users: Users,
    pub label: OnceLock<Arc<str>>,
    origin: Origin,
    /// How many families of [`Buffer`](super::Buffer) point here. Graphs do not count.
    pub(super) handles: AtomicUsize,
    /// How many times `run` has handed this block out as an output; 0 if it is not one.
    lease: AtomicU64,
    /// Set once a graph that `run` does not check again reads the block.
    reserved: AtomicBool,
}

impl Block {
    pub fn new(context: &Arc<Context>, address: usize, bytes: usize, origin: Origin) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            address,
            bytes,
            users: Users::default(),
            label: OnceLock::new(),
            origin,
            handles: 0.into(),
            lease: 0.into(),
            reserved: false.into(),
        })
    }

    /// Device memory from the pool, ready in the order of `stream`.
    pub fn pooled(
        context: &Arc<Context>,
        bytes: usize,
        stream: &Arc<Timeline>,
    ) -> Result<Arc<Self>> {
        let block = Self::from_pool(context, Space::Device, bytes, Some(stream))?;
        block.users.add(stream)?;
        block.users.ready_after(stream);
        Ok(block)
    }

    /// Pinned host memory from the pool, which no stream is using.
    pub fn pinned(context: &Arc<Context>, bytes: usize) -> Result<Arc<Self>> {
        Self::from_pool(context, Space::Pinned, bytes, None)
    }

    /// Device memory that bypasses the pool's size classes and its cache.
    pub fn unpooled(context: &Arc<Context>, bytes: usize) -> Result<Arc<Self>> {
        let bytes = possible(context, bytes)?.max(1).next_multiple_of(ALIGNMENT);
        let address = context.take_new(Space::Device, bytes)?;
        Ok(Self::new(context, address, bytes, Origin::Driver))
    }

    fn from_pool(
        context: &Arc<Context>,
        space: Space,
        bytes: usize,
        stream: Option<&Timeline>,
    ) -> Result<Arc<Self>> {
        let bytes = size_class(possible(context, bytes)?);
        let address = context.take(space, bytes, stream)?;
        Ok(Self::new(context, address, bytes, Origin::Pool(space)))
    }

    /// Whether no buffer points here, so that only graphs keep the memory.
    pub fn is_orphan(&self) -> bool {
        self.handles.load(SeqCst) == 0
    }

    #[inline]
    pub fn lease(&self) -> u64 {
        self.lease.load(SeqCst)
    }

    /// Notes that `run` is handing the block out with new contents.
    pub fn renew_lease(&self) {
        self.lease.fetch_add(1, SeqCst);
    }

    /// Keeps `run` from handing the block out again.
    pub fn reserve(&self) {
        self.reserved.store(true, SeqCst);
    }

    /// Whether `run` may hand the block out again. Reserving needs a buffer, so the order matters.
    pub fn is_recyclable(&self) -> bool {
        self.is_orphan() && !self.reserved.load(SeqCst)
    }
}

fn possible(context: &Context, bytes: usize) -> Result<usize> {
    if bytes > MAX_BYTES {
        return Err(context.out_of_memory(bytes));
    }
    Ok(bytes)
}

impl Drop for Block {
    fn drop(&mut self) {
        let (context, marks) = (&self.context, self.users.marks());
        match &mut self.origin {
            Origin::Pool(space) => context
                .pool(*space)
                .give_back(self.address, self.bytes, marks),
            Origin::Driver => {
                context.retire(marks, Unpooled(context.clone(), self.address, self.bytes))
            }
            Origin::Borrowed(owner) => context.retire(marks, owner.take()),
        }
    }
}

/// Frees an unpooled allocation, given by address and size, when dropped.
struct Unpooled(Arc<Context>, usize, usize);

impl Drop for Unpooled {
    fn drop(&mut self) {
        // SAFETY: this exists only as the payload of `retire`, which drops it after the block's
        // last owner has gone and every stream that used the block has finished with it.
        unsafe { self.0.pool(Space::Device).free(self.1, self.2) };
    }
}
