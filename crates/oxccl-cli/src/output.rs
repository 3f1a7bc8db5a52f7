//! Printing that takes a closed pipe calmly, and numbers for people.

use std::fmt::Display;
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

/// Prints a line or several, and says whether anyone still reads them.
pub fn print(text: impl Display) -> Result<bool> {
    match io::stdout().write_all(format!("{text}\n").as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.map(|()| true).context("cannot write to standard output"),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<bool> {
    print(serde_json::to_string_pretty(value)?)
}

/// A message on standard error, in one write so that ranks do not cut into one another's.
pub fn note(text: impl Display) {
    let _ = io::stderr().write_all(format!("oxccl: {text}\n").as_bytes());
}

/// A size in the largest binary unit that it fills.
pub fn bytes(count: u64) -> String {
    let power = (count.max(1).ilog2() / 10).min(4);
    let (unit, name) = (1u64 << (10 * power), ["B", "KiB", "MiB", "GiB", "TiB"][power as usize]);
    let decimals = if count.is_multiple_of(unit) { 0 } else { 2 };
    format!("{:.decimals$} {name}", count as f64 / unit as f64)
}

/// As "1 rank" or "2 ranks".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A time in a unit that suits it.
pub fn seconds(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.1} us", seconds * 1e6),
        ..1.0 => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    }
}

/// Writes a file whole or not at all, so that an error loses nothing that was there.
pub fn write_file(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let write = || {
        // A device or a pipe cannot be replaced.
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            let mut writer = io::BufWriter::new(File::create(path)?);
            return fill(&mut writer).and_then(|()| Ok(writer.flush()?));
        }
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let draft =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(path.with_file_name(""));
        let mut writer = io::BufWriter::new(draft.map_err(|error| io::Error::from(error.kind()))?);
        fill(&mut writer)?;
        writer.into_inner().map_err(io::IntoInnerError::into_error)?.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
