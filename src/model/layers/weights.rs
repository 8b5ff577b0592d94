//! Which stored tensors make up a matrix or a vector, and the form that it has on the device.

use std::iter::repeat;
use std::ops::Range;

use crate::model::quant::packing::Packing;

pub(super) const GGUF_ROUTER: &str = "ffn_gate_inp";

/// A tensor's name in safetensors and in GGUF, without its layer, and without `.weight` or `.bias`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Name(pub &'static str, pub &'static str);

impl Name {
    /// The two whole names, in `layer` or outside the layers.
    pub fn spelt(self, layer: Option<usize>, suffix: &str) -> [String; 2] {
        let Self(name, gguf) = self;
        let dot = if suffix.is_empty() { "" } else { "." };
        match layer {
            Some(layer) => [
                format!("model.layers.{layer}.{name}{dot}{suffix}"),
                format!("blk.{layer}.{gguf}{dot}{suffix}"),
            ],
            None => [name, gguf].map(|it| format!("{it}{dot}{suffix}")),
        }
    }
}

/// A tensor, its number of rows, and those that this rank holds.
pub(super) type Piece = (Name, usize, Range<usize>);

/// How the rows of several tensors make those of one.
#[derive(Clone, Copy)]
pub(super) enum Order {
    Stacked,
    /// Stacked, with the rows of each rope pair of the first two tensors side by side.
    Paired {
        /// How far apart they are in the tensors. A head's pairs are its first rows.
        distance: usize,
        /// The rows of a head in each tensor.
        head_rows: [usize; 2],
    },
    /// Two tensors take turns.
    Alternating,
}

/// Rows that are put together from stored tensors.
#[derive(Clone)]
pub(crate) struct Joined {
    pub(super) layer: Option<usize>,
    pub(super) pieces: Vec<Piece>,
    pub(super) order: Order,
    pub(super) suffix: &'static str,
    /// In a vector, that of a stored row. Most have one value.
    pub(super) row_shape: &'static [usize],
    /// The name under which a GGUF file may store a tensor together with its neighbours.
    pub(super) gguf_whole: fn(Name) -> Option<&'static str>,
    pub(super) stacking: Option<Stacking>,
}

/// Says that there are such rows for each expert.
#[derive(Clone, Copy)]
pub(super) struct Stacking {
    pub experts: usize,
    /// The name under which a file may store both pieces as one tensor.
    pub pair: Option<Name>,
    pub is_interleaved: bool,
}

/// A tensor that a checkpoint must have. A matrix is `[outputs, inputs]`.
pub(crate) struct Stored {
    pub name: String,
    pub gguf_name: String,
    /// Neighbours that have the same one may be stored together under it.
    pub gguf_whole: Option<String>,
    /// With experts, that of one.
    pub shape: Vec<usize>,
    pub experts: Option<StoredExperts>,
}

/// The forms in which a file may hold a tensor for each expert.
pub(crate) struct StoredExperts {
    pub count: usize,
    /// The names in both formats of a tensor that has this one and another, and which of them it is.
    pub pair: Option<([String; 2], usize)>,
    /// Whether safetensors have the two by turns, and an unquantised matrix transposed.
    pub is_interleaved: bool,
}

impl Stored {
    /// Its name in safetensors that have a tensor for each expert.
    pub fn name_for(&self, expert: usize) -> Option<String> {
        let (layer, rest) = self.name.split_once(".experts.")?;
        Some(format!("{layer}.experts.{expert}.{rest}"))
    }

    /// Whether it is a matrix whose type the others should share. GGUF keeps routers in f32.
    pub fn is_typical(&self) -> bool {
        self.shape.len() == 2 && !self.gguf_name.contains(GGUF_ROUTER)
    }
}

impl Joined {
    /// The tensors' names in safetensors, by which a checkpoint of either format knows them.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.stored(None).map(|it| it.name)
    }

    pub(super) fn with_suffix(self, suffix: &'static str) -> Self {
        Self { suffix, ..self }
    }

    /// How many times over it is there.
    pub fn experts(&self) -> usize {
        self.stacking.map_or(1, |it| it.experts)
    }

    pub fn has_experts(&self) -> bool {
        self.stacking.is_some()
    }

    pub fn rows(&self) -> usize {
        self.pieces.iter().map(|(.., held)| held.len()).sum()
    }

    /// For a row, the position of its tensor and its row there.
    pub fn origin(&self, mut row: usize) -> (usize, usize) {
        let mut piece = 0;
        if let Order::Alternating = self.order {
            (piece, row) = (row % 2, row / 2);
        }
        while let Some(rest) = row.checked_sub(self.pieces[piece].2.len()) {
            (piece, row) = (piece + 1, rest);
        }
        if let (
            Order::Paired {
                distance,
                head_rows,
            },
            0 | 1,
        ) = (self.order, piece)
            && let within = row % head_rows[piece]
            && within < 2 * distance
        {
            row = row - within + within / 2 + within % 2 * distance;
        }
        (piece, self.pieces[piece].2.start + row)
    }

    pub(super) fn stored(&self, columns: Option<usize>) -> impl Iterator<Item = Stored> {
        self.pieces
            .iter()
            .enumerate()
            .map(move |(piece, &(name, rows, _))| {
                let whole = |it| Name("", it).spelt(self.layer, self.suffix);
                let gguf_whole = (self.gguf_whole)(name).map(whole).map(|[_, gguf]| gguf);
                let [name, gguf_name] = name.spelt(self.layer, self.suffix);
                Stored {
                    name,
                    gguf_name,
                    gguf_whole,
                    shape: [&[rows], self.row_shape, columns.as_slice()].concat(),
                    experts: self.stacking.map(|it| StoredExperts {
                        count: it.experts,
                        pair: (it.pair).map(|it| (it.spelt(self.layer, self.suffix), piece)),
                        is_interleaved: it.is_interleaved,
                    }),
                }
            })
    }
}

pub(crate) struct Matrix {
    pub joined: Joined,
    /// Those of the tensors' `stored_columns` that this rank has.
    pub columns: Range<usize>,
    pub stored_columns: usize,
    /// Its outputs and columns, with their padding.
    pub shape: [usize; 2],
    /// `None` in a model that has no quantised matrix.
    pub packing: Option<Packing>,
}

/// Biases or norms' gains, each padded to the pitch. They are f32 on the device.
pub(crate) struct Vector {
    /// Each with what it is multiplied by.
    pub parts: Vec<(Joined, f32)>,
    pub pitch: usize,
    /// What is added to each stored value before that.
    pub(super) offset: f32,
    /// What is done to each after that, given its position.
    pub(super) adjustment: Option<Box<dyn Fn(usize, f32) -> f32 + Send + Sync>>,
}

impl Vector {
    /// One part, or one expert's share of it. A random model has no `tensors`: its gains are ones,
    /// and its biases zeros.
    pub fn values(
        &self,
        (joined, scale): &(Joined, f32),
        tensors: Option<Vec<Vec<f32>>>,
    ) -> Vec<f32> {
        let width: usize = joined.row_shape.iter().product();
        let origins = (0..joined.rows()).map(|row| joined.origin(row));
        let origins =
            origins.flat_map(|(at, row)| (0..width).map(move |it| (at, row * width + it)));
        let stored = |(at, row): (usize, usize)| Some(tensors.as_ref()?[at][row] + self.offset);
        let values =
            origins.map(|it| stored(it).unwrap_or(f32::from(joined.suffix != "bias")) * scale);
        let adjusted = |(at, value)| self.adjustment.as_ref().map_or(value, |it| it(at, value));
        let values = values.enumerate().map(adjusted);
        values.chain(repeat(0.0)).take(self.pitch).collect()
    }
}
