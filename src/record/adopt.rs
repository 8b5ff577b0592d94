//! Turns the nodes of a framework's graph into a [`Recording`], which the engine then treats as it
//! does its own.
//!
//! | Node | Becomes |
//! |---|---|
//! | an allocation and its free | a temporary in the scratch arena |
//! | a kernel | a launch, with the addresses in its arguments made into [`Value`]s |
//! | a copy or a memset | a launch of the engine's own kernel |
//! | a marker | the next of the operations that the step made on the engine's stream |

use std::collections::HashSet;
use std::mem::take;

use super::fields::argument_at;
use super::op::{Op, OpList};
use super::pointers::{KEEP_STATE_IN_PLACE, Pointee, Pointers, WORD};
use super::recording::{Local, LocalKind};
use super::watch::{Site, Watches};
use super::{Action, Recording, Scope, Value, Values};
use crate::backend::{Dims, Function, Node, Pitched};
use crate::kernel::{Builtins, FILL_PATTERN_BYTES, Rows};
use crate::memory::Moment;
use crate::queue::Queue;
use crate::{Error, Kernel, Result};

struct Adoption<'a> {
    queue: &'a Queue,
    recording: Recording,
    pointers: Pointers<'a>,
    /// The addresses that the step has taken from the driver's allocator and not freed.
    unfreed: HashSet<usize>,
}

impl Recording {
    /// `self` holds the operations that the step made on `queue`, one for each marker in `nodes`.
    pub fn adopt(
        mut self,
        queue: &Queue,
        scope: &Scope,
        nodes: Vec<Node>,
    ) -> Result<(Self, Watches)> {
        let mut own_ops = take(&mut self.ops).into_vec().into_iter().enumerate();
        let patched = self.bindings.iter().map(|it| (it.op, it.position));
        let patched: HashSet<_> = patched.collect();
        let mut adoption = Adoption {
            queue,
            recording: self,
            pointers: Pointers::new(queue),
            unfreed: HashSet::new(),
        };
        adoption.add_pool_blocks(scope, &nodes);
        let own_locals = adoption.recording.locals.len() - scope.taken.len();
        let mut new_places = Vec::new();
        for node in nodes {
            let Node::Marker = node else {
                adoption.add_node(node)?;
                continue;
            };
            let (index, op) = own_ops.next().expect("each marker has its operation");
            new_places.push(adoption.recording.ops.len);
            adoption.add_op(op, |at| patched.contains(&(index, Some(at))))?;
        }
        adoption.finish(own_locals, &new_places)
    }
}

impl Adoption<'_> {
    fn add_local(&mut self, kind: LocalKind, address: usize, bytes: usize, uses: (usize, usize)) {
        let locals = &mut self.recording.locals;
        self.pointers.locals.insert(address, (bytes, locals.len()));
        locals.push(Local {
            kind,
            bytes,
            label: None,
            made_before: usize::MAX,
            made_at: Moment::now(),
            uses: Some(uses),
        });
    }

    /// A block that the step took from the pool and freed is a temporary, and another is an output.
    fn add_pool_blocks(&mut self, scope: &Scope, nodes: &[Node]) {
        for (index, local) in self.recording.locals.iter().enumerate() {
            if let LocalKind::Addressed(block) = &local.kind {
                self.pointers
                    .locals
                    .insert(block.address, (block.bytes, index));
            }
        }
        // A CPU closure has no arguments to rewrite, so no memory that it may know can move.
        let can_move = !nodes.iter().any(|node| {
            matches!(node, Node::Launch { function, .. } if matches!(function, Function::Cpu(_)))
        });
        for block in &scope.taken {
            let kind = match self.queue.device.loans().find(block.address) {
                None if can_move => LocalKind::Temporary,
                _ => {
                    self.recording.kept.push(block.clone());
                    LocalKind::Addressed(block.clone())
                }
            };
            // The scope has already reused it wherever it could.
            self.add_local(kind, block.address, block.bytes, (0, usize::MAX));
        }
    }

    fn add_node(&mut self, node: Node) -> Result<()> {
        let next = self.recording.ops.len;
        match node {
            Node::Launch {
                name,
                function,
                dims,
                args,
            } => {
                let kernel = Kernel::found(self.queue.context(), name, function);
                let args = args.iter().map(|bytes| Value::plain(bytes)).collect();
                let action = Action::Launch(kernel, dims);
                self.add_op(Op { action, args }, |_| false)?;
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
                self.unfreed.insert(address);
                self.add_local(LocalKind::Temporary, address, bytes, (next, next));
            }
            Node::Free { address } => {
                let was_made_here = self.unfreed.remove(&address);
                let freed = self.pointers.locals.remove(&address);
                let Some((_, local)) = freed.filter(|_| was_made_here) else {
                    let what = "frees memory that is older than the step";
                    return Err(self.refuse(what, KEEP_STATE_IN_PLACE));
                };
                let uses = &mut self.recording.locals[local].uses;
                *uses = uses.and_then(|(first, _)| (first < next).then(|| (first, next - 1)));
            }
            Node::Unsupported(what) => {
                let cure = "keep to kernels, copies, memsets and allocations, and do the rest \
                            before or after the step";
                return Err(self.refuse(&format!("has {what}"), cure));
            }
            Node::Marker => unreachable!("the caller puts an operation in its place"),
        }
        Ok(())
    }

    /// Adds `op`, with every address among its plain and borrowed arguments resolved.
    fn add_op(&mut self, mut op: Op, is_patched: impl Fn(usize) -> bool) -> Result<()> {
        let (index, name) = (self.recording.ops.len, op.name().to_owned());
        let mut fields = Vec::new();
        for position in (0..op.args.len()).filter(|at| !is_patched(*at)) {
            let argument = argument_at(&op.args, position);
            let value = &mut op.args[position];
            let mut resolve = |address| {
                let site = Site {
                    op: index,
                    argument,
                };
                Ok::<_, Error>(match self.pointers.resolve(address, &name, site)? {
                    Pointee::Engine(value) => Some(value),
                    _ => None,
                })
            };
            let whole = match value {
                Value::Memory(block, offset) if block.is_borrowed() => {
                    self.recording.kept.push(block.clone());
                    resolve(block.address + *offset)?
                }
                Value::Plain(bytes) if bytes.len() == WORD => {
                    resolve(bytemuck::pod_read_unaligned(bytes))?
                }
                Value::Plain(bytes) => {
                    for (at, word) in bytes.as_chunks_mut::<WORD>().0.iter_mut().enumerate() {
                        if let Some(found) = resolve(usize::from_ne_bytes(*word))? {
                            *word = [0; WORD];
                            fields.extend([Value::Field(argument, at * WORD), found]);
                        }
                    }
                    None
                }
                _ => None,
            };
            if let Some(found) = whole {
                *value = found;
            }
        }
        op.args.extend(fields);
        self.recording.ops.push(op);
        Ok(())
    }

    /// What the engine's own kernel `name` takes for one side of a copy or a fill.
    fn reachable(&mut self, address: usize, name: &str, argument: usize) -> Result<Value> {
        let op = self.recording.ops.len;
        let on_device = match (self.pointers).resolve(address, name, Site { op, argument })? {
            Pointee::Engine(value) => return Ok(value),
            Pointee::Framework => self.queue.driver().device_address(address)?,
            Pointee::Unknown => None,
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
            self.reachable(to.address, "copy", 0)?,
            self.reachable(from.address, "copy", 1)?,
            Value::plain(bytemuck::bytes_of(&rows)),
        ]);
        let kernel = &self.queue.builtins.copy;
        self.add_builtin(kernel, Builtins::dims(count * bytes), args);
        Ok(())
    }

    /// Fills the first row, and copies it to any others.
    fn add_fill(&mut self, to: Pitched, unit: &[u8], bytes: usize, rows: usize) -> Result<()> {
        let pattern: Vec<u8> = (unit.iter().copied().cycle().take(FILL_PATTERN_BYTES)).collect();
        let args = Values::from_iter([
            self.reachable(to.address, "fill", 0)?,
            Value::plain(&bytes.to_ne_bytes()),
            Value::plain(&unit.len().to_ne_bytes()),
            Value::plain(&pattern),
        ]);
        self.add_builtin(&self.queue.builtins.fill, Builtins::dims(bytes), args);
        if rows > 1 {
            let (first, address) = (Pitched { pitch: 0, ..to }, to.address + to.pitch);
            self.add_copy(Pitched { address, ..to }, first, bytes, rows - 1)?;
        }
        Ok(())
    }

    fn add_builtin(&mut self, kernel: &Kernel, dims: Dims, args: Values) {
        let action = Action::Launch(kernel.clone(), dims);
        self.recording.ops.push(Op { action, args });
    }

    /// The refusal of what the step does at this point.
    fn refuse(&self, what: &str, cure: &'static str) -> Error {
        let cause = format!("{}, it {what}", place(&self.recording.ops, None));
        Error::Uncapturable { cause, cure }
    }

    /// `new_places` has the new index of each operation that the step made on the engine's stream.
    /// The first `own_locals` locals and the bindings still count by the old ones.
    fn finish(self, own_locals: usize, new_places: &[usize]) -> Result<(Recording, Watches)> {
        let mut recording = self.recording;
        let unfreed = self.unfreed.iter().map(|it| self.pointers.locals[it]);
        if let Some((bytes, local)) = unfreed.min_by_key(|(_, local)| *local) {
            let made_at = recording.locals[local].uses.map(|(first, _)| first);
            return Err(Error::Uncapturable {
                cause: format!(
                    "{}, it takes {bytes} bytes from the driver's allocator that outlive the step",
                    place(&recording.ops, made_at)
                ),
                cure: "copy results, inside the step, into memory made before it, and give a KV \
                       cache a fixed size; drop what this step made, for it has no memory",
            });
        }
        for local in &mut recording.locals[..own_locals] {
            let before = local.made_before.checked_sub(1);
            local.made_before = before.map_or(0, |before| new_places[before] + 1);
            // A buffer whose address was taken may be named by no operation of the engine's.
            let moved = |op: usize| new_places.get(op).copied().unwrap_or(usize::MAX);
            local.uses = local.uses.map(|(first, last)| (moved(first), moved(last)));
        }
        for binding in &mut recording.bindings {
            binding.op = new_places[binding.op];
        }
        // No stream could be made to wait for another while the capture was open.
        let named = recording.ops.iter().flat_map(|op| &op.args);
        for block in named.filter_map(Value::block).chain(&recording.kept) {
            self.queue.use_block(block)?;
        }
        let mut watches = self.pointers.watches;
        let borrowed = recording.kept.extract_if(.., |block| block.is_borrowed());
        watches.borrowed = borrowed.collect();
        Ok((recording, watches))
    }
}

/// Describes the point before operation `next`, or else the end of `ops`.
fn place(ops: &OpList, next: Option<usize>) -> String {
    let before = next.unwrap_or(ops.len).checked_sub(1);
    match before.and_then(|index| Some((index, ops.get(index)?))) {
        Some((index, op)) => format!("after launch {index} (`{}`)", op.name()),
        None => "before its first launch".into(),
    }
}
