//! What a random sequence is made of.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

pub const SLOTS: usize = 4;
pub const WORDS: usize = 4;
/// There are two engines, each on a stream of its own.
pub const ENGINES: usize = 2;
const STEPS: usize = 3;
/// `capture` uses the buckets below this, and `run` one for each step above.
pub const BUCKETS: u32 = 3;
/// A tight device holds the larger of these buffers, and not both.
pub const LARGE_WORDS: [usize; 2] = [32 << 10, 48 << 10];
pub const TIGHT_DEVICE_BYTES: usize = 300 << 10;

#[derive(Clone, Debug)]
pub struct Script {
    pub setting: Setting,
    pub steps: Vec<Vec<Op>>,
    pub actions: Vec<Action>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setting {
    /// Low limits on entries, bytes and patches. Only here is the subject's stream held still.
    SmallCache,
    KeepFaster,
    TightDevice,
}

/// A part of a step. The numbers are slots.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    Fold {
        to: usize,
        from: usize,
    },
    ViaTemporary {
        to: usize,
        len: usize,
    },
    /// On a tight device, through a temporary of this many words.
    ViaLargeTemporary {
        to: usize,
        len: usize,
    },
    Upload(usize),
    DeviceParameter(usize),
    PatchedParameter(usize),
    InFork(usize),
    Break(usize),
    /// A break that takes a buffer of the step through a third stream.
    BreakOnOtherStream(usize),
    Foreign {
        to: usize,
        keyed: bool,
    },
    /// Something that no graph can hold. A captured step leaves it out.
    HostAction,
}

/// A step, a plain value for it to use, and the slot that its output replaces.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub step: usize,
    pub value: u32,
    pub output: Option<usize>,
    /// Under `run` on a tight device, the step also returns a large buffer, which is dropped.
    pub has_large_output: bool,
}

/// All go to the engine in use.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Drops a slot's buffer, and allocates another.
    Replace {
        slot: usize,
        len: usize,
        value: u32,
    },
    Launch(Call),
    Capture(u32, Call),
    Replay(u32),
    /// The same step this many times, as a loop would.
    Run(Call, usize),
    Set(u32),
    Patch(u32),
    Evict(u32),
    SwitchEngine,
    Enable(bool),
    Freeze(bool),
    /// The closures that the next call of an engine drops will panic.
    ArmDrops,
    /// Holds the subject's stream until the next action that waits.
    Hold,
    Collect,
    Trim,
    Read,
}

/// Only the CPU can be given a memory limit.
pub fn any(is_cpu: bool) -> impl Strategy<Value = Script> {
    use Setting::{KeepFaster, SmallCache, TightDevice};
    let settings = [SmallCache, SmallCache, KeepFaster]
        .into_iter()
        .chain(is_cpu.then_some(TightDevice));
    let parts = (
        select(settings.collect::<Vec<_>>()),
        vec(vec(op(), 1..5), STEPS),
        vec(action(), 1..80),
    );
    parts.prop_map(|(setting, steps, actions)| Script {
        setting,
        steps,
        actions,
    })
}

fn len() -> impl Strategy<Value = usize> {
    select(vec![WORDS, 100, 300])
}

fn op() -> impl Strategy<Value = Op> {
    prop_oneof![
        8 => (0..SLOTS, 0..SLOTS).prop_map(|(to, from)| Op::Fold { to, from }),
        4 => (0..SLOTS, len()).prop_map(|(to, len)| Op::ViaTemporary { to, len }),
        5 => (0..SLOTS, select(&LARGE_WORDS)).prop_map(|(to, len)| Op::ViaLargeTemporary { to, len }),
        4 => (0..SLOTS).prop_map(Op::Upload),
        4 => (0..SLOTS).prop_map(Op::DeviceParameter),
        4 => (0..SLOTS).prop_map(Op::PatchedParameter),
        1 => (0..SLOTS).prop_map(Op::InFork),
        2 => (0..SLOTS).prop_map(Op::Break),
        2 => (0..SLOTS).prop_map(Op::BreakOnOtherStream),
        3 => (0..SLOTS, prop::bool::ANY).prop_map(|(to, keyed)| Op::Foreign { to, keyed }),
        1 => Just(Op::HostAction),
    ]
}

fn action() -> impl Strategy<Value = Action> {
    let call = || {
        let parts = (
            0..STEPS,
            1..3u32,
            prop::option::of(0..SLOTS),
            prop::bool::weighted(0.3),
        );
        parts.prop_map(|(step, value, output, has_large_output)| Call {
            step,
            value,
            output,
            has_large_output,
        })
    };
    let (bucket, word) = (|| 0..BUCKETS + STEPS as u32, || prop::num::u32::ANY);
    prop_oneof![
        4 => (0..SLOTS, len(), word()).prop_map(|(slot, len, value)| Action::Replace { slot, len, value }),
        2 => call().prop_map(Action::Launch),
        3 => (0..BUCKETS, call()).prop_map(|(bucket, call)| Action::Capture(bucket, call)),
        9 => bucket().prop_map(Action::Replay),
        8 => (call(), 1..4usize).prop_map(|(call, times)| Action::Run(call, times)),
        2 => word().prop_map(Action::Set),
        2 => word().prop_map(Action::Patch),
        1 => bucket().prop_map(Action::Evict),
        2 => Just(Action::SwitchEngine),
        1 => prop::bool::weighted(0.6).prop_map(Action::Enable),
        1 => prop::bool::weighted(0.4).prop_map(Action::Freeze),
        2 => Just(Action::ArmDrops),
        2 => Just(Action::Hold),
        2 => Just(Action::Collect),
        1 => Just(Action::Trim),
        1 => Just(Action::Read),
    ]
}
