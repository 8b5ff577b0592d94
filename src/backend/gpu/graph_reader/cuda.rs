//! Reads CUDA's kernel, copy and memset nodes.

use std::ffi::{c_char, c_int, c_uint};
use std::ptr::{null, null_mut};

use super::{Reader, Side, copy_node, fill_node, packed_arguments, separate_arguments};
use crate::backend::gpu::api::{Api, MEMORY_HOST, Status, call};
use crate::backend::gpu::c_text;
use crate::backend::gpu::cuda::{
    Cuda, KernelNodeParams, LAUNCH_CLUSTER, LAUNCH_COOPERATIVE, LaunchValue,
};
use crate::backend::gpu::library::{Lookup, Problem, function_table};
use crate::backend::{Dim3, Dims, FoundFunction, Function, Node, Pitched, Raw};

const MEMORY_ARRAY: c_uint = 3;

/// Half of `CUDA_MEMCPY3D`.
#[derive(Default)]
#[repr(C)]
struct CopySide {
    position: [usize; 3],
    level: usize,
    memory_type: c_uint,
    host: usize,
    device: usize,
    array: usize,
    reserved: usize,
    pitch: usize,
    height: usize,
}

/// `CUDA_MEMCPY3D`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct CopyParams {
    from: CopySide,
    to: CopySide,
    extent: [usize; 3],
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct MemsetParams {
    address: usize,
    pitch: usize,
    value: c_uint,
    element_bytes: c_uint,
    extent: [usize; 2],
}

function_table! {
    Calls {
        // The last array takes 8 bytes an edge. Without it, an edge with properties is an error.
        edges: [cuGraphGetEdges_v2] (Raw, *mut Raw, *mut Raw, *mut u64, *mut usize) -> c_int;
        kernel_params: [cuGraphKernelNodeGetParams_v2] (Raw, *mut KernelNodeParams) -> c_int;
        kernel_attribute: [cuGraphKernelNodeGetAttribute] (Raw, c_uint, *mut LaunchValue) -> c_int;
        function_of: [cuKernelGetFunction] (*mut Raw, Raw) -> c_int;
        function_name: [cuFuncGetName] (*mut *const c_char, Raw) -> c_int;
        copy_params: [cuGraphMemcpyNodeGetParams] (Raw, *mut CopyParams) -> c_int;
        memset_params: [cuGraphMemsetNodeGetParams] (Raw, *mut MemsetParams) -> c_int;
    }
}

pub(crate) struct CudaReader {
    cuda: Cuda,
    calls: Calls,
}

impl CudaReader {
    pub fn load(cuda: &Cuda, lookup: Lookup<'_>) -> Result<Self, Problem> {
        Ok(Self {
            cuda: cuda.clone(),
            calls: Calls::load(lookup, 0)?,
        })
    }

    /// `None` if the card has no such attribute.
    fn attribute(&self, node: Raw, id: c_uint) -> Option<[c_uint; 16]> {
        let mut value = LaunchValue::default();
        // SAFETY: the node is a kernel, and `value` has the size of the union that the call fills.
        let outcome = unsafe { call!(self.calls.kernel_attribute, node, id, &mut value) };
        outcome.ok().map(|()| value.0)
    }

    fn launch(&self, node: Raw) -> Status<Node> {
        let (calls, mut name) = (&self.calls, null());
        // SAFETY: it holds only integers and raw pointers.
        let mut params: KernelNodeParams = unsafe { std::mem::zeroed() };
        // SAFETY: the node is a kernel, and each output has the type that its call writes. The name
        // is a C string that lasts as long as the function.
        let name = unsafe {
            call!(calls.kernel_params, node, &mut params)?;
            if params.function == Raw(0) {
                call!(calls.function_of, &mut params.function, params.kernel)?;
            }
            call!(calls.function_name, &mut name, params.function)?;
            c_text(name)
        };
        let is_packed = params.args.is_null() && !params.extra.is_null();
        let sizes = self.cuda.argument_sizes(params.function)?;
        // SAFETY: these are the node's own copies of its arguments, and the driver gave the sizes.
        let args = unsafe {
            match is_packed {
                true => packed_arguments(params.extra),
                false => separate_arguments(params.args, &sizes),
            }
        };
        let cluster = self.attribute(node, LAUNCH_CLUSTER);
        let function = Function::Found(FoundFunction {
            raw: params.function,
            is_packed,
            is_cooperative: (self.attribute(node, LAUNCH_COOPERATIVE)).is_some_and(|it| it[0] != 0),
            cluster: cluster.and_then(|[x, y, z, ..]| (x > 0).then_some(Dim3 { x, y, z })),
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
    }

    fn copy(&self, node: Raw) -> Status<Node> {
        let mut params = CopyParams::default();
        // SAFETY: the node is a copy, and `params` has the layout that the call fills.
        unsafe { call!(self.calls.copy_params, node, &mut params) }?;
        let [to, from] = [params.to, params.from].map(|side| Side {
            base: match side.memory_type {
                MEMORY_HOST => side.host,
                MEMORY_ARRAY => 0,
                _ => side.device,
            },
            pitch: side.pitch,
            rows_in_a_layer: side.height,
            position: side.position,
        });
        Ok(copy_node(&to, &from, params.extent))
    }
}

impl Reader for CudaReader {
    fn edges(&self, graph: Raw) -> Status<Vec<(Raw, Raw)>> {
        let (edges, mut count) = (self.calls.edges, 0);
        // SAFETY: with no arrays the call writes only the count.
        unsafe { call!(edges, graph, null_mut(), null_mut(), null_mut(), &mut count) }?;
        let (mut from, mut to) = (vec![Raw(0); count], vec![Raw(0); count]);
        let mut properties = vec![0; count];
        if count > 0 {
            let (from, to) = (from.as_mut_ptr(), to.as_mut_ptr());
            // SAFETY: each array holds `count` elements.
            unsafe { call!(edges, graph, from, to, properties.as_mut_ptr(), &mut count) }?;
        }
        Ok(from.into_iter().zip(to).collect())
    }

    fn launches(&self, _: &Api, nodes: &[Raw]) -> Status<Vec<Node>> {
        nodes.iter().map(|node| self.launch(*node)).collect()
    }

    fn copies(&self, _: Raw, nodes: &[Raw]) -> Status<Vec<Node>> {
        nodes.iter().map(|node| self.copy(*node)).collect()
    }

    fn memsets(&self, _graph: Raw, nodes: &[Raw]) -> Status<Vec<Node>> {
        let memset = |node: &Raw| {
            let mut it = MemsetParams::default();
            // SAFETY: the node is a memset, and `it` has the layout that the call fills.
            unsafe { call!(self.calls.memset_params, *node, &mut it) }?;
            let MemsetParams { address, pitch, .. } = it;
            let to = Pitched { address, pitch };
            Ok(fill_node(to, it.value, it.element_bytes, it.extent))
        };
        nodes.iter().map(memset).collect()
    }
}

#[cfg(test)]
mod tests {
    use cudarc::driver::sys as nvidia;

    use super::*;

    #[test]
    fn structs_are_laid_out_as_in_nvidias_headers() {
        same_layout!(CopyParams, nvidia::CUDA_MEMCPY3D: from.position = srcXInBytes,
            from.memory_type = srcMemoryType, from.host = srcHost, from.device = srcDevice,
            from.pitch = srcPitch, from.height = srcHeight, to.position = dstXInBytes,
            extent = WidthInBytes);
        same_layout!(MemsetParams, nvidia::CUDA_MEMSET_NODE_PARAMS: address = dst, pitch = pitch,
            value = value, element_bytes = elementSize, extent = width);
        assert_eq!(size_of::<nvidia::CUgraphEdgeData>(), size_of::<u64>());
    }
}
