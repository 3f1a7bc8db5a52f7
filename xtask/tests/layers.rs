//! Dependencies run one way: between the crates, and between the files and folders inside a crate.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Each crate may use only those before it.
const LAYERS: &str = "oxccl-os oxccl-topo oxccl-plan oxccl-bootstrap oxccl-transport oxccl-proxy oxccl-cpu oxccl-gpu \
                      oxccl-core oxccl oxccl-explorer oxccl-capi oxccl-cli";

/// The crates in which the entries of a folder may not import one another in a circle. A folder's `mod.rs` counts as
/// the folder, so its entries may use it and it may use them.
const WITHOUT_CIRCLES: [&str; 9] = [
    "oxccl-os",
    "oxccl-bootstrap",
    "oxccl-transport",
    "oxccl-proxy",
    "oxccl-core",
    "oxccl",
    "oxccl-plan",
    "oxccl-cpu",
    "oxccl-gpu",
];

type Module = Vec<String>;

fn crates() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates")
}

#[test]
fn a_crate_uses_only_the_layers_before_it() {
    let layer = |name: &str| {
        LAYERS.split_whitespace().position(|other| other == name).unwrap_or_else(|| panic!("{name} is in no layer"))
    };
    for entry in fs::read_dir(crates()).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let manifest = fs::read_to_string(entry.path().join("Cargo.toml")).unwrap();
        let section = manifest.lines().skip_while(|line| *line != "[dependencies]").skip(1);
        for line in section.take_while(|line| !line.starts_with('[')).filter(|line| line.starts_with("oxccl")) {
            let used = line.split(['.', ' ']).next().unwrap();
            assert!(layer(used) < layer(&name), "{name} may not use {used}");
        }
    }
}

#[test]
fn no_folder_imports_in_a_circle() {
    let report = |name: &&str| {
        let mut sources = Sources::default();
        sources.read(&crates().join(name).join("src"), Module::new());
        sources.circles().into_iter().map(|import| format!("{name}: {import}")).collect::<Vec<_>>()
    };
    let circles: Vec<_> = WITHOUT_CIRCLES.iter().flat_map(report).collect();
    assert!(circles.is_empty(), "these imports lie on circles:\n{}", circles.join("\n"));
}

#[test]
fn a_circle_is_found_through_folders_and_re_exports() {
    let circles = |back: &str| {
        let files =
            [("", "pub use a::{Other, Thing};"), ("a", "fn f() { crate::b::c::g() }"), ("b", ""), ("b::c", back)];
        Sources(files.map(|(module, code)| (segments(module), code.into())).into()).circles()
    };
    assert_eq!(circles("use crate::{Thing, b};"), ["a -> b (in a)", "b -> a (in b::c)"]);
    assert_eq!(circles("use super::super::a;").len(), 2);
    assert!(circles("use super::{Thing, c};").is_empty());
}

/// Each module's code, without comments and tests.
#[derive(Default)]
struct Sources(BTreeMap<Module, String>);

impl Sources {
    /// Reads the module that lies at `stem`, as a file or as a folder, and those that it declares.
    fn read(&mut self, stem: &Path, module: Module) {
        let files = [stem.join("lib.rs"), stem.join("mod.rs"), stem.with_extension("rs")];
        let text = files.iter().find_map(|file| fs::read_to_string(file).ok()).expect("a module has a file");
        let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap().replace("#[cfg(test)]\n", "// ");
        let code: Vec<_> = text.lines().map(|line| line.split("//").next().unwrap()).collect();
        for name in code.iter().filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';')) {
            self.read(&stem.join(name), [&module[..], &[name.into()]].concat());
        }
        self.0.insert(module, code.join("\n"));
    }

    /// The module that defines what `path` names in `module`.
    fn resolve(&self, mut module: Module, path: &[String]) -> Module {
        for segment in path {
            let child = [&module[..], std::slice::from_ref(segment)].concat();
            match &**segment {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                "self" => {}
                _ if self.0.contains_key(&child) => module = child,
                _ => {
                    let is_ours = |path: &Module| {
                        ["crate", "self"].contains(&&*path[0]) || self.0.contains_key(&[&module, &path[..1]].concat())
                    };
                    let mut exports = paths_after(&self.0[&module], "pub use ", "").filter(is_ours);
                    let export = exports.find(|path| path.last() == Some(segment));
                    return export.map_or(module.clone(), |path| self.resolve(module.clone(), &path));
                }
            }
        }
        module
    }

    /// The imports between entries of one folder that lie on a circle.
    fn circles(&self) -> Vec<String> {
        let mut imports = BTreeMap::new();
        for (from, code) in &self.0 {
            for path in ["crate::", "super::"].into_iter().flat_map(|start| paths_after(code, start, start)) {
                let to = self.resolve(from.clone(), &path);
                if let Some(depth) = from.iter().zip(&to).position(|(ours, theirs)| ours != theirs) {
                    let ends = (from[..=depth].join("::"), to[..=depth].join("::"));
                    imports.entry(ends).or_insert_with(BTreeSet::new).insert(from.join("::"));
                }
            }
        }
        let leads_back = |from: &String, to: &String| {
            let (mut seen, mut open) = (BTreeSet::new(), vec![to]);
            while let Some(at) = open.pop() {
                open.extend(imports.keys().filter(|(user, used)| user == at && seen.insert(used)).map(|ends| &ends.1));
            }
            seen.contains(from)
        };
        let on_circles = imports.iter().filter(|((from, to), _)| leads_back(from, to));
        on_circles
            .map(|((from, to), files)| format!("{from} -> {to} (in {})", Vec::from_iter(files.clone()).join(", ")))
            .collect()
    }
}

fn segments(path: &str) -> Module {
    path.split("::").filter(|segment| !segment.is_empty()).map(Into::into).collect()
}

/// Each path that follows `marker`, with `prefix` before it and its braces multiplied out.
fn paths_after<'a>(code: &'a str, marker: &'a str, prefix: &'a str) -> impl Iterator<Item = Module> + 'a {
    let starts = code.match_indices(marker).filter(|&(at, _)| !code[..at].ends_with(':'));
    starts.flat_map(move |(at, _)| {
        let rest = &code[at + marker.len()..];
        let (stem, rest) = rest.split_at(rest.find(|c: char| !c.is_alphanumeric() && !"_:".contains(c)).unwrap_or(0));
        let names = rest.strip_prefix('{').and_then(|list| list.split('}').next()).unwrap_or_default();
        names.split(',').map(move |name| segments(&format!("{prefix}{stem}{}", name.trim())))
    })
}
