//! What-if: the same machine without a link, a GPU or a NIC.

use crate::error::quoted;
use crate::xml::{Class, Element};
use crate::{BusId, GpuId, Machine, NicId, Node, TopoError, assemble};

const FORMS: &str = "name a GPU (gpu3), a NIC (nic1, mlx5_0), a bus id, the links between two GPUs (gpu0-gpu1), \
                     some of them (gpu0-gpu1/2, gpu0-switch/1), or the fabric between hosts (fabric)";

impl Machine {
    /// This machine without some of its parts. Names stay as they were; ids close up.
    ///
    /// A part is a GPU (`gpu3`), a NIC (`nic1`, or a port's name), either one's bus id, all the NVLinks or xGMI links
    /// between two ends (`gpu0-gpu1`, `0-1`, `gpu0-switch`), a number of those (`gpu0-switch/2`), or `fabric`.
    pub fn without(&self, parts: &[impl AsRef<str>]) -> Result<Self, TopoError> {
        let mut system = self.system.clone();
        for part in parts.iter().map(|part| part.as_ref().trim()) {
            let removed = self.remove(&mut system, part);
            let removed =
                removed.map_err(|cause| TopoError::Argument(format!("cannot remove {}: {cause}", quoted(part))))?;
            system.note(format!("removed {removed}"));
        }
        let machine = assemble::machine(system).map_err(|flaw| flaw.within("the changed machine"))?;
        if machine.gpus.is_empty() && !self.gpus.is_empty() {
            return Err(TopoError::Argument("cannot remove every GPU".to_owned()));
        }
        Ok(Self { probes: self.probes.clone(), ..machine })
    }

    /// Edits `system`, and says what went.
    fn remove(&self, system: &mut Element, part: &str) -> Result<String, String> {
        if part.eq_ignore_ascii_case("fabric") {
            self.gpus.iter().find(|gpu| gpu.fabric.is_some()).ok_or("no GPU is in a fabric between hosts")?;
            system.find_mut("gpu").into_iter().for_each(|gpu| gpu.unset("fabric_pod"));
            return Ok("the fabric between hosts".to_owned());
        }
        let Some(node) = self.node_called(part) else { return self.remove_links(system, part) };
        let name = self.name(node);
        match node {
            Node::Gpu(gpu) => {
                for other in system.find_mut("gpu") {
                    other.children.retain(|link| !self.leads_to(link, node));
                }
                let bus_id = self.gpus[gpu.0].bus_id;
                prune(system, &|pci| pci.has("gpu") && pci.bus_id("busid").is_ok_and(|id| id == bus_id));
            }
            Node::Nic(_) => prune(system, &|nic| nic.name == "nic" && is_numbered(nic, "index", &name)),
            _ => return Err(FORMS.to_owned()),
        }
        Ok(name)
    }

    fn remove_links(&self, system: &mut Element, part: &str) -> Result<String, String> {
        let part = part.strip_prefix("link:").unwrap_or(part);
        let (ends, count) = part.split_once('/').map_or((part, None), |(ends, count)| (ends, Some(count.trim())));
        let (a, b) = ends.split_once('-').ok_or_else(|| format!("there is no such device; {FORMS}"))?;
        let end = |text: &str| {
            let node = self.node_called(text).or_else(|| self.node_called(&format!("gpu{}", text.trim())));
            node.ok_or_else(|| format!("there is no GPU {}; {FORMS}", quoted(text)))
        };
        let (a, b) = (end(a)?, end(b)?);
        let between = format!("between {} and {}", self.name(a), self.name(b));
        let link = self.links.iter().find(|link| link.is_gpu_link() && link.joins(a, b));
        let link = link.ok_or_else(|| format!("there is no NVLink or xGMI link {between}"))?;
        let count = match count.map(str::parse) {
            None => link.count,
            Some(Ok(count)) if (1..=link.count).contains(&count) => count,
            Some(_) => return Err(format!("the count of links {between} must be from 1 to {}", link.count)),
        };
        let mut left = 0;
        for (from, to) in [(a, b), (b, a)] {
            let name = self.name(from);
            let gpus = system.find_mut("gpu").into_iter().filter(|_| matches!(from, Node::Gpu(_)));
            for gpu in gpus.filter(|gpu| is_numbered(gpu, "rank", &name)) {
                left = self.take_links(gpu, to, count);
            }
        }
        Ok(format!("{count} {} {between}, leaving {left}", link.kind))
    }

    /// Takes up to `count` of a `gpu` element's links to a node, and says how many are left.
    fn take_links(&self, gpu: &mut Element, to: Node, mut count: u32) -> u32 {
        let mut left = 0;
        gpu.children.retain_mut(|link| {
            if !self.leads_to(link, to) {
                return true;
            }
            let had = link.integer::<u32>("count").ok().flatten().unwrap_or(1);
            let kept = had.saturating_sub(count);
            count -= had - kept;
            left += kept;
            link.set("count", kept);
            kept > 0
        });
        left
    }

    fn leads_to(&self, link: &Element, node: Node) -> bool {
        match (link.class("tclass"), node) {
            (Some(Class::GpuSwitch), _) => node == Node::GpuSwitch,
            (_, Node::Gpu(gpu)) => link.bus_id("target").is_ok_and(|target| target == self.gpus[gpu.0].bus_id),
            _ => false,
        }
    }

    fn node_called(&self, text: &str) -> Option<Node> {
        let (name, bus_id) = (text.replace([':', ' '], "").to_ascii_uppercase(), text.parse::<BusId>().ok());
        let gpu = self.gpus.iter().position(|gpu| gpu.name == name || Some(gpu.bus_id) == bus_id);
        let nic = self.nics.iter().position(|nic| {
            nic.name == name
                || nic.ports.iter().any(|port| port.name == text)
                || (bus_id.is_some() && nic.bus_id == bus_id)
        });
        let switch = matches!(name.as_str(), "SWITCH" | "NVSWITCH").then_some(Node::GpuSwitch);
        gpu.map(|index| Node::Gpu(GpuId(index))).or(nic.map(|index| Node::Nic(NicId(index)))).or(switch)
    }
}

/// Whether `attribute` holds the number in a name such as `GPU3`.
fn is_numbered(element: &Element, attribute: &str, name: &str) -> bool {
    let number = name.trim_start_matches(char::is_alphabetic).parse::<i64>().ok();
    element.integer(attribute).is_ok_and(|own| own.is_some() && own == number)
}

/// Removes the doomed elements, and the PCI devices left empty, which would otherwise be inferred again from a dump.
fn prune(parent: &mut Element, doomed: &impl Fn(&Element) -> bool) {
    parent.children.retain_mut(|child| {
        if doomed(child) {
            return false;
        }
        let held = child.children.len();
        prune(child, doomed);
        child.name != "pci" || child.children.len() == held || child.children.iter().any(|left| left.name != "pcilink")
    });
}
