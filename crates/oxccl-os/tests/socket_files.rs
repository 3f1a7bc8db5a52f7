//! Sockets with names in `/tmp`. The choice is for a whole process, so this test has one to itself.

use std::os::unix::net::UnixListener;
use std::path::Path;

use oxccl_os::socket_name::use_files;
use oxccl_os::unix_socket::{Connection, Listener};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};

#[test]
fn files_that_ended_processes_left_are_reused_or_removed() {
    let name = |suffix| format!("oxccl-test-{}-{suffix}", std::process::id());
    let file = |suffix| Path::new("/tmp").join(name(suffix));
    let [old, young, live] = ["old", "young", "live"].map(|suffix| UnixListener::bind(file(suffix)).unwrap());
    drop([old, young]);
    let long_ago = Timestamps { last_access: Timespec::default(), last_modification: Timespec::default() };
    for suffix in ["old", "live"] {
        utimensat(CWD, file(suffix), &long_ago, AtFlags::empty()).unwrap();
    }
    use_files();
    assert_eq!(["old", "young", "live"].map(|suffix| file(suffix).exists()), [false, true, true]);

    let listener = Listener::bind(&name("young")).unwrap().unwrap();
    assert!(Listener::bind(&name("young")).unwrap().is_none() && Listener::bind(&name("live")).unwrap().is_none());
    assert!(Connection::connect(&name("young")).unwrap().is_some());
    drop((listener, live));
    drop(Listener::bind(&name("live")).unwrap().unwrap());
    assert!(!file("young").exists() && !file("live").exists());
}
