//! Builds the response to a Prometheus scrape. Most values are read at scrape time, so they cost nothing in between.

use std::sync::atomic::AtomicU64;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
pub use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::metrics::histogram::exponential_buckets;
use prometheus_client::registry::Registry;

/// The metrics of one scrape. Every name gets the prefix `drystone_`, and counters get the suffix `_total`.
pub struct Scrape(Registry);

type Labels = Vec<(&'static str, String)>;

/// Creates a histogram of durations in seconds, with buckets from 50 µs to 13 s.
pub fn new_duration_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.000_05, 2.0, 19))
}

impl Default for Scrape {
    fn default() -> Self {
        let mut scrape = Self(Registry::with_prefix("drystone"));
        scrape.add_gauge_family("build_info", "The release version", ["version"], [([env!("CARGO_PKG_VERSION")], 1.0)]);
        scrape
    }
}

impl Scrape {
    pub fn add_gauge(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    /// Adds a gauge whose value is 1 or 0.
    pub fn add_bool_gauge(&mut self, name: &str, help: &str, value: bool) {
        self.add_gauge(name, help, u8::from(value).into());
    }

    /// Adds a labelled gauge. Each sample has one value for each of `label_names`. Samples with equal labels are
    /// summed.
    pub fn add_gauge_family<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        label_names: [&'static str; N],
        samples: impl IntoIterator<Item = ([impl ToString; N], f64)>,
    ) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (label_values, value) in samples {
            family.get_or_create(&build_labels(label_names, label_values)).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    pub fn add_counter(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, prometheus_client::metrics::counter::ConstCounter::new(value));
    }

    /// Adds a counter with one label. Each sample is a label value and a count.
    pub fn add_counter_family(&mut self, name: &str, help: &str, label_name: &'static str, samples: &[(&str, u64)]) {
        let family = Family::<Labels, Counter>::default();
        for (label_value, count) in samples {
            family.get_or_create(&build_labels([label_name], [label_value])).inc_by(*count);
        }
        self.0.register(name, help, family);
    }

    pub fn add_histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        self.0.register(name, help, histogram.clone());
    }
}

impl IntoResponse for Scrape {
    fn into_response(self) -> Response {
        let mut body = String::new();
        text::encode(&mut body, &self.0).expect("writing to a String cannot fail");
        ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], body).into_response()
    }
}

fn build_labels<const N: usize>(names: [&'static str; N], values: [impl ToString; N]) -> Labels {
    names.into_iter().zip(values.map(|value| value.to_string())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn label_values_are_escaped() {
        let mut scrape = Scrape::default();
        scrape.add_gauge_family("hosts", "Hosts", ["zone"], [(["a\"}\n\\"], 1.0)]);

        let mut body = String::new();
        text::encode(&mut body, &scrape.0).unwrap();
        assert!(body.contains(r#"drystone_hosts{zone="a\"}\n\\"} 1"#), "{body}");
    }
}
