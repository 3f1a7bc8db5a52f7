//! The planner's own choice of collectives over GDA, on hosts whose usual connections are slow.

use std::io;
use std::sync::Arc;

use oxccl::{Communicator, bf16};
use oxccl_core::raw::{self, Call, Collective, DataType, Settings};
use oxccl_transport::tcp::Tcp;
use oxccl_transport::{Connection, Memory, NicRoute, Registration, Stream, Transport};

use super::gda::{requests, set_fault};
use crate::case::Case;
use crate::gin_collectives::simulate;
use crate::harness::{Ending, HOST, Job, Target};
use crate::hosts::run_cases;
use crate::rank::{Rank, Setup};

const COLLECTIVES: [Collective; 2] = [Collective::AllReduce, Collective::AllToAll];
const LARGE: usize = 200_003;

pub fn jobs() -> Vec<Job> {
    let job = |name: &str, target, scenario| {
        Job::on_hosts(&format!("gda::{name}"), target, &[0, 1, 0], scenario).in_processes().with("NCCL_GIN_TYPE", "6")
    };
    let warned_once = |ending: &Ending| {
        assert!(ending.statuses.iter().all(|status| status.success()));
        assert_eq!(ending.output.matches("no collective uses GIN, although some would be faster").count(), 1);
    };
    vec![
        job("is_chosen_by_cost", HOST, is_chosen_by_cost),
        job("is_chosen_by_cost", Target::Cuda, is_chosen_by_cost).needing_cuda(),
        job("is_not_set_up_in_vain", HOST, is_not_set_up_in_vain),
        job("a_faulty_nic_is_not_chosen", HOST, a_faulty_nic_is_not_chosen).judged_by(warned_once),
    ]
}

/// TCP that tells the planner of one gigabit a second.
struct Slow;

impl Transport for Slow {
    fn open(&self, stream: Stream, route: NicRoute) -> io::Result<Box<dyn Connection>> {
        Tcp::new(0).open(stream, route)
    }

    fn register(&self, key: u64, memory: Memory<'_>) -> io::Result<Registration> {
        Tcp::new(0).register(key, memory)
    }

    fn gpu_obstacle(&self) -> Option<&str> {
        Some("it is TCP")
    }

    fn rdma_gigabits(&self) -> Option<f64> {
        Some(1.0)
    }
}

fn config(setup: &Setup) -> oxccl::Config {
    raw::with_transport(setup.config(), Arc::new(Slow))
}

fn join(setup: &Setup) -> Rank {
    Rank::new(Communicator::new(&setup.id, setup.rank, setup.job.ranks, config(setup)).unwrap(), 16 << 20)
}

/// Runs and verifies a call in several placements. Says whether it met the NIC, which the predictions must agree with.
fn goes_over_gin(rank: &Rank, collective: Collective, count: usize) -> bool {
    let (call, before) = (Call::new(collective, count, DataType::U32), requests());
    run_cases(rank, (1..4).map(|seed| Case { call, data_seed: seed, placement_seed: seed }));
    let estimate = raw::selector_of(&rank.comm).predict(&call);
    let (algorithm, seconds) = (estimate.algorithm, estimate.seconds[0] as f32);
    assert_eq!((algorithm == "gin", seconds), (requests() > before, simulate(rank, call)), "{call}");
    algorithm == "gin"
}

fn is_chosen_by_cost(setup: &Setup) {
    let rank = join(setup);
    for collective in COLLECTIVES {
        assert_eq!([4, LARGE].map(|count| goes_over_gin(&rank, collective, count)), [false, true]);
    }
    assert!(!goes_over_gin(&rank, Collective::AllGather, LARGE));

    // The first host's 257 is rounded to 256, as on every other path.
    let data = rank.buffer(&vec![bf16::from_f32(if rank.rank == 0 { 256.0 } else { 1.0 }); LARGE], true);
    rank.run(Call::new(Collective::AllReduce, LARGE, DataType::Bf16), data, data).unwrap();
    assert!(rank.read::<bf16>(data, LARGE).iter().all(|&sum| sum == bf16::from_f32(256.0)));
}

/// A queue that was made would have proved itself on the NIC.
fn is_not_set_up_in_vain(setup: &Setup) {
    let changes: [fn(&mut Settings, usize); 4] = [
        |it, _| it.algorithms = Some("^GIN".into()),
        |it, _| it.algorithms = Some("ring,direct".into()),
        |it, rank| it.has_kernel_queues = rank != 1,
        |it, rank| it.gin_type = Some(if rank == 2 { 2 } else { 6 }),
    ];
    for (number, change) in changes.into_iter().enumerate() {
        let (mut config, name) = (config(setup), format!("id-{number}"));
        change(raw::settings_of(&mut config), setup.rank);
        if setup.rank == 0 {
            setup.post(&name, &oxccl::UniqueId::new().unwrap().to_bytes());
        }
        let id = oxccl::UniqueId::from_bytes(&setup.await_post(&name).try_into().unwrap()).unwrap();
        let rank = Rank::new(Communicator::new(&id, setup.rank, setup.job.ranks, config).unwrap(), 16 << 20);
        assert!(!goes_over_gin(&rank, Collective::AllToAll, LARGE / 4));
        assert_eq!(requests(), 0);
    }
}

fn a_faulty_nic_is_not_chosen(setup: &Setup) {
    set_fault(if setup.rank == 1 { c"lossy" } else { c"" });
    let rank = join(setup);
    assert!(COLLECTIVES.iter().all(|&collective| !goes_over_gin(&rank, collective, LARGE)));
}
