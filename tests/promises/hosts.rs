//! Promise 10: the engine starts anywhere, and is a good guest.
#![allow(unsafe_code)]

use towline::*;

use crate::support::*;

crate::scenarios![
    host_names_work_and_bad_addresses_are_explained,
    ipv6_and_ipv4_share_a_listener if lacks_ipv6,
    many_engines_start_at_once,
    refused_io_uring_falls_back_to_epoll,
    unusable_settings_are_named,
    without_a_driver_gpu_memory_says_what_is_missing on Tcp if has_a_driver,
    memory_that_cannot_be_touched_is_refused on Tcp,
    an_idle_connection_wakes_no_thread if lacks_sleep,
    transfers_need_no_tokio_runtime,
];

async fn host_names_work_and_bad_addresses_are_explained(path: Path) {
    let (engine, target) = (path.engine(), path.engine());
    let port = target.listen(" 127.0.0.1:0 ").await.unwrap().local_addr().port();
    let connection = engine.session(format!(" LocalHost:{port}\n")).await.unwrap();
    assert_eq!(connection.peer_address(), format!("localhost:{port}"));
    assert!(
        fails(engine.session("localhost").await, ErrorKind::InvalidInput)
            .to_string()
            .contains("HOST:PORT")
    );
    fails(engine.listen("7400").await, ErrorKind::InvalidInput);
}

fn lacks_ipv6(_: Path) -> Option<String> {
    std::net::TcpListener::bind("[::1]:0")
        .err()
        .map(|error| format!("needs IPv6 on loopback: {error}"))
}

async fn ipv6_and_ipv4_share_a_listener(path: Path) {
    let (engine, target) = (path.engine(), path.engine());
    for (listen, dial, from) in
        [("[::1]", "[0::1]", "[::1]:"), ("[::ffff:127.0.0.1]", "[::ffff:127.0.0.1]", "127.0.0.1:")]
    {
        let listener = target.listen(format!("{listen}:0")).await.unwrap();
        let connection =
            engine.session(format!("{dial}:{}", listener.local_addr().port())).await.unwrap();
        connection.notify(dial).await.unwrap();
        assert_eq!(arrived(&target).await, dial.as_bytes());
        assert!(listener.accept().await.unwrap().peer_address().starts_with(from));
        assert_eq!(engine.session(listener.local_addr()).await.unwrap().stats().transfers, 1);
    }
}

async fn many_engines_start_at_once(path: Path) {
    let start = || async move {
        let engine = path.engine_with(|config| config.workers = 1);
        (engine.listen("127.0.0.1:0").await.unwrap().local_addr(), engine)
    };
    let engines =
        futures::future::try_join_all((0..64).map(|_| tokio::spawn(start()))).await.unwrap();
    let ports: std::collections::HashSet<_> =
        engines.iter().map(|(address, _)| address.port()).collect();
    let ids: std::collections::HashSet<_> = engines.iter().map(|(_, engine)| engine.id()).collect();
    assert_eq!((ports.len(), ids.len()), (64, 64));
}

/// The filter covers one thread and those that it starts, as a container's covers the process.
async fn refused_io_uring_falls_back_to_epoll(path: Path) {
    let refusals = [
        (libc::SYS_io_uring_setup, libc::EPERM),
        (libc::SYS_io_uring_setup, libc::ENOSYS),
        (libc::SYS_io_uring_enter, libc::EPERM),
    ];
    let log = Log::capture(tracing::Level::INFO);
    for (round, (call, errno)) in refusals.into_iter().enumerate() {
        let confined = std::thread::spawn(move || {
            seccompiler::apply_filter(&refusing(call, errno)).unwrap();
            let mut forced = path.config();
            forced.io = Some(IoDriver::Uring);
            assert!(
                fails(Engine::new(forced), ErrorKind::Unsupported).to_string().contains("seccomp")
            );
            path.engine_with(|config| config.io = None)
        });
        let pair = Pair::new(confined.join().unwrap(), path.engine(), 4 * MIB, false).await;
        assert_eq!(
            (pair.initiator.io_driver(), pair.target.io_driver()),
            (IoDriver::Epoll, path.driver)
        );
        pair.connection.write(pair.all()).await.unwrap();
        assert_holds(&pair.remote, &noise(1, 4 * MIB));
        assert_eq!(log.text().matches("falling back to epoll").count(), round + 1);
    }
}

async fn unusable_settings_are_named(path: Path) {
    let start = |change: fn(&mut Config)| {
        let mut config = path.config();
        change(&mut config);
        Engine::new(config).unwrap_err().to_string()
    };
    assert!(start(|config| config.workers = 0).contains("TOWLINE_WORKERS"));
    assert!(
        start(|config| config.tcp_congestion = Some("nonesuch".into()))
            .contains("TOWLINE_TCP_CONGESTION")
    );
    let without_verbs = |config: &mut Config| {
        (config.transports, config.rdma_library) = (vec![Transport::Verbs], "libabsent.so".into());
    };
    assert!(start(without_verbs).contains("libibverbs (from rdma-core) cannot be loaded"));
}

fn has_a_driver(_: Path) -> Option<String> {
    Gpu::list().ok().map(|_| "needs a host without a GPU's driver".into())
}

async fn without_a_driver_gpu_memory_says_what_is_missing(path: Path) {
    for result in [path.engine().alloc_on_gpu(0, KIB).map(drop), Gpu::list().map(drop)] {
        let error = fails(result, ErrorKind::Unsupported).to_string();
        assert!(error.contains("NVIDIA's driver") && error.contains("libcuda.so.1"), "{error}");
        assert!(error.contains("libamdhip64") && error.contains("libascendcl"), "{error}");
    }
    assert_eq!(Gpu::current(), None);
}

async fn memory_that_cannot_be_touched_is_refused(path: Path) {
    let (engine, page, file) =
        (path.engine(), rustix::param::page_size(), tempfile::tempfile().unwrap());
    file.set_len(3 * page as u64).unwrap();
    let map = memmap2::MmapOptions::new().len(4 * page).map_raw(&file).unwrap();
    let at = |index: usize| map.as_mut_ptr().wrapping_add(index * page);
    // SAFETY: the pages are ours, and no region is kept.
    unsafe {
        let complaint = |start, len| engine.lend(start, len, ()).unwrap_err().to_string();
        engine.lend(at(0), 3 * page, ()).unwrap();
        assert!(complaint(at(0), 3 * page + 1).contains("past the end of its file"));
        assert_eq!(libc::mprotect(at(2).cast(), page, libc::PROT_NONE), 0);
        assert!(
            complaint(at(0), 2 * page + 1).contains(&format!("cannot read address {:p}", at(2)))
        );
        assert_eq!(libc::mprotect(at(1).cast(), page, libc::PROT_READ), 0);
        fails(engine.lend_host(at(0), 2 * page, ()), ErrorKind::AccessDenied);
        engine.lend_read_only(at(0), 2 * page, ()).unwrap();
        engine.lend_host_read_only(at(0), 2 * page, ()).unwrap();
        for wild in [8, 1 << 62] {
            assert!(complaint(std::ptr::without_provenance_mut(wild), 1).contains("not mapped"));
        }
    }
}

/// Once the last transfer's spinning has ended, nothing may run until the next heartbeat, 15 s later.
async fn an_idle_connection_wakes_no_thread(path: Path) {
    let pair = path.pair(4 * MIB).await;
    pair.connection.write(pair.all().notify("x")).await.unwrap();
    let activity = || {
        let threads =
            std::fs::read_dir("/proc/self/task").unwrap().map(|thread| thread.unwrap().path());
        let ours = threads.filter(|thread| {
            std::fs::read_to_string(thread.join("comm"))
                .is_ok_and(|name| name.starts_with("towline"))
        });
        let of = |thread: std::path::PathBuf| {
            let switches =
                proc_number(thread.join("status").to_str().unwrap(), "voluntary_ctxt_switches");
            (switches, std::fs::read_to_string(thread.join("stat")).unwrap())
        };
        ours.map(of).collect::<Vec<_>>()
    };
    let began = std::time::Instant::now();
    // The timer of the transfer's timeout is still set, and it is as far away as the heartbeat.
    loop {
        let before = activity();
        assert!(before.len() >= 6);
        tokio::time::sleep(15 * SHORT).await;
        if activity() == before {
            break;
        }
        assert!(began.elapsed() < LONG / 6, "a thread keeps waking");
    }
}

async fn transfers_need_no_tokio_runtime(path: Path) {
    fn shared<T: Send + Sync + 'static>() {}
    shared::<(
        Engine,
        Region,
        Grant,
        Connection,
        Batch,
        Blocks,
        Transfer,
        Listener,
        Notifications,
        Error,
    )>();
    let outside = std::thread::spawn(move || {
        futures::executor::block_on(async {
            let pair = path.pair(MIB).await;
            pair.connection.write(pair.all().notify("x")).await.unwrap();
            assert_eq!(arrived(&pair.target).await, b"x");
            pair.grant.revoke().await.unwrap();
            pair.connection.close().await;
        });
    });
    outside.join().unwrap();
}
