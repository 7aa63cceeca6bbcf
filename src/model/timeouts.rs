//! Tests that timeouts end on time. The clock is the test's own, so the times are exact.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::end::End;
use crate::id::EngineId;
use crate::memory::Plan;
use crate::protocol::{Activity, Job, Work};
use crate::wire::Query;

const MILLISECOND: Duration = Duration::from_millis(1);

fn linked(now: Instant) -> End {
    let mut end = End::new(1, 16);
    end.link_up(EngineId(2), now);
    end
}

/// Follows the protocol's timer, as an actor does. Gives when the job ended, and why.
fn run_until_ended(end: &mut End, job: &Job, mut now: Instant) -> (Instant, String) {
    loop {
        if let Err(error) = end.protocol.advance(now) {
            end.protocol.link_down(&error, true, now);
        }
        match job.outcome() {
            Some(outcome) => return (now, outcome.unwrap_err().to_string()),
            None => now = end.protocol.wake_at().unwrap(),
        }
    }
}

#[test]
fn a_stall_is_timed_from_the_last_byte() {
    let (began, peer) = (Instant::now(), End::new(2, 16));
    let (mut end, mut plan, grant) = (linked(began), Plan::default(), peer.grant(0, 16));
    plan.push(&end.memory, 0, Some((&grant.entry().descriptor, 0)), 16);
    let job = end.start(Work::Write, plan, None, began);
    job.timeouts.lock().stall = Some(200 * MILLISECOND);
    end.protocol.watch(job.id, began);
    end.protocol.advance(began).unwrap();
    end.protocol.observe(Activity::Heard { shard: 0, at: began + 7 * MILLISECOND }, began);
    let (at, _) = run_until_ended(&mut end, &job, began + 50 * MILLISECOND);
    assert_eq!(at - began, 207 * MILLISECOND);
}

/// The peer has been silent for most of its 20 s, so the link ends during the query's 10 s.
#[test]
fn a_query_keeps_its_timeout_and_its_cause_when_its_link_ends() {
    let began = Instant::now();
    let (mut end, mut now, asked) = (linked(began), began, began + Duration::from_secs(13));
    while now < asked {
        end.protocol.advance(now).unwrap();
        now = end.protocol.wake_at().unwrap().min(asked);
    }
    let job = end.start(Work::Query(Query::Probe {}, Arc::default()), Plan::default(), None, now);
    let (at, why) = run_until_ended(&mut end, &job, now);
    assert_eq!(
        (at - asked, why.as_str()),
        (Duration::from_secs(10), "peer peer: timed out: no answer for 10s")
    );
}

#[test]
fn a_silent_peer_is_given_up_at_its_timeout() {
    let began = Instant::now();
    let mut end = linked(began);
    let job = end.start(Work::Receive, Plan::default(), None, began);
    end.protocol.heard(began + 700 * MILLISECOND);
    let (at, why) = run_until_ended(&mut end, &job, began + 700 * MILLISECOND);
    assert_eq!(at - began, 20_700 * MILLISECOND, "{why}");
}
