//! The places where NVRTC may be: often a Python wheel, which the loader does not search.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// The files to try, best first. A place that the user names is the only one tried, so that a mistake in it shows.
pub(super) fn candidates(chosen: Option<&Path>, driver_major: Option<i32>) -> Vec<PathBuf> {
    let folders = match chosen {
        Some(folder) if folder.is_dir() => vec![folder.to_owned()],
        Some(file) => return vec![file.to_owned()],
        None => usual_folders(),
    };
    let names = match driver_major {
        Some(..=12) => ["libnvrtc.so.12", "libnvrtc.so", "libnvrtc.so.13"],
        _ => ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"],
    };
    folders.iter().flat_map(|folder| names.map(|name| folder.join(name))).collect()
}

fn usual_folders() -> Vec<PathBuf> {
    let from_env = |names: [&'static str; 2]| names.into_iter().filter_map(env::var_os).map(PathBuf::from);
    // The empty folder leaves a bare name, for which the loader searches its own path.
    let mut folders = vec![PathBuf::new()];
    for toolkit in from_env(["CUDA_HOME", "CUDA_PATH"]).chain(["/usr/local/cuda".into()]).filter(|p| p.is_absolute()) {
        folders.extend([toolkit.join("lib64"), toolkit.join("lib")]);
    }
    for prefix in from_env(["VIRTUAL_ENV", "CONDA_PREFIX"]).filter(|prefix| prefix.is_absolute()) {
        folders.extend(python_folders(&prefix));
    }
    folders.extend(beside_loaded_libraries(&fs::read_to_string("/proc/self/maps").unwrap_or_default()));
    folders
}

fn wheel_folders(nvidia: &Path) -> [PathBuf; 2] {
    [nvidia.join("cu13/lib"), nvidia.join("cuda_nvrtc/lib")]
}

/// The wheels of every Python under a prefix, then its `lib`, where conda puts NVRTC.
fn python_folders(prefix: &Path) -> Vec<PathBuf> {
    let lib = prefix.join("lib");
    let entries = fs::read_dir(&lib).into_iter().flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().as_bytes().starts_with(b"python"));
    pythons.flat_map(|python| wheel_folders(&python.path().join("site-packages/nvidia"))).chain([lib]).collect()
}

/// The folders of the CUDA libraries in a process's memory map, and of the wheels beside them or beside oxccl's own.
fn beside_loaded_libraries(maps: &str) -> BTreeSet<PathBuf> {
    let mut folders = BTreeSet::new();
    for file in maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..]))) {
        let name = file.file_name().unwrap_or_default().as_bytes();
        if [&b"libcudart"[..], b"libcublas", b"libnvrtc"].iter().any(|prefix| name.starts_with(prefix)) {
            folders.extend(file.parent().map(Path::to_owned));
        }
        if let Some(package) = file.ancestors().skip(1).find(|folder| folder.ends_with("oxccl")) {
            folders.extend(wheel_folders(&package.with_file_name("nvidia")));
        }
        let mut wheels = file.ancestors().skip(1);
        if let Some(nvidia) = wheels.find(|folder| folder.ends_with("nvidia")).filter(|_| name.starts_with(b"lib")) {
            folders.extend(wheel_folders(nvidia));
        }
    }
    folders
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loaded_wheel_leads_to_its_siblings() {
        let maps = "7f00-7f01 r-xp 00000000 08:01 42   /my env/nvidia/cudnn/lib/libcudnn.so.9\n\
                    7f02-7f03 r-xp 00000000 08:01 43   /opt/cuda/lib64/libcudart.so.12\n\
                    7f04-7f05 r-xp 00000000 08:01 44   /usr/lib/libc.so.6\n\
                    7f06-7f07 rw-p 00000000 00:00 0    [heap]";
        let expected = ["/my env/nvidia/cu13/lib", "/my env/nvidia/cuda_nvrtc/lib", "/opt/cuda/lib64"];
        assert_eq!(beside_loaded_libraries(maps), expected.map(PathBuf::from).into());
    }

    #[test]
    fn oxccls_own_wheel_leads_to_its_siblings() {
        for file in ["home/bin/oxccl", "home/lib/libnccl.so.2", "_native.abi3.so"] {
            let maps = format!("7f00-7f01 r-xp 00000000 08:01 42   /oxccl/site-packages/oxccl/{file}");
            assert!(beside_loaded_libraries(&maps).contains(Path::new("/oxccl/site-packages/nvidia/cu13/lib")));
        }
    }

    #[test]
    fn a_virtualenv_leads_to_its_wheels() {
        let prefix = tempfile::tempdir().unwrap();
        let wheel = prefix.path().join("lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib");
        fs::create_dir_all(&wheel).unwrap();
        assert!(python_folders(prefix.path()).contains(&wheel));
    }

    #[test]
    fn the_drivers_major_version_is_tried_first() {
        let folder = tempfile::tempdir().unwrap();
        for major in [12, 13] {
            let first = candidates(Some(folder.path()), Some(major)).remove(0);
            assert_eq!(first, folder.path().join(format!("libnvrtc.so.{major}")));
        }
    }
}
