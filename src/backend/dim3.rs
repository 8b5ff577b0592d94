//! The extent of a grid or a block, and the numbers that convert into one.

use std::fmt;

/// The extent of a grid or a block. Converts from a `u32`, a `usize` or an `i32`, and from a pair or
/// a triple of one of them.
///
/// A number past `u32::MAX` becomes `u32::MAX`, and a negative one zero. A launch refuses both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Dim3 {
    /// The fastest-varying extent.
    pub x: u32,
    /// The middle extent.
    pub y: u32,
    /// The slowest-varying extent.
    pub z: u32,
}

impl Dim3 {
    pub(crate) fn axes(self) -> [u32; 3] {
        [self.x, self.y, self.z]
    }
}

macro_rules! extents {
    ($($number:ty => $to_u32:expr;)*) => {$(
        impl From<$number> for Dim3 {
            #[inline]
            fn from(x: $number) -> Self {
                (x, 1, 1).into()
            }
        }

        impl From<($number, $number)> for Dim3 {
            #[inline]
            fn from((x, y): ($number, $number)) -> Self {
                (x, y, 1).into()
            }
        }

        impl From<($number, $number, $number)> for Dim3 {
            #[inline]
            fn from((x, y, z): ($number, $number, $number)) -> Self {
                let [x, y, z] = [x, y, z].map($to_u32);
                Self { x, y, z }
            }
        }
    )*};
}
extents! {
    u32 => std::convert::identity;
    usize => |extent| u32::try_from(extent).unwrap_or(u32::MAX);
    // A literal that could be either of those is an `i32`.
    i32 => |extent| u32::try_from(extent).unwrap_or(0);
}

impl fmt::Display for Dim3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.x, self.y, self.z)
    }
}
