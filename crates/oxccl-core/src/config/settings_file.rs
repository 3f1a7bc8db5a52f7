//! NCCL's configuration files, of `NAME=VALUE` lines, which give what the environment does not.

use std::collections::HashMap;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::{Error, Result};

const MOST_BYTES: u64 = 1 << 20;

/// The user's file, `NCCL_CONF_FILE` or else `~/.nccl.conf`, over `/etc/nccl.conf`.
pub fn read_all() -> Result<HashMap<String, String>> {
    let mut values = read(Path::new("/etc/nccl.conf"), false)?;
    match std::env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()) {
        Some(path) => values.extend(read(&PathBuf::from(path), true)?),
        None => values.extend(
            std::env::home_dir().map(|home| read(&home.join(".nccl.conf"), false)).transpose()?.unwrap_or_default(),
        ),
    }
    Ok(values)
}

fn read(path: &Path, was_named: bool) -> Result<HashMap<String, String>> {
    let mut bytes = Vec::new();
    let outcome = match std::fs::File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes)) {
        // A home folder that belongs to another user is common in containers.
        Err(error)
            if !was_named
                && matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::PermissionDenied | ErrorKind::NotADirectory
                ) =>
        {
            Ok(HashMap::new())
        }
        Err(error) => Err(error.to_string()),
        Ok(len) if len as u64 > MOST_BYTES => Err("it is larger than 1 MiB".into()),
        Ok(_) => parse(&encoding_rs::UTF_8.decode(&bytes).0),
    };
    outcome.map_err(|cause| Error::argument(format!("cannot read the configuration file {}: {cause}", path.display())))
}

/// Takes lines as a shell would: with `export`, quotes and comments. A later line wins.
fn parse(text: &str) -> std::result::Result<HashMap<String, String>, String> {
    let lines = (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    let setting = |(number, line): (usize, &str)| {
        let (name, value) = line.split_once('=').ok_or_else(|| format!("line {number} is not NAME=VALUE"))?;
        let value = match value.trim_start().split_at_checked(1) {
            Some((quote @ ("\"" | "'"), rest)) => {
                rest.split_once(quote).ok_or_else(|| format!("line {number} has an open quote"))?.0
            }
            _ => value
                .match_indices('#')
                .find(|(at, _)| value[..*at].ends_with(char::is_whitespace))
                .map_or(value, |(at, _)| &value[..at]),
        };
        Ok((name.strip_prefix("export ").unwrap_or(name).trim().to_owned(), value.trim().to_owned()))
    };
    lines.map(setting).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_bytes(bytes: &[u8]) -> Result<HashMap<String, String>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read(file.path(), true)
    }

    #[test]
    fn a_file_as_people_save_it_reads_as_a_clean_one() {
        let clean = read_bytes(b"NCCL_DEBUG=INFO\nNCCL_DEBUG_FILE=/tmp/a#1 b\n").unwrap();
        assert_eq!((&*clean["NCCL_DEBUG"], &*clean["NCCL_DEBUG_FILE"], clean.len()), ("INFO", "/tmp/a#1 b", 2));
        let typed = "\u{feff}# caf\u{e9}\r\n\r\nNCCL_DEBUG=WARN\r\n export NCCL_DEBUG = INFO # loud\r\nNCCL_DEBUG_FILE='/tmp/a#1 b'";
        assert_eq!(read_bytes(typed.as_bytes()).unwrap(), clean);
        assert_eq!(read_bytes(&typed.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap(), clean);
    }

    #[test]
    fn a_broken_file_is_named_with_its_line() {
        assert!(read_bytes(b"A=1\nNCCL_DEBUG INFO").unwrap_err().to_string().ends_with("line 2 is not NAME=VALUE"));
        assert!(read(Path::new("/no/such/file"), true).unwrap_err().to_string().contains("/no/such/file"));
        assert_eq!(read(Path::new("/no/such/file"), false), Ok(HashMap::new()));
    }
}
