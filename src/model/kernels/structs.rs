//! The structs and numbers that the host and the kernels agree on. Their C is made from this file.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::model::quant::DType;
use crate::model::quant::blocks::{Coding, Scaling};
use crate::model::quant::grids::SMALL_GRID_START;
use crate::model::quant::packing::SPAN;

/// The tokens in a page of the KV cache.
pub(crate) const PAGE_TOKENS: usize = 32;
/// The most drafts that a round checks for a sequence. Two queued rounds then span a page at most.
pub(crate) const MOST_DRAFTS: usize = PAGE_TOKENS / 2 - 1;
/// In place of a slot, a position, a row or a token.
pub(crate) const NONE: u32 = u32::MAX;
/// The most groups of layers that have page tables of their own: one with a window, and one without.
pub(crate) const MOST_GROUPS: usize = 2;
/// How far apart the groups' [`Row`]s are, which is the most rows in a step.
pub(crate) const GROUP_ROWS: usize = 4096;
/// In place of a [`Scaling`], for the f16 weights of a quantised model.
pub(super) const UNSCALED: usize = Scaling::NestedOdd as usize + 1;

/// A kind of matrix unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unit {
    /// NVIDIA's, from sm_80.
    Mma = 1,
    /// CDNA's, from CDNA 2.
    Mfma,
    /// RDNA 3's.
    Wmma3,
    /// RDNA 4's.
    Wmma4,
}

/// What the token that `pick` chooses for a row is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Picking {
    /// Its sequence's next.
    Next,
    /// One that stands if `accept` keeps the drafts before it.
    Verdict,
    /// Its sequence's next draft.
    Draft,
    /// The one that the host has put in its choice, for its log-probability: the next of a prompt.
    Given,
}

/// Declares structs for Rust, and `STRUCTS`, which describes them for C.
macro_rules! device_structs {
    ($($(#[$doc:meta])* $name:ident, aligned to $align:literal {
        $($(#[$field_doc:meta])* $field:ident: $kind:ty,)+
    })+) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable, Serialize, Deserialize)]
            #[repr(C)]
            pub(crate) struct $name {
                $($(#[$field_doc])* pub $field: $kind,)+
            }
        )+

        /// Each struct's name, alignment, size and fields.
        const STRUCTS: &[(&str, usize, usize, &[(&str, &str)])] = &[$((
            stringify!($name),
            $align,
            size_of::<$name>(),
            &[$((stringify!($kind), stringify!($field))),+],
        )),+];
    };
}

/// A page for each group of layers.
type Pages = [u32; MOST_GROUPS];

device_structs! {
    /// What the host asks of one row of a step.
    RowRequest, aligned to 4 {
        slot: u32,
        /// [`NONE`] in a decode row, which takes its position and token from the [`Sequence`].
        position: u32,
        /// How far a decode row is past that position. All but a sequence's first have drafts.
        ahead: u32,
        /// In a decode row, the entry of the page tables that `pages` belong in.
        token: u32,
        /// Those that hold this position or, in a decode row, the furthest that it may reach.
        pages: Pages,
        /// [`NONE`], or a slot past the batch's that gets a copy of the recurrent state as it is after
        /// this row, if the row ends a page and is accepted. Only the device knows that of a decode row.
        snapshot: u32,
    }

    /// One row of a step. Live rows come first. Only `embed` and `gather` write rows and page
    /// tables. They overlap nothing, so the other kernels may read both before they wait.
    Row, aligned to 16 {
        /// The sequence, and its page table.
        slot: u32,
        /// The position + 1, or 0 in a pad row.
        length: u32,
        /// Of its key and value in the KV cache: page × [`PAGE_TOKENS`] + offset.
        place: u32,
        /// Positions below this were written by earlier steps.
        settled: u32,
    }

    /// Consecutive rows of one sequence, which a kernel takes together. A pad tile has none.
    Tile, aligned to 8 {
        first: u32,
        count: u32,
    }

    /// A row's choice of an expert.
    Member, aligned to 8 {
        row: u16,
        /// Its rank among the row's choices × the step's rows + the row.
        choice: u16,
        weight: f32,
    }

    /// Members of one expert, which a block multiplies together. A pad tile has none.
    ExpertTile, aligned to 8 {
        expert: u16,
        count: u16,
        first: u32,
    }

    /// How many layers with experts have decoded, and how many different experts they read in all.
    ExpertReads, aligned to 8 {
        layers: u64,
        experts: u64,
    }

    /// What the device knows of a sequence. `pick` or `accept` advances it, so the host need not.
    Sequence, aligned to 8 {
        token: u32,
        position: u32,
        /// The position of its first row in the last step that chose for it. So that step yielded
        /// `position - start` tokens.
        start: u32,
        /// How many drafts a model has made for the next step so far.
        drafted: u32,
        seed: u64,
        /// 0 is greedy.
        temperature: f32,
        top_p: f32,
        /// 0 keeps all.
        top_k: u32,
        /// The last rank key that min-p keeps.
        min_p_key: u32,
        repetition_penalty: f32,
        presence_penalty: f32,
        frequency_penalty: f32,
        /// How many of the likeliest tokens to list. At most the vocabulary's size.
        top_logprobs: u32,
        /// Whether its logits get biases.
        is_biased: u32,
        /// Whether it has a grammar, so that the host sends a mask for each token. It keeps no drafts.
        is_masked: u32,
    }

    /// Which tokens a row may choose: those whose rank key, from the `best` logit, is at most `key`.
    Cutoff, aligned to 4 {
        best: f32,
        key: u32,
    }

    /// The token chosen for a row, or one of its likeliest.
    Choice, aligned to 4 {
        token: u32,
        logprob: f32,
    }
}

impl RowRequest {
    pub const PAD: Self = Self::decode(NONE, 0, [0; _]);

    /// The token that the device last chose for `slot`.
    pub const fn decode(slot: u32, entry: u32, pages: Pages) -> Self {
        Self {
            slot,
            position: NONE,
            ahead: 0,
            token: entry,
            pages,
            snapshot: NONE,
        }
    }
}

impl Row {
    /// Those before the pad rows.
    pub(super) fn live(rows: &[Self]) -> &[Self] {
        &rows[..rows.partition_point(|row| row.length > 0)]
    }
}

impl ExpertReads {
    pub(super) fn add_layer(&mut self, experts: usize) {
        self.layers += 1;
        self.experts += experts as u64;
    }
}

impl Sequence {
    /// Takes in the tokens that the rows from position `start` on have `yielded`, of which `token` is
    /// the last.
    pub(super) fn advance(&mut self, start: u32, yielded: u32, token: u32) {
        (self.token, self.position, self.start, self.drafted) = (token, start + yielded, start, 0);
    }

    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
    }
}

/// The text of `structs.hip`.
pub(super) fn header() -> String {
    let mut text = format!("#define NONE {NONE}u\ntypedef u32 Pages[{MOST_GROUPS}];\n");
    for (name, value) in [
        ("PAGE", PAGE_TOKENS),
        ("GROUP_ROWS", GROUP_ROWS),
        ("BF16", DType::Bf16 as usize),
        ("F16", DType::F16 as usize),
        ("F32", DType::F32 as usize),
        ("MMA", Unit::Mma as usize),
        ("MFMA", Unit::Mfma as usize),
        ("WMMA3", Unit::Wmma3 as usize),
        ("WMMA4", Unit::Wmma4 as usize),
        ("NEXT", Picking::Next as usize),
        ("DRAFT", Picking::Draft as usize),
        ("GIVEN", Picking::Given as usize),
        ("STRIP_SPAN", SPAN),
        ("SCALE", Scaling::Scale as usize),
        ("SCALE_AND_OFFSET", Scaling::ScaleAndOffset as usize),
        ("NESTED", Scaling::Nested as usize),
        ("NESTED_HALVES", Scaling::NestedHalves as usize),
        ("NESTED_NIBBLES", Scaling::NestedNibbles as usize),
        ("NESTED_SIGNED", Scaling::NestedSigned as usize),
        ("NESTED_ODD", Scaling::NestedOdd as usize),
        ("POWER_OF_TWO", Scaling::PowerOfTwo as usize),
        ("WIDE", Scaling::Wide as usize),
        ("FLOAT4", Coding::Float4 as usize),
        ("FLOAT8", Coding::Float8 as usize),
        ("CURVE", Coding::Curve as usize),
        ("LARGE_GRID", Coding::LargeGrid as usize),
        ("SMALL_GRID", Coding::SmallGrid as usize),
        ("SMALL_GRID_START", SMALL_GRID_START),
        ("UNSCALED", UNSCALED),
    ] {
        text += &format!("#define {name} {value}\n");
    }
    for (name, align, size, fields) in STRUCTS {
        text += &format!("struct __attribute__((aligned({align}))) {name} {{\n");
        for (kind, field) in *fields {
            text += &format!("  {} {field};\n", kind.replace("f32", "float"));
        }
        text += &format!("}};\nstatic_assert(sizeof({name}) == {size}, \"as in Rust\");\n");
    }
    text
}
