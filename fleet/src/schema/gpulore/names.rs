//! The selectors of what nodes export, from the names that `gpulore_model::exported` gives both sides.

use gpulore_model::Metric;
use gpulore_model::exported::{Instrument, key};

use crate::aggregate::without_noise;
use crate::transport::{Fold, Matchers, Selector};

/// What tells GPUs apart, and hosts, whose series have no GPU.
pub const BY_SUBJECT: &[&str] = &[key::HOST, key::GPU];

/// A fold of some series over the `length_ms` up to a time.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Figure {
    pub selector: Selector,
    pub fold: Fold,
    pub length_ms: i64,
}

/// A node that is scraped as well as pushing has most series twice.
pub fn pushed() -> Matchers {
    Matchers::default().equal(key::SCRAPED, "")
}

pub fn selector(instrument: Instrument) -> Selector {
    Selector::named(instrument.prometheus_name()).and(&pushed())
}

/// A gauge's step means, or the last values of a counter or of flags.
pub fn values_of(metric: Metric) -> Selector {
    let attributes = metric.info().otel.attributes.iter();
    attributes.fold(selector(Instrument::of(metric)), |selector, (key, value)| selector.equal(key, value))
}

/// A metric's maxima where they are exported, else its values.
pub fn maxima_of(metric: Metric) -> Selector {
    Instrument::max_of(metric).map_or_else(|| values_of(metric), selector)
}

pub fn in_unit(metric: Metric, exported: f64) -> f64 {
    without_noise(exported / metric.info().otel.factor)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_percentage_comes_back_whole() {
        for percent in (0..=100).map(f64::from) {
            assert_eq!(in_unit(Metric::GpuUtilization, percent / 100.0), percent);
        }
    }
}
