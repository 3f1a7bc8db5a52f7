//! `NCCL_IB_HCA`: which RDMA ports may be used.

use std::str::FromStr;

/// A list such as `mlx5,irdma0:1`. After `=` names are whole rather than prefixes, and after `^` they are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortFilter {
    /// As it was given.
    pub text: String,
    excludes: bool,
    whole_names: bool,
    entries: Vec<(String, Option<u8>)>,
}

impl PortFilter {
    pub(super) fn admits(&self, device: &str, port: u8) -> bool {
        let lists = |(name, only): &(String, Option<u8>)| {
            only.is_none_or(|only| only == port)
                && if self.whole_names { device == name } else { device.starts_with(name) }
        };
        self.entries.is_empty() || self.entries.iter().any(lists) != self.excludes
    }
}

impl FromStr for PortFilter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "a list of RDMA devices such as mlx5_0:1,mlx5_1, which may start with ^, = or ^=";
        let list = text.trim_start_matches(['^', '=', ' ']);
        let marks = &text[..text.len() - list.len()];
        let entry = |entry: &str| {
            // NCCL's third and fourth fields, a rail and a plane, choose no port.
            let mut fields = entry.split(':').map(str::trim);
            let name = fields.next().filter(|name| !name.is_empty() && !name.contains(['^', '=', ' ', '"', '\'']));
            let port = fields.next().filter(|port| !port.is_empty()).map(str::parse).transpose();
            Ok((name.ok_or(EXPECTED)?.to_owned(), port.map_err(|_| EXPECTED)?))
        };
        let entries = list.split(',').filter(|entry| !entry.trim().is_empty()).map(entry).collect::<Result<_, _>>()?;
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
        ] {
            let filter: PortFilter = text.parse().unwrap();
            let found = ports.map(|(device, port)| if filter.admits(device, port) { 'y' } else { '-' });
            assert_eq!(String::from_iter(found), expected, "{text}");
        }
    }

    #[test]
    fn what_could_mean_two_things_is_refused() {
        for text in ["mlx5_0:one", "mlx5_0,^mlx5_1", "mlx5_0 mlx5_1", ":1", "\"mlx5\"", "mlx5:300"] {
            assert!(text.parse::<PortFilter>().is_err(), "{text}");
        }
    }
}
