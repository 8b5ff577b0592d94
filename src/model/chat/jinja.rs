//! The dialect of Jinja that transformers gives to chat templates, on top of minijinja.
//!
//! Each submodule mends one way in which minijinja differs from Python's Jinja2. `tests.rs` beside
//! this file compares the two. A template comes with a downloaded model, so whatever it does ends
//! in text or an error.

mod arguments;
mod bytecode;
mod filters;
mod namespace;
mod percent;
mod strings;
mod to_json;

use std::thread;

use minijinja::machinery::{self, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Rest, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::{globals, pycompat};

type Result<T> = std::result::Result<T, Error>;

/// Stops a template that would run for ever. A real one spends about a hundred on a message.
const MAX_INSTRUCTIONS: u64 = 5_000_000;
/// Counts names, literals, operators and runs of text. It bounds the depth of the syntax tree.
const MAX_SYMBOLS: usize = 20_000;
/// minijinja recurses over the syntax tree, which at [`MAX_SYMBOLS`] outgrows a usual stack.
const STACK_BYTES: usize = 64 << 20;

pub(super) fn render(source: &str, variables: Value) -> Result<String> {
    thread::scope(|scope| {
        thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn_scoped(scope, || {
                let environment = environment()?;
                let source = prepare(source, environment.syntax())?;
                bytecode::run(&environment, &source, variables)
            })
            .map_err(failure)?
            .join()
            .unwrap_or_else(|_| Err(failure("the template engine cannot run it")))
    })
}

fn environment() -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?,
    );
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment.set_unknown_method_callback(call_method);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment.add_function("dict", namespace::dict);
    environment.add_function("namespace", namespace::create);
    environment.add_function("joiner", globals::joiner);
    environment.add_function("cycler", |items: Rest<Value>| globals::cycler(items.0));
    environment.add_filter("tojson", to_json::to_json);
    filters::add_to(&mut environment);
    bytecode::add_to(&mut environment);
    Ok(environment)
}

/// Checks the size of a template, and rewrites what minijinja would read differently.
fn prepare(source: &str, syntax: &SyntaxConfig) -> Result<String> {
    // Jinja2 reads every line ending as a line feed.
    let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut renamed_tags = Vec::new();
    let mut opens_tag = false;
    // The parser reports a syntax error, with its line.
    let symbols = machinery::tokenize(&source, false, syntax.clone()).map_while(Result::ok);
    for (index, (symbol, span)) in symbols.enumerate() {
        if index == MAX_SYMBOLS {
            let problem = format!("it has over {MAX_SYMBOLS} names, literals and operators");
            return Err(failure(problem));
        }
        let range = span.start_offset as usize..span.end_offset as usize;
        // `{% generation %}` only marks text for training, in a scope of its own.
        match symbol {
            Token::Ident("generation") if opens_tag => renamed_tags.push((range, "with")),
            Token::Ident("endgeneration") if opens_tag => renamed_tags.push((range, "endwith")),
            _ => {}
        }
        opens_tag = matches!(symbol, Token::BlockStart);
    }
    for (range, name) in renamed_tags.into_iter().rev() {
        source.replace_range(range, name);
    }
    Ok(source)
}

/// Python's methods. As in transformers' sandbox, none changes a list or a dictionary.
fn call_method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value> {
    let value = &as_list_if_lazy(value.clone())?;
    match (value.kind(), name) {
        (ValueKind::String, _) => strings::call_method(state, value, name, args),
        (ValueKind::Seq | ValueKind::Map, "copy") => from_args(args).map(|()| value.clone()),
        (ValueKind::Seq, "index") => {
            let (wanted,): (&Value,) = from_args(args)?;
            let index = value.try_iter()?.position(|item| item == *wanted);
            let index = index.ok_or_else(|| failure("`index` did not find the item"))?;
            Ok(index.into())
        }
        _ => pycompat::unknown_method_callback(state, value, name, args),
    }
}

/// minijinja's slice or sum of lists is a lazy view of its operands, where Python's is a list.
fn as_list_if_lazy(value: Value) -> Result<Value> {
    match value.kind() {
        ValueKind::Iterable => Ok(value.try_iter()?.collect()),
        _ => Ok(value),
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Counts text against [`MAX_INSTRUCTIONS`] at minijinja's rate, before it is allocated.
fn charge_bytes(state: &State, bytes: usize) -> Result<()> {
    state.consume_fuel(bytes.div_ceil(64) as u64)
}

fn repeat(state: &State, text: &str, times: usize) -> Result<String> {
    charge_bytes(state, text.len().saturating_mul(times))?;
    Ok(text.repeat(times))
}

fn raise_exception(message: &str) -> Result<String> {
    Err(failure(message))
}

fn strftime_now(format: &str) -> Result<String> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
}
