//! A peer on this host that stops at chosen moments, or writes nonsense into the shared memory.

use std::fs::File;

use std::io::Write;
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use memmap2::MmapRaw;
use rmpv::Value;
use rustix::fs::SealFlags;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;
use towline::*;

use crate::support::ring::{self, Ring};
use crate::support::tls::Socket;
use crate::support::*;

crate::scenarios![
    revoke_withdraws_an_offer_and_cuts_off_a_stuck_puller on Local,
    only_a_dead_puller_is_cut_off_without_a_wait on Local,
    a_loan_counts_only_while_it_stands on Local,
    a_loan_that_cannot_be_pulled_is_declined on Local,
    a_ring_that_could_shrink_is_refused on Local,
    a_socket_that_another_user_has_named_like_the_peers_gets_no_lane on Local if lacks_root,
    a_broken_peer_is_cut_off_alone on Local,
    noise_in_the_shared_memory_reaches_nothing_else on Local,
];

const PULL_OFFER: u8 = 6;
const EXPORT: u8 = 7;
const ON_ARRIVAL: u8 = 4;
const PULLED: u8 = 1;
const DECLINED: u8 = 2;
const ATTACH: u64 = 1;
const TAG: u64 = 5 * 256 + 3;
/// The shortest block that is lent by its address.
const LEN: u32 = 128 << 10;

struct Mock {
    control: Socket,
    ring: Arc<Ring>,
    lane: DuplexStream,
    file: File,
    _shown: MmapRaw,
}

fn flagged(mut frame: Vec<u8>, flags: u8) -> Vec<u8> {
    frame[12] = flags;
    frame
}

fn tagged(mut frame: Vec<u8>, tag: u64) -> Vec<u8> {
    frame[16..24].copy_from_slice(&tag.to_le_bytes());
    frame
}

fn lent_write(pair: &Pair, export: u128, offset: u64) -> Vec<u8> {
    let write = flagged(raw::request(raw::WRITE, &raw::key(&pair.descriptor), 0, LEN), PULLED);
    [write, tagged(raw::request(PULL_OFFER, &export.to_le_bytes(), offset, LEN), TAG)].concat()
}

fn export(number: u64, file: &File, len: u64) -> Vec<u8> {
    let facts = file.metadata().unwrap();
    let fields = [
        ("descriptor", file.as_raw_fd().into()),
        ("device", facts.dev().into()),
        ("inode", facts.ino().into()),
        ("len", len.into()),
    ];
    let body = raw::message("File", fields);
    [raw::header(EXPORT, 0, 0, body.len() as u32, number), body].concat()
}

/// Gives the control stream, the lane's socket and the answer to `Join`.
async fn join(pair: &Pair, file: &File) -> (Socket, UnixStream, Value) {
    let (control, link) = raw::greet(pair.listener.local_addr(), "local", &raw::one_lane());
    let name = link.reply["socket"].as_slice().unwrap();
    let mut socket = UnixStream::connect(ring::local_socket_path(name)).await.unwrap();
    let join = link.join(link.proof("towline join", &[0; 32]));
    socket.write_all(&[raw::PREAMBLE, &join].concat()).await.unwrap();
    ring::send_file(&socket, file).unwrap();
    let answer = ring::read_message(&mut socket).await.unwrap();
    (control, socket, rmpv::decode::read_value(&mut &answer[12..]).unwrap())
}

impl Mock {
    async fn connect(pair: &Pair) -> Self {
        let file = ring::memory_file(ring::FILE_BYTES, SealFlags::SHRINK);
        let _shown = MmapRaw::map_raw(&file).unwrap();
        file.write_all_at(&_shown.as_ptr().addr().to_ne_bytes(), ring::ADDRESS).unwrap();
        file.write_all_at(&ATTACH.to_ne_bytes(), ring::METHODS).unwrap();
        let (mut control, socket, _) = join(pair, &file).await;
        raw::expect(&mut control, "Ready");
        let (ring, lane) = Ring::start(socket, &file, 0);
        Self { control, ring, lane, file, _shown }
    }

    async fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.lane.read_exact(&mut bytes).await.unwrap();
        bytes
    }

    /// Gives the status and the flags of the answer.
    async fn lend(&mut self, frames: &[u8], stands: bool) -> (u8, u8) {
        self.ring
            .ours(ring::OFFERS + 8 * (TAG % 256))
            .store(if stands { TAG << 1 } else { 0 }, SeqCst);
        self.lane.write_all(frames).await.unwrap();
        let done = self.bytes(64).await;
        assert_eq!(
            (done[0], self.ring.ours(ring::OFFERS + 8 * (TAG % 256)).load(SeqCst)),
            (raw::DONE, 0)
        );
        (done[1], done[12])
    }

    /// Asks to read, and gives the tag and the address of the offer that answers.
    async fn borrow(&mut self, descriptor: &Descriptor) -> (u64, u64) {
        self.lane.write_all(&raw::request(raw::READ, &raw::key(descriptor), 0, LEN)).await.unwrap();
        let frames = self.bytes(192).await;
        assert_eq!([frames[0], frames[12], frames[64]], [raw::DATA, PULLED, PULL_OFFER]);
        let word = |at: usize| u64::from_le_bytes(frames[at..at + 8].try_into().unwrap());
        (word(64 + 16), word(128))
    }

    fn slot(&self, tag: u64) -> &AtomicU64 {
        self.ring.theirs(ring::OFFERS + 8 * (tag % 256))
    }

    fn await_cut_off(mut self) -> String {
        raw::expect(&mut self.control, "Close")["fault"]["text"].as_str().unwrap().into()
    }
}

async fn revoke_withdraws_an_offer_and_cuts_off_a_stuck_puller(path: Path) {
    let pair = path.pair(MIB).await;
    let mut mock = Mock::connect(&pair).await;
    for has_begun in [false, true] {
        let grant = pair.remote.grant(100.., Access::Read).unwrap();
        let (tag, address) = mock.borrow(&grant.descriptor()).await;
        assert_eq!(
            (mock.slot(tag).load(SeqCst), address),
            (tag << 1, grant.descriptor().address())
        );
        mock.slot(tag).fetch_or(has_begun.into(), SeqCst);
        let (bystander, _) = mock.borrow(&pair.descriptor).await;
        grant.revoke().await.unwrap();
        assert_eq!([tag, bystander].map(|tag| mock.slot(tag).load(SeqCst)), [0, bystander << 1]);
    }
    let (tag, _) = mock.borrow(&pair.descriptor).await;
    mock.slot(tag).fetch_or(1, SeqCst);
    pair.target.close();
    assert_eq!(mock.slot(tag).load(SeqCst), 0);
}

async fn only_a_dead_puller_is_cut_off_without_a_wait(path: Path) {
    let (log, pair) = (Log::capture(tracing::Level::DEBUG), path.pair(MIB).await);
    let other = vec![0u8; 8192];
    for has_died in [false, true] {
        let mut mock = Mock::connect(&pair).await;
        let (tag, _) = mock.borrow(&pair.descriptor).await;
        mock.slot(tag).fetch_or(1, SeqCst);
        if has_died {
            // As if its number had passed to another process.
            mock.ring.ours(ring::ADDRESS).store(other.as_ptr().addr() as u64, SeqCst);
        }
        mock.ring.hang_up();
        let counts = || ["is late", "has died"].map(|why| log.text().matches(why).count());
        until(|| counts().iter().sum::<usize>() > has_died.into()).await;
        assert_eq!((counts(), mock.slot(tag).load(SeqCst)), ([1, has_died.into()], 0));
    }
}

async fn a_loan_counts_only_while_it_stands(path: Path) {
    let (pair, source) = (path.pair(LEN.into()).await, noise(3, LEN.into()));
    let (mut mock, frames) =
        (Mock::connect(&pair).await, lent_write(&pair, 0, source.as_ptr().addr() as u64));
    assert_eq!(mock.lend(&frames, false).await, (10, 0));
    assert_holds(&pair.remote, &noise(2, LEN.into()));
    assert_eq!(mock.lend(&frames, true).await, (0, 0));
    assert_holds(&pair.remote, &source);
    pair.grant.revoke().await.unwrap();
    assert_eq!(mock.lend(&frames, true).await, (1, ON_ARRIVAL));
}

async fn a_loan_that_cannot_be_pulled_is_declined(path: Path) {
    let (pair, declined) = (path.pair(LEN.into()).await, (21, DECLINED));
    let sealed = ring::memory_file(MIB, SealFlags::SHRINK);
    sealed.write_all_at(&noise(3, LEN.into()), 7).unwrap();
    let files = [
        (&ring::memory_file(MIB, SealFlags::empty()), MIB),
        (&tempfile::tempfile().unwrap(), 0),
        (&sealed, 2 * MIB),
        (&sealed, u64::MAX),
    ];
    for (file, len) in files {
        let frames = [export(1, file, len), lent_write(&pair, 1, 7)].concat();
        assert_eq!(Mock::connect(&pair).await.lend(&frames, true).await, declined);
    }
    let mut mock = Mock::connect(&pair).await;
    for address in [0, 1 << 63, u64::MAX] {
        assert_eq!(mock.lend(&lent_write(&pair, 0, address), true).await, declined);
    }
    assert_holds(&pair.remote, &noise(2, LEN.into()));
    assert_eq!(
        mock.lend(&[export(1, &sealed, MIB), lent_write(&pair, 1, 7)].concat(), true).await,
        (0, 0)
    );
    assert_holds(&pair.remote, &noise(3, LEN.into()));

    // What another process would show at the witness's address.
    let (source, other) = (noise(4, LEN.into()), vec![0u8; 8192]);
    mock.ring.ours(ring::ADDRESS).store(other.as_ptr().addr() as u64, SeqCst);
    assert_eq!(
        mock.lend(&lent_write(&pair, 0, source.as_ptr().addr() as u64), true).await,
        declined
    );
}

async fn a_ring_that_could_shrink_is_refused(path: Path) {
    let pair = path.pair(KIB).await;
    for (len, seals) in [(ring::FILE_BYTES, SealFlags::empty()), (4096, SealFlags::SHRINK)] {
        let (.., answer) = join(&pair, &ring::memory_file(len, seals)).await;
        assert!(
            answer["Refused"]["fault"]["text"].as_str().unwrap().contains("sealed"),
            "{answer}"
        );
    }
}

async fn a_broken_peer_is_cut_off_alone(path: Path) {
    let (pair, file) = (path.pair(LEN.into()).await, ring::memory_file(MIB, SealFlags::SHRINK));
    let (known, write) = (export(1, &file, MIB), lent_write(&pair, 1, 0));
    let cases = [
        (write.clone(), "unknown export"),
        ([known.clone(), lent_write(&pair, 1, MIB - 1)].concat(), "outside its export"),
        (known.repeat(2), "repeated"),
        ((1..5000).flat_map(|number| export(number, &file, MIB)).collect(), "one too many"),
        (write[128..].to_vec(), "belongs to no frame"),
        (write[..128].repeat(2), "does not match"),
    ];
    for (frames, complaint) in cases {
        let mut mock = Mock::connect(&pair).await;
        mock.ring.ours(ring::OFFERS + 8 * (TAG % 256)).store(TAG << 1, SeqCst);
        let _ = mock.lane.write_all(&frames).await;
        assert!(mock.await_cut_off().contains(complaint), "{complaint}");
    }
    for mark in [ring::WRITTEN, ring::TAKEN] {
        let mut mock = Mock::connect(&pair).await;
        mock.ring.ours(mark).store(ring::CAPACITY + 1, SeqCst);
        mock.ring.wake_peer();
        if mark == ring::TAKEN {
            mock.lane.write_all(&raw::request(raw::READ, &[0; 16], 0, 1)).await.unwrap();
        }
        assert!(mock.await_cut_off().contains("impossible position"));
    }
    assert_holds(&pair.remote, &noise(2, LEN.into()));
    pair.connection.write(pair.all()).await.unwrap();
}

async fn noise_in_the_shared_memory_reaches_nothing_else(path: Path) {
    let (mut pair, source, len) =
        (path.pair(3 * u64::from(LEN)).await, noise(3, LEN.into()), LEN as usize);
    let middle = pair.remote.grant(u64::from(LEN)..2 * u64::from(LEN), Access::ReadWrite).unwrap();
    pair.descriptor = middle.descriptor();
    let (mut random, key) = (fastrand::Rng::with_seed(1), raw::key(&pair.descriptor));
    let plain =
        [raw::request(raw::WRITE, &key, 0, 64), vec![1; 64], raw::request(raw::READ, &key, 0, LEN)]
            .concat();
    let frames = [lent_write(&pair, 0, source.as_ptr().addr() as u64), plain].concat().repeat(20);
    for _ in 0..100 {
        let mock = Mock::connect(&pair).await;
        mock.file.write_all_at(&frames, 8192).unwrap();
        for position in (0..=frames.len()).step_by(64) {
            mock.ring.ours(ring::OFFERS + 8 * (TAG % 256)).store(TAG << 1, SeqCst);
            mock.ring.ours(ring::WRITTEN).store(position as u64, SeqCst);
            mock.ring.wake_peer();
            // The two sides' fields, or the frames that the engine is reading.
            let places = [256..800, 4096..4896, 8192 + position..8192 + position + 640];
            let place = random.choice(places).unwrap();
            mock.file.write_all_at(&[random.u8(..)], random.usize(place) as u64).unwrap();
        }
        mock.ring.hang_up();
    }
    middle.revoke().await.unwrap();
    let (found, before) = (contents(&pair.remote), noise(2, 3 * u64::from(LEN)));
    assert!(found[..len] == before[..len] && found[2 * len..] == before[2 * len..]);
    assert!(found[len..2 * len] != before[len..2 * len]);
    pair.connection.probe().await.unwrap();
}

/// The listener is honest, and says that it is on another host.
async fn a_socket_that_another_user_has_named_like_the_peers_gets_no_lane(path: Path) {
    let (name, listener) =
        (fastrand::u128(..).to_be_bytes(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = listener.local_addr().unwrap();
    let squatter = std::thread::spawn(move || {
        let nobody = rustix::process::Uid::from_raw(65534);
        rustix::thread::set_thread_res_uid(nobody, nobody, nobody).unwrap();
        let at = SocketAddr::from_abstract_name(&ring::local_socket_path(&name)[1..]).unwrap();
        UnixListener::bind_addr(&at).unwrap()
    });
    let _squatter = squatter.join().unwrap();
    let far = std::thread::spawn(move || {
        let mut control = Socket::accept(&listener);
        let proof = tls::proof(SECRET.as_bytes(), "towline listener", &control.binding, &[]);
        let reply = raw::map([
            ("lanes", 1.into()),
            ("socket", name[..].into()),
            ("namespace", "far".into()),
        ]);
        let fields = [
            ("capabilities", raw::capabilities("local", &reply)),
            ("token", name[..].into()),
            ("data", name[..].into()),
        ];
        let said =
            [raw::PREAMBLE, &raw::authenticated(proof.into()), &raw::message("Welcome", fields)];
        control.write_all(&said.concat()).unwrap();
        raw::read_until_closed(&mut control);
    });
    let error = fails(path.engine().session(address).await, ErrorKind::Unsupported);
    assert!(error.to_string().contains("different hosts"), "{error}");
    far.join().unwrap();
}
