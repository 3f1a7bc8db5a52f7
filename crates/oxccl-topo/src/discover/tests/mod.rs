mod host;

use self::host::{AMD, Host, KFD, NVIDIA};
use crate::{Capability, Fabric, GpuId, LinkKind, Machine, NicId, WarningKind};

fn kind(machine: &Machine, a: usize, b: usize) -> String {
    machine.path(GpuId(a), GpuId(b)).kind.to_string()
}

fn probe(machine: &Machine, name: &str) -> Capability {
    machine.probes().iter().find(|probe| probe.name == name).unwrap().capability.clone()
}

/// AMD GPUs on buses 0x13, 0x23..., each with a NIC on its switch, in a full mesh.
fn xgmi_host(gpus: usize, version: u32, partitions: usize) -> Host {
    let host = Host::new();
    for gpu in 1..=gpus {
        let (switch, numa_node) = (format!("{gpu}0/{gpu}0:01.0/{gpu}1:00.0"), (gpu - 1) / 4);
        host.plug(&format!("{switch}/{gpu}2:00.0/{gpu}3:00.0"), numa_node, "0x120000", AMD);
        let nic = host.plug(&format!("{switch}/{gpu}2:01.0/{gpu}4:00.0"), numa_node, "0x020700", "0x15b3");
        host.rdma_device(&format!("mlx5_{gpu}"), &nic, "4: ACTIVE");
        for partition in 0..partitions {
            let node = (gpu - 1) * partitions + partition + 1;
            let peers = (1..=gpus * partitions).filter(|&peer| peer != node);
            let links: Vec<_> = peers.map(|peer| (peer, 15, 64_000)).collect();
            host.kfd_node(node, (gpu * 16 + 3, partition), version, &links);
        }
    }
    host
}

#[test]
fn eight_gpu_xgmi_host() {
    let machine = xgmi_host(8, 90402, 1).discover(None);
    assert_eq!((machine.cpus().len(), machine.gpus().len(), machine.nics().len()), (2, 8, 8));
    assert_eq!(machine.gpus()[0].arch.as_deref(), Some("gfx942"));
    assert_eq!(kind(&machine, 0, 7), "XGMI");
    assert_eq!(machine.egress_bandwidth(GpuId(0), &machine.gpu_ids()), 7.0 * 48e9);
    for choice in machine.nearest_nics() {
        assert_eq!((choice.nic.0, choice.path.kind.to_string().as_str()), (choice.gpu.0, "PIX"));
    }
    assert_eq!(machine.nics()[0].bandwidth(), 50e9);
    assert_eq!((machine.warnings(), machine.notes()), (vec![], &[][..]));
    assert_eq!(probe(&machine, "KFD"), Capability::Present);
    assert!(matches!(probe(&machine, "UALoE"), Capability::Absent(_)));
    assert!(machine.to_xml().starts_with("<system version=\"2\">"));
}

#[test]
fn each_partition_has_its_number_in_the_kfd() {
    let host = xgmi_host(2, 90402, 2);
    (0..5).for_each(|node| host.write(format!("{KFD}/{node}/gpu_id"), 1000 * node));
    let sysfs = super::Sysfs::new(&host.path(""));
    let find = |bus_id: &str| super::kfd::gpu_id(&sysfs, bus_id.parse().unwrap()).map_err(|error| error.to_string());
    assert_eq!([find("0000:23:00.0"), find("0000:23:00.1")], [Ok(3000), Ok(4000)]);
    assert_eq!(find("0000:00:00.0"), Err("it lists 0 GPUs at 0000:00:00.0".into()));
    assert_eq!(find("0001:23:00.0"), Err("it lists 0 GPUs at 0001:23:00.0".into()));
}

#[test]
fn restricting_keeps_only_the_named_gpus() {
    let machine = xgmi_host(8, 90402, 1).discover(Some(&["0000:53:00.0", "0000:13:00.0", "0000:53:00.0"]));
    assert_eq!(machine.gpus().len(), 2);
    assert_eq!(machine.gpu_by_bus_id("0000:53:00.0"), Some(GpuId(1)));
    assert_eq!(machine.egress_bandwidth(GpuId(0), &[GpuId(1)]), 48e9);
    assert!(machine.notes().is_empty());
}

#[test]
fn partitions_are_one_gpu() {
    let machine = xgmi_host(2, 90402, 4).discover(Some(&["0000:13:00.2", "0000:23:00.3"]));
    assert_eq!(machine.gpus().iter().map(|gpu| gpu.partitions).collect::<Vec<_>>(), [4, 4]);
    assert_eq!(machine.gpu_by_bus_id("0000:23:00.3"), Some(GpuId(1)));
    assert_eq!(machine.gpu_by_bus_id("0000:23:00.4"), None);
    assert_eq!(machine.path(GpuId(0), GpuId(1)).bandwidth, 48e9);
}

#[test]
fn containers_that_each_show_one_amd_gpu_find_the_links_between_them() {
    let gpus = ["0000:13:00.1", "0000:23:00.0", "0000:33:00.1"];
    let containers = [0, 1, 2].map(|own| {
        let host = xgmi_host(3, 90402, 2);
        for hidden in (1..=6).filter(|node| (node - 1) / 2 != own) {
            std::fs::remove_dir_all(host.path(format!("{KFD}/{hidden}"))).unwrap();
        }
        host
    });
    let reports = containers.iter().zip(gpus).map(|(host, gpu)| host.report_on(gpu)).collect();
    let machine = containers[0].discover_reported(None, Some(&gpus), reports);
    assert!(machine.knows_gpu_links() && !containers[0].discover(Some(&gpus)).knows_gpu_links());
    assert_eq!(machine.to_xml(), xgmi_host(3, 90402, 2).discover(Some(&gpus)).to_xml());
}

#[test]
fn kfd_bundles_are_counted_and_distant_peers_are_not_neighbours() {
    let host = Host::new();
    host.kfd_node(1, (1, 0), 90010, &[(2, 15, 200_000), (3, 30, 0)]);
    host.kfd_node(2, (2, 0), 90010, &[(1, 15, 200_000), (3, 15, 50_000)]);
    host.kfd_node(3, (3, 0), 90010, &[(1, 30, 0), (2, 15, 50_000)]);
    let machine = host.discover(None);
    assert_eq!(machine.path(GpuId(0), GpuId(1)).bandwidth, 4.0 * 36e9);
    let far = machine.path(GpuId(0), GpuId(2));
    assert_eq!((far.hops.len(), far.bandwidth), (2, 36e9));
}

#[test]
fn fabric_pod_member() {
    let host = xgmi_host(4, 120500, 1);
    for gpu in 1..=4 {
        let files = [("accel_state", "active"), ("ppod_id", "0xfeed"), ("vpod_id", "3"), ("vpod_size", "72")];
        files.iter().for_each(|(file, text)| host.set(&format!("0000:{gpu}3:00.0"), &format!("ualink/{file}"), text));
    }
    let machine = host.discover(None);
    assert_eq!(probe(&machine, "UALoE"), Capability::Present);
    assert_eq!(machine.gpus()[3].fabric, Some(Fabric { pod: "0xfeed".into(), clique: 3, size: Some(72) }));
    assert_eq!(machine.egress_bandwidth(GpuId(0), &machine.gpu_ids()), 1350e9);

    host.set("0000:43:00.0", "ualink/vpod_id", 4);
    assert_eq!(kind(&host.discover(None), 0, 3), "NODE");
    host.set("0000:43:00.0", "ualink/accel_state", "error");
    assert!(matches!(probe(&host.discover(None), "UALoE"), Capability::Failed(_)));
}

#[test]
fn pcie_box() {
    let host = Host::new();
    for (route, numa_node) in [
        ("00/00:01.0/01:00.0/02:00.0/03:00.0", 0),
        ("00/00:01.0/01:00.0/02:01.0/04:00.0", 0),
        ("00/00:01.0/01:00.0/02:02.0/05:00.0/06:00.0/07:00.0", 0),
        ("00/00:02.0/08:00.0", 0),
        ("40/40:01.0/41:00.0", 0),
        ("80/80:01.0/8a:00.0", 1),
    ] {
        host.plug(route, numa_node, "0x030200", NVIDIA);
    }
    host.plug("00/00:03.0/09:00.0", 0, "0x030000", "0x1a03");
    for function in 0..2 {
        let nic = host.plug(&format!("00/00:04.0/0a:00.{function}"), 0, "0x020000", "0x15b3");
        host.interface(&format!("eth{function}"), &nic, 25_000);
        host.rdma_device(&format!("mlx5_{function}"), &nic, "1: DOWN");
    }
    host.set("0000:08:00.0", "current_link_width", 4);
    host.set("0000:40:01.0", "max_link_speed", "16.0 GT/s PCIe");

    let machine = host.discover(None);
    assert_eq!(
        (0..6).map(|peer| kind(&machine, 0, peer)).collect::<Vec<_>>(),
        ["X", "PIX", "PXB", "PHB", "NODE", "SYS"]
    );
    let rates: Vec<_> = (1..6).map(|peer| machine.path(GpuId(0), GpuId(peer)).bandwidth).collect();
    assert_eq!(rates, [48e9, 48e9, 12e9, 24e9, 22e9]);
    assert_eq!(machine.gpu_by_bus_id("00000000:8A:00.0"), Some(GpuId(5)));
    assert_eq!((machine.data_nics(), machine.nics()[0].bandwidth()), (vec![NicId(0)], 6.25e9));
    let kinds: Vec<_> = machine.warnings().iter().map(|warning| warning.kind).collect();
    assert_eq!(kinds, [WarningKind::NarrowPcie, WarningKind::NarrowPcie, WarningKind::NoNearNic]);
}

#[test]
fn a_sandbox_still_has_every_named_gpu() {
    let host = Host::bare();
    host.nvml("MISMATCH");
    let machine = host.discover(Some(&["0000:3B:00.0", "0000:3b:00.0"]));
    assert_eq!(machine.gpu_by_bus_id("0000:3b:00.0"), Some(GpuId(0)));
    assert!(machine.notes()[0].starts_with("sysfs does not show GPU 0000:3b:00.0"));
    assert!(matches!(probe(&machine, "NVML"), Capability::Absent(_)), "one GPU does not start NVML");
    assert!(machine.egress_bandwidth(GpuId(0), &[GpuId(0)]).is_normal());
}

#[test]
fn nvlink_bridge_on_an_old_nvml() {
    let host = Host::bare();
    host.nvml("BRIDGED");
    let machine = host.discover(Some(&["0000:10:00.0", "0000:20:00.0", "0000:30:00.0"]));
    assert_eq!((kind(&machine, 0, 1), kind(&machine, 0, 2)), ("NV4".into(), "PHB".into()));
    assert_eq!(machine.path(GpuId(0), GpuId(1)).hops.len(), 1);
}

#[test]
fn a_gpu_that_the_driver_hides_is_not_taken_for_one_without_links() {
    let host = Host::bare();
    host.nvml("BRIDGED");
    let [shown, hidden] = ["0000:20:00.0", "0000:30:00.0"].map(|other| host.discover(Some(&["0000:10:00.0", other])));
    assert!(shown.knows_gpu_links() && !hidden.knows_gpu_links());
    assert!(hidden.allows_peer_access(GpuId(0), GpuId(1), Some(crate::PeerLevel::Pxb)));
}

#[test]
fn nvlink_pod_member() {
    let host = Host::new();
    host.nvml("POD");
    let machine = host.discover(None);
    assert_eq!(kind(&machine, 0, 1), "NV18");
    assert_eq!(machine.gpus()[1].fabric, Some(Fabric { pod: format!("{:032x}", 0xab), clique: 7, size: None }));
    assert_eq!(machine.links().iter().find(|link| link.kind == LinkKind::C2c).unwrap().bandwidth, 225e9);
}

#[test]
fn a_failed_probe_is_not_an_absent_one() {
    let nvml = |install: &dyn Fn(&Host)| {
        let host = Host::new();
        install(&host);
        probe(&host.discover(None), "NVML")
    };
    assert!(matches!(nvml(&|_| {}), Capability::Absent(_)));
    assert!(matches!(nvml(&|host| host.nvml("NO_DRIVER")), Capability::Absent(_)));
    assert!(matches!(nvml(&|host| host.write("nvml.so", "not a library")), Capability::Failed(_)));
    assert_eq!(nvml(&|host| host.nvml("MISMATCH")), Capability::Failed("nvmlInit_v2: version mismatch (18)".into()));

    let host = xgmi_host(2, 90402, 1);
    std::fs::remove_dir_all(host.path(format!("{KFD}/2/io_links"))).unwrap();
    let machine = host.discover(None);
    assert!(matches!(probe(&machine, "KFD"), Capability::Failed(_)));
    assert!(machine.notes()[0].starts_with("the KFD probe failed"));
    assert_eq!(machine.gpus().len(), 2);
}

/// As clouds write them: made-up switches, and only bus ids for the devices. Each GPU has the other's NIC beside it.
const SKELETON: &str = r#"<system version="1"><cpu numaid="0">
    <pci busid="ffff:ff:01.0"><pci busid="0000:13:00.0"/><pci busid="0000:24:00.1"/></pci>
    <pci busid="ffff:ff:02.0"><pci busid="0000:23:00.0"/><pci busid="0000:14:00.0"/></pci>
    <pci busid="ffff:ff:03.0"><pci busid="0000:77:00.0"/></pci>
  </cpu></system>"#;

fn nearest_ports(machine: &Machine) -> Vec<&str> {
    machine.nearest_nics().iter().map(|choice| &*machine.nics()[choice.nic.0].ports[0].name).collect()
}

#[test]
fn a_file_of_bus_ids_places_what_discovery_finds() {
    let machine = xgmi_host(3, 90402, 1).discover_with(Some(SKELETON), None);
    assert_eq!(nearest_ports(&machine), ["mlx5_2", "mlx5_1", "mlx5_3"]);
    assert_eq!((kind(&machine, 0, 1), machine.nics()[0].bandwidth()), ("XGMI".into(), 50e9));
    assert_eq!(machine.links()[machine.gpus()[0].slot.uplink.0].bandwidth, 48e9);
    assert_eq!(machine.notes(), ["the topology file lacks these GPUs, which discovery placed: 0000:33:00.0"]);

    let machine = xgmi_host(3, 90402, 1).discover_with(Some(SKELETON), Some(&["0000:23:00.0"]));
    assert_eq!((nearest_ports(&machine), machine.notes().len()), (vec!["mlx5_1"], 0));
}

#[test]
fn a_nic_is_matched_by_its_address_and_keeps_the_speed_in_the_file() {
    let described = r#"<pci busid="0000:14:00.0"><nic><net name="mlx5_9" speed="200000"/></nic></pci>"#;
    let file = SKELETON.replace(r#"<pci busid="0000:14:00.0"/>"#, described);
    let machine = xgmi_host(2, 90402, 1).discover_with(Some(&file), None);
    assert_eq!(nearest_ports(&machine), ["mlx5_2", "mlx5_1"]);
    assert_eq!(machine.nics().iter().map(|nic| nic.bandwidth()).collect::<Vec<_>>(), [25e9, 50e9]);
}

#[test]
fn a_gpu_that_no_driver_knows_is_taken_from_the_file() {
    let whole = Machine::model("h100").unwrap();
    let bus_ids = [2, 5].map(|gpu| whole.gpus()[gpu].bus_id.to_string());
    let machine = Host::bare().discover_with(Some(&whole.to_xml()), Some(&[&bus_ids[0], &bus_ids[1]]));
    assert_eq!((machine.gpus().len(), kind(&machine, 0, 1)), (2, "NV18".into()));
    assert_eq!(Host::bare().discover_with(Some(SKELETON), Some(&["0000:13:00.0"])).gpus().len(), 1);
}
