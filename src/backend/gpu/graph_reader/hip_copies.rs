//! The parameters of HIP's copy nodes: as a struct, or from the picture that HIP prints of a graph.

use std::ffi::c_int;

use super::{Side, copy_node};
use crate::backend::Node;

/// An array, a `hipPos` and a `hipPitchedPtr`.
#[derive(Default)]
#[repr(C)]
struct CopySide {
    array: usize,
    position: [usize; 3],
    address: usize,
    pitch: usize,
    width: usize,
    height: usize,
}

/// `hipMemcpy3DParms`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct CopyParams {
    from: CopySide,
    to: CopySide,
    extent: [usize; 3],
    direction: c_int,
}

impl CopyParams {
    pub fn node(&self) -> Node {
        let [to, from] = [&self.to, &self.from].map(|side| Side {
            base: side.address,
            pitch: side.pitch,
            rows_in_a_layer: side.height,
            position: side.position,
        });
        copy_node(&to, &from, self.extent)
    }
}

/// The copy that a label in HIP's picture describes.
///
/// Its numbers are the node's id and handle, the pitch, address, width and height of source and
/// destination, the position of each, and the extent.
pub(super) fn from_label(numbers: &[usize; 19]) -> Node {
    let side = |pointer: usize, position: usize| Side {
        pitch: numbers[pointer],
        base: numbers[pointer + 1],
        rows_in_a_layer: numbers[pointer + 3],
        position: std::array::from_fn(|axis| numbers[position + axis]),
    };
    let extent = [numbers[16], numbers[17], numbers[18]];
    copy_node(&side(6, 13), &side(2, 10), extent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_laid_out_as_in_amds_headers() {
        same_layout!(CopyParams, cubecl_hip_sys::hipMemcpy3DParms: from.position = srcPos,
            from.address = srcPtr.ptr, from.pitch = srcPtr.pitch, from.height = srcPtr.ysize,
            to.position = dstPos, extent = extent);
    }
}
