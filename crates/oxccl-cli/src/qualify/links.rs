//! Chooses the pairs of ranks and of NICs to test, and tests them so that no two share a host at one time.

use anyhow::Result;
use oxccl_core::raw::{self, Call, Collective, DataType};
use oxccl_transport::VERBS;

use super::findings::slow_links;
use super::members::{Members, gather};
use super::pair::{Figures, Pair};
use super::report::Link;

/// Up to this many ranks, every pair is tested.
const FEW_RANKS: usize = 16;
/// Otherwise a host is tested against so many after it. With more than one, a bad NIC differs from its partners.
const PARTNERS: usize = 2;

/// Two ranks, lower first, and for a test of NICs the index of each one's.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Test {
    ranks: [usize; 2],
    nics: Option<[usize; 2]>,
}

/// With all ranks, which get the same `links`: two for each test.
pub fn test(members: &Members<'_>, bytes: usize, rounds: u64, all_pairs: bool, links: &mut Vec<Link>) -> Result<()> {
    let nics: Vec<_> = members.ranks.iter().map(|rank| rank.nics.len()).collect();
    let tests = choose(&members.hosts(), &nics, all_pairs);
    members.tell(format_args!("testing {}", crate::output::counted(tests.len(), "link")));
    run(members, &tests, bytes, rounds, links)?;

    // Another program may have been in the way once.
    let is_suspect = |test: &Test, link: &Link| {
        [link.from.min(link.to), link.from.max(link.to)] == test.ranks
            && link.nics == nic_names(members, test, link.from)
    };
    let slow = slow_links(links);
    let suspects =
        Vec::from_iter(tests.into_iter().filter(|test| slow.iter().any(|it| is_suspect(test, &links[it.0]))));
    let mut again = Vec::new();
    run(members, &suspects, bytes, 1, &mut again)?;
    for new in again {
        let old = links.iter_mut().find(|old| (old.from, old.to, &old.nics) == (new.from, new.to, &new.nics));
        old.expect("it has been tested before").merge(new);
    }
    Ok(())
}

/// `nics` has how many each rank can test.
fn choose(hosts: &[Vec<usize>], nics: &[usize], all_pairs: bool) -> Vec<Test> {
    let (mut tests, all_pairs) = (Vec::new(), all_pairs || nics.len() <= FEW_RANKS);
    let mut add = |mut ranks: [usize; 2], mut nics: Option<[usize; 2]>| {
        if ranks[0] > ranks[1] {
            ranks.reverse();
            nics.iter_mut().for_each(|nics| nics.reverse());
        }
        tests.push(Test { ranks, nics });
    };
    for (number, own) in hosts.iter().enumerate() {
        own.iter().enumerate().for_each(|(index, &a)| own[index + 1..].iter().for_each(|&b| add([a, b], None)));
        for (distance, theirs) in (1..).zip(&hosts[number + 1..]) {
            let is_partner = distance.min(hosts.len() - distance) <= PARTNERS;
            if all_pairs {
                own.iter().for_each(|&a| theirs.iter().for_each(|&b| add([a, b], None)));
            } else if is_partner {
                (0..own.len().max(theirs.len()))
                    .for_each(|at| add([own[at % own.len()], theirs[at % theirs.len()]], None));
            }
            let (ranks, counts) = ([own[0], theirs[0]], [nics[own[0]], nics[theirs[0]]]);
            if is_partner && !counts.contains(&0) {
                (0..counts[0].max(counts[1])).for_each(|at| add(ranks, Some(counts.map(|count| at % count))));
            }
        }
    }
    tests
}

fn run(members: &Members<'_>, tests: &[Test], bytes: usize, rounds: u64, links: &mut Vec<Link>) -> Result<()> {
    let (mut left, rank) = (tests.to_vec(), members.world.rank());
    while !left.is_empty() {
        let mut is_busy = vec![false; members.ranks.len()];
        let fits = |test: &mut Test| {
            let hosts = test.ranks.map(|rank| members.ranks[rank].host_number);
            let fits = hosts.iter().all(|&host| !is_busy[host]);
            hosts.into_iter().for_each(|host| is_busy[host] |= fits);
            fits
        };
        let own = left.extract_if(.., fits).filter(|test| test.ranks.contains(&rank)).last();
        let mut config =
            members.config(own.map_or(String::new(), |test| format!("link {}-{}", test.ranks[0], test.ranks[1])));
        if let Some([nic, _]) = own.and_then(|test| nic_names(members, &test, rank)) {
            let settings = raw::settings_of(&mut config);
            // No other NIC or network may stand in for it.
            settings.network.clone_from(&members.network);
            match members.network.as_deref() {
                Some(VERBS) => settings.rdma_ports = format!("={nic}").parse().map_err(anyhow::Error::msg)?,
                _ => settings.interfaces = Some(format!("={nic}")),
            }
        }
        let mut fallback = None;
        let outcome = members.on_child(own.map(|test| test.ranks[0] as u32), config, |comm| {
            if raw::is_through_host(comm)
                && own.is_some_and(|it| members.ranks[it.ranks[0]].bus_id != members.ranks[it.ranks[1]].bus_id)
            {
                // Set-up warns only if a link that should work does not.
                fallback = gather(comm, &raw::take_warnings())?.concat().pop();
            }
            let pair = Pair::new(comm, bytes, own.is_some_and(|test| test.nics.is_some()))?;
            Ok([pair.test(0, rounds)?, pair.test(1, rounds)?][comm.rank()].clone())
        })?;
        let sent = own.zip(outcome).map(|(test, outcome)| describe(members, test, bytes, outcome, fallback));
        links.extend(gather(members.world, &sent)?.into_iter().flatten());
    }
    Ok(())
}

/// That of `rank` comes first.
fn nic_names(members: &Members<'_>, test: &Test, rank: usize) -> Option<[String; 2]> {
    let (nics, first) = (test.nics?, usize::from(test.ranks[1] == rank));
    Some([first, 1 - first].map(|side| members.ranks[test.ranks[side]].nics[nics[side]].name.clone()))
}

/// The direction in which this rank has sent.
fn describe(
    members: &Members<'_>,
    test: Test,
    bytes: usize,
    outcome: Result<Figures, String>,
    fallback: Option<String>,
) -> Link {
    let (from, network) = (members.world.rank(), members.network.clone().unwrap_or_default());
    let to = test.ranks[0] + test.ranks[1] - from;
    let (sender, receiver) = (&members.ranks[from], &members.ranks[to]);
    let path = members.machine.as_ref().and_then(|machine| {
        let [a, b] = [sender, receiver].map(|rank| machine.gpu_by_bus_id(rank.bus_id.as_ref()?));
        Some(machine.path(a?, b?))
    });
    let (kind, rated_gb_s) = match test.nics {
        Some(nics) => {
            let [a, b] = [0, 1].map(|side| members.ranks[test.ranks[side]].nics[nics[side]].rated_gb_s);
            let rated = a.zip(b).map(|(a, b)| a.min(b));
            (rated.map_or(format!("{network} NIC"), |rated| format!("{network} NIC of {} Gb/s", 8.0 * rated)), rated)
        }
        None if sender.host_number != receiver.host_number => (network, None),
        None if sender.bus_id.is_none() => (Link::SHARED_MEMORY.into(), None),
        None if sender.bus_id == receiver.bus_id => ("one GPU".into(), None),
        None => path.map_or(("GPU to GPU".into(), None), |path| (path.kind.to_string(), Some(path.bandwidth / 1e9))),
    };
    let predict = |bytes| {
        let call = Call { root: to, ..Call::new(Collective::Send, bytes, DataType::U8) };
        test.nics.is_none().then(|| raw::selector_of(members.world).predict_transfer(from, &call))
    };
    Link {
        from,
        to,
        nics: nic_names(members, &test, from),
        kind,
        rated_gb_s,
        predicted_latency_us: predict(8).map(|seconds| seconds * 1e6),
        predicted_gb_s: predict(bytes).map(|seconds| bytes as f64 / seconds / 1e9),
        error: outcome.as_ref().err().cloned().or(fallback),
        measured: outcome.ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_a_large_job_each_rank_and_nic_meets_four_other_hosts() {
        let hosts = Vec::from_iter((0..7).map(|host| vec![host, host + 7, host + 14]));
        let tests = choose(&hosts, &[2; 21], false);
        for rank in 0..21 {
            let own = || tests.iter().filter(|test| test.ranks.contains(&rank));
            let count = |is_far: bool| {
                own().filter(|test| test.nics.is_none() && (test.ranks[0] % 7 != test.ranks[1] % 7) == is_far).count()
            };
            let of_second_nic = own().filter(|test| test.nics == Some([1, 1])).count();
            assert_eq!([count(false), count(true), of_second_nic], [2, 4, if rank < 7 { 4 } else { 0 }]);
        }
        assert_eq!(choose(&hosts, &[0; 21], true).len(), 21 * 20 / 2);
    }
}
