//! The order of the folders, as the tables of `docs/architecture.md` give it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, ItemMod, ItemUse, UseTree};

/// From the crate's root.
type Name = Vec<String>;

/// What the library's modules name, apart from their tests.
#[derive(Default)]
struct Imports {
    module: Name,
    modules: BTreeSet<Name>,
    /// Each name that a `use` makes, and what it stands for.
    aliases: BTreeMap<Name, Name>,
    /// Each module, and something that it names.
    uses: Vec<(Name, Name)>,
}

fn is_for_tests_or_docs(attributes: &[Attribute]) -> bool {
    let conditions = attributes.iter().filter(|it| it.path().is_ident("cfg"));
    let mut names = conditions.filter_map(|it| it.parse_args::<syn::Ident>().ok());
    names.any(|it| it == "test" || it == "doc" || it == "doctest")
}

impl Imports {
    fn of_library() -> Self {
        let mut imports = Self::default();
        imports.read(Path::new("src/lib.rs"));
        imports
    }

    fn read(&mut self, file: &Path) {
        self.visit_file(&syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap());
    }

    fn note(&mut self, written: &[String]) -> Name {
        let mut name = self.module.clone();
        for word in written {
            match word.as_str() {
                "crate" => name.clear(),
                "super" => drop(name.pop()),
                "self" => {}
                _ => name.push(word.clone()),
            }
        }
        self.uses.push((self.module.clone(), name.clone()));
        name
    }

    fn note_tree(&mut self, start: &[String], tree: &UseTree) {
        let and = |word: &syn::Ident| [start, &[word.to_string()]].concat();
        let (written, alias) = match tree {
            UseTree::Path(it) => return self.note_tree(&and(&it.ident), &it.tree),
            UseTree::Group(it) => return it.items.iter().for_each(|it| self.note_tree(start, it)),
            UseTree::Glob(_) => return drop(self.note(start)),
            UseTree::Name(it) => (and(&it.ident), &it.ident),
            UseTree::Rename(it) => (and(&it.ident), &it.rename),
        };
        let name = self.note(&written);
        let alias = [&self.module[..], &[alias.to_string()]].concat();
        if !name.starts_with(&alias) {
            self.aliases.insert(alias, name);
        }
    }

    /// The module that defines `name`.
    fn home(&self, name: &[String]) -> Name {
        let depth = (1..=name.len()).take_while(|&end| self.modules.contains(&name[..end]));
        let (module, rest) = name.split_at(depth.count());
        match rest
            .first()
            .and_then(|_| self.aliases.get(&name[..=module.len()]))
        {
            Some(target) => self.home(&[target, &rest[1..]].concat()),
            None => module.into(),
        }
    }

    /// Each import between two modules of which neither holds the other, as one between siblings.
    fn between_siblings(&self) -> BTreeSet<[String; 2]> {
        let siblings = |(from, name): &(Name, Name)| {
            let to = self.home(name);
            let depth = from.iter().zip(&to).position(|(a, b)| a != b)?;
            Some([from, &to].map(|it| it[..=depth].join("/")))
        };
        self.uses.iter().filter_map(siblings).collect()
    }
}

impl Visit<'_> for Imports {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        if is_for_tests_or_docs(&item.attrs) {
            return;
        }
        self.module.push(item.ident.to_string());
        self.modules.insert(self.module.clone());
        let stem = Path::new("src").join(self.module.join("/"));
        let files = [stem.with_extension("rs"), stem.join("mod.rs")];
        match files.iter().find(|it| it.exists()) {
            Some(file) => self.read(file),
            None => visit::visit_item_mod(self, item),
        }
        self.module.pop();
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        if !is_for_tests_or_docs(&item.attrs) {
            self.note_tree(&[], &item.tree);
        }
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        self.note(&Vec::from_iter(
            path.segments.iter().map(|it| it.ident.to_string()),
        ));
        visit::visit_path(self, path);
    }
}

/// The line of the manual whose first cell names each module.
fn places() -> BTreeMap<String, usize> {
    let manual = fs::read_to_string("docs/architecture.md").unwrap();
    let mut places = BTreeMap::new();
    for (place, line) in manual.lines().enumerate() {
        let cell = line.strip_prefix("| ").and_then(|it| it.split('|').next());
        let paths = cell.into_iter().flat_map(|it| it.split('`'));
        for path in paths.filter_map(|it| it.strip_prefix("src/")) {
            places.entry(path.replace(".rs", "")).or_insert(place);
        }
    }
    places
}

#[test]
fn each_layer_imports_only_from_those_above_it() {
    let (places, mut imports) = (places(), Imports::of_library().between_siblings());
    imports.retain(|[from, _]| !from.trim_start_matches("model/").contains('/'));
    assert!(imports.contains(&["model/families".into(), "model/layers".into()]));
    let place = |name| {
        places
            .get(name)
            .unwrap_or_else(|| panic!("{name} is not listed"))
    };
    let upward = Vec::from_iter(imports.iter().filter(|[from, to]| place(from) < place(to)));
    assert!(upward.is_empty(), "{upward:?}");
}

#[test]
fn the_decoder_s_modules_have_no_cycle() {
    let mut imports = Imports::of_library().between_siblings();
    imports.retain(|[from, _]| from.starts_with("model/"));
    assert!(imports.contains(&["model/layers/plan".into(), "model/layers/share".into()]));
    // An import from a module that imports nothing is in no cycle.
    for _ in 0..imports.len() {
        let importers = BTreeSet::from_iter(imports.iter().map(|[from, _]| from.clone()));
        imports.retain(|[_, to]| importers.contains(to));
    }
    assert!(imports.is_empty(), "{imports:?}");
}

#[test]
fn the_decoder_uses_only_the_engine_s_public_api() {
    let imports = Imports::of_library();
    let is_private = |name: &Name| {
        let is_public = |it: &String| ["model", "benchmark"].contains(&it.as_str());
        (name.first()).is_some_and(|it| !is_public(it) && imports.modules.contains(&name[..1]))
    };
    let of_decoder = |module: &Name| module.first().is_some_and(|it| it == "model");
    assert!(imports.uses.iter().any(|(_, name)| is_private(name)));
    let wrong = (imports.uses.iter()).find(|(from, name)| of_decoder(from) && is_private(name));
    assert_eq!(wrong, None);
}
