//! The thread that takes the ranks' claims, from the first until the roster has left. It keeps a connection to the
//! first rank, and to each other only until that is in the tree.

use std::time::Instant;

use oxccl_os::{sleep_on, spawn};

use super::beacon::Beacon;
use super::registry::{Application, Registry};
use super::tree::{Branch, News, part};
use crate::net::{DOZE, Desk, Inbox, SILENCE, socket};

/// Without a thread the inbox closes, and its callers try again.
pub(crate) fn open(desk: &'static Desk, inbox: Inbox) {
    let _ = spawn("oxccl-root", move || serve(desk, inbox));
}

fn serve(desk: &Desk, inbox: Inbox) {
    socket::allow_many();
    let (started, mut registry) = (Instant::now(), Registry::default());
    let light = Beacon::of(inbox.secret()).light().unwrap_or_else(|error| {
        registry.fail(error.into(), started.elapsed());
        None
    });
    let addresses = desk.lasting_addresses();
    // The flag marks the tree's trunk.
    let mut branches: Vec<(Branch, bool)> = Vec::new();
    let roster = loop {
        let now = started.elapsed();
        if let Some(Err(error)) = light.as_ref().map(|light| light.show(&addresses)) {
            registry.fail(error.into(), now);
        }
        for caller in inbox.callers() {
            let Some(application) = caller.request::<Application>() else { continue };
            let peer = Some((application.claim.rank, application.claim.member.clone()));
            let verdict = registry.apply(application, now);
            let connection = caller.answer(&verdict);
            branches.extend(verdict.map(|parent| (Branch { connection, peer }, parent.is_none())));
        }
        branches.retain_mut(|(branch, is_trunk)| match branch.hear() {
            Some(News::Attached) => {
                registry.attached();
                *is_trunk
            }
            Some(News::Overdue(timeout)) => {
                registry.overdue(timeout, now);
                true
            }
            Some(News::Failed(failure)) => {
                registry.fail(failure, now);
                false
            }
            Some(News::Roster(_)) | None => true,
        });
        if let Some(failure) = registry.failure() {
            part(branches.drain(..).map(|(branch, _)| branch).collect(), &News::Failed(failure.clone()), || false);
        }
        let roster = registry.roster();
        if roster.is_some() || registry.is_spent(now) || registry.is_empty() {
            break roster;
        }
        let alarms = branches.iter().map(|(branch, _)| branch.connection.alarm());
        let limit = if registry.failure().is_some() { DOZE } else { SILENCE / 10 };
        sleep_on(alarms.chain(light.iter().map(|light| light.alarm())).chain([inbox.alarm()]), Some(limit));
    };
    // Closed before any rank can return, so that the id is free to be used again. The next root needs the beacon.
    drop((light, inbox));
    if let Some(roster) = roster {
        let sent = Instant::now();
        let trunk = branches.into_iter().map(|(branch, _)| branch).collect();
        part(trunk, &News::Roster(roster), || sent.elapsed() < SILENCE);
    }
}
