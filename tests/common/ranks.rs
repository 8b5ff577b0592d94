//! Starts processes as ranks, as torchrun would.
//!
//! On the CPU, `ranks/stand_in.c` takes the place of RCCL. On GPUs it is the real library, and with
//! fewer cards than ranks they all share one.
#![allow(dead_code, reason = "each test target uses a part of this")]

use std::env;
use std::net::TcpListener;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use hipgraph::{Backend, Communicator, Device};
use tempfile::TempDir;

use crate::harness::Outcome;

/// For tests in which nobody should wait that long.
const LONG_TIMEOUT: Duration = Duration::from_secs(120);
/// For tests that wait for it. Ranks must still have the time to start.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(10);
const SIGABRT: i32 = 6;

/// The environment of one group of ranks.
pub struct Launch {
    pub backend: Backend,
    pub ranks: usize,
    /// The card that all ranks use, if they cannot have one each.
    pub shared_card: Option<usize>,
    folder: TempDir,
    stand_in: OnceLock<PathBuf>,
    /// It keeps the port taken, as torchrun does.
    master: TcpListener,
}

impl Launch {
    pub fn new(device: &Device, ranks: usize) -> Self {
        let (backend, ordinal) = (device.info().backend, device.info().ordinal);
        let listen = |port: u16| TcpListener::bind(("127.0.0.1", port));
        let has_free_neighbour =
            |it: &TcpListener| listen(it.local_addr().unwrap().port().wrapping_add(1)).is_ok();
        let mut listeners = std::iter::repeat_with(|| listen(0).unwrap());
        Self {
            backend,
            ranks,
            shared_card: (backend.device_count().unwrap() < ranks).then_some(ordinal),
            folder: tempfile::tempdir().unwrap(),
            stand_in: OnceLock::new(),
            master: listeners.find(has_free_neighbour).unwrap(),
        }
    }

    /// Prepares a process that starts its ranks itself.
    pub fn prepare(&self, command: &mut Command) {
        command.env_remove("RANK").env_remove("NCCL_COMM_ID");
        if self.backend == Backend::Cpu {
            let build = || build("stand_in", self.folder.path(), &[]);
            command.env("HIPGRAPH_NCCL_LIBRARY", self.stand_in.get_or_init(build));
            command.env("STAND_IN_FOLDER", self.folder.path());
        }
    }

    /// Prepares one rank.
    pub fn prepare_rank(&self, command: &mut Command, rank: usize) {
        self.prepare(command);
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", self.shared_card.unwrap_or(rank)),
            ("WORLD_SIZE", self.ranks),
            ("MASTER_PORT", self.port().into()),
        ];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.envs([("MASTER_ADDR", "127.0.0.1"), ("NCCL_SOCKET_IFNAME", "lo")]);
        if self.shared_card.is_some() {
            command.env("NCCL_HOSTID", format!("rank-{rank}"));
        }
    }

    fn library_that_fails_a_capture(&self) -> PathBuf {
        let (file, runtime, query) = match self.backend {
            Backend::Hip => ("librccl.so.1", None, "hipStreamIsCapturing"),
            _ => ("libnccl.so.2", Some("libcuda.so.1"), "cuStreamIsCapturing"),
        };
        // SAFETY: the library's initialisers have no preconditions.
        let file = unsafe { self.backend.find_library(&[file], "ncclAllReduce") };
        let file = file
            .expect("RCCL or NCCL is installed")
            .display()
            .to_string();
        let options = [
            format!("-DLIBRARY={file:?}"),
            format!("-DRUNTIME={:?}", runtime.unwrap_or(&file)),
            format!("-DIS_CAPTURING={query:?}"),
            "-Wl,--no-as-needed".into(),
            file,
        ];
        build("failing_capture", self.folder.path(), &options)
    }

    fn port(&self) -> u16 {
        self.master.local_addr().unwrap().port()
    }
}

/// In a rank on the CPU, the path of a file that all ranks of its group see.
pub fn shared_file(name: &str) -> PathBuf {
    Path::new(&env::var_os("STAND_IN_FOLDER").expect("this is a rank on the CPU")).join(name)
}

fn build(name: &str, folder: &Path, options: &[String]) -> PathBuf {
    let library = folder.join(format!("{name}.so"));
    let mut command = Command::new("cc");
    command
        .args(["-shared", "-fPIC", "-O2", "-o"])
        .arg(&library);
    command
        .arg(format!("tests/common/ranks/{name}.c"))
        .args(options);
    assert!(command.status().unwrap().success());
    library
}

/// Runs a case on several ranks, which are copies of this program.
pub struct OnRanks<'a> {
    pub case: &'a str,
    pub ranks: usize,
    pub timeout: Duration,
    /// The rank whose first capture fails, after its first all-reduce.
    pub failing_capture: Option<usize>,
    /// Whether the watchdog may end a rank's process.
    pub may_abort: bool,
}

impl<'a> OnRanks<'a> {
    pub fn new(case: &'a str, ranks: usize) -> Self {
        Self {
            case,
            ranks,
            timeout: LONG_TIMEOUT,
            failing_capture: None,
            may_abort: false,
        }
    }

    pub fn impatient(self) -> Self {
        let timeout = SHORT_TIMEOUT;
        Self { timeout, ..self }
    }

    /// In the first process, this starts the ranks. In each of those, it joins and calls `body`.
    pub fn run(&self, device: &Device, body: impl FnOnce(&Communicator) -> Outcome) -> Outcome {
        let Ok(rank) = env::var("HIPGRAPH_TEST_RANK") else {
            return self.start(device);
        };
        let (rank, mut device) = (rank.parse()?, device.clone());
        match device.faults() {
            Some(faults) if self.failing_capture == Some(rank) => faults.fail_next("capture_end"),
            Some(_) => {}
            None => device = Device::open(device.info().backend, env::var("LOCAL_RANK")?.parse()?)?,
        }
        body(&Communicator::join(
            &device,
            rank,
            self.ranks,
            self.timeout,
        )?)
    }

    fn start(&self, device: &Device) -> Outcome {
        let (launch, mut children) = (Launch::new(device, self.ranks), Vec::new());
        for rank in 0..self.ranks {
            let mut command = Command::new(env::current_exe()?);
            let name = format!("{}::{}", launch.backend, self.case);
            command.args(["--exact", "--quiet", &name]);
            launch.prepare_rank(&mut command, rank);
            command.env("NCCL_COMM_ID", format!("127.0.0.1:{}", launch.port() + 1));
            command.env("HIPGRAPH_TEST_RANK", rank.to_string());
            if self.failing_capture == Some(rank) && launch.backend != Backend::Cpu {
                command.env(
                    "HIPGRAPH_NCCL_LIBRARY",
                    launch.library_that_fails_a_capture(),
                );
            }
            children.push(command.stdout(Stdio::piped()).spawn()?);
        }
        let mut failed = Vec::new();
        for (rank, child) in children.into_iter().enumerate() {
            let output = child.wait_with_output()?;
            let text = String::from_utf8_lossy(&output.stdout);
            let has_passed = output.status.success() && text.contains(" 1 passed");
            if self.may_abort && output.status.signal() == Some(SIGABRT) {
                println!("rank {rank} has aborted");
            } else if has_passed {
                let is_own = |line: &&str| line.contains(": ") && !line.starts_with("test ");
                text.lines()
                    .filter(is_own)
                    .for_each(|line| println!("{line}"));
            } else {
                println!("rank {rank}, {}: {text}", output.status);
                failed.push(rank);
            }
        }
        assert!(failed.is_empty(), "ranks {failed:?} have failed");
        Ok(())
    }
}
