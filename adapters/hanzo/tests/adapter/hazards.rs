//! Steps that a graph cannot repeat give eager's results or an error.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use hanzo_ml::op::BackpropOp;
use hanzo_ml::rocm_backend::rocm_rs::hip::bindings as sys;
use hanzo_ml::rocm_backend::{RocmStorageSlice, SendSyncDeviceMemory};
use hanzo_ml::{Device, Result, RocmStorage, Storage, Tensor, bail};
use hipgraph_hanzo::{Error, Graphs, hipgraph};

use crate::{gpu, graphs, replays, values};

/// Steps 0 to 4 must give their own numbers, although only the second can be a replay.
fn assert_counts_eagerly(mut graphs: Graphs, mut prepare: impl FnMut(usize)) -> Result<()> {
    for step in 0..5 {
        prepare(step);
        assert_eq!(values(&graphs.step(0)?)?, [step as f32]);
    }
    assert_eq!(replays(&graphs), 1);
    Ok(())
}

#[test]
#[ignore = "needs an AMD GPU"]
fn a_host_value_that_changes_at_each_step_gives_eagers_results() -> Result<()> {
    let (_turn, device) = gpu()?;
    let (table, position) = (Tensor::arange(0f32, 8.0, &device)?, AtomicUsize::new(0));
    let row = |table: &Tensor| table.narrow(0, position.load(SeqCst), 1)? * 1.0;
    let steps: [&(dyn Fn() -> Result<Tensor> + Sync); 3] = [
        &|| table.get(0)? + position.load(SeqCst) as f64,
        &|| row(&table),
        &|| row(&(&table * 1.0)?),
    ];
    for step in steps {
        assert_counts_eagerly(graphs(&device, |_| step())?, |it| {
            position.store(it, SeqCst)
        })?;
    }
    Ok(())
}

#[test]
#[ignore = "needs an AMD GPU"]
fn a_host_value_that_changes_later_is_an_error_at_the_next_check() -> Result<()> {
    let (_turn, device) = gpu()?;
    let (one, factor) = (Tensor::new(&[1f32], &device)?, AtomicUsize::new(2));
    let mut graphs = graphs(&device, |_| &one * factor.load(SeqCst) as f64)?;
    (0..19).try_for_each(|_| graphs.step(0).map(drop))?;
    factor.store(3, SeqCst);
    let error = graphs.step(0).unwrap_err();
    assert!(matches!(error, Error::Engine(hipgraph::Error::Mismatch(_))));
    assert!(error.to_string().contains("affine"), "{error}");
    assert_eq!(values(&graphs.step(0)?)?, [3.0]);
    Ok(())
}

#[test]
#[ignore = "needs an AMD GPU"]
fn an_input_that_is_replaced_at_each_step_gives_eagers_results() -> Result<()> {
    let (_turn, device) = gpu()?;
    let number = |it: usize| Tensor::new(&[it as f32], &device).unwrap();
    let input = Mutex::new(number(0));
    let graphs = graphs(&device, |_| &*input.lock().unwrap() * 1.0)?;
    assert_counts_eagerly(graphs, |it| *input.lock().unwrap() = number(it))
}

#[test]
#[ignore = "needs an AMD GPU"]
fn a_cache_that_grows_behind_a_lock_gives_eagers_results() -> Result<()> {
    let (_turn, device) = gpu()?;
    let one = Tensor::new(&[1f32], &device)?;
    let cache = Mutex::new(Tensor::new(&[-1f32], &device)?);
    let step = |_: &u32| {
        let mut cache = cache.lock().unwrap();
        *cache = Tensor::cat(&[&*cache, &one], 0)?;
        cache.sum_all()
    };
    assert_counts_eagerly(graphs(&device, step)?, |_| ())
}

#[test]
#[ignore = "needs an AMD GPU"]
fn a_weight_that_the_caller_drops_lives_on_in_the_step() -> Result<()> {
    let (_turn, device) = gpu()?;
    let weight = Tensor::new(&[3f32], &device)?;
    let share = weight.clone();
    let mut graphs = graphs(&device, move |_| share.sqr())?;
    (0..3).try_for_each(|_| graphs.step(0).map(drop))?;
    drop(weight);
    let _heir = Tensor::new(&[5f32], &device)?;
    assert_eq!(values(&graphs.step(0)?)?, [9.0]);
    assert_eq!(replays(&graphs), 3);
    Ok(())
}

#[test]
#[ignore = "needs an AMD GPU"]
fn an_upload_or_a_read_in_the_step_is_an_error_and_a_new_device_works() -> Result<()> {
    let steps: [fn(&Tensor) -> Result<Tensor>; 3] = [
        |x| x + Tensor::new(&[1f32], x.device())?,
        |x| x * f64::from(x.to_vec1::<f32>()?[0]),
        |x| x.copy()? * 2.0,
    ];
    for step in steps {
        let (_turn, device) = gpu()?;
        let x = Tensor::new(&[2f32], &device)?;
        let mut graphs = graphs(&device, |_| step(&x))?;
        assert!(values(&graphs.step(0)?)?[0] > 2.0);
        let outcome = graphs.step(0);
        assert!(
            matches!(outcome, Err(Error::DeviceRuined(_))),
            "{outcome:?}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs an AMD GPU"]
fn memory_from_outside_the_pool_is_never_replayed() -> Result<()> {
    let (_turn, device) = gpu()?;
    let number = AtomicUsize::new(0);
    // Like `Tensor::rand`, whose seeding takes an emulator too long, this fills memory of its own
    // on the null stream, where no capture sees it.
    let draw = || -> Result<Tensor> {
        let memory = SendSyncDeviceMemory::new(1)?;
        let bits = (number.load(SeqCst) as f32).to_bits() as i32;
        // SAFETY: the memory has one word.
        let status = unsafe { sys::hipMemsetD32Async(memory.as_ptr(), bits, 1, null_mut()) };
        assert_eq!(status, 0);
        let storage = Storage::Rocm(RocmStorage {
            slice: RocmStorageSlice::F32(memory),
            device: device.as_rocm_device()?.clone(),
        });
        Ok(Tensor::from_storage(storage, 1, BackpropOp::none(), false))
    };
    let mut copied = graphs(&device, |_| draw())?;
    copied.step(0)?;
    let error = copied.step(0).unwrap_err();
    assert!(error.to_string().contains("cannot be captured"), "{error}");

    let mut graphs = graphs(&device, |_| draw()? * 1.0)?;
    for step in 0..5 {
        number.store(step, SeqCst);
        assert_eq!(values(&graphs.step(0)?)?, [step as f32]);
    }
    assert_eq!(replays(&graphs), 0);
    Ok(())
}

#[test]
#[ignore = "needs an AMD GPU"]
fn work_on_a_second_device_is_an_error() -> Result<()> {
    let (_turn, device) = gpu()?;
    let here = Tensor::new(&[2f32], &device)?;
    let there = Tensor::new(&[2f32], &Device::new_rocm(0)?)?;

    let mut all_of_it = graphs(&device, |_| there.sqr())?;
    assert!(matches!(all_of_it.step(0), Err(Error::SecondDevice)));

    let mut part_of_it = graphs(&device, |_| &here + there.sqr()?)?;
    part_of_it.step(0)?;
    assert!(matches!(part_of_it.step(0), Err(Error::SecondDevice)));
    Ok(())
}

#[test]
#[ignore = "needs an AMD GPU"]
fn an_error_or_a_panic_in_a_capture_closes_the_scope() -> Result<()> {
    let (_turn, device) = gpu()?;
    let (x, calls) = (Tensor::new(&[3f32], &device)?, AtomicUsize::new(0));
    let mut graphs = graphs(&device, |_| match (x.sqr(), calls.fetch_add(1, SeqCst)) {
        (_, 1) => bail!("my error"),
        (_, 2) => panic!("my panic"),
        (square, _) => square,
    })?;
    graphs.step(0)?;
    assert!(matches!(graphs.step(0), Err(Error::Hanzo(it)) if it.to_string().contains("my error")));
    assert!(catch_unwind(AssertUnwindSafe(|| graphs.step(0))).is_err());

    // In a scope that was left open, no memory would be used twice.
    let allocate = || Ok::<_, Error>(device.as_rocm_device()?.alloc::<u8>(100)?.as_ptr());
    assert_eq!(allocate()?, allocate()?);
    for _ in 0..3 {
        assert_eq!(values(&graphs.step(0)?)?, [9.0]);
    }
    assert_eq!(replays(&graphs), 3);
    Ok(())
}

#[test]
fn a_device_that_is_not_rocm_is_refused() {
    let error = graphs(&Device::Cpu, |_| bail!("it is never called")).err();
    assert!(
        error
            .unwrap()
            .to_string()
            .contains("expected a rocm device")
    );
}
