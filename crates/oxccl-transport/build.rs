//! Compiles the one function that stable Rust cannot define.

fn main() {
    println!("cargo::rerun-if-changed=src/plugin/log.c");
    cc::Build::new().file("src/plugin/log.c").compile("oxccl_plugin_log");
}
