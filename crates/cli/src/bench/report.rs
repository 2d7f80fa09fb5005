//! Results, as lines of a table and as JSON.

use std::fmt;

use nicless::Device;
use serde::Serialize;

use super::catalog::{Metric, Test};
use super::measure::Measured;

#[derive(Serialize)]
pub struct Row {
    test: String,
    transport: String,
    size: usize,
    /// The median: of the messages for a latency, else of the bursts.
    value: f64,
    unit: &'static str,
    messages: usize,
    #[serde(flatten)]
    percentiles: Option<Percentiles>,
}

#[derive(Serialize)]
struct Percentiles {
    p50: f64,
    p99: f64,
    p999: f64,
}

impl Row {
    pub fn new(test: Test, device: &Device, Measured { messages, mut samples }: Measured) -> Self {
        samples.sort_unstable_by(f64::total_cmp);
        let micros = |thousandths: usize| samples[(samples.len() * thousandths).div_ceil(1000) - 1] * 1e6;
        let p50 = micros(500);
        let (value, unit, percentiles) = match test.metric {
            Metric::Latency => (p50, "us", Some(Percentiles { p50, p99: micros(990), p999: micros(999) })),
            Metric::Rate => (1.0 / p50, "M/s", None),
            Metric::Bandwidth => (test.size() as f64 / p50 / 1e3, "GB/s", None),
        };
        let transport = device.info().transport.clone();
        Self { test: test.name(), transport, size: test.size(), value, unit, messages, percentiles }
    }
}

pub fn heading(device: &Device) -> String {
    let intro = format!("Two processes on {}; the data is checked.", device.info().name);
    format!("{intro}\n\n{:<16}{:>8}{:>10}{:>15}{:>12}", "test", "bytes", "median", "p99", "p99.9")
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { test, size, value, unit, .. } = self;
        write!(f, "{test:<16}{size:>8}{value:>10.2} {unit}")?;
        match self.percentiles {
            Some(Percentiles { p99, p999, .. }) => write!(f, "{p99:>12.2} {unit}{p999:>9.2} {unit}"),
            None => Ok(()),
        }
    }
}
