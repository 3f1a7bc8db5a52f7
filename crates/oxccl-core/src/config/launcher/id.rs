//! Makes the id that a launcher's ranks meet by: finds where rank 0 is, and a secret.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::{OnceLock, mpsc};

use oxccl_bootstrap::FailureKind;

use super::torch_store::Store;
use super::variables::{Channel, Hosts, Launched};
use super::{pmi, pmix};
use crate::config::log::logged;
use crate::config::secret;
use crate::config::settings::Settings;
use crate::config::unique_id::named_root;
use crate::{Error, Result, UniqueId};

/// Where a job's own ports are picked: below those that Linux hands out, and below torchrun's.
const PORTS: std::ops::Range<u16> = 20000..29000;

impl Launched {
    /// The id of the job's `number`-th communicator.
    pub fn id(&mut self, number: usize, settings: &Settings) -> Result<UniqueId> {
        if settings.root.is_none() {
            self.consult_store(number, settings)?;
        }
        const REMEDY: &str = "set NCCL_COMM_ID to HOST:PORT, with the host of rank 0 and a free port";
        let named = |root: &str| {
            let secret = secret::find(settings, || self.secret(settings))?;
            Ok(UniqueId::named(&format!("{} {number} {root}", self.job), secret))
        };
        let ask = |why: &str| Error::argument(format!("the job has several hosts, and {why}: {REMEDY}"));
        let host = match (&self.hosts, &settings.root) {
            _ if self.size == 1 => return UniqueId::local(),
            (Hosts::Unstated, None) if self.job.is_empty() => {
                return Err(Error::argument(format!("the launcher does not tell this job from others: {REMEDY}")));
            }
            (Hosts::One, _) | (Hosts::Unstated, None) => return named(""),
            (_, Some(root)) => return Ok(named(root)?.served_at(&named_root(root)?)),
            (Hosts::FirstIs(host) | Hosts::KnownToStore(host, _), None) => host,
            (Hosts::KnownToPmix, None) => {
                // The secret comes first. Asking for the host ends with a goodbye to PMIx, which would break the fence
                // in which other ranks wait for the secret.
                named("")?;
                pmix::host_of_rank_zero()
                    .map_err(|error| ask(&format!("PMIx does not say where rank 0 is ({error})")))?
            }
            (Hosts::Unknown, None) => return Err(ask("its launcher does not say where rank 0 is")),
        };
        let addresses = (host.trim_matches(['[', ']']), 0).to_socket_addrs();
        let addresses = addresses.map_err(|error| ask(&format!("rank 0's, {host:?}, cannot be resolved ({error})")))?;
        Ok(named("")?.served_at(&at_ports_of(&self.job, addresses)))
    }

    /// Learns where rank 0 is, if torchrun's store knows. One that cannot be asked is an old one, on rank 0's host.
    fn consult_store(&mut self, number: usize, settings: &Settings) -> Result<()> {
        let Hosts::KnownToStore(master, port) = &self.hosts else { return Ok(()) };
        let ask = || {
            let addresses = Vec::from_iter((master.trim_matches(['[', ']']), *port).to_socket_addrs()?);
            let mut store = Store::connect(&addresses, &format!("/oxccl/{}/{number}/root", self.size))?;
            match self.rank {
                0 => store.announce(master).map(|host| (host, Some(store))),
                _ => store.await_announcement(settings.setup_timeout).map(|host| (host, None)),
            }
        };
        match ask() {
            Ok((host, store)) => (self.hosts, self.store) = (Hosts::FirstIs(host), store),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let message = format!("rank 0 did not come to torchrun's store at {master}:{port} in time");
                return Err(Error::new(FailureKind::Timeout, message));
            }
            Err(error) => logged(|| tracing::info!("torchrun's store does not say where rank 0 is: {error}")),
        }
        Ok(())
    }

    /// With all ranks, the first time: rank 0's random secret, if the launcher has a channel for it.
    fn secret(&self, settings: &Settings) -> Result<Option<String>> {
        static SECRET: OnceLock<Result<Option<String>>> = OnceLock::new();
        let share = match self.channel {
            Channel::Name => return Ok(Some(self.job.clone())),
            Channel::Pmix => pmix::share,
            // It binds how the process must end, and one host has no need of it.
            Channel::Pmi if self.hosts != Hosts::One => pmi::share,
            Channel::Pmi | Channel::None => return Ok(None),
        };
        let exchange = || {
            let own = (self.rank == 0).then(secret::generate).transpose().map_err(Error::of)?;
            // Neither channel has a wait that can be ended.
            let (sender, outcome) = mpsc::channel();
            oxccl_os::spawn("oxccl-launcher", move || drop(sender.send(share(own)))).map_err(Error::of)?;
            let (kind, why) = match outcome.recv_timeout(settings.setup_timeout) {
                Ok(Ok(secret)) => return Ok(secret),
                Ok(Err(why)) => (FailureKind::System, why),
                Err(_) => {
                    (FailureKind::Timeout, format!("some rank did not ask for it in {:?}", settings.setup_timeout))
                }
            };
            Err(Error::new(kind, format!("the launcher passed on no secret ({why}): set OXCCL_SECRET on all ranks")))
        };
        SECRET.get_or_init(exchange).clone()
    }
}

/// The launcher's own port is in use, so the job gets two that follow from its name. One of them is enough.
fn at_ports_of(job: &str, addresses: impl Iterator<Item = SocketAddr>) -> Vec<SocketAddr> {
    let hash = job.bytes().fold(0u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    let port = |salt: u32| PORTS.start + (hash.rotate_left(salt) % PORTS.len() as u32) as u16;
    let is_routable = |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let ips = addresses.map(|address| address.ip()).filter(is_routable);
    ips.flat_map(|ip| [0, 16].map(|salt| SocketAddr::new(ip, port(salt)))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::launcher::variables::tests::place_in;

    #[test]
    fn a_root_that_the_launcher_does_not_name_is_asked_for() {
        let mut nameless = place_in("PMI_RANK=5 PMI_SIZE=6").unwrap().unwrap();
        assert!(nameless.id(0, &Settings::default()).unwrap_err().to_string().contains("set NCCL_COMM_ID"));
        let mut place = place_in("PMI_RANK=5 PMI_SIZE=6 MPI_LOCALNRANKS=3").unwrap().unwrap();
        assert!(place.id(0, &Settings::default()).unwrap_err().to_string().contains("set NCCL_COMM_ID"));
        let mut id = |secret: &str| {
            let settings =
                Settings { root: Some("127.0.0.1:9".into()), secret: Some(secret.into()), ..Settings::default() };
            place.id(0, &settings).unwrap().0
        };
        assert!(id("one") == id("one") && !id("one").is_for_same_comm(&id("other")));
    }
}
