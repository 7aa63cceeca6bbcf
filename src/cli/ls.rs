//! `towline ls`: lists a peer's files and pools.

use anyhow::Result;
use towline::{Config, Engine};

use crate::cli::arguments;
use crate::cli::catalog::{Catalog, Kind, Row};
use crate::cli::terminal::{printable, say, say_json};

#[derive(clap::Args)]
pub struct Options {
    /// Where the peer listens, as HOST[:PORT] or a ticket
    #[arg(value_name = "ADDR", value_parser = arguments::address)]
    address: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(options: Options) -> Result<()> {
    let engine = Engine::new(Config::from_env()?)?;
    let rows = Catalog::of(&engine, &options.address).await?.rows().await?;
    if options.json {
        return say_json(&serde_json::json!({ "entries": rows }));
    }
    let width = rows.iter().map(|row| row.bytes).max().unwrap_or(0).to_string().len();
    rows.iter().try_for_each(|row| say(format_args!("{:>width$}  {}", row.bytes, label(row))))
}

fn label(row: &Row) -> String {
    match (row.name.as_deref().map(printable), &row.kind, row.version) {
        (None, ..) => format!("(unnamed, at {:#x})", row.address.unwrap_or(0)),
        (Some(name), Kind::Folder, _) => format!("{name}/"),
        (Some(name), _, Some(version)) => format!("{name} (tensors, version {version})"),
        (Some(name), ..) => name,
    }
}
