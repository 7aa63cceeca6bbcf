//! The region that each process tests with, and the patterns in it.

use anyhow::{Result, bail};
use towline::{Engine, Region};

pub const LEN: u64 = 16 << 20;

pub fn allocate(engine: &Engine, gpu: Option<u32>) -> Result<Region> {
    Ok(gpu.map_or_else(|| engine.alloc(LEN), |gpu| engine.alloc_on_gpu(gpu, LEN))?)
}

fn pattern(seed: u8) -> Vec<u8> {
    let mut bytes = vec![0; LEN as usize];
    fastrand::Rng::with_seed(seed.into()).fill(&mut bytes);
    bytes
}

pub fn fill(region: &Region, seed: u8) -> Result<()> {
    Ok(region.copy_in(0, &pattern(seed))?)
}

pub fn verify(region: &Region, seed: u8) -> Result<()> {
    let mut found = vec![0; LEN as usize];
    region.copy_out(0, &mut found)?;
    match found.iter().zip(pattern(seed)).position(|(found, expected)| *found != expected) {
        Some(at) => bail!("byte {at} is wrong"),
        None => Ok(()),
    }
}
