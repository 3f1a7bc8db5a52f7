//! The environment's settings: one typed table, parsed once.

use std::ffi::OsString;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use oxccl_bootstrap::JoinOptions;
use oxccl_transport::verbs::PortFilter;
use tracing::level_filters::LevelFilter;

use crate::{Error, Result};

/// A century. A much longer time would overflow a deadline.
pub const LONGEST_TIMEOUT: Duration = Duration::from_secs(3_200_000_000);

/// A value, or what was expected in its place.
type Parsed<T> = std::result::Result<T, &'static str>;

/// The kind of device that `OXCCL_DEVICE` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    /// A GPU if the machine has one.
    Auto,
    /// Host memory alone.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
    /// An AMD GPU.
    Hip,
    /// The test driver.
    #[cfg(feature = "host-driver")]
    Host,
}

macro_rules! settings {
    ($($variable:literal => $field:ident: $type:ty = $default:expr, $parse:expr;)*) => {
        /// Every setting; `docs/settings.md` says what each does.
        #[derive(Clone, Debug)]
        pub struct Settings {
            $(#[doc = concat!("`", $variable, "`")] pub $field: $type,)*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        impl Settings {
            /// The names of the variables.
            pub const VARIABLES: &[&str] = &[$($variable),*];

            fn parse(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
                Ok(Self { $($field: read($variable, lookup($variable), $parse)?.map_or($default, Into::into),)* })
            }
        }
    };
}

settings! {
    "NCCL_ALGO" => algorithms: Option<String> = None, algorithms;
    "NCCL_COMM_ID" => root: Option<String> = None, host_and_port;
    "NCCL_CTA_POLICY" => copy_engines: Option<bool> = None, is_policy_zero;
    "NCCL_DEBUG" => log_level: LevelFilter = LevelFilter::WARN, log_level;
    "NCCL_DEBUG_FILE" => log_file: Option<String> = None, text::<String>;
    "NCCL_GIN_ANVIL_SDMA_NUM_CHANNELS" => gin_channels: usize = 1, |value| positive(value).ok().filter(|&count| count <= 8).ok_or("1 to 8");
    "NCCL_GIN_ANVIL_SDMA_THRESHOLD" => gin_store_bytes: usize = 1024, whole_number;
    "NCCL_GIN_TYPE" => gin_type: Option<i64> = None, |value| value.parse::<i64>().map_err(|_| "a back end's number");
    "NCCL_HOSTID" => host_id: Option<String> = None, text::<String>;
    "NCCL_IB_DISABLE" => no_rdma: bool = false, switch;
    "NCCL_IB_GID_INDEX" => gid_index: Option<u8> = None, byte;
    "NCCL_IB_HCA" => rdma_ports: PortFilter = PortFilter::default(), str::parse::<PortFilter>;
    "NCCL_IB_SL" => service_level: Option<u8> = None, |value| byte(value).ok().filter(|level| *level < Some(16)).ok_or("from 0 to 15");
    "NCCL_IB_TC" => traffic_class: Option<u8> = None, byte;
    "NCCL_MAX_CTAS" => max_blocks: Option<usize> = None, positive;
    "NCCL_NET_GDR_LEVEL" => allows_gpu_direct: bool = true, gpu_direct;
    "NCCL_P2P_DISABLE" => no_peer_access: bool = false, switch;
    "NCCL_SOCKET_IFNAME" => interfaces: Option<String> = None, text::<String>;
    "NCCL_TOPO_FILE" => topology_file: Option<PathBuf> = None, text::<PathBuf>;
    "NCCL_TOPO_DUMP_FILE" => topology_dump: Option<PathBuf> = None, text::<PathBuf>;
    "OXCCL_CACHE_DIR" => cache_dir: Option<PathBuf> = None, text::<PathBuf>;
    "OXCCL_DEVICE" => device: DeviceKind = DeviceKind::Auto, device;
    "OXCCL_GIN_KERNEL_QUEUES" => has_kernel_queues: bool = false, switch;
    "OXCCL_NVRTC" => nvrtc: Option<PathBuf> = None, text::<PathBuf>;
    "OXCCL_ON_ERROR" => exits_on_unread_error: bool = true, |value| choice(value, &[("exit", true), ("return", false)], "exit or return");
    "OXCCL_SECRET" => secret: Option<String> = None, text::<String>;
    "OXCCL_SETUP_TIMEOUT" => setup_timeout: Duration = Duration::from_secs(600), seconds;
    "OXCCL_TIMEOUT" => timeout: Option<Duration> = None, seconds;
    "OXCCL_WARN_AFTER" => warn_after: Duration = Duration::from_secs(60), seconds;
}

impl Settings {
    /// This process's settings, or what is wrong with one of them.
    pub fn get() -> Result<&'static Self> {
        static SETTINGS: LazyLock<Result<Settings>> = LazyLock::new(|| {
            let files = crate::config::settings_file::read_all()?;
            Settings::parse(|name| std::env::var_os(name).or_else(|| files.get(name).map(Into::into)))
        });
        SETTINGS.as_ref().map_err(Clone::clone)
    }

    /// Those that bear on the meeting of the ranks.
    pub fn join_options(&self) -> JoinOptions {
        let (host_id, interfaces) = (self.host_id.clone(), self.interfaces.clone());
        JoinOptions { host_id, interfaces, timeout: self.setup_timeout, ..JoinOptions::default() }
    }
}

/// Reads one variable. Space around a value does not count, and an empty one gives the default.
pub fn read<T>(variable: &str, value: Option<OsString>, parse: impl Fn(&str) -> Parsed<T>) -> Result<Option<T>> {
    let Some(value) = value else { return Ok(None) };
    // The value is left out of this message, since it may be the secret.
    let text = value.to_str().ok_or_else(|| Error::argument(format!("{variable} must be UTF-8 text")))?.trim();
    let parsed = (!text.is_empty()).then(|| parse(text)).transpose();
    parsed.map_err(|expected| Error::argument(format!("{variable} is {value:?}, but must be {expected}")))
}

pub fn text<T: for<'a> From<&'a str>>(value: &str) -> Parsed<T> {
    Ok(value.into())
}

pub fn whole_number(value: &str) -> Parsed<usize> {
    value.parse().map_err(|_| "a whole number")
}

fn positive(value: &str) -> Parsed<usize> {
    value.parse().ok().filter(|&number| number > 0).ok_or("a whole number above zero")
}

fn host_and_port(value: &str) -> Parsed<String> {
    let is_host = |host: &str| !host.is_empty() && (host.starts_with('[') || !host.contains(':'));
    let is_valid =
        value.rsplit_once(':').is_some_and(|(host, port)| is_host(host) && port.parse::<NonZeroU16>().is_ok());
    is_valid.then(|| value.into()).ok_or("HOST:PORT, with an IPv6 address in square brackets")
}

/// NCCL's -1 leaves the choice open.
fn byte(value: &str) -> Parsed<Option<u8>> {
    (value != "-1").then(|| value.parse()).transpose().map_err(|_| "from 0 to 255, or -1")
}

fn seconds(value: &str) -> Parsed<Duration> {
    let seconds = value.parse().ok().filter(|seconds: &f64| *seconds > 0.0);
    let seconds = seconds.map(|seconds| seconds.min(LONGEST_TIMEOUT.as_secs_f64()));
    seconds.map(Duration::from_secs_f64).ok_or("a number of seconds above zero")
}

fn choice<T: Copy>(value: &str, choices: &[(&str, T)], expected: &'static str) -> Parsed<T> {
    choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value)).map(|&(_, chosen)| chosen).ok_or(expected)
}

fn switch(value: &str) -> Parsed<bool> {
    choice(value, &[("0", false), ("1", true), ("false", false), ("true", true)], "0 or 1")
}

/// Policies are flags, by name or number, joined by `|`.
fn is_policy_zero(value: &str) -> Parsed<bool> {
    let others = ["default", "efficiency", "0", "1"].map(|name| (name, false));
    let policies = [&others[..], &["zero", "2", "3"].map(|name| (name, true))].concat();
    let expected = "DEFAULT, EFFICIENCY or ZERO, or 0 to 3, or several joined by |";
    value.split('|').try_fold(false, |is_zero, flag| Ok(is_zero | choice(flag.trim(), &policies, expected)?))
}

fn algorithms(value: &str) -> Parsed<String> {
    let expected =
        "a list of ring, tree, halving-doubling, direct, one-shot and gin, such as ^tree or ring;allreduce:tree";
    value.parse::<oxccl_plan::AlgorithmFilter>().map(|_| value.into()).map_err(|_| expected)
}

fn gpu_direct(value: &str) -> Parsed<bool> {
    let levels = ["loc", "0", "pix", "1", "pxb", "2", "phb", "3", "sys", "4", "5"];
    choice(value, &levels.map(|level| (level, !["loc", "0"].contains(&level))), "LOC, PIX, PXB, PHB or SYS")
}

fn log_level(value: &str) -> Parsed<LevelFilter> {
    let levels = [
        ("none", LevelFilter::ERROR),
        ("version", LevelFilter::WARN),
        ("warn", LevelFilter::WARN),
        ("info", LevelFilter::INFO),
        ("abort", LevelFilter::INFO),
        ("trace", LevelFilter::TRACE),
    ];
    choice(value, &levels, "NONE, VERSION, WARN, INFO or TRACE")
}

fn device(value: &str) -> Parsed<DeviceKind> {
    let kinds = [
        ("auto", DeviceKind::Auto),
        ("cpu", DeviceKind::Cpu),
        ("cuda", DeviceKind::Cuda),
        ("hip", DeviceKind::Hip),
        #[cfg(feature = "host-driver")]
        ("host", DeviceKind::Host),
    ];
    choice(value, &kinds, "auto, cpu, cuda or hip")
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;
    use crate::config::settings_text::setting_text;

    fn with(variable: &str, value: &str) -> Result<Settings> {
        Settings::parse(|name| (name == variable).then(|| value.into()))
    }

    #[test]
    fn case_and_surrounding_space_do_not_count() {
        assert_eq!(with("OXCCL_DEVICE", " CPU\r").unwrap().device, DeviceKind::Cpu);
        assert_eq!(with("OXCCL_TIMEOUT", "0.5 ").unwrap().timeout, Some(Duration::from_millis(500)));
        assert_eq!(with("NCCL_MAX_CTAS", "").unwrap().max_blocks, None);
        for (policy, is_zero) in [("2", true), ("Efficiency | zero", true), ("1", false), ("DEFAULT", false)] {
            assert_eq!(with("NCCL_CTA_POLICY", policy).unwrap().copy_engines, Some(is_zero));
        }
    }

    #[test]
    fn the_text_of_every_default_reads_back() {
        for variable in Settings::VARIABLES {
            let text = setting_text(&Settings::default(), variable);
            assert_eq!(setting_text(&with(variable, &text).unwrap(), variable), text);
        }
    }

    #[test]
    fn a_malformed_value_names_its_variable() {
        let message = |variable, value| with(variable, value).unwrap_err().to_string();
        assert_eq!(message("OXCCL_DEVICE", "tpu"), r#"OXCCL_DEVICE is "tpu", but must be auto, cpu, cuda or hip"#);
        for value in ["-1", "nan", "5s", "0"] {
            assert!(message("OXCCL_TIMEOUT", value).starts_with("OXCCL_TIMEOUT is"));
        }
        let latin_1 = Settings::parse(|name| (name == "OXCCL_SECRET").then(|| OsString::from_vec(b"s\xe9same".into())));
        assert_eq!(latin_1.unwrap_err().to_string(), "OXCCL_SECRET must be UTF-8 text");
    }
}
