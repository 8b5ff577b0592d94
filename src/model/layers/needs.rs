//! Collects what a model's operations need on one rank: weights, ropes and state.

use std::collections::BTreeMap;
use std::ops::Range;

use super::launch::Operand;
use super::weights::{Joined, Matrix, Name, Order, Piece, Vector};
use crate::model::kernels::choose::Router;
use crate::model::kernels::{MOST_GROUPS, Sizes};
use crate::model::quant::DType;
use crate::model::quant::blocks::BlockType;
use crate::model::quant::packing::{Layout, Packing};

/// How a model's weights are stored, and are to be held.
#[derive(Clone, Debug, Default)]
pub(crate) struct Storage {
    /// `None` in a quantised model.
    pub weight_type: Option<DType>,
    /// The type of each tensor that is stored quantised.
    pub blocks: BTreeMap<String, BlockType>,
    /// What the others are quantised to as they load.
    pub quantize_to: Option<BlockType>,
    /// Whether the rows of each rope pair are side by side, and not half a head apart.
    pub pairs_are_adjacent: bool,
    pub is_gguf: bool,
}

/// The layers whose state is of one kind, and shares page tables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Group {
    /// How many of a sequence's last positions they attend to, unless that is all.
    pub window: Option<usize>,
    /// What a token takes in all of them together.
    pub token_bytes: usize,
}

/// A matrix, as a product needs to know it.
#[derive(Clone, Copy)]
pub(super) struct Linear {
    pub weights: Operand,
    /// May be null.
    pub bias: Operand,
    pub shape: [usize; 2],
    pub packing: Option<Packing>,
    /// If there is a matrix of that shape for each expert.
    pub routing: Option<Routing>,
}

#[derive(Clone, Copy)]
pub(super) struct Routing {
    pub router: Router,
    /// What each expert's weight is multiplied by. May be null.
    pub scales: Operand,
    pub is_down: bool,
}

impl Linear {
    /// How many of its matrices a row is multiplied by.
    pub fn choices(&self) -> usize {
        self.routing.map_or(1, |it| it.router.chosen)
    }
}

/// Why a model cannot be split over the ranks.
pub(super) type Obstacle = String;

pub(crate) struct Needs {
    pub sizes: Sizes,
    pub rank: usize,
    pub ranks: usize,
    pub matrices: Vec<Matrix>,
    pub vectors: Vec<Vector>,
    /// The frequencies of each rope.
    pub ropes: Vec<Vec<f32>>,
    /// For each KV cache, its group and the bytes of a token.
    pub caches: Vec<(usize, usize)>,
    pub groups: Vec<Group>,
    /// What a sequence's recurrent state takes in all layers together.
    pub slot_bytes: usize,
    /// Whether it drafts for another model. It then has that one's groups, and their pages.
    pub is_draft: bool,
    pub(super) storage: Storage,
    /// What is added to the stored gains of norms.
    pub(super) gain_offset: f32,
    /// The layer that is being declared.
    pub(super) layer: Option<usize>,
}

impl Needs {
    pub(super) fn new(sizes: Sizes, storage: Storage, rank: usize, ranks: usize) -> Self {
        Self {
            sizes,
            rank,
            ranks,
            matrices: Vec::new(),
            vectors: Vec::new(),
            ropes: Vec::new(),
            caches: Vec::new(),
            groups: Vec::new(),
            slot_bytes: 0,
            is_draft: false,
            storage,
            gain_offset: 0.0,
            layer: None,
        }
    }

    /// This rank's part of `count` things. With fewer of those than ranks, neighbours have the same.
    pub(super) fn part_of(&self, count: usize) -> Range<usize> {
        self.rank * count / self.ranks..((self.rank + 1) * count).div_ceil(self.ranks)
    }

    pub(super) fn join(&self, pieces: impl Into<Vec<Piece>>, order: Order) -> Joined {
        Joined {
            layer: self.layer,
            pieces: pieces.into(),
            order,
            suffix: "weight",
            row_shape: &[],
            gguf_whole: |_| None,
            stacking: None,
        }
    }

    /// A matrix that reads the normalised residual, and makes `outputs` with their padding.
    pub(super) fn input_matrix(&mut self, joined: Joined, outputs: usize, bias: bool) -> Linear {
        let hidden = self.sizes.hidden;
        let shape = [outputs, self.sizes.hidden_pitch];
        self.matrix(joined, shape, 0..hidden, hidden, bias.then_some(1.0))
    }

    /// A matrix whose product is added to the residual. A rank has some of its `columns`.
    pub(super) fn output_matrix(
        &mut self,
        name: Name,
        columns: usize,
        bias: bool,
    ) -> Result<Linear, Obstacle> {
        let hidden = self.sizes.hidden;
        let joined = self.join([(name, hidden, 0..hidden)], Order::Stacked);
        let block = self.block_len(&joined);
        if !columns.is_multiple_of(self.ranks * block) {
            return Err(format!(
                "the {columns} columns of {} do not divide into whole quantised blocks of {block}",
                name.1
            ));
        }
        let held = self.part_of(columns);
        let shape = [self.sizes.hidden_pitch, self.sizes.pitch(held.len())];
        Ok(self.matrix(joined, shape, held, columns, bias.then_some(1.0)))
    }

    /// The columns that a tensor stores together. FP8 can be cut anywhere.
    pub(super) fn block_len(&self, joined: &Joined) -> usize {
        let stored = self.stored_type(joined).filter(|it| *it != BlockType::FP8);
        stored.map_or(1, BlockType::block_len)
    }

    /// What slices of `columns` that need not be equal are made of: whole blocks, if each rank gets one.
    pub(super) fn slice_unit(&self, joined: &Joined, columns: usize) -> usize {
        let suits = |len: &usize| columns.is_multiple_of(*len) && columns / len >= self.ranks;
        let whole = self.stored_type(joined).map(BlockType::block_len);
        whole.filter(suits).unwrap_or(self.block_len(joined))
    }

    fn stored_type(&self, joined: &Joined) -> Option<BlockType> {
        (joined.names()).find_map(|it| self.storage.blocks.get(&it).copied())
    }

    /// Declares a matrix that `kind` suits better than what the others are quantised to as they load.
    pub(super) fn quantizing_to(
        &mut self,
        kind: Option<BlockType>,
        declare: impl FnOnce(&mut Self) -> Linear,
    ) -> Linear {
        let usual = std::mem::replace(&mut self.storage.quantize_to, kind);
        let matrix = declare(self);
        self.storage.quantize_to = usual;
        matrix
    }

    /// It has a bias if there is a `bias_scale`.
    pub(super) fn matrix(
        &mut self,
        joined: Joined,
        shape @ [outputs, _]: [usize; 2],
        columns: Range<usize>,
        stored_columns: usize,
        bias_scale: Option<f32>,
    ) -> Linear {
        let storage = &self.storage;
        // A span has one scale of FP8, so a slice that begins inside a block becomes f16.
        let is_whole = |kind: &BlockType| columns.start.is_multiple_of(kind.block_len());
        let stored = |name| storage.blocks.get(&name).copied().filter(is_whole);
        let layout = |name| stored(name).or(storage.quantize_to);
        let layouts = joined.names().map(layout);
        let layouts = layouts.map(|it| it.map_or(Layout::F16, Layout::Blocks));
        let runs = Vec::from_iter(layouts.zip(joined.pieces.iter().map(|it| it.2.len())));
        let packing = self.sizes.is_packed.then(|| match joined.order {
            Order::Alternating => Packing::alternating([runs[0].0, runs[1].0], outputs),
            _ => Packing::stacked(&runs),
        });
        let bias = joined.clone().with_suffix("bias");
        let linear = Linear {
            weights: Operand::Matrix(self.matrices.len()),
            bias: bias_scale.map_or(Operand::Null, |it| self.vector(bias, outputs, 0.0, it)),
            shape,
            packing,
            routing: None,
        };
        self.matrices.push(Matrix {
            joined,
            columns,
            stored_columns,
            shape,
            packing,
        });
        linear
    }

    /// The gain of a norm of the residual's width.
    pub(super) fn gain(&self, name: Name) -> Joined {
        let hidden = self.sizes.hidden;
        self.join([(name, hidden, 0..hidden)], Order::Stacked)
    }

    /// Such a gain, times `scale`.
    pub(super) fn norm(&mut self, name: Name, scale: f32) -> Operand {
        self.norms([(self.gain(name), scale)])
    }

    /// Several, one after the other.
    pub(super) fn norms(&mut self, gains: impl Into<Vec<(Joined, f32)>>) -> Operand {
        self.vectors_of(gains.into(), self.sizes.hidden_pitch, self.gain_offset)
    }

    pub(super) fn vector(
        &mut self,
        joined: Joined,
        pitch: usize,
        offset: f32,
        scale: f32,
    ) -> Operand {
        self.vectors_of(vec![(joined, scale)], pitch, offset)
    }

    fn vectors_of(&mut self, parts: Vec<(Joined, f32)>, pitch: usize, offset: f32) -> Operand {
        self.vectors.push(Vector {
            parts,
            pitch,
            offset,
            adjustment: None,
        });
        Operand::Vector(self.vectors.len() - 1)
    }

    /// Has each value of a `vector` replaced as it loads, given its position.
    pub(super) fn adjust(
        &mut self,
        vector: Operand,
        with: impl Fn(usize, f32) -> f32 + Send + Sync + 'static,
    ) {
        if let Operand::Vector(index) = vector {
            self.vectors[index].adjustment = Some(Box::new(with));
        }
    }

    /// How many gains there are in what [`norms`](Self::norms) returned.
    pub(super) fn parts_of(&self, gains: Operand) -> usize {
        let Operand::Vector(index) = gains else {
            unreachable!("gains are vectors");
        };
        self.vectors[index].parts.len()
    }

    /// Returns where this rope starts among a row's cosines and sines.
    pub(super) fn rope(&mut self, frequencies: Vec<f32>) -> usize {
        let earlier = self.ropes.iter().take_while(|it| **it != frequencies);
        let first_pair = earlier.map(Vec::len).sum();
        if first_pair == self.sizes.rope_pairs {
            self.sizes.rope_pairs += frequencies.len();
            self.ropes.push(frequencies);
        }
        first_pair
    }

    /// Recurrent state for this layer. Returns where it begins in a slot.
    pub(super) fn slot(&mut self, bytes: usize) -> usize {
        self.slot_bytes += bytes;
        self.slot_bytes - bytes
    }

    /// Pages of keys and values for this layer. Returns them and their group.
    pub(super) fn cache(&mut self, window: Option<usize>, token_bytes: usize) -> (Operand, usize) {
        let reach = |window: Option<usize>| window.unwrap_or(usize::MAX);
        let suits = |it: &Group| match self.is_draft {
            true => reach(it.window) >= reach(window),
            false => it.window == window,
        };
        let suitable = self.groups.iter().enumerate().filter(|it| suits(it.1));
        let narrowest = suitable.min_by_key(|it| reach(it.1.window));
        let group = narrowest.map_or(self.groups.len(), |it| it.0);
        assert!(group < MOST_GROUPS, "no family has so many windows");
        match self.groups.get_mut(group) {
            Some(group) => group.token_bytes += token_bytes,
            None => self.groups.push(Group {
                window,
                token_bytes,
            }),
        }
        self.caches.push((group, token_bytes));
        (Operand::Cache(self.caches.len() - 1), group)
    }
}
