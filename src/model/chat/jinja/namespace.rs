//! Jinja2's `namespace`, the only value that a template can change, and `dict`, which fills one.
//!
//! It is also the only way to make a value that holds itself, or that a loop nests ever deeper.
//! Printing, comparing or freeing such a value would overflow the stack. So nothing looks inside
//! a namespace except by an attribute's name, and what it stores has a limited depth.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use minijinja::value::{DynObject, Object, ObjectRepr, ValueKind};
use minijinja::{ErrorKind, State, Value};
use parking_lot::Mutex;

use super::arguments::{Arguments, pairs, split_named};
use super::{Result, as_list_if_lazy, charge_bytes, failure};

const MAX_DEPTH: usize = 100;

#[derive(Default)]
pub(super) struct Namespace(Mutex<BTreeMap<String, Value>>);

/// Every namespace of one rendering. Emptying them at its end frees cycles and long chains.
#[derive(Default)]
struct AllNamespaces(Vec<Arc<Namespace>>);

impl Drop for AllNamespaces {
    fn drop(&mut self) {
        for namespace in &self.0 {
            namespace.0.lock().clear();
        }
    }
}

impl Object for Namespace {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        self.0.lock().get(name.as_str()?).cloned()
    }

    /// A namespace equals only itself.
    fn custom_cmp(self: &Arc<Self>, other: &DynObject) -> Option<Ordering> {
        Some(Arc::as_ptr(self).cmp(&std::ptr::from_ref(other.downcast_ref()?)))
    }
}

impl fmt::Debug for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<Namespace>")
    }
}

/// Python's `dict`: a dictionary or a list of pairs, then arguments by name.
pub(super) fn dict(args: Arguments) -> Result<Value> {
    let args = args.into_values();
    let (positional, named) = split_named(&args);
    let entries = match positional {
        [] => Vec::new(),
        [dictionary] if dictionary.kind() == ValueKind::Map => pairs(dictionary).collect(),
        [list] => list.try_iter()?.map(pair).collect::<Result<_>>()?,
        _ => return Err(ErrorKind::TooManyArguments.into()),
    };
    let named = named.into_iter().flat_map(pairs);
    Ok(Value::from_pairs(entries.into_iter().chain(named)))
}

fn pair(item: Value) -> Result<(Value, Value)> {
    match item.len() {
        Some(2) => Ok((item.get_item_by_index(0)?, item.get_item_by_index(1)?)),
        _ => Err(failure("each item of a `dict` must be a key and a value")),
    }
}

pub(super) fn create(state: &mut State, args: Arguments) -> Result<Value> {
    let namespace = Arc::new(Namespace::default());
    let all = state.get_or_insert_extension_with(AllNamespaces::default);
    all.0.push(namespace.clone());
    let namespace = Value::from_dyn_object(namespace);
    for (name, value) in pairs(&dict(args)?) {
        assign(state, value, &namespace, &name.to_string())?;
    }
    Ok(namespace)
}

/// `{% set target.name = value %}`
pub(super) fn assign(state: &State, value: Value, target: &Value, name: &str) -> Result<()> {
    let Some(Namespace(attributes)) = target.downcast_object_ref() else {
        let kind = target.kind();
        return Err(failure(format!(
            "can only assign to namespaces, not {kind}"
        )));
    };
    check_depth(state, &value, MAX_DEPTH)?;
    let value = as_list_if_lazy(value)?;
    attributes.lock().insert(name.into(), value);
    Ok(())
}

fn check_depth(state: &State, value: &Value, levels_left: usize) -> Result<()> {
    let items: Vec<Value> = match value.kind() {
        ValueKind::Map => pairs(value).flat_map(<[Value; 2]>::from).collect(),
        ValueKind::Seq | ValueKind::Iterable => {
            charge_bytes(state, value.len().unwrap_or(0).saturating_mul(8))?;
            value.try_iter()?.collect()
        }
        _ => return Ok(()),
    };
    state.consume_fuel(1)?;
    let levels_left = levels_left
        .checked_sub(1)
        .ok_or_else(|| failure(format!("a value is nested over {MAX_DEPTH} deep")))?;
    items
        .iter()
        .try_for_each(|item| check_depth(state, item, levels_left))
}
