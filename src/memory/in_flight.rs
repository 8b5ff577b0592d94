//! Things that wait for streams to pass their marks.
//!
//! A stream passes its marks in order, so each stream has a line, and only its front is polled. The
//! cost of a look does not grow with the number that wait.

use std::collections::{BTreeMap, VecDeque};

use super::{Mark, Marks, Timeline};
use crate::Error;

pub(super) struct InFlight<T> {
    /// By the stream of an item's first mark. `None` is the line of those that have no mark left.
    lines: BTreeMap<Option<u64>, VecDeque<(Marks, T)>>,
}

impl<T> Default for InFlight<T> {
    fn default() -> Self {
        let lines = BTreeMap::new();
        Self { lines }
    }
}

impl<T> InFlight<T> {
    pub fn is_empty(&self) -> bool {
        self.lines.values().all(VecDeque::is_empty)
    }

    pub fn push(&mut self, mut marks: Marks, item: T) {
        marks.retain(|mark| !mark.is_known_done());
        let stream = marks.first().map(|mark| mark.timeline.id);
        let line = self.lines.entry(stream).or_default();
        line.push_back((marks, item));
    }

    /// Removes the newest item in the line of `stream`, if it waits for no other stream.
    pub fn take_own(&mut self, stream: &Timeline) -> Option<T> {
        let line = self.lines.get_mut(&Some(stream.id))?;
        let (marks, _) = line.back()?;
        let is_free = marks[1..].iter().all(Mark::is_known_done);
        is_free.then(|| line.pop_back())?.map(|(_, item)| item)
    }

    /// Removes the items whose marks have all passed. Waits for nothing.
    pub fn take_finished(&mut self) -> Vec<T> {
        let (mut finished, mut for_other_lines) = (Vec::new(), Vec::new());
        self.lines.retain(|_, line| {
            while (line.front()).is_some_and(|(marks, _)| marks.first().is_none_or(has_passed))
                && let Some((mut marks, item)) = line.pop_front()
            {
                marks.retain(|mark| !has_passed(mark));
                match marks.is_empty() {
                    true => finished.push(item),
                    false => for_other_lines.push((marks, item)),
                }
            }
            !line.is_empty()
        });
        for (marks, item) in for_other_lines {
            self.push(marks, item);
        }
        finished
    }

    /// Every mark that something waits for.
    pub fn marks(&self) -> impl Iterator<Item = &Mark> {
        self.lines.values().flatten().flat_map(|(marks, _)| marks)
    }
}

/// A lost device runs nothing more. After any other failure the question stays open.
fn has_passed(mark: &Mark) -> bool {
    matches!(mark.poll(), Ok(true) | Err(Error::DeviceLost { .. }))
}
