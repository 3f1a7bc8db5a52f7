//! The element tree of NCCL's and RCCL's topology XML, which every source of a machine produces.

mod parse;

use std::fmt::{self, Display, Write};
use std::str::FromStr;

pub(crate) use parse::{parse, read};

use crate::BusId;
use crate::error::{Flaw, quoted};

/// PCI class codes as the XML spells them.
pub(crate) mod class {
    pub const BRIDGE: &str = "0x060400";
    pub const GPU: &str = "0x030200";
    pub const NIC: &str = "0x020000";
    pub const GPU_SWITCH: &str = "0x068000";
}

/// What a PCI class code says that a device is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    Gpu,
    Nic,
    GpuSwitch,
    Cpu,
    Other,
}

impl Class {
    pub fn of(code: u32) -> Self {
        match code {
            0x03_0000..=0x03_ffff | 0x12_0000 => Self::Gpu,
            0x02_0000..=0x02_ffff => Self::Nic,
            0x06_8000 => Self::GpuSwitch,
            0x06_8001 => Self::Cpu,
            _ => Self::Other,
        }
    }
}

/// An XML element. No attribute is empty or holds a control character.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Element {
    pub name: String,
    attributes: Vec<(String, String)>,
    pub children: Vec<Element>,
    line: Option<usize>,
}

impl PartialEq for Element {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.attributes, &self.children) == (&other.name, &other.attributes, &other.children)
    }
}

/// Text from outside without the characters that would steer a terminal, or that XML cannot hold.
fn printable(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(|c| steers(c) || matches!(c, '\u{fffe}' | '\u{ffff}'), " ").trim().to_owned()
}

pub(crate) fn parse_hex(text: &str) -> Option<u32> {
    u32::from_str_radix(text.trim_start_matches("0x").trim_start_matches("0X"), 16).ok()
}

impl Element {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), attributes: Vec::new(), children: Vec::new(), line: None }
    }

    /// A `gpu` element, with the architecture in NCCL's or RCCL's attribute.
    pub fn gpu(arch: Option<&str>) -> Self {
        match arch.and_then(|arch| arch.strip_prefix("sm")) {
            Some(capability) => Self::new("gpu").with("sm", capability),
            None => Self::new("gpu").with_some("gcn", arch),
        }
    }

    /// An `nvlink` or `xgmi` element.
    pub fn gpu_link(name: &str, target: BusId, count: u32, class: &str) -> Self {
        Self::new(name).with("target", target).with("count", count).with("tclass", class)
    }

    /// A `net` element.
    pub fn net(name: &str, megabits: Option<u64>, gpu_direct: bool) -> Self {
        Self::new("net").with("name", name).with_some("speed", megabits).with("gdr", u8::from(gpu_direct))
    }

    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.set(name, value);
        self
    }

    pub fn with_some(self, name: &str, value: Option<impl Display>) -> Self {
        match value {
            Some(value) => self.with(name, value),
            None => self,
        }
    }

    pub fn with_children(mut self, children: impl IntoIterator<Item = Self>) -> Self {
        self.children.extend(children);
        self
    }

    pub fn set(&mut self, name: &str, value: impl Display) {
        let value = printable(&value.to_string());
        match self.attributes.iter_mut().find(|(key, _)| key == name) {
            _ if value.is_empty() => {}
            Some((_, old)) => *old = value,
            None => self.attributes.push((name.to_owned(), value)),
        }
    }

    pub fn unset(&mut self, name: &str) {
        self.attributes.retain(|(key, _)| key != name);
    }

    /// Takes the attributes that it lacks from `other`.
    pub fn fill_from(&mut self, other: &Self) {
        let lacking = other.attributes.iter().filter(|(name, _)| self.get(name).is_none());
        self.attributes.extend(lacking.cloned().collect::<Vec<_>>());
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn hex(&self, name: &str) -> Option<u32> {
        parse_hex(self.get(name)?)
    }

    pub fn class(&self, name: &str) -> Option<Class> {
        self.hex(name).map(Class::of)
    }

    /// An attribute that, if present, must be a whole number.
    pub fn integer<T: FromStr>(&self, name: &str) -> Result<Option<T>, Flaw> {
        let read = |text: &str| text.parse().map_err(|_| self.bad_value(name, "a whole number in range"));
        self.get(name).map(read).transpose()
    }

    pub fn bus_id(&self, name: &str) -> Result<BusId, Flaw> {
        let text = self.get(name).ok_or_else(|| self.flaw(format!("<{}> has no {name}", self.name)))?;
        text.parse().map_err(|_| self.bad_value(name, "a PCI bus id like 0000:3b:00.0"))
    }

    pub fn bad_value(&self, name: &str, expected: &str) -> Flaw {
        self.flaw(format!("{name}={} of <{}> is not {expected}", quoted(self.get(name).unwrap_or_default()), self.name))
    }

    pub fn flaw(&self, cause: impl Into<String>) -> Flaw {
        Flaw { line: self.line, cause: cause.into() }
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Self> {
        self.children.iter().filter(move |child| child.name == name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.all(name).next().is_some()
    }

    /// Every descendant called `name` that is not inside another, in document order.
    pub fn find_mut(&mut self, name: &str) -> Vec<&mut Self> {
        let search = self.children.iter_mut();
        search.flat_map(|child| if child.name == name { vec![child] } else { child.find_mut(name) }).collect()
    }

    /// Every `pci` element with no other below it, in document order.
    pub fn endpoints_mut(&mut self) -> Vec<&mut Self> {
        let search = self.find_mut("pci").into_iter();
        search.flat_map(|pci| if pci.has("pci") { pci.endpoints_mut() } else { vec![pci] }).collect()
    }

    /// Records a note in a `system` element. Notes stay short because NCCL's reader holds 255 bytes a value.
    pub fn note(&mut self, text: impl Display) {
        let text: String = text.to_string().chars().take(230).collect();
        let note = Self::new("note").with("text", text);
        if !self.children.contains(&note) {
            self.children.push(note);
        }
    }

    fn write(&self, f: &mut fmt::Formatter<'_>, indent: usize) -> fmt::Result {
        write!(f, "{:indent$}<{}", "", self.name)?;
        for (name, value) in &self.attributes {
            write!(f, " {name}=\"")?;
            value.chars().try_for_each(|c| match c {
                '&' => f.write_str("&amp;"),
                '<' => f.write_str("&lt;"),
                '>' => f.write_str("&gt;"),
                '"' => f.write_str("&quot;"),
                _ => f.write_char(c),
            })?;
            f.write_char('"')?;
        }
        if self.children.is_empty() {
            return f.write_str("/>\n");
        }
        f.write_str(">\n")?;
        self.children.iter().try_for_each(|child| child.write(f, indent + 2))?;
        writeln!(f, "{:indent$}</{}>", "", self.name)
    }
}

impl Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, 0)
    }
}
