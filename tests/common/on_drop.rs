//! Stands for a user's value whose `Drop` does something.

use hipgraph::{Foreign, Result, Stream};

pub struct OnDrop(Option<Box<dyn FnOnce() + Send + Sync>>);

impl OnDrop {
    pub fn new(action: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(action)))
    }

    /// A closure for `Stream::eager` that owns it and does nothing.
    pub fn in_break(self) -> impl FnMut(&Stream) -> Result<()> + Send {
        move |_| self.stay_owned()
    }

    /// Queues a keyed foreign call that owns it and does nothing.
    pub fn in_foreign_call(self, stream: &Stream) -> Result<()> {
        let call = Foreign::new("owner", move |_| self.stay_owned()).key(());
        // SAFETY: the closure queues nothing.
        unsafe { stream.foreign(call, &[]) }
    }

    /// A closure that calls this captures the whole value.
    pub fn stay_owned(&self) -> Result<()> {
        Ok(())
    }
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        if let Some(action) = self.0.take() {
            action();
        }
    }
}
