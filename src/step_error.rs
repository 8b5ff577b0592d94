/// The error of a call that runs closures which have an error type of their own.
#[derive(Debug)]
pub enum StepError<E> {
    /// A closure failed.
    Step(E),
    /// The engine failed.
    Engine(crate::Error),
}

impl<E: std::fmt::Display> std::fmt::Display for StepError<E> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Step(error) => error.fmt(f),
            Self::Engine(error) => error.fmt(f),
        }
    }
}

impl<E: std::fmt::Debug + std::fmt::Display> std::error::Error for StepError<E> {}
