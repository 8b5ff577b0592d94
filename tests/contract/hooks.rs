//! A framework with a caching pool of its own, which the engine cannot see into.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_private_pools_memory_is_set_aside_until_eviction,
        a_reported_free_stops_replays_and_makes_step_capture_again,
        a_free_that_is_reported_in_the_step_is_refused,
        operations_are_compared_in_place_of_bytes,
        the_engines_own_calls_are_compared_beside_a_frameworks_operations,
        a_capture_that_fails_or_panics_is_ended_and_given_up,
        memory_that_is_set_aside_counts_towards_the_byte_limit,
        what_the_hooks_say_a_step_made_may_move_between_captures;
    Gpus:
        a_scalar_of_a_launch_that_is_not_listed_is_compared,
];

/// The pool's books. Each of its blocks is one word.
#[derive(Default)]
struct Books {
    idle: Vec<usize>,
    /// While a step is being captured: the blocks that it has freed, and its operations.
    capture: Option<(Vec<usize>, Vec<Operation>)>,
}

/// A library that takes its memory once, and passes a new garbage word with every launch.
struct Caching {
    it: Framework,
    books: Arc<Mutex<Books>>,
    _memory: Tensor,
    launches: Mutex<usize>,
}

struct SetAside(Arc<Mutex<Books>>, Vec<usize>);

impl CaptureHooks for SetAside {
    fn end(&mut self) -> Option<Vec<Operation>> {
        let (blocks, operations) = self.0.lock().capture.take().expect("it has begun");
        self.1 = blocks;
        Some(operations)
    }

    fn bytes(&self) -> usize {
        4 * self.1.len()
    }
}

impl Drop for SetAside {
    fn drop(&mut self) {
        self.0.lock().idle.append(&mut self.1);
    }
}

const BLOCKS: usize = 32;

impl Caching {
    fn new(device: &Device) -> Result<(Engine<u32>, Self)> {
        Self::limited(device, None)
    }

    fn limited(device: &Device, max_bytes: Option<usize>) -> Result<(Engine<u32>, Self)> {
        let (engine, ops) = rig_with(device, |options| options.max_bytes = max_bytes)?;
        // Launches on the engine's stream are the engine's own, and a CPU has no others with bytes.
        let style = match is_cpu(device) {
            true => Style::Pool,
            false => Style::PoolAndRawLaunches,
        };
        let it = Framework::new(&ops, style)?;
        let memory = it.tensor(&[0; BLOCKS])?;
        let idle = Vec::from_iter((0..BLOCKS).map(|block| memory.address + 4 * block));
        let books = Arc::new(Mutex::new(Books {
            idle,
            capture: None,
        }));
        let shared = books.clone();
        engine.set_capture_hooks(move || {
            shared.lock().capture = Some(Default::default());
            Ok(Box::new(SetAside(shared.clone(), Vec::new())))
        })?;
        let library = Self {
            it,
            books,
            _memory: memory,
            launches: Mutex::new(0),
        };
        Ok((engine, library))
    }

    fn allocate(&self) -> Tensor {
        self.it.view(self.books.lock().idle.pop().unwrap(), 1)
    }

    fn tensor(&self, value: u32) -> Result<Tensor> {
        let tensor = self.allocate();
        (self.it.ops.write(&tensor.buffer()?, &[value])).map(|()| tensor)
    }

    fn free(&self, tensor: Tensor) {
        self.it.ops.report_free(tensor.address as *const _, 4);
        self.books.lock().idle.push(tensor.address);
    }

    /// `state += weight + term`, by way of a temporary.
    fn add(&self, state: &Tensor, weight: &Tensor, term: u32) -> Result<()> {
        let [to, via, from] = [state, &self.allocate(), weight].map(|it| it.address);
        *self.launches.lock() += 1;
        if self.it.style == Style::Pool {
            // SAFETY: these are words of the pool's memory, which the library keeps.
            cpu::enqueue(self.it.ops.as_raw(), move || unsafe {
                *(via as *mut u32) = *(from as *const u32) + term;
                *(to as *mut u32) += *(via as *const u32);
            })?;
        } else {
            let (via, mut garbage) = (self.it.view(via, 1), Words::of(0));
            garbage.padding = *self.launches.lock();
            self.it.fold_words(&via, garbage)?;
            self.it.combine_into(&via, (weight, 0), weight, term)?;
            self.it.combine_into(state, (state, 1), &via, 0)?;
        }
        let books = &mut *self.books.lock();
        let Some((set_aside, operations)) = &mut books.capture else {
            books.idle.push(via);
            return Ok(());
        };
        set_aside.push(via);
        operations.push(Operation {
            name: "add".into(),
            operands: vec![
                Operand::Memory(to),
                Operand::Memory(from),
                Operand::Value(term.to_string()),
            ],
        });
        Ok(())
    }

    fn idle_blocks(&self) -> Result<usize> {
        self.it.ops.device().trim()?;
        Ok(self.books.lock().idle.len())
    }
}

fn a_private_pools_memory_is_set_aside_until_eviction(device: &Device) -> Outcome {
    let (engine, it) = Caching::new(device)?;
    let (state, weight) = (it.tensor(0)?, it.tensor(1)?);
    let step = || engine.step(0, || it.add(&state, &weight, 0)).map(drop);
    (0..3).try_for_each(|_| step())?;
    let later = [it.tensor(7)?, it.tensor(7)?];
    (0..20).try_for_each(|_| step())?;
    assert_eq!([later[0].get()?, later[1].get()?], [[7], [7]]);
    assert_eq!((state.get()?[0], counters(&engine).replays), (23, 22));
    assert_eq!(it.idle_blocks()?, BLOCKS - 5);

    let gate = Gate::close(&it.it.ops)?;
    engine.replay(0).and_then(|()| engine.invalidate(0))?;
    gate.assert(it.books.lock().idle.len() == BLOCKS - 5);
    drop(gate);
    assert_eq!(it.idle_blocks()?, BLOCKS - 4);
    Ok(())
}

fn a_reported_free_stops_replays_and_makes_step_capture_again(device: &Device) -> Outcome {
    let (engine, it) = Caching::new(device)?;
    let (state, weight, unrelated) = (it.tensor(0)?, it.tensor(1)?, it.tensor(0)?);
    engine.wrap(0, || it.add(&state, &weight, 0))?;
    it.free(unrelated);
    engine.replay(0)?;
    let successor = it.tensor(10)?;
    it.free(weight);
    assert_fails!(engine.replay(0), Error::MemoryFreed(at) if (&*at.kernel, at.argument) == ("add", Some(1)));
    (0..4).try_for_each(|_| engine.step(0, || it.add(&state, &successor, 0)).map(drop))?;
    assert_eq!((state.get()?[0], counters(&engine).captures), (41, 2));
    Ok(())
}

fn a_free_that_is_reported_in_the_step_is_refused(device: &Device) -> Outcome {
    let (engine, it) = Caching::new(device)?;
    let (state, weight) = (it.tensor(0)?, it.tensor(1)?);
    let outcome = engine.wrap(0, || it.add(&state, &weight, 0).map(|()| it.free(weight)));
    assert_fails!(outcome, Error::Uncapturable { cause, .. } if cause.contains("(`add`), argument 1"));
    Ok(())
}

fn operations_are_compared_in_place_of_bytes(device: &Device) -> Outcome {
    let (engine, it) = Caching::new(device)?;
    let (state, weight) = (it.tensor(0)?, it.tensor(1)?);
    engine.wrap(0, || it.add(&state, &weight, 37))?;
    engine.compare(0, || it.add(&state, &weight, 37))?;
    let changed = engine.compare(0, || it.add(&state, &weight, 38));
    assert_fails!(changed, Error::Mismatch(at) if at.to_string() == r#"launch 0 (`add`), argument 2: it was "37", now "38""#);
    assert_fails!(engine.compare(0, || Ok(())), Error::Mismatch(at) if at.detail.contains("had 1 operations, now 0"));
    (0..5).try_for_each(|term| engine.step(1, || it.add(&state, &weight, term)).map(drop))?;
    assert_eq!(state.get()?, [1 + 2 + 3 + 4 + 5]);
    Ok(())
}

fn the_engines_own_calls_are_compared_beside_a_frameworks_operations(device: &Device) -> Outcome {
    let (engine, it) = Caching::new(device)?;
    let (state, weight, word) = (it.tensor(0)?, it.tensor(1)?, it.it.ops.word(0)?);
    for term in 0..5 {
        engine.step(0, || {
            it.add(&state, &weight, 0).and(it.it.ops.add(&word, term))
        })?;
    }
    assert_eq!((state.get()?[0], it.it.ops.get(&word)?[0]), (5, 10));
    Ok(())
}

fn a_capture_that_fails_or_panics_is_ended_and_given_up(device: &Device) -> Outcome {
    let (engine, it) = Caching::new(device)?;
    let (state, weight) = (it.tensor(0)?, it.tensor(1)?);
    let add = || it.add(&state, &weight, 0);
    let failed = engine.wrap(0, || add().and(Err::<(), _>(Error::other("mine"))));
    assert_fails!(failed, Error::Other(_));
    assert!(panics(|| engine.wrap(0, || add().map(|()| bail::<()>()))));
    assert_eq!(it.idle_blocks()?, BLOCKS - 2);
    engine.set_capture_hooks(|| Err(Error::other("no pool")))?;
    assert_fails!(engine.wrap(0, add), error if error.to_string().contains("no pool"));
    assert_eq!(state.get()?, [0]);
    Ok(())
}

fn memory_that_is_set_aside_counts_towards_the_byte_limit(device: &Device) -> Outcome {
    let (engine, it) = Caching::limited(device, Some(8))?;
    let (state, weight) = (it.tensor(0)?, it.tensor(1)?);
    let add = |times| (0..times).try_for_each(|_| it.add(&state, &weight, 0));
    (0..3).try_for_each(|bucket| engine.wrap(bucket, || add(1)).map(drop))?;
    let stats = engine.stats()?;
    assert_eq!((stats.entries, stats.evictable_bytes), (2, 8));
    assert!(!engine.contains(0)?);
    assert_fails!(
        engine.wrap(3, || add(3)),
        Error::OverBudget { bytes: 12, .. }
    );
    Ok(())
}

fn a_scalar_of_a_launch_that_is_not_listed_is_compared(device: &Device) -> Outcome {
    let (engine, it) = Caching::new(device)?;
    let state = it.tensor(0)?;
    let add = |term| it.it.combine_into(&state, (&state, 0), &state, term);
    engine.wrap(0, || add(37))?;
    engine.compare(0, || add(37))?;
    assert_fails!(engine.compare(0, || add(38)), Error::Mismatch(at) if at.to_string() == "launch 0 (`combine`), argument 2: it was 37, now 38");
    assert_fails!(engine.compare(0, || add(37).and(add(37))), Error::Mismatch(at) if at.detail.contains("had 1 launches, now 2"));
    Ok(())
}

/// Hooks that list no operations, and know the one allocation that the step made.
struct Made(Range<usize>);

impl CaptureHooks for Made {
    fn end(&mut self) -> Option<Vec<Operation>> {
        None
    }

    fn made_in_step(&mut self, words: &[usize]) -> Result<Vec<Range<usize>>> {
        match words.iter().any(|word| self.0.contains(word)) {
            true => Ok(vec![self.0.clone()]),
            false => Err(Error::other("it is not used")),
        }
    }
}

fn what_the_hooks_say_a_step_made_may_move_between_captures(device: &Device) -> Outcome {
    let (engine, library) = Caching::new(device)?;
    let (it, start) = (&library.it, library.books.lock().idle[0]);
    let word = |index: usize| it.view(start + 4 * index, 1);
    let allocate_two_words_at = |index: usize| {
        let made = word(index).address..word(index + 2).address;
        engine.set_capture_hooks(move || Ok(Box::new(Made(made.clone()))))
    };
    let copy = |to, from| it.combine_into(&word(to), (&word(from), 0), &word(from), 0);
    allocate_two_words_at(0)?;
    engine.wrap(0, || copy(1, 2))?;

    allocate_two_words_at(8)?;
    engine.compare(0, || copy(9, 2))?;
    // Another place in the allocation.
    assert_fails!(engine.compare(0, || copy(8, 2)), Error::Mismatch(_));
    // Another older tensor, although each starts where its step's allocation ends.
    assert_fails!(engine.compare(0, || copy(9, 10)), Error::Mismatch(_));
    assert_fails!(engine.wrap(1, || copy(1, 2)), Error::Other(_));
    Ok(())
}
