//! Builds the sysfs tree of an imagined host.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{GpuReport, Machine};

pub const AMD: &str = "0x1002";
pub const NVIDIA: &str = "0x10de";
pub const KFD: &str = "sys/class/kfd/kfd/topology/nodes";

/// A host with two NUMA nodes.
pub struct Host(TempDir);

impl Host {
    pub fn new() -> Self {
        let host = Self::bare();
        host.write("proc/cpuinfo", "processor\t: 0\nvendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 143\n");
        for (node, mask) in ["00000000,000000ff", "000000ff,00000000", "00000000,00000000"].iter().enumerate() {
            host.write(format!("sys/devices/system/node/node{node}/cpumap"), mask);
        }
        host
    }

    /// A sandbox that shows nothing.
    pub fn bare() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(path)
    }

    pub fn write(&self, path: impl AsRef<Path>, text: impl std::fmt::Display) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    fn link(&self, path: impl AsRef<Path>, target: &Path) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _already_there = symlink(target, path);
    }

    /// Sets a file of a PCI device.
    pub fn set(&self, bus_id: &str, file: &str, text: impl std::fmt::Display) {
        self.write(format!("sys/bus/pci/devices/{bus_id}/{file}"), text);
    }

    /// Adds a PCI device and its bridges, given as `root complex/root port/.../device`, and returns its bus id.
    pub fn plug(&self, route: &str, numa_node: usize, class: &str, vendor: &str) -> String {
        let (complex, devices) = route.split_once('/').unwrap();
        let mut folder = self.path(format!("sys/devices/pci0000:{complex}"));
        let mut bus_id = String::new();
        for device in devices.split('/') {
            bus_id = format!("0000:{device}");
            folder.push(&bus_id);
            self.write(folder.join("class"), "0x060400");
            self.link(format!("sys/bus/pci/devices/{bus_id}"), &folder);
            self.set(&bus_id, "max_link_speed", "32.0 GT/s PCIe");
            self.set(&bus_id, "current_link_width", 16);
            self.set(&bus_id, "numa_node", numa_node);
        }
        self.set(&bus_id, "class", class);
        self.set(&bus_id, "vendor", vendor);
        bus_id
    }

    pub fn rdma_device(&self, name: &str, bus_id: &str, state: &str) {
        self.link(format!("sys/class/infiniband/{name}/device"), &self.path(format!("sys/bus/pci/devices/{bus_id}")));
        self.write(format!("sys/class/infiniband/{name}/ports/1/state"), state);
        self.write(format!("sys/class/infiniband/{name}/ports/1/rate"), "400 Gb/sec (4X NDR)");
    }

    pub fn interface(&self, name: &str, bus_id: &str, megabits: u32) {
        self.link(format!("sys/class/net/{name}/device"), &self.path(format!("sys/bus/pci/devices/{bus_id}")));
        self.write(format!("sys/class/net/{name}/operstate"), "up");
        self.write(format!("sys/class/net/{name}/speed"), megabits);
    }

    /// Adds a KFD node at `bus:00.function`, with xGMI links as the other node, a weight and MB/s.
    pub fn kfd_node(&self, node: usize, (bus, function): (usize, usize), version: u32, links: &[(usize, u32, u32)]) {
        let location = bus << 8 | function;
        let properties =
            format!("simd_count 304\nsimd_per_cu 4\ngfx_target_version {version}\nlocation_id {location}\ndomain 0");
        self.write(format!("{KFD}/0/properties"), "cpu_cores_count 16\nsimd_count 0");
        self.write(format!("{KFD}/{node}/properties"), properties);
        self.write(format!("{KFD}/{node}/io_links/0/properties"), "type 2\nnode_to 0\nweight 20\nmax_bandwidth 64000");
        for (index, (to, weight, rate)) in links.iter().enumerate() {
            let link = format!("type 11\nnode_to {to}\nweight {weight}\nmax_bandwidth {rate}");
            self.write(format!("{KFD}/{node}/io_links/{}/properties", index + 1), link);
        }
    }

    /// Installs a stand-in for NVML, built with the given macro defined.
    pub fn nvml(&self, variant: &str) {
        self.write("nvml.c", include_str!("nvml.c"));
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-D", variant, "-o"]).arg(self.path("nvml.so")).arg(self.path("nvml.c"));
        assert!(cc.status().unwrap().success());
    }

    /// Discovers the host, or some of its GPUs, and checks that a dump reads back the same.
    pub fn discover(&self, wanted: Option<&[&str]>) -> Machine {
        self.discover_with(None, wanted)
    }

    /// The same with a topology file that has this text.
    pub fn discover_with(&self, file: Option<&str>, wanted: Option<&[&str]>) -> Machine {
        self.discover_reported(file, wanted, Vec::new())
    }

    pub fn report_on(&self, bus_id: &str) -> GpuReport {
        super::super::report_on(self.0.path(), &self.path("nvml.so"), bus_id.parse().unwrap()).unwrap()
    }

    pub fn discover_reported(&self, file: Option<&str>, wanted: Option<&[&str]>, reports: Vec<GpuReport>) -> Machine {
        let file = file.map(|text| (self.write("topology.xml", text), self.path("topology.xml")).1);
        let wanted = wanted.map(|ids| ids.iter().map(|id| id.parse().unwrap()).collect());
        let machine =
            super::super::discover(self.0.path(), &self.path("nvml.so"), file.as_deref(), wanted, reports).unwrap();
        let read_back = Machine::from_xml(machine.to_xml(), "dump", &Default::default()).unwrap();
        assert_eq!(Machine { probes: machine.probes.clone(), ..read_back }, machine);
        machine
    }
}
