//! Makes a placed step stand for a new recording of the same structure: a hit in `run`.

use std::sync::Arc;

use super::placed::{Home, new_output};
use super::recording::LocalKind;
use super::{Changes, ForeignClosures, Placed, Recording, Value};
use crate::Result;
use crate::memory::{Block, Retiring};

/// The memory that an update needs: a new block for each output that cannot keep its own.
pub(crate) struct Update {
    changes: Changes,
    new_outputs: Vec<(usize, Arc<Block>)>,
}

impl Placed {
    /// Finds memory for the new step's outputs. Those that nobody holds are used again.
    pub fn prepare_update(&self, mut changes: Changes) -> Result<Update> {
        let mut new_outputs = Vec::new();
        for (index, local) in self.locals.iter().enumerate() {
            let Home::Output(block) = &local.home else {
                continue;
            };
            if block.start_lease() {
                // Its last holder may have left work on other streams.
                (block.users.marks().iter()).try_for_each(|it| self.queue.timeline.wait_for(it))?;
            } else {
                new_outputs.push((index, new_output(&self.queue, local.bytes)?));
            }
        }
        // Another thread may have taken or dropped a hold since the comparison.
        self.note_moves(&mut changes, new_outputs.iter().map(|(index, _)| *index));
        Ok(Update {
            changes,
            new_outputs,
        })
    }

    /// Takes all that differs from `new`, and returns the operations that this changes. It is not
    /// whole after an error.
    ///
    /// The closures of captured foreign calls stay, unless there is a list for those `replaced`.
    pub fn update(
        &mut self,
        mut new: Recording,
        update: Update,
        replaced: Option<&mut Vec<Retiring<ForeignClosures>>>,
    ) -> Result<Vec<usize>> {
        // Addressed locals are among those kept.
        let mut moves_memory =
            !(update.new_outputs.is_empty() && new.kept.is_empty() && self.kept.is_empty());
        for (index, block) in update.new_outputs {
            self.locals[index].home = Home::Output(block);
        }
        for (local, fresh) in self.locals.iter_mut().zip(new.locals) {
            local.made_before = fresh.made_before;
            match (&mut local.home, fresh.kind) {
                (Home::Output(block), LocalKind::Output(handle)) => _ = handle.place(block.clone()),
                (Home::Addressed(block), LocalKind::Addressed(fresh)) => *block = fresh,
                (Home::Upload(block, sent), LocalKind::Upload(bytes)) if *sent != bytes => {
                    self.queue.lock()?.write_block(block, &bytes)?;
                    *sent = bytes;
                }
                _ => {}
            }
        }

        // Operations are taken even if they are equal, since an equal address may have a new owner.
        if !Arc::ptr_eq(&new.ops.baseline, &self.ops) {
            new.ops.detach();
        }
        drop(new.ops.baseline);
        let ops = Arc::make_mut(&mut self.ops);
        let block = |arg: &Value| arg.block().map(Arc::as_ptr);
        for (index, op) in new.ops.written {
            moves_memory |= !op
                .args
                .iter()
                .map(block)
                .eq(ops[index].args.iter().map(block));
            ops[index] = op;
        }

        let closures = &mut self.closures;
        let tied = |list: Vec<_>| list.into_iter().map(|it| self.queue.retiring(it)).collect();
        closures.breaks = new.closures.breaks;
        closures.foreign_breaks = tied(new.closures.foreign_breaks);
        if let Some(replaced) = replaced {
            *replaced = std::mem::replace(&mut closures.foreign, tied(new.closures.foreign));
        }

        (self.origin, self.kept, self.bindings) = (new.origin, new.kept, new.bindings);
        self.inputs = new.inputs.iter().map(|hold| hold.lease().clone()).collect();
        self.holds = new.inputs;
        if moves_memory {
            self.locate();
            self.recharge();
        }
        Ok(update.changes.affected)
    }
}
