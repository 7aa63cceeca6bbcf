//! What is moved, where it lies, and the pattern that proves it arrived.

use std::collections::HashSet;
use std::num::NonZeroU64;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use towline::{Engine, Region};

/// Each end scatters the blocks over a pool of this size, far beyond any cache.
pub const POOL: u64 = 512 << 20;
const MOST_BLOCKS: u64 = 1 << 24;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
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
    pub fn pool(self, engine: &Engine) -> Result<Region> {
        Ok(match self {
            Memory::Allocated => engine.alloc(POOL)?,
            Memory::Gpu => engine.alloc_on_gpu(0, POOL)?,
            Memory::Lent => {
                let pages = memmap2::MmapMut::map_anon(POOL as usize)?;
                // Ask for huge pages, as NumPy does for a large array.
                let _ = pages.advise(memmap2::Advice::HugePage);
                Region::clone(&*engine.register(pages)?)
            }
        })
    }
}

pub fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map_or_else(String::new, |value| value.get_name().to_owned())
}

/// How many blocks one transfer has, and how long each is.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Shape {
    pub blocks: u64,
    pub len: u64,
}

impl Shape {
    pub fn check(self) -> Result<Self> {
        let Self { blocks, len } = self;
        ensure!(
            (1..=MOST_BLOCKS).contains(&blocks) && (1..=POOL / blocks).contains(&len),
            "a transfer has 1 to {MOST_BLOCKS} blocks and 1 byte to {} MiB, not {blocks} blocks of {len} bytes",
            POOL >> 20
        );
        Ok(self)
    }

    pub fn shrunk(self, by: NonZeroU64) -> Self {
        Self { blocks: self.blocks.div_ceil(by.get()), ..self }
    }
}

/// Blocks at random places in a pool.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Layout {
    pub shape: Shape,
    pub seed: u64,
}

impl Workload {
    pub fn shape(self) -> Shape {
        let (blocks, len) = match self {
            Workload::Weights => (64, 4 << 20),
            Workload::Kv32k => (4096, 32 << 10),
            Workload::Kv4k => (16_384, 4 << 10),
            Workload::Token => (65_536, 256),
            Workload::Ping => (1, 64),
        };
        Shape { blocks, len }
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
    let first = (block * bytes.len().div_ceil(8)) as u64;
    for (index, part) in (first..).zip(bytes.chunks_mut(8)) {
        part.copy_from_slice(&word(seed, index).to_le_bytes()[..part.len()]);
    }
}

impl Layout {
    /// The blocks' offsets: distinct slots, in random order.
    pub fn places(self) -> Vec<u64> {
        let Shape { blocks, len } = self.shape;
        let (slots, mut taken) = (POOL / len, HashSet::new());
        let drawn = (0..).map(|index| word(self.seed, index) % slots);
        drawn
            .filter(|&slot| taken.insert(slot))
            .take(blocks as usize)
            .map(|slot| slot * len)
            .collect()
    }

    pub fn fill(self, pool: &Region, seed: u64) -> Result<()> {
        let mut bytes = vec![0; self.shape.len as usize];
        for (block, offset) in self.places().into_iter().enumerate() {
            pattern(seed, block, &mut bytes);
            pool.copy_in(offset, &bytes)?;
        }
        Ok(())
    }

    pub fn verify(self, pool: &Region, seed: u64) -> Result<()> {
        let mut expected = vec![0; self.shape.len as usize];
        let mut found = expected.clone();
        for (block, offset) in self.places().into_iter().enumerate() {
            pattern(seed, block, &mut expected);
            pool.copy_out(offset, &mut found)?;
            ensure!(found == expected, "block {block} holds wrong bytes");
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
        let layout = Layout { shape: Workload::Token.shape(), seed: 1 };
        layout.fill(&pool, 7).unwrap();
        layout.verify(&pool, 7).unwrap();
        assert!(layout.verify(&pool, 8).is_err());

        let (last, mut byte) = (layout.places()[65_535] + 255, [0]);
        pool.copy_out(last, &mut byte).unwrap();
        pool.copy_in(last, &[byte[0] ^ 1]).unwrap();
        assert!(layout.verify(&pool, 7).unwrap_err().to_string().contains("block 65535"));
    }
}
