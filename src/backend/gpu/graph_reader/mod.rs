//! Reads the nodes of a graph that a framework's step made.

mod cuda;
mod hip;
mod hip_copies;
mod hip_picture;
mod hip_signatures;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};
use std::ffi::c_int;
use std::ptr::null_mut;

pub(super) use cuda::CudaReader;
pub(super) use hip::HipReader;

use super::api::{Api, ArgPointers, EXTRA_BUFFER, EXTRA_SIZE, Status, call};
use crate::backend::{Node, Pitched, Raw};

/// The values of `hipGraphNodeType`, which CUDA shares.
mod kind {
    pub const KERNEL: i32 = 0;
    pub const COPY: i32 = 1;
    pub const MEMSET: i32 = 2;
    pub const HOST: i32 = 3;
    pub const CHILD_GRAPH: i32 = 4;
    pub const EMPTY: i32 = 5;
    pub const EVENT_WAIT: i32 = 6;
    pub const EVENT_RECORD: i32 = 7;
    pub const ALLOCATE: i32 = 10;
    pub const FREE: i32 = 11;
}

/// `hipMemAllocNodeParams`, which CUDA lays out alike.
#[derive(Default)]
#[repr(C)]
pub(crate) struct AllocationParams {
    pool_and_access: [u64; 13],
    bytes: usize,
    address: usize,
}

/// The nodes whose parameters differ between vendors. The graph and its nodes are live.
pub(super) trait Reader: Send + Sync {
    /// Pairs of nodes of which the first runs before the second.
    fn edges(&self, graph: Raw) -> Status<Vec<(Raw, Raw)>>;
    fn launches(&self, api: &Api, nodes: &[Raw]) -> Status<Vec<Node>>;
    fn copies(&self, graph: Raw, nodes: &[Raw]) -> Status<Vec<Node>>;
    fn memsets(&self, graph: Raw, nodes: &[Raw]) -> Status<Vec<Node>>;
}

/// The graph's nodes, in an order in which one stream could run them.
pub(super) fn read(
    api: &Api,
    reader: &dyn Reader,
    graph: Raw,
    markers: &HashSet<Raw>,
) -> Status<Vec<Node>> {
    let mut kinds = Vec::new();
    for node in in_order(&nodes_of(api, graph)?, &reader.edges(graph)?) {
        let mut kind = 0;
        // SAFETY: the node is live, and the call writes one integer.
        unsafe { call!(api.node_type, node, &mut kind) }?;
        kinds.extend((kind != kind::EMPTY).then_some((node, kind)));
    }
    let all_of = |wanted| {
        let chosen = kinds.iter().filter(|(_, kind)| *kind == wanted);
        Vec::from_iter((chosen.map(|(node, _)| *node)).filter(|node| !markers.contains(node)))
    };
    let mut launches = reader.launches(api, &all_of(kind::KERNEL))?.into_iter();
    let mut copies = reader.copies(graph, &all_of(kind::COPY))?.into_iter();
    let mut memsets = reader.memsets(graph, &all_of(kind::MEMSET))?.into_iter();
    let read_one = |&(node, kind): &(Raw, c_int)| match kind {
        _ if markers.contains(&node) => Ok(Node::Marker),
        kind::KERNEL => Ok(launches.next().expect("there is one for each node")),
        kind::COPY => Ok(copies.next().expect("there is one for each node")),
        kind::MEMSET => Ok(memsets.next().expect("there is one for each node")),
        kind::ALLOCATE => {
            let mut params = AllocationParams::default();
            // SAFETY: the node is an allocation, and `params` has the layout that the call fills.
            unsafe { call!(api.allocation_params, node, &mut params) }?;
            let AllocationParams { address, bytes, .. } = params;
            Ok(Node::Allocate { address, bytes })
        }
        kind::FREE => {
            let mut address = 0;
            // SAFETY: the node is a free, and the call writes one address.
            unsafe { call!(api.free_params, node, &mut address) }?;
            Ok(Node::Free { address })
        }
        kind::HOST => Ok(Node::Unsupported("a host callback".into())),
        kind::CHILD_GRAPH => Ok(Node::Unsupported("another graph".into())),
        kind::EVENT_WAIT | kind::EVENT_RECORD => Ok(Node::Unsupported("an external event".into())),
        _ => Ok(Node::Unsupported(format!("a graph node of type {kind}"))),
    };
    kinds.iter().map(read_one).collect()
}

fn nodes_of(api: &Api, graph: Raw) -> Status<Vec<Raw>> {
    let mut count = 0;
    // SAFETY: with no array the call writes only the count.
    unsafe { call!(api.graph_nodes, graph, null_mut(), &mut count) }?;
    let mut nodes = vec![Raw(0); count];
    if count > 0 {
        // SAFETY: the array holds `count` handles.
        unsafe { call!(api.graph_nodes, graph, nodes.as_mut_ptr(), &mut count) }?;
    }
    Ok(nodes)
}

/// A topological order. Where the edges leave a choice, it keeps the order of `nodes`.
fn in_order(nodes: &[Raw], edges: &[(Raw, Raw)]) -> Vec<Raw> {
    let index_of: HashMap<&Raw, usize> = nodes.iter().zip(0..).collect();
    let (mut waits_for, mut followers) = (vec![0; nodes.len()], vec![Vec::new(); nodes.len()]);
    for (from, to) in edges {
        waits_for[index_of[to]] += 1;
        followers[index_of[from]].push(index_of[to]);
    }
    let roots = (0..nodes.len()).filter(|index| waits_for[*index] == 0);
    let (mut ready, mut ordered) = (BinaryHeap::from_iter(roots.map(Reverse)), Vec::new());
    while let Some(Reverse(index)) = ready.pop() {
        ordered.push(nodes[index]);
        for &follower in &followers[index] {
            waits_for[follower] -= 1;
            ready.extend((waits_for[follower] == 0).then_some(Reverse(follower)));
        }
    }
    ordered
}

/// Copies the arguments that a node keeps as an array of pointers.
///
/// # Safety
/// `args` points to a value of each size.
unsafe fn separate_arguments(args: ArgPointers, sizes: &[usize]) -> Vec<Vec<u8>> {
    // SAFETY: the caller vouches for each pointer and its size.
    let copy = |(at, size)| unsafe { std::slice::from_raw_parts(*args.add(at) as *const u8, size) };
    let each = sizes.iter().copied().enumerate();
    each.map(|arg| copy(arg).to_vec()).collect()
}

/// Copies the buffer that a node's `extra` names.
///
/// # Safety
/// `extra` is a driver's list of keys and values, which ends with a key of another kind.
unsafe fn packed_arguments(extra: ArgPointers) -> Vec<Vec<u8>> {
    let (mut entry, mut buffer, mut size) = (extra.cast::<usize>(), 0, 0);
    // SAFETY: each of these two keys is followed by a pointer, and the buffer has that size.
    unsafe {
        loop {
            match *entry {
                EXTRA_BUFFER => buffer = *entry.add(1),
                EXTRA_SIZE => size = *(*entry.add(1) as *const usize),
                _ if buffer == 0 => return vec![Vec::new()],
                _ => return vec![std::slice::from_raw_parts(buffer as *const u8, size).to_vec()],
            }
            entry = entry.add(2);
        }
    }
}

/// One side of a 3D copy, as both vendors describe it.
struct Side {
    base: usize,
    pitch: usize,
    rows_in_a_layer: usize,
    /// In bytes, rows and layers.
    position: [usize; 3],
}

/// `extent` is in bytes, rows and layers. A side with no base is an array.
fn copy_node(to: &Side, from: &Side, [bytes, rows, layers]: [usize; 3]) -> Node {
    if layers > 1 || to.base == 0 || from.base == 0 {
        return Node::Unsupported("a copy in three dimensions or with a texture array".into());
    }
    let [to, from] = [to, from].map(|side| {
        let [x, y, z] = side.position;
        Pitched {
            address: side.base + (z * side.rows_in_a_layer + y) * side.pitch + x,
            pitch: if rows > 1 { side.pitch } else { 0 },
        }
    });
    Node::Copy {
        to,
        from,
        bytes,
        rows,
    }
}

/// `extent` is in elements and rows.
fn fill_node(to: Pitched, value: u32, element_bytes: u32, [width, rows]: [usize; 2]) -> Node {
    let pattern = Vec::from_iter(value.to_le_bytes().into_iter().take(element_bytes as usize));
    Node::Fill {
        to,
        bytes: width * pattern.len(),
        pattern,
        rows,
    }
}

#[cfg(test)]
mod tests {
    use cubecl_hip_sys as amd;
    use cudarc::driver::sys as nvidia;

    use super::*;

    #[test]
    fn branches_are_put_in_an_order_that_keeps_every_edge() {
        let [join, left, right, root] = [10, 20, 30, 40].map(Raw);
        let edges = [(root, right), (right, join), (root, left), (left, join)];
        let ordered = in_order(&[join, left, right, root], &edges);
        assert_eq!(ordered, [root, left, right, join]);
    }

    #[test]
    fn node_types_and_allocations_are_as_in_both_vendors_headers() {
        macro_rules! same {
            ($($ours:ident = $hip:ident = $cuda:ident),*) => {$(
                assert_eq!(kind::$ours, amd::$hip as i32);
                assert_eq!(kind::$ours, nvidia::CUgraphNodeType::$cuda as i32);
            )*};
        }
        same! {
            KERNEL = hipGraphNodeType_hipGraphNodeTypeKernel = CU_GRAPH_NODE_TYPE_KERNEL,
            COPY = hipGraphNodeType_hipGraphNodeTypeMemcpy = CU_GRAPH_NODE_TYPE_MEMCPY,
            MEMSET = hipGraphNodeType_hipGraphNodeTypeMemset = CU_GRAPH_NODE_TYPE_MEMSET,
            EMPTY = hipGraphNodeType_hipGraphNodeTypeEmpty = CU_GRAPH_NODE_TYPE_EMPTY,
            ALLOCATE = hipGraphNodeType_hipGraphNodeTypeMemAlloc = CU_GRAPH_NODE_TYPE_MEM_ALLOC,
            FREE = hipGraphNodeType_hipGraphNodeTypeMemFree = CU_GRAPH_NODE_TYPE_MEM_FREE
        }
        same_layout!(AllocationParams, amd::hipMemAllocNodeParams: bytes = bytesize, address = dptr);
        same_layout!(AllocationParams, nvidia::CUDA_MEM_ALLOC_NODE_PARAMS:
            bytes = bytesize, address = dptr);
    }
}
