//! Files and folders: finding what a path holds, serving that, and writing a copy of it.

mod output;
mod pools;
mod safetensors;
mod served_path;
mod tree;

pub(super) use self::output::Output;
pub(super) use self::pools::PoolFolder;
pub(super) use self::served_path::ServedPath;
pub use self::tree::{FileTree, Links};

/// Files whose names begin so belong to an unfinished pull or push. They are never served.
const RESERVED: &str = ".towline-";
