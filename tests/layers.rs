//! Holds `src` to the layers of `docs/architecture.md`, and keeps its files from importing each other
//! in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, Ident, ItemMod, ItemUse, UseTree, Visibility};

/// A path from the crate's root, such as `comm::worker`.
type ModulePath = Vec<String>;

/// What one file names, outside its tests.
#[derive(Default)]
struct File {
    path: ModulePath,
    children: Vec<String>,
    /// Where each imported name comes from.
    imports: BTreeMap<String, ModulePath>,
    /// The paths that it uses. A re-export is no use.
    uses: Vec<ModulePath>,
}

fn is_test(attributes: &[Attribute]) -> bool {
    let lists = attributes
        .iter()
        .filter_map(|one| one.meta.require_list().ok());
    lists
        .into_iter()
        .any(|list| list.path.is_ident("cfg") && list.tokens.to_string().contains("test"))
}

impl File {
    /// `None` for a path into another crate.
    fn absolute(&self, path: &[String]) -> Option<ModulePath> {
        let ups = path.iter().take_while(|name| *name == "super").count();
        match path[0].as_str() {
            "crate" => Some(path[1..].to_vec()),
            "self" => Some([&self.path, &path[1..]].concat()),
            "super" => Some([&self.path[..self.path.len() - ups], &path[ups..]].concat()),
            _ if self.children.contains(&path[0]) => Some([&self.path, path].concat()),
            _ => None,
        }
    }

    fn import(&mut self, tree: &UseTree, prefix: &[String], is_use: bool) {
        let with = |name: &Ident| [prefix, &[name.to_string()]].concat();
        let (path, name) = match tree {
            UseTree::Path(path) => return self.import(&path.tree, &with(&path.ident), is_use),
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|tree| self.import(tree, prefix, is_use));
            }
            UseTree::Name(name) if name.ident != "self" => {
                (with(&name.ident), name.ident.to_string())
            }
            UseTree::Rename(name) => (with(&name.ident), name.rename.to_string()),
            UseTree::Name(_) | UseTree::Glob(_) => (prefix.to_vec(), String::new()),
        };
        if let Some(path) = self.absolute(&path) {
            self.uses.extend(is_use.then(|| path.clone()));
            self.imports.insert(name, path);
        }
    }
}

impl Visit<'_> for File {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        if !is_test(&item.attrs) {
            visit::visit_item_mod(self, item);
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.import(&item.tree, &[], matches!(item.vis, Visibility::Inherited));
    }

    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        let names: Vec<_> = path
            .segments
            .iter()
            .map(|one| one.ident.to_string())
            .collect();
        if names.len() > 1 {
            self.uses.extend(self.absolute(&names));
        }
        visit::visit_path(self, path);
    }
}

/// Reads the module at `path`, and those inside it.
fn read(root: &Path, path: ModulePath, files: &mut BTreeMap<ModulePath, File>) {
    let stem = root.join("src").join(path.join("/"));
    let places = [
        stem.join("lib.rs"),
        stem.join("mod.rs"),
        stem.with_extension("rs"),
    ];
    let source = places
        .iter()
        .find_map(|place| fs::read_to_string(place).ok());
    let syntax = syn::parse_file(&source.expect("each module has a file")).unwrap();
    let mut file = File {
        path: path.clone(),
        ..File::default()
    };
    for item in &syntax.items {
        if let syn::Item::Mod(child) = item
            && child.content.is_none()
            && !is_test(&child.attrs)
        {
            file.children.push(child.ident.to_string());
            read(
                root,
                [&path[..], &[child.ident.to_string()]].concat(),
                files,
            );
        }
    }
    file.visit_file(&syntax);
    files.insert(path, file);
}

/// The file that defines `path`, through any re-exports.
fn definer(path: &[String], files: &BTreeMap<ModulePath, File>) -> ModulePath {
    let depth = (0..=path.len())
        .rfind(|&depth| files.contains_key(&path[..depth]))
        .unwrap();
    match path
        .get(depth)
        .and_then(|name| files[&path[..depth]].imports.get(name))
    {
        Some(source) => definer(&[source, &path[depth + 1..]].concat(), files),
        None => path[..depth].to_vec(),
    }
}

/// For each file, the others that it uses.
fn imports() -> BTreeMap<ModulePath, BTreeSet<ModulePath>> {
    let mut files = BTreeMap::new();
    read(
        Path::new(env!("CARGO_MANIFEST_DIR")),
        Vec::new(),
        &mut files,
    );
    let others = |file: &File| {
        let definers = file.uses.iter().map(|path| definer(path, &files));
        (
            file.path.clone(),
            definers.filter(|other| *other != file.path).collect(),
        )
    };
    files.values().map(others).collect()
}

#[test]
fn each_folder_uses_only_those_below_it() {
    let manual = include_str!("../docs/architecture.md");
    let table = manual
        .split("\n## ")
        .find(|part| part.starts_with("Layers"))
        .unwrap();
    let name_of = |row: &'static str| row.strip_prefix("| `")?.split('`').next();
    let layers: Vec<&str> = table.lines().filter_map(name_of).collect();
    let depth = |file: &ModulePath| {
        let depth = layers.iter().position(|layer| *layer == file[0]);
        depth.unwrap_or_else(|| panic!("the table of layers lacks `{}`", file[0]))
    };
    let mut upward = Vec::new();
    for (file, others) in imports().iter().filter(|(file, _)| !file.is_empty()) {
        for other in others.iter().filter(|other| depth(other) < depth(file)) {
            upward.push(format!("{} uses {}", file.join("::"), other.join("::")));
        }
    }
    assert!(upward.is_empty(), "{upward:#?}");
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut left = imports();
    assert!(left.values().map(BTreeSet::len).sum::<usize>() > left.len());
    // A file that uses none of those that are left, or that none of them uses, is in no circle.
    while let Some(outside) = left.keys().find(|&file| {
        !left[file].iter().any(|other| left.contains_key(other))
            || !left.values().any(|others| others.contains(file))
    }) {
        left.remove(&outside.clone());
    }
    let circles: Vec<_> = left.keys().map(|file| file.join("::")).collect();
    assert!(
        circles.is_empty(),
        "these files lie in circles, or between two: {circles:#?}"
    );
}
