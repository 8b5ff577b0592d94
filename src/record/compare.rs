//! Compares a new recording of a step with the placed one that a graph holds.
//!
//! Values (arguments, shapes, uploaded bytes) can be patched. Structure (the operations, their
//! kernels, and which of the step's own buffers each names) cannot.

use std::sync::Arc;

use super::fields::argument_at;
use super::op::Op;
use super::placed::{Home, PlacedLocal};
use super::recording::LocalKind;
use super::{Action, Placed, Recording, Value};
use crate::Difference;
use crate::memory::Block;

/// The most of a struct that a message shows.
const SHOWN_BYTES: usize = 64;

/// How a recording of the same structure differs from a placed step.
#[derive(Default)]
pub(crate) struct Changes {
    /// The operations whose arguments or shape differ.
    edited: Vec<usize>,
    /// Those, and the operations that name a local which cannot keep its memory.
    pub(super) affected: Vec<usize>,
    /// Whether an output is still held, or an input is another step's output than it was. A loop
    /// that feeds its output back does this at every step.
    pub swaps_buffers: bool,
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
        (Action::Launch(a, a_dims), Action::Launch(b, b_dims)) if a.is_like(b) => a_dims == b_dims,
        (Action::Foreign(a, _), Action::Foreign(b, _)) if a == b => true,
        (Action::ForeignBreak(..), Action::ForeignBreak(..))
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

impl Placed {
    /// Finds the values that differ, or else the first difference in structure.
    pub fn compare(&self, new: &Recording) -> Result<Changes, Difference> {
        let mut changes = Changes::default();
        let mut visit = |index: usize, op: &Op| {
            let equal = self.ops.get(index).and_then(|old| compare_op(old, op));
            let equal = equal.ok_or_else(|| self.describe(new, index))?;
            changes.edited.extend((!equal).then_some(index));
            Ok(())
        };
        match Arc::ptr_eq(&new.ops.baseline, &self.ops) {
            true => new
                .ops
                .written
                .iter()
                .try_for_each(|(index, op)| visit(*index, op)),
            false => new
                .ops
                .iter()
                .enumerate()
                .try_for_each(|(index, op)| visit(index, op)),
        }?;
        if new.ops.len < self.ops.len() {
            return Err(self.describe(new, new.ops.len));
        }
        if self.locals.len() != new.locals.len() {
            let (was, now) = (self.locals.len(), new.locals.len());
            return Err(about_local(
                new,
                0,
                format!("the step made {was} buffers, now {now}"),
            ));
        }
        let mut held_outputs = Vec::new();
        for (index, (old, fresh)) in self.locals.iter().zip(&new.locals).enumerate() {
            let differs = |how| {
                Err(about_local(
                    new,
                    index,
                    format!("the step's buffer {index} {how}"),
                ))
            };
            if fresh.bytes > old.bytes {
                return differs(format!("had {} bytes, now {}", old.bytes, fresh.bytes));
            }
            match (&old.home, &fresh.kind) {
                (Home::Output(block), LocalKind::Output(_)) => {
                    held_outputs.extend((!block.can_be_leased()).then_some(index));
                }
                (Home::Temporary(_), LocalKind::Temporary)
                | (Home::Addressed(_), LocalKind::Addressed(_))
                | (Home::Upload(..), LocalKind::Upload(_)) => {}
                _ => return differs("is kept or used in another way".into()),
            }
        }
        let mut inputs = self.inputs.iter().zip(&new.inputs);
        changes.swaps_buffers = !held_outputs.is_empty()
            || inputs.any(|(old, fresh)| !Arc::ptr_eq(&old.block, &fresh.lease().block));
        self.note_moves(&mut changes, held_outputs.into_iter());
        Ok(changes)
    }

    /// Works out which operations are affected if `outputs` get new memory, as addressed locals do.
    pub(super) fn note_moves(&self, changes: &mut Changes, outputs: impl Iterator<Item = usize>) {
        let is_addressed = |local: &PlacedLocal| matches!(local.home, Home::Addressed(_));
        let mut moves: Vec<bool> = self.locals.iter().map(is_addressed).collect();
        outputs.for_each(|index| moves[index] = true);
        changes.affected.clone_from(&changes.edited);
        if moves.contains(&true) {
            changes.affected.extend(self.users_of(|local| moves[local]));
            changes.affected.sort_unstable();
            changes.affected.dedup();
        }
        changes.needs_capture = changes.affected.iter().any(|op| self.ops[*op].is_foreign());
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
        let mut pairs = self.locals.iter().zip(&new.locals);
        let upload = pairs.position(|(old, fresh)| {
            matches!((&old.home, &fresh.kind), (Home::Upload(_, a), LocalKind::Upload(b)) if a != b)
        });
        let upload = upload
            .map(|index| about_local(new, index, "it writes other bytes from the host".into()));
        edit.into_iter()
            .chain(upload)
            .min_by_key(|difference| difference.launch)
    }

    fn describe(&self, new: &Recording, launch: usize) -> Difference {
        let (argument, detail) = match (self.ops.get(launch), new.ops.get(launch)) {
            (Some(a), Some(b)) => describe_op(a, b),
            _ => (
                None,
                format!(
                    "the step had {} launches, now {}",
                    self.ops.len(),
                    new.ops.len
                ),
            ),
        };
        let op = self.ops.get(launch).or(new.ops.get(launch));
        Difference {
            launch,
            kernel: op.map_or("none", Op::name).into(),
            argument,
            detail,
        }
    }
}

fn about_local(new: &Recording, local: usize, detail: String) -> Difference {
    let names = |arg: &Value| arg.local() == Some(local);
    let mut ops = new.ops.iter().enumerate();
    let user = ops.find_map(|(at, op)| {
        let position = op.args.iter().position(names)?;
        Some((at, argument_at(&op.args, position)))
    });
    let (launch, argument) = user.unzip();
    let launch = launch.unwrap_or(0);
    Difference {
        launch,
        kernel: new.ops.get(launch).map_or("none", Op::name).into(),
        argument,
        detail,
    }
}

fn describe_op(old: &Op, new: &Op) -> (Option<usize>, String) {
    let detail = match (&old.action, &new.action) {
        _ if old.name() != new.name() => format!("it is now `{}`", new.name()),
        (Action::Launch(a, _), Action::Launch(b, _)) if !a.is_like(b) => {
            "it now comes from another module".into()
        }
        (Action::Launch(_, a), Action::Launch(_, b)) if a != b => format!("it had {a}, now {b}"),
        (Action::Foreign(a, _), Action::Foreign(b, _)) if a.key != b.key => {
            "its key changed".into()
        }
        _ => match old.args.iter().zip(&new.args).position(|(a, b)| a != b) {
            Some(at) => {
                let detail = describe_change(&old.args[at], &new.args[at]);
                return (Some(argument_at(&old.args, at)), detail);
            }
            None => "it is made in another way".into(),
        },
    };
    (None, detail)
}

/// Of a long struct, it shows only the first word that differs.
fn describe_change(old: &Value, new: &Value) -> String {
    if let (Value::Plain(old), Value::Plain(new)) = (old, new)
        && old.len() > SHOWN_BYTES
        && let Some((at, (was, now))) =
            (old.chunks(8).zip(new.chunks(8)).enumerate()).find(|(_, (was, now))| was != now)
    {
        let [was, now] = [was, now].map(|word| describe_value(&Value::plain(word)));
        return format!("at byte {} it had {was}, now {now}", 8 * at);
    }
    format!(
        "it was {}, now {}",
        describe_value(old),
        describe_value(new)
    )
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
        Value::Plain(bytes) => format!("the bytes {:02x?}", &bytes[..bytes.len().min(SHOWN_BYTES)]),
        Value::Memory(block, offset) => format!("{} + {offset}", describe_block(block)),
        Value::Local(index, offset) => format!("the step's buffer {index} + {offset}"),
        Value::Field(argument, offset) => {
            format!("a pointer at byte {offset} of argument {argument}")
        }
    }
}

fn describe_block(block: &Block) -> String {
    match block.label.get() {
        Some(label) => format!("`{label}` at {:#x}", block.address),
        None => format!("the buffer at {:#x}", block.address),
    }
}
