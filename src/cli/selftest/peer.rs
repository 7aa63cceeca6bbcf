//! The second process. Each request is a notification, and so is its answer.

use anyhow::{Result, bail};
use towline::{Access, Batch, Config, Descriptor, Engine, Notification};

use super::memory::{self, LEN};
use crate::cli::terminal::say_ticket;

/// The name of its region, which holds pattern 0 at first.
pub const MEMORY: &str = "memory";
/// Followed by a pattern's seed. The answer is empty if the region holds that pattern.
pub const VERIFY: u8 = 1;
/// Followed by a descriptor, which it writes until that fails. The answer is the error's kind.
pub const FLOOD: u8 = 2;

pub async fn run(config: Config, gpu: Option<u32>) -> Result<()> {
    let engine = Engine::new(config)?;
    let region = memory::allocate(&engine, gpu)?;
    memory::fill(&region, 0)?;
    let _grant = region.grant(.., Access::ReadWrite)?.publish(MEMORY)?;
    let listener = engine.listen("127.0.0.1:0").await?;
    say_ticket(&listener)?;
    let parent = listener.accept().await?;
    while let Some(Notification::Arrived { payload, .. }) = engine.notifications().recv().await {
        let answer = match payload.as_slice() {
            &[VERIFY, seed] => memory::verify(&region, seed).err().map(|wrong| wrong.to_string()),
            [FLOOD, descriptor @ ..] => {
                let all = Batch::single(&region, 0, &Descriptor::from_bytes(descriptor)?, 0, LEN);
                loop {
                    if let Err(error) = parent.write(all.clone()).await {
                        break Some(format!("{:?}", error.kind()));
                    }
                }
            }
            _ => bail!("an unknown request"),
        };
        parent.notify(answer.unwrap_or_default()).await?;
    }
    Ok(())
}
