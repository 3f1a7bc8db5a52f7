//! The forms that a variable's value can have. Those of NCCL's variables are read as NCCL reads them.

use std::ffi::OsString;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use oxccl_bootstrap::IpFamily;
use oxccl_topo::PeerLevel;
use tracing::level_filters::LevelFilter;

use crate::{Error, Result};

/// A century. A much longer time would overflow a deadline.
pub const LONGEST_TIMEOUT: Duration = Duration::from_secs(3_200_000_000);

/// A value, or what was expected in its place.
pub type Parsed<T> = std::result::Result<T, &'static str>;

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

pub fn choice<T: Copy>(value: &str, choices: &[(&str, T)], expected: &'static str) -> Parsed<T> {
    choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value)).map(|&(_, chosen)| chosen).ok_or(expected)
}

pub fn whole_number(value: &str) -> Parsed<usize> {
    value.parse().map_err(|_| "a whole number")
}

pub fn seconds(value: &str) -> Parsed<Duration> {
    let seconds = value.parse().ok().filter(|seconds: &f64| *seconds > 0.0);
    let seconds = seconds.map(|seconds| seconds.min(LONGEST_TIMEOUT.as_secs_f64()));
    seconds.map(Duration::from_secs_f64).ok_or("a number of seconds above zero")
}

/// One of oxccl's own, which are strict.
pub fn switch(value: &str) -> Parsed<bool> {
    choice(value, &[("0", false), ("1", true), ("false", false), ("true", true)], "0 or 1")
}

/// One of NCCL's numbers, which are C's: hexadecimal after `0x`, octal after `0`, and over at the first other letter.
pub fn integer(value: &str) -> Parsed<i64> {
    let unsigned = value.strip_prefix(['-', '+']).unwrap_or(value);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', first, ..] if first.is_ascii_hexdigit() => (16, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    let digits = digits.split(|letter: char| !letter.is_digit(radix)).next().unwrap_or_default();
    let size = i64::from_str_radix(digits, radix).map_err(|_| "a number")?;
    Ok(if value.starts_with('-') { -size } else { size })
}

/// An [`integer`] that fits `T` and lies in `range`.
pub fn within<T: TryFrom<i64>>(
    value: &str,
    range: impl std::ops::RangeBounds<i64>,
    expected: &'static str,
) -> Parsed<T> {
    integer(value)
        .ok()
        .filter(|number| range.contains(number))
        .and_then(|number| number.try_into().ok())
        .ok_or(expected)
}

pub fn positive(value: &str) -> Parsed<usize> {
    within(value, 1.., "a whole number above zero")
}

/// One of NCCL's switches, which any number but zero turns on.
pub fn nonzero(value: &str) -> Parsed<bool> {
    integer(value).map(|number| number != 0).map_err(|_| "0 or 1")
}

/// One of the switches for which NCCL takes no other number.
pub fn zero_or_one(value: &str) -> Parsed<bool> {
    within::<u8>(value, 0..=1, "0 or 1").map(|number| number == 1)
}

/// NCCL's -1 leaves the choice open.
pub fn byte(value: &str) -> Parsed<Option<u8>> {
    (integer(value) != Ok(-1)).then(|| within(value, .., "from 0 to 255, or -1")).transpose()
}

/// A number of channels, of which there is always one. NCCL's -2 stands for no setting.
pub fn channels(value: &str) -> Parsed<Option<usize>> {
    integer(value).map(|count| (count != -2).then_some(count.max(1) as usize))
}

pub fn readable_file(value: &str) -> Parsed<PathBuf> {
    rustix::fs::access(value, rustix::fs::Access::READ_OK).map(|()| value.into()).map_err(|_| "a file that can be read")
}

pub fn host_and_port(value: &str) -> Parsed<String> {
    let is_host = |host: &str| !host.is_empty() && (host.starts_with('[') || !host.contains(':'));
    let is_valid =
        value.rsplit_once(':').is_some_and(|(host, port)| is_host(host) && port.parse::<NonZeroU16>().is_ok());
    is_valid.then(|| value.into()).ok_or("HOST:PORT, with an IPv6 address in square brackets")
}

pub fn ip_family(value: &str) -> Parsed<IpFamily> {
    choice(value, &[("AF_INET", IpFamily::V4), ("AF_INET6", IpFamily::V6)], "AF_INET or AF_INET6")
}

/// Policies are flags, by name or number, joined by `|`. Those that are known count.
pub fn is_policy_zero(value: &str) -> Parsed<bool> {
    let others = ["default", "efficiency", "0", "1"].map(|name| (name, false));
    let policies = [&others[..], &["zero", "2", "3"].map(|name| (name, true))].concat();
    let known = value.split('|').filter_map(|flag| choice(flag.trim(), &policies, "").ok());
    known.reduce(|a, b| a | b).ok_or("DEFAULT, EFFICIENCY or ZERO, or 0 to 3, or several joined by |")
}

pub fn algorithms(value: &str) -> Parsed<String> {
    let expected =
        "a list of ring, tree, halving-doubling, direct, one-shot and gin, such as ^tree or ring;allreduce:tree";
    value.parse::<oxccl_plan::AlgorithmFilter>().map(|_| value.into()).map_err(|_| expected)
}

/// One of NCCL's distances, by name or by number. The numbers leave out the newer levels.
pub fn peer_level(value: &str) -> Parsed<PeerLevel> {
    use PeerLevel::*;
    let near = ["nvl", "xgmi", "nvb", "c2c"].map(|name| (name, Nvl));
    let others = [("loc", Loc), ("pix", Pix), ("pxb", Pxb), ("p2c", Pxb), ("pxn", Pxb), ("phb", Phb), ("sys", Sys)];
    let expected = "LOC, NVL, NVB, C2C, PIX, PXB, P2C, PXN, PHB, SYS or a number";
    let by_number = within::<u64>(value, .., expected).map(|level| [Loc, Pix, Pxb, Phb, Sys][level.min(4) as usize]);
    by_number.or_else(|_| choice(value, &[&near[..], &others].concat(), expected))
}

/// How far from a GPU a NIC may be, and still reach its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum GpuDirectLevel {
    Loc,
    Pix,
    Pxb,
    P2c,
    Phb,
    Sys,
}

impl GpuDirectLevel {
    /// As NCCL calls it.
    pub fn name(self) -> String {
        format!("{self:?}").to_uppercase()
    }
}

/// No NIC is as near as NVLink, and NCCL's numbers leave out the newer levels.
pub fn gpu_direct_level(value: &str) -> Parsed<GpuDirectLevel> {
    use GpuDirectLevel::*;
    peer_level(value)?;
    let by_number = integer(value).map(|level| [Loc, Pix, Pxb, Phb, Sys][level.min(4) as usize]);
    let names = [("pix", Pix), ("pxb", Pxb), ("p2c", P2c), ("pxn", P2c), ("phb", Phb), ("sys", Sys)];
    Ok(by_number.or_else(|_| choice(value, &names, "")).unwrap_or(Loc))
}

pub fn log_level(value: &str) -> Parsed<LevelFilter> {
    let levels = [
        ("none", LevelFilter::ERROR),
        ("off", LevelFilter::ERROR),
        ("error", LevelFilter::ERROR),
        ("version", LevelFilter::WARN),
        ("warn", LevelFilter::WARN),
        ("attn", LevelFilter::WARN),
        ("info", LevelFilter::INFO),
        ("abort", LevelFilter::INFO),
        ("trace", LevelFilter::TRACE),
    ];
    choice(value, &levels, "NONE, ERROR, VERSION, WARN, ATTN, INFO or TRACE")
}

#[cfg(test)]
mod tests {
    use std::ffi::CString;

    use super::*;

    #[test]
    fn numbers_are_read_as_c_reads_them() {
        for text in
            ["96", "0x60", "0X6f", "010", "089", "0", "0x", "0xg", "-1", "+7", "-0x10", "8x", "4.5", "2,3", "3é"]
        {
            // SAFETY: the string ends with a null, and the end may be left unreported.
            let in_c = unsafe { libc::strtoll(CString::new(text).unwrap().as_ptr(), std::ptr::null_mut(), 0) };
            assert_eq!(integer(text), Ok(in_c), "{text}");
        }
        for text in ["many", "-", "--1", "true", "99999999999999999999"] {
            assert!(integer(text).is_err(), "{text}");
        }
    }
}
