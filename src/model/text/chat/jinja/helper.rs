//! The process in which a template runs, which is the one limit on its time, memory and stack.
//!
//! minijinja's fuel cannot interrupt one operation, such as comparing two lists of 2^60 items, and
//! a thread can be neither stopped nor saved from a stack overflow. A process can simply die. That
//! fails one request, and the next one forks a new process.

#![allow(unsafe_code)]

use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::{fs, mem, ptr, thread};

use parking_lot::Mutex;

const MAX_CPU_SECONDS: libc::time_t = 2;
/// Ends a deadlock. It is long, so that a loaded machine refuses no honest template.
const MAX_WALL_SECONDS: libc::time_t = 60;
/// Address space beyond what the process inherits.
const MAX_MEMORY_BYTES: libc::rlim_t = 1 << 30;
const MAX_TEXT_BYTES: usize = 64 << 20;
/// minijinja recurses over the syntax tree, which is as deep as an expression is long.
const STACK_BYTES: usize = 64 << 20;

/// Text, or the cause of a failure.
type Reply = Result<String, String>;

/// Our end of the socket to the process, if there is one. It leaves when the socket closes.
#[derive(Default)]
pub(super) struct Helper(Mutex<Option<UnixStream>>);

impl Helper {
    /// Has the process answer `request`. If there is none, this forks one, which answers with the
    /// function that `prepare` returns. That function must take no lock that other threads use.
    pub(super) fn ask<F>(&self, request: &[u8], prepare: impl FnOnce() -> F) -> Reply
    where
        F: FnMut(&[u8]) -> Reply + Send,
    {
        let mut idle = self.0.lock();
        let socket = match idle.take().map(|socket| deliver(socket, request)) {
            Some(Ok(socket)) => socket,
            // A process that died before it took the request was not killed by it.
            _ => start(prepare())
                .and_then(|socket| deliver(socket, request))
                .map_err(|cause| format!("the process that renders it cannot start: {cause}"))?,
        };
        let reply = receive(&socket).map_err(|_| {
            format!(
                "it was stopped, since it took over {MAX_CPU_SECONDS} s of processor time, ran out \
                 of memory or stack, or crashed the template engine"
            )
        })?;
        *idle = Some(socket);
        postcard::from_bytes(&reply).map_err(|cause| cause.to_string())?
    }
}

/// Sends `request`, and waits for the empty message which says that the process has it.
fn deliver(socket: UnixStream, request: &[u8]) -> io::Result<UnixStream> {
    send(&socket, request)?;
    receive(&socket)?;
    Ok(socket)
}

/// Forks twice, so that the process is not our child and nobody here has to wait for it.
fn start(answer: impl FnMut(&[u8]) -> Reply + Send) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let fork_twice = move || {
        // The process inherits this, so no handler of ours runs in it, and Ctrl-C passes it by.
        mask_signals(libc::SIG_BLOCK, 1..=libc::SIGRTMAX());
        // SAFETY: A child has only this thread, so a lock that another thread held stays locked
        // there. The children make system calls, allocate, which the C library keeps safe across
        // a fork, and call `answer`, which takes no shared lock. Only reporting a crash may block,
        // and the wall-clock timer ends that. They leave by `_exit`, so no destructor or exit
        // handler touches what they share with us, such as files and devices.
        let child = check(unsafe { libc::fork() })?;
        if child == 0 {
            // SAFETY: As above, and this process has one thread.
            if unsafe { libc::fork() } == 0 {
                _ = panic::catch_unwind(AssertUnwindSafe(|| serve(&theirs, answer)));
            }
            // SAFETY: It has no preconditions.
            unsafe { libc::_exit(0) }
        }
        // SAFETY: A null status is allowed. It fails only if the program reaps children itself.
        unsafe { libc::waitpid(child, ptr::null_mut(), 0) };
        Ok(ours)
    };
    // The process takes its name and its stack from the thread that forks it.
    let forker = thread::Builder::new()
        .name("chat-template".into())
        .stack_size(STACK_BYTES);
    thread::scope(|scope| {
        let forker = forker.spawn_scoped(scope, fork_twice)?;
        forker.join().unwrap_or_else(|it| panic::resume_unwind(it))
    })
}

/// The life of the process. It returns when the socket closes.
fn serve(socket: &UnixStream, mut answer: impl FnMut(&[u8]) -> Reply) -> io::Result<()> {
    confine(socket.as_raw_fd())?;
    loop {
        let request = receive(socket)?;
        send(socket, &[])?;
        set_timer(libc::ITIMER_PROF, MAX_CPU_SECONDS)?;
        set_timer(libc::ITIMER_REAL, MAX_WALL_SECONDS)?;
        let reply = match answer(&request) {
            Ok(text) | Err(text) if text.len() > MAX_TEXT_BYTES => {
                Err(format!("it wrote over {} MiB", MAX_TEXT_BYTES >> 20))
            }
            reply => reply,
        };
        set_timer(libc::ITIMER_PROF, 0)?;
        set_timer(libc::ITIMER_REAL, 0)?;
        let reply = postcard::to_allocvec(&reply).map_err(io::Error::other)?;
        send(socket, &reply)?;
    }
}

/// Closes every file but `socket`, limits memory, and lets timers and crashes kill in silence.
fn confine(socket: RawFd) -> io::Result<()> {
    let files: Vec<RawFd> = fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    for file in files.into_iter().filter(|&file| file != socket) {
        // SAFETY: The owners of these never run or drop in this process.
        unsafe { libc::close(file) };
    }

    let sizes = fs::read_to_string("/proc/self/statm")?;
    let pages = sizes.split(' ').next().unwrap_or_default();
    let pages: libc::rlim_t = pages.parse().map_err(io::Error::other)?;
    // SAFETY: It has no preconditions.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as libc::rlim_t;
    // SAFETY: A limit is two integers.
    let mut limit: libc::rlimit = unsafe { mem::zeroed() };
    // SAFETY: `limit` is valid to write.
    check(unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) })?;
    limit.rlim_cur = limit.rlim_cur.min(pages * page_bytes + MAX_MEMORY_BYTES);
    // SAFETY: `limit` is valid to read.
    check(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) })?;

    // A core dump would hold a copy of the whole program's memory.
    // SAFETY: This option takes one integer.
    check(unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0 as libc::c_ulong) })?;
    let fatal = [libc::SIGPROF, libc::SIGALRM, libc::SIGABRT, libc::SIGSEGV];
    for signal in fatal {
        // SAFETY: The default action runs no code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    mask_signals(libc::SIG_UNBLOCK, fatal);
    Ok(())
}

fn mask_signals(change: libc::c_int, signals: impl IntoIterator<Item = libc::c_int>) {
    // SAFETY: On Linux, zeroes are the empty set.
    let mut set = unsafe { mem::zeroed() };
    for signal in signals {
        // SAFETY: `set` is initialised. The C library declines the signals that it reserves.
        unsafe { libc::sigaddset(&mut set, signal) };
    }
    // SAFETY: `set` is initialised, and the old mask may be null.
    unsafe { libc::pthread_sigmask(change, &set, ptr::null_mut()) };
}

/// Has `timer` kill the process in `seconds`, or never if that is zero.
fn set_timer(timer: libc::c_int, seconds: libc::time_t) -> io::Result<()> {
    // SAFETY: A timer's setting is four integers.
    let mut setting: libc::itimerval = unsafe { mem::zeroed() };
    setting.it_value.tv_sec = seconds;
    // SAFETY: `setting` is valid to read, and the old one may be null.
    check(unsafe { libc::setitimer(timer, &setting, ptr::null_mut()) }).map(drop)
}

/// Writes a message after its length. Unlike `write`, it raises no SIGPIPE if the peer is dead.
fn send(socket: &UnixStream, message: &[u8]) -> io::Result<()> {
    let socket = socket.as_raw_fd();
    for mut rest in [&message.len().to_ne_bytes(), message] {
        while !rest.is_empty() {
            let start = rest.as_ptr().cast();
            // SAFETY: `rest` is valid to read for its length.
            match check(unsafe { libc::send(socket, start, rest.len(), libc::MSG_NOSIGNAL) }) {
                Ok(sent) => rest = &rest[sent as usize..],
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
    }
    Ok(())
}

fn receive(mut socket: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; size_of::<usize>()];
    socket.read_exact(&mut length)?;
    let mut message = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut message)?;
    Ok(message)
}

/// The result of a system call, which fails with a negative number.
fn check<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    match result < T::default() {
        true => Err(io::Error::last_os_error()),
        false => Ok(result),
    }
}

#[cfg(test)]
mod tests;
