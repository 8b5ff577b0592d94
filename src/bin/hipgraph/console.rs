//! The terminal: progress bars and Ctrl-C.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use hipgraph::model::Progress;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The exit code after Ctrl-C, as shells give it.
pub const INTERRUPTED: u8 = 130;

static WATCHING: AtomicBool = AtomicBool::new(false);
/// Set by the first Ctrl-C.
pub static CTRL_C: AtomicBool = AtomicBool::new(false);

/// Ends the process without the libraries' exit handlers, which may wait for a rank that is lost.
pub fn exit_now(code: u8) -> ! {
    // SAFETY: this is the C library's function, which any thread may call at any time.
    unsafe extern "C" {
        safe fn _exit(code: std::ffi::c_int) -> !;
    }
    _exit(code.into())
}

/// Makes Ctrl-C end the process at once, unless [`watch_interrupts`] is in force.
pub fn catch_interrupts() {
    // Without a handler the default action remains, which also ends the process.
    let _ = ctrlc::set_handler(|| {
        if CTRL_C.swap(true, SeqCst) || !WATCHING.load(SeqCst) {
            exit_now(INTERRUPTED);
        }
    });
}

/// From now on, the first Ctrl-C only sets [`CTRL_C`].
pub fn watch_interrupts() {
    WATCHING.store(true, SeqCst);
}

/// Runs `work`, which the first Ctrl-C should stop without ending the command.
pub fn stoppable<T>(work: impl FnOnce() -> T) -> T {
    watch_interrupts();
    let outcome = work();
    WATCHING.store(false, SeqCst);
    CTRL_C.store(false, SeqCst);
    outcome
}

/// Records a Ctrl-C that was caught elsewhere, for the exit code.
pub fn note_interrupt() {
    CTRL_C.store(true, SeqCst);
}

pub fn interrupted() -> bool {
    CTRL_C.load(SeqCst)
}

/// A bar on a terminal, until it is dropped. `counts` is the template of what follows it.
fn bar(action: &'static str, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} [{{wide_bar}}] {counts}"));
    ProgressBar::no_length()
        .with_style(style.expect("the template is valid").progress_chars("=> "))
        .with_message(action)
        .with_finish(ProgressFinish::AndClear)
}

/// A callback that shows how many graphs are captured.
pub fn graph_bar() -> impl Fn(Progress) {
    let bar = bar("Capturing", "{pos} of {len} graphs");
    move |progress| {
        bar.set_length(progress.total_graphs as u64);
        bar.set_position(progress.done_graphs as u64);
    }
}

/// A callback that shows how many bytes and kernels are ready.
pub fn progress_bar(action: &'static str) -> impl Fn(Progress) {
    let bar = bar(action, "{bytes} of {total_bytes}, {bytes_per_sec}{prefix}");
    move |progress| {
        if progress.total_kernels > 0 {
            let (done, total) = (progress.done_kernels, progress.total_kernels);
            bar.set_prefix(format!("; {done} of {total} kernels"));
        }
        bar.update(|state| {
            state.set_len(progress.total_bytes);
            state.set_pos(progress.done_bytes);
        });
    }
}
