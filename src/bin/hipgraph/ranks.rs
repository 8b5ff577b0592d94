//! `--tensor-parallel`: which rank this process is, and how it meets the others.
//!
//! Rank 0 runs the command as usual, and any other is a [`follower`]. The [`supervisor`] starts the
//! local ranks if no launcher has, and sees that every process ends.

pub mod follower;
mod supervisor;

use std::cmp::Ordering;
use std::env;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use hipgraph::model::Source;
use hipgraph::{Backend, Communicator, Device};

use self::supervisor::Supervisor;
use crate::args::{DeviceChoice, TensorParallel};
use crate::output::notice;
use crate::{Result, open};

/// Where RCCL and NCCL look for rank 0.
const ADDRESS_VARIABLE: &str = "NCCL_COMM_ID";

#[derive(Clone, Default)]
pub struct Ranks {
    /// `None` in a process that has the whole model.
    place: Option<Place>,
    supervisor: Arc<Supervisor>,
}

#[derive(Clone, Copy)]
struct Place {
    rank: usize,
    ranks: usize,
    local_rank: usize,
    timeout: Duration,
    starts_the_others: bool,
}

impl Ranks {
    /// Reads torchrun's variables, and sets those of RCCL and NCCL.
    ///
    /// # Safety
    /// The process has no other thread.
    pub unsafe fn find(flags: &TensorParallel, device: &DeviceChoice) -> Result<Self> {
        if flags.tensor_parallel == 1 {
            return Ok(Self::default());
        }
        let mut place = Place {
            rank: 0,
            ranks: flags.tensor_parallel,
            local_rank: 0,
            timeout: Duration::from_secs(flags.rank_timeout as u64),
            starts_the_others: env::var_os("RANK").is_none(),
        };
        let address = match place.starts_the_others {
            true => TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string(),
            false => place.read_launch(device)?,
        };
        let mut defaults = vec![
            // Our timeout ends the wait for rank 0, and not the library's count of tries.
            ("NCCL_SOCKET_RETRY_CNT", "100000".to_owned()),
            // Without it, RCCL refuses an MI300 or MI350 with older firmware. HIP reads it at its start.
            ("HSA_NO_SCRATCH_RECLAIM", "1".into()),
        ];
        if place.starts_the_others {
            defaults.push(("NCCL_SOCKET_IFNAME", "lo".into()));
        }
        defaults.retain(|(name, _)| env::var_os(name).is_none());
        let mut settings = [defaults, vec![(ADDRESS_VARIABLE, address)]].concat();
        // The library refuses two ranks on one card, unless they seem to be on different machines.
        if device.device.is_some() && (place.starts_the_others || supervisor::is_child()) {
            settings.push(("NCCL_HOSTID", format!("hipgraph-rank-{}", place.rank)));
        }
        for (name, value) in settings {
            // SAFETY: the caller vouches that no other thread reads the environment.
            unsafe { env::set_var(name, value) };
        }
        Ok(Self {
            place: Some(place),
            supervisor: Arc::default(),
        })
    }

    pub fn count(&self) -> usize {
        self.place.map_or(1, |place| place.ranks)
    }

    /// How many ranks are known to use this one's card.
    pub fn sharing(&self, choice: &DeviceChoice) -> usize {
        let all_here = self.place.filter(|place| place.starts_the_others);
        all_here
            .zip(choice.device)
            .map_or(1, |(place, _)| place.ranks)
    }

    /// What the model runs on, for notices.
    pub fn cards(&self, device: &Device) -> String {
        match (self.count(), &device.info().name) {
            (1, name) => name.clone(),
            (ranks, name) => format!("{ranks} ranks of {name}"),
        }
    }

    pub fn is_follower(&self) -> bool {
        self.place.is_some_and(|place| place.rank > 0)
    }

    /// The card that `--device` names, or else the one with this rank's local number.
    pub fn device(&self, choice: &DeviceChoice) -> Result<Device> {
        let Some(place) = self.place else {
            return Ok(open::device(choice)?);
        };
        let cards = |backend: Backend| backend.device_count().unwrap_or(0);
        let backend = match choice.backend.named() {
            Some(backend) => backend,
            // The one with more cards. `Device::best` would take memory on one card for every rank.
            None => match cards(Backend::Hip).cmp(&cards(Backend::Cuda)) {
                Ordering::Greater => Backend::Hip,
                Ordering::Less => Backend::Cuda,
                Ordering::Equal => Device::best()?.info().backend,
            },
        };
        if backend == Backend::Cpu {
            return Ok(Device::open(backend, choice.device.unwrap_or(0))?);
        }
        let (ranks, cards) = (place.ranks, backend.device_count()?);
        match choice.device {
            _ if !place.starts_the_others => {}
            Some(card) => notice!("All {ranks} ranks share device {card}, which is slow."),
            None if cards < ranks => {
                return Err(format!(
                    "--tensor-parallel {ranks} needs {ranks} GPUs, and the {backend} back end has \
                     {cards}; lower it, or use torchrun to span machines"
                )
                .into());
            }
            None => {}
        }
        Ok(Device::open(
            backend,
            choice.device.unwrap_or(place.local_rank),
        )?)
    }

    /// Waits for the other ranks, after starting them if that is this one's job.
    pub fn join(&self, device: &Device, source: Source<'_>) -> Result<Communicator> {
        let Some(place) = self.place else {
            return Ok(Communicator::join(device, 0, 1, Duration::MAX)?);
        };
        source.check_split(place.ranks)?;
        if place.starts_the_others {
            self.supervisor.start_children(place.ranks)?;
        }
        self.supervisor.start_watching();
        let communicator = Communicator::join(device, place.rank, place.ranks, place.timeout)?;
        self.supervisor.adopt(&communicator);
        Ok(communicator)
    }

    /// In a split model, ends this process and those that it started. `outcome` has the exit code.
    pub fn finish(&self, outcome: Result<u8>) -> Result<u8> {
        match (self.place, outcome) {
            (None, outcome) => outcome,
            (Some(_), Ok(code)) => self.supervisor.finish(code),
            (Some(place), Err(error)) => self.supervisor.fail(place.rank, &error),
        }
    }
}

impl Place {
    /// Fills in what a launcher has decided, and returns the address of rank 0.
    fn read_launch(&mut self, device: &DeviceChoice) -> Result<String> {
        let variable = |name: &str| {
            let value = env::var(name).ok().filter(|value| !value.is_empty());
            value.ok_or_else(|| {
                format!("{name} is not set; set it, or unset RANK to start the ranks here")
            })
        };
        let number = |name: &str, end: usize| -> Result<usize> {
            let text = variable(name)?;
            let number = text.trim().parse().ok().filter(|number| *number < end);
            Ok(number
                .ok_or_else(|| format!("{name} is `{text}`; set it to a number below {end}"))?)
        };
        let (ranks, launched) = (self.ranks, variable("WORLD_SIZE")?);
        if launched.trim().parse() != Ok(ranks) {
            let problem = format!("--tensor-parallel is {ranks}, but WORLD_SIZE is {launched}");
            let cure = "make them equal, or unset RANK to start the ranks here";
            return Err(format!("{problem}; {cure}").into());
        }
        self.rank = number("RANK", ranks)?;
        if device.device.is_none() {
            self.local_rank = number("LOCAL_RANK", ranks)?;
        }
        variable(ADDRESS_VARIABLE).or_else(|_| {
            // torchrun listens on its own port.
            let port = number("MASTER_PORT", u16::MAX.into())? + 1;
            Ok(match variable("MASTER_ADDR")? {
                host if host.parse::<std::net::Ipv6Addr>().is_ok() => format!("[{host}]:{port}"),
                host => format!("{host}:{port}"),
            })
        })
    }
}
