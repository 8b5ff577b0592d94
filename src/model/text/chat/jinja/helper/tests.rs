use std::hint::black_box;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{fs, io, process, thread};

use super::{Helper, Reply, mask_signals, send};

/// Asks a process that misbehaves as told, and otherwise answers with its id.
fn ask(helper: &Helper, request: &str) -> Reply {
    helper.ask(request.as_bytes(), || {
        |request: &[u8]| match request {
            b"spin" => loop {
                black_box(());
            },
            b"panic" => panic!("as told"),
            b"refuse" => Err("as told".into()),
            b"hoard" => Ok(black_box(vec![0_u8; 2 << 30]).len().to_string()),
            // SAFETY: It has no preconditions.
            b"alarm" => Ok(unsafe { libc::alarm(0) }.to_string()),
            // SAFETY: This option takes no argument.
            b"dumps" => Ok(unsafe { libc::prctl(libc::PR_GET_DUMPABLE) }.to_string()),
            b"files" => Ok(fs::read_dir("/proc/self/fd").unwrap().count().to_string()),
            _ => Ok(process::id().to_string()),
        }
    })
}

fn kill(id: &str, signal: libc::c_int) {
    // SAFETY: It has no preconditions.
    assert_eq!(unsafe { libc::kill(id.parse().unwrap(), signal) }, 0);
}

#[track_caller]
fn assert_ends(id: &str) {
    // It stays a zombie until the system reaps it.
    let runs =
        || fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|it| !it.contains(") Z"));
    let deadline = Instant::now() + Duration::from_secs(20);
    while runs() {
        assert!(Instant::now() < deadline, "process {id} still runs");
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn one_process_answers_until_the_helper_is_dropped() {
    let helper = Helper::default();
    let id = ask(&helper, "id").unwrap();

    assert_eq!(ask(&helper, "refuse"), Err("as told".into()));
    assert_eq!(ask(&helper, "id").unwrap(), id);
    drop(helper);
    assert_ends(&id);
}

#[test]
fn a_process_past_a_limit_is_gone_and_another_takes_its_place() {
    let helper = Helper::default();
    for request in ["spin", "hoard", "panic"] {
        let id = ask(&helper, "id").unwrap();

        let cause = ask(&helper, request).unwrap_err();

        assert!(cause.contains("was stopped"), "{request}: {cause}");
        assert_ends(&id);
        assert_ne!(ask(&helper, "id").unwrap(), id);
    }
}

#[test]
fn a_process_that_was_killed_while_idle_fails_no_request() {
    let helper = Helper::default();
    for request in ["id".into(), "long".repeat(1 << 20)] {
        let id = ask(&helper, "id").unwrap();

        kill(&id, libc::SIGKILL);

        assert_ne!(ask(&helper, &request).unwrap(), id);
    }
}

#[test]
fn the_signals_that_stop_a_program_pass_the_process_by() {
    let helper = Helper::default();
    let id = ask(&helper, "id").unwrap();

    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT] {
        kill(&id, signal);
        assert_eq!(ask(&helper, "id").unwrap(), id);
    }
}

#[test]
fn the_process_holds_none_of_our_files() {
    let _pipe = io::pipe().unwrap();

    // One is its socket, and one the folder that it lists.
    assert_eq!(ask(&Helper::default(), "files").unwrap(), "2");
}

#[test]
fn the_process_is_not_our_child() {
    let helper = Helper::default();
    let id = ask(&helper, "id").unwrap().parse().unwrap();

    // SAFETY: A null status is allowed.
    let waited = unsafe { libc::waitpid(id, std::ptr::null_mut(), libc::WNOHANG) };

    assert_eq!(waited, -1);
}

#[test]
fn the_process_has_a_wall_clock_timer_and_dumps_no_core() {
    let helper = Helper::default();

    let seconds_left: u32 = ask(&helper, "alarm").unwrap().parse().unwrap();

    assert!((30..=60).contains(&seconds_left), "{seconds_left}");
    assert_eq!(ask(&helper, "dumps").unwrap(), "0");
}

#[test]
fn writing_to_a_dead_process_raises_no_sigpipe() {
    let (socket, _) = UnixStream::pair().unwrap();
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    // Rust ignores the signal, but a blocked one stays pending, where we can see it.
    mask_signals(libc::SIG_BLOCK, [libc::SIGPIPE]);

    let cause = send(&socket, b"request").unwrap_err();

    assert_eq!(cause.kind(), io::ErrorKind::BrokenPipe);
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    assert!(status.contains("SigPnd:\t0000000000000000"), "{status}");
}
