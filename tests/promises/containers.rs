//! Load balancers, a container's limits, forked workers and old kernels.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::PathBuf;

use rustix::process::{Pid, Resource, Signal, WaitOptions, kill_process, waitpid};
use tokio::net::{TcpListener, TcpStream};
use towline::*;

use crate::support::*;

crate::scenarios![
    lanes_find_their_engine_behind_a_load_balancer on Tcp,
    at_its_descriptor_limit_a_listener_says_so on Lanes,
    at_its_descriptor_limit_a_dialler_says_so on Lanes,
    at_the_thread_limit_an_engine_goes_on if lacks_own_sockets,
    a_forked_child_keeps_no_socket if lacks_own_sockets,
    an_old_kernel_registers_without_reading_every_mapping on Once,
];

/// Gives each socket to any of the targets, as kube-proxy does.
async fn balance(targets: Vec<SocketAddr>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, mut random) = (listener.local_addr().unwrap(), fastrand::Rng::with_seed(1));
    tokio::spawn(async move {
        loop {
            let (mut near, _) = listener.accept().await.unwrap();
            let mut far = TcpStream::connect(random.choice(&targets).unwrap()).await.unwrap();
            near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    address
}

async fn lanes_find_their_engine_behind_a_load_balancer(path: Path) {
    let replicas = futures::future::join_all((0..8).map(|_| path.pair(2 * MIB))).await;
    let service = balance(replicas.iter().map(|it| it.listener.local_addr()).collect()).await;
    let (engine, mut reached) = (path.engine(), HashSet::new());
    for _ in 0..8 {
        let connection = engine.connect(service, ConnectOptions::new()).await.unwrap();
        let (local, remote) = (engine.alloc(2 * MIB).unwrap(), connection.lookup("kv").await);
        connection.read(whole(&local, &remote.unwrap())).await.unwrap();
        assert_holds(&local, &noise(2, 2 * MIB));
        reached.insert(connection.peer_id());
    }
    assert!(reached.len() > 1);
    assert!(replicas.iter().all(|replica| replica.target.stats().refusals.is_empty()));
}

fn descriptors(process: impl std::fmt::Display) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(format!("/proc/{process}/fd")).unwrap();
    entries.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok()).collect()
}

/// Each step leaves room for one more descriptor, until there is enough for a connection.
async fn names_the_limit(engine: &Engine, peer: &Peer, limit: impl Fn(u64)) {
    let local = engine.alloc(MIB).unwrap();
    for room in 0..64 {
        limit(room);
        let read = async {
            let connection = engine.connect(&peer.address, ConnectOptions::new()).await?;
            connection.read(whole(&local, &connection.lookup("kv").await?)).await
        };
        let Err(error) = read.await else {
            assert!(room > 0);
            return assert_holds(&local, &noise(2, MIB));
        };
        assert!(error.to_string().contains("open files"), "with room for {room}: {error}");
    }
    panic!("it never connects");
}

async fn at_its_descriptor_limit_a_listener_says_so(path: Path) {
    let peer = Peer::start(path, MIB);
    let open = descriptors(peer.pid()).len() as u64;
    names_the_limit(&path.engine(), &peer, |room| peer.limit(Resource::Nofile, open + room)).await;
}

async fn at_its_descriptor_limit_a_dialler_says_so(path: Path) {
    let (peer, engine) = (Peer::start(path, MIB), path.engine());
    let (open, before) = (descriptors("self").len(), rustix::process::getrlimit(Resource::Nofile));
    let limit = |room| {
        let lower = rustix::process::Rlimit { current: Some(open as u64 + room), ..before };
        rustix::process::setrlimit(Resource::Nofile, lower).unwrap();
    };
    names_the_limit(&engine, &peer, limit).await;
    rustix::process::setrlimit(Resource::Nofile, before).unwrap();
}

async fn at_the_thread_limit_an_engine_goes_on(path: Path) {
    let (engine, target, file) = (path.engine(), path.engine(), tempfile::tempfile().unwrap());
    std::io::Write::write_all(&mut &file, &noise(3, 8 * MIB)).unwrap();
    for call in [libc::SYS_clone, libc::SYS_clone3] {
        seccompiler::apply_filter_all_threads(&refusing(call, libc::EAGAIN)).unwrap();
    }
    assert!(Engine::new(path.config()).unwrap_err().to_string().contains("pids.max"));

    let pair = Pair::new(engine, target, 8 * MIB, false).await;
    let by_name = format!("localhost:{}", pair.listener.local_addr().port());
    let connection = pair.initiator.session(by_name).await.unwrap();
    connection.write(pair.all()).await.unwrap();
    assert_holds(&pair.remote, &noise(1, 8 * MIB));
    let grant = pair.target.grant_file(file).unwrap();
    connection.checksum(&grant.descriptor(), 0, MIB).await.unwrap();
    if path.has_lanes() {
        connection.read(whole(&pair.local, &grant.descriptor())).await.unwrap();
        assert_holds(&pair.local, &noise(3, 8 * MIB));
    }
    pair.remote.deregister().await.unwrap();
    pair.target.shutdown().await.unwrap();
}

async fn a_forked_child_keeps_no_socket(path: Path) {
    let sockets = |process: String| -> HashSet<PathBuf> {
        let all = descriptors(process).into_iter();
        all.filter(|target| target.to_string_lossy().starts_with("socket:")).collect()
    };
    let _own = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let before = sockets("self".into());
    let target = path.engine_with(|config| config.metrics = Some("127.0.0.1:0".into()));
    let pair = Pair::new(path.engine(), target, 4 * MIB, false).await;
    pair.connection.write(pair.all()).await.unwrap();
    // SAFETY: the child only stops itself, until it is killed.
    let child = unsafe {
        let child = libc::fork();
        while child == 0 && libc::raise(libc::SIGSTOP) == 0 {}
        Pid::from_raw(child).unwrap()
    };
    waitpid(Some(child), WaitOptions::UNTRACED).unwrap();
    let inherited = sockets(child.as_raw_pid().to_string());
    kill_process(child, Signal::KILL).and(waitpid(Some(child), WaitOptions::empty())).unwrap();
    assert_eq!(inherited, before);
    pair.connection.read(pair.all()).await.unwrap();
}

/// Such a kernel lacks the `ioctl` that looks one mapping up.
async fn an_old_kernel_registers_without_reading_every_mapping(path: Path) {
    let (engine, page) = (path.engine(), rustix::param::page_size());
    let map = memmap2::MmapOptions::new().len(20_000 * page).map_anon().unwrap();
    let at = |index: usize| map.as_ptr().cast_mut().wrapping_add(index * page);
    // SAFETY: the pages are ours, and no region is kept.
    let confined = || unsafe {
        for odd in (1..20_000).step_by(2) {
            assert_eq!(libc::mprotect(at(odd).cast(), page, libc::PROT_READ), 0);
        }
        assert_eq!(libc::mprotect(at(19_001).cast(), page, libc::PROT_NONE), 0);
        seccompiler::apply_filter(&refusing(libc::SYS_ioctl, libc::ENOTTY)).unwrap();
        let list = std::fs::read("/proc/self/maps").unwrap().len() as u64;
        let before = proc_number("/proc/thread-self/io", "rchar");
        engine.lend_host(at(18_000), page, ()).unwrap();
        engine.lend_host_read_only(at(18_000), 100 * page, ()).unwrap();
        let read = proc_number("/proc/thread-self/io", "rchar") - before;
        assert!(read < list / 10, "it read {read} of {list} bytes");
        fails(engine.lend_host(at(18_000), page + 1, ()), ErrorKind::AccessDenied);
        assert!(engine.lend_host_read_only(at(19_000), 3 * page, ()).is_err());
    };
    std::thread::scope(|scope| scope.spawn(confined).join().unwrap());
}
