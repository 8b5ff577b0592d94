//! A tiny recurrent language model, written on rocmrc. It knows nothing of hipgraph.

use std::sync::Arc;

use rocmrc::hiprtc::compile_hsaco;
use rocmrc::{HipError, HipFunction, HipSlice, HipStream, LaunchConfig, PushKernelArg};

const VOCAB: usize = 16;
const WIDTH: usize = 8;

type Result<T = (), E = HipError> = std::result::Result<T, E>;

pub struct Model {
    stream: Arc<HipStream>,
    embed: HipFunction,
    add_product: HipFunction,
    activate: HipFunction,
    embeddings: HipSlice<f32>,
    recurrence: HipSlice<f32>,
    head: HipSlice<f32>,
    /// The step's input, state and output. They are written in place, and never replaced.
    token: HipSlice<u32>,
    state: HipSlice<f32>,
    logits: HipSlice<f32>,
}

impl Model {
    pub fn new(stream: &Arc<HipStream>) -> Result<Self, Box<dyn std::error::Error>> {
        let context = stream.context();
        let code = compile_hsaco(include_str!("kernels.hip"), context.gfx_version()?)?;
        let module = context.load_module(code)?;
        let weights = |seed: usize, rows: usize| {
            let weight = |i: usize| ((seed + i * i) as f32).sin();
            let values = Vec::from_iter((0..rows * WIDTH).map(weight));
            let slice = stream.clone_htod(&values)?;
            stream.synchronize().map(|()| slice)
        };
        Ok(Self {
            stream: stream.clone(),
            embed: module.load_function("embed")?,
            add_product: module.load_function("add_product")?,
            activate: module.load_function("activate")?,
            embeddings: weights(1, VOCAB)?,
            recurrence: weights(2, WIDTH)?,
            head: weights(3, VOCAB)?,
            token: stream.alloc_zeros(1)?,
            state: stream.alloc_zeros(WIDTH)?,
            logits: stream.alloc_zeros(VOCAB)?,
        })
    }

    pub fn reset(&mut self) -> Result {
        self.stream.memset_zeros(&mut self.state)
    }

    /// An upload from pageable memory, so it belongs before the step and not in it.
    pub fn set_token(&mut self, token: usize) -> Result {
        let token = [(token % VOCAB) as u32];
        self.stream.memcpy_htod(&token, &mut self.token)?;
        self.stream.synchronize()
    }

    /// Allocates its three temporaries with `hipMallocAsync`, and frees them as it returns.
    pub fn step(&mut self) -> Result {
        let embedding = self.embed()?;
        let mut hidden = self.stream.clone_dtod(&embedding)?;
        self.add_product(&mut hidden, &self.recurrence, &self.state)?;
        self.activate(&mut hidden)?;
        let mut logits = self.stream.alloc_zeros(VOCAB)?;
        self.add_product(&mut logits, &self.head, &hidden)?;
        self.add_product(&mut logits, &self.embeddings, &embedding)?;

        // What the driver allocates in a step must end with it, so results go to older memory.
        self.stream.memcpy_dtod(&hidden, &mut self.state)?;
        self.stream.memcpy_dtod(&logits, &mut self.logits)
    }

    pub fn read_logits(&self) -> Result<Vec<f32>> {
        let mut logits = vec![0.0; VOCAB];
        self.stream.memcpy_dtoh(&self.logits, &mut logits)?;
        self.stream.synchronize().map(|()| logits)
    }

    fn embed(&self) -> Result<HipSlice<f32>> {
        // SAFETY: the kernel writes every element.
        let mut out = unsafe { self.stream.alloc(WIDTH) }?;
        let mut launch = self.stream.launch_builder(&self.embed);
        launch.arg(&mut out).arg(&self.embeddings).arg(&self.token);
        // SAFETY: the types are the kernel's, and `set_token` keeps the token inside the table.
        unsafe { launch.launch(one_block(WIDTH)) }?;
        Ok(out)
    }

    fn add_product(
        &self,
        out: &mut HipSlice<f32>,
        matrix: &HipSlice<f32>,
        x: &HipSlice<f32>,
    ) -> Result {
        assert_eq!(matrix.len(), out.len() * x.len());
        let (config, len) = (one_block(out.len()), x.len() as u32);
        let mut launch = self.stream.launch_builder(&self.add_product);
        launch.arg(out).arg(matrix).arg(x).arg(&len);
        // SAFETY: the types are the kernel's, and the matrix has a row of `len` for each thread.
        unsafe { launch.launch(config) }.map(drop)
    }

    fn activate(&self, out: &mut HipSlice<f32>) -> Result {
        let config = one_block(out.len());
        let mut launch = self.stream.launch_builder(&self.activate);
        launch.arg(out);
        // SAFETY: the type is the kernel's, and there is an element for each thread.
        unsafe { launch.launch(config) }.map(drop)
    }
}

fn one_block(threads: usize) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (1, 1, 1),
        block_dim: (threads as u32, 1, 1),
        shared_mem_bytes: 0,
    }
}
