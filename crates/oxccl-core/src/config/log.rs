//! Where messages go when the program has no `tracing` subscriber: standard error, or `NCCL_DEBUG_FILE`.

use std::fmt::Write as _;
use std::fs::File;
use std::io::Write as _;
use std::sync::LazyLock;

use parking_lot::Mutex;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Event, Level, Metadata, Subscriber, dispatcher, span};

use crate::config::settings::Settings;

/// Runs `work` so that its messages reach the program's subscriber, or else our own.
pub fn logged<T>(work: impl FnOnce() -> T) -> T {
    static OWN: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(Lines::new()));
    if dispatcher::get_default(Dispatch::is::<NoSubscriber>) { dispatcher::with_default(&OWN, work) } else { work() }
}

/// The first few since they were last taken.
static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());
const MOST_WARNINGS: usize = 16;

/// The warnings that our own log has had since this was last asked, whatever its level.
pub fn take_warnings() -> Vec<String> {
    std::mem::take(&mut WARNINGS.lock())
}

struct Lines {
    level: LevelFilter,
    host: String,
    file: Option<File>,
}

impl Lines {
    fn new() -> Self {
        let settings = Settings::get().cloned().unwrap_or_default();
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let file = settings.log_file.and_then(|pattern| {
            let expand = |part: &str| part.replace("%h", &host).replace("%p", &std::process::id().to_string());
            let path = pattern.split("%%").map(expand).collect::<Vec<_>>().join("%");
            // Ranks that share a file must not cut off one another's lines.
            let opened = File::options().create(true).append(true).open(&path);
            opened.inspect_err(|error| eprintln!("oxccl: cannot open NCCL_DEBUG_FILE {path:?}: {error}")).ok()
        });
        Self { level: settings.log_level, host, file }
    }
}

impl Subscriber for Lines {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && self.level.max(LevelFilter::WARN) >= *metadata.level()
    }

    fn event(&self, event: &Event<'_>) {
        let (level, mut text) = (*event.metadata().level(), String::new());
        event.record(&mut |_: &Field, value: &dyn std::fmt::Debug| write!(text, " {value:?}").unwrap_or_default());
        // In a forked child, it may be locked for good.
        if let Some(mut kept) = WARNINGS.try_lock().filter(|kept| level == Level::WARN && kept.len() < MOST_WARNINGS) {
            kept.push(text.trim_start().into());
        }
        if self.level < level {
            return;
        }
        let line = format!("{}:{} oxccl {level}{text}\n", self.host, std::process::id());
        // A full disk or a closed pipe must not stop the job.
        let _ = match self.file.as_ref() {
            Some(mut file) => file.write_all(line.as_bytes()),
            None => std::io::stderr().write_all(line.as_bytes()),
        };
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
