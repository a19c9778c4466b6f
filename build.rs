//! Tells the linker what it needs on macOS, and gives the build an id, since two builds may lay
//! shared memory out differently.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::Command;
use std::{env, fs, io};

use walkdir::WalkDir;

fn main() -> io::Result<()> {
    // The server provides its symbols when it loads the library. Unlike the same flag in
    // .cargo/config.toml, this survives a packager's RUSTFLAGS.
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "macos") {
        println!("cargo::rustc-link-arg=-Wl,-undefined,dynamic_lookup");
    }

    let mut id = DefaultHasher::new();
    for source in ["src", "crates/core/src", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={source}");
        for file in WalkDir::new(source).sort_by_file_name() {
            let file = file?;
            if file.file_type().is_file() {
                fs::read(file.path())?.hash(&mut id);
            }
        }
    }
    let compiler = env::var("RUSTC").map_err(io::Error::other)?;
    Command::new(compiler).arg("--version").output()?.stdout.hash(&mut id);
    (env::var("PROFILE").ok(), env::var("CARGO_ENCODED_RUSTFLAGS").ok()).hash(&mut id);
    println!("cargo::rustc-env=RATE_LIMIT_BUILD={:x}", id.finish());
    Ok(())
}
