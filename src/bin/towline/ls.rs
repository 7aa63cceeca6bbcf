//! `towline ls`: lists a peer's files and pools.

use anyhow::Result;
use towline::{Config, Engine};

use crate::catalog::Catalog;
use crate::terminal::say;

#[derive(clap::Args)]
pub struct Options {
    /// Where the peer listens, as HOST:PORT or a ticket
    #[arg(value_name = "ADDR")]
    address: String,
}

pub async fn run(options: Options) -> Result<()> {
    let engine = Engine::new(Config::from_env()?)?;
    let rows = Catalog::of(&engine, &options.address).await?.rows().await?;
    let width = rows.iter().map(|(len, _)| *len).max().unwrap_or(0).to_string().len();
    rows.iter().try_for_each(|(len, name)| say(format_args!("{len:>width$}  {name}")))
}
