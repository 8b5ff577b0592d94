//! The valid range that a parameter may declare.

use std::fmt::Debug;
use std::ops::RangeBounds;
use std::sync::Arc;

use crate::{Error, Result};

type Test<T> = dyn Fn(&T) -> Result<()> + Send + Sync;

/// Accepts everything until it is narrowed.
pub(super) struct Valid<T>(Option<Arc<Test<T>>>);

impl<T> Valid<T> {
    pub const ANY: Self = Self(None);

    /// Accepts what `self` does and `range` holds.
    pub fn within(self, range: impl RangeBounds<T> + Debug + Send + Sync + 'static) -> Self
    where
        T: PartialOrd + Debug + 'static,
    {
        Self(Some(Arc::new(move |value| {
            if !range.contains(value) {
                return Err(Error::OutOfRange {
                    what: "the parameter",
                    value: format!("{value:?}"),
                    range: format!("{range:?}"),
                });
            }
            self.check(value)
        })))
    }

    #[inline]
    pub fn check(&self, value: &T) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |test| test(value))
    }
}

impl<T> Clone for Valid<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
