//! The choice between a net plugin, RDMA and TCP, in that order.

use std::sync::{Arc, Once};

use oxccl_bootstrap::{ControlPlane, Failure, FailureKind, Interface};
use oxccl_gpu::driver::DeviceInfo;
use oxccl_proxy::Routes;
use oxccl_transport::plugin::PluginTransport;
use oxccl_transport::tcp::Tcp;
use oxccl_transport::verbs::Verbs;
use oxccl_transport::{NicRoute, RAILS, SOCKETS, Share, Transport, VERBS, trial};
use serde::{Deserialize, Serialize};

use super::nics::{NicName, NoRdma, Wish, fastest, load_plugin, nearest, shares, survey};
use crate::config::settings::Settings;

/// What a rank's proxy makes its connections with.
pub struct Network {
    pub transport: Arc<dyn Transport>,
    pub routes: Routes,
}

/// For a transport that all ranks have been given. RDMA falls back on TCP, and others have one path.
impl From<Arc<dyn Transport>> for Network {
    fn from(transport: Arc<dyn Transport>) -> Self {
        let nics = (transport.name() == VERBS).then(|| transport.nics().min(RAILS));
        Self { transport, routes: Routes { nics, sockets: Some(Arc::new(Tcp::new(0))), ..Routes::default() } }
    }
}

/// What each rank tells the others first.
#[derive(Serialize, Deserialize)]
struct Offer {
    /// `NCCL_NET`
    demand: Option<String>,
    /// `NCCL_CROSS_NIC`
    crosses_rails: Option<bool>,
    /// Its network's name and the rank's wish, or why there is none, unless none is installed or asked for.
    plugin: Result<(String, Wish), Option<String>>,
    /// Whether `NCCL_NET_PLUGIN` names one.
    wants_plugin: bool,
    interfaces: Vec<Interface>,
}

/// Why all ranks do without a transport.
struct Refusal {
    reason: String,
    /// The first rank that could have expected it.
    disappointed: Option<usize>,
}

struct Chooser<'a> {
    plane: &'a ControlPlane,
    settings: &'a Settings,
    gpu: Option<&'a DeviceInfo>,
    crosses_rails: Option<bool>,
    trials: u64,
}

/// With all ranks: the first transport that works for every one of them, or the one that `NCCL_NET` demands.
pub fn choose(plane: &ControlPlane, settings: &Settings, gpu: Option<&DeviceInfo>) -> Result<Network, Failure> {
    let rank = plane.rank();
    let mut chooser = Chooser { plane, settings, gpu, crosses_rails: None, trials: 0 };
    let plugin = load_plugin(settings, gpu, plane.job_id()).map(|plugin| {
        let names: Vec<_> = plugin.devices.iter().map(|device| (&*device.name, device.bus_id.as_deref())).collect();
        let (wish, gpu_refusal) = chooser.wish(&names);
        (Arc::new(plugin), wish, gpu_refusal)
    });
    let offer = Offer {
        demand: settings.network.clone(),
        crosses_rails: settings.crosses_rails,
        plugin: plugin.as_ref().map(|(plugin, wish, _)| (plugin.name(), wish.clone())).map_err(Clone::clone),
        wants_plugin: settings.net_plugins.is_some(),
        interfaces: plane.interfaces(),
    };
    let offers = plane.all_gather("look for net plugins", &offer)?;
    chooser.crosses_rails = offers.iter().find_map(|offer| offer.crosses_rails);
    let demand = demand_of(&offers)?;
    let demands = |name: &str| demand.is_some_and(|demand| demand.eq_ignore_ascii_case(name));
    let unmet = |reason: &str| {
        let message = format!("NCCL_NET demands the network {:?}, but {reason}", demand.unwrap_or_default());
        Failure::new(FailureKind::InvalidUsage, Vec::new(), message)
    };

    let no_plugin = match (chooser.plugin_wishes(&offers), plugin) {
        (Ok(wishes), Ok((plugin, _, gpu_refusal))) => {
            let make = |share| Arc::new(PluginTransport::new(plugin.clone(), share, gpu_refusal.clone())) as _;
            let kind = format!("the plugin {} ({}, version {})", plugin.name(), plugin.file, plugin.version());
            match chooser.prove(&kind, shares(plane.hosts(), &wishes), make)? {
                Ok(transport) => return Ok(Network { transport, routes: Routes::default() }),
                Err(reason) => Refusal { reason, disappointed: Some(0) },
            }
        }
        (refusal, _) => refusal.err().expect("this rank's own offer is among them"),
    };
    // A thread for each direction of each rail, out of the cores that the host's ranks and their progress threads leave.
    let neighbours = plane.hosts().iter().filter(|&&host| host == plane.hosts()[rank]).count();
    let cores = std::thread::available_parallelism().map_or(1, usize::from) / neighbours;
    let threads = settings.socket_threads.unwrap_or(cores.saturating_sub(2));
    let tcp: Arc<dyn Transport> = Arc::new(Tcp::new(threads.min(2 * RAILS)));
    let interfaces = offers.iter().map(|offer| offer.interfaces.clone()).collect();
    let mut routes = Routes { sockets: (!demands(VERBS)).then(|| tcp.clone()), interfaces, ..Routes::default() };
    if demands(SOCKETS) {
        tracing::info!("rank {rank} reaches other hosts by TCP: NCCL_NET demands it");
        return Ok(Network { transport: tcp, routes });
    }
    if demand.is_some() && !demands(VERBS) {
        return Err(unmet(&no_plugin.reason));
    }

    static WARNED: Once = Once::new();
    let warn = |refusal: &Refusal, message: String| {
        if refusal.disappointed == Some(rank) && demand.is_none() {
            WARNED.call_once(|| tracing::warn!("{message}"));
        }
    };
    let without_plugin = |name| {
        format!("all ranks use {name}, and no net plugin: {}. NCCL_NET_PLUGIN=none accepts that", no_plugin.reason)
    };
    let no_rdma = match chooser.rdma(plane.size() - neighbours)? {
        Ok((transport, nics)) => {
            warn(&no_plugin, without_plugin("RDMA"));
            routes.nics = Some(nics);
            return Ok(Network { transport, routes });
        }
        Err(refusal) if demands(VERBS) => return Err(unmet(&refusal.reason)),
        Err(refusal) => refusal,
    };
    let mut reason = no_rdma.reason.clone();
    if offers.iter().any(|offer| !matches!(offer.plugin, Err(None))) {
        reason += &format!("; and {}", no_plugin.reason);
    }
    let host = &plane.members()[rank].host;
    match no_rdma.disappointed {
        Some(_) => warn(
            &no_rdma,
            format!("all ranks use TCP, although host {host} has an RDMA NIC: {reason}. NCCL_NET=Socket accepts that"),
        ),
        None => warn(&no_plugin, without_plugin("TCP")),
    }
    tracing::info!("rank {rank} reaches other hosts by TCP: {reason}");
    Ok(Network { transport: tcp, routes })
}

fn demand_of(offers: &[Offer]) -> Result<Option<&str>, Failure> {
    let first = offers[0].demand.as_deref();
    let differs = |offer: &Offer| offer.demand.as_deref().map(str::to_lowercase) != first.map(str::to_lowercase);
    let Some(rank) = offers.iter().position(differs) else { return Ok(first) };
    let message = format!("ranks 0 and {rank} differ in NCCL_NET, which must be the same on all hosts");
    Err(Failure::new(FailureKind::InvalidUsage, vec![rank], message))
}

impl Chooser<'_> {
    fn on(&self, rank: usize) -> String {
        format!("on rank {rank} (host {})", self.plane.members()[rank].host)
    }

    fn wish(&self, nics: &[NicName<'_>]) -> (Wish, Option<String>) {
        let (indices, gpu_refusal) = nearest(nics, self.settings, self.gpu.map(|gpu| &*gpu.bus_id));
        (Wish(nics[indices[0]].0.into(), indices), gpu_refusal)
    }

    /// Every rank's, if all have the same plugin.
    fn plugin_wishes<'o>(&self, offers: &'o [Offer]) -> Result<Vec<&'o Wish>, Refusal> {
        let first = offers.iter().find_map(|offer| offer.plugin.as_ref().ok());
        let expects =
            |offer: &Offer| offer.plugin.is_ok() || offer.wants_plugin && matches!(offer.plugin, Err(Some(_)));
        let wish = |(rank, offer): (usize, &'o Offer)| {
            let reason = match &offer.plugin {
                Ok((name, wish)) if first.is_some_and(|first| first.0 == *name) => return Ok(wish),
                Ok((name, _)) => format!("the plugin is {name}, unlike that of earlier ranks"),
                Err(Some(reason)) => reason.clone(),
                Err(None) if oxccl_bootstrap::is_encrypted() => super::nics::ONLY_TCP_ENCRYPTS.into(),
                Err(None) => "no net plugin is found; see NCCL_NET_PLUGIN and LD_LIBRARY_PATH".into(),
            };
            Err(Refusal {
                reason: format!("{}, {reason}", self.on(rank)),
                disappointed: offers.iter().position(expects),
            })
        };
        offers.iter().enumerate().map(wish).collect()
    }

    /// With all ranks: the transport, and the most NICs that a rank's rails take in turn.
    #[allow(clippy::type_complexity)]
    fn rdma(&mut self, peers: usize) -> Result<Result<(Arc<dyn Transport>, usize), Refusal>, Failure> {
        let own = survey(self.settings, peers).map(|survey| {
            survey.unusable.iter().for_each(|reason| tracing::info!("rank {} leaves out {reason}", self.plane.rank()));
            let ports = fastest(survey.ports);
            let (wish, gpu_refusal) = self.wish(&Vec::from_iter(ports.iter().map(|port| (&*port.name, None))));
            (ports, wish, gpu_refusal)
        });
        let offer = own.as_ref().map(|(_, wish, _)| wish.clone()).map_err(Clone::clone);
        let offers = self.plane.all_gather("look for RDMA NICs", &offer)?;
        let disappointed = offers.iter().position(|offer| matches!(offer, Ok(_) | Err(NoRdma::Unusable(_))));
        let wish = |(rank, offer)| Result::as_ref(offer).map_err(|reason| format!("{}, {reason}", self.on(rank)));
        let proven = match (offers.iter().enumerate().map(wish).collect::<Result<Vec<_>, _>>(), own) {
            (Ok(wishes), Ok((ports, _, gpu_refusal))) => {
                let shares = shares(self.plane.hosts(), &wishes);
                let nics = shares.iter().map(Vec::len).fold(1, usize::max).min(RAILS);
                let make = |share| Arc::new(Verbs::new(ports.clone(), gpu_refusal.clone()).with_share(share)) as _;
                self.prove("RDMA", shares, make)?.map(|transport| (transport, nics))
            }
            (reason, _) => Err(reason.err().expect("this rank's own offer is among them")),
        };
        Ok(proven.map_err(|reason| Refusal { reason, disappointed }))
    }

    /// With all ranks: a transport that has passed its trial, across the fabric's rails or else within each.
    fn prove(
        &mut self,
        kind: &str,
        shares: Vec<Vec<usize>>,
        make: impl Fn(Share) -> Arc<dyn Transport>,
    ) -> Result<Result<Arc<dyn Transport>, String>, Failure> {
        let (plane, mut first_reason) = (self.plane, None);
        let has_rails = shares.iter().any(|share| *share != shares[0]);
        let attempts = self.crosses_rails.or((!has_rails).then_some(true)).map_or(vec![true, false], |only| vec![only]);
        for are_joined in attempts {
            let transport = make(Share::new(plane.rank(), shares.clone(), are_joined));
            let try_it = |subject: &trial::Subject<'_>| trial::between_hosts(plane, &*transport, subject);
            self.trials += 1;
            let Some((culprit, cause)) = trial::in_host_memory(&*transport, self.trials, try_it)?? else {
                let (rank, nics) = (plane.rank(), 0..transport.nics().min(RAILS));
                let ports = Vec::from_iter(nics.map(|nic| transport.describe(NicRoute { peer: rank, nic }))).join(", ");
                let rails = if are_joined { "" } else { ", within each rail of the fabric" };
                tracing::info!("rank {rank} reaches other hosts by {kind} on {ports}{rails}");
                return Ok(Ok(transport));
            };
            first_reason.get_or_insert(format!("a test of {kind} between hosts failed {}: {cause}", self.on(culprit)));
        }
        Ok(Err(first_reason.expect("there has been an attempt")))
    }
}
