//! The dialect of Jinja that transformers gives to chat templates, on top of minijinja.
//!
//! [`tags`], [`filters`], [`strings`] and [`to_json`] mend the differences from Python's Jinja2
//! that published templates run into. `tests.rs` beside this file compares the two. A template
//! comes with a downloaded model, so it runs in a [`helper`] process, and whatever it does ends in
//! text or an error.

mod filters;
mod helper;
mod strings;
mod tags;
mod to_json;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;

use helper::Helper;

type Result<T, E = Error> = std::result::Result<T, E>;

/// What errors call the template.
const NAME: &str = "template";
/// Ends a runaway loop sooner than the helper's timer. A real template spends about a hundred on
/// a message.
const MAX_INSTRUCTIONS: u64 = 5_000_000;

/// A template's source, which is compiled when it is first rendered.
pub(super) struct Template {
    source: String,
    helper: Helper,
}

impl Template {
    pub(super) fn new(source: String) -> Self {
        Self {
            source,
            helper: Helper::default(),
        }
    }

    /// The text that the template makes of `variables`, which serialise as one map, or the cause
    /// of its failure. Keys keep their order, and the later of two equal ones wins.
    pub(super) fn render(&self, variables: &impl Serialize) -> Result<String, String> {
        let json = serde_json::to_vec(variables).map_err(bad_variables)?;
        self.helper.ask(&json, || {
            // Building it takes process-wide locks, so it comes before the fork.
            let mut environment = environment(&self.source);
            move |json: &[u8]| {
                let variables = serde_json::from_slice(json).map_err(bad_variables)?;
                run(&mut environment, &self.source, variables).map_err(|cause| cause.to_string())
            }
        })
    }
}

fn run(environment: &mut Environment, source: &str, variables: Value) -> Result<String> {
    if environment.get_template(NAME).is_err() {
        environment.add_template_owned(NAME, tags::rewrite(source))?;
    }
    environment.get_template(NAME)?.render(variables)
}

fn environment(source: &str) -> Environment<'static> {
    let syntax = SyntaxConfig::builder()
        .trim_blocks(true)
        .lstrip_blocks(true)
        .build();
    let mut environment = Environment::new();
    environment.set_syntax(syntax.expect("the default delimiters are valid"));
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment.set_unknown_method_callback(strings::call_method);
    environment.add_function("raise_exception", |message: &str| {
        Err::<(), _>(failure(message))
    });
    // Finding the time zone reads files, which most templates need not wait for.
    if source.contains("strftime_now") {
        let zone = TimeZone::system();
        environment.add_function("strftime_now", move |format: &str| {
            let now = Timestamp::now().to_zoned(zone.clone());
            jiff::fmt::strtime::format(format, &now).map_err(failure)
        });
    }
    environment.add_filter("tojson", to_json::to_json);
    environment.add_filter(tags::LOOP_FILTER, tags::loop_items);
    filters::add_to(&mut environment);
    environment
}

fn bad_variables(cause: serde_json::Error) -> String {
    format!("its variables cannot be passed as JSON: {cause}")
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// The keys and values of a map, in order.
pub(super) fn pairs(map: &Value) -> impl Iterator<Item = (Value, Value)> {
    let pairs = map.as_object().and_then(|it| it.try_iter_pairs());
    pairs.into_iter().flatten()
}
