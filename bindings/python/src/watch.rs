//! Tells whether Python objects are as they were. It runs before every replay, over thousands of
//! objects, which is why it is not in Python.

use std::ptr::null_mut;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use pyo3::{PyTraverseError, PyVisit, ffi};

enum Test {
    /// A dict has these very keys and values, in turn.
    Maps(Vec<Py<PyAny>>),
    /// A list has these very items.
    Lists(Vec<Py<PyAny>>),
    /// A call returns this very object.
    Returns(Py<PyAny>),
    /// A call returns something equal to this.
    Equals(Py<PyAny>),
}

#[pyclass(module = "hipgraph._native")]
#[derive(Default)]
pub struct Watch(Vec<(Py<PyAny>, Test)>);

/// Compares addresses alone. Taking a reference to each value would miss the cache for each.
fn maps(dict: &Bound<'_, PyAny>, old: &[Py<PyAny>]) -> bool {
    let (mut position, mut key, mut value) = (0, null_mut(), null_mut());
    let mut next = || {
        // SAFETY: `Test::Maps` is only made for a dict, the GIL is held, and the borrowed results
        // are never followed.
        let found = unsafe { ffi::PyDict_Next(dict.as_ptr(), &mut position, &mut key, &mut value) };
        (found != 0).then_some((key, value))
    };
    let mut pairs = old
        .chunks(2)
        .map(|pair| (pair[0].as_ptr(), pair[1].as_ptr()));
    pairs.all(|pair| next() == Some(pair)) && next().is_none()
}

#[pymethods]
impl Watch {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Watches what a dict or a list holds now.
    fn add_contents(&mut self, container: Bound<'_, PyAny>) -> PyResult<()> {
        let test = match container.cast::<PyDict>() {
            Ok(dict) => Test::Maps(
                dict.iter()
                    .flat_map(|(k, v)| [k.unbind(), v.unbind()])
                    .collect(),
            ),
            Err(_) => Test::Lists(
                container
                    .cast::<PyList>()?
                    .iter()
                    .map(Bound::unbind)
                    .collect(),
            ),
        };
        self.0.push((container.unbind(), test));
        Ok(())
    }

    /// Watches that `read()` returns `value`, or with `by_equality` something equal to it.
    fn add_call(&mut self, read: Py<PyAny>, value: Py<PyAny>, by_equality: bool) {
        let test = match by_equality {
            true => Test::Equals(value),
            false => Test::Returns(value),
        };
        self.0.push((read, test));
    }

    /// The numbers of the things that differ, in the order in which they were added.
    fn changed(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        let mut changed = Vec::new();
        for (number, (subject, test)) in self.0.iter().enumerate() {
            let subject = subject.bind(py);
            let is_same = match test {
                Test::Maps(pairs) => maps(subject, pairs),
                Test::Lists(items) => {
                    let now = subject.cast::<PyList>()?.iter();
                    now.map(|it| it.as_ptr()).eq(items.iter().map(Py::as_ptr))
                }
                Test::Returns(value) => subject.call0()?.is(value),
                Test::Equals(value) => subject.call0()?.eq(value)?,
            };
            changed.extend((!is_same).then_some(number));
        }
        Ok(changed)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.iter().try_for_each(|(subject, test)| {
            visit.call(subject)?;
            match test {
                Test::Maps(items) | Test::Lists(items) => {
                    items.iter().try_for_each(|item| visit.call(item))
                }
                Test::Returns(value) | Test::Equals(value) => visit.call(value),
            }
        })
    }
}
