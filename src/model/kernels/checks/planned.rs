//! The checks of the very kernels that a plan holds, since a miscompile is particular to one program.

use super::linear::{self, Tiled};
use super::rig::{Case, Rig, verdict};
use super::{attending, delta};
use crate::model::kernels::delta::{Delta, Stage};
use crate::model::kernels::{Catalog, Family, Kernels, Spec};
use crate::{Device, Program, Result};

/// A small case for one kernel of a catalog that uses matrix units, or for a delta-net's three.
pub(crate) struct UnitCheck {
    pub family: Family,
    case: Case,
}

impl UnitCheck {
    /// Between them, they have every kernel of `catalog` that uses matrix units.
    pub fn all(catalog: &Catalog) -> Vec<Self> {
        let sizes = catalog.sizes;
        let chunked_like = |first: Delta| {
            let each = catalog.specs.iter().filter_map(move |spec| match *spec {
                Spec::Delta(it) if it.is_chunked() => Some(it),
                _ => None,
            });
            each.filter(move |it| (it.heads, it.input) == (first.heads, first.input))
        };
        let check = |spec: &Spec| {
            let family = spec.family()?;
            let case = match *spec {
                Spec::FusedLinear(it) => linear::of_fused(sizes, it),
                Spec::TiledLinear(it) => Tiled::smallest(it).case(sizes),
                Spec::Attention(it) => attending::of_flash(sizes, it),
                Spec::Delta(it) if matches!(it.stage, Stage::Solve(_)) => {
                    delta::of_chunked(sizes, chunked_like(it).collect())
                }
                Spec::Delta(_) => return None,
                _ => unreachable!("{spec:?} uses matrix units, and so needs a case"),
            };
            Some(Self { family, case })
        };
        catalog.specs.iter().filter_map(check).collect()
    }

    pub fn programs(&self) -> Vec<Program> {
        self.case.programs()
    }

    /// Takes its catalog's `kernels`. If they differ from their twins by more than `slack` times the
    /// tests' tolerance, says how in one line.
    pub fn run(&self, device: &Device, kernels: &Kernels, slack: f32) -> Result<Option<String>> {
        let rig = Rig {
            device,
            sizes: self.case.sizes,
            kernels,
            slack,
        };
        Ok(verdict((self.case.check)(&rig))?.map(|difference| {
            let difference = difference.lines().next().unwrap_or_default();
            format!(
                "{} disagrees with its twin ({difference})",
                self.case.name()
            )
        }))
    }
}
