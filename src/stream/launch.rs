//! Launching a kernel.

use super::Stream;
use super::step::Target;
use crate::backend::Dims;
use crate::param::PatchedValue;
use crate::record::{Value, Values, arguments, with_raw};
use crate::{Arg, Dim3, Kernel, Patched, Result};

/// The shape of a launch. A pair `(grid, block)` converts into one.
#[derive(Clone, Debug)]
pub struct Launch {
    dims: Dims,
    patched_grid: Option<Patched<Dim3>>,
}

impl Launch {
    /// `grid` blocks of `block` threads.
    pub fn new(grid: impl Into<Dim3>, block: impl Into<Dim3>) -> Self {
        Self::from_dims(Dims {
            grid: grid.into(),
            block: block.into(),
            shared_bytes: 0,
        })
    }

    /// As [`new`](Self::new), with a grid that can change between replays.
    pub fn patched(grid: &Patched<Dim3>, block: impl Into<Dim3>) -> Self {
        Self {
            patched_grid: Some(grid.clone()),
            ..Self::new(1, block)
        }
    }

    /// Gives each block this much dynamic shared memory.
    #[must_use]
    pub fn shared_bytes(mut self, bytes: u32) -> Self {
        self.dims.shared_bytes = bytes;
        self
    }

    pub(super) fn from_dims(dims: Dims) -> Self {
        Self {
            dims,
            patched_grid: None,
        }
    }
}

impl<G: Into<Dim3>, B: Into<Dim3>> From<(G, B)> for Launch {
    fn from((grid, block): (G, B)) -> Self {
        Self::new(grid, block)
    }
}

impl Stream {
    /// Queues a kernel.
    ///
    /// # Safety
    /// The arguments have the types that the kernel takes. It stays inside the buffers that it is
    /// given or that were passed to [`keep`](Self::keep), and writes no parameter. Inside a step,
    /// this holds for every value that its parameters permit, over any number of replays. A CPU
    /// twin does not race with another stream's work.
    ///
    /// # Errors
    /// [`Error::InvalidLaunch`](crate::Error::InvalidLaunch) if the shape is past a limit, or the
    /// number or sizes of the arguments are not the kernel's. The CPU back end checks only their
    /// number, and only where the source declares the kernel plainly.
    #[inline]
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        launch: impl Into<Launch>,
        args: &[&dyn Arg],
    ) -> Result<()> {
        self.launch_checked(kernel, &launch.into(), args)
    }

    /// The caller owes what the caller of [`launch`](Self::launch) does.
    pub(super) fn launch_checked(
        &self,
        kernel: &Kernel,
        launch: &Launch,
        args: &[&dyn Arg],
    ) -> Result<()> {
        self.route(|mut target| {
            let mut dims = launch.dims;
            if let Some(grid) = &launch.patched_grid {
                let PatchedValue::Grid(grid) = target.bind(&grid.cell, None) else {
                    unreachable!("a patched grid holds a grid")
                };
                dims.grid = grid;
            } else if let Some(recorder) = target.recorder()
                && recorder.repeat(kernel, dims, args)?
            {
                return Ok(());
            }
            let values = target.values_of(args)?;
            self.submit(target, kernel, dims, values)
        })
    }

    /// Checks a launch, and records or issues it. The caller owes what that of `launch` does.
    #[inline]
    pub(super) fn submit(
        &self,
        target: Target<'_, '_>,
        kernel: &Kernel,
        dims: Dims,
        args: Values,
    ) -> Result<()> {
        kernel.use_on(self.0.context(), &self.0.timeline)?;
        kernel.check_dims(dims)?;
        kernel.check_arguments(arguments(&args).iter().map(Value::size))?;
        match target {
            Target::Driver(issuer) => {
                // SAFETY: the caller vouches for the arguments. This stream became a user of their
                // memory when they were made into values, and of the code just above.
                with_raw(kernel, dims, &args, &[], |it| unsafe { issuer.launch(it) })
            }
            Target::Recorder(recorder) => {
                recorder.add_launch(kernel, dims, args);
                Ok(())
            }
        }
    }
}
