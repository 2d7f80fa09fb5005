//! The top-level modules of the core and of the C library import each other in no circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// The modules that each module imports.
type Imports = BTreeMap<String, BTreeSet<String>>;

/// A file without its comments and its unit tests.
fn code(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    let before_tests = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    before_tests.lines().map(|line| line.split("//").next().unwrap()).collect::<Vec<_>>().join("\n")
}

fn files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

fn first_name(path: &str) -> &str {
    path.trim_start().split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap()
}

/// The first name of the path that `text` begins with, or of each path in its braces.
fn first_names(text: &str) -> Vec<&str> {
    let (mut names, mut depth) = (vec![first_name(text)], 0);
    for (index, letter) in text.char_indices() {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        match (depth, letter) {
            (..=0, _) => break,
            (1, '{' | ',') => names.push(first_name(&text[index + 1..])),
            _ => {}
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

/// The first names of all paths that follow `prefix`.
fn names_after<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    code.split(prefix).skip(1).flat_map(first_names).collect()
}

fn imports(package: &str) -> Imports {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(package).join("src");
    let (root, mut imports) = (code(&source.join("lib.rs")), Imports::new());
    let modules = names_after(&root, "mod ");
    // A name that the root exports stands for its module.
    let exports = |module: &str, name: &str| names_after(&root, &format!("pub use {module}::")).contains(&name);
    let module_of = |name: &str| modules.iter().find(|&&module| module == name || exports(module, name));
    for &module in &modules {
        let (directory, single) = (source.join(module), source.join(format!("{module}.rs")));
        let imported = imports.entry(module.into()).or_default();
        for file in [&directory, &single].into_iter().filter(|path| path.exists()).flat_map(|path| files(path)) {
            let code = code(&file);
            let mut names = names_after(&code, "crate::");
            if file == single || file == directory.join("mod.rs") {
                names.extend(names_after(&code, "use super::"));
            }
            imported.extend(names.into_iter().filter_map(module_of).map(|&other| other.into()));
        }
        imported.remove(module);
    }
    imports
}

/// The imports that lie on a circle.
fn circles(imports: &Imports) -> Vec<String> {
    let leads_to = |from: &String, goal: &String| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
        while let Some(module) = next.pop() {
            next.extend(imports[module].iter().filter(|&other| seen.insert(other)));
        }
        seen.contains(goal)
    };
    let edges = imports.iter().flat_map(|(module, imported)| imported.iter().map(move |other| (module, other)));
    edges
        .filter(|(module, other)| leads_to(other, module))
        .map(|(module, other)| format!("{module} -> {other}"))
        .collect()
}

#[test]
fn a_circle_is_found_and_what_only_leads_to_it_is_not() {
    assert_eq!(names_after("use crate::{a::{X, Y}, b}; crate::c::f(d, e)", "crate::"), ["a", "b", "c"]);
    let edges = [("a", "b"), ("b", "c"), ("c", "a"), ("d", "a")];
    let imports = edges.map(|(module, other)| (module.into(), [other.into()].into())).into();
    assert_eq!(circles(&imports), ["a -> b", "b -> c", "c -> a"]);
}

fn assert_layered(package: &str) {
    let imports = imports(package);
    assert!(imports.values().filter(|imported| !imported.is_empty()).count() > 5, "{imports:?}");
    let circles = circles(&imports);
    assert!(circles.is_empty(), "these imports of {package} lie on a circle: {circles:#?}");
}

#[test]
fn the_c_library_has_no_circle() {
    assert_layered("abi");
}

#[test]
fn the_core_has_no_circle() {
    assert_layered("core");
}
