//! Reports on the built-in machines and on an awkward file, in every form.

use std::collections::BTreeSet;

use oxccl_explorer::{Drawn, Question, Report, SWEPT_HOSTS, SizePlan, Sweep};
use oxccl_plan::cluster::GinBackEnd;
use oxccl_plan::{Call, Collective, DataType};
use oxccl_topo::{Machine, ReadOptions};

fn ask(model: &str, hosts: usize, without: &[&str]) -> Result<Report, String> {
    let without = without.iter().map(|&part| part.to_owned()).collect();
    let question = Question { hosts, without, ..Question::about(model) };
    Report::new(Machine::model(model).unwrap(), &question).map_err(|error| error.to_string())
}

fn all_reduce(report: &Report, size: usize) -> &SizePlan {
    report.collectives[0].sizes.iter().find(|plan| plan.size == size).unwrap()
}

#[test]
fn json_has_the_ranks_and_rings_that_use_every_link_of_a_mesh_once() {
    let json = serde_json::to_value(ask("mi300x", 1, &[]).unwrap()).unwrap();
    let rings: Vec<Vec<usize>> = serde_json::from_value(json["rings"].clone()).unwrap();
    let steps: BTreeSet<_> = rings.iter().flat_map(|ring| (0..8).map(|at| (ring[at], ring[(at + 1) % 8]))).collect();
    assert_eq!((json["ranks"].as_u64(), rings.len(), steps.len()), (Some(8), 7, 56));
}

#[test]
fn every_model_has_rings_through_all_ranks_and_a_well_formed_diagram() {
    for (model, hosts) in Machine::models().iter().flat_map(|model| [(model.name, 1), (model.name, 3)]) {
        let report = ask(model, hosts, &[]).unwrap();
        for mut ring in report.rings.clone() {
            ring.sort_unstable();
            assert!(ring.into_iter().eq(0..report.ranks), "{model} on {hosts} hosts");
        }
        let svg = report.to_svg(Drawn::Ring(report.rings.len() - 1)).unwrap();
        let document = roxmltree::Document::parse(&svg).unwrap();
        let arrows = document.descendants().filter(|node| node.attribute("class").is_some_and(|c| c.contains("step")));
        assert!(arrows.count() >= report.machine.gpus().len() - 1, "{model} on {hosts} hosts");
        assert!(!report.to_html(Drawn::Ring(0)).unwrap().contains("NaN"), "{model} on {hosts} hosts");
    }
}

fn largest(report: &Report, collective: Collective) -> &SizePlan {
    report.collectives.iter().find(|plans| plans.name == collective.name()).unwrap().sizes.last().unwrap()
}

#[test]
fn large_calls_are_predicted_near_what_the_rings_carry() {
    use Collective::*;
    let broken = ("mi300x", &["gpu0-gpu1"][..]);
    for (model, without) in Machine::models().iter().map(|model| (model.name, &[][..])).chain([broken]) {
        let report = ask(model, 1, without).unwrap();
        let rings = report.host_rings.as_ref().unwrap().bandwidth;
        for (collectives, least) in
            [(&[AllGather, Broadcast, Gather, Scatter][..], 0.9), (&[AllReduce, ReduceScatter, Reduce], 0.6)]
        {
            for &collective in collectives {
                let share = largest(&report, collective).bus_bandwidth / rings;
                assert!(share >= least, "{collective:?} on {model} gets {share:.2} of the rings");
            }
        }
    }
    assert!(largest(&ask("h100", 2, &[]).unwrap(), AllGather).bus_bandwidth >= 340e9);
}

/// Every host more makes a chunk's pieces smaller, and with them the messages.
#[test]
fn large_calls_keep_the_nics_busy_on_many_hosts() {
    use Collective::*;
    for (hosts, least) in [(4, 300e9), (16, 300e9), (64, 250e9)] {
        let report = ask("h100", hosts, &[]).unwrap();
        for collective in [AllReduce, AllGather, ReduceScatter] {
            let predicted = largest(&report, collective).bus_bandwidth;
            assert!(predicted >= least, "{collective:?} on {hosts} hosts gets {predicted:e}");
        }
    }
}

#[test]
fn the_plan_that_would_run_is_drawn() {
    let report = ask("mi250x", 1, &[]).unwrap();
    let flows = &report.collectives[1].flows;
    for gpu in 0..8 {
        let received: f64 = flows.iter().filter(|flow| flow.to.0 == gpu).map(|flow| flow.share).sum();
        assert!((received - 7.0 / 8.0).abs() < 1e-9, "GPU {gpu} receives {received} of an allgather");
    }
    let svg = report.to_svg(Drawn::Plan(Collective::AllGather)).unwrap();
    let document = roxmltree::Document::parse(&svg).unwrap();
    let arrows = document.descendants().filter(|node| node.attribute("class").is_some_and(|it| it.contains("step")));
    assert!(arrows.count() == flows.len() && svg.contains("all_gather of 8 GiB, forwarded"));
}

#[test]
fn a_gpu_uses_all_the_nics_beside_it() {
    let link = r#"link_speed="32.0 GT/s PCIe" link_width="16""#;
    let nic = |number| {
        let port = format!(r#"<nic><net name="n{number}" dev="{number}" speed="100000" gdr="1"/></nic>"#);
        format!(r#"<pci busid="0000:2{number}:00.0" class="0x020000" {link}>{port}</pci>"#)
    };
    let bandwidth = |nics: usize| {
        let (gpu, nics) = (r#"<gpu dev="0" rank="0" sm="90"/>"#, String::from_iter((0..nics).map(nic)));
        let devices = format!(r#"<pci busid="0000:11:00.0" class="0x030200" {link}>{gpu}</pci>{nics}"#);
        let switch = format!(r#"<pci busid="0000:10:00.0" class="0x060400" {link}>{devices}</pci>"#);
        let xml = format!(r#"<system version="1"><cpu numaid="0">{switch}</cpu></system>"#);
        let machine = Machine::from_xml(xml, "test", &ReadOptions::default()).unwrap();
        let report = Report::new(machine, &Question { hosts: 2, ..Question::about("test") }).unwrap();
        (report.nics.len(), (largest(&report, Collective::AllGather).bus_bandwidth / 1e9).round())
    };
    assert_eq!([1, 4].map(bandwidth), [(1, 12.0), (4, 48.0)]);
}

#[test]
fn one_host_has_the_plans_of_the_library() {
    let (machine, report) = (Machine::model("h100").unwrap(), ask("h100", 1, &[]).unwrap());
    let domain = oxccl_gpu::local_gpus(
        oxccl_plan::Placement::new(&machine, machine.gpu_ids(), None),
        Default::default(),
        false,
        &[],
    )
    .domain();
    for shown in &report.collectives[0].sizes {
        let plan = domain.plan(&Call::new(Collective::AllReduce, shown.size / 4, DataType::F32));
        assert_eq!((&shown.algorithm, shown.channels), (&plan.algorithm.to_string(), plan.channels));
        assert_eq!(shown.seconds, f64::from(domain.predict(&plan, false)));
    }
}

#[test]
fn gin_is_shown_where_the_library_would_use_it() {
    let all_to_all = |hosts, gin, algorithms: &str| {
        // With one GPU on each host, a program has no messages to join.
        let without = (1..8).filter(|_| hosts > 1).map(|gpu| format!("gpu{gpu}")).collect();
        let question =
            Question { hosts, gin, without, algorithms: algorithms.parse().unwrap(), ..Question::about("h100") };
        let report = Report::new(Machine::model("h100").unwrap(), &question).unwrap();
        let plans = report.collectives.into_iter().find(|plans| plans.name == "all_to_all").unwrap();
        plans.sizes.into_iter().find(|plan| plan.size == 1 << 30).unwrap()
    };
    let (chosen, excluded) = (all_to_all(32, GinBackEnd::Gda, ""), all_to_all(32, GinBackEnd::Gda, "^gin"));
    assert_eq!((&*chosen.algorithm, &*chosen.protocol, &*excluded.algorithm), ("gin", "gda", "direct"));
    assert!(chosen.seconds < excluded.seconds && !chosen.limit.starts_with("NVLink"));
    assert!(excluded.alternatives.iter().any(|other| other.name == "gin" && other.seconds == chosen.seconds));
    assert_eq!(all_to_all(1, GinBackEnd::CopyEngine, "gin").algorithm, "gin");
    assert_eq!(all_to_all(65, GinBackEnd::Gda, "gin").algorithm, "direct", "its kernel takes 64 ranks");
}

#[test]
fn sums_in_the_switch_are_shown_and_proved_where_they_are_asked_for_and_possible() {
    for (model, hosts, is_able) in [("h100", 1, true), ("pod", 18, true), ("h100", 2, false), ("a100", 1, false)] {
        let machine = Machine::model(model).unwrap();
        let plain = Question { hosts, ..Question::about(model) };
        let asked = Question { summed_in_switch: vec![Collective::AllReduce], ..plain.clone() };
        let report = Report::new(machine.clone(), &asked).unwrap();
        assert_eq!(largest(&report, Collective::AllReduce).algorithm == "nvls", is_able, "{hosts} of {model}");
        assert_eq!(report.collectives[0].flows.is_empty(), hosts > 1);
        let mut sweep = Sweep::default();
        let [plain, asked] = [plain, asked].map(|question| sweep.check(&machine, &question).unwrap());
        assert!(asked.defects.is_empty() && (asked.plans > plain.plans) == is_able, "{asked:?}");
    }
}

#[test]
fn no_model_uses_gin_by_default() {
    for (model, hosts) in Machine::models().iter().flat_map(|model| [1, 2, 8].map(|hosts| (model.name, hosts))) {
        let report = ask(model, hosts, &[]).unwrap();
        let mut plans = report.collectives.iter().flat_map(|plans| &plans.sizes);
        assert!(plans.all(|plan| plan.algorithm != "gin"), "{model} on {hosts} hosts");
    }
}

#[test]
fn the_limit_is_named() {
    let limit = |model, hosts, size| all_reduce(&ask(model, hosts, &[]).unwrap(), size).limit.clone();
    assert_eq!(limit("h100", 1, 8), "latency");
    assert!(limit("h100", 1, 1 << 30).starts_with("NVLink"));
    assert!(limit("mi250x", 1, 1 << 30).starts_with("xGMI"));
    assert!(largest(&ask("pcie", 1, &[]).unwrap(), Collective::AllToAll).limit.starts_with("CPU interconnect"));
    let one_nic = ask("h100", 4, &["nic1", "nic2", "nic3", "nic4", "nic5", "nic6", "nic7"]).unwrap();
    assert!(!all_reduce(&one_nic, 1 << 30).limit.starts_with("NVLink"));
}

#[test]
fn assumptions_are_named_where_they_apply() {
    for hosts in [1, 2] {
        let report = ask("h100", hosts, &[]).unwrap();
        for form in
            [report.to_text(None), report.to_html(Drawn::Ring(0)).unwrap(), serde_json::to_string(&report).unwrap()]
        {
            assert_eq!((form.contains("are assumptions"), form.contains("not measurements")), (hosts > 1, true));
        }
    }
}

#[test]
fn a_missing_link_shows_what_is_lost() {
    let report = ask("mi300x", 1, &["gpu0-gpu1"]).unwrap();
    assert_eq!((report.losses[0].before, report.losses[0].after), (336e9, 288e9));
    assert!(report.losses.iter().any(|loss| loss.what.starts_with("all_reduce") && loss.after < loss.before));
    assert!(report.to_text(None).contains(&report.warnings[0].message));
    assert!(report.to_svg(Drawn::Ring(0)).unwrap().contains("node gpu warned"));
}

#[test]
fn names_from_a_file_stay_text() {
    let xml = include_str!("fixtures/awkward_names.xml");
    let machine = Machine::from_xml(xml, "fixture", &ReadOptions::default()).unwrap();
    let report = Report::new(machine, &Question { hosts: 2, ..Question::about("<script>\x1b[2J\n.xml") }).unwrap();
    let (text, page, svg) =
        (report.to_text(None), report.to_html(Drawn::Ring(0)).unwrap(), report.to_svg(Drawn::Ring(0)).unwrap());
    assert!(text.contains("</title><script>é&amp;") && page.contains("&lt;/title&gt;&lt;script&gt;é&amp;amp;"));
    for markup in ["<script", "<img", "<b>", "<i>"] {
        assert!(!page.contains(markup) && !svg.contains(markup), "{markup}");
    }
    roxmltree::Document::parse(&svg).unwrap();
    assert!(![text, page, svg].concat().contains(|c: char| c == '\u{202e}' || (c.is_control() && c != '\n')));
}

#[test]
fn hosts_with_one_gpu_or_none_are_shown() {
    let lone = ask("pod", 1, &["gpu1", "gpu2", "gpu3"]).unwrap();
    assert_eq!(lone.rings, [[0]]);
    let xml = r#"<system version="1"><cpu numaid="0"><nic><net name="eth0"/></nic></cpu></system>"#;
    let bare = Report::new(Machine::from_xml(xml, "bare", &ReadOptions::default()).unwrap(), &Question::about("bare"));
    let bare = bare.unwrap();
    assert!(bare.to_text(None).contains("Nothing is predicted") && bare.ranks == 0);
    for page in [lone, bare].map(|report| report.to_html(Drawn::Ring(0)).unwrap()) {
        assert!(page.contains("NIC0") && !page.contains("NaN"));
    }
}

#[test]
fn questions_that_do_not_fit_are_refused() {
    assert!(ask("h100", 0, &[]).unwrap_err().contains("--hosts takes 1 to 65536"));
    assert!(ask("h100", usize::MAX, &[]).unwrap_err().contains("--hosts takes 1 to 65536"));
    assert!(ask("pcie", 2, &["nic0", "nic1"]).unwrap_err().contains("no NIC"));
    assert!(
        ask("mi300x", 1, &[]).unwrap().to_svg(Drawn::Ring(7)).unwrap_err().to_string().contains("--ring takes 0 to 6")
    );
    let too_many =
        Sweep::default().check(&Machine::model("h100").unwrap(), &Question { hosts: 512, ..Question::about("") });
    assert!(too_many.unwrap_err().to_string().contains("at most 2048 ranks"));
}

#[test]
fn every_plan_of_every_model_is_proved() {
    let mut sweep = Sweep::default();
    for (model, hosts) in Machine::models().iter().flat_map(|model| SWEPT_HOSTS.map(|hosts| (model.name, hosts))) {
        let checked =
            sweep.check(&Machine::model(model).unwrap(), &Question { hosts, ..Question::about(model) }).unwrap();
        assert!(checked.plans > 300 && checked.defects.is_empty(), "{model}: {checked:?}");
    }
}

#[test]
fn the_hosts_of_a_rack_are_planned_as_one() {
    let report = ask("pod", 18, &["fabric"]).unwrap();
    let loss = report.losses.iter().find(|loss| loss.what.starts_with("all_reduce")).unwrap();
    assert!(loss.before > 600e9 && loss.after < 200e9, "{loss:?}");
    let [one, two] = [18, 19].map(|hosts| ask("pod", hosts, &[]).unwrap());
    assert!(all_reduce(&one, 1 << 33).limit.starts_with("NVLink") && one.trees.is_empty());
    assert_eq!(two.trees, [[None, Some(0)]]);
}
