use std::thread;

use oxccl_bootstrap::{Failure, FailureKind};

pub fn in_threads<T: Send>(count: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || body(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
pub fn assert_all_fail<T>(results: Vec<Result<T, Failure>>, kind: FailureKind, ranks: &[usize], causes: &[&str]) {
    for result in results {
        let failure = result.err().expect("a rank succeeded");
        assert_eq!((failure.kind, &failure.ranks[..]), (kind, ranks), "{failure}");
        assert!(causes.iter().all(|cause| failure.message.contains(cause)), "{failure}");
    }
}
