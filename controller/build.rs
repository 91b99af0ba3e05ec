//! Rebuilds the crate when the embedded dashboard changes.

fn main() {
    // `include_dir!` embeds this directory, and Cargo would not otherwise detect a new file in it.
    println!("cargo::rerun-if-changed=dashboard");
}
