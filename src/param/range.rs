//! The values that a parameter accepts.

use std::fmt::Debug;
use std::ops::RangeBounds;
use std::sync::Arc;

use crate::sync::{Mutex, Rank, UserValue};
use crate::{Error, Result};

type Test<T> = Box<dyn Fn(&T) -> Result<()> + Send + Sync>;

/// The ranges that were declared for a parameter. Every handle shares them, because the safety of a
/// launch leans on them.
pub(super) struct ValidRange<T>(Arc<Mutex<Vec<Test<T>>>>);

impl<T> ValidRange<T> {
    pub fn any() -> Self {
        Self(Arc::new(Mutex::new(Rank::ParamRange, Vec::new())))
    }

    /// Adds a range, if the `present` values lie in it.
    pub fn narrow(
        &self,
        range: impl RangeBounds<T> + Debug + Send + Sync + 'static,
        present: impl FnOnce() -> Vec<T>,
    ) -> Result<()>
    where
        T: PartialOrd + Debug + 'static,
    {
        let range = UserValue::new(range);
        let test = move |value: &T| match range.contains(value) {
            true => Ok(()),
            false => Err(Error::OutOfRange {
                what: "the parameter",
                value: format!("{value:?}"),
                range: format!("{:?}", *range),
            }),
        };
        let mut tests = self.0.lock();
        present().iter().try_for_each(&test)?;
        tests.push(Box::new(test));
        Ok(())
    }

    /// Calls `store` if all of `values` are valid. No range is added meanwhile.
    #[inline]
    pub fn admit(&self, values: &[T], store: impl FnOnce() -> Result<()>) -> Result<()> {
        let tests = self.0.lock();
        (tests.iter()).try_for_each(|test| values.iter().try_for_each(test))?;
        store()
    }
}

impl<T> Clone for ValidRange<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
