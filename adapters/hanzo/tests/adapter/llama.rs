//! A tiny Llama with made-up weights, whose decode step a graph can repeat.

use hanzo_ml::{D, DType, Device, Result, Tensor};

const VOCABULARY: usize = 24;
const LAYERS: usize = 2;
/// They share one head of keys and values.
const HEADS: usize = 2;
const HEAD_SIZE: usize = 8;
const WIDTH: usize = HEADS * HEAD_SIZE;
const MLP_WIDTH: usize = 32;
pub const CONTEXT: usize = 12;

pub struct Llama {
    embedding: Tensor,
    layers: Vec<Layer>,
    head: Tensor,
    /// These three have a row for each position.
    cos: Tensor,
    sin: Tensor,
    masks: Tensor,
    /// The step's inputs, which are written in place.
    token: Tensor,
    position: Tensor,
}

struct Layer {
    norms: [Tensor; 2],
    qkv: Tensor,
    output: Tensor,
    gate_and_up: Tensor,
    down: Tensor,
    /// The cache has its full size from the start.
    keys: Tensor,
    values: Tensor,
}

impl Llama {
    pub fn new(device: &Device, dtype: DType) -> Result<Self> {
        let table = |rows: usize, columns: usize, value: &dyn Fn(usize, usize) -> f32| {
            let all = (0..rows * columns).map(|at| value(at / columns, at % columns));
            let table = Tensor::from_iter(all, &Device::Cpu)?.reshape((rows, columns))?;
            table.to_dtype(dtype)?.to_device(device)
        };
        let mut seed = 0;
        let mut weight = |rows, columns| {
            seed += 1;
            table(rows, columns, &|row, column| {
                let at = (row * columns + column + 7 * seed) as f32;
                (at * at).sin() / 2.0
            })
        };
        let embedding = weight(VOCABULARY, WIDTH)?;
        let head = weight(VOCABULARY, WIDTH)?;
        let layer = |_| {
            Ok(Layer {
                norms: [weight(1, WIDTH)?, weight(1, WIDTH)?],
                qkv: weight(WIDTH + 2 * HEAD_SIZE, WIDTH)?,
                output: weight(WIDTH, WIDTH)?,
                gate_and_up: weight(2 * MLP_WIDTH, WIDTH)?,
                down: weight(WIDTH, MLP_WIDTH)?,
                keys: Tensor::zeros((CONTEXT, HEAD_SIZE), dtype, device)?,
                values: Tensor::zeros((CONTEXT, HEAD_SIZE), dtype, device)?,
            })
        };
        let angle = |at, pair| at as f32 / 1e4f32.powf(2.0 * pair as f32 / HEAD_SIZE as f32);
        let mask = |at, key| if key > at { f32::NEG_INFINITY } else { 0.0 };
        Ok(Self {
            embedding,
            layers: (0..LAYERS).map(layer).collect::<Result<_>>()?,
            head,
            cos: table(CONTEXT, HEAD_SIZE / 2, &|at, pair| angle(at, pair).cos())?,
            sin: table(CONTEXT, HEAD_SIZE / 2, &|at, pair| angle(at, pair).sin())?,
            masks: table(CONTEXT, CONTEXT, &mask)?,
            token: Tensor::zeros(1, DType::U32, device)?,
            position: Tensor::zeros(1, DType::U32, device)?,
        })
    }

    /// Call this before each step, since it uploads.
    pub fn set_inputs(&self, token: u32, position: u32) -> Result<()> {
        let device = self.token.device();
        self.token
            .slice_set(&Tensor::new(&[token], device)?, 0, 0)?;
        (self.position).slice_set(&Tensor::new(&[position], device)?, 0, 0)
    }

    /// The next token's logits. It attends over `length` positions, and masks those not yet reached.
    pub fn step(&self, length: usize) -> Result<Tensor> {
        let row = |table: &Tensor| table.index_select(&self.position, 0);
        let (cos, sin) = (row(&self.cos)?, row(&self.sin)?);
        let mask = row(&self.masks)?.narrow(1, 0, length)?;
        let slot = self.position.broadcast_as((1, HEAD_SIZE))?.contiguous()?;

        let mut x = self.embedding.index_select(&self.token, 0)?;
        for layer in &self.layers {
            let qkv = linear(&normalize(&x)?.mul(&layer.norms[0])?, &layer.qkv)?;
            let heads = qkv.reshape((HEADS + 2, HEAD_SIZE))?;
            let rotated = rope(&heads.narrow(0, 0, HEADS + 1)?, &cos, &sin)?;
            (layer.keys).scatter_set(&slot, &rotated.narrow(0, HEADS, 1)?, 0)?;
            (layer.values).scatter_set(&slot, &heads.narrow(0, HEADS + 1, 1)?, 0)?;

            let queries = (rotated.narrow(0, 0, HEADS)? / (HEAD_SIZE as f64).sqrt())?;
            let scores = linear(&queries, &layer.keys.narrow(0, 0, length)?)?;
            let attention = softmax(&scores.broadcast_add(&mask)?)?;
            let attended = attention.matmul(&layer.values.narrow(0, 0, length)?)?;
            x = (x + linear(&attended.reshape((1, WIDTH))?, &layer.output)?)?;

            let both = linear(&normalize(&x)?.mul(&layer.norms[1])?, &layer.gate_and_up)?;
            let halves = both.chunk(2, 1)?;
            x = (x + linear(&halves[0].silu()?.mul(&halves[1])?, &layer.down)?)?;
        }
        linear(&normalize(&x)?, &self.head)
    }
}

fn linear(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    x.matmul(&weight.t()?)
}

/// RMSNorm, without its weight.
fn normalize(x: &Tensor) -> Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 1e-5)?.sqrt()?)
}

fn rope(heads: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let halves = heads.chunk(2, 1)?;
    let first = (halves[0].broadcast_mul(cos)? - halves[1].broadcast_mul(sin)?)?;
    let second = (halves[0].broadcast_mul(sin)? + halves[1].broadcast_mul(cos)?)?;
    Tensor::cat(&[first, second], 1)
}

fn softmax(x: &Tensor) -> Result<Tensor> {
    let powers = x.broadcast_sub(&x.max_keepdim(D::Minus1)?)?.exp()?;
    powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)
}
