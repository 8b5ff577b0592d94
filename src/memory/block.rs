//! One allocation. Buffers and graphs share it, and the last to let go releases it.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use super::pages::{Page, UnusedPage};
use super::pool::MAX_BYTES;
use super::sharing::Sharing;
use super::{ALIGNMENT, Context, Owner, Timeline, Users, size_class};
use crate::Result;
use crate::backend::Space;

/// Where a block's memory goes back to.
pub(crate) enum Origin {
    Pool(Space),
    Driver,
    Borrowed(Option<Owner>),
    Page(Page),
    /// It has no address, and stands for memory that a framework has set aside for a graph.
    SetAside,
}

pub(crate) struct Block {
    pub context: Arc<Context>,
    pub address: usize,
    pub bytes: usize,
    pub users: Users,
    pub label: OnceLock<Arc<str>>,
    origin: Origin,
    pub(super) sharing: Sharing,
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
            sharing: Sharing::default(),
        })
    }

    /// Device memory from the pool, ready in the order of `stream`.
    pub fn pooled(
        context: &Arc<Context>,
        bytes: usize,
        stream: &Arc<Timeline>,
    ) -> Result<Arc<Self>> {
        let block = Self::from_pool(context, Space::Device, bytes, Some(stream))?;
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

    pub fn is_borrowed(&self) -> bool {
        matches!(self.origin, Origin::Borrowed(_))
    }

    pub(super) fn page(&self) -> Option<Page> {
        match self.origin {
            Origin::Page(page) => Some(page),
            _ => None,
        }
    }

    pub fn is_shared_page(&self) -> bool {
        self.page().is_some_and(|page| page.is_shared)
    }

    /// The distinct blocks among `blocks`.
    pub fn distinct<'a>(
        blocks: impl Iterator<Item = &'a Arc<Self>>,
    ) -> impl Iterator<Item = &'a Arc<Self>> {
        let mut seen = HashSet::new();
        blocks.filter(move |block| seen.insert(Arc::as_ptr(block)))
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
                let memory = Unpooled {
                    context: context.clone(),
                    address: self.address,
                    bytes: self.bytes,
                };
                context.retired.add(marks, memory);
            }
            Origin::Borrowed(owner) => context.retired.add(marks, owner.take()),
            Origin::SetAside => {}
            Origin::Page(page) => {
                let page = UnusedPage(context.clone(), *page, self.bytes);
                context.retired.add(marks, page);
            }
        }
    }
}

/// Frees an unpooled allocation when dropped.
struct Unpooled {
    context: Arc<Context>,
    address: usize,
    bytes: usize,
}

impl Drop for Unpooled {
    fn drop(&mut self) {
        // SAFETY: this exists only in the retired list, which drops it after the block's
        // last owner has gone and every stream that used the block has finished with it.
        unsafe {
            self.context
                .pool(Space::Device)
                .free(self.address, self.bytes)
        };
    }
}
