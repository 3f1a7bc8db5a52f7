//! The tables and sentences that the text and the page share.

use oxccl_topo::{Node, Rings};

use crate::words::{self, gigabytes, rate, several, time};
use crate::{Report, SizePlan};

/// The most hosts whose trees are written out.
const MAX_TREE_HOSTS: usize = 32;

/// A heading that starts with this has its column aligned to the right.
const RIGHT: char = '>';

pub(crate) struct Table {
    /// Each column's heading, and whether it holds numbers.
    pub columns: Vec<(String, bool)>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    fn new<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Self {
        let columns =
            headings.map(|heading| (heading.trim_start_matches(RIGHT).to_owned(), heading.starts_with(RIGHT)));
        Self { columns: columns.into(), rows: rows.map(Vec::from).collect() }
    }
}

pub(crate) const PATH_LEGEND: &str = "NV#: that many NVLinks. XGMI: xGMI, perhaps through other GPUs. PIX, PXB: one PCI switch, or several. \
                                      PHB, NODE: through a CPU. SYS: between CPUs.";

pub(crate) const PLAN_LEGEND: &str = "Sizes and bus bandwidth are counted as in nccl-tests, on f32. Protocol and \
                                      channels are those within a host. Buffers in windows need no staging.";

pub(crate) fn plans<'a>(plans: impl Iterator<Item = &'a SizePlan>) -> Table {
    let rows = plans.map(|plan| {
        [
            words::size(plan.size),
            plan.algorithm.clone(),
            plan.protocol.clone(),
            plan.channels.to_string(),
            time(plan.seconds),
            gigabytes(plan.bus_bandwidth),
            gigabytes(plan.bus_bandwidth_in_windows),
            plan.limit.clone(),
        ]
    });
    Table::new([">size", "algorithm", "protocol", ">channels", ">time", ">bus GB/s", ">in windows", "limited by"], rows)
}

impl Report {
    pub(crate) fn summary(&self) -> String {
        let (gpus, nics) = (self.machine.gpus().len(), self.machine.nics().len());
        let (hosts, ranks) = (several(self.hosts, "host"), several(self.ranks, "GPU rank"));
        format!("{hosts} of {} and {}: {ranks}", several(gpus, "GPU"), several(nics, "NIC"))
    }

    pub(crate) fn path_table(&self) -> Table {
        let names = self.machine.gpus().iter().map(|gpu| gpu.name.clone());
        let rows = names.clone().zip(&self.paths).map(|(name, paths)| {
            let cells = paths.iter().map(|path| match path.hops.is_empty() {
                true => path.kind.to_string(),
                false => format!("{} {}", path.kind, gigabytes(path.bandwidth)),
            });
            [name].into_iter().chain(cells).collect()
        });
        Table {
            columns: [String::new()].into_iter().chain(names).map(|name| (name, false)).collect(),
            rows: rows.collect(),
        }
    }

    pub(crate) fn nic_table(&self) -> Table {
        let rows = self.nics.iter().map(|nearest| {
            let (gpu, nic) = (Node::Gpu(nearest.gpu), Node::Nic(nearest.nic));
            let (name, ports) = (self.machine.name(nic), words::details(&self.machine, nic));
            [self.machine.name(gpu), name, nearest.path.kind.to_string(), gigabytes(nearest.path.bandwidth), ports]
        });
        Table::new(["GPU", "NIC", "path", ">GB/s", "ports"], rows)
    }

    /// Each search, under a title and a sentence.
    pub(crate) fn ring_tables(&self) -> impl Iterator<Item = (&'static str, String, Table)> {
        let direct = self.direct_bandwidth.map(rate).unwrap_or_default();
        let searches = [
            (
                "Rings within a host",
                &self.host_rings,
                format!(
                    "Sending straight to every peer gets {direct}; large calls follow the links where that is faster."
                ),
            ),
            ("Rings between hosts", &self.host_chains, "Plans give each GPU its own rail instead.".to_owned()),
        ];
        searches.into_iter().filter_map(|(title, found, plans)| {
            let Rings { rings, bandwidth, bound } = found.as_ref()?;
            let (count, share) = (several(rings.len(), "ring"), 100.0 * bandwidth / bound.bandwidth);
            let (found, bound) = (rate(*bandwidth), rate(bound.bandwidth));
            let rows = rings.iter().enumerate().map(|(number, ring)| {
                let (order, limit) = (words::ring_order(&self.machine, ring), self.machine.link_name(ring.limit.link));
                [number.to_string(), order, gigabytes(ring.bandwidth), limit]
            });
            let sentence = format!("{found} in {count}: {share:.0}% of the tightest cut, {bound}. {plans}");
            Some((title, sentence, Table::new([">ring", "order of GPUs", ">GB/s", "limited by"], rows)))
        })
    }

    /// Each tree as `host(children)`, or its depth where that would be too long.
    pub(crate) fn tree_lines(&self) -> impl Iterator<Item = String> {
        fn nested(parents: &[Option<usize>], host: usize) -> String {
            let children = (0..parents.len()).filter(|&child| parents[child] == Some(host));
            let children: Vec<_> = children.map(|child| nested(parents, child)).collect();
            if children.is_empty() { host.to_string() } else { format!("{host}({})", children.join(" ")) }
        }
        self.trees.iter().enumerate().map(|(number, parents)| {
            let depth = |host: usize| std::iter::successors(parents[host], |&above| parents[above]).count();
            let levels = several((0..self.hosts).map(depth).max().unwrap_or(0), "level");
            let hosts = if self.hosts <= MAX_TREE_HOSTS { format!(": {}", nested(parents, 0)) } else { String::new() };
            format!("tree {number}, {levels} below host 0{hosts}")
        })
    }

    pub(crate) fn loss_table(&self) -> Table {
        let rows = self.losses.iter().map(|loss| {
            let percent = (100.0 * (loss.after / loss.before - 1.0)).round();
            let change = if percent == 0.0 { "none".to_owned() } else { format!("{percent:+}%") };
            [loss.what.clone(), gigabytes(loss.before), gigabytes(loss.after), change]
        });
        Table::new(["GB/s", ">before", ">after", ">change"], rows)
    }
}
