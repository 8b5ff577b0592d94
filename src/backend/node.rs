//! What a driver's graph holds, in the same terms for every back end.

use super::{Dim3, Dims, Function, Raw};

/// One node of a graph that a framework's step made.
pub(crate) enum Node {
    Launch {
        name: String,
        function: Function,
        dims: Dims,
        args: Vec<Vec<u8>>,
    },
    /// `rows` rows of `bytes` each.
    Copy {
        to: Pitched,
        from: Pitched,
        bytes: usize,
        rows: usize,
    },
    /// `rows` rows of `bytes` each, which repeat `pattern`.
    Fill {
        to: Pitched,
        pattern: Vec<u8>,
        bytes: usize,
        rows: usize,
    },
    /// From the stream-ordered allocator. The address has no memory behind it.
    Allocate {
        address: usize,
        bytes: usize,
    },
    Free {
        address: usize,
    },
    /// Holds the place of one of the engine's own operations.
    Marker,
    /// Something that the engine cannot repeat, described for the user.
    Unsupported(String),
}

/// The first row's address, and the bytes from the start of one row to the start of the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pitched {
    pub address: usize,
    pub pitch: usize,
}

/// A GPU function that was found in a graph, and the way in which it was launched.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct FoundFunction {
    pub raw: Raw,
    /// Its arguments came as one buffer, through `extra`, and so count as one.
    pub is_packed: bool,
    pub is_cooperative: bool,
    /// The blocks in a thread block cluster, which only NVIDIA has.
    pub cluster: Option<Dim3>,
}
