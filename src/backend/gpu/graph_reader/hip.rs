//! Reads HIP's kernel, copy and memset nodes.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::ffi::{c_char, c_int, c_uint};
use std::ptr::null_mut;

use super::hip_copies::{self, CopyParams};
use super::hip_picture::{self, Picture};
use super::hip_signatures::{self, Signature};
use super::{Reader, fill_node, packed_arguments, separate_arguments};
use crate::backend::gpu::api::{Api, FUNCTION_MAX_THREADS, FUNCTION_REGISTERS, Status, call};
use crate::backend::gpu::c_text;
use crate::backend::gpu::hip::KernelNodeParams;
use crate::backend::gpu::library::function_table;
use crate::backend::{Dims, FoundFunction, Function, Node, Pitched, Raw};

/// On 6.4.3 the parameters of a plain copy come back as garbage, and on 7.2.4 they are right.
const COPY_PARAMS_SINCE: c_int = 70_204_000;

/// `hipMemsetParams`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct MemsetParams {
    address: usize,
    element_bytes: c_uint,
    height: usize,
    pitch: usize,
    value: c_uint,
    width: usize,
}

function_table! {
    HipReader {
        version: [hipRuntimeGetVersion] (*mut c_int) -> c_int;
        last_error: [hipGetLastError] () -> c_int;
        edges: [hipGraphGetEdges] (Raw, *mut Raw, *mut Raw, *mut usize) -> c_int;
        kernel_params: [hipGraphKernelNodeGetParams] (Raw, *mut KernelNodeParams) -> c_int;
        function_of: [hipGetFuncBySymbol] (*mut Raw, Raw) -> c_int;
        function_name: [hipKernelNameRef] (Raw) -> *const c_char;
        copy_params: [hipGraphMemcpyNodeGetParams] (Raw, *mut CopyParams) -> c_int;
        memset_params: [hipGraphMemsetNodeGetParams] (Raw, *mut MemsetParams) -> c_int;
        print: [hipGraphDebugDotPrint] (Raw, *const c_char, c_uint) -> c_int;
    }
}

impl HipReader {
    /// A node holds the address of a host stub if hipcc compiled its launch, and else the function.
    fn function(&self, in_node: Raw) -> Raw {
        let mut function = Raw(0);
        // SAFETY: the call only looks the address up in a table, and writes one handle.
        if unsafe { call!(self.function_of, &mut function, in_node) }.is_ok() {
            return function;
        }
        // SAFETY: the call takes no arguments. It keeps the framework from finding this error.
        unsafe { (self.last_error.function)() };
        in_node
    }
}

/// The sizes of a function's arguments, among those of the loaded kernels that share its name.
fn choose<'a>(api: &Api, function: Raw, named: &'a [Signature]) -> Status<Option<&'a [usize]>> {
    let attribute = |number| {
        let mut value = 0;
        // SAFETY: the function is live, and the call writes one integer.
        unsafe { call!(api.function_attribute, &mut value, number, function) }?;
        Ok(u64::from(value.unsigned_abs()))
    };
    let agreed = |mut signatures: Vec<&'a Signature>| {
        signatures.dedup_by_key(|it| &it.argument_bytes);
        (signatures.len() == 1).then(|| &signatures[0].argument_bytes[..])
    };
    if let Some(sizes) = agreed(named.iter().collect()) {
        return Ok(Some(sizes));
    }
    let marks = (
        attribute(FUNCTION_MAX_THREADS)?,
        attribute(FUNCTION_REGISTERS)?,
    );
    let is_alike = |it: &&Signature| (it.max_threads, it.registers) == marks;
    Ok(agreed(named.iter().filter(is_alike).collect()))
}

impl Reader for HipReader {
    fn edges(&self, graph: Raw) -> Status<Vec<(Raw, Raw)>> {
        let mut count = 0;
        // SAFETY: with no arrays the call writes only the count.
        unsafe { call!(self.edges, graph, null_mut(), null_mut(), &mut count) }?;
        let (mut from, mut to) = (vec![Raw(0); count], vec![Raw(0); count]);
        if count > 0 {
            let (from, to) = (from.as_mut_ptr(), to.as_mut_ptr());
            // SAFETY: each array holds `count` handles.
            unsafe { call!(self.edges, graph, from, to, &mut count) }?;
        }
        Ok(from.into_iter().zip(to).collect())
    }

    fn launches(&self, api: &Api, nodes: &[Raw]) -> Status<Vec<Node>> {
        let signatures: LazyCell<HashMap<_, _>> = LazyCell::new(hip_signatures::loaded_kernels);
        let launch = |node: &Raw| {
            // SAFETY: it holds only integers and raw pointers.
            let mut params: KernelNodeParams = unsafe { std::mem::zeroed() };
            // SAFETY: the node is a kernel, and `params` has the layout that the call fills.
            unsafe { call!(self.kernel_params, *node, &mut params) }?;
            let raw = self.function(params.function);
            // SAFETY: the function is live, and its name is a C string that lasts as long.
            let name = unsafe { c_text((self.function_name.function)(raw)) };
            let is_packed = params.args.is_null() && !params.extra.is_null();
            let args = if is_packed {
                // SAFETY: this is the node's own copy of the list.
                unsafe { packed_arguments(params.extra) }
            } else if params.args.is_null() {
                Vec::new()
            } else {
                let named = signatures.get(&name).map_or(&[][..], Vec::as_slice);
                let Some(sizes) = choose(api, raw, named)? else {
                    return Ok(Node::Unsupported(format!(
                        "a launch of `{name}`, whose arguments HIP cannot describe, as happens when \
                         two loaded kernels share a name"
                    )));
                };
                // SAFETY: the node has its own copy of each argument, of the size in the metadata.
                unsafe { separate_arguments(params.args, sizes) }
            };
            let function = Function::Found(FoundFunction {
                raw,
                is_packed,
                ..FoundFunction::default()
            });
            let dims = Dims {
                grid: params.grid,
                block: params.block,
                shared_bytes: params.shared_bytes,
            };
            Ok(Node::Launch {
                name,
                function,
                dims,
                args,
            })
        };
        nodes.iter().map(launch).collect()
    }

    fn copies(&self, graph: Raw, nodes: &[Raw]) -> Status<Vec<Node>> {
        let mut version = 0;
        // SAFETY: the call writes one integer.
        unsafe { call!(self.version, &mut version) }?;
        if version >= COPY_PARAMS_SINCE || nodes.is_empty() {
            let copy = |node: &Raw| {
                let mut params = CopyParams::default();
                // SAFETY: the node is a copy, and `params` has the layout that the call fills.
                unsafe { call!(self.copy_params, *node, &mut params) }.map(|()| params.node())
            };
            return nodes.iter().map(copy).collect();
        }
        let picture = Picture::of(self, graph, hip_picture::COPIES)?;
        let copy = |node: &Raw| match picture.label(*node) {
            Ok(label) => hip_copies::from_label(label),
            Err(cause) => Node::Unsupported(format!("a copy that HIP cannot describe ({cause})")),
        };
        Ok(nodes.iter().map(copy).collect())
    }

    /// The parameters of a 3D memset are those of its first slice. Only the picture has its depth,
    /// and nothing has the distance between its slices.
    fn memsets(&self, graph: Raw, nodes: &[Raw]) -> Status<Vec<Node>> {
        let picture = LazyCell::new(|| Picture::<9>::of(self, graph, hip_picture::MEMSETS));
        let memset = |node: &Raw| {
            let mut it = MemsetParams::default();
            // SAFETY: the node is a memset, and `it` has the layout that the call fills.
            unsafe { call!(self.memset_params, *node, &mut it) }?;
            let MemsetParams { address, pitch, .. } = it;
            let (to, extent) = (Pitched { address, pitch }, [it.width, it.height]);
            let fill = fill_node(to, it.value, it.element_bytes, extent);
            if (pitch, it.height) == (0, 1) {
                return Ok(fill);
            }
            let picture = picture.as_ref().map_err(|failure| *failure)?;
            Ok(match picture.label(*node) {
                Ok([.., 1]) => fill,
                Ok(_) => Node::Unsupported("a memset in three dimensions".into()),
                Err(cause) => {
                    Node::Unsupported(format!("a memset that HIP cannot describe ({cause})"))
                }
            })
        };
        nodes.iter().map(memset).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::{CStr, c_void};

    use cubecl_hip_sys as amd;

    use super::*;

    /// Each is also its node's handle.
    const PLAIN: usize = 1;
    const ROWS: usize = 2;
    const SLICES: usize = 3;
    const SLICES_OF_ONE_ROW: usize = 4;
    const UNLISTED: usize = 5;
    const COPY: usize = 6;

    extern "C" fn version(version: &mut c_int) -> c_int {
        *version = 60_443_484;
        0
    }

    extern "C" fn memset_params(node: Raw, params: &mut MemsetParams) -> c_int {
        (params.element_bytes, params.width) = (1, 4);
        (params.pitch, params.height) = match node.0 {
            PLAIN => (0, 1),
            SLICES_OF_ONE_ROW => (8, 1),
            _ => (8, 3),
        };
        0
    }

    /// It fails where HIP would overrun its stack with a long kernel name.
    extern "C" fn print(_: Raw, path: *const c_char, flags: c_uint) -> c_int {
        let label =
            |node, rest| format!("[label=\"{{ID | node handle}} | {{9 | {node:#x} | {rest}}}\"]");
        let memset = |(node, depth)| label(node, format!("0x100 | 8 | 0 | 1 | 4 | 3 | {depth}"));
        let copy = "0 | 0x200 | 0 | 0} | {0 | 0x100 | 0 | 0} | {0|0|0} | {0|0|0} | {32 | 1 | 1";
        let text = match flags {
            amd::hipGraphDebugDotFlags_hipGraphDebugDotFlagsMemsetNodeParams => {
                [(ROWS, 1), (SLICES, 2), (SLICES_OF_ONE_ROW, 5)]
                    .map(memset)
                    .concat()
            }
            amd::hipGraphDebugDotFlags_hipGraphDebugDotFlagsMemcpyNodeParams => {
                label(COPY, copy.into())
            }
            _ => return 1,
        };
        // SAFETY: the reader passes a C string.
        let path = unsafe { CStr::from_ptr(path) }.to_str().unwrap();
        std::fs::write(path, text).is_err().into()
    }

    /// Of a stand-in for HIP 6.4, which has only the calls above.
    fn reader() -> HipReader {
        let lookup = |name: &str| {
            Some(match name {
                "hipRuntimeGetVersion" => version as *const c_void,
                "hipGraphMemsetNodeGetParams" => memset_params as _,
                "hipGraphDebugDotPrint" => print as _,
                _ => std::process::abort as _,
            })
        };
        HipReader::load(&lookup, 0).unwrap()
    }

    #[test]
    fn a_memset_is_repeated_only_if_it_is_known_to_have_one_slice() {
        let nodes = [PLAIN, ROWS, SLICES, SLICES_OF_ONE_ROW, UNLISTED].map(Raw);
        let read = reader().memsets(Raw(0), &nodes).unwrap();
        let outcomes = read.iter().map(|node| match node {
            Node::Fill { rows, .. } => Ok(*rows),
            Node::Unsupported(what) => Err(what.as_str()),
            _ => unreachable!(),
        });
        let deep = Err("a memset in three dimensions");
        let unknown = Err("a memset that HIP cannot describe (it is not listed)");
        assert_eq!(
            Vec::from_iter(outcomes),
            [Ok(1), Ok(3), deep, deep, unknown]
        );
    }

    #[test]
    fn a_copy_is_read_from_a_picture_that_details_no_kernel() {
        let read = reader().copies(Raw(0), &[Raw(COPY)]).unwrap();
        let [
            Node::Copy {
                to, from, bytes, ..
            },
        ] = &read[..]
        else {
            panic!("it is not one copy");
        };
        assert_eq!((to.address, from.address, *bytes), (0x100, 0x200, 32));
    }

    #[test]
    fn a_memset_is_laid_out_as_in_amds_headers() {
        same_layout!(MemsetParams, amd::hipMemsetParams: address = dst,
            element_bytes = elementSize, height = height, pitch = pitch, value = value, width = width);
    }
}
