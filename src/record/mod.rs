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
#![allow(unsafe_code)]

mod argument;
mod binding;
mod compare;
mod dot;
mod fields;
mod foreign;
mod op;
mod packing;
mod placed;
mod recorder;
mod recording;
mod update;

pub(crate) use argument::ArgKind;
pub use argument::{Arg, ArgView, ByValue};
pub(crate) use compare::Changes;
pub(crate) use dot::Region;
pub(crate) use fields::{argument_at, arguments};
pub(crate) use foreign::{BreakFn, ForeignClosures, invoke};
pub use foreign::{Foreign, ForeignCall};
pub(crate) use op::{Action, Op, OpList, Value, Values, with_raw};
pub(crate) use packing::Packing;
pub(crate) use placed::{Placed, Placement};
pub(crate) use recorder::{Guide, Purpose, Recorder};
pub(crate) use recording::{Local, LocalKind, Recording};
pub(crate) use update::Update;
