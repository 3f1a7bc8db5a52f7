//! `NCCL_IB_HCA`: which RDMA ports may be used.

use std::str::FromStr;

/// A list such as `mlx5,irdma0:1`. After `=` names are whole rather than prefixes, and after `^` they are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortFilter {
    /// As it was given.
    pub text: String,
    excludes: bool,
    whole_names: bool,
    entries: Vec<(String, Option<i64>)>,
}

impl PortFilter {
    pub(super) fn admits(&self, device: &str, port: u8) -> bool {
        let lists = |(name, only): &(String, Option<i64>)| {
            only.is_none_or(|only| only == i64::from(port))
                && if self.whole_names { device == name } else { device.starts_with(name) }
        };
        self.entries.is_empty() || self.entries.iter().any(lists) != self.excludes
    }

    /// Names an entry that can match no device, if there is one. Such an entry is no error in NCCL.
    pub fn warning(&self) -> Option<String> {
        let (name, _) = self.entries.iter().find(|(name, _)| name.contains(['^', '=', ' ', '"', '\'']))?;
        Some(format!(
            "{name:?} in NCCL_IB_HCA matches no device: commas part names, and ^ and = count only at the start"
        ))
    }
}

impl FromStr for PortFilter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let list = text.trim_start_matches(['^', '=', ' ']);
        let marks = &text[..text.len() - list.len()];
        let entry = |entry: &str| {
            // NCCL's third and fourth fields, a rail and a plane, choose no port.
            let mut fields = entry.split(':').map(str::trim);
            let name = fields.next().filter(|name| !name.is_empty())?;
            let number = |port: &str| port.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok();
            let port = fields.next().filter(|port| !["", "-1"].contains(port)).map(|port| number(port).unwrap_or(0));
            Some((name.to_owned(), port))
        };
        let entries = list.split(',').filter_map(entry).collect();
        Ok(Self { text: text.into(), excludes: marks.contains('^'), whole_names: marks.contains('='), entries })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_chooses_its_ports() {
        let ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("irdma0", 1)];
        for (text, expected) in [
            ("mlx5", "yyy-"),
            ("mlx5_1", "yyy-"),
            ("=mlx5_1", "yy--"),
            ("=mlx5_1:2,irdma0", "-y-y"),
            ("^mlx5_1", "---y"),
            ("^=mlx5_1", "--yy"),
            ("^=mlx5_1:1", "-yyy"),
            ("= mlx5_10 , irdma0:1 ,", "--yy"),
            ("=mlx5_1:1:0:0,mlx5_10::1", "y-y-"),
            ("^", "yyyy"),
            ("mlx5,^mlx5_10", "yyy-"),
            ("mlx5_1:one,irdma0:-1", "---y"),
        ] {
            let filter: PortFilter = text.parse().unwrap();
            let found = ports.map(|(device, port)| if filter.admits(device, port) { 'y' } else { '-' });
            assert_eq!(String::from_iter(found), expected, "{text}");
        }
    }

    #[test]
    fn an_entry_that_matches_nothing_is_named() {
        let warning = |text: &str| text.parse::<PortFilter>().unwrap().warning();
        assert!(warning("mlx5,^mlx5_bond_0").unwrap().starts_with("\"^mlx5_bond_0\" in NCCL_IB_HCA"));
        assert!(warning("mlx5_0 mlx5_1").is_some() && warning("^=mlx5_0:1, mlx5_1").is_none());
    }
}
