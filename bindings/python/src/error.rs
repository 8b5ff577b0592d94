//! The engine's errors as Python exceptions.

use hipgraph::StepError;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::{PyErr, create_exception};

create_exception!(hipgraph, Error, PyRuntimeError, "An engine call failed.");
create_exception!(hipgraph, Mismatch, Error, "A step differs from its graph.");
create_exception!(hipgraph, NotCaptured, Error, "The bucket has no graph.");
create_exception!(
    hipgraph,
    StreamStuck,
    Error,
    "A failed capture has ruined the stream."
);

pub fn raise(error: hipgraph::Error) -> PyErr {
    use hipgraph::Error as Cause;
    match error {
        Cause::Mismatch(difference) => Mismatch::new_err(difference.to_string()),
        Cause::ResultsDiffer { .. } => Mismatch::new_err(error.to_string()),
        Cause::NotCaptured => NotCaptured::new_err("this bucket has no graph; call `step` for it"),
        Cause::StreamStuck { cause, .. } => StreamStuck::new_err(cause),
        Cause::Uncapturable { cause, .. } => Error::new_err(cause),
        Cause::InvalidArgument(message) => PyValueError::new_err(message),
        Cause::Other(other) => match other.downcast::<PyErr>() {
            Ok(pythons) => *pythons,
            Err(other) => Error::new_err(other.to_string()),
        },
        _ => Error::new_err(error.to_string()),
    }
}

pub fn raise_step(error: StepError<PyErr>) -> PyErr {
    match error {
        StepError::Step(own) => own,
        StepError::Engine(error) => raise(error),
    }
}
