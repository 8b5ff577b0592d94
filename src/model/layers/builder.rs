//! Makes the launches of one part of a step, for a number of rows. It alone knows of fusion, BLAS and
//! the ranks' collectives, which are in [`linear`] and [`products`].
//!
//! Between blocks, the residual is in one buffer, and what the next block reads in another.

mod linear;
mod products;
mod routing;

pub(super) use self::routing::Routes;
use super::launch::{Gemm, Launch, Operand, Scratch, Workspace};
use super::needs::{Linear, Needs};
use crate::model::kernels::{
    Arguments, Catalog, GROUP_ROWS, PAGE_TOKENS, Row, Sizes, Spec, Target,
};
use crate::model::quant::DType;

const WORD: usize = size_of::<f32>();

/// An operation whose weights and state have been declared.
pub(super) trait Emit: Send + Sync {
    /// Takes the normalised residual as far as [`input`](Self::input).
    fn emit(&self, builder: &mut Builder);

    /// In a round, takes its state past the rows that were accepted.
    fn emit_commit(&self, _builder: &mut Builder) {}

    /// What [`output`](Self::output) multiplies.
    fn input(&self, builder: &mut Builder) -> Operand;

    /// Does only as much as adds the rows to its state.
    fn emit_state(&self, builder: &mut Builder) {
        self.emit(builder);
    }

    /// The matrix whose product is added to the residual.
    fn output(&self) -> Linear;
}

/// How a block's product is added to the residual.
#[derive(Clone, Copy)]
pub(super) struct Addition {
    pub matrix: Linear,
    /// Of a norm of the product. May be null.
    pub post_gain: Operand,
    pub scale: f32,
    /// What the sum is multiplied by. May be null.
    pub residual_scale: Operand,
}

/// What all the parts of a plan have in common.
pub(crate) struct Resources {
    pub catalog: Catalog,
    pub scratch: Vec<Scratch>,
    /// The rows in a whole tile of prefill attention, and the most tiles in a step.
    pub tile_tokens: usize,
    pub most_tiles: usize,
    /// The most sequences in a step and the most chunks, if a kernel takes lists of those.
    pub most_runs: Option<[usize; 2]>,
    /// The scratch that holds the logits of the last step's sampled rows.
    pub logits: Operand,
}

/// What the rows of a step are.
#[derive(Clone, Copy)]
pub(super) enum Pass {
    /// Each is the last of its sequence, which has up to `context` tokens.
    Decode { context: usize },
    /// The same, but each of up to `batch` sequences goes on with rows of drafts.
    Verify { context: usize, batch: usize },
    /// Runs of consecutive positions, from up to `batch` sequences.
    Prefill { batch: usize },
}

impl Pass {
    pub fn is_prefill(self) -> bool {
        matches!(self, Self::Prefill { .. })
    }
}

/// Which of the large products go to BLAS.
#[derive(Clone, Copy)]
pub(super) enum ToBlas<'a> {
    None,
    All,
    /// Those that it made faster on this rank's card.
    Only(&'a [Gemm]),
}

pub(super) struct Builder<'a> {
    pub needs: &'a Needs,
    pub sizes: Sizes,
    pub target: Target,
    pub rows: usize,
    pub pass: Pass,
    pub resources: &'a mut Resources,
    pub launches: Vec<Launch>,
    pub to_blas: ToBlas<'a>,
    /// If the next block's input is not yet normalised, its sums of squares and their number.
    pub squares: Option<(Operand, usize)>,
    /// Those of the last router.
    pub routes: Routes,
    /// A product that waits for the block's own: its sums, their splits, and the gains of both.
    pub beside: Option<[Operand; 3]>,
    /// Whether a shared expert has made one more split of the sums of the block's own product.
    pub has_shared_split: bool,
}

impl Builder<'_> {
    pub fn launch(&mut self, spec: Spec, grid: [usize; 3], args: impl Arguments<Operand>) {
        let kernel = self.resources.catalog.plan(spec, grid);
        (self.launches).push(Launch::Kernel(kernel, args.into_list().to_vec()));
    }

    /// The type in which products read these rows.
    pub fn input_type(&self) -> DType {
        self.target.input(self.sizes, self.rows)
    }

    /// What the host asks of each row.
    pub fn requests(&self) -> Operand {
        match self.pass {
            Pass::Decode { .. } | Pass::Verify { .. } => Operand::DecodeRequests,
            Pass::Prefill { .. } => Operand::PrefillRequests,
        }
    }

    /// The description of each row, with its place in the caches of a `group` of layers.
    pub fn row_list(&mut self, group: usize) -> Operand {
        let bytes = |groups: usize| (groups * GROUP_ROWS + self.rows) * size_of::<Row>();
        let (all, end) = (bytes(self.needs.groups.len() - 1), bytes(group));
        let rows = self.buffer(self.workspace(), "rows", 0, all);
        match group {
            0 => rows,
            _ => self.view(rows, group * GROUP_ROWS * size_of::<Row>()..end),
        }
    }

    pub fn residual(&mut self) -> Operand {
        self.padded("residual", self.sizes.hidden_pitch, DType::F32)
    }

    /// What a block reads.
    pub fn normed(&mut self) -> Operand {
        self.padded("normed", self.sizes.hidden_pitch, self.input_type())
    }

    /// What it reads with gain number `index`, if it has several.
    pub fn normed_by(&mut self, index: usize) -> Operand {
        let pitch = self.sizes.hidden_pitch;
        let bytes = self.rows * pitch * self.input_type().bytes();
        let all = self.buffer(self.workspace(), "normed", pitch, (index + 1) * bytes);
        self.view(all, index * bytes..(index + 1) * bytes)
    }

    /// The rows in a whole tile of prefill attention, and how many tiles a step of up to `batch`
    /// sequences can have. All layers take the tiles of the first, whose blocks take so many `tokens`.
    pub fn tiles(&mut self, tokens: usize, batch: usize) -> (usize, usize) {
        let resources = &mut *self.resources;
        if resources.tile_tokens == 1 {
            resources.tile_tokens = tokens;
        }
        // Each sequence can leave one tile short.
        let tiles = self.rows.min(self.rows / resources.tile_tokens + batch);
        resources.most_tiles = resources.most_tiles.max(tiles);
        (resources.tile_tokens, tiles)
    }

    /// How many sequences a step can have, of a `batch`, and how many parts of pages.
    pub fn runs_and_chunks(&mut self, batch: usize) -> [usize; 2] {
        let most = [batch, self.rows / PAGE_TOKENS + 2 * batch].map(|it| it.min(self.rows));
        self.resources.most_runs = self.resources.most_runs.max(Some(most));
        most
    }

    /// Each row's cosines and sines.
    pub fn rope(&mut self) -> Operand {
        self.words("rope", 2 * self.sizes.rope_pairs)
    }

    /// Rows of `pitch` elements, whose padding stays zero.
    pub fn padded(&mut self, label: &'static str, pitch: usize, dtype: DType) -> Operand {
        let bytes = self.rows * pitch * dtype.bytes();
        self.buffer(self.workspace(), label, pitch, bytes)
    }

    /// At least so many 32-bit words for each row.
    pub fn words(&mut self, label: &'static str, per_row: usize) -> Operand {
        self.buffer(self.workspace(), label, 0, self.rows * per_row.max(1) * 4)
    }

    /// The same, for steps of all sizes.
    pub fn shared_words(&mut self, label: &'static str, per_row: usize) -> Operand {
        self.buffer(Workspace::Shared, label, 0, self.rows * per_row * 4)
    }

    /// So many words for each of a `batch` of sequences, which last from step to step.
    pub fn slot_words(&mut self, label: &'static str, batch: usize, per_slot: usize) -> Operand {
        self.buffer(Workspace::Shared, label, 0, batch * per_slot * 4)
    }

    fn workspace(&self) -> Workspace {
        match self.pass {
            Pass::Decode { .. } | Pass::Verify { .. } => Workspace::Decode { rows: self.rows },
            Pass::Prefill { .. } => Workspace::Prefill,
        }
    }

    fn buffer(&mut self, owner: Workspace, name: &'static str, row: usize, len: usize) -> Operand {
        let scratch = &mut self.resources.scratch;
        for (index, entry) in scratch.iter_mut().enumerate() {
            if let Scratch::Buffer {
                workspace,
                label,
                pitch,
                bytes,
            } = entry
                && (*workspace, *pitch, *label) == (owner, row, name)
            {
                *bytes = len.max(*bytes);
                return Operand::Scratch(index);
            }
        }
        scratch.push(Scratch::Buffer {
            workspace: owner,
            label: name,
            pitch: row,
            bytes: len,
        });
        Operand::Scratch(scratch.len() - 1)
    }

    fn view(&mut self, of: Operand, bytes: std::ops::Range<usize>) -> Operand {
        let Operand::Scratch(of) = of else {
            unreachable!("only scratch has views");
        };
        let (view, scratch) = (Scratch::View(of, bytes), &mut self.resources.scratch);
        let index = scratch.iter().take_while(|it| **it != view).count();
        if index == scratch.len() {
            scratch.push(view);
        }
        Operand::Scratch(index)
    }
}
