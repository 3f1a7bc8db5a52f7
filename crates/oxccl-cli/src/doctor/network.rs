//! What ranks on this host have to reach other hosts with, and which of it a job would take, as set-up would find.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use oxccl_core::raw::driver::DeviceInfo;
use oxccl_core::raw::{self, NoRdma, Settings};
use oxccl_transport::plugin::PluginTransport;
use oxccl_transport::verbs::Verbs;
use oxccl_transport::{SOCKETS, Share, VERBS, trial};

use super::Answer::{self, Absent, Present};
use super::{Finding, State};

/// A transport that works here: how to name it, and the names and PCI addresses of its NICs.
struct Usable(String, Vec<(String, Option<String>)>);

pub fn findings(settings: &Settings, warnings: &mut Vec<String>) -> [Finding; 3] {
    // The GPUs' own findings tell of any error.
    let gpu = raw::load_driver(settings).ok().flatten().and_then(|driver| driver.device(0).ok());
    // Some plugins use the thread's GPU.
    let _ = gpu.as_ref().map(|gpu| gpu.adopt_thread());
    let (gpu, mut usable) = (gpu.as_ref().map(|gpu| gpu.info()), [None, None]);
    let plugin = Finding::new("net plugin", raw::logged(|| plugin(settings, gpu, &mut usable[0])));
    let rdma = Finding::new("RDMA", rdma(settings, &mut usable[1]));
    let has_idle_nic = matches!(raw::survey_rdma(settings, 1), Err(NoRdma::Unusable(_))) || rdma.state == State::Failed;
    if has_idle_nic && usable[0].is_none() && settings.network.is_none() {
        warnings.push("this host has an RDMA NIC, but its jobs will use TCP".into());
    }
    let choice = Finding::new("between hosts", choice(settings, gpu, usable, [&plugin, &rdma]));
    [plugin, rdma, choice]
}

fn plugin(settings: &Settings, gpu: Option<&DeviceInfo>, usable: &mut Option<Usable>) -> Result<Answer> {
    let plugin = match raw::load_plugin(settings, gpu, 0) {
        Ok(plugin) => Arc::new(plugin),
        Err(reason) => return Ok(Absent(reason.unwrap_or("none is installed, or NCCL_NET_PLUGIN is none".into()))),
    };
    let mut lines = vec![format!("{}, version {}, from {}", plugin.name(), plugin.version(), plugin.file)];
    for (index, device) in plugin.devices.iter().enumerate() {
        let transport = PluginTransport::new(plugin.clone(), Share::new(0, vec![vec![index]], true), None);
        trial::alone(&transport).with_context(|| format!("{}: {} cannot send to itself", lines[0], device.name))?;
        let memory = if device.takes_gpu_memory() { "takes GPU memory" } else { "takes only host memory" };
        lines.push(format!("{} ({} Mb/s, {memory}) carried a test message to itself", device.name, device.megabits));
    }
    let nics = plugin.devices.iter().map(|device| (device.name.clone(), device.bus_id.clone()));
    *usable = Some(Usable(format!("the plugin {}", plugin.name()), nics.collect()));
    Ok(Present(lines.join("\n")))
}

fn rdma(settings: &Settings, usable: &mut Option<Usable>) -> Result<Answer> {
    let survey = match raw::survey_rdma(settings, 1) {
        Ok(survey) => survey,
        Err(reason) => return Ok(Absent(reason.to_string())),
    };
    let mut lines = Vec::new();
    for port in &survey.ports {
        lines.push(format!("{port} carried a test message to itself"));
        trial::alone(&Verbs::new(vec![port.clone()], None)).with_context(|| format!("{port} cannot send to itself"))?;
    }
    lines.extend(survey.unusable.iter().map(|reason| format!("not {reason}")));
    *usable = Some(Usable(
        "RDMA".into(),
        raw::fastest_ports(survey.ports).into_iter().map(|port| (port.name, None)).collect(),
    ));
    Ok(Present(lines.join("\n")))
}

fn choice(
    settings: &Settings,
    gpu: Option<&DeviceInfo>,
    usable: [Option<Usable>; 2],
    [plugin, rdma]: [&Finding; 2],
) -> Result<Answer> {
    let demands = |name: &str| settings.network.as_ref().is_some_and(|demand| demand.eq_ignore_ascii_case(name));
    let (Usable(name, nics), why) = match (usable, &settings.network) {
        ([Some(plugin), _], _) => (plugin, "a plugin goes before RDMA and TCP"),
        _ if demands(SOCKETS) => return Ok(Present("a job would use TCP, since NCCL_NET demands it".into())),
        ([_, Some(rdma)], None) => (rdma, "there is no plugin"),
        ([_, Some(rdma)], _) if demands(VERBS) => (rdma, "NCCL_NET demands it"),
        (_, None) => return Ok(Present("a job would use TCP, since neither a plugin nor RDMA works here".into())),
        (_, Some(demand)) => {
            let cause = if demands(VERBS) { &rdma.detail } else { &plugin.detail };
            bail!("a job on several hosts would fail, since NCCL_NET demands {demand:?}: {cause}")
        }
    };
    let names: Vec<_> = nics.iter().map(|(name, bus_id)| (&**name, bus_id.as_deref())).collect();
    let (near, refusal) = raw::nearest_nics(&names, settings, gpu.map(|gpu| &*gpu.bus_id));
    let near = Vec::from_iter(near.into_iter().map(|index| names[index].0)).join(", ");
    let mut text = format!("a job would use {name} on {near}, since {why}, if it works on every host");
    text.extend(refusal.map(|refusal| format!("\nwithout GPUDirect: {refusal}")));
    Ok(Present(text))
}
