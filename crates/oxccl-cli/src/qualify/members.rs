//! Who takes part, and how they tell one another what they have found.

use std::time::Duration;

use anyhow::Result;
use oxccl::{Collectives, Communicator, Config, Op};
use oxccl_core::raw::{self, Settings};
use oxccl_topo::Machine;
use oxccl_transport::{SOCKETS, VERBS};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// How long a test waits for a rank, unless `OXCCL_TIMEOUT` says.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Serialize, Deserialize)]
pub struct Rank {
    pub rank: usize,
    pub host: String,
    /// Hosts are numbered by their lowest ranks.
    pub host_number: usize,
    pub device: String,
    pub bus_id: Option<String>,
    /// Those that can be tested one by one.
    pub nics: Vec<Nic>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pub rated_gb_s: Option<f64>,
}

pub struct Members<'a> {
    pub world: &'a Communicator,
    pub ranks: Vec<Rank>,
    /// What `NCCL_NET` calls the transport between hosts.
    pub network: Option<String>,
    /// This host, if its GPUs can be found there.
    pub machine: Option<Machine>,
    /// Those of this process, that no link has been blamed for.
    warnings: std::cell::RefCell<Vec<String>>,
}

/// With all ranks: the `value` of each.
pub fn gather<T: Serialize + DeserializeOwned>(comm: &Communicator, value: &T) -> Result<Vec<T>> {
    let mut text = serde_json::to_vec(value)?;
    let mut longest = [text.len() as u64];
    comm.all_reduce_in_place(&mut longest, Op::Max)?;
    text.resize(longest[0] as usize, b' ');
    let mut all = vec![0u8; text.len() * comm.size()];
    comm.all_gather(&text, &mut all)?;
    Ok(all.chunks(text.len()).map(serde_json::from_slice).collect::<Result<_, _>>()?)
}

impl<'a> Members<'a> {
    pub fn new(world: &'a Communicator) -> Result<Self> {
        let (settings, gpu) = (Settings::get()?, raw::gpu_of(world).map(|gpu| gpu.info()));
        let (network, interfaces) = raw::network_of(world).unzip();
        let nics = match network.as_deref() {
            Some(SOCKETS) => {
                let interfaces = interfaces.into_iter().flatten();
                interfaces
                    .map(|it| Nic { name: it.name, rated_gb_s: it.megabits.map(|it| f64::from(it) / 8e3) })
                    .collect()
            }
            Some(VERBS) => {
                let ports = raw::survey_rdma(settings, 1).map(|survey| raw::fastest_ports(survey.ports));
                let nic = |port: &oxccl_transport::verbs::Port| Nic {
                    name: port.address(),
                    rated_gb_s: Some(port.gigabits() / 8.0),
                };
                ports.iter().flatten().map(nic).collect()
            }
            _ => Vec::new(),
        };
        let own = Rank {
            rank: world.rank(),
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            host_number: raw::selector_of(world).cluster().layout().host_of(world.rank()),
            device: gpu.map_or("CPU".into(), |gpu| format!("GPU {}, {}", gpu.ordinal, gpu.name)),
            bus_id: gpu.map(|gpu| gpu.bus_id.clone()),
            nics,
        };
        let machine = gpu.and_then(|_| Machine::discover_with(settings.topology_file.as_deref(), None).ok());
        let mut warnings = raw::take_warnings();
        warnings.extend(machine.iter().flat_map(Machine::warnings).map(|warning| warning.message));
        Ok(Self { world, ranks: gather(world, &own)?, network, machine, warnings: warnings.into() })
    }

    /// The ranks of each host.
    pub fn hosts(&self) -> Vec<Vec<usize>> {
        let mut hosts = vec![Vec::new(); 1 + self.ranks.iter().map(|rank| rank.host_number).max().unwrap_or(0)];
        self.ranks.iter().for_each(|rank| hosts[rank.host_number].push(rank.rank));
        hosts
    }

    /// The options of a communicator for one test.
    pub fn config(&self, name: String) -> Config {
        let timeout = Settings::get().ok().and_then(|settings| settings.timeout).unwrap_or(PATIENCE);
        self.world
            .config()
            .name(name)
            .timeout(timeout)
            .setup_timeout(timeout.max(4 * PATIENCE))
            .global_rank(self.world.rank() as u32)
    }

    /// With all ranks: runs `test` on a communicator of those with one `color`. An error ends it for all of them.
    pub fn on_child<T>(
        &self,
        color: Option<u32>,
        config: Config,
        test: impl FnOnce(&Communicator) -> Result<T>,
    ) -> Result<Option<Result<T, String>>> {
        self.warnings.borrow_mut().extend(raw::take_warnings());
        self.world.barrier()?;
        let outcome = match self.world.split(color, 0, config) {
            Ok(None) => return Ok(None),
            Ok(Some(child)) => {
                test(&child).and_then(|it| Ok(child.barrier().map(|()| it)?)).inspect_err(|_| child.abort())
            }
            Err(error) => Err(error.into()),
        };
        Ok(Some(outcome.map_err(|error| format!("{error:#}"))))
    }

    pub fn warn(&self, warning: String) {
        self.warnings.borrow_mut().push(warning);
    }

    /// With all ranks: what the library and the topology have warned of, each once.
    pub fn warnings(&self) -> Result<Vec<String>> {
        let own = [self.warnings.take(), raw::take_warnings()].concat();
        let (mut seen, mut warnings) = (std::collections::BTreeSet::new(), Vec::new());
        for (rank, theirs) in self.ranks.iter().zip(gather(self.world, &own)?) {
            let new = theirs.into_iter().filter(|warning| seen.insert((rank.host_number, warning.clone())));
            warnings.extend(new.map(|warning| format!("on host {}: {warning}", rank.host)));
        }
        Ok(warnings)
    }

    /// On rank 0, says how far the run is.
    pub fn tell(&self, text: impl std::fmt::Display) {
        if self.world.rank() == 0 {
            crate::output::note(text);
        }
    }
}
