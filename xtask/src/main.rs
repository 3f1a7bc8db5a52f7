//! The project's own tasks.

mod build;
mod dist;
mod install;

use std::path::PathBuf;

use clap::Parser;

use crate::install::Links;

/// The project's own tasks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Builds for release, and lays out bin/, include/ and lib/ in a folder that can serve as NCCL_HOME or RCCL_ROOT.
    Install {
        /// The folder.
        #[arg(long, value_name = "DIR")]
        prefix: PathBuf,
        /// Leaves out the oxccl command.
        #[arg(long)]
        library_only: bool,
        /// Writes linker scripts in place of symbolic links, as a wheel needs.
        #[arg(long)]
        no_links: bool,
    },
    /// Builds a manylinux wheel, and an archive of what `install` lays out. It needs `pip install maturin ziglang`.
    Dist {
        /// The processor. For another than this machine's, first run `rustup target add ARCH-unknown-linux-gnu`.
        #[arg(long, value_parser = ["x86_64", "aarch64"], default_value = std::env::consts::ARCH)]
        arch: String,
        /// The folder for the two files.
        #[arg(long, value_name = "DIR", default_value = "dist")]
        out: PathBuf,
    },
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Install { prefix, library_only, no_links } => {
            let links = if no_links { Links::Scripts } else { Links::Symbolic };
            install::install(&build::build(None, !library_only)?, &prefix, links)?;
            println!("installed in {}", prefix.display());
            Ok(())
        }
        Task::Dist { arch, out } => dist::dist(&arch, &out),
    }
}
