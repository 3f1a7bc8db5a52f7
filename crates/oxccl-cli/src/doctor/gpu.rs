//! What the GPU driver and the kernel compiler can do.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use oxccl_core::raw::driver::{CompilerOptions, Device, Driver, hip, nvrtc};
use oxccl_core::raw::{self, DeviceKind, Settings};

use super::Answer::{self, Absent, Present};
use super::{Finding, gin};

type Gpus = [Arc<dyn Device>];

pub fn findings(settings: &Settings) -> Vec<Finding> {
    let driver = raw::load_driver(settings);
    let gpus = match &driver {
        Ok(driver) => driver.as_deref().map_or(Ok(Vec::new()), open_all),
        Err(_) => Err(anyhow!("unknown, since the driver does not work")),
    };
    let is_cuda = matches!(&driver, Ok(Some(driver)) if driver.name() == "cuda");
    let is_hip = matches!(&driver, Ok(Some(driver)) if driver.name() == "hip");
    // A remedy is given only where there are enough GPUs for it to matter.
    let of_gpus = |name, remedy: Option<(usize, _)>, probe: &dyn Fn(&Gpus) -> Result<Answer>| match (&gpus, remedy) {
        (Err(error), _) => Finding::new(name, Err(anyhow!("{error:#}"))),
        (Ok(gpus), _) if gpus.is_empty() => Finding::new(name, Ok(Absent("no GPU is in use".into()))).moot_if(true),
        (Ok(gpus), Some((enough, remedy))) if gpus.len() >= enough => Finding::new(name, probe(gpus)).or_mend(remedy),
        (Ok(gpus), _) => Finding::new(name, probe(gpus)),
    };
    let answer = driver.clone().map_err(Into::into).map(|driver| match driver {
        Some(driver) => Present(driver.name().into()),
        None if settings.device == DeviceKind::Cpu => Absent("not asked, since OXCCL_DEVICE is cpu".into()),
        None => Absent("there is no libcuda.so.1, or it sees no GPU; and HIP has none".into()),
    });
    let for_driver = "GPUs need NVIDIA's driver 525 or ROCm 6.2 or later, and must not be hidden by \
                      CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES; the CPU needs neither";
    let for_peers = "ranks stage through host memory instead; `nvidia-smi topo -p2p r` or `amd-smi topology` shows \
                     which pairs lack it";
    let for_mps = "only if processes share a GPU, run `nvidia-cuda-mps-control -d`";
    let mut findings = vec![
        Finding::new("GPU driver", answer).or_mend(for_driver),
        of_gpus("GPUs", None, &|gpus| Ok(list(gpus))),
        Finding::new("kernel compiler", if is_hip { Ok(Present("hiprtc".into())) } else { compiler(settings) })
            .moot_if(gpus.as_ref().is_ok_and(Vec::is_empty)),
        Finding::new("kernel cache", cache(settings))
            .or_mend("set OXCCL_CACHE_DIR to a writable folder, or every process compiles the kernels anew"),
        of_gpus("peer access", Some((2, for_peers)), &|gpus| peer_access(gpus, settings)),
        of_gpus("MPS", Some((1, for_mps)), &|gpus| Ok(mps(gpus))),
        of_gpus("multicast", None, &|gpus| if is_cuda { multicast(gpus) } else { Ok(Absent("it needs CUDA".into())) }),
        of_gpus("GIN by SDMA", None, &|gpus| gin::sdma(&gpus[0], settings)),
        of_gpus("GIN by GDA", None, &|gpus| gin::gda(&gpus[0], settings)),
    ];
    if matches!(settings.device, DeviceKind::Auto | DeviceKind::Hip) && !is_cuda {
        findings.extend(
            hip::features().into_iter().map(|it| of_hip(it).moot_if(!is_hip && settings.device != DeviceKind::Hip)),
        );
    }
    findings
}

fn of_hip((name, support): (&str, oxccl_core::raw::driver::Result<hip::Support>)) -> Finding {
    let answer = support.map(|support| match support {
        hip::Support::Present(detail) => Present(detail),
        hip::Support::Absent(reason) => Absent(reason),
    });
    let (has_failed, finding) = (answer.is_err(), Finding::new(name, answer.map_err(Into::into)));
    match name {
        "HIP IPC" if has_failed => finding.or_mend("an upstream kernel's amdgpu needs HSA_ENABLE_IPC_MODE_LEGACY=0"),
        "HIP VMM" if has_failed => finding.or_mend("with HIP_VMEM_MANAGE_SUPPORT=0, windows use IPC handles"),
        _ => finding,
    }
}

fn open_all(driver: &dyn Driver) -> Result<Vec<Arc<dyn Device>>> {
    Ok((0..driver.device_count()?).map(|ordinal| driver.device(ordinal)).collect::<Result<_, _>>()?)
}

fn list(gpus: &Gpus) -> Answer {
    let lines = gpus.iter().map(|gpu| gpu.info()).map(|info| {
        let (ordinal, name, multiprocessors) = (info.ordinal, &info.name, info.multiprocessors);
        format!("{ordinal}: {name}, {}, {multiprocessors} multiprocessors, at {}", info.architecture, info.bus_id)
    });
    Present(lines.collect::<Vec<_>>().join("\n"))
}

fn compiler(settings: &Settings) -> Result<Answer> {
    match nvrtc::version(&CompilerOptions { nvrtc: settings.nvrtc.clone(), cache_dir: None }) {
        Ok((major, minor, path)) => Ok(Present(format!("NVRTC {major}.{minor} at {}", path.display()))),
        // The lines after the first are copies that were found and would not load.
        Err(error) if error.0.contains('\n') => bail!(error),
        Err(error) => Ok(Absent(error.0.replace(". ", ".\n"))),
    }
}

fn cache(settings: &Settings) -> Result<Answer> {
    let Some(folder) = crate::cache::folder(settings) else { return Ok(Absent("there is no home folder".into())) };
    let folder = std::path::absolute(folder)?;
    // The folder is made when it is first needed.
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(&folder);
    Ok(match tempfile::tempfile_in(nearest) {
        Ok(_) => Present(folder.display().to_string()),
        Err(error) => Absent(format!("{} cannot be written: {}", folder.display(), error.kind())),
    })
}

fn peer_access(gpus: &Gpus, settings: &Settings) -> Result<Answer> {
    let mut unreached = Vec::new();
    for (from, to) in gpus.iter().flat_map(|from| gpus.iter().map(move |to| (from, to.info()))) {
        if from.can_reach(&to.uuid)? != Some(true) {
            unreached.push(format!("{} to {}", from.info().ordinal, to.ordinal));
        }
    }
    Ok(match gpus.len() {
        1 => Absent("there is one GPU, so none is needed".into()),
        _ if settings.peer_level() == Some(oxccl_topo::PeerLevel::Loc) => {
            Absent("NCCL_P2P_DISABLE or NCCL_P2P_LEVEL turns it off".into())
        }
        _ if !unreached.is_empty() => Absent(format!("there is none from GPU {}", unreached.join(", "))),
        count => Present(format!("between all {count} GPUs")),
    })
}

fn mps(gpus: &Gpus) -> Answer {
    if gpus.iter().all(|gpu| gpu.info().runs_processes_together) {
        Present("processes that share a GPU run together".into())
    } else {
        Absent("processes that share a GPU take turns, which is slow; threads are not affected".into())
    }
}

fn multicast(gpus: &Gpus) -> Result<Answer> {
    for gpu in gpus {
        if gpu.multicast()?.is_none() {
            return Ok(Absent(format!("GPU {} or its driver does not support it", gpu.info().ordinal)));
        }
    }
    Ok(Present("every GPU supports it".into()))
}
