//! The picture that HIP prints of a graph, which has parameters that no call gives rightly.

use std::collections::HashMap;
use std::ffi::{CString, c_uint};

use super::HipReader;
use crate::backend::Raw;
use crate::backend::gpu::api::{Status, call};

// A picture details one kind of node. It must never detail kernels, as a verbose one does: HIP
// would print each one's name, however long, into 4,096 bytes of stack.

/// `hipGraphDebugDotFlagsMemcpyNodeParams`.
pub(super) const COPIES: c_uint = 1 << 3;
/// `hipGraphDebugDotFlagsMemsetNodeParams`.
pub(super) const MEMSETS: c_uint = 1 << 4;

/// The labels that have `N` numbers, by node, or why there is no picture.
pub(super) struct Picture<const N: usize>(std::io::Result<HashMap<Raw, [usize; N]>>);

impl<const N: usize> Picture<N> {
    pub fn of(reader: &HipReader, graph: Raw, detailed: c_uint) -> Status<Self> {
        let print = || {
            let file = tempfile::NamedTempFile::new()?;
            let path = CString::new(file.path().as_os_str().as_encoded_bytes())?;
            // SAFETY: the graph is live, and the path is a C string.
            let printed = unsafe { call!(reader.print, graph, path.as_ptr(), detailed) };
            Ok((printed, std::fs::read(file.path())?))
        };
        Ok(Self(match print() {
            Ok((printed, text)) => Ok(printed.map(|()| labels(&String::from_utf8_lossy(&text)))?),
            Err(error) => Err(error),
        }))
    }

    /// The numbers in a node's label, or why they are unknown.
    pub fn label(&self, node: Raw) -> Result<&[usize; N], String> {
        match &self.0 {
            Ok(labels) => labels.get(&node).ok_or_else(|| "it is not listed".into()),
            Err(error) => Err(format!("no temporary file: {error}")),
        }
    }
}

/// A detailed label is a table, whose numbers begin with the node's id and its handle.
fn labels<const N: usize>(picture: &str) -> HashMap<Raw, [usize; N]> {
    let number = |word: &str| match word.strip_prefix("0x") {
        Some(digits) => usize::from_str_radix(digits, 16).ok(),
        None if word == "(nil)" => Some(0),
        None => word.parse().ok(),
    };
    let label = |text: &str| {
        let (_, table) = text.split_once("node handle")?;
        let words = table.split(['{', '}', '|']).map(str::trim);
        let numbers: [usize; N] = Vec::from_iter(words.filter_map(number)).try_into().ok()?;
        Some((Raw(numbers[1]), numbers))
    };
    picture.split('"').filter_map(label).collect()
}
