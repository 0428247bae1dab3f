//! Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use gpulore_model::exported;

use crate::series::Attributes;

/// The lines of each name.
#[derive(Default)]
pub struct Families(BTreeMap<String, String>);

impl Families {
    /// An unknown value is no line.
    pub fn add(&mut self, name: &str, is_counter: bool, help: &str, labels: &Attributes, value: Option<f64>) {
        let Some(value) = value else { return };
        let kind = if is_counter { "counter" } else { "gauge" };
        let lines =
            self.0.entry(name.into()).or_insert_with(|| format!("# HELP {name} {help}\n# TYPE {name} {kind}\n"));
        let labels = labels.iter().map(|(key, value)| {
            let value = value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            format!("{}=\"{}\"", exported::label(key), value)
        });
        // Writing to a String cannot fail.
        let _ = writeln!(lines, "{name}{{{}}} {value}", labels.collect::<Vec<_>>().join(","));
    }
}

impl fmt::Display for Families {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.values().try_for_each(|lines| formatter.write_str(lines))
    }
}
