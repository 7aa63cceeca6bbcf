//! Checks the shape of the source: imports point one way, and no two types share a name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};
use syn::{Item, UseTree};

/// Each top-level module may import only those before it.
const LAYERS: [&str; 21] = [
    "library",
    "limits",
    "error",
    "id",
    "interner",
    "sync",
    "config",
    "runtime",
    "device",
    "wire",
    "memory",
    "protocol",
    "net",
    "metrics",
    "transport",
    "actors",
    "api",
    "pool",
    "rpmem",
    "weights",
    "model",
];

type ModulePath = Vec<String>;

#[derive(Default)]
struct Module {
    /// Each imported name, with its path as written.
    imports: BTreeMap<String, ModulePath>,
    /// Every path that it mentions, as written.
    mentions: BTreeSet<ModulePath>,
    types: Vec<String>,
}

impl Module {
    fn add_use(&mut self, mut path: ModulePath, tree: &UseTree) {
        let (item, name) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|it| self.add_use(path.clone(), it));
            }
            UseTree::Glob(_) => return self.mentions.extend([path]),
            UseTree::Name(it) => (&it.ident, None),
            UseTree::Rename(it) => (&it.ident, Some(it.rename.to_string())),
        };
        path.extend((item != "self").then(|| item.to_string()));
        self.imports.insert(name.unwrap_or_else(|| path.last().unwrap().clone()), path.clone());
        self.mentions.insert(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        match item {
            // Inline modules are unit tests, or hold only constants.
            Item::Mod(_) => return,
            Item::Use(it) => self.add_use(Vec::new(), &it.tree),
            Item::Struct(it) => self.types.push(it.ident.to_string()),
            Item::Enum(it) => self.types.push(it.ident.to_string()),
            Item::Trait(it) => self.types.push(it.ident.to_string()),
            Item::Type(it) => self.types.push(it.ident.to_string()),
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.mentions.insert(path.segments.iter().map(|step| step.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    /// A method counts as a path of one step.
    fn visit_expr_method_call(&mut self, call: &syn::ExprMethodCall) {
        self.mentions.insert(vec![format!(".{}", call.method)]);
        visit::visit_expr_method_call(self, call);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

struct Crate(BTreeMap<ModulePath, Module>);

impl Crate {
    fn read() -> Self {
        let (root, mut all) = (Path::new(env!("CARGO_MANIFEST_DIR")), Self(BTreeMap::new()));
        all.add_folder(root.join("src"), Vec::new());
        all.add_folder(root.join("actors"), vec!["actors".into()]);
        all
    }

    fn add_folder(&mut self, folder: PathBuf, module: ModulePath) {
        for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
            let child = [module.clone(), vec![name.clone()]].concat();
            match name.as_str() {
                // The command line has a check of its own.
                "bin" | "cli" | "tests" => {}
                _ if path.is_dir() => self.add_folder(path, child),
                _ if path.extension().unwrap() != "rs" => {}
                "mod" | "lib" => self.add(module.clone(), &std::fs::read_to_string(path).unwrap()),
                _ => self.add(child, &std::fs::read_to_string(path).unwrap()),
            }
        }
    }

    fn add(&mut self, path: ModulePath, source: &str) {
        self.0.entry(path).or_default().visit_file(&syn::parse_file(source).unwrap());
    }

    /// The module that defines what `path` names in `from`, through any re-exports. `None` for other crates.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<ModulePath> {
        let mut at = from.to_vec();
        for (index, step) in path.iter().enumerate() {
            let child = [at.clone(), vec![step.clone()]].concat();
            match (step.as_str(), self.0[&at].imports.get(step)) {
                ("crate", _) => at.clear(),
                ("self", _) => {}
                ("super", _) => _ = at.pop(),
                _ if self.0.contains_key(&child) => at = child,
                (_, Some(import)) if import[0] != *step => {
                    return self.resolve(&at, &[import, &path[index + 1..]].concat());
                }
                // The crate's root re-exports all of `api`.
                _ if at.is_empty() && index > 0 => {
                    return self.resolve(&["api".into()], &path[index..]);
                }
                _ => return (index > 0).then_some(at),
            }
        }
        Some(at)
    }

    /// For each module, the siblings that it or its parts import. A module and its own parts are one unit.
    fn imports(&self) -> BTreeMap<ModulePath, BTreeSet<ModulePath>> {
        let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
        for (from, module) in &self.0 {
            for to in module.mentions.iter().filter_map(|path| self.resolve(from, path)) {
                if let Some(fork) = from.iter().zip(&to).position(|(ours, theirs)| ours != theirs) {
                    imports.entry(from[..=fork].to_vec()).or_default().insert(to[..=fork].to_vec());
                }
            }
        }
        imports
    }

    fn upward_imports(&self) -> Vec<String> {
        let layer =
            |name: &String| LAYERS.iter().position(|its| its == name).expect("list it in LAYERS");
        let top_level = self.imports().into_iter().filter(|(from, _)| from.len() == 1);
        let pairs = top_level.flat_map(|(from, all)| {
            all.into_iter().map(move |to| (from[0].clone(), to[0].clone()))
        });
        pairs
            .filter(|(from, to)| layer(to) > layer(from))
            .map(|(from, to)| format!("{from} imports {to}"))
            .collect()
    }

    /// The imports that lie on a circle.
    fn circles(&self) -> Vec<String> {
        let (imports, mut found) = (self.imports(), Vec::new());
        for (from, to) in
            imports.iter().flat_map(|(from, all)| all.iter().map(move |to| (from, to)))
        {
            let (mut seen, mut next) = (BTreeSet::new(), vec![to]);
            while let Some(module) = next.pop() {
                next.extend(
                    imports.get(module).into_iter().flatten().filter(|&it| seen.insert(it)),
                );
            }
            found.extend(
                seen.contains(from)
                    .then(|| format!("{} imports {}", from.join("::"), to.join("::"))),
            );
        }
        found
    }
}

#[test]
fn no_layer_imports_a_higher_one() {
    assert_eq!(Crate::read().upward_imports(), [""; 0]);
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    assert_eq!(Crate::read().circles(), [""; 0]);
}

#[test]
fn the_checks_see_through_re_exports() {
    let mut all = Crate::read();
    all.add(vec!["wire".into(), "frame".into()], "fn start(_: crate::Engine) {}");
    all.add(vec!["sync".into(), "gate".into()], "use super::Counter;");
    assert_eq!(all.upward_imports(), ["wire imports api"]);
    assert!(all.circles().contains(&"sync::gate imports sync::counter".into()));
}

#[test]
fn no_two_types_share_a_name() {
    let mut homes = BTreeMap::<_, Vec<_>>::new();
    for (path, module) in Crate::read().0 {
        module
            .types
            .into_iter()
            .for_each(|name| homes.entry(name).or_default().push(path.join("::")));
    }
    homes.retain(|_, homes| homes.len() > 1);
    assert!(homes.is_empty(), "{homes:?}");
}

#[test]
fn the_protocol_does_no_io_and_reads_no_clock() {
    let forbidden = [
        "Instant::now",
        ".elapsed",
        "SystemTime",
        "std::fs",
        "std::io",
        "std::net",
        "std::thread",
        "tokio::net",
        "tokio::time",
        "rustix::",
        "libc::",
        "Memory::allocate",
        "crate::runtime",
    ];
    for (path, module) in Crate::read()
        .0
        .into_iter()
        .filter(|(path, _)| path.first().is_some_and(|it| it == "protocol"))
    {
        for mention in module.mentions.iter().map(|mention| mention.join("::")) {
            assert!(!forbidden.iter().any(|it| mention.starts_with(it)), "{path:?} uses {mention}");
        }
    }
}

#[test]
fn the_actors_name_no_transport() {
    let all = Crate::read();
    for (from, module) in
        all.0.iter().filter(|(path, _)| path.first().is_some_and(|it| it == "actors"))
    {
        for path in &module.mentions {
            let home = all.resolve(from, path).unwrap_or_default().join("::");
            let is_a_transport =
                ["transport::stream", "transport::rdma"].iter().any(|it| home.starts_with(it));
            assert!(
                !is_a_transport
                    && (path[0] != "Transport" || path.get(1).is_none_or(|name| name == "ALL")),
                "{from:?} uses {path:?}"
            );
        }
    }
}
