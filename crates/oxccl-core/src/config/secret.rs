//! The secret of a job whose ranks get no unique id: it is random unless the user sets it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use oxccl_bootstrap::KeySource;
use rustix::process::geteuid;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::config::settings::Settings;
use crate::{Error, Result};

/// The first of `OXCCL_SECRET`, what the launcher's private channel gives, and the user's file.
pub fn find(
    settings: &Settings,
    from_launcher: impl FnOnce() -> Result<Option<String>>,
) -> Result<(String, KeySource)> {
    if let Some(secret) = settings.secret.clone().map_or_else(from_launcher, |secret| Ok(Some(secret)))? {
        return Ok((secret, KeySource::Given));
    }
    let in_home = std::env::var_os("HOME").map(|home| Path::new(&home).join(".config/oxccl/secret"));
    // For a user without a home to write in. It serves jobs on one host.
    let in_tmp = PathBuf::from(format!("/tmp/oxccl-{}.secret", geteuid().as_raw()));
    let mut refusals = String::new();
    for path in in_home.into_iter().filter(|path| path.is_absolute()).chain([in_tmp]) {
        match open(&path) {
            Ok(file) => return read(file, &path).map(|secret| (secret, KeySource::Assumed)),
            Err(error) => refusals += &format!("; {}: {error}", path.display()),
        }
    }
    Err(Error::usage(format!("there is nowhere to keep the job's secret, so set OXCCL_SECRET{refusals}")))
}

/// 256 bits, as text.
pub fn generate() -> io::Result<String> {
    let mut bytes = [0u8; 32];
    // So few are never cut short.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Opens a file of this user's, and makes it first if there is none.
fn open(path: &Path) -> io::Result<File> {
    // Another user may have put a pipe there.
    let open = || File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = match open() {
        Err(error) if error.kind() == ErrorKind::NotFound => create(path).and_then(|()| open()),
        opened => opened,
    }?;
    let is_own = |metadata: fs::Metadata| metadata.uid() == geteuid().as_raw();
    match is_own(file.metadata()?) && is_own(path.symlink_metadata()?) {
        true => Ok(file),
        false => Err(io::Error::other("it belongs to another user")),
    }
}

/// Ranks on all hosts may come here at once. A link gives the file whole, and only the first succeeds, on NFS too.
fn create(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().expect("the path has a folder"))?;
    let draft = path.with_extension(&generate()?[..16]);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let linked = generate().and_then(|secret| writeln!(file, "{secret}")).and_then(|()| file.sync_all());
    let linked = linked.and_then(|()| fs::hard_link(&draft, path));
    fs::remove_file(&draft)?;
    linked.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

fn read(file: File, path: &Path) -> Result<String> {
    let flaw = |what: &str| Error::usage(format!("the secret in {} {what}", path.display()));
    if file.metadata().map_err(Error::of)?.mode() & 0o077 != 0 {
        return Err(flaw("is open to other users: delete the file, and a new one is made"));
    }
    let text = io::read_to_string(file).map_err(|error| flaw(&format!("cannot be read: {error}")))?;
    Some(text.trim()).filter(|text| !text.is_empty()).map(Into::into).ok_or_else(|| flaw("is empty: delete the file"))
}
