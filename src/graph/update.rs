//! Makes a graph stand for a new recording of the same structure, which is what `run` does on a hit.

use std::mem::swap;

use super::{Changes, Graph};
use crate::Result;
use crate::stream::{Action, LocalKind, Recording};

impl Graph {
    /// Lets a fresh recording step over the launches that it repeats.
    pub fn guide(&mut self, new: &mut Recording) {
        new.follow(&self.recording, std::mem::take(&mut self.echo));
    }

    /// Drops the closures of eager breaks, which may hold the last step's outputs. The graph cannot
    /// be launched again until [`update`](Self::update) gives it new ones.
    pub fn release_breaks(&mut self) {
        if self.has_breaks {
            for op in &mut self.recording.ops {
                if let Action::Break(body) = &mut op.action {
                    *body = None;
                }
            }
        }
    }

    /// Takes what differs from `new`, which is left with no operations. After an error
    /// the graph must be dropped.
    pub fn update(&mut self, new: &mut Recording, changes: &Changes) -> Result<()> {
        let (stream, old) = (&self.stream, &mut self.recording);
        for (index, (local, fresh)) in old.locals.iter_mut().zip(&new.locals).enumerate() {
            let home = &mut old.homes[index].block;
            match (&mut local.kind, &fresh.kind) {
                (LocalKind::Fixed(kept), LocalKind::Fixed(block)) => {
                    (*kept, *home) = (block.clone(), block.clone());
                }
                (LocalKind::Upload(sent), LocalKind::Upload(bytes)) if sent != bytes => {
                    stream.upload(home, bytes)?;
                    sent.clone_from(bytes);
                }
                (LocalKind::Output(_), _) if changes.moved.binary_search(&index).is_ok() => {
                    *home = stream.block(local.bytes)?;
                }
                // Its last holder may have left work on other streams.
                (LocalKind::Output(_), _) => {
                    for mark in home.users.marks() {
                        stream.timeline().wait_for(&mark)?;
                    }
                }
                _ => {}
            }
        }
        Recording::hand_out(&mut new.locals, &old.homes);

        for &index in &changes.edited {
            let (op, fresh) = (&mut old.ops[index], &mut new.ops[index]);
            swap(&mut op.args, &mut fresh.args);
            if let (Action::Launch(_, dims), Action::Launch(_, fresh)) =
                (&mut op.action, &fresh.action)
            {
                *dims = *fresh;
            }
        }
        if self.has_breaks {
            for (op, fresh) in old.ops.iter_mut().zip(&mut new.ops) {
                if op.is_break() {
                    let displaced = std::mem::replace(&mut fresh.action, Action::Break(None));
                    if let Action::ForeignBreak(call) = std::mem::replace(&mut op.action, displaced)
                    {
                        stream.retire(call);
                    }
                }
            }
        }
        swap(&mut old.kept, &mut new.kept);
        swap(&mut old.leased, &mut new.leased);
        swap(&mut old.bindings, &mut new.bindings);
        self.echo = new.take_echo(&changes.edited);
        self.mark_dirty(&changes.affected);
        Ok(())
    }
}
