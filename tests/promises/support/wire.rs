//! One of the guest's two RDMA wires, which a test can hold, slow, spoil and cut. On libfabric, a gate in the
//! library takes its place, and can only be held.

use std::io::Write;
use std::process::{Command, Stdio};

use towline::{Config, Engine};

use super::library::{self, Library};
use super::{Path, in_guest, path, until};

pub fn lacks_wires(_: Path) -> Option<String> {
    (!in_guest()).then(|| "needs the wires of scripts/rdma-guest".into())
}

pub fn run(line: &str) -> String {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// One process for all, since starting one is slow in the guest.
fn tc(changes: &[String]) {
    let mut child = Command::new("tc").args(["-batch", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    changes
        .iter()
        .for_each(|change| writeln!(child.stdin.as_ref().unwrap(), "qdisc {change}").unwrap());
    assert!(child.wait().unwrap().success(), "{changes:?}");
}

fn to_band(band: u8) -> String {
    format!("prio bands 2 priomap{}", format!(" {band}").repeat(16))
}

fn gate() -> Option<Library> {
    let provider = Some(path::CURRENT.get()?.provider).filter(|it| !it.is_empty())?;
    Some(Library::load(library::fabric(provider)))
}

/// Wire 0 joins rxe0 and rxe1, and wire 1 joins rxe2 and rxe3. Dropping it mends it.
pub struct Wire(usize);

impl Wire {
    pub fn new(number: usize) -> Self {
        assert!(in_guest() || gate().is_some());
        Self(number)
    }

    /// An engine on the near or the far end of each of `wires`.
    pub fn engine(
        path: Path,
        wires: &[usize],
        far: bool,
        change: impl FnOnce(&mut Config),
    ) -> Engine {
        path.engine_with(|config| {
            config.rdma_devices =
                wires.iter().map(|wire| format!("rxe{}", 2 * wire + usize::from(far))).collect();
            change(config);
        })
    }

    fn ends(&self) -> [String; 2] {
        [0, 1].map(|end| format!("roce{}", 2 * self.0 + end))
    }

    /// Sends packets through `discipline`, and no longer through any earlier one.
    fn shape(&self, discipline: &str) {
        // A delay detaches packets from their queue pair, as leaving the host would. Soft-RoCE
        // cannot destroy one whose packets are still queued, and crashes if it tries for long.
        let shaping = self.ends().map(|end| {
            [
                format!("add dev {end} root handle 9: netem delay 1us limit 1000000"),
                format!("add dev {end} parent 9:1 handle 1: {}", to_band(1)),
                format!("add dev {end} parent 1:2 {discipline}"),
            ]
        });
        tc(&[self.unshaping(), shaping.concat()].concat());
    }

    pub fn hold(&self) {
        if gate().is_some() {
            return self.allow(0);
        }
        self.shape("plug limit 100000000");
    }

    /// Lets about `bytes` through each way, and holds the rest.
    pub fn allow(&self, bytes: u64) {
        if let Some(gate) = gate() {
            gate.set("last_held", 0);
            gate.set("allowance", bytes);
            return;
        }
        self.shape(&format!("tbf rate 8bit burst {bytes} limit 100000000"));
    }

    pub fn throttle(&self, bytes_a_second: u64) {
        self.shape(&format!("tbf rate {bytes_a_second}bps burst 16384 limit 100000000"));
    }

    pub fn lose(&self, percent: u32) {
        self.shape(&format!("netem loss {percent}% limit 100000"));
    }

    /// What is held stays so, and later packets overtake it.
    pub fn let_new_packets_pass(&self) {
        if let Some(gate) = gate() {
            gate.set("last_held", gate.get("endpoints"));
            return;
        }
        tc(&self.ends().map(|end| format!("change dev {end} parent 9:1 handle 1: {}", to_band(0))));
    }

    /// Delivers what is held. Then it is a plain wire again.
    pub fn release(&self) {
        if let Some(gate) = gate() {
            gate.set("allowance", u64::MAX);
            while gate.get("held") > 0 {
                std::thread::yield_now();
            }
            return;
        }
        let shown = run(&format!("tc qdisc show dev {}", self.ends()[0]));
        let open = |how| tc(&self.ends().map(|end| format!("change dev {end} parent 1:2 {how}")));
        if shown.contains("plug") {
            open("plug release_indefinite");
        } else if shown.contains("tbf") {
            open("tbf rate 10gbit burst 1000000 limit 100000000");
        }
        while let Some(end) = self.counts("backlog").iter().position(|&bytes| bytes > 0) {
            // Only a packet makes a token bucket look at its queue again.
            run(&format!("ip neighbour replace 198.18.{}.9 dev {} use", self.0, self.ends()[end]));
        }
        tc(&self.unshaping());
    }

    /// Deleting fails if there is nothing, so something is put there first.
    fn unshaping(&self) -> Vec<String> {
        let each = |end| {
            [format!("replace dev {end} root handle 8: pfifo"), format!("del dev {end} root")]
        };
        self.ends().map(each).concat()
    }

    fn counts(&self, what: &str) -> Vec<u64> {
        let shown: Vec<serde_json::Value> =
            serde_json::from_str(&run("tc -s -j qdisc show")).unwrap();
        let root =
            |end: &String| shown.iter().find(|found| found["dev"] == *end && found["root"] == true);
        self.ends().iter().map(|end| root(end).unwrap()[what].as_u64().unwrap()).collect()
    }

    pub fn dropped(&self) -> u64 {
        self.counts("drops").iter().sum()
    }

    /// Waits until a whole packet of data is held.
    pub async fn holding(&self) {
        if let Some(gate) = gate() {
            return until(|| gate.get("held") > 0).await;
        }
        until(|| self.counts("backlog").iter().any(|&bytes| bytes >= 4096)).await;
    }

    /// Takes the far end down, and so both ports.
    pub fn cut(&self) {
        run(&format!("ip link set {} down", self.ends()[1]));
    }

    pub fn set_far_mtu(&self, mtu: u32) {
        run(&format!("ip link set {} mtu {mtu}", self.ends()[1]));
    }

    pub fn mend(&self) {
        if gate().is_some() {
            return self.release();
        }
        tc(&self.unshaping());
        run(&format!("ip link set {} mtu 4200 up", self.ends()[1]));
        // The harness calls this too, and has no watchdog.
        assert!((0..100).any(|_| !run("rdma link").contains("DOWN")), "a port stays down");
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        self.mend();
    }
}
