//! What the host has: devices, limits and settings.

use std::{env, fs, io};

use anyhow::{Context, Result, anyhow};
use oxccl_core::raw::{Settings, setting_text};
use oxccl_topo::{Capability, Machine, Probe};
use rustix::process::{Resource, getrlimit};

use super::Answer::{self, Absent, Present};
use super::Finding;
use crate::output;

/// The usual default. Ranks that are threads hold several each, and more during set-up.
const ENOUGH_DESCRIPTORS: u64 = 1024;
const DESCRIBE_THE_HOST: &str = "NCCL_TOPO_FILE can describe the host";
/// What is read from the environment alone, and what build systems and NVIDIA's images set to describe an install.
const OTHER_VARIABLES: [&str; 7] =
    ["NCCL_CONF_FILE", "OXCCL_RANK", "OXCCL_RANKS", "OXCCL_JOB", "NCCL_HOME", "NCCL_ROOT", "NCCL_VERSION"];

pub fn findings(warnings: &mut Vec<String>) -> Vec<Finding> {
    let file = Settings::get().ok().and_then(|settings| settings.topology_file.as_deref());
    let mut findings = match Machine::discover_with(file, None) {
        Ok(machine) => {
            warnings.extend(machine.warnings().into_iter().map(|warning| warning.message));
            warnings.extend_from_slice(machine.notes());
            let (nodes, gpus, nics) = (machine.cpus().len(), machine.gpus().len(), machine.nics().len());
            let parts =
                [(nodes, "NUMA node"), (gpus, "GPU"), (nics, "NIC")].map(|(count, noun)| output::counted(count, noun));
            let overview = Finding::new("topology", Ok(Present(parts.join(", "))));
            // RDMA has a finding of its own.
            let probes = machine.probes().iter().filter(|probe| probe.name != "RDMA");
            [overview].into_iter().chain(probes.map(of_probe)).collect()
        }
        Err(error) => {
            let remedy = if file.is_some() { "correct NCCL_TOPO_FILE, or unset it" } else { DESCRIBE_THE_HOST };
            vec![Finding::new("topology", Err(error.into())).or_mend(remedy)]
        }
    };
    findings.extend([
        Finding::new("interfaces", interfaces()),
        Finding::new("locked memory", Ok(locked_memory())),
        Finding::new("descriptors", Ok(descriptors())).or_mend("raise the limit with `ulimit -n`"),
        Finding::new("SIMD", Ok(Present(oxccl_cpu::simd_level().into()))),
        Finding::new("settings", settings()).or_mend("correct the variable, or unset it"),
    ]);
    warnings.extend(Settings::get().iter().flat_map(|settings| settings.warnings.clone()));
    warnings.extend(Settings::get().iter().flat_map(|settings| settings.join_options().filter().flaws()));
    let names = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    let is_read = |name: &str| Settings::VARIABLES.contains(&name) || OTHER_VARIABLES.contains(&name);
    let ignored = names.filter(|name| (name.starts_with("NCCL_") || name.starts_with("OXCCL_")) && !is_read(name));
    warnings.extend(ignored.map(|name| format!("{name} is set, but is not one of oxccl's settings")));
    findings
}

fn of_probe(probe: &Probe) -> Finding {
    let answer = match &probe.capability {
        Capability::Present => Ok(Present("it answered".into())),
        Capability::Absent(reason) => Ok(Absent(reason.clone())),
        Capability::Failed(error) => Err(anyhow!("{error}")),
    };
    let has_failed = answer.is_err();
    let finding = Finding::new(probe.name, answer);
    if has_failed { finding.or_mend(DESCRIBE_THE_HOST) } else { finding }
}

fn interfaces() -> Result<Answer> {
    const FOLDER: &str = "/sys/class/net";
    let entries = match fs::read_dir(FOLDER) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Absent(format!("there is no {FOLDER}"))),
        entries => entries
            .and_then(Iterator::collect::<io::Result<Vec<_>>>)
            .with_context(|| format!("cannot list {FOLDER}"))?,
    };
    let describe = |entry: fs::DirEntry| {
        let state = fs::read_to_string(entry.path().join("operstate")).ok()?;
        (entry.file_name() != "lo").then(|| format!("{} ({})", entry.file_name().display(), state.trim()))
    };
    let mut found: Vec<_> = entries.into_iter().filter_map(describe).collect();
    found.sort();
    Ok(if found.is_empty() { Absent("there is none but loopback".into()) } else { Present(found.join(", ")) })
}

fn locked_memory() -> Answer {
    match getrlimit(Resource::Memlock).current {
        None => Present("unlimited, as RDMA needs".into()),
        Some(limit) => {
            Absent(format!("{} at most; a large job on RDMA needs `ulimit -l unlimited`", output::bytes(limit)))
        }
    }
}

fn descriptors() -> Answer {
    match getrlimit(Resource::Nofile).current {
        None => Present("unlimited".into()),
        Some(limit @ ENOUGH_DESCRIPTORS..) => Present(format!("up to {limit}")),
        Some(limit) => Absent(format!("only {limit} may be open, and a large job may need {ENOUGH_DESCRIPTORS}")),
    }
}

fn settings() -> Result<Answer> {
    let defaults = Settings::default();
    let changed = oxccl::settings()?.into_iter().filter(|(name, value)| *value != setting_text(&defaults, name));
    let set: Vec<_> = changed.map(|(name, value)| format!("{name}={value}")).collect();
    Ok(Present(if set.is_empty() { "all are at their defaults".into() } else { set.join("\n") }))
}
