//! An allocator that counts. A target that wants the counts installs it with `#[global_allocator]`.
//! A driver's own `malloc` is not seen.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

thread_local! {
    static CALLS: Cell<u64> = const { Cell::new(0) };
}
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

pub struct Counting;

// SAFETY: every request goes to the system's allocator unchanged, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller owes the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        // The sum wraps, so this also serves a block that shrinks.
        LIVE_BYTES.fetch_add(bytes.wrapping_sub(layout.size()), Relaxed);
        // SAFETY: the caller owes the same.
        unsafe { System.realloc(pointer, layout, bytes) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        CALLS.set(CALLS.get() + 1);
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller owes the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// How many times this thread has allocated or freed.
pub fn calls() -> u64 {
    CALLS.get()
}

/// What Rust code in this process holds.
pub fn live_bytes() -> usize {
    LIVE_BYTES.load(Relaxed)
}
