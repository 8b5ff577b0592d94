//! The one place where users' `Drop` code runs.
//!
//! Such code may call back into the engine, wait or panic. So it runs only when its thread holds no
//! lock and has no step open, which is when the thread leaves its outermost [`Section`].

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static ANY_WAITING: Cell<bool> = const { Cell::new(false) };
    static WAITING: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
}

/// A stretch of code in which no user's value is dropped. Every lock and every step is one.
///
/// Leaving a section can panic, with a user's panic. Rust then leaks a value that is just being
/// returned, so bind a result that owns something, and drop the section by name.
pub(crate) struct Section(PhantomData<*const ()>);

impl Section {
    #[inline]
    pub fn enter() -> Self {
        DEPTH.set(DEPTH.get() + 1);
        Self(PhantomData)
    }

    #[inline]
    pub fn is_open() -> bool {
        DEPTH.get() > 0
    }
}

impl Drop for Section {
    #[inline]
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
        if ANY_WAITING.get() && !Self::is_open() {
            drop_waiting();
        }
    }
}

/// Drops every value, in order, even if some panic. The first panic then goes on to the caller.
#[cold]
fn drop_waiting() {
    ANY_WAITING.set(false);
    let mut first_panic = None;
    for value in WAITING.try_with(RefCell::take).unwrap_or_default() {
        let outcome = catch_unwind(AssertUnwindSafe(|| drop(value)));
        first_panic = first_panic.or(outcome.err());
    }
    // A second panic in a thread that is unwinding would abort the process.
    if let Some(panic) = first_panic.filter(|_| !std::thread::panicking()) {
        resume_unwind(panic);
    }
}

/// Drops `value` as soon as this thread is in no section, which may be now.
pub(crate) fn drop_later(value: impl Any) {
    let _section = Section::enter();
    ANY_WAITING.set(true);
    // A thread that is exiting may have lost its list. The value then goes with this closure.
    let _ = WAITING.try_with(|waiting| waiting.borrow_mut().push(Box::new(value)));
}

/// Holds a closure or an owner that a user handed over, so that the engine can drop it anywhere.
pub(crate) struct UserValue<T: Any>(Option<T>);

impl<T: Any> UserValue<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Any> Deref for UserValue<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the value")
    }
}

impl<T: Any> DerefMut for UserValue<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only `drop` takes the value")
    }
}

impl<T: Any> Drop for UserValue<T> {
    fn drop(&mut self) {
        drop_later(self.0.take());
    }
}
