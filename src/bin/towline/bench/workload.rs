//! What is moved, where it lies, and the pattern that proves it arrived.

use std::num::NonZeroU64;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use towline::{Engine, Region};

/// Each end scatters the blocks over a pool of this size, far beyond any cache.
pub const POOL: u64 = 512 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Workload {
    /// 64 blocks of 4 MiB
    Weights,
    /// 4,096 blocks of 32 KiB
    Kv32k,
    /// 16,384 blocks of 4 KiB
    Kv4k,
    /// 65,536 blocks of 256 B
    Token,
    /// One block of 64 B
    Ping,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Op {
    Write,
    Read,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    Allocated,
    Lent,
    Gpu,
}

impl Memory {
    #[allow(unsafe_code)]
    pub fn pool(self, engine: &Engine) -> Result<Region> {
        Ok(match self {
            Memory::Allocated => engine.alloc(POOL)?,
            Memory::Gpu => engine.alloc_on_gpu(0, POOL)?,
            Memory::Lent => {
                let mut pages = memmap2::MmapMut::map_anon(POOL as usize)?;
                // Ask for huge pages, as NumPy does for a large array.
                let _ = pages.advise(memmap2::Advice::HugePage);
                // SAFETY: the mapping is the owner, and nothing else touches it.
                unsafe { engine.lend_host(pages.as_mut_ptr(), pages.len(), pages) }?
            }
        })
    }
}

pub fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map_or_else(String::new, |value| value.get_name().to_owned())
}

/// Blocks at random places in a pool.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Layout {
    pub workload: Workload,
    pub seed: u64,
    /// Divides the number of blocks.
    pub shrink: NonZeroU64,
}

impl Workload {
    /// The number of blocks, and the length of each.
    pub fn shape(self, shrink: NonZeroU64) -> (u64, u64) {
        let (blocks, len): (u64, u64) = match self {
            Workload::Weights => (64, 4 << 20),
            Workload::Kv32k => (4096, 32 << 10),
            Workload::Kv4k => (16_384, 4 << 10),
            Workload::Token => (65_536, 256),
            Workload::Ping => (1, 64),
        };
        (blocks.div_ceil(shrink.get()), len)
    }
}

/// SplitMix64. The two ends must agree on it whatever their versions, so it is spelt out here.
fn word(seed: u64, index: u64) -> u64 {
    let mut mixed = seed.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

fn pattern(seed: u64, block: usize, bytes: &mut [u8]) {
    let first = (block * bytes.len() / 8) as u64;
    for (index, eight) in (first..).zip(bytes.as_chunks_mut().0) {
        *eight = word(seed, index).to_le_bytes();
    }
}

impl Layout {
    pub fn shape(self) -> (u64, u64) {
        self.workload.shape(self.shrink)
    }

    /// The blocks' offsets: distinct slots, in random order.
    pub fn places(self) -> Vec<u64> {
        let (blocks, len) = self.shape();
        let mut taken = vec![false; (POOL / len) as usize];
        let slots = (0..).map(|index| word(self.seed, index) % (POOL / len));
        let fresh = slots.filter(|&slot| !std::mem::replace(&mut taken[slot as usize], true));
        fresh.take(blocks as usize).map(|slot| slot * len).collect()
    }

    pub fn fill(self, pool: &Region, seed: u64) -> Result<()> {
        let mut bytes = vec![0; self.shape().1 as usize];
        for (block, offset) in self.places().into_iter().enumerate() {
            pattern(seed, block, &mut bytes);
            pool.copy_in(offset, &bytes)?;
        }
        Ok(())
    }

    pub fn verify(self, pool: &Region, seed: u64) -> Result<()> {
        let mut expected = vec![0; self.shape().1 as usize];
        let mut found = expected.clone();
        for (block, offset) in self.places().into_iter().enumerate() {
            pattern(seed, block, &mut expected);
            pool.copy_out(offset, &mut found)?;
            ensure!(
                found == expected,
                "block {block} of {} holds wrong bytes",
                name(&self.workload)
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_byte_is_found() {
        let engine = towline::Engine::new(towline::Config::default()).unwrap();
        let pool = engine.alloc(POOL).unwrap();
        let layout = Layout { workload: Workload::Token, seed: 1, shrink: NonZeroU64::MIN };
        layout.fill(&pool, 7).unwrap();
        layout.verify(&pool, 7).unwrap();
        assert!(layout.verify(&pool, 8).is_err());

        let (last, mut byte) = (layout.places()[65_535] + 255, [0]);
        pool.copy_out(last, &mut byte).unwrap();
        pool.copy_in(last, &[byte[0] ^ 1]).unwrap();
        assert!(layout.verify(&pool, 7).unwrap_err().to_string().contains("block 65535"));
    }
}
