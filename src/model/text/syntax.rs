//! How a model writes its reasoning and its calls.
//!
//! A [`Layout`] says what one reply may hold. [`read`] takes such a reply apart, and [`grammar`]
//! writes its grammar. Each way of writing calls is one file of [`formats`].

mod cursor;
mod formats;
mod json;
mod lark;
mod layout;
mod part;
mod reasoning;
mod reply;
mod schema;

pub(crate) use self::cursor::{Cursor, Symbol};
pub(crate) use self::formats::{Format, PROBE_NAME, format_of, harmony};
pub(crate) use self::lark::Callee;
pub(crate) use self::layout::{Layout, Start};
pub use self::part::Part;
pub(crate) use self::reasoning::Reasoning;
pub(crate) use self::reply::{Rules, grammar, read};
