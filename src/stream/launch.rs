//! Launching a kernel.

use std::sync::Arc;

use super::recording::Values;
use super::step::Target;
use super::{Action, Arg, Op, Patched, Stream, Value};
use crate::backend::Dims;
use crate::{Dim3, Kernel, Result};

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
    /// this holds for every value that its parameters permit, over any number of replays.
    ///
    /// # Errors
    /// [`Error::InvalidLaunch`](crate::Error::InvalidLaunch) if the shape is past a limit, or the
    /// number or sizes of the arguments are not the kernel's.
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
                dims.grid = grid.cell.bind(target.recording(), None).into_grid();
            } else if let Some(recording) = target.recording()
                && self.repeat(recording, (kernel, dims), args)?
            {
                return Ok(());
            }
            let mut values = Values::new();
            self.resolve_all(args, target.recording(), &mut values)?;
            self.submit(target, kernel, dims, values)
        })
    }

    /// Checks a launch, and records or issues it.
    #[inline(always)]
    pub(super) fn submit(
        &self,
        target: Target<'_>,
        kernel: &Kernel,
        dims: Dims,
        args: Values,
    ) -> Result<()> {
        let home = &kernel.0.home;
        if !Arc::ptr_eq(&home.context, self.context()) {
            let reason = "it was loaded on another `Device`; compile it on this stream's device";
            return Err(kernel.refuse(reason.into()));
        }
        kernel.check_dims(dims)?;
        kernel.check_arguments(args.iter().map(Value::size))?;
        home.users.add(&self.0.timeline)?;
        match target {
            Target::Driver(queue) => self.issue_launch(queue, (kernel, dims), &args, &[]),
            Target::Recording(recording) => {
                let action = Action::Launch(kernel.clone(), dims);
                recording.push(Op { action, args });
                Ok(())
            }
        }
    }
}
