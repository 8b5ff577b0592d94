//! A KV cache that a graph can use: its memory never moves, and its position is on the device.

use std::ops::Range;

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use hipgraph::Ladder;

/// The sizes of a [`KvCache`], apart from its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    /// The model's attention layers.
    pub layers: usize,
    /// The sequences, which are all at the same position.
    pub batch: usize,
    /// The key and value heads of a layer.
    pub kv_heads: usize,
    /// The elements of one head.
    pub head_size: usize,
}

/// Keys and values in tensors of fixed size, which are written in place.
///
/// Before each step call [`seek`](Self::seek), and inside it [`view`](Self::view). Attention reads
/// as many positions as the bucket has, and a mask hides those that are still to come. So a new
/// sequence needs no clearing: seek to 0.
#[derive(Debug)]
pub struct KvCache {
    /// Keys and values, each `(batch, kv_heads, capacity, head_size)`.
    layers: Vec<(Tensor, Tensor)>,
    shape: KvShape,
    buckets: Ladder,
    /// 0, 1, 2 and so on, up to the capacity.
    columns: Tensor,
    /// Starts with the positions of the next step's tokens.
    positions: Tensor,
    /// The mask's two values: 0 and minus infinity.
    visible: Tensor,
    hidden: Tensor,
    /// How many tokens the next step has.
    tokens: usize,
    /// How many positions it attends over, which is its bucket.
    context: usize,
}

impl KvCache {
    /// An empty cache at position 0. Its capacity is the top of `buckets`.
    ///
    /// # Errors
    /// If a size is 0 or too large, or the device is full.
    pub fn new(shape: KvShape, buckets: Ladder, dtype: DType, device: &Device) -> Result<Self> {
        let capacity = buckets.rungs().last().unwrap_or(0);
        let dims = [
            shape.batch,
            shape.kv_heads,
            capacity as usize,
            shape.head_size,
        ];
        if shape.layers == 0 || dims.contains(&0) {
            bail!("a KV cache needs every size above 0, and got {shape:?} for {capacity} tokens");
        }
        // candle's kernels count elements in 32 bits.
        let elements = dims.into_iter().try_fold(1, usize::checked_mul);
        if elements.is_none_or(|elements| elements > u32::MAX as usize) {
            bail!("a layer's keys of shape {dims:?} pass 2^32 elements; use a smaller KV cache");
        }
        let zeros = || Tensor::zeros(&dims, dtype, device);
        let layers = (0..shape.layers).map(|_| Ok((zeros()?, zeros()?)));
        let mut cache = Self {
            layers: layers.collect::<Result<_>>()?,
            shape,
            buckets,
            columns: Tensor::arange(0, capacity, device)?,
            positions: Tensor::zeros(capacity as usize, DType::U32, device)?,
            visible: Tensor::zeros((), dtype, device)?,
            hidden: Tensor::new(f32::NEG_INFINITY, device)?.to_dtype(dtype)?,
            tokens: 0,
            context: 0,
        };
        cache.seek(0..1)?;
        Ok(cache)
    }

    /// Sets the positions of the next step's tokens, and returns the step's bucket. Call it outside
    /// the step. Steps with different numbers of tokens need that number in their bucket too.
    ///
    /// # Errors
    /// If `positions` is empty or ends past the capacity.
    pub fn seek(&mut self, positions: Range<usize>) -> Result<u32> {
        let capacity = self.columns.elem_count();
        if positions.is_empty() || positions.end > capacity {
            bail!("cannot seek to {positions:?}: use one or more positions within 0..{capacity}");
        }
        let bucket = (self.buckets.round_up(positions.end as u32)).map_err(Error::wrap)?;
        let values = self.columns.narrow(0, positions.start, positions.len())?;
        self.positions.slice_set(&values, 0, 0)?;
        (self.tokens, self.context) = (positions.len(), bucket as usize);
        Ok(bucket)
    }

    /// The cache as one step sees it. Call it inside the step, once, and share it among the layers.
    ///
    /// # Errors
    /// If the device is full.
    pub fn view(&self) -> Result<KvView<'_>> {
        let (tokens, context) = (self.tokens, self.context);
        let positions = self.positions.narrow(0, 0, tokens)?;
        let rows = positions.unsqueeze(1)?;
        let mask = (self.columns.narrow(0, 0, context)?.broadcast_le(&rows)?).where_cond(
            &self.visible.broadcast_as((tokens, context))?,
            &self.hidden.broadcast_as((tokens, context))?,
        )?;
        let shape = &self.shape;
        let slots = rows.broadcast_as((shape.batch, shape.kv_heads, tokens, shape.head_size))?;
        Ok(KvView {
            cache: self,
            positions,
            mask,
            slots: slots.contiguous()?,
        })
    }
}

/// What one step needs of a [`KvCache`], all computed on the device from its position.
#[derive(Debug)]
pub struct KvView<'a> {
    cache: &'a KvCache,
    positions: Tensor,
    mask: Tensor,
    /// The position that each element of a new key or value goes to.
    slots: Tensor,
}

impl KvView<'_> {
    /// The position of each token, as `u32`. Pick rows of a rotary table with `index_select`.
    pub fn positions(&self) -> &Tensor {
        &self.positions
    }

    /// The causal mask to add to attention scores, of shape `(tokens, bucket)`.
    pub fn mask(&self) -> &Tensor {
        &self.mask
    }

    /// Stores a layer's new keys and values, each `(batch, kv_heads, tokens, head_size)`. Returns
    /// views of all that it holds, each `(batch, kv_heads, bucket, head_size)`.
    ///
    /// # Errors
    /// If there is no such layer, or a shape or type differs from the cache's.
    pub fn append(&self, layer: usize, keys: &Tensor, values: &Tensor) -> Result<(Tensor, Tensor)> {
        let layers = &self.cache.layers;
        let Some((all_keys, all_values)) = layers.get(layer) else {
            bail!("no layer {layer} in a KV cache of {} layers", layers.len());
        };
        let store = |all: &Tensor, new: &Tensor| {
            all.scatter_set(&self.slots, &new.contiguous()?, 2)?;
            all.narrow(2, 0, self.cache.context)
        };
        Ok((store(all_keys, keys)?, store(all_values, values)?))
    }
}
