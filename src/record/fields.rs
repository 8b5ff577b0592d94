//! Buffers and parameters inside a struct that is passed by value.
//!
//! The struct is a plain argument with zeros in their places. Each of them follows the launch's last
//! argument as two values: a [`Value::Field`] that says where it goes, and then its own. So all that
//! pins, places, compares or patches an operation's values treats it like any argument.

use super::Value;

/// The values that the kernel takes, without the fields that follow them.
#[inline]
pub(crate) fn arguments(mut values: &[Value]) -> &[Value] {
    while let [before @ .., Value::Field(..), _] = values {
        values = before;
    }
    values
}

/// The argument that the value at `position` is, or is a part of.
pub(crate) fn argument_at(values: &[Value], position: usize) -> usize {
    match values[..=position] {
        [.., Value::Field(argument, _)] | [.., Value::Field(argument, _), _] => argument,
        _ => position,
    }
}

/// The arguments with each field written into its struct. `None` if there are no fields.
#[inline]
pub(super) fn filled(values: &[Value], locals: &[usize]) -> Option<Vec<Value>> {
    let (arguments, fields) = values.split_at(arguments(values).len());
    (!fields.is_empty()).then(|| fill(arguments.to_vec(), fields, locals))
}

fn fill(mut arguments: Vec<Value>, fields: &[Value], locals: &[usize]) -> Vec<Value> {
    for pair in fields.chunks(2) {
        let [Value::Field(argument, offset), field] = pair else {
            unreachable!("each field comes after its place")
        };
        let Value::Plain(whole) = &mut arguments[*argument] else {
            unreachable!("a struct is a plain value")
        };
        let address = field.address(locals).to_ne_bytes();
        let bytes = match field {
            Value::Plain(bytes) => &bytes[..],
            _ => &address[..],
        };
        whole[*offset..][..bytes.len()].copy_from_slice(bytes);
    }
    arguments
}
