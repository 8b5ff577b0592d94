//! A graph's memory is its own while it lives, and goes back to the driver afterwards.

use std::collections::HashSet;
use std::sync::Mutex;

use hanzo_ml::rocm_backend::rocm_rs::hip::bindings as sys;
use hanzo_ml::{Result, Storage, Tensor};
use hipgraph_hanzo::Graphs;
use hipgraph_hanzo::hipgraph::EngineOptions;

use crate::{gpu, graphs, replays, values};

/// Notes the allocation of each temporary that a step makes.
#[derive(Default)]
struct Temporaries(Mutex<HashSet<(usize, Option<u32>)>>);

impl Temporaries {
    /// `x² + 1`, by way of a temporary.
    fn step(&self, x: &Tensor) -> Result<Tensor> {
        let square = x.sqr()?;
        if let Storage::Rocm(storage) = &*square.storage_and_layout().0 {
            let address = storage.slice.as_ptr() as usize;
            self.0.lock().unwrap().insert((address, owner(address)));
        }
        square + 1.0
    }

    fn still_allocated(&self) -> usize {
        let all = self.0.lock().unwrap();
        all.iter().filter(|(at, was)| owner(*at) == *was).count()
    }
}

/// The driver's number for the allocation at `address`, if there is one.
fn owner(address: usize) -> Option<u32> {
    let (mut id, what) = (0, sys::hipPointer_attribute_HIP_POINTER_ATTRIBUTE_BUFFER_ID);
    // SAFETY: the first call writes 32 bits, and the second forgets its failure.
    unsafe {
        sys::hipPointerGetAttribute((&raw mut id).cast(), what, address as *mut _);
        sys::hipGetLastError();
    }
    (id != 0).then_some(id)
}

#[test]
#[ignore = "needs an AMD GPU"]
fn replays_leave_later_tensors_and_earlier_outputs_alone() -> Result<()> {
    let (_turn, device) = gpu()?;
    let x = Tensor::new(&[0f32; 4], &device)?;
    let mut graphs = graphs(&device, |_| (x.sqr()? * 2.0)? + 1.0)?;
    let (mut outputs, mut later) = (Vec::new(), Vec::new());
    for step in 0..6 {
        x.slice_set(&Tensor::new(&[step as f32; 4], &device)?, 0, 0)?;
        outputs.push(graphs.step(0)?);
        // These have the temporaries' size, so the pool would give them that very memory.
        for _ in 0..4 {
            later.push(Tensor::new(&[-7f32; 4], &device)?);
        }
    }
    assert_eq!(replays(&graphs), 5);
    drop(graphs);
    for tensor in &later {
        assert_eq!(values(tensor)?, [-7.0; 4]);
    }
    for (step, output) in outputs.iter().enumerate() {
        assert_eq!(values(output)?, [(2 * step * step + 1) as f32; 4]);
    }
    Ok(())
}

#[test]
#[ignore = "needs an AMD GPU"]
fn a_check_keeps_no_memory_and_a_graph_keeps_none_once_dropped() -> Result<()> {
    let (_turn, device) = gpu()?;
    let (x, temporaries) = (Tensor::new(&[3f32; 4], &device)?, Temporaries::default());
    let mut graphs = graphs(&device, |_| temporaries.step(&x))?;
    for _ in 0..20 {
        assert_eq!(values(&graphs.step(0)?)?, [10.0; 4]);
    }
    assert_eq!(graphs.engine().counters().unwrap().checks, 2);
    assert_eq!(temporaries.still_allocated(), 1);
    drop(graphs);
    assert_eq!(temporaries.still_allocated(), 0);
    Ok(())
}

#[test]
#[ignore = "needs an AMD GPU"]
fn the_byte_limit_evicts_graphs_and_frees_their_memory() -> Result<()> {
    let (_turn, device) = gpu()?;
    let (x, temporaries) = (Tensor::new(&[3f32; 4], &device)?, Temporaries::default());
    let mut options = EngineOptions::default();
    // Two graphs, each with three tensors of 16 bytes: the square, the sum and its copy.
    options.max_bytes = Some(96);
    // SAFETY: it is this test's turn, and the step keeps no tensor.
    let mut graphs = unsafe { Graphs::with_options(&device, &options, |_| temporaries.step(&x)) }?;
    for step in 0..15 {
        assert_eq!(values(&graphs.step(step / 3)?)?, [10.0; 4]);
    }
    assert_eq!(graphs.engine().counters().unwrap().evictions, 3);
    assert_eq!(temporaries.still_allocated(), 2);
    Ok(())
}
