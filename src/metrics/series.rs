//! Turns statistics into Prometheus's series. Every label's value is from an enum, or is an engine's number.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;

use super::group::MemberReport;
use crate::config::Transport;
use crate::error::ErrorKind;
use crate::protocol::{EngineMeter, LatencyHistogram};

/// Feeds an engine's statistics to a [`Registry`] of the `prometheus-client` crate, at each scrape.
///
/// It comes from [`Engine::metrics_collector`](crate::Engine::metrics_collector). Its names begin with `towline_`.
pub struct MetricsCollector(pub(crate) Arc<EngineMeter>);

/// Each report has its engine's number, if it is to be labelled with that.
struct Reports(Vec<(Option<usize>, MemberReport)>);

/// A value of the metric's own label, if it has one, and a number.
type Samples = Vec<(String, u64)>;

/// A metric's name, type and label, its help, and where its numbers come from.
type Metric = (&'static str, MetricType, &'static str, &'static str, fn(&MemberReport) -> Samples);

#[rustfmt::skip]
const METRICS: [Metric; 12] = [
    ("sent_bytes", Counter, "", "Payload bytes that have left.", |it| one(it.stats.bytes_sent)),
    ("received_bytes", Counter, "", "Payload bytes that have landed.", |it| one(it.stats.bytes_received)),
    ("transfers", Counter, "", "Transfers started here that succeeded.", |it| one(it.stats.transfers)),
    ("transfer_errors", Counter, "kind", "Transfers started here that failed.", |it| by_kind(&it.stats.errors)),
    ("transfers_in_flight", Gauge, "", "Transfers started here that have not ended.", |it| one(it.stats.in_flight)),
    ("connections", Gauge, "transport", "Connections that have a peer.", |it| {
        let count = |transport| it.stats.connections.get(transport).copied().unwrap_or(0);
        Transport::ALL.iter().map(|transport| (transport.to_string(), count(transport))).collect()
    }),
    ("fallbacks", Counter, "of", "Slices, pulls and regions that went a slower way.", |it| {
        let all = it.stats.fallbacks;
        vec![("slices".into(), all.slices), ("pulls".into(), all.pulls), ("regions".into(), all.regions)]
    }),
    ("refusals", Counter, "kind", "Peers that were turned away.", |it| by_kind(&it.stats.refusals)),
    ("regions", Gauge, "", "Registered regions.", |it| one(it.stats.regions)),
    ("registered_bytes", Gauge, "memory", "The length of the registered regions.", |it| {
        vec![("host".into(), it.stats.host_bytes), ("gpu".into(), it.stats.gpu_bytes)]
    }),
    ("grants", Gauge, "", "Valid grants.", |it| one(it.stats.grants)),
    ("process_id", Gauge, "", "The process that has the engine.", |it| one(it.process.into())),
];

fn one(value: u64) -> Samples {
    vec![(String::new(), value)]
}

/// Every kind has a series from the start, since Prometheus sees no increase in a series that begins at 1.
fn by_kind(counts: &HashMap<ErrorKind, u64>) -> Samples {
    let sample = |kind: &ErrorKind| (kind.name(), counts.get(kind).copied().unwrap_or(0));
    crate::wire::fault::KINDS.iter().map(sample).collect()
}

fn labels(
    engine: Option<usize>,
    own: Option<(&'static str, String)>,
) -> Vec<(&'static str, String)> {
    engine.map(|number| ("engine", number.to_string())).into_iter().chain(own).collect()
}

fn encode_histogram(mut encoder: MetricEncoder<'_>, histogram: &LatencyHistogram) -> fmt::Result {
    // The encoder takes each bucket's own count.
    let bounds = histogram.buckets.iter().map(|&(bound, count)| (bound.as_secs_f64(), count));
    let mut below = 0;
    let buckets: Vec<_> = (bounds.chain([(f64::INFINITY, histogram.count)]))
        .map(|(bound, count)| (bound, count.saturating_sub(std::mem::replace(&mut below, count))))
        .collect();
    encoder.encode_histogram::<NoLabelSet>(
        histogram.sum.as_secs_f64(),
        histogram.count,
        &buckets,
        None,
    )
}

impl Collector for Reports {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (name, kind, label, help, samples) in METRICS {
            let name = format!("towline_{name}");
            let mut family = encoder.encode_descriptor(&name, help, None, kind)?;
            for (engine, report) in &self.0 {
                for (text, value) in samples(report) {
                    let labels = labels(*engine, (!label.is_empty()).then_some((label, text)));
                    let mut series = family.encode_family(&labels)?;
                    match kind {
                        Counter => series.encode_counter::<NoLabelSet, _, u64>(&value, None)?,
                        _ => series.encode_gauge(&(value as i64))?,
                    }
                }
            }
        }
        let (name, help) =
            ("towline_transfer_duration_seconds", "How long successful transfers took.");
        let mut family = encoder.encode_descriptor(name, help, None, Histogram)?;
        self.0.iter().try_for_each(|(engine, report)| {
            let labels = labels(*engine, None);
            encode_histogram(family.encode_family(&labels)?, &report.stats.latency_histogram)
        })
    }
}

impl Collector for MetricsCollector {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let report = MemberReport { process: std::process::id(), stats: self.0.snapshot() };
        Reports(vec![(None, report)]).encode(encoder)
    }
}

pub(super) fn text_of(reports: Vec<(Option<usize>, MemberReport)>) -> String {
    let (mut registry, mut text) = (Registry::default(), String::new());
    registry.register_collector(Box::new(Reports(reports)));
    prometheus_client::encoding::prometheus_text::encode(&mut text, &registry)
        .expect("a string takes any text");
    text
}

impl fmt::Debug for Reports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Reports")
    }
}

impl fmt::Debug for MetricsCollector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MetricsCollector")
    }
}
