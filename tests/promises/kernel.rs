//! The kernel that moves small blocks of NVIDIA GPUs. The simulated driver runs its very PTX.

use towline::*;

use crate::gpu::staged_pair;
use crate::support::library::gpu_driver;
use crate::support::*;

crate::scenarios![
    blocks_of_any_length_and_alignment_move on Gpu,
    a_kernel_that_cannot_be_compiled_leaves_the_drivers_copies on SimulatedCuda,
    a_kernel_that_fails_its_pattern_leaves_the_drivers_copies on SimulatedCuda,
    large_blocks_need_no_kernel on SimulatedCuda,
];

async fn blocks_of_any_length_and_alignment_move(path: Path) {
    let (pair, mut random) = (path.pair(2 * MIB).await, fastrand::Rng::with_seed(1));
    let (source, mut expected) = (noise(1, 2 * MIB), noise(2, 2 * MIB));
    for (unit, longest) in [(1, 700), (4, 3000), (16, 40_000)] {
        let (mut batch, mut to) = (Batch::new(), 0);
        while to < MIB {
            let len = random.u64(1..longest).next_multiple_of(unit);
            let from = random.u64(..MIB).next_multiple_of(unit);
            batch.push(&pair.local, from, &pair.descriptor, to, len);
            expected[to as usize..][..len as usize]
                .copy_from_slice(&source[from as usize..][..len as usize]);
            to += len + unit;
        }
        pair.connection.write(batch).await.unwrap();
        assert_holds(&pair.remote, &expected);
    }
}

async fn falls_back(path: Path, fault: &str, reason: &str) {
    let (log, driver) = (Log::capture(tracing::Level::WARN), gpu_driver());
    driver.set(fault, 1);
    let pair = staged_pair(path, 8 * MIB).await;
    pair.connection.write(backwards(&pair.local, &pair.descriptor, KIB)).await.unwrap();
    assert_holds(&pair.remote, &noise(1, 8 * MIB));
    assert!(driver.get("batches") > 2 && driver.get("kernels") <= 2 && driver.get("modules") == 0);
    // One for each engine.
    assert_eq!(log.text().matches(reason).count(), 2, "{}", log.text());
}

async fn a_kernel_that_cannot_be_compiled_leaves_the_drivers_copies(path: Path) {
    falls_back(path, "lacks_compiler", "cuModuleLoadData failed").await;
}

async fn a_kernel_that_fails_its_pattern_leaves_the_drivers_copies(path: Path) {
    falls_back(path, "miscompiles", "known pattern").await;
}

async fn large_blocks_need_no_kernel(path: Path) {
    let pair = staged_pair(path, 8 * MIB).await;
    pair.connection.write(backwards(&pair.local, &pair.descriptor, 256 * KIB)).await.unwrap();
    assert_holds(&pair.remote, &noise(1, 8 * MIB));
    assert_eq!(gpu_driver().get("modules"), 0);
}
