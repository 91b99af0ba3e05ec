//! Checks the imports against the table of modules in the crate's documentation, which rules out import cycles.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Returns the row index of each module in the table.
fn parse_module_rows() -> BTreeMap<&'static str, usize> {
    let rows = include_str!("lib.rs").lines().filter_map(|line| line.strip_prefix("//! | `"));
    let module_cells = rows.map(|row| row.split('|').next().unwrap()).enumerate();
    module_cells.flat_map(|(index, cell)| cell.split('`').step_by(2).map(move |module| (module, index))).collect()
}

fn list_source_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| list_source_files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

#[test]
fn each_module_imports_only_from_lower_rows() {
    let module_rows = parse_module_rows();
    let declared_modules = include_str!("lib.rs").lines().filter_map(|line| line.strip_prefix("mod "));
    let source_dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");

    let mut violations = Vec::new();
    for module in declared_modules.map(|name| name.trim_end_matches(';')).filter(|name| *name != "layering_tests") {
        for path in list_source_files(&source_dir.join(module)) {
            let source = fs::read_to_string(&path).unwrap();
            let code: String = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            for suffix in code.split("crate::").skip(1) {
                let imported = suffix.split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap();
                if imported != module && module_rows.get(imported).is_none_or(|row| *row <= module_rows[module]) {
                    violations.push(format!("{} imports crate::{imported}", path.display()));
                }
            }
        }
    }
    assert_eq!(violations, [""; 0]);
}
