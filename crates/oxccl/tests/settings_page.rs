//! The reference page lists the settings that the library has, and no others.

use oxccl_core::raw::Settings;

#[test]
fn the_page_has_a_row_for_each_setting() {
    let page =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/settings.md")).unwrap();
    let (settings, _launchers) = page.split_once("## Launchers").unwrap();
    let rows: Vec<_> = settings.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next()).collect();
    assert_eq!(rows, Settings::VARIABLES);
}
