//! Turns the nodes of a framework's graph into the operations of a [`Recording`], which the engine
//! then treats as it does its own.
//!
//! | Node | Becomes |
//! |---|---|
//! | a kernel | a launch with the very same bytes |
//! | a copy or a memset | a launch of the engine's own kernel |
//! | a marker | the next of the operations that the step made on the engine's stream |
//! | an allocation or a free | a [`MemoryNode`] |

use std::collections::HashMap;
use std::mem::take;
use std::ops::Range;

use super::memory_nodes::MemoryNode;
use super::older_memory::KEEP_STATE_IN_PLACE;
use super::ranges::Ranges;
use crate::backend::{Dims, Node, Pitched};
use crate::kernel::{Builtins, FILL_PATTERN_BYTES, Rows};
use crate::queue::Queue;
use crate::record::{Action, Op, OpList, Recording, Value, Values};
use crate::{Error, Kernel, Result};

/// What a graph's nodes say, besides its operations.
#[derive(Default)]
pub(super) struct Layout {
    /// The index of each operation that the step made on the engine's stream.
    pub own_ops: Vec<usize>,
    pub memory_nodes: Vec<MemoryNode>,
    /// Each copy from pinned host memory, with the host's addresses of what it reads.
    pub host_reads: Vec<(usize, Range<usize>)>,
}

struct Reader<'a> {
    queue: &'a Queue,
    made_in_step: &'a Ranges,
    ops: OpList,
    layout: Layout,
    /// What the step has taken from the driver's allocator and not freed: by address, the operation
    /// that it came before, and its size.
    unfreed: HashMap<usize, (usize, usize)>,
}

/// Adds `nodes` to `recording`, which has one operation for each marker among them.
pub(super) fn read(
    recording: &mut Recording,
    nodes: Vec<Node>,
    queue: &Queue,
    made_in_step: &Ranges,
) -> Result<Layout> {
    let mut own_ops = take(&mut recording.ops).into_vec().into_iter();
    let mut reader = Reader {
        queue,
        made_in_step,
        ops: OpList::default(),
        layout: Layout::default(),
        unfreed: HashMap::new(),
    };
    (nodes.into_iter()).try_for_each(|node| reader.add_node(node, &mut own_ops))?;
    if let Some((made_before, bytes)) = reader.unfreed.into_values().min() {
        return Err(Error::Uncapturable {
            cause: format!(
                "{}, it takes {bytes} bytes from the driver's allocator that outlive the step",
                place(&reader.ops, made_before)
            ),
            cure: "copy results, inside the step, into memory made before it, and give a KV \
                   cache a fixed size; drop what this step made, for it has no memory",
        });
    }
    recording.spread(reader.ops, &reader.layout.own_ops);
    Ok(reader.layout)
}

impl Reader<'_> {
    fn add_node(&mut self, node: Node, own_ops: &mut impl Iterator<Item = Op>) -> Result<()> {
        match node {
            Node::Marker => {
                self.layout.own_ops.push(self.ops.len);
                (self.ops).push(own_ops.next().expect("each marker has its operation"));
            }
            Node::Launch {
                name,
                function,
                dims,
                args,
            } => {
                let kernel = Kernel::found(self.queue.context(), name, function);
                let args = args.iter().map(|bytes| Value::plain(bytes)).collect();
                self.add_launch(&kernel, dims, args);
            }
            Node::Copy {
                to,
                from,
                bytes,
                rows,
            } => self.add_copy(to, from, bytes, rows)?,
            Node::Fill {
                to,
                pattern,
                bytes,
                rows,
            } => self.add_fill(to, &pattern, bytes, rows)?,
            Node::Allocate { address, bytes } => {
                self.unfreed.insert(address, (self.ops.len, bytes));
                (self.layout.memory_nodes).push(MemoryNode::Allocate(address..address + bytes));
            }
            Node::Free { address } => {
                if self.unfreed.remove(&address).is_none() {
                    let what = "frees memory that is older than the step";
                    return Err(self.refuse(what, KEEP_STATE_IN_PLACE));
                }
                self.layout.memory_nodes.push(MemoryNode::Free(address));
            }
            Node::Unsupported(what) => {
                let cure = "keep to kernels, copies, memsets and allocations, and do the rest \
                            before or after the step";
                return Err(self.refuse(&format!("has {what}"), cure));
            }
        }
        Ok(())
    }

    /// What the engine's own kernel takes for the destination (0) or the source (1) of a copy.
    fn reachable(&self, address: usize, argument: usize) -> Result<Value> {
        let driver = self.queue.driver();
        let is_ours = self.made_in_step.contains(address)
            || self.queue.device.loans().find(address).is_some();
        let on_device = match is_ours {
            true => Some(address),
            false if driver.identify(address)?.is_some() => driver.device_address(address)?,
            false => None,
        };
        let on_device = on_device.ok_or_else(|| match argument {
            0 => self.refuse(
                "reads into pageable host memory, although a captured step has not run yet",
                "return the tensor from the step, and read it after the replay",
            ),
            _ => self.refuse(
                "uploads from pageable host memory, which may be gone by the next replay",
                "write those values into device memory before each replay, outside the step",
            ),
        })?;
        Ok(Value::plain(&on_device.to_ne_bytes()))
    }

    fn add_copy(&mut self, to: Pitched, from: Pitched, bytes: usize, count: usize) -> Result<()> {
        let rows = Rows {
            count,
            bytes,
            to_pitch: to.pitch,
            from_pitch: from.pitch,
        };
        let args = Values::from_iter([
            self.reachable(to.address, 0)?,
            self.reachable(from.address, 1)?,
            Value::plain(bytemuck::bytes_of(&rows)),
        ]);
        if !self.made_in_step.contains(from.address)
            && let Some(start) = self.queue.driver().host_address(from.address)?
        {
            let end = start + count.saturating_sub(1) * from.pitch + bytes;
            self.layout.host_reads.push((self.ops.len, start..end));
        }
        let kernel = &self.queue.builtins.copy;
        self.add_launch(kernel, Builtins::dims(count * bytes), args);
        Ok(())
    }

    /// Fills the first row, and copies it to any others.
    fn add_fill(&mut self, to: Pitched, unit: &[u8], bytes: usize, rows: usize) -> Result<()> {
        let pattern: Vec<u8> = (unit.iter().copied().cycle().take(FILL_PATTERN_BYTES)).collect();
        let args = Values::from_iter([
            self.reachable(to.address, 0)?,
            Value::plain(&bytes.to_ne_bytes()),
            Value::plain(&unit.len().to_ne_bytes()),
            Value::plain(&pattern),
        ]);
        self.add_launch(&self.queue.builtins.fill, Builtins::dims(bytes), args);
        if rows > 1 {
            let (first, address) = (Pitched { pitch: 0, ..to }, to.address + to.pitch);
            self.add_copy(Pitched { address, ..to }, first, bytes, rows - 1)?;
        }
        Ok(())
    }

    fn add_launch(&mut self, kernel: &Kernel, dims: Dims, args: Values) {
        let action = Action::Launch(kernel.clone(), dims);
        self.ops.push(Op { action, args });
    }

    /// The refusal of what the step does at this point.
    fn refuse(&self, what: &str, cure: &'static str) -> Error {
        let cause = format!("{}, it {what}", place(&self.ops, self.ops.len));
        Error::Uncapturable { cause, cure }
    }
}

/// Describes the point before operation `next`.
fn place(ops: &OpList, next: usize) -> String {
    match (next.checked_sub(1)).and_then(|index| Some((index, ops.get(index)?))) {
        Some((index, op)) => format!("after launch {index} (`{}`)", op.name()),
        None => "before its first launch".into(),
    }
}
