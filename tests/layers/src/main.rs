//! Checks that each crate has few top-level modules, and that they use each other in no circle. `make lint` runs it with
//! the `src` folder of every crate.

mod imports;
mod rules;

use std::{path::Path, process::ExitCode};

use anyhow::{Context, ensure};
use rules::Uses;
use walkdir::WalkDir;

fn main() -> anyhow::Result<ExitCode> {
    let folders: Vec<String> = std::env::args().skip(1).collect();
    ensure!(!folders.is_empty(), "usage: moorline-layers SRC_FOLDER...");

    let mut exit_code = ExitCode::SUCCESS;
    for folder in folders {
        for fault in rules::faults(&read_crate(Path::new(&folder))?) {
            eprintln!("{folder}: {fault}");
            exit_code = ExitCode::FAILURE;
        }
    }
    Ok(exit_code)
}

fn read_crate(src: &Path) -> anyhow::Result<Uses> {
    let mut uses = Uses::new();
    for entry in WalkDir::new(src) {
        let file = entry?.into_path();
        if file.extension().is_none_or(|extension| extension != "rs") {
            continue;
        }
        let module_path = file.strip_prefix(src)?.with_extension("");
        let modules: Vec<&str> = module_path.iter().filter_map(|part| part.to_str()).collect();
        // The crate's root stands above all layers, and each file in `bin` is a crate of its own.
        let Some(&top_level) = modules.first().filter(|name| !matches!(**name, "lib" | "main" | "bin")) else {
            continue;
        };

        let source = std::fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
        let used = imports::names_from_the_root(&source, modules.len()).with_context(|| file.display().to_string())?;
        uses.entry(top_level.into()).or_default().extend(used);
    }
    Ok(uses)
}
