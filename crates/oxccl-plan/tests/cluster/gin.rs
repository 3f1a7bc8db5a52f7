//! GIN is chosen where it is cheaper or forced, and nowhere else.

use oxccl_plan::Collective::{AllGather, AllReduce, AllToAll};
use oxccl_plan::cluster::GinBackEnd::{self, CopyEngine, Gda, Proxy, Sdma};
use oxccl_plan::cluster::{Cluster, GIN_COLLECTIVES, GinResources, HostCosts, NetworkCosts};
use oxccl_plan::{AlgorithmFilter, Call, Costs, Domain, GinWish, HostLayout, Op, Path, Selector};

use crate::{call, domain};

const TCP: Option<f64> = None;
const RDMA: Option<f64> = Some(400.0);
const LARGE: usize = 1 << 24;

fn resources(back_end: GinBackEnd) -> GinResources {
    GinResources { back_end, nic_byte: NetworkCosts::of_transport(RDMA, true).byte }
}

/// `sizes` has the number of ranks on each host.
fn cluster(sizes: &[usize], transport: Option<f64>, domain: impl Fn(usize) -> Domain) -> Cluster {
    let layout = HostLayout::new((0..).zip(sizes).flat_map(|(host, &ranks)| std::iter::repeat_n(host, ranks)));
    let network = NetworkCosts::of_transport(transport, true);
    let mut kinds: Vec<_> = sizes.iter().map(|&ranks| HostCosts { domain: domain(ranks), network }).collect();
    kinds.dedup();
    Cluster::new(layout.unwrap(), kinds).unwrap()
}

fn by_gda(sizes: &[usize], transport: Option<f64>, filter: &str) -> Selector {
    Selector::new(cluster(sizes, transport, domain), filter.parse().unwrap()).with_gin(resources(Gda))
}

fn within_host(domain: Domain, back_end: GinBackEnd) -> Selector {
    Selector::new(Cluster::of_host(domain), AlgorithmFilter::default()).with_gin(resources(back_end))
}

fn over_gin(selector: &Selector, call: &Call) -> Option<f64> {
    selector.estimate(call, &Path::Gin).map(|estimate| estimate.seconds[0])
}

fn usual(selector: &Selector, call: &Call) -> f64 {
    selector.estimate(call, &selector.usual_path(call)).unwrap().seconds[0]
}

fn sizes() -> impl Iterator<Item = Call> {
    let counts = (0..30).flat_map(|bits| [1 << bits, 3 << bits]);
    counts.flat_map(|count| GIN_COLLECTIVES.map(|collective| call(collective, count, 0)))
}

#[test]
fn it_is_chosen_exactly_where_it_is_cheaper() {
    for (hosts, transport) in [(&[8; 8][..], RDMA), (&[1; 32], RDMA), (&[2, 1], TCP), (&[4; 4], TCP)] {
        let gin = by_gda(hosts, transport, "");
        // Hosts of many ranks join their messages, which over RDMA is better still.
        assert_eq!(gin.goes_over_gin(&call(AllToAll, LARGE, 0)), hosts != [8; 8], "{hosts:?}");
        for call in sizes() {
            let seconds = over_gin(&gin, &call).unwrap();
            assert_eq!(gin.goes_over_gin(&call), seconds < usual(&gin, &call), "{hosts:?}, {call}");
            assert!(seconds > usual(&gin, &Call { count: 1, ..call }), "one element goes first");
        }
    }
}

#[test]
fn an_all_reduce_stays_with_the_plan_that_sends_less() {
    assert!(sizes().all(|call| !by_gda(&[8; 2], RDMA, "").goes_over_gin(&call)));
    assert!(!by_gda(&[8; 8], RDMA, "").goes_over_gin(&call(AllReduce, LARGE, 0)));
}

#[test]
fn a_back_end_with_a_host_thread_is_never_worth_setting_up() {
    let slow = |ranks| {
        let costs = Costs { staged_byte: 3e-10, zero_copy_byte: 2e-10, ..domain(ranks).costs };
        Domain { channels: 2, costs, ..domain(ranks) }
    };
    let equal = [(2, 1), (18, 1), (64, 1), (2, 2), (32, 2), (16, 4), (2, 8), (8, 8)];
    let unequal = [vec![2, 1], vec![3, 1, 1, 1, 1], vec![8, 1], vec![8, 8, 4]];
    for hosts in equal.map(|(hosts, ranks)| vec![ranks; hosts]).into_iter().chain(unequal) {
        for transport in [TCP, Some(2.5), Some(25.0), RDMA] {
            for cluster in [cluster(&hosts, transport, domain), cluster(&hosts, transport, slow)] {
                let usual = Selector::new(cluster, AlgorithmFilter::default());
                let is_chosen = |it| usual.with_gin(resources(it)).uses_gin();
                assert_eq!([Proxy, CopyEngine, Sdma].map(is_chosen), [false; 3], "{hosts:?}, {transport:?}");
            }
        }
    }
}

#[test]
fn within_a_host_it_is_never_cheaper() {
    for (domain, back_end) in [2, 3, 8, 64].into_iter().flat_map(|ranks| GinBackEnd::ALL.map(|it| (domain(ranks), it)))
    {
        let gin = within_host(domain, back_end);
        assert!(!gin.uses_gin());
        for call in sizes() {
            let usual = f64::from(domain.predict(&domain.plan(&call), false));
            assert!(over_gin(&gin, &call).unwrap() > usual, "{back_end:?}, {call}");
        }
    }
}

#[test]
fn back_ends_differ_in_latency() {
    let seconds = |back_end| {
        let gin = within_host(domain(2), back_end);
        over_gin(&gin, &call(AllToAll, 1024, 0)).unwrap()
    };
    assert!([Sdma, CopyEngine, Gda, Proxy].map(seconds).is_sorted_by(|a, b| a < b));
}

#[test]
fn names_force_and_exclude_it() {
    use GinWish::{Allowed, Excluded, Forced};
    for (filter, wishes) in [
        ("", [Allowed; 2]),
        ("^tree", [Allowed; 2]),
        ("GIN", [Forced; 2]),
        ("^GIN", [Excluded; 2]),
        ("^ tree, gin", [Excluded; 2]),
        ("ring,tree", [Excluded; 2]),
        ("allreduce:tree", [Excluded, Allowed]),
        ("ring;alltoall: ring,gin", [Excluded, Forced]),
        ("gin;alltoall:direct", [Forced, Excluded]),
    ] {
        let gin = by_gda(&[1; 4], TCP, filter);
        assert_eq!(gin.uses_gin(), wishes != [Excluded; 2], "{filter}");
        for (collective, wish) in GIN_COLLECTIVES.into_iter().zip(wishes) {
            let choices = [1, LARGE].map(|count| gin.goes_over_gin(&call(collective, count, 0)));
            assert_eq!(choices, [wish == Forced, wish != Excluded], "{filter}, {collective:?}");
        }
    }
}

#[test]
fn what_its_kernel_cannot_do_takes_the_usual_path() {
    let gin = by_gda(&[1; 2], TCP, "gin");
    let scaled = Call { op: Op::ScaledSum, ..call(AllReduce, LARGE, 0) };
    for call in [call(AllReduce, 0, 0), call(AllGather, LARGE, 0), scaled] {
        assert_eq!((gin.goes_over_gin(&call), over_gin(&gin, &call)), (false, None));
    }
    assert!(!by_gda(&[5; 13], TCP, "gin").uses_gin());
}

#[test]
fn ranks_count_on_the_slowest_nic_and_only_on_one_back_end() {
    let (fast, slow) = (Some(resources(Gda)), Some(GinResources { back_end: Gda, nic_byte: 1e-9 }));
    assert_eq!(GinResources::common([fast, slow, fast]), slow);
    assert_eq!(GinResources::common([fast, None, fast]), None);
    assert_eq!(GinResources::common([fast, Some(resources(Proxy))]), None);
}
