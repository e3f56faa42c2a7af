//! Checks that each layer of a crate uses only the layers before it. `make lint` runs it.
//!
//! Each argument is a crate's source folder. Its `lib.rs` declares the layers, lowest first, and is the
//! only statement of their order. Each layer is a folder, and nothing else may stand beside them.

mod paths;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use proc_macro2::TokenTree;

use self::paths::Reach;

fn main() -> ExitCode {
    let roots: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    if roots.is_empty() {
        eprintln!("usage: ring-layers SOURCE_FOLDER...");
        return ExitCode::FAILURE;
    }
    let faults: Vec<String> =
        roots.iter().flat_map(|root| check(root).unwrap_or_else(|error| vec![error])).collect();
    faults.iter().for_each(|fault| eprintln!("{fault}"));
    if faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn check(root: &Path) -> Result<Vec<String>, String> {
    let lib = root.join("lib.rs");
    let declarations = tokens(&lib)?;
    let layers = declared_modules(&declarations);
    let mut faults = Vec::new();
    for (line, reach) in paths::reaches(&declarations, 0) {
        if let Reach::Hidden(how) = reach {
            faults.push(hidden(&lib, line, how));
        }
    }
    for entry in entries(root)?.into_iter().filter(|entry| *entry != lib) {
        let Some(rank) = layers.iter().position(|layer| entry.ends_with(layer)) else {
            let (entry, lib) = (entry.display(), lib.display());
            faults.push(format!("{entry}: not a layer's folder: see {lib}"));
            continue;
        };
        for (file, depth) in modules(&entry, 1)? {
            for (line, reach) in paths::reaches(&tokens(&file)?, depth) {
                match reach {
                    Reach::Name(name) if layers[..=rank].contains(&name) => {}
                    Reach::Name(name) => faults.push(format!(
                        "{}:{line}: `{}` uses `{name}`, which is not a layer before it in {}",
                        file.display(),
                        layers[rank],
                        lib.display()
                    )),
                    Reach::Hidden(how) => faults.push(hidden(&file, line, how)),
                }
            }
        }
    }
    Ok(faults)
}

fn hidden(file: &Path, line: usize, how: &str) -> String {
    format!("{}:{line}: {how} hides which layers are used", file.display())
}

fn declared_modules(tokens: &[TokenTree]) -> Vec<String> {
    let name = |window: &[TokenTree]| match window {
        [TokenTree::Ident(word), name, TokenTree::Punct(_)] if word == "mod" => {
            Some(name.to_string())
        }
        _ => None,
    };
    tokens.windows(3).filter_map(name).collect()
}

/// The Rust files in the folder of a module that lies `depth` below the crate's root, each with its own depth.
fn modules(folder: &Path, depth: usize) -> Result<Vec<(PathBuf, usize)>, String> {
    let mut found = Vec::new();
    for entry in entries(folder)? {
        if entry.is_dir() {
            found.extend(modules(&entry, depth + 1)?);
        } else if entry.ends_with("mod.rs") {
            found.push((entry, depth));
        } else if entry.extension().is_some_and(|extension| extension == "rs") {
            found.push((entry, depth + 1));
        }
    }
    Ok(found)
}

/// Leaves out dot files, which editors and file managers make.
fn entries(folder: &Path) -> Result<Vec<PathBuf>, String> {
    let failed = |error| format!("{}: {error}", folder.display());
    let mut entries = Vec::new();
    for entry in fs::read_dir(folder).map_err(failed)? {
        let entry = entry.map_err(failed)?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            entries.push(entry.path());
        }
    }
    entries.sort();
    Ok(entries)
}

fn tokens(file: &Path) -> Result<Vec<TokenTree>, String> {
    let text = fs::read_to_string(file).map_err(|error| format!("{}: {error}", file.display()))?;
    let stream: proc_macro2::TokenStream =
        text.parse().map_err(|error| format!("{}: {error}", file.display()))?;
    Ok(stream.into_iter().collect())
}
