//! The crate and the image are built from a part of the checkout, which must be enough, and with
//! settings that must agree.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use crate::support::*;

/// The files that the Rust sources under `path` embed.
fn embedded(path: &Path) -> Vec<PathBuf> {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.flat_map(|entry| embedded(&entry.unwrap().path())).collect();
    }
    if path.extension().is_none_or(|extension| extension != "rs") {
        return Vec::new();
    }
    let source = fs::read_to_string(path).unwrap();
    let uses = ["include_str!(", "include_bytes!("].map(|name| source.split(name).skip(1));
    let file = |rest: &str| {
        // Of `concat!("folder/", name)`, the folder is enough.
        let rest = rest.trim_start().trim_start_matches("concat!(");
        let literal = rest.strip_prefix('"').and_then(|rest| rest.split('"').next());
        let name = literal.unwrap_or_else(|| panic!("{path:?} embeds a file by a computed path"));
        path.with_file_name(name).canonicalize().unwrap()
    };
    uses.into_iter().flatten().map(file).collect()
}

#[test]
fn every_embedded_file_is_in_the_crate_and_in_the_images_context() {
    let [manifest, ignored] =
        ["Cargo.toml", ".dockerignore"].map(|name| fs::read_to_string(repo(name)).unwrap());
    let include = manifest.split_once("\ninclude = [").unwrap().1.split_once(']').unwrap().0;
    let in_crate: Vec<_> = include.split('"').filter_map(|part| part.strip_prefix('/')).collect();
    let in_image: Vec<_> = ignored.lines().filter_map(|line| line.strip_prefix('!')).collect();

    let (top, files) = (repo("").canonicalize().unwrap(), embedded(&repo("src")));
    assert!(!files.is_empty());
    for file in files {
        for (list, kept) in [("Cargo.toml's include", &in_crate), (".dockerignore", &in_image)] {
            assert!(
                kept.iter().any(|path| file.starts_with(top.join(path))),
                "add {file:?} to {list}"
            );
        }
    }
}

/// Only a position-independent executable is loaded at a random address.
#[test]
fn the_binary_is_position_independent() {
    const ET_DYN: u16 = 3;
    let mut header = [0; 18];
    fs::File::open(reach_command(&[]).get_program()).unwrap().read_exact(&mut header).unwrap();
    assert_eq!(&header[..4], b"\x7fELF");
    assert_eq!(u16::from_ne_bytes([header[16], header[17]]), ET_DYN);

    // What could link a release build otherwise than the one under test.
    assert!(!repo("build.rs").exists());
    for name in ["Cargo.toml", "benches/tuned.toml", "Makefile", "Dockerfile"] {
        let text = fs::read_to_string(repo(name)).unwrap();
        assert!(!text.contains("no-pie") && !text.contains("relocation-model"), "{name}");
    }
}

#[test]
fn the_tuned_build_undoes_each_saving_of_the_quick_one() {
    let [quick, tuned] = ["Cargo.toml", "benches/tuned.toml"].map(|name| {
        let text = fs::read_to_string(repo(name)).unwrap();
        text.split_once("[profile.release.package]").unwrap().1.to_owned()
    });
    let settings = quick.lines().filter_map(|line| line.split_once(" = "));
    let savings: Vec<_> = settings.filter(|(_, value)| *value != "3").collect();
    assert!(!savings.is_empty());
    for (key, _) in savings {
        assert!(tuned.contains(&format!("\n{key} = ")), "set {key} in benches/tuned.toml");
    }
}
