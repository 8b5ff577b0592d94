//! The parameters of HIP's copy nodes: as a struct, or from the picture that HIP prints of a graph.

use std::collections::HashMap;
use std::ffi::c_int;

use super::{Side, copy_node};
use crate::backend::{Node, Raw};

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

/// The copies in a verbose `hipGraphDebugDotPrint`, by node.
///
/// A copy's label has 19 numbers: its id and handle, the pitch, address, width and height of source
/// and destination, the position of each, and the extent.
pub(super) fn in_picture(picture: &str) -> HashMap<Raw, Node> {
    let number = |word: &str| match word.strip_prefix("0x") {
        Some(digits) => usize::from_str_radix(digits, 16).ok(),
        None if word == "(nil)" => Some(0),
        None => word.parse().ok(),
    };
    let copy = |label: &str| {
        let (_, table) = label.split_once("node handle")?;
        let words = table.split(['{', '}', '|']).map(str::trim);
        let numbers: [usize; 19] = Vec::from_iter(words.filter_map(number)).try_into().ok()?;
        let side = |pointer: usize, position: usize| Side {
            pitch: numbers[pointer],
            base: numbers[pointer + 1],
            rows_in_a_layer: numbers[pointer + 3],
            position: std::array::from_fn(|axis| numbers[position + axis]),
        };
        let extent = [numbers[16], numbers[17], numbers[18]];
        Some((
            Raw(numbers[1]),
            copy_node(&side(6, 13), &side(2, 10), extent),
        ))
    };
    let labels = picture.split('"').filter(|text| text.contains("srcPtr"));
    labels.filter_map(copy).collect()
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
