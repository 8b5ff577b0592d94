//! How a quantised matrix lies in device memory. `kernels/common/packed.hip` reads it.
//!
//! GGUF's blocks of 18 to 210 bytes cannot be read at full speed, so they are rearranged, without
//! loss. A matrix is cut into *strips* of 16 rows, and a strip into *spans* of 128 columns, which
//! are four groups. A strip is a *record* for each span and then, in nested types, the steps.
//!
//! A thread reads an *item*: one quarter of each group of a row's span, 4 × 8 weights. A record has:
//!
//! 1. Planes of `[row][quarter][group]` words. A word holds eight codes' low nibbles, or four
//!    bytes, or two f16. Nibbles `n` and `n + 4` are columns `2n` and `2n + 1`, so that one mask
//!    takes out a pair.
//! 2. With five or six bits, one or two words for each item. Their nibbles hold the high bits of
//!    the same nibbles of the low words, group after group.
//! 3. Each row's scales, as in the second table.
//!
//! The steps are `[256 columns][row]` f16, each followed by the offsets' step, negated, if there is one.
//!
//! These types place their codes otherwise. With under four bits, the plane has two words for an item.
//!
//! | Types | Codes |
//! |---|---|
//! | IQ4 | A word's low nibbles are columns 0 to 3, and its high ones 4 to 7. |
//! | FP8 | A word has one pair where two f16 have their signs and bits 7 to 13, and the next in the rest. |
//! | Q2_K | A group takes a byte of each half of a word: the even columns, and the odd. |
//! | Q3_K | A group takes 12 bits of each half. The fourth is in the top nibbles of the other three. |
//! | IQ3 | The low bytes of eight points' numbers. In a third word, byte `k` has each one's sign `k`. |
//!
//! | [`Scaling`] | A row's scales |
//! |---|---|
//! | `Scale`, `ScaleAndOffset`, `Nested` | `[group]` f16, or `[group][scale, −offset]` as f16 or as multiples |
//! | `PowerOfTwo` | The high byte of an f16 each: see [`FLOAT_SCALE_PLACES`] |
//! | `Wide` | An f32, times [`fp8::GAIN`](super::fp8::GAIN) |
//! | `NestedSigned`, `NestedHalves` | `[group]` or `[half][group]` multiples plus 128 |
//! | `NestedNibbles` | `[half][scale, offset][group]` nibbles |
//! | `NestedOdd` | `[group]` nibbles. IQ3_S has them for each half, before its two items' ninth bits. |

use super::blocks::{BlockType, Coding, Scaling};

/// The rows of a strip.
pub(crate) const STRIP: usize = 16;
/// The columns of a span.
pub(crate) const SPAN: usize = 128;
pub(crate) const PLANE_BYTES: usize = 1024;
/// Which of a row's four bytes has each group's scale in MXFP4.
pub(crate) const FLOAT_SCALE_PLACES: [usize; 4] = [1, 3, 0, 2];
/// What those scales are stored times. A byte then holds a file's from 2^-21 to 2^10. A smaller one
/// becomes zero, and a larger one infinite, which is reported when it reaches the logits.
pub(crate) const FLOAT_SCALE_GAIN: f32 = 64.0;

/// The type of a strip's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Layout {
    Blocks(BlockType),
    /// For what a quantised model leaves unquantised.
    F16,
}

impl Layout {
    #[inline(always)]
    pub fn bits(self) -> usize {
        match self {
            Self::Blocks(kind) => kind.bits(),
            Self::F16 => 16,
        }
    }

    #[inline(always)]
    pub fn scaling(self) -> Option<Scaling> {
        match self {
            Self::Blocks(kind) => Some(kind.scaling()),
            Self::F16 => None,
        }
    }

    #[inline(always)]
    pub fn coding(self) -> Coding {
        match self {
            Self::Blocks(kind) => kind.coding(),
            Self::F16 => Coding::Whole,
        }
    }

    /// Whether its codes come out as f16, and not as whole numbers.
    #[inline(always)]
    pub fn has_halves(self) -> bool {
        matches!(self, Self::F16 | Self::Blocks(BlockType::FP8))
    }

    /// An item's words in a plane.
    #[inline(always)]
    pub fn plane_words(self) -> usize {
        if self.bits() < 4 { 2 } else { 4 }
    }

    /// An item's words after the planes.
    #[inline(always)]
    pub fn high_words(self) -> usize {
        self.bits() % self.plane_words()
    }

    /// Where in a record those are. An item's number is four times its row, plus its quarter.
    #[inline(always)]
    pub fn high_at(self, item: usize) -> usize {
        4 * (4 * STRIP * self.plane_words() + item * self.high_words())
    }

    /// Where in a record of IQ3_S an item's ninth bits are.
    #[inline(always)]
    pub fn ninth_bits_at(self, row: usize, quarter: usize) -> usize {
        self.scales_at(0, row) + [2, 3, 6, 7][quarter]
    }

    /// Of a record.
    #[inline(always)]
    pub fn code_bytes(self) -> usize {
        STRIP * SPAN * self.bits() / 8
    }

    /// Of a row's span.
    #[inline(always)]
    pub fn scale_bytes(self) -> usize {
        match self.scaling() {
            None => 0,
            Some(Scaling::ScaleAndOffset) => 16,
            Some(Scaling::PowerOfTwo | Scaling::Wide | Scaling::NestedSigned) => 4,
            Some(_) if self.coding() == Coding::SmallGrid => 2,
            Some(_) => 8,
        }
    }

    /// Of 256 columns of a row.
    #[inline(always)]
    pub fn step_bytes(self) -> usize {
        match self.scaling() {
            Some(it) if it.is_nested() => 2 + 2 * usize::from(it.has_offsets()),
            _ => 0,
        }
    }

    #[inline(always)]
    pub fn record_bytes(self) -> usize {
        self.code_bytes() + STRIP * self.scale_bytes()
    }

    /// Where in a strip a row's scales are.
    #[inline(always)]
    pub fn scales_at(self, span: usize, row: usize) -> usize {
        span * self.record_bytes() + self.code_bytes() + row * self.scale_bytes()
    }

    /// Where in a strip a row's steps are.
    #[inline(always)]
    pub fn steps_at(self, columns: usize, span: usize, row: usize) -> usize {
        columns / SPAN * self.record_bytes() + self.step_bytes() * (span / 2 * STRIP + row)
    }

    pub fn strip_bytes(self, columns: usize) -> usize {
        self.steps_at(columns, columns / SPAN, 0)
    }

    pub fn name(self) -> String {
        match self {
            Self::Blocks(kind) => format!("{kind:?}").to_lowercase(),
            Self::F16 => "half".into(),
        }
    }
}

/// The layouts of a matrix that joins several tensors. It has a run of strips for each, up to three.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Packing {
    /// The runs before the last, with their strips.
    pub leading: [Option<(Layout, usize)>; 2],
    last: Layout,
    /// Whether the even outputs are the first run, and the odd ones the second.
    pub apart: bool,
}

impl Packing {
    pub fn uniform(layout: Layout) -> Self {
        Self {
            leading: [None; 2],
            last: layout,
            apart: false,
        }
    }

    /// Tensors of so many rows, one below the other. From the first that would share a strip with
    /// another type, or leave more than three runs, they are f16.
    pub fn stacked(tensors: &[(Layout, usize)]) -> Self {
        let mut packing = Self::uniform(Layout::F16);
        let mut runs = tensors.chunk_by(|a, b| a.0 == b.0).enumerate().peekable();
        while let Some((at, run)) = runs.next() {
            let rows: usize = run.iter().map(|it| it.1).sum();
            match packing.leading.get_mut(at) {
                _ if runs.peek().is_none() => packing.last = run[0].0,
                Some(place) if rows.is_multiple_of(STRIP) => {
                    *place = Some((run[0].0, rows / STRIP))
                }
                _ => break,
            }
        }
        packing
    }

    /// Two tensors that take turns at `outputs` outputs.
    pub fn alternating([even, odd]: [Layout; 2], outputs: usize) -> Self {
        let apart = even != odd;
        Self {
            leading: [apart.then_some((even, outputs / 2 / STRIP)), None],
            last: odd,
            apart,
        }
    }

    /// Each run's layout and strips.
    pub fn runs(&self, outputs: usize) -> impl Iterator<Item = (Layout, usize)> {
        let leading = self.leading.into_iter().flatten();
        let taken: usize = leading.clone().map(|(_, strips)| strips).sum();
        leading.chain([(self.last, outputs / STRIP - taken)])
    }

    pub fn bytes(&self, [outputs, columns]: [usize; 2]) -> usize {
        let run_bytes = |(layout, strips): (Layout, usize)| strips * layout.strip_bytes(columns);
        self.runs(outputs).map(run_bytes).sum()
    }

    /// The output that a stored row makes.
    pub fn output_of(&self, stored_row: usize, outputs: usize) -> usize {
        match self.apart {
            true => stored_row % (outputs / 2) * 2 + stored_row / (outputs / 2),
            false => stored_row,
        }
    }

    pub fn layouts(&self) -> impl Iterator<Item = Layout> + Clone {
        let leading = self.leading.into_iter().flatten();
        leading.map(|(layout, _)| layout).chain([self.last])
    }

    /// Of its quantised layouts, or 16 if it has none.
    pub fn most_bits(&self) -> usize {
        let quantised = self.layouts().filter(|it| *it != Layout::F16);
        quantised.map(Layout::bits).max().unwrap_or(16)
    }

    /// Whether each run begins at a multiple of `strips`.
    pub fn is_aligned_to(&self, strips: usize) -> bool {
        self.leading.iter().flatten().all(|it| it.1 % strips == 0)
    }
}
