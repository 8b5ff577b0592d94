//! Which stored tensors make up a matrix or a vector, and the form that it has on the device.

use std::iter::repeat;
use std::ops::Range;

use crate::model::quant::Tensor;
use crate::model::quant::packing::Packing;

/// A tensor's name in safetensors and in GGUF, without its layer, and without `.weight` or `.bias`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Name(pub &'static str, pub &'static str);

impl Name {
    /// The two whole names, in `layer` or outside the layers.
    pub fn spelt(self, layer: Option<usize>, suffix: &str) -> [String; 2] {
        let Self(name, gguf) = self;
        match layer {
            Some(layer) => [
                format!("model.layers.{layer}.{name}.{suffix}"),
                format!("blk.{layer}.{gguf}.{suffix}"),
            ],
            None => [name, gguf].map(|it| format!("{it}.{suffix}")),
        }
    }
}

/// A tensor, its number of rows, and those that this rank holds.
pub(super) type Piece = (Name, usize, Range<usize>);

/// How the rows of several tensors make those of one.
#[derive(Clone, Copy)]
pub(super) enum Order {
    Stacked,
    /// Stacked, with the rows of each rope pair of the first two tensors side by side. In the
    /// tensors they are this far apart.
    Paired(usize),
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
    /// The name under which a GGUF file may store all the pieces as one tensor.
    pub(super) gguf_whole: Option<&'static str>,
}

/// A tensor that a checkpoint must have. A matrix is `[outputs, inputs]`.
pub(crate) struct Stored {
    pub name: String,
    pub gguf_name: String,
    /// Neighbours that have the same one may be stored together under it.
    pub gguf_whole: Option<String>,
    pub shape: Vec<usize>,
}

impl Joined {
    /// The tensors' names in safetensors, by which a checkpoint of either format knows them.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.stored(None).map(|it| it.name)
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
        if let (Order::Paired(distance), 0 | 1) = (self.order, piece) {
            let within = row % (2 * distance);
            row = row - within + within / 2 + within % 2 * distance;
        }
        (piece, self.pieces[piece].2.start + row)
    }

    pub(super) fn stored(&self, columns: Option<usize>) -> impl Iterator<Item = Stored> {
        self.pieces.iter().map(move |&(name, rows, _)| {
            let [name, gguf_name] = name.spelt(self.layer, self.suffix);
            let whole = |it| Name("", it).spelt(self.layer, self.suffix);
            Stored {
                name,
                gguf_name,
                gguf_whole: self.gguf_whole.map(whole).map(|[_, gguf]| gguf),
                shape: [rows].into_iter().chain(columns).collect(),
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

/// A bias or a norm's gain. It is f32 on the device.
pub(crate) struct Vector {
    pub joined: Joined,
    pub pitch: usize,
    /// What is added to each stored value, and what the sum is multiplied by.
    pub(super) offset: f32,
    pub(super) scale: f32,
}

impl Vector {
    /// With no `tensors`, as in a random model, it is all ones.
    pub fn values(&self, tensors: Option<Vec<Tensor<'_>>>) -> Vec<f32> {
        let tensors = tensors.map(|all| Vec::from_iter(all.into_iter().map(Tensor::to_f32)));
        let origins = (0..self.joined.rows()).map(|row| self.joined.origin(row));
        let stored = |(at, row): (usize, usize)| Some(tensors.as_ref()?[at][row] + self.offset);
        let values = origins.map(|it| stored(it).unwrap_or(1.0) * self.scale);
        values.chain(repeat(0.0)).take(self.pitch).collect()
    }
}
