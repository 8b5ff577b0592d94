//! The memory of a CPU device.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::HashMap;

use crate::backend::Space;

const ALIGNMENT: usize = 256;
const POISON: u8 = 0xFF;

/// An allocation with slack for alignment: asking the allocator for that would touch every page.
struct Region {
    start: usize,
    layout: Layout,
    came_zeroed: bool,
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: `start` came from `alloc_zeroed` with this layout, and has one owner.
        unsafe { dealloc(self.start as *mut u8, self.layout) };
    }
}

#[derive(Default)]
pub(super) struct Heap {
    regions: HashMap<usize, Region>,
    quarantine: Vec<Region>,
    /// Device memory in use, which includes what patches have taken.
    pub used_bytes: usize,
}

impl Heap {
    pub fn allocate(&mut self, space: Space, bytes: usize, poisoned: bool) -> Option<usize> {
        let layout = Layout::array::<u8>(bytes.checked_add(ALIGNMENT)?).ok()?;
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc_zeroed(layout) } as usize;
        if start == 0 {
            return None;
        }
        let address = start.next_multiple_of(ALIGNMENT);
        if poisoned {
            // SAFETY: the range lies inside the allocation just made.
            unsafe { poison(address, bytes) };
        }
        let region = Region {
            start,
            layout,
            came_zeroed: !poisoned,
        };
        self.regions.insert(address, region);
        if space == Space::Device {
            self.used_bytes += bytes;
        }
        Some(address)
    }

    pub fn came_zeroed(&self, address: usize) -> bool {
        self.regions.get(&address).is_some_and(|it| it.came_zeroed)
    }

    /// # Safety
    /// Nothing uses the allocation or will.
    pub unsafe fn free(&mut self, space: Space, address: usize, poisoned: bool) -> Option<()> {
        let region = self.regions.remove(&address)?;
        let bytes = region.layout.size() - ALIGNMENT;
        if space == Space::Device {
            self.used_bytes -= bytes;
        }
        if poisoned {
            // SAFETY: the range lies inside `region`, which the caller has finished with.
            unsafe { poison(address, bytes) };
            self.quarantine.push(region);
        }
        Some(())
    }
}

/// # Safety
/// The range is allocated and not in use.
pub(super) unsafe fn poison(address: usize, bytes: usize) {
    // SAFETY: the caller vouches for the range.
    unsafe { std::ptr::write_bytes(address as *mut u8, POISON, bytes) };
}

/// The machine's memory, or no limit where the system does not say.
pub(super) fn installed_bytes() -> usize {
    let text = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let total = text.lines().find_map(|line| line.strip_prefix("MemTotal:"));
    let kibibytes = total.and_then(|rest| rest.split_whitespace().next()?.parse::<usize>().ok());
    kibibytes.map_or(isize::MAX as usize, |count| count << 10)
}
