//! Questions about the library and about a communicator.

use std::ffi::c_int;

use oxccl_core::{Communicator, Device, GinType, raw};

use crate::boundary::{guarded, guarded_or};
use crate::comm::COMMS;
use crate::device_release::{NVIDIA_BYTES, Release};
use crate::error::{Code, Error, Result};
use crate::handle::Handle;
use crate::pointer::Out;
use crate::versioned::{API_MAGIC, Body, Header, NCCL_VERSION, Properties, Versioned};

/// `cudaCpuDeviceId`.
const NO_DEVICE: c_int = -1;

/// `ncclTeam_t`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Team {
    pub size: c_int,
    rank: c_int,
    stride: c_int,
}

impl Team {
    pub fn lsa(reach: &raw::Reach) -> Self {
        Self { size: reach.lsa_size as c_int, rank: reach.lsa_rank as c_int, stride: 1 }
    }
}

fn ask<T>(comm: Handle, question: impl FnOnce(&Communicator) -> T) -> Result<T> {
    COMMS.get(comm)?.core().map(question)
}

fn device_number(core: &Communicator) -> c_int {
    if let Device::Gpu(ordinal) = core.device() { ordinal as c_int } else { NO_DEVICE }
}

fn world(core: &Communicator) -> Team {
    Team { size: core.size() as c_int, rank: core.rank() as c_int, stride: 1 }
}

fn lsa(core: &Communicator) -> Team {
    Team::lsa(raw::reach_of(core))
}

fn rail(core: &Communicator) -> Team {
    let (Team { size, rank, .. }, stride) = (world(core), lsa(core).size);
    Team { size: size / stride, rank: rank / stride, stride }
}

/// What the kernels of the caller with this header can use.
fn properties_of(core: &Communicator, caller: Header) -> Properties {
    const FULL_CONNECTIONS: c_int = 1;
    let (Team { size, rank, .. }, reach) = (world(core), raw::reach_of(core));
    let release = if caller.magic == API_MAGIC { Release::Nvidia(caller.version) } else { Release::Ours };
    // GDA has NCCL's number and RCCL's.
    let number = |kind| match release {
        Release::Ours => reach.gin_setting.filter(|_| kind == GinType::Gda).unwrap_or(kind as i64) as c_int,
        Release::Nvidia(_) => GinType::Proxy as c_int,
    };
    let (gin_type, mut gin_support) = (reach.gin_type().filter(|_| release.has_gin()).map_or(0, number), [[0; 32]; 2]);
    let (has_gin, is_ours) = (gin_type != 0, release == Release::Ours);
    gin_support[0][GinType::Proxy as usize] = has_gin.into();
    gin_support[0][GinType::CopyEngine as usize] = (has_gin && is_ours).into();
    for number in [3, GinType::Gda as usize] {
        gin_support[0][number] = (has_gin && is_ours && reach.has_kernel_queues).into();
    }
    Properties {
        rank,
        size,
        cuda_device: device_number(core),
        nvml_device: NO_DEVICE,
        has_device_api: reach.obstacle.is_none().into(),
        has_multimem: reach.multimem_obstacle.is_none().into(),
        gin_type,
        lsa_teams: rail(core).size,
        has_one_sided_calls: 1,
        railed_gin_type: gin_type,
        hash: raw::hash_of(core),
        least_gin_stride: has_gin.into(),
        gin_connection: if has_gin { FULL_CONNECTIONS } else { 0 },
        gin_support,
        device_comm_bytes: if is_ours { size_of::<raw::DevComm>() } else { NVIDIA_BYTES },
        ..Properties::blank()
    }
}

/// The number in `target` of rank `rank` of `team`, or -1 if it is not a member.
fn translate(target: Team, team: Team, rank: c_int) -> c_int {
    let number = i64::from(target.rank) + (i64::from(rank) - i64::from(team.rank)) * i64::from(team.stride);
    if (0..target.size.into()).contains(&number) { number as c_int } else { -1 }
}

#[unsafe(no_mangle)]
extern "C" fn oxcclGetVersion(version: Out<c_int>) -> Code {
    let parts = [env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR"), env!("CARGO_PKG_VERSION_PATCH")];
    let code = parts.iter().fold(0, |code, part| 100 * code + part.parse().unwrap_or(0));
    guarded("oxcclGetVersion", || version.set("version", code))
}

export! {
    fn ncclGetVersion(version: Out<c_int>) {
        version.set("version", NCCL_VERSION as c_int)
    }

    fn ncclCommGetAsyncError(comm: Handle, state: Out<Code>) {
        let comm = COMMS.get(comm)?;
        state.set("asyncError", guarded("ncclCommGetAsyncError", || comm.state()))
    }

    fn ncclCommCount(comm: Handle, count: Out<c_int>) {
        count.set("count", ask(comm, world)?.size)
    }

    fn ncclCommUserRank(comm: Handle, rank: Out<c_int>) {
        rank.set("rank", ask(comm, world)?.rank)
    }

    fn ncclCommCuDevice(comm: Handle, device: Out<c_int>) {
        device.set("device", ask(comm, device_number)?)
    }

    fn ncclCommMemStats(comm: Handle, statistic: c_int, value: Out<u64>) {
        let memory = COMMS.get(comm)?.idle_core()?.memory_use()?;
        let statistics =
            [memory.suspendable, memory.is_suspended.into(), memory.persistent, memory.suspendable + memory.persistent];
        let found = statistics.get(statistic as usize);
        value.set("value", *found.ok_or_else(|| Error::range("stat", statistic, "an ncclCommMemStat_t"))? as u64)
    }

    fn ncclCommQueryProperties(comm: Handle, properties: Versioned<Properties>) {
        let caller = properties.read("props")?.unwrap_or_default().header;
        properties.write("props", &ask(comm, |core| properties_of(core, caller))?)
    }
}

export!(plain fn ncclTeamWorld(comm: Handle) -> Team {
    guarded_or("ncclTeamWorld", Team::default(), || ask(comm, world))
});

export!(plain fn ncclTeamLsa(comm: Handle) -> Team {
    guarded_or("ncclTeamLsa", Team::default(), || ask(comm, lsa))
});

export!(plain fn ncclTeamRail(comm: Handle) -> Team {
    guarded_or("ncclTeamRail", Team::default(), || ask(comm, rail))
});

export!(plain fn ncclTeamRankToWorld(comm: Handle, team: Team, rank: c_int) -> c_int {
    guarded_or("ncclTeamRankToWorld", -1, || Ok(translate(ask(comm, world)?, team, rank)))
});

export!(plain fn ncclTeamRankToLsa(comm: Handle, team: Team, rank: c_int) -> c_int {
    guarded_or("ncclTeamRankToLsa", -1, || Ok(translate(ask(comm, lsa)?, team, rank)))
});
