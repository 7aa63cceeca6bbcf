//! Served files, as files and as tensors. `tests/cli` has the rest of pulling.

use std::fs;

use serde_json::json;
use towline::weights::*;
use towline::*;

use super::Node;
use crate::support::*;

crate::scenarios![
    safetensors_are_fetched_as_tensors on Host,
    a_damaged_safetensors_file_is_named on Once,
    a_pull_goes_on_after_an_outage on Once,
    a_change_that_keeps_size_and_time_is_found on Once,
];

fn safetensors(header: serde_json::Value, values: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), values].concat()
}

async fn safetensors_are_fetched_as_tensors(path: Path) {
    let (folder, values) = (tempfile::tempdir().unwrap(), noise(1, MIB));
    let matrix = json!({"__metadata__": {"format": "pt"}, "w": {"dtype": "BF16", "shape": [1024, 512], "data_offsets": [0, MIB]}});
    let scalar = json!({"s": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]}});
    let index = json!({"weight_map": {"w": "1.safetensors", "s": "2.safetensors"}});
    let files = [
        ("1.safetensors", safetensors(matrix.clone(), &values)),
        ("2.safetensors", safetensors(scalar, b"four")),
        ("consolidated.safetensors", safetensors(matrix, &noise(9, MIB))),
        ("model.safetensors.index.json", index.to_string().into()),
    ];
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    let (server, replica) = (Node::start(path).await, Node::start(path).await);
    let _served = server.weights.publish_path("model", folder.path(), Links::Inside).await.unwrap();

    let (mirror, copy) = (Node::start(path).await, tempfile::tempdir().unwrap());
    files.iter().for_each(|(name, bytes)| fs::write(copy.path().join(name), bytes).unwrap());
    let _mirrored = mirror.weights.publish_path("model", copy.path(), Links::Inside).await.unwrap();
    let sources = [&server.address, &mirror.address];
    let description =
        replica.weights.describe(sources, "model", FetchOptions::new()).await.unwrap();
    let tensors: Vec<_> =
        description.tensors.iter().map(|it| (&*it.name, it.dtype, &*it.shape)).collect();
    assert_eq!(tensors, [("w", DType::BF16, &[1024, 512][..]), ("s", DType::F32, &[])]);
    let ours = filled(&replica.engine, &noise(2, 4 + 200 * KIB));
    let into = [
        ("s", Tensor::new(&ours, 0, DType::F32, &[])),
        ("w", Tensor::new(&ours, 4, DType::BF16, &[1024, 100]).shard(&[1024, 512], &[0, 33])),
    ];
    let fetch = |sources: &[&String], options| {
        replica.weights.fetch(
            sources.iter().map(ToString::to_string).collect::<Vec<_>>(),
            "model",
            into.clone(),
            options,
        )
    };
    fetch(&sources, FetchOptions::new().described(&description)).await.unwrap();
    let columns = values.chunks(1024).flat_map(|row| &row[66..266]);
    assert_holds(&ours, &b"four".iter().chain(columns).copied().collect::<Vec<_>>());

    fs::write(copy.path().join("1.safetensors"), &files[2].1).unwrap();
    assert!(
        fetch(&sources, FetchOptions::new())
            .await
            .unwrap_err()
            .to_string()
            .contains("files differ")
    );
    fails(
        fetch(&sources[1..], FetchOptions::new().described(&description)).await,
        ErrorKind::ChecksumMismatch,
    );
}

async fn a_damaged_safetensors_file_is_named(path: Path) {
    let (folder, server, replica) =
        (tempfile::tempdir().unwrap(), Node::start(path).await, Node::start(path).await);
    let _served = server.weights.publish_path("model", folder.path(), Links::Inside).await.unwrap();
    let describe = || replica.weights.describe([&server.address], "model", FetchOptions::new());
    assert!(describe().await.unwrap_err().to_string().contains("no safetensors file"));
    let with = |dtype, shape: &[u64], end| {
        safetensors(
            json!({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}}),
            b"four",
        )
    };
    for bytes in [
        vec![],
        vec![255; 99],
        with("F32", &[2], 8),
        with("F32", &[2], 4),
        with("F5", &[1], 4),
        with("U8", &[1 << 63, 4], 0),
    ] {
        fs::write(folder.path().join("bad.safetensors"), bytes).unwrap();
        let error = fails(describe().await, ErrorKind::InvalidInput);
        assert!(error.to_string().contains("bad.safetensors"), "{error}");
    }
}

async fn a_pull_goes_on_after_an_outage(path: Path) {
    let (folder, values) = (tempfile::tempdir().unwrap(), noise(1, 64 * MIB));
    let (source, copy) = (folder.path().join("source"), folder.path().join("copy"));
    fs::write(&source, &values).unwrap();
    let (server, client) = (Node::start(path).await, Node::start(path).await);
    let _served = server.weights.publish_path("model", &source, Links::Inside).await.unwrap();
    let proxy = Proxy::to(server.address.parse().unwrap()).await;
    proxy.allow(Flow::lanes(Flow::Down), 8 * MIB);
    let outage = async {
        proxy.holding(KIB).await;
        assert!(!copy.exists());
        // The next two connections are cut as soon as they are made.
        proxy.cut(0..LANES + 3);
    };
    let pull =
        client.weights.pull(proxy.address, "model", &copy, FetchOptions::new().retry_for(LONG));
    let report = tokio::join!(pull, outage).0.unwrap().report();
    assert!(fs::read(&copy).unwrap() == values && report.from_publishers <= 80 * MIB, "{report:?}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}

#[allow(unsafe_code)]
async fn a_change_that_keeps_size_and_time_is_found(path: Path) {
    let (folder, mut values) = (tempfile::tempdir().unwrap(), noise(1, MIB));
    let source = folder.path().join("source");
    fs::write(&source, &values).unwrap();
    let (server, client) = (Node::start(path).await, Node::start(path).await);
    let _served = server.weights.publish_path("model", &source, Links::Inside).await.unwrap();
    let file = fs::File::options().read(true).write(true).open(&source).unwrap();
    // Only the first write to a mapped page changes the file's times.
    // SAFETY: nothing else writes the file.
    let mut mapped = unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
    for (byte, copy) in [(1, "copy"), (2, "copy"), (3, "fresh")] {
        values[5] = byte;
        mapped[5] = byte;
        let copy = folder.path().join(copy);
        client.weights.pull(&server.address, "model", &copy, FetchOptions::new()).await.unwrap();
        assert!(fs::read(copy).unwrap() == values, "{byte}");
    }
}
