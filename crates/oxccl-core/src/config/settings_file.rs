//! NCCL's configuration files, of `NAME=VALUE` lines, which give what the environment does not.

use std::collections::HashMap;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::{Error, Result};

const MOST_BYTES: u64 = 1 << 20;

type Values = HashMap<String, String>;

/// The user's file, `NCCL_CONF_FILE` or else `~/.nccl.conf`, over `/etc/nccl.conf`. RCCL's come after each of those.
pub fn read_all(warnings: &mut Vec<String>) -> Result<Values> {
    // A home that is shared with NVIDIA's machines holds RCCL's settings for other hardware.
    let libraries: &[&str] = if Path::new("/dev/kfd").exists() { &["nccl", "rccl"] } else { &["nccl"] };
    let named = std::env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let home = std::env::home_dir().filter(|_| named.is_none());
    let in_home = home.iter().flat_map(|home| libraries.iter().map(|name| home.join(format!(".{name}.conf"))));
    let usual = in_home.chain(libraries.iter().map(|name| format!("/etc/{name}.conf").into()));
    let mut values = Values::new();
    for (path, was_named) in named.map(|path| (path, true)).into_iter().chain(usual.map(|path| (path, false))).rev() {
        values.extend(read(&path, was_named, warnings)?);
    }
    Ok(values)
}

fn read(path: &Path, was_named: bool, warnings: &mut Vec<String>) -> Result<Values> {
    let mut bytes = Vec::new();
    let about = |cause: &str| format!("the configuration file {}: {cause}", path.display());
    let outcome = match std::fs::File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes)) {
        Err(error) => {
            // A home folder that belongs to another user is common in containers.
            let usual = [ErrorKind::NotFound, ErrorKind::PermissionDenied, ErrorKind::NotADirectory];
            if was_named || !usual.contains(&error.kind()) {
                warnings.push(format!("ignoring {}", about(&error.to_string())));
            }
            Ok(Values::new())
        }
        Ok(len) if len as u64 > MOST_BYTES => Err("it is larger than 1 MiB".into()),
        Ok(_) => parse(&encoding_rs::UTF_8.decode(&bytes).0, |cause| warnings.push(format!("in {}", about(&cause)))),
    };
    outcome.map_err(|cause| Error::argument(format!("cannot read {}", about(&cause))))
}

/// As in NCCL, the first line for a name counts and a broken line is passed over, unless it is for one of oxccl's own
/// settings. Messages leave the line out, since it may hold the secret.
fn parse(text: &str, mut warn: impl FnMut(String)) -> std::result::Result<Values, String> {
    let lines = (1..).zip(text.lines().flat_map(|line| line.split('\r')).map(str::trim));
    let mut values = Values::new();
    for (number, line) in lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
        let line = line.strip_prefix("export").filter(|rest| rest.starts_with([' ', '\t'])).unwrap_or(line).trim();
        match setting(line) {
            Ok((name, value)) if values.entry(name.into()).or_insert_with(|| value.into()) != value => {
                warn(format!("line {number} sets {name} again, so it is ignored"));
            }
            Ok(_) => {}
            Err(flaw) if line.starts_with("OXCCL_") => return Err(format!("line {number} {flaw}")),
            Err(flaw) => warn(format!("line {number} {flaw}, so it is ignored")),
        }
    }
    Ok(values)
}

/// Takes quotes and comments as a shell would.
fn setting(line: &str) -> std::result::Result<(&str, &str), &'static str> {
    let is_name = |name: &str| name.trim().chars().all(|letter| letter == '_' || letter.is_ascii_alphanumeric());
    let (name, value) = line.split_once('=').filter(|(name, _)| is_name(name)).ok_or("is not NAME=VALUE")?;
    let value = match value.trim_start().split_at_checked(1) {
        Some((quote @ ("\"" | "'"), rest)) => rest.split_once(quote).ok_or("has an open quote")?.0,
        _ => value
            .match_indices('#')
            .find(|(at, _)| value[..*at].ends_with(char::is_whitespace))
            .map_or(value, |(at, _)| &value[..at]),
    };
    Ok((name.trim(), value.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_bytes(bytes: &[u8]) -> Result<(Values, Vec<String>)> {
        let (file, mut warnings) = (tempfile::NamedTempFile::new().unwrap(), Vec::new());
        std::fs::write(&file, bytes).unwrap();
        Ok((read(file.path(), true, &mut warnings)?, warnings))
    }

    #[test]
    fn a_file_as_people_save_it_reads_as_a_clean_one() {
        let values = [("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", "/tmp/a#1 b")];
        let clean = Ok((values.map(|(name, value)| (name.into(), value.into())).into(), Vec::new()));
        assert_eq!(read_bytes(b"NCCL_DEBUG=INFO\nNCCL_DEBUG_FILE=/tmp/a#1 b\n"), clean);
        let typed = "\u{feff}# caf\u{e9}\r\n\r\n export NCCL_DEBUG = INFO # loud\r\nNCCL_DEBUG_FILE='/tmp/a#1 b'";
        assert_eq!(read_bytes(typed.as_bytes()), clean);
        assert_eq!(read_bytes(typed.replace('\n', "").as_bytes()), clean);
        assert_eq!(read_bytes(&typed.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), clean);
    }

    #[test]
    fn a_broken_line_is_named_and_the_rest_counts() {
        let (values, warnings) = read_bytes(b"A=1\r\nNCCL_DEBUG INFO\r\nA=2\r\nB='\r\nC=3").unwrap();
        assert_eq!((&*values["A"], &*values["C"], values.len()), ("1", "3", 2));
        let causes = ["line 2 is not NAME=VALUE", "line 3 sets A again", "line 4 has an open quote"];
        assert!(warnings.len() == 3 && warnings.iter().zip(causes).all(|(said, cause)| said.contains(cause)));
        assert!(read_bytes(b"OXCCL_TIMEOUT 5").unwrap_err().to_string().ends_with("line 1 is not NAME=VALUE"));
    }

    #[test]
    fn a_missing_file_is_mentioned_if_it_was_named() {
        for was_named in [false, true] {
            let mut warnings = Vec::new();
            assert_eq!(read(Path::new("/no/such/file"), was_named, &mut warnings), Ok(Values::new()));
            assert_eq!(warnings.concat().contains("/no/such/file"), was_named);
        }
    }
}
