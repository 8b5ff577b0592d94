//! From a description of a model to the launches of its steps. Nothing here needs a device.
//!
//! An [`Architecture`] is plain data: blocks, each with one operation. An operation's file declares
//! its weights and its state to [`Needs`], and emits its launches to the `builder`. A [`Share`] is a
//! model that has been declared for one rank, and a [`Plan`] has the launches of its every step.

mod architecture;
pub(super) mod attention;
mod builder;
mod contest;
pub(super) mod delta_net;
mod draft_head;
pub(super) mod embedding;
pub(super) mod experts;
pub(super) mod head;
mod launch;
mod mlp;
mod needs;
mod parallel;
mod plan;
pub(super) mod rope;
mod round;
mod share;
mod stack;
mod weights;

pub(super) use self::architecture::{Architecture, Block, Operation};
pub(super) use self::contest::Contest;
pub(super) use self::launch::{Gemm, Launch, Operand, Scratch, Workspace};
pub(super) use self::mlp::{Activation, Mlp};
pub(super) use self::needs::{Group, Needs, Storage};
pub(super) use self::parallel::Parallel;
pub(super) use self::plan::{Bounds, DECODE_LADDER, MOST_ROUND_ROWS, PREFILL_LADDER, Part, Plan};
pub(super) use self::share::Share;
pub(super) use self::weights::{Joined, Matrix, Name, Stored, Vector};
