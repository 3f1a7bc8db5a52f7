//! A broadcast can end on a rank before its peers have made it, and may be that rank's last call.

use oxccl::ErrorKind::InvalidUsage;
use oxccl_core::raw::{Call, Collective, DataType};

use crate::harness::{EVERYWHERE, Ending, Job, Target};
use crate::rank::{Rank, Seat, assert_fails};

pub fn jobs() -> Vec<Job> {
    let across = |target| Job::on_hosts("last_calls::two_roots", target, &[0, 1, 2], two_roots);
    let mut jobs = Vec::from(EVERYWHERE.map(across));
    jobs.push(Job::new("last_calls::two_roots", Target::Cpu, 3, two_roots));
    jobs.push(Job::new("last_calls::a_drop_logs", Target::Cpu, 2, a_drop_logs).judged_by(logged_once));
    jobs
}

/// After a broadcast that all agree on, the last rank comes late and names `last_root`.
fn broadcast_twice(rank: &Rank, last_root: usize) -> oxccl::Result<()> {
    let (data, call) = (rank.reserve(8, false), Call::new(Collective::Broadcast, 8, DataType::U8));
    rank.run(call, data, data)?;
    if rank.rank + 1 < rank.ranks {
        return rank.run(call, data, data);
    }
    std::thread::sleep(std::time::Duration::from_millis(100));
    rank.run(Call { root: last_root, ..call }, data, data)
}

fn two_roots(seat: &Seat) {
    let parent = seat.connect();
    for (last_root, finalizes) in [(2, true), (2, false), (0, true), (0, false)] {
        let rank = Rank::without_window(parent.split(Some(0), 0, seat.config()).unwrap().unwrap(), 1 << 10);
        let end = || if finalizes { rank.comm.synchronize() } else { rank.comm.destroy() };
        match broadcast_twice(&rank, last_root).and_then(|()| end()) {
            outcome if last_root == 0 => outcome.unwrap(),
            outcome => drop(assert_fails(outcome, InvalidUsage, &["call 2 on", "root 0)", "root 2)"])),
        }
    }
}

fn a_drop_logs(seat: &Seat) {
    let outcome = broadcast_twice(&Rank::without_window(seat.connect(), 1 << 10), 1);
    assert_eq!(outcome.is_ok(), seat.rank == 0);
}

fn logged_once(ending: &Ending) {
    assert!(ending.statuses.iter().all(|status| status.success()));
    assert_eq!(ending.output.matches("ERROR call 2 on communicator \"test\" differs").count(), 1);
}
