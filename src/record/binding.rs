//! The uses that a step makes of patched parameters.

use std::sync::Arc;

use super::op::Op;
use super::{Action, Value};
use crate::Result;
use crate::backend::Dims;
use crate::param::{PatchedCell, PatchedValue};
use crate::queue::Queue;

/// One use of a patched parameter.
pub(super) struct Binding {
    pub cell: Arc<PatchedCell>,
    /// The value that the operation has. Holding a buffer keeps `run` from handing it out again.
    pub value: PatchedValue,
    pub version: u64,
    pub op: usize,
    /// The position of the argument, or `None` for the grid.
    pub position: Option<usize>,
}

impl Binding {
    /// Writes the parameter into `ops` if it has been set, and says whether that changed a value.
    #[inline]
    pub fn refresh(&mut self, ops: &mut Arc<Vec<Op>>, queue: &Queue) -> Result<bool> {
        let Some((value, version)) = self.cell.read_if_newer(self.version) else {
            return Ok(false);
        };
        let op = &mut Arc::make_mut(ops)[self.op];
        let mut set_argument = |position: usize, new: Value| {
            let old = std::mem::replace(&mut op.args[position], new);
            old != op.args[position]
        };
        let changed = match (&value, self.position, &mut op.action) {
            (PatchedValue::Plain(bytes), Some(at), _) => set_argument(at, Value::plain(bytes)),
            (PatchedValue::Buffer(span), Some(at), _) => {
                set_argument(at, Value::memory(span, queue)?)
            }
            (PatchedValue::Grid(grid), None, Action::Launch(kernel, dims)) => {
                let new = Dims {
                    grid: *grid,
                    ..*dims
                };
                kernel.check_dims(new)?;
                std::mem::replace(dims, new) != new
            }
            _ => unreachable!("only a patched grid goes into a `Launch`, and it is not an `Arg`"),
        };
        (self.value, self.version) = (value, version);
        Ok(changed)
    }
}
