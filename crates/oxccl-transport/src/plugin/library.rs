//! Finds a plugin by NCCL's rules, and starts it.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::mem::ManuallyDrop;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use parking_lot::Mutex;

use super::abi::{Device, Table};
use super::log;

/// What the settings say about plugins.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options<'a> {
    /// `NCCL_NET_PLUGIN`
    pub list: Option<&'a str>,
    /// `NCCL_NET`
    pub name: Option<&'a str>,
    /// Whether RCCL's names apply.
    pub is_amd: bool,
    /// The same on all ranks of a communicator.
    pub id: u64,
}

/// A plugin that is ready for one communicator.
pub struct Plugin {
    pub(super) table: Table,
    /// The file that it came from.
    pub file: String,
    /// At least one.
    pub devices: Vec<Device>,
}

/// The files to try for an entry of the list, or for none.
fn files(entry: Option<&str>, is_amd: bool) -> Vec<String> {
    files_of_kind("net", entry, is_amd)
}

/// The files to try for a plugin of some `kind`, such as "net", that a variable names by `entry` or not at all.
pub fn files_of_kind(kind: &str, entry: Option<&str>, is_amd: bool) -> Vec<String> {
    let stems = [format!("librccl-{kind}"), format!("libnccl-{kind}")];
    let stems = &stems[usize::from(!is_amd)..];
    let Some(entry) = entry else { return vec![format!("{}.so", stems[0])] };
    let is_file = entry.contains('/') || entry.starts_with("lib") && entry.ends_with(".so");
    let suffixed = stems.iter().filter(|_| !is_file).map(|stem| format!("{stem}-{entry}.so"));
    std::iter::once(entry.into()).chain(suffixed).collect()
}

fn open(file: &str) -> Option<Result<Table, String>> {
    Some(
        open_library(file)?.and_then(|library| Table::find(&library).ok_or("it has no ncclNetPlugin_v7 to v12".into())),
    )
}

/// Nothing if there is no such file. `STATIC_PLUGIN` stands for the program itself.
pub fn open_library(file: &str) -> Option<Result<ManuallyDrop<Library>, String>> {
    let path = (!file.eq_ignore_ascii_case("STATIC_PLUGIN")).then_some(file);
    // SAFETY: the user, or whoever made the system, has put it there to be run.
    match unsafe { Library::open(path, RTLD_NOW | RTLD_LOCAL) } {
        // Its threads may outlive its communicators.
        Ok(library) => Some(Ok(ManuallyDrop::new(library))),
        Err(error) => {
            let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            (!cause.starts_with(&format!("{file}: cannot open shared object file: No such file"))).then_some(Err(cause))
        }
    }
}

impl Plugin {
    /// The first that works. Otherwise the reason for each, of which there is none if none is asked for or installed.
    pub fn load(options: Options<'_>) -> Result<Self, Vec<String>> {
        let entries = match options.list {
            Some(list) if list.eq_ignore_ascii_case("none") => Vec::new(),
            Some(list) => list.split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(Some).collect(),
            None => vec![None],
        };
        let mut reasons = Vec::new();
        for entry in entries {
            let files = files(entry, options.is_amd);
            let Some((file, table)) = files.iter().find_map(|file| Some((file, open(file)?))) else {
                reasons
                    .extend(entry.map(|_| format!("the loader finds no {}; see LD_LIBRARY_PATH", files.join(" or "))));
                continue;
            };
            match table.and_then(|table| log::quietly(|| Self::start(table, file, options))) {
                Ok(plugin) => return Ok(plugin),
                Err(reason) => reasons.push(format!("{file} cannot be used: {reason}")),
            }
        }
        Err(reasons)
    }

    fn start(table: Table, file: &str, options: Options<'_>) -> Result<Self, String> {
        /// The outcome of each plugin's first start, by its table. The lock also keeps two starts apart.
        static STARTED: Mutex<BTreeMap<usize, Result<Table, String>>> = Mutex::new(BTreeMap::new());
        if options.name.is_some_and(|name| !name.eq_ignore_ascii_case(&table.name())) {
            return Err(format!("its network is {:?}", table.name()));
        }
        let (mut started, key) = (STARTED.lock(), table.entries.addr());
        let table = match started.get(&key) {
            Some(first) if first.is_err() || !table.has_contexts() => first.clone(),
            _ => table.init(options.id).map_err(|error| error.to_string()),
        };
        started.entry(key).or_insert(table.clone());
        let mut plugin = Self { table: table?, file: file.into(), devices: Vec::new() };
        plugin.devices = plugin.table.devices().map_err(|error| error.to_string())?;
        match &plugin.devices[..] {
            [] => Err("it has no device".into()),
            [first, ..] if first.needs_kernels => Err("its devices need NCCL's kernels to unpack their data".into()),
            _ => Ok(plugin),
        }
    }

    /// The name of its network, which `NCCL_NET` may demand.
    pub fn name(&self) -> String {
        self.table.name()
    }

    /// The version of its interface.
    pub fn version(&self) -> u32 {
        self.table.version
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        // SAFETY: every connection holds the plugin. It has logged any error.
        let _ = unsafe { self.table.finalize() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_file_and_then_a_suffix() {
        assert_eq!([files(None, false), files(None, true)], [["libnccl-net.so"], ["librccl-net.so"]]);
        assert_eq!(files(Some("ofi"), false), ["ofi", "libnccl-net-ofi.so"]);
        assert_eq!(files(Some("anp"), true), ["anp", "librccl-net-anp.so", "libnccl-net-anp.so"]);
        assert_eq!([files(Some("libx.so"), false), files(Some("./x"), false)], [["libx.so"], ["./x"]]);
    }
}
