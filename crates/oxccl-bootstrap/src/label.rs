//! A call in its user's terms.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::failure::clip;

const NAME_BYTES: usize = 64;

/// A call in its user's terms. Either part may be empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Label {
    /// What the user has called, which may be several of the library's calls.
    pub name: String,
    /// Where, as "train.py:88".
    pub site: String,
}

impl Label {
    /// Packs as much as fits, without allocating, and gives the length. A site loses its start.
    pub(crate) fn pack(name: &str, site: &str, room: &mut [u8]) -> usize {
        let name = clip(name, NAME_BYTES);
        let excess = site.len().saturating_sub(room.len() - 1 - name.len());
        let site = (excess..).find_map(|start| site.get(start..)).unwrap_or_default();
        room[0] = name.len() as u8;
        room[1..][..name.len()].copy_from_slice(name.as_bytes());
        room[1 + name.len()..][..site.len()].copy_from_slice(site.as_bytes());
        1 + name.len() + site.len()
    }

    /// Control characters are replaced, since labels end up on terminals.
    pub(crate) fn unpack(bytes: &[u8]) -> Option<Self> {
        let (&length, rest) = bytes.split_first()?;
        let (name, site) = rest.split_at_checked(length.into())?;
        let [name, site] = [name, site].map(|part| String::from_utf8_lossy(part).replace(char::is_control, "?"));
        (!rest.is_empty()).then_some(Self { name, site })
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&*self.name, &*self.site) {
            (name, "") => f.write_str(name),
            ("", site) => write!(f, "at {site}"),
            (name, site) => write!(f, "{name} at {site}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_label_keeps_the_start_of_its_name_and_the_end_of_its_site() {
        let mut room = [0; 80];
        let length = Label::pack(&"né".repeat(40), &("é".repeat(99) + "\x1b.py:88"), &mut room);
        let Label { name, site } = Label::unpack(&room[..length]).unwrap();
        assert_eq!((name, &*site), ("né".repeat(21) + "n", "éééé?.py:88"));
    }
}
