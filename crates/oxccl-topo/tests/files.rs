//! Reading and writing topology XML.

use oxccl_topo::{GpuId, Machine, NicId, PathKind, ReadOptions, TopoError};
use proptest::prelude::*;

const TWO_HIVES: &str = include_str!("fixtures/two_hives.xml");

/// Reads a file, and checks that its dump reads back the same.
fn read_with(xml: impl AsRef<[u8]>, options: &ReadOptions) -> Result<Machine, TopoError> {
    let machine = Machine::from_xml(xml, "topo.xml", options)?;
    assert_eq!(Machine::from_xml(machine.to_xml(), "dump", &ReadOptions::default()).unwrap(), machine);
    Ok(machine)
}

fn read(xml: impl AsRef<[u8]>) -> Machine {
    read_with(xml, &ReadOptions::default()).unwrap()
}

#[track_caller]
fn assert_refused(xml: &str, options: &ReadOptions, expected: &str) {
    let error = read_with(xml, options).unwrap_err().to_string();
    assert!(error.contains(expected), "{error}");
}

/// One CPU with `count` PCI devices on buses 1 and up, each with these attributes.
fn skeleton(count: usize, attributes: &str) -> String {
    let devices: String = (1..=count).map(|bus| format!("<pci busid='0000:{bus:02x}:00.0' {attributes}/>")).collect();
    format!("<system version='1'><cpu numaid='0'>{devices}</cpu></system>")
}

#[test]
fn an_rccl_file_gives_its_devices_in_rank_order() {
    let machine = read(TWO_HIVES);
    assert_eq!(machine.gpu_by_bus_id("0000:0C:00.0"), Some(GpuId(0)));
    assert!(machine.gpus().iter().all(|gpu| gpu.arch.as_deref() == Some("gfx90a")));
    let row: Vec<_> = machine.paths()[0][1..].iter().map(|path| (path.kind, path.bandwidth)).collect();
    assert_eq!(row, [(PathKind::Xgmi, 108e9), (PathKind::Sys, 16e9), (PathKind::Sys, 12e9)]);
    assert_eq!(machine.data_nics(), [NicId(0)]);
    // Four flows share the 16 GB/s between the sockets, and each GPU has three peers.
    assert_eq!(machine.egress_bandwidth(GpuId(0), &machine.gpu_ids()), 12e9);
    let tree = machine.tree();
    let names: Vec<_> = tree[0].children[0].children.iter().map(|branch| branch.name.as_str()).collect();
    assert_eq!(names, ["GPU0", "GPU1", "NIC0"]);
    let messages: Vec<_> = machine.warnings().into_iter().map(|warning| warning.message).collect();
    assert_eq!(
        messages,
        [
            "PCIe GPU3 - CPU1 is narrow: x8 at 12.0 GB/s, above GPU3",
            "GPU2 has no near NIC: it reaches NIC0 by SYS at 12.5 GB/s",
            "GPU3 has no near NIC: it reaches NIC0 by SYS at 12.0 GB/s",
        ]
    );
}

#[test]
fn the_way_a_file_is_saved_changes_nothing() {
    let json = |machine| serde_json::to_value::<Machine>(machine).unwrap();
    let utf16 = format!("\u{feff}{TWO_HIVES}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("\u{feff}<?xml version=\"1.0\"?>{TWO_HIVES}"),
        TWO_HIVES.replace('\n', "\r\n").replace('"', "'"),
        TWO_HIVES.replace("target=\"0000:ab", "target=\"00000000:AB").replace(":0c:", ":0C:"),
        TWO_HIVES.replace("<nic>", &format!("<!-- {} <gpu/> --><later><gpu/></later><nic>", "=".repeat(200))),
        TWO_HIVES.replace("<gpu ", "<gpu model='' partitions=' ' colour='red' "),
        TWO_HIVES.replace("<system version=\"2\"", "<system xmlns='urn:x' version=\"1\""),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(json(read(&bytes)), json(read(TWO_HIVES)), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn bad_files_get_their_line_and_cause() {
    let edit = |from, to| TWO_HIVES.replacen(from, to, 1);
    let attributes: String = (0..200).map(|number| format!(" a{number}='1'")).collect();
    for (xml, expected) in [
        (edit("</gpu>", "</cpu>"), "topo.xml:8: broken XML: expected 'gpu' tag"),
        (edit("</system>", ""), "topo.xml:36: broken XML: the file ends inside an element"),
        (edit("count=\"3\"", "count=\"-3\""), "topo.xml:7: count=\"-3\" of <xgmi> is not a whole number"),
        (edit("0000:0b:00.0", "slot 4"), "topo.xml:5: busid=\"slot 4\" of <pci> is not a PCI bus id"),
        (edit("busid=\"0000:ac", "busid=\"0000:AB"), "topo.xml:28: two GPUs have the bus id 0000:ab:00.0"),
        (edit("version=\"2\"", "version=\"3\""), "topo.xml:2: version=\"3\" of <system> is not 1 (NCCL) or 2 (RCCL)"),
        ("<graphs version='1'/>".into(), "topo.xml:1: this is a graph file"),
        ("<topology/>".into(), "the root element is \"topology\""),
        ("<system/>".into(), "has no <cpu>"),
        (String::new(), "topo.xml: holds no XML element"),
        ("\n<!DOCTYPE s [<!ENTITY a 'b'>]><system>&a;</system>".into(), "topo.xml:2: has a DOCTYPE"),
        (format!("<system>{}</system>", " ".repeat(16 << 20)), "larger than 16 MiB"),
        (format!("<system>{}{}</system>", "<a>".repeat(64), "</a>".repeat(64)), "deeper than 64 levels"),
        (format!("<system{attributes}/>"), "more than 128 attributes"),
        (format!("<system>{}</system>", "<a xmlns:b='c'/>".repeat(65)), "more than 64 namespaces"),
        (format!("<system>{}</system>", "<cpu/>".repeat(257)), "more than 256 <cpu>"),
    ] {
        assert_refused(&xml, &ReadOptions::default(), expected);
    }
    let missing = Machine::from_file("no/such.xml").unwrap_err().to_string();
    assert!(missing.starts_with("cannot read no/such.xml: No such file"), "{missing}");
}

#[test]
fn names_stay_text() {
    let machine = read(TWO_HIVES.replace("ib0", "&lt;b&gt;&amp;&quot;&#10;&#x9b;2J"));
    assert_eq!(machine.nics()[0].ports[0].name, "<b>&\"  2J");
}

#[test]
fn doubtful_links_are_noted() {
    let first_note = |from, to| read(TWO_HIVES.replacen(from, to, 1)).notes()[0].clone();
    assert_eq!(first_note("count=\"3\"", "count=\"2\""), "GPU0 lists 3 xGMI to GPU1, which lists 2; took 2");
    assert!(first_note("target=\"0000:0c", "target=\"0000:0b").ends_with("the GPU itself"));
    assert!(first_note("target=\"0000:0c", "target=\"0000:77").ends_with("not described"));
    assert!(first_note("100000", "100000000").contains("kb/s"));
}

#[test]
fn a_dump_of_several_hosts_gives_the_first() {
    let machine = read(TWO_HIVES.replace("numaid=\"0\"", "host_hash='0xa'").replace("numaid=\"1\"", "host_hash='0xb'"));
    assert_eq!(machine.gpus().len(), 2);
    assert_eq!(machine.notes(), ["the file describes 2 hosts; took the first"]);
}

#[test]
fn a_skeleton_with_device_ids_gets_its_board() {
    let a100 = "class='0x030200' vendor='0x10de' device='0x20b0'";
    let machine = read(skeleton(8, a100));
    assert_eq!(machine.path(GpuId(0), GpuId(7)).kind, PathKind::Nvlink(12));
    assert!(machine.notes()[0].starts_with("inferred 8 a100 GPUs"));
    assert_eq!(read(skeleton(4, a100)).path(GpuId(0), GpuId(3)).kind, PathKind::Nvlink(4));
    assert!(read(skeleton(1, "class='0x030000' vendor='0x1a03'")).gpus().is_empty());
}

#[test]
fn a_skeleton_with_classes_loads_and_names_the_flags() {
    let gpus = skeleton(8, "class='0x030200'");
    assert!(read(&gpus).notes()[0].contains("--gpu MODEL"));
    let options = ReadOptions { gpu: Some("H100".into()), nic_speed: Some(200), ..ReadOptions::default() };
    assert_eq!(read_with(&gpus, &options).unwrap().path(GpuId(0), GpuId(7)).kind, PathKind::Nvlink(18));

    let nics = skeleton(2, "class='0x020700' link_speed='32.0 GT/s PCIe'");
    assert!(read(&nics).notes()[0].contains("--nic-speed GBITS"));
    assert_eq!(read(&nics).nics()[1].bandwidth(), 50e9);
    assert_eq!(read_with(&nics, &options).unwrap().nics()[1].bandwidth(), 25e9);
}

#[test]
fn a_skeleton_without_classes_needs_options() {
    let (bare, none) = (skeleton(5, ""), ReadOptions::default());
    let at = |bus_id: &str| vec![bus_id.parse().unwrap()];
    assert_refused(&bare, &none, "--gpu MODEL and each NIC with --nic-at BUS_ID");
    assert_refused(&bare, &ReadOptions { gpu: Some("h1".into()), ..none.clone() }, "takes v100, t4, a100");
    assert_refused(
        &bare,
        &ReadOptions { nic_at: at("09:00.0"), ..none.clone() },
        "--nic-at 0000:09:00.0: the file has no",
    );
    assert_refused(&bare, &ReadOptions { nic_speed: Some(0), ..none.clone() }, "--nic-speed");

    let options = ReadOptions { gpu: Some("a10g".into()), nic_at: at("05:00.0"), ..none.clone() };
    let machine = read_with(&bare, &options).unwrap();
    assert_eq!((machine.gpus().len(), machine.nics().len(), machine.path(GpuId(0), GpuId(1)).bandwidth), (4, 1, 24e9));
    assert_eq!(read_with(&bare, &ReadOptions { gpu_at: at("02:00.0"), ..none }).unwrap().gpus().len(), 1);
}

#[test]
fn a_file_that_lists_only_nics_has_no_gpus() {
    let at = ReadOptions { nic_at: vec!["01:00.0".parse().unwrap()], ..Default::default() };
    let model = ReadOptions { gpu: Some("h100".into()), ..Default::default() };
    for (file, options, nics) in [(skeleton(4, ""), &at, 1), (skeleton(4, r#"vendor="0x15b3""#), &model, 4)] {
        let machine = read_with(&file, options).unwrap();
        assert_eq!((machine.gpus().len(), machine.nics().len()), (0, nics));
    }
}

#[test]
fn an_option_without_effect_says_so() {
    let whole = Machine::model("h100").unwrap();
    let gpu_at = vec![whole.gpus()[0].bus_id];
    let options = ReadOptions { gpu: Some("a100".into()), gpu_at, nic_speed: Some(100), ..Default::default() };
    let machine = read_with(whole.to_xml(), &options).unwrap();
    let idle = machine.notes().iter().filter(|note| note.contains("has no effect"));
    assert_eq!(
        idle.map(|note| note.split(' ').next().unwrap()).collect::<Vec<_>>(),
        ["--gpu-at", "--gpu", "--nic-speed"]
    );
}

#[test]
fn the_xml_of_hwloc_is_named() {
    let body = r#"<topology version="2.0"><object type="Machine"/></topology>"#;
    for head in ["", r#"<!DOCTYPE topology SYSTEM "hwloc2.dtd">"#] {
        assert_refused(&format!("{head}{body}"), &ReadOptions::default(), "hwloc's XML");
    }
}

proptest! {
    #[test]
    fn a_damaged_file_is_refused_or_gives_sound_answers(
        edits in prop::collection::vec((any::<prop::sample::Index>(), "|0|-1|255|4294967295|x|0x068000|0000:0b:00.0"), 1..6),
    ) {
        let mut pieces: Vec<_> = TWO_HIVES.split('"').collect();
        for (value, text) in &edits {
            let position = 2 * value.index(pieces.len() / 2) + 1;
            pieces[position] = text;
        }
        if let Ok(machine) = read_with(pieces.join("\""), &ReadOptions::default()) {
            let gpus = machine.gpu_ids();
            prop_assert!(machine.paths().iter().flatten().all(|path| path.bandwidth.is_normal()));
            prop_assert!(machine.warnings().iter().all(|warning| !warning.devices.is_empty()));
            for found in [machine.rings(&gpus), machine.chains(&gpus)].into_iter().flatten() {
                prop_assert!(found.bandwidth > 0.0 && found.bandwidth <= found.bound.bandwidth + 1.0);
            }
        }
    }
}
