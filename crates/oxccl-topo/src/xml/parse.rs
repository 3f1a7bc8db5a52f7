//! From the bytes of a file to the elements of the topology format, within limits.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use roxmltree::{Document, Error, Node, ParsingOptions};

use super::{Element, printable};
use crate::error::{Flaw, TopoError, quoted};

const MAX_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 64;
const MAX_NODES: u32 = 500_000;
const MAX_ATTRIBUTES: usize = 128;
const MAX_NAMESPACES: usize = 64;

const HWLOC: &str = "this is hwloc's XML (lstopo), which is another format; \
                     a topology file starts with <system> and is written by NCCL_TOPO_DUMP_FILE or `oxccl topo --xml`";

/// A file's bytes, up to one past the limit.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>, TopoError> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|error| TopoError::Io { path: path.to_owned(), error })
}

/// The children that the format gives each element. Others are skipped with all that they hold, as in NCCL.
fn is_known(parent: &str, child: &str) -> bool {
    matches!(
        (parent, child),
        ("system", "cpu" | "note")
            | ("cpu" | "pci", "pci" | "nic")
            | ("pci", "gpu" | "pcilink")
            | ("gpu", "nvlink" | "xgmi" | "c2c")
            | ("nic", "net")
    )
}

/// Returns the `system` element.
pub(crate) fn parse(bytes: &[u8]) -> Result<Element, Flaw> {
    if bytes.len() > MAX_BYTES {
        return Err(Flaw::new("larger than 16 MiB, the limit for a topology file"));
    }
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let lines = Lines(text.match_indices('\n').map(|(offset, _)| offset).collect());
    check_widths(&text, &lines)?;
    let options = ParsingOptions { allow_dtd: false, nodes_limit: MAX_NODES, ..ParsingOptions::default() };
    let document = Document::parse_with_options(&text, options).map_err(|error| explain(&error, &text, &lines))?;
    let root = document.root_element();
    lines.check_depth(root, 1)?;
    let system = lines.convert(root);
    match (system.name.as_str(), system.get("version")) {
        ("system", None | Some("1" | "2")) => Ok(system),
        ("system", Some(_)) => Err(system.bad_value("version", "1 (NCCL) or 2 (RCCL)")),
        ("graphs" | "graph", _) => Err(system.flaw(
            "this is a graph file (NCCL_GRAPH_FILE), which lists rings and trees; \
             a topology file starts with <system> and is written by NCCL_TOPO_DUMP_FILE",
        )),
        ("topology", _) if root.children().any(|child| child.has_tag_name("object")) => Err(system.flaw(HWLOC)),
        (other, _) => Err(system.flaw(format!("the root element is {}; a topology file has <system>", quoted(other)))),
    }
}

/// The parser's time grows with the square of an element's attributes and namespaces, so they are counted first.
fn check_widths(text: &str, lines: &Lines) -> Result<(), Flaw> {
    let flaw = |offset, cause| Err(Flaw { line: Some(lines.at(offset)), cause });
    if let Some((offset, _)) = text.match_indices("xmlns").nth(MAX_NAMESPACES) {
        return flaw(offset, format!("more than {MAX_NAMESPACES} namespaces, the limit for a topology file"));
    }
    let mut offset = 0;
    for tag in text.split('<') {
        let values = tag.split('=').skip(1).filter(|rest| rest.trim_start().starts_with(['"', '\'']));
        if values.count() > MAX_ATTRIBUTES {
            return flaw(offset, format!("more than {MAX_ATTRIBUTES} attributes, the limit for one element"));
        }
        offset += tag.len() + 1;
    }
    Ok(())
}

fn explain(error: &Error, text: &str, lines: &Lines) -> Flaw {
    let last_line = lines.at(text.trim_end().len());
    let (line, cause) = match error {
        Error::NoRootNode => (None, "holds no XML element".to_owned()),
        Error::NodesLimitReached => {
            (None, format!("past the limits of a topology file: {MAX_NODES} XML nodes and {MAX_DEPTH} levels"))
        }
        Error::DtdDetected if text.contains("<!DOCTYPE topology") => (None, HWLOC.to_owned()),
        Error::DtdDetected => (
            text.find("<!DOCTYPE").map(|offset| lines.at(offset)),
            "has a DOCTYPE; entities are never expanded, so remove it".to_owned(),
        ),
        Error::UnclosedRootNode | Error::UnexpectedEndOfStream => {
            (Some(last_line), "broken XML: the file ends inside an element".to_owned())
        }
        _ => {
            let cause: String = error.to_string().chars().take(200).collect();
            (Some(error.pos().row as usize), format!("broken XML: {}", printable(&cause)))
        }
    };
    Flaw { line, cause }
}

/// The offset of each line's end.
struct Lines(Vec<usize>);

impl Lines {
    fn at(&self, offset: usize) -> usize {
        self.0.partition_point(|&end| end < offset) + 1
    }

    fn check_depth(&self, node: Node<'_, '_>, depth: usize) -> Result<(), Flaw> {
        if depth > MAX_DEPTH {
            let cause = format!("nested deeper than {MAX_DEPTH} levels, the limit for a topology file");
            return Err(Flaw { line: Some(self.at(node.range().start)), cause });
        }
        node.children().filter(Node::is_element).try_for_each(|child| self.check_depth(child, depth + 1))
    }

    fn convert(&self, node: Node<'_, '_>) -> Element {
        let name = node.tag_name().name();
        let mut element = Element { line: Some(self.at(node.range().start)), ..Element::new(name) };
        for attribute in node.attributes().filter(|attribute| attribute.namespace().is_none()) {
            element.set(attribute.name(), attribute.value());
        }
        let known = node.children().filter(|child| is_known(name, child.tag_name().name()));
        element.with_children(known.map(|child| self.convert(child)))
    }
}
