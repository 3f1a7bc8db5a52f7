//! What only a plugin can show: its versions, its loading, GPU memory, and how its connections end.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use oxccl_transport::plugin::{Options, Plugin, PluginTransport};
use oxccl_transport::{Header, Share, Span, Transport, place, trial};

use crate::compiled;
use crate::fake::Gpu;
use crate::rig::*;

crate::tests! {
    fn(u32);
    its_devices_are_described, messages_of_all_sizes_arrive, gpu_memory_is_flushed_before_its_signal,
    an_orderly_end_leaves_nothing_open
}

fn load(list: &str, name: Option<&str>) -> Result<Plugin, Vec<String>> {
    Plugin::load(Options { list: Some(list), name, ..Options::default() })
}

fn from_file(file: &std::path::Path) -> Arc<dyn Transport> {
    Arc::new(PluginTransport::new(load(file.to_str().unwrap(), None).unwrap().into(), Share::whole(2), None))
}

pub fn transport(version: u32) -> Arc<dyn Transport> {
    from_file(&compiled::plugin(version))
}

fn its_devices_are_described(version: u32) {
    let file = compiled::plugin(version).display().to_string();
    let plugin = load(&format!("absent, libm.so.6,{file}"), Some("sTRICT")).unwrap();
    assert_eq!((plugin.name(), plugin.version(), &plugin.file), ("Strict".into(), version, &file));
    let devices = plugin.devices.iter().map(|it| (&*it.name, it.megabits, it.takes_gpu_memory()));
    assert_eq!(Vec::from_iter(devices), [("strict0", 100_000, true), ("strict1", 100_000, true)]);
    assert_eq!(
        load(&format!("absent,libm.so.6,{file}"), Some("EFA")).err().unwrap(),
        [
            "the loader finds no absent or libnccl-net-absent.so; see LD_LIBRARY_PATH".into(),
            "libm.so.6 cannot be used: it has no ncclNetPlugin_v7 to v12".into(),
            format!("{file} cannot be used: its network is \"Strict\""),
        ]
    );
    assert!(load("None", None).err().unwrap().is_empty());
}

fn messages_of_all_sizes_arrive(version: u32) {
    Messages::new([0, 1, 32 << 10, (32 << 10) + 1, 512 << 10, 7, (2 << 20) + 3])
        .carry(|bytes| open(&|| transport(version), bytes));
}

fn gpu_memory_is_flushed_before_its_signal(version: u32) {
    let messages = Messages::new([1, 0, 300, 60_000, 2 << 20]);
    let bytes = messages.image.len();
    // The oldest two take GPU memory only by its address.
    let [source, target] = [&messages.image, &vec![UNTOUCHED; bytes]].map(|bytes| Gpu::holding(bytes, version < 9));
    let mut ends = open(&|| transport(version), bytes);
    let _kept = [source.register(&*ends[0].transport).unwrap(), target.register(&*ends[1].transport).unwrap()];
    for range in &messages.ranges {
        let from = Span { address: source.span.address + range.start, bytes: range.len() };
        ends[0].send(Header::PUT_SIGNAL, place(Gpu::KEY, range.start), from);
        run(&mut ends, |ends| ends[1].signal() == ends[0].queued).unwrap();
        let mut found = vec![0; range.end];
        target.file.read_exact_at(&mut found, 0).unwrap();
        assert!(found == messages.image[..range.end], "{range:?}");
    }
}

fn an_orderly_end_leaves_nothing_open(version: u32) {
    // A copy, whose counts no other test changes. Its name is the same, which must not make it the same plugin.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let file = folder.path().join("copy.so");
    std::fs::copy(compiled::plugin(version), &file).unwrap();
    trial::alone(&*from_file(&file)).unwrap();
    // SAFETY: the library is loaded already, and has these counts.
    let counts = unsafe {
        let library = libloading::Library::new(&file).unwrap();
        ["strict_unclean_closes", "strict_contexts"].map(|name| *library.get::<&AtomicI32>(name).unwrap())
    };
    assert_eq!(counts.map(|count| count.load(Relaxed)), [0, 0]);

    let mut ends = open(&|| from_file(&file), 1);
    ends[0].put(place(REGISTERED, 0), &[1]);
    deliver(&mut ends);
    drop(ends);
    assert!(counts[0].load(Relaxed) > 0, "an end that is not orderly is counted");
}
