//! What the engine has of one bucket.

use smallvec::SmallVec;

use super::history::History;
use crate::graph::{Graph, Spare};

/// Stands for a bucket's key, so that the cache need not know the key's type.
pub(super) type BucketId = u64;

pub(super) struct Entry {
    /// The bucket's last step, which is what `replay` repeats.
    pub latest: Option<Box<Graph>>,
    /// Graphs of earlier steps that `run` may use again, the most recent first. With `latest` there
    /// are at most two, between which a loop that feeds its output back alternates.
    pub spares: SmallVec<[Spare; 2]>,
    pub history: History,
    /// The scratch that the arena has been told it needs.
    pub declared_scratch_bytes: usize,
}

impl Entry {
    pub fn new(id: BucketId) -> Box<Self> {
        Box::new(Self {
            latest: None,
            spares: SmallVec::new(),
            history: History::new(id),
            declared_scratch_bytes: 0,
        })
    }

    pub fn id(&self) -> BucketId {
        self.history.stats.id
    }

    /// The most recent first.
    #[inline]
    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        (self.latest.as_deref().into_iter()).chain(self.spares.iter().map(Spare::graph))
    }

    #[inline]
    pub fn scratch_bytes(&self) -> usize {
        let needs = self.graphs().map(|graph| graph.step().scratch_bytes());
        needs.max().unwrap_or(0)
    }

    /// Notes that the bucket has a newer step than its graphs stand for. A graph of a framework's step
    /// cannot be updated, so it goes.
    pub fn supersede(&mut self) {
        if let Some(graph) = self.latest.take().filter(|it| it.framework().is_none()) {
            self.spares.insert(0, graph.supersede());
        }
    }

    pub fn drop_graphs(&mut self) {
        self.latest = None;
        self.spares.clear();
    }
}
