//! `towline ls`

use anyhow::Result;
use towline::{Config, Engine, Published};

use crate::terminal::{printable, say};

#[derive(clap::Args)]
pub struct Options {
    /// Where the peer listens, as HOST:PORT
    #[arg(value_name = "ADDR")]
    address: String,
}

pub async fn run(options: Options) -> Result<()> {
    let engine = Engine::new(Config::from_env()?)?;
    let rows = engine.session(&options.address).await?.published().await?;
    let width = rows.iter().map(|row| row.descriptor.len()).max().unwrap_or(0).to_string().len();
    for Published { name, descriptor, .. } in rows {
        let name = name.map_or_else(
            || format!("(unnamed, at {:#x})", descriptor.address()),
            |name| printable(&name),
        );
        say(format_args!("{:>width$}  {name}", descriptor.len()))?;
    }
    Ok(())
}
