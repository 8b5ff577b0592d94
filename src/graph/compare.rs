//! Compares a new recording of a step with the one that a graph holds.
//!
//! Values (arguments, shapes, uploaded bytes) can be patched. Structure (the operations, their
//! kernels, and which of the step's own buffers each names) cannot.

use std::mem::discriminant;
use std::sync::Arc;

use super::Graph;
use crate::Difference;
use crate::memory::Block;
use crate::stream::{Action, LocalKind, Op, Recording, Value};

/// How a recording of the same structure differs from a graph.
#[derive(Default)]
pub(crate) struct Changes {
    /// The operations whose arguments or shape differ.
    pub(super) edited: Vec<usize>,
    /// The locals that cannot keep their memory.
    pub(super) moved: Vec<usize>,
    /// Every operation that is out of date for either reason.
    pub(super) affected: Vec<usize>,
    /// Whether the step's input or output is one that an earlier step handed out and that differs.
    pub alternates: bool,
    /// Whether a captured foreign call is affected, so that patches are not enough.
    pub needs_capture: bool,
}

impl Changes {
    pub fn nodes(&self) -> usize {
        self.affected.len()
    }
}

/// `None` if the structure differs, else whether all values are equal too.
#[inline]
fn compare_op(old: &Op, new: &Op) -> Option<bool> {
    let mut equal = match (&old.action, &new.action) {
        (Action::Launch(a, a_dims), Action::Launch(b, b_dims)) if Arc::ptr_eq(&a.0, &b.0) => {
            a_dims == b_dims
        }
        (Action::Foreign(a), Action::Foreign(b)) if a.name == b.name && a.key == b.key => true,
        (Action::ForeignBreak(_), Action::ForeignBreak(_))
        | (Action::Break(_), Action::Break(_)) => true,
        _ => return None,
    };
    if old.args.len() != new.args.len() {
        return None;
    }
    for (a, b) in old.args.iter().zip(&new.args) {
        if a != b {
            equal = false;
            match (a, b) {
                (Value::Plain(a), Value::Plain(b)) if a.len() == b.len() => {}
                (Value::Memory(..), Value::Memory(..)) => {}
                (Value::Local(a, _), Value::Local(b, _)) if a == b => {}
                _ => return None,
            }
        }
    }
    Some(equal)
}

impl Graph {
    /// Finds the values that differ, or else the first difference in structure.
    pub fn compare(&self, new: &Recording) -> Result<Changes, Difference> {
        let old = &self.recording;
        let mut changes = Changes::default();
        for index in new.suspects(old).take_while(|index| *index < old.ops.len()) {
            match compare_op(&old.ops[index], &new.ops[index]) {
                Some(true) => {}
                Some(false) => changes.edited.push(index),
                None => return Err(self.describe(new, index)),
            }
        }
        if old.ops.len() != new.ops.len() {
            return Err(self.describe(new, old.ops.len().min(new.ops.len())));
        }
        if old.locals.len() != new.locals.len() {
            let (was, now) = (old.locals.len(), new.locals.len());
            return Err(self.about_local(
                new,
                0,
                format!("the step made {was} buffers, now {now}"),
            ));
        }
        for (index, (a, b)) in old.locals.iter().zip(&new.locals).enumerate() {
            if b.bytes > a.bytes {
                let detail = format!(
                    "the step's buffer {index} had {} bytes, now {}",
                    a.bytes, b.bytes
                );
                return Err(self.about_local(new, index, detail));
            }
            if discriminant(&a.kind) != discriminant(&b.kind) {
                let detail = format!("the step's buffer {index} is kept or used in another way");
                return Err(self.about_local(new, index, detail));
            }
            let home = &old.homes[index].block;
            let is_input = || new.leased.iter().any(|(input, _)| Arc::ptr_eq(input, home));
            match b.kind {
                LocalKind::Fixed(_) => changes.moved.push(index),
                LocalKind::Output(_) if !home.is_recyclable() || is_input() => {
                    changes.moved.push(index);
                    changes.alternates = true;
                }
                _ => {}
            }
        }
        let mut inputs = old.leased.iter().zip(&new.leased);
        changes.alternates |= inputs.any(|(a, b)| !Arc::ptr_eq(&a.0, &b.0));
        changes.affected = self.users_of(&changes.moved);
        changes.affected.extend(&changes.edited);
        changes.affected.sort_unstable();
        changes.affected.dedup();
        changes.needs_capture = self.any_foreign(&changes.affected);
        Ok(changes)
    }

    /// The first value that the step itself changed.
    pub fn first_edit(&self, new: &Recording, changes: &Changes) -> Option<Difference> {
        changes.edited.first().map(|op| self.describe(new, *op))
    }

    /// The first way in which a replay would not do what `new` does.
    pub fn first_difference(&self, new: &Recording) -> Option<Difference> {
        let edit = match self.compare(new) {
            Ok(changes) => self.first_edit(new, &changes),
            Err(difference) => return Some(difference),
        };
        let pairs = self.recording.locals.iter().zip(&new.locals).enumerate();
        let upload = pairs
            .into_iter()
            .find_map(|(index, (a, b))| match (&a.kind, &b.kind) {
                (LocalKind::Upload(a), LocalKind::Upload(b)) if a != b => {
                    Some(self.about_local(new, index, "it writes other bytes from the host".into()))
                }
                _ => None,
            });
        edit.into_iter()
            .chain(upload)
            .min_by_key(|difference| difference.launch)
    }

    /// The operations that name any of `locals`, which is sorted.
    pub(super) fn users_of(&self, locals: &[usize]) -> Vec<usize> {
        if locals.is_empty() {
            return Vec::new();
        }
        let names = |arg: &Value| matches!(arg, Value::Local(index, _) if locals.binary_search(index).is_ok());
        let ops = self.recording.ops.iter().enumerate();
        let users = ops.filter(|(_, op)| op.args.iter().any(names));
        users.map(|(index, _)| index).collect()
    }

    fn about_local(&self, new: &Recording, local: usize, detail: String) -> Difference {
        let names = |arg: &Value| matches!(arg, Value::Local(index, _) if *index == local);
        let mut ops = new.ops.iter().enumerate();
        let user = ops.find_map(|(at, op)| Some((at, op.args.iter().position(names)?)));
        let (launch, argument) = user.unzip();
        let launch = launch.unwrap_or(0);
        Difference {
            launch,
            kernel: new.ops.get(launch).map_or("none", Op::name).into(),
            argument,
            detail,
        }
    }

    fn describe(&self, new: &Recording, launch: usize) -> Difference {
        let old = &self.recording;
        let (argument, detail) = match (old.ops.get(launch), new.ops.get(launch)) {
            (Some(a), Some(b)) => describe_op(a, b),
            _ => (
                None,
                format!(
                    "the step had {} launches, now {}",
                    old.ops.len(),
                    new.ops.len()
                ),
            ),
        };
        let op = old.ops.get(launch).or(new.ops.get(launch));
        Difference {
            launch,
            kernel: op.map_or("none", Op::name).into(),
            argument,
            detail,
        }
    }
}

fn describe_op(old: &Op, new: &Op) -> (Option<usize>, String) {
    let detail = match (&old.action, &new.action) {
        _ if old.name() != new.name() => format!("it is now `{}`", new.name()),
        (Action::Launch(a, _), Action::Launch(b, _)) if !Arc::ptr_eq(&a.0, &b.0) => {
            "it now comes from another module".into()
        }
        (Action::Launch(_, a), Action::Launch(_, b)) if a != b => format!("it had {a}, now {b}"),
        (Action::Foreign(a), Action::Foreign(b)) if a.key != b.key => "its key changed".into(),
        _ => match old.args.iter().zip(&new.args).position(|(a, b)| a != b) {
            Some(at) => {
                let (was, now) = (describe_value(&old.args[at]), describe_value(&new.args[at]));
                return (Some(at), format!("it was {was}, now {now}"));
            }
            None => "it is made in another way".into(),
        },
    };
    (None, detail)
}

fn describe_value(value: &Value) -> String {
    match value {
        // The type is not recorded, so a scalar shows as an integer and as bits.
        Value::Plain(bytes) if bytes.len() <= 8 => {
            let number = bytes
                .iter()
                .rev()
                .fold(0, |n, byte| n << 8 | u64::from(*byte));
            format!("{number} ({number:#x})")
        }
        Value::Plain(bytes) => format!("the bytes {:02x?}", &bytes[..bytes.len().min(64)]),
        Value::Memory(block, offset) => format!("{} + {offset}", describe_block(block)),
        Value::Local(index, offset) => format!("the step's buffer {index} + {offset}"),
    }
}

fn describe_block(block: &Block) -> String {
    match block.label.get() {
        Some(label) => format!("`{label}` at {:#x}", block.address),
        None => format!("the buffer at {:#x}", block.address),
    }
}
