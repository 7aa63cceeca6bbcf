//! Refuses a release of NIXL that the plugin has not been tested against. A changed interface would crash
//! the process, since NIXL does not check it.

use std::path::Path;

use towline::{Error, ErrorKind, Result};

/// `NIXL=all scripts/test-python` runs the tests on each.
const CHECKED: [&str; 5] = ["1.4.0", "1.4.1", "1.5.0", "1.5.1", "1.5.2"];

/// NIXL cannot be asked for its version. But a wheel's `libnixl.so` is in `.NAME.mesonpy.libs`, and beside
/// that is `NAME-VERSION.dist-info`.
fn version_of(library: &Path) -> Option<String> {
    let library = library.canonicalize().ok()?;
    let folder = library.parent()?;
    let name = folder.file_name()?.to_str()?.strip_prefix('.')?.strip_suffix(".mesonpy.libs")?;
    folder.parent()?.read_dir().ok()?.find_map(|entry| {
        let entry = entry.ok()?.file_name().into_string().ok()?;
        Some(entry.strip_prefix(name)?.strip_prefix('-')?.strip_suffix(".dist-info")?.into())
    })
}

/// `library` is the path of `libnixl.so`.
pub fn check_version(library: &Path) -> Result<()> {
    let found = match version_of(library) {
        Some(version) if CHECKED.contains(&version.as_str()) => return Ok(()),
        Some(version) => format!("this is NIXL {version}"),
        None => format!("{library:?} is not from a wheel, so its version is unknown"),
    };
    let checked = CHECKED.join(", ");
    let message = format!("Towline's plugin works with the wheels of NIXL {checked}, but {found}");
    Err(Error::new(ErrorKind::WrongVersion, message))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_version_is_that_of_the_librarys_own_wheel() {
        let site = tempfile::tempdir().unwrap();
        for folder in ["nixl-1.5.2", "nixl_cu12-1.5.2", "nixl_cu13-1.6.0"] {
            fs::create_dir(site.path().join(format!("{folder}.dist-info"))).unwrap();
        }
        let check = |folder: &str| {
            let library = site.path().join(folder).join("libnixl.so");
            fs::create_dir(library.parent().unwrap()).and(fs::write(&library, "")).unwrap();
            check_version(&library).map_err(|error| error.to_string())
        };
        assert_eq!(check(".nixl_cu12.mesonpy.libs"), Ok(()));
        assert!(check(".nixl_cu13.mesonpy.libs").unwrap_err().contains("this is NIXL 1.6.0"));
        assert!(check("lib").unwrap_err().contains("not from a wheel"));
    }
}
