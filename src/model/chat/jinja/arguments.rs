//! Python's calling convention, in which an argument comes by position or by name.

use minijinja::value::{Rest, ValueOrKwargs};
use minijinja::{Error, ErrorKind, State, Value};

use super::{Result, failure, repeat};

/// The arguments of a filter or a function. Those given by name are one last value.
pub(super) type Arguments = Rest<ValueOrKwargs>;

/// Puts `args` in the order of `names`. One that was not given is undefined.
pub(super) fn bind<const N: usize>(args: &[Value], names: [&str; N]) -> Result<[Value; N]> {
    let (positional, named) = split_named(args);
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound = std::array::from_fn(|index| positional.get(index).cloned().unwrap_or_default());
    for (name, value) in named.into_iter().flat_map(pairs) {
        let index = names.iter().position(|&it| name.as_str() == Some(it));
        match index {
            Some(index) if index >= positional.len() => bound[index] = value,
            Some(_) => return Err(failure(format!("the argument `{name}` is given twice"))),
            None => {
                let problem = format!("`{name}` is not one of {}", names.join(", "));
                return Err(Error::new(ErrorKind::TooManyArguments, problem));
            }
        }
    }
    Ok(bound)
}

/// The arguments given by position, and the dictionary of those given by name.
pub(super) fn split_named(args: &[Value]) -> (&[Value], Option<&Value>) {
    match args {
        [positional @ .., named] if named.is_kwargs() => (positional, Some(named)),
        _ => (args, None),
    }
}

/// The keys and values of a dictionary.
pub(super) fn pairs(dictionary: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    let pairs = dictionary.as_object().and_then(|it| it.try_iter_pairs());
    pairs.into_iter().flatten()
}

/// An indent, which is given as its text or as a number of spaces.
pub(super) fn indent_text(state: &State, indent: &Value) -> Result<String> {
    match indent.as_str() {
        Some(text) => Ok(text.into()),
        None => repeat(state, " ", i64::try_from(indent.clone())?.max(0) as usize),
    }
}
