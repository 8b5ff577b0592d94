//! A step as data: a list of operations, with a share of every kernel and allocation that they name.
//!
//! Each stage of its life has a type:
//!
//! | Type | Stage | Can be |
//! |---|---|---|
//! | [`Recorder`] | The step's closure is running. | added to |
//! | [`Recording`] | The closure has returned, so it is known which buffers outlive it. | compared, or issued once |
//! | [`Placed`] | The step's buffers have memory. | issued any number of times, and updated |
//!
//! Memory is found first, as a [`Placement`], which may fail and changes nothing. Only then is the
//! recording consumed.
//!
//! A framework's step reaches the second stage by way of the driver's graph: see [`adopt`].
#![allow(unsafe_code)]

mod adopt;
mod argument;
mod binding;
mod compare;
mod dot;
mod fields;
mod foreign;
mod op;
mod packing;
mod placed;
mod pointers;
mod recorder;
mod recording;
mod scope;
mod update;
mod watch;

pub(crate) use argument::ArgKind;
pub use argument::{Arg, ArgView, ByValue};
pub(crate) use compare::Changes;
pub(crate) use fields::arguments;
pub(crate) use foreign::{BreakFn, ForeignClosures, invoke};
pub use foreign::{Foreign, ForeignCall};
pub(crate) use op::{Action, Op, Value, Values, with_raw};
pub(crate) use placed::{Placed, Placement};
pub(crate) use recorder::{Guide, Purpose, Recorder};
pub(crate) use recording::Recording;
pub(crate) use scope::Scope;
pub(crate) use update::Update;
pub(crate) use watch::Watches;
