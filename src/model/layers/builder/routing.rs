//! Tells the products with experts which to read. `kernels/experts/work.hip` explains how.

use super::{Builder, ToBlas, WORD};
use crate::model::kernels::Spec;
use crate::model::kernels::choose::Router;
use crate::model::kernels::epilogue::Epilogue;
use crate::model::kernels::route;
use crate::model::kernels::work::Routed;
use crate::model::layers::builder::Pass;
use crate::model::layers::launch::Operand::{self, Null, Number};
use crate::model::layers::needs::Linear;

/// Where the products of a layer find its routing. What they do not read is null.
#[derive(Clone, Copy)]
pub(in crate::model::layers) struct Routes {
    pub tiles: Operand,
    pub members: Operand,
    pub logits: Operand,
    pub scales: Operand,
    pub reads: Operand,
    /// Whether a kernel since the router has waited before it let the next start.
    pub are_settled: bool,
}

impl Routes {
    pub const NONE: Self = Self {
        tiles: Null,
        members: Null,
        logits: Null,
        scales: Null,
        reads: Null,
        are_settled: true,
    };
}

/// A router's product.
#[derive(Clone, Copy)]
pub(in crate::model::layers) struct Logits {
    router: Linear,
    sums: Operand,
    splits: u32,
}

impl Builder<'_> {
    pub fn router_logits(&mut self, router: Linear, input: Operand) -> Logits {
        self.routes = Routes::NONE;
        // The experts need the norm too.
        let (squares, label) = (self.squares, "router logits");
        // Each rank routes by its own logits, and only some may have BLAS, which rounds differently.
        let to_blas = self.to_blas;
        if self.needs.ranks > 1 {
            self.to_blas = ToBlas::None;
        }
        let (sums, splits) = match self.rows {
            1 => {
                let logits = self.words(label, router.shape[0]);
                self.plain(router, 1, input, logits);
                (logits, 1)
            }
            _ => self.sums(label, router, input, true),
        };
        self.to_blas = to_blas;
        (self.squares, self.routes.are_settled) = (squares, false);
        Logits {
            router,
            sums,
            splits,
        }
    }

    /// Sorts the rows for `gate_up` and the down that follows it, by the logits from `first` on.
    pub fn route(&mut self, logits: Logits, first: usize, gate_up: Linear) {
        let routing = gate_up.routing.expect("it has experts");
        let pitch = logits.router.shape[0];
        let reads = match self.pass {
            Pass::Decode { .. } | Pass::Verify { .. } if !routing.router.is_shared() => {
                Operand::ExpertReads
            }
            _ => Null,
        };
        if self.rows == 1 {
            self.routes = Routes {
                logits: self.view(logits.sums, first * WORD..pitch * WORD),
                scales: routing.scales,
                reads,
                ..self.routes
            };
            return;
        }
        let tile_rows = match self.is_fused_with(gate_up) {
            true => self.fused_kernel(gate_up, Epilogue::Plain).rows,
            false => self.tiled_kernel(gate_up, None).tile_rows,
        };
        let most_tiles = routing.router.most_tiles(self.rows, tile_rows);
        let Router {
            experts, chosen, ..
        } = routing.router;
        let (tiles, members) = (
            self.words("tiles", 2 * chosen),
            self.words("members", 2 * experts),
        );
        let args = route::Named {
            rows: self.row_list(0),
            count: Number(self.rows as u32),
            sums: logits.sums,
            splits: Number(logits.splits),
            pitch: Number(pitch as u32),
            first_logit: Number(first as u32),
            bias: logits.router.bias,
            expert_scales: routing.scales,
            counts: self.words("expert counts", (experts + 1).div_ceil(self.rows)),
            members,
            tiles,
            tile_rows: Number(tile_rows as u32),
            most_tiles: Number(most_tiles as u32),
            reads,
        };
        let grid = route::grid(self.rows, self.target.wave);
        self.launch(Spec::Route(routing.router), grid, args);
        self.routes = Routes {
            tiles,
            members,
            are_settled: false,
            ..Routes::NONE
        };
    }

    pub(super) fn routed(&self, matrix: Linear) -> Option<Routed> {
        matrix.routing.map(|it| Routed {
            router: it.router,
            is_down: it.is_down,
            is_sorted: self.rows > 1,
            awaits_routing: !it.is_down
                && !self.routes.are_settled
                && self.reads_routing_early(matrix),
        })
    }

    /// Whether a product needs the routing to find its weights or its rows.
    pub(super) fn reads_routing_early(&self, matrix: Linear) -> bool {
        (matrix.routing).is_some_and(|it| !it.router.is_shared() || self.rows > 1)
    }

    pub(super) fn routes_of(&self, matrix: Linear) -> Routes {
        matrix.routing.map_or(Routes::NONE, |_| self.routes)
    }
}
