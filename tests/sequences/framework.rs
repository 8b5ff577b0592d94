//! Random sequences of a framework's calls, with the pool as its allocator, against a model on the
//! host. Freed memory is poisoned on the CPU, so a replay that touches any changes a tensor. Kernels
//! also take numbers and padding that are made to look like addresses.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::common::*;

pub const CASES: &[Case] = cases![Everywhere: any_sequence_of_a_frameworks_calls_equals_its_model];

const SLOTS: usize = 4;
const BUCKETS: u32 = 3;

/// A number that a kernel computes with.
#[derive(Clone, Copy, Debug)]
enum Number {
    /// It is one of the [`Addresses`].
    Known(Index),
    /// The size of a live temporary, passed as its two ends.
    Ends,
    /// Zero, passed as the address of a live temporary and as that address with its bits flipped.
    Guard,
}

/// What lies in bytes of an argument that the kernel never reads.
#[derive(Clone, Copy, Debug)]
enum Padding {
    Zero,
    /// It is one of the [`Addresses`].
    Known(Index),
    /// The address of the temporary that was freed last, in this step or in another.
    LeftOver,
}

/// Where tensors and temporaries, live or freed, begin and end.
type Addresses = Vec<usize>;

/// `to = to * 31 + 3 * from + term`, by way of temporaries, one of `spare` words among them. Then
/// `to = to * 31 + number`.
#[derive(Clone, Copy, Debug)]
struct Op {
    to: usize,
    from: usize,
    term: u32,
    spare: usize,
    number: Number,
    padding: Padding,
}

impl Op {
    /// Whether its bytes differ between captures in a way that a check may take for a host value.
    fn varies(&self) -> bool {
        matches!(self.number, Number::Guard) || matches!(self.padding, Padding::LeftOver)
    }

    /// Whether it may seem to name memory that it does not use.
    fn misleads(&self) -> bool {
        matches!(self.number, Number::Known(_)) || !matches!(self.padding, Padding::Zero)
    }
}

#[derive(Clone, Copy, Debug)]
enum Action {
    /// Frees a slot's tensor, and allocates another.
    Replace(usize, u32),
    Eager(u32),
    Capture(u32),
    Replay(u32),
    Step(u32),
    Check(u32),
    /// Evicts the bucket, and gives its step the addresses that are known by now.
    Evict(u32),
    Enable(bool),
    Trim,
    Read,
}

/// Each bucket's step, and what is done.
fn script() -> impl Strategy<Value = (Vec<Vec<Op>>, Vec<Action>)> {
    let op = (
        0..SLOTS,
        0..SLOTS,
        0..9u32,
        select(vec![1, 64, 3000, 1 << 19]),
    );
    let number = prop_oneof![
        3 => any::<Index>().prop_map(Number::Known),
        3 => Just(Number::Ends),
        1 => Just(Number::Guard),
    ];
    let padding = prop_oneof![
        4 => Just(Padding::Zero),
        2 => any::<Index>().prop_map(Padding::Known),
        1 => Just(Padding::LeftOver),
    ];
    let op = (op, number, padding).prop_map(|((to, from, term, spare), number, padding)| Op {
        to,
        from,
        term,
        spare,
        number,
        padding,
    });
    let action = prop_oneof![
        1 => (0..SLOTS, any::<u32>()).prop_map(|(slot, value)| Action::Replace(slot, value)),
        1 => (0..BUCKETS).prop_map(Action::Eager),
        3 => (0..BUCKETS).prop_map(Action::Capture),
        5 => (0..BUCKETS).prop_map(Action::Replay),
        6 => (0..BUCKETS).prop_map(Action::Step),
        1 => (0..BUCKETS).prop_map(Action::Check),
        1 => (0..BUCKETS).prop_map(Action::Evict),
        1 => prop::bool::weighted(0.7).prop_map(Action::Enable),
        1 => Just(Action::Trim),
        1 => Just(Action::Read),
    ];
    (vec(vec(op, 1..4), BUCKETS as usize), vec(action, 1..60))
}

struct World<'a> {
    it: &'a Framework,
    steps: &'a [Vec<Op>],
    slots: Vec<Tensor>,
    model: [u32; SLOTS],
    /// Each bucket's latest output, and what it must still hold.
    outputs: HashMap<u32, (Arc<Tensor>, u32)>,
    /// All so far, and those that each bucket's step picks from.
    addresses: RefCell<Addresses>,
    known: HashMap<u32, Addresses>,
    left_over: Cell<usize>,
}

impl World<'_> {
    /// Returns twice the last slot that it changed.
    fn step(&self, bucket: u32) -> Result<Tensor> {
        let step = &self.steps[bucket as usize];
        for op in step {
            let (spare, from) = (self.it.empty(op.spare)?, &self.slots[op.from]);
            self.it.combine_into(&spare, (from, 0), from, 0)?;
            self.it.advance(&self.slots[op.to], &spare, op.term)?;
            let mut words = match op.number {
                Number::Known(index) => Words::of(*index.get(&self.known[&bucket])),
                Number::Ends => Words::ends_of(&spare),
                Number::Guard => Words::guarding(spare.address),
            };
            words.padding = match op.padding {
                Padding::Zero => 0,
                Padding::Known(index) => *index.get(&self.known[&bucket]),
                Padding::LeftOver => self.left_over.get(),
            };
            self.it.fold_words(&self.slots[op.to], words)?;
            self.left_over.set(spare.address);
            self.note(&spare);
        }
        let last = &self.slots[step[step.len() - 1].to];
        self.it.sum(last, last, 0)
    }

    fn note(&self, tensor: &Tensor) {
        let ends = [tensor.address, tensor.address + 4 * tensor.len];
        self.addresses.borrow_mut().extend(ends);
    }

    fn learn_addresses(&mut self, bucket: u32) {
        self.slots.iter().for_each(|slot| self.note(slot));
        self.known.insert(bucket, self.addresses.borrow().clone());
    }

    /// Notes that the bucket's step was queued, and gave `output`.
    fn ran(&mut self, bucket: u32, output: Arc<Tensor>) {
        let mut last = 0;
        for op in &self.steps[bucket as usize] {
            let new = self.model[op.from].wrapping_mul(3).wrapping_add(op.term);
            let number = match op.number {
                Number::Known(index) => *index.get(&self.known[&bucket]),
                Number::Ends => 4 * op.spare,
                Number::Guard => 0,
            };
            last = Ops::folded([self.model[op.to], new, Words::of(number).result()]);
            self.model[op.to] = last;
        }
        self.outputs.insert(bucket, (output, last.wrapping_mul(2)));
    }

    fn verify(&self) -> Result<()> {
        let outputs = self.outputs.values().map(|(it, value)| (&**it, *value));
        for (tensor, expected) in self.slots.iter().zip(self.model).chain(outputs) {
            assert_eq!(tensor.get()?, [expected]);
        }
        Ok(())
    }
}

fn play(
    it: &Framework,
    (steps, actions): &(Vec<Vec<Op>>, Vec<Action>),
    seen: &mut BTreeSet<&str>,
) -> Result<()> {
    let mut options = EngineOptions::default();
    options.max_entries = 2;
    let engine = Engine::<u32>::with_options(&it.ops, &options)?;
    let mut world = World {
        it,
        steps,
        slots: (0..SLOTS).map(|_| it.tensor(&[1])).collect::<Result<_>>()?,
        model: [1; SLOTS],
        outputs: HashMap::new(),
        addresses: RefCell::default(),
        known: HashMap::new(),
        left_over: Cell::new(0),
    };
    (0..BUCKETS).for_each(|bucket| world.learn_addresses(bucket));
    let any_op = |bucket: u32, is: fn(&Op) -> bool| steps[bucket as usize].iter().any(is);
    // The buckets whose graphs name a tensor that has been freed since.
    let mut stale = BTreeSet::new();
    for &action in actions {
        let (bucket, outcome) = match action {
            Action::Replace(slot, value) => {
                world.slots.remove(slot);
                world.slots.insert(slot, it.tensor(&[value])?);
                world.model[slot] = value;
                let names = |op: &Op| op.to == slot || op.from == slot;
                stale.extend((0..BUCKETS).filter(|it| steps[*it as usize].iter().any(names)));
                continue;
            }
            Action::Capture(bucket) => {
                engine.wrap(bucket, || world.step(bucket))?;
                stale.remove(&bucket);
                continue;
            }
            Action::Eager(bucket) => {
                let output = Arc::new(world.step(bucket)?);
                world.ran(bucket, output);
                continue;
            }
            Action::Check(bucket) => (
                bucket,
                engine.compare(bucket, || world.step(bucket)).map(|()| None),
            ),
            Action::Replay(bucket) => (bucket, engine.replay_framework(bucket).map(Some)),
            Action::Step(bucket) => {
                let captures = counters(&engine).captures;
                let output = engine.step(bucket, || world.step(bucket))?;
                world.ran(bucket, output);
                if counters(&engine).captures > captures {
                    stale.remove(&bucket);
                }
                continue;
            }
            Action::Evict(bucket) => {
                engine.invalidate(bucket)?;
                world.learn_addresses(bucket);
                continue;
            }
            Action::Enable(enabled) => {
                engine.set_enabled(enabled)?;
                continue;
            }
            Action::Trim => {
                it.ops.device().trim()?;
                continue;
            }
            Action::Read => {
                world.verify()?;
                continue;
            }
        };
        seen.insert(match (outcome, stale.contains(&bucket)) {
            (Err(Error::NotCaptured), _) => "miss",
            (Err(Error::MemoryFreed(_) | Error::Mismatch(_)), true) => "freed",
            (Err(Error::MemoryFreed(_)), _) if any_op(bucket, Op::misleads) => "looks freed",
            (Err(Error::Mismatch(_)), _) if any_op(bucket, Op::varies) => "differs",
            (Err(error), _) => return Err(error),
            (Ok(_), true) => panic!("{action:?} did not notice a freed tensor"),
            (Ok(None), false) => "check",
            (Ok(Some(output)), false) => {
                world.ran(bucket, output);
                "replay"
            }
        });
    }
    seen.extend((counters(&engine).evictions > 0).then_some("eviction"));
    seen.extend((counters(&engine).checks > 0).then_some("automatic check"));
    world.verify()
}

fn any_sequence_of_a_frameworks_calls_equals_its_model(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let style = if is_cpu(device) {
        Style::Pool
    } else {
        Style::PoolAndRawLaunches
    };
    let (it, seen) = (Framework::new(&ops, style)?, RefCell::default());
    let cases = if is_cpu(device) { 300 } else { 100 };
    let mut runner = TestRunner::new(Config {
        cases: scaled(cases),
        rng_seed: RngSeed::Fixed(crate::SEED),
        max_shrink_iters: 500,
        failure_persistence: None,
        ..Config::default()
    });
    let outcome = runner.run(&script(), |script| {
        play(&it, &script, &mut seen.borrow_mut())?;
        prop_assert_eq!(settled_bytes(device)?, 0);
        Ok(())
    });
    outcome.map_err(|error| error.to_string())?;
    if scaled(cases) == cases {
        assert_eq!(
            Vec::from_iter(seen.into_inner()),
            [
                "automatic check",
                "check",
                "differs",
                "eviction",
                "freed",
                "looks freed",
                "miss",
                "replay"
            ]
        );
    }
    Ok(())
}
