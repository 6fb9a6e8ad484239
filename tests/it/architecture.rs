//! Holds the source to the rules of ARCHITECTURE.md: the layers in its table, and no import cycles
//! within a folder. Test code is exempt.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use proc_macro2::{TokenStream, TokenTree};
use syn::{Item, UseTree, visit::Visit};

use crate::support::{repo, write_file};

#[test]
fn modules_keep_to_their_layers() {
    let manual = fs::read_to_string(repo("ARCHITECTURE.md")).unwrap();
    let faults = Source::read(&repo("src")).layer_faults(&manual);
    assert!(faults.is_empty(), "against the table in ARCHITECTURE.md:\n{}", faults.join("\n"));
}

#[test]
fn no_folder_has_an_import_cycle() {
    let faults = Source::read(&repo("src")).cycles();
    assert!(faults.is_empty(), "these imports are on a cycle:\n{}", faults.join("\n"));
}

#[test]
fn each_kind_of_fault_is_found() {
    let folder = tempfile::tempdir().unwrap();
    for (file, text) in [
        ("lib.rs", "mod top; mod left; mod right; mod stray;"),
        ("top/mod.rs", "mod a; mod b; mod step; pub use a::*; pub struct Top(step::Step);"),
        ("top/a.rs", "use super::b; pub struct A(b::B);"),
        ("top/b.rs", "pub struct B(super::A);"),
        ("top/step.rs", "use super::Top; pub struct Step; impl Top {}"),
        ("left/mod.rs", "mod part; pub use part::Part; pub struct Left(Part);"),
        ("left/part.rs", "pub struct Part(super::Left, crate::right::Right);"),
        ("right.rs", "pub struct Right; fn f() { dbg!(crate::top::Top); }"),
        ("stray.rs", "#[cfg(test)] mod tests { use crate::top::Top; }"),
    ] {
        write_file(folder.path().join(file), text);
    }
    let source = Source::read(folder.path());
    let table =
        "## Modules\n| `top` | |\n| `left`, `right` | unaware of each other |\n| `gone` | |";
    assert_eq!(
        source.layer_faults(table),
        [
            "gone is in the table or in the source, but not in both",
            "stray is in the table or in the source, but not in both",
            "left/part uses right, of which it must be unaware",
            "right uses top, which is above it",
        ]
    );
    assert_eq!(
        source.cycles(),
        [
            "left/mod -> left/part: Part",
            "left/part -> left/mod: Left",
            "top/a -> top/b: B",
            "top/b -> top/a: A",
        ]
    );
}

/// The segments of a path. A module's are those after `crate`.
type Segments = Vec<String>;

/// Every module that has a file of its own.
struct Source(BTreeMap<Segments, File>);

#[derive(Default)]
struct File {
    defined: BTreeSet<String>,
    /// Each name that `use` brings in, with its path. A glob's name is `*`.
    imports: Vec<(String, Segments)>,
    /// The paths that the code names. A re-export alone is no use of an item.
    named: BTreeSet<Segments>,
    /// The types that it has `impl` blocks for.
    extended: Vec<Segments>,
    children: Vec<String>,
}

impl Source {
    fn read(folder: &Path) -> Self {
        let (mut files, mut waiting) = (BTreeMap::new(), vec![Segments::new()]);
        while let Some(module) = waiting.pop() {
            let base = folder.join(module.join("/"));
            let places = [base.join("lib.rs"), base.join("mod.rs"), base.with_extension("rs")];
            let text = places.iter().find_map(|place| fs::read_to_string(place).ok()).unwrap();
            let mut file = File::default();
            file.visit_file(&syn::parse_file(&text).unwrap());
            waiting.extend(file.children.iter().map(|child| below(&module, child)));
            files.insert(module, file);
        }
        Self(files)
    }

    fn layer_faults(&self, manual: &str) -> Vec<String> {
        let section = manual.split("## Modules").nth(1).unwrap().split("\n## ").next().unwrap();
        let mut rows = BTreeMap::new();
        for (depth, row) in section.lines().filter(|line| line.starts_with("| `")).enumerate() {
            let names = row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2);
            rows.extend(names.map(|name| (name, (depth, row.contains("unaware of each other")))));
        }
        let real: BTreeSet<_> = self.0[&vec![]].children.iter().map(String::as_str).collect();
        let mut faults: Vec<_> = (real.symmetric_difference(&rows.keys().copied().collect()))
            .map(|name| format!("{name} is in the table or in the source, but not in both"))
            .collect();
        for (user, used, _) in self.uses() {
            let row = |module: &Segments| rows.get(module.first()?.as_str());
            let (Some(&(own, apart)), Some(&(other, _))) = (row(user), row(&used)) else {
                continue;
            };
            let (file, name) = (user.join("/"), &used[0]);
            if other < own {
                faults.push(format!("{file} uses {name}, which is above it"));
            } else if other == own && apart && user[0] != *name {
                faults.push(format!("{file} uses {name}, of which it must be unaware"));
            }
        }
        faults.dedup();
        faults
    }

    /// Within a folder, the parties are its `mod.rs`, its other files, and each subfolder as a whole.
    fn cycles(&self) -> Vec<String> {
        let mut edges = BTreeMap::<(String, String), BTreeSet<String>>::new();
        for (user, used, item) in self.uses() {
            if self.continues(user, &used) {
                continue;
            }
            let shared = user.iter().zip(&used).take_while(|(a, b)| a == b).count();
            let party = |module: &[String]| {
                below(&module[..shared], module.get(shared).map_or("mod", String::as_str)).join("/")
            };
            edges.entry((party(user), party(&used))).or_default().extend(item);
        }
        let reaches = |from: &String, to: &String| {
            let (mut seen, mut waiting) = (BTreeSet::new(), vec![from]);
            while let Some(party) = waiting.pop() {
                let next = edges.keys().filter(|(user, _)| user == party).map(|(_, used)| used);
                waiting.extend(next.filter(|used| seen.insert(*used)));
            }
            seen.contains(to)
        };
        let on_cycle = edges.iter().filter(|((user, used), _)| reaches(used, user));
        on_cycle
            .map(|((user, used), items)| {
                format!("{user} -> {used}: {}", Vec::from_iter(items.clone()).join(", "))
            })
            .collect()
    }

    /// Whether `file` is the rest of the enclosing module `outer`: it adds methods to a type there.
    fn continues(&self, file: &Segments, outer: &Segments) -> bool {
        let mut owners = self.0[file].extended.iter().filter_map(|path| self.resolve(file, path));
        file.starts_with(outer) && owners.any(|(owner, _)| owner == *outer)
    }

    /// Each file, another that it uses, and the item there.
    fn uses(&self) -> impl Iterator<Item = (&Segments, Segments, Option<String>)> {
        self.0.iter().flat_map(move |(user, file)| {
            let found =
                file.named.iter().filter_map(move |path| match self.resolve(user, path)? {
                    // A variable may have the name of a module.
                    (_, None) if path.len() == 1 => None,
                    (used, item) => Some((user, used, item)),
                });
            found.filter(|(user, used, _)| *user != used)
        })
    }

    /// The file and item that `path` means in `module`, through re-exports. `None` if not ours.
    fn resolve(&self, module: &[String], path: &[String]) -> Option<(Segments, Option<String>)> {
        let Some((name, rest)) = path.split_first() else { return Some((module.to_vec(), None)) };
        let file = &self.0[module];
        match name.as_str() {
            "crate" => self.resolve(&[], rest),
            "self" | "*" => self.resolve(module, rest),
            "super" => self.resolve(module.split_last()?.1, rest),
            // A function may have the name of a module, and only a module has more after it.
            _ if file.children.contains(name) && !rest.is_empty() => {
                self.resolve(&below(module, name), rest)
            }
            _ if file.defined.contains(name) => Some((module.to_vec(), Some(name.clone()))),
            _ => match file.imports.iter().find(|(alias, _)| alias == name) {
                Some((_, target)) if target[0] != *name || file.children.contains(name) => {
                    self.resolve(module, &[target, rest].concat())
                }
                _ if file.children.contains(name) => Some((below(module, name), None)),
                _ => {
                    let globs = file.imports.iter().filter(|(alias, _)| alias == "*");
                    let mut children = globs.map(|(_, path)| below(module, &path[path.len() - 2]));
                    let defines = |child: &Segments| {
                        self.0.get(child).is_some_and(|file| file.defined.contains(name))
                    };
                    Some((children.find(defines)?, Some(name.clone())))
                }
            },
        }
    }
}

fn below(module: &[String], name: &str) -> Segments {
    [module, &[name.to_owned()]].concat()
}

fn segments(path: &syn::Path) -> Segments {
    path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}

fn is_test(attributes: &[syn::Attribute]) -> bool {
    let mut lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists.any(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
}

impl File {
    fn import(&mut self, prefix: &[String], tree: &UseTree, is_export: bool) {
        let (name, alias) = match tree {
            UseTree::Path(path) => {
                return self.import(&below(prefix, &path.ident.to_string()), &path.tree, is_export);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(prefix, tree, is_export));
            }
            UseTree::Name(one) if one.ident == "self" => {
                ("self".into(), prefix[prefix.len() - 1].clone())
            }
            UseTree::Name(one) => (one.ident.to_string(), one.ident.to_string()),
            UseTree::Rename(one) => (one.ident.to_string(), one.rename.to_string()),
            UseTree::Glob(_) => ("*".to_owned(), "*".to_owned()),
        };
        let path = below(prefix, &name);
        if !is_export || ["crate", "super"].contains(&path[0].as_str()) {
            self.named.insert(path.clone());
        }
        self.imports.push((alias, path));
    }

    /// A macro's arguments are only tokens, in which a path is names with `::` between them.
    fn scan(&mut self, tokens: TokenStream) {
        let (mut path, mut colons) = (Segments::new(), 0);
        for token in tokens {
            match token {
                TokenTree::Punct(mark) if mark.as_char() == ':' => colons += 1,
                TokenTree::Ident(name) => {
                    if std::mem::take(&mut colons) != 2 {
                        path.clear();
                    }
                    path.push(name.to_string());
                    self.named.extend((path.len() > 1).then(|| path.clone()));
                }
                TokenTree::Group(group) => self.scan(group.stream()),
                _ => path.clear(),
            }
        }
    }
}

impl Visit<'_> for File {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(item) => (&item.attrs, Some(&item.ident)),
            Item::Enum(item) => (&item.attrs, Some(&item.ident)),
            Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
            Item::Static(item) => (&item.attrs, Some(&item.ident)),
            Item::Struct(item) => (&item.attrs, Some(&item.ident)),
            Item::Trait(item) => (&item.attrs, Some(&item.ident)),
            Item::Type(item) => (&item.attrs, Some(&item.ident)),
            Item::Mod(item) => (&item.attrs, item.content.as_ref().map(|_| &item.ident)),
            Item::Impl(item) => (&item.attrs, None),
            Item::Macro(item) => (&item.attrs, None),
            Item::Use(item) => (&item.attrs, None),
            _ => return,
        };
        if is_test(attributes) {
            return;
        }
        self.defined.extend(name.map(ToString::to_string));
        match item {
            Item::Mod(child) if child.content.is_none() => {
                self.children.push(child.ident.to_string());
            }
            Item::Use(item) => {
                self.import(&[], &item.tree, !matches!(item.vis, syn::Visibility::Inherited));
            }
            Item::Impl(block) => {
                if let syn::Type::Path(target) = &*block.self_ty {
                    self.extended.push(segments(&target.path));
                }
            }
            _ => {}
        }
        syn::visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.named.insert(segments(path));
        syn::visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.scan(call.tokens.clone());
    }

    /// `pub(super)` names a module without using it.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}
