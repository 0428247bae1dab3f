//! The only place where text enters a query. What is written here means the same to Prometheus 2 and 3, and to
//! VictoriaMetrics.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use gpulore_model::exported::label;

/// Below VictoriaMetrics's 16 KiB.
const MAX_QUERY_BYTES: usize = 16_000;

/// A selector's matchers, without their braces.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Matchers(String);

impl Matchers {
    pub fn and(mut self, other: &Self) -> Self {
        if !self.0.is_empty() && !other.0.is_empty() {
            self.0.push(',');
        }
        self.0.push_str(&other.0);
        self
    }

    fn with(self, attribute: &str, operator: &str, value: &str) -> Self {
        self.and(&Self(format!("{}{operator}{}", label(attribute), literal(value))))
    }

    pub fn equal(self, attribute: &str, value: impl fmt::Display) -> Self {
        self.with(attribute, "=", &value.to_string())
    }

    pub fn equal_if(self, attribute: &str, value: Option<impl fmt::Display>) -> Self {
        value.into_iter().fold(self, |matchers, value| matchers.equal(attribute, value))
    }

    pub fn present(self, attribute: &str) -> Self {
        self.with(attribute, "!=", "")
    }

    /// The empty value stands for a series without the label.
    pub fn any_of(self, attribute: &str, values: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let values: BTreeSet<String> = values.into_iter().map(|value| pattern(value.as_ref())).collect();
        self.with(attribute, "=~", &Vec::from_iter(values).join("|"))
    }

    pub fn starting_with(self, attribute: &str, prefix: &str) -> Self {
        self.with(attribute, "=~", &format!("(?s){}.*", pattern(prefix)))
    }

    /// In any letter case.
    pub fn containing(self, attribute: &str, part: &str) -> Self {
        self.with(attribute, "=~", &format!("(?is).*{}.*", pattern(part)))
    }

    /// `pattern` is a regular expression, and never anyone else's text.
    pub fn unlike(self, attribute: &str, pattern: &'static str) -> Self {
        self.with(attribute, "!~", pattern)
    }

    /// Whether one query can hold them so many `times`.
    pub fn fit(&self, times: usize) -> bool {
        self.0.len() * times <= MAX_QUERY_BYTES
    }

    pub fn is_short(&self) -> bool {
        self.fit(4)
    }
}

fn literal(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        // Writing to a String cannot fail.
        let _ = match c {
            '"' | '\\' => write!(quoted, "\\{c}"),
            _ if c.is_control() || c == char::REPLACEMENT_CHARACTER => write!(quoted, "\\u{:04x}", c as u32),
            _ => write!(quoted, "{c}"),
        };
    }
    quoted + "\""
}

/// A regular expression that matches only `text`.
fn pattern(text: &str) -> String {
    text.chars().flat_map(|c| r"\.+*?()|[]{}^$".contains(c).then_some('\\').into_iter().chain([c])).collect()
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Selector {
    name: String,
    matchers: Matchers,
}

impl Selector {
    pub fn named(name: String) -> Self {
        Self { name, matchers: Matchers::default() }
    }

    /// Only `last_over_time` can be applied to it: the other functions drop the names that tell its series apart.
    pub fn any_of(names: impl IntoIterator<Item = String>) -> Self {
        Self { name: String::new(), matchers: Matchers::default().any_of(NAME, names) }
    }

    pub fn equal(self, attribute: &str, value: &str) -> Self {
        Self { matchers: self.matchers.equal(attribute, value), ..self }
    }

    pub fn and(&self, matchers: &Matchers) -> Self {
        Self { name: self.name.clone(), matchers: self.matchers.clone().and(matchers) }
    }

    /// The points of the `length_ms` up to the time of evaluation, which is moved back by `offset_ms`.
    pub fn range(&self, length_ms: i64, offset_ms: i64) -> String {
        // A point is stamped with its step's end, so the one at a range's start is not its own. Prometheus 2 would
        // include it.
        let range = format!("{self}[{}ms]", (length_ms - 1).max(1));
        with_offset(range, offset_ms)
    }

    pub fn over(&self, fold: Fold, length_ms: i64) -> String {
        fold.of(&self.range(length_ms, 0))
    }

    /// One result for each value of the attributes `by`.
    pub fn folded(&self, fold: Fold, length_ms: i64, by: &[&str]) -> String {
        fold.across(by, &self.over(fold, length_ms))
    }

    /// How many of the points have `bit` set, or with `None` how many there are. Points are `step_ms` or more apart.
    pub fn points_with(&self, bit: Option<u64>, step_ms: i64, length_ms: i64, by: &[&str]) -> String {
        // A subquery that looked further back than one step would fill gaps.
        let point = self.over(Fold::Last, step_ms);
        let one_or_none = bit.map_or_else(|| format!("{point} * 0 + 1"), |bit| format!("floor({point} / {bit}) % 2"));
        Fold::Sum.across(by, &subquery(Fold::Sum, &one_or_none, length_ms, step_ms, 0))
    }
}

fn with_offset(range: String, offset_ms: i64) -> String {
    if offset_ms == 0 { range } else { format!("{range} offset {offset_ms}ms") }
}

/// A fold of the values of `term` at the multiples of `step_ms`, in a range like that of [`Selector::range`].
pub fn subquery(fold: Fold, term: &str, length_ms: i64, step_ms: i64, offset_ms: i64) -> String {
    fold.of(&with_offset(format!("({term})[{}ms:{step_ms}ms]", (length_ms - 1).max(1)), offset_ms))
}

impl fmt::Display for Selector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{{{}}}", self.name, self.matchers.0)
    }
}

/// How points become one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    Count,
    Sum,
    Mean,
    Min,
    Max,
    Last,
    Stddev,
    P50,
    P95,
    P99,
    Resets,
    Increase,
    Slope,
}

impl Fold {
    /// Of each series in a range.
    pub fn of(self, range: &str) -> String {
        format!("{}{range})", self.functions().1)
    }

    /// Of the results of `term` that have the same values of the attributes `by`.
    pub fn across(self, by: &[&str], term: &str) -> String {
        format!("{} by ({}) ({term})", self.functions().0, labels(by))
    }

    /// Across series, since a new index or label starts a new one; and within one, up to its argument.
    fn functions(self) -> (&'static str, &'static str) {
        match self {
            Self::Count => ("sum", "count_over_time("),
            Self::Sum => ("sum", "sum_over_time("),
            Self::Mean => ("avg", "avg_over_time("),
            Self::Min => ("min", "min_over_time("),
            Self::Max => ("max", "max_over_time("),
            Self::Last => ("max", "last_over_time("),
            Self::Stddev => ("max", "stddev_over_time("),
            Self::P50 => ("avg", "quantile_over_time(0.5, "),
            Self::P95 => ("max", "quantile_over_time(0.95, "),
            Self::P99 => ("max", "quantile_over_time(0.99, "),
            Self::Resets => ("sum", "resets("),
            Self::Increase => ("sum", "increase("),
            Self::Slope => ("max", "deriv("),
        }
    }
}

pub const NAME: &str = "__name__";
/// The label that says which term of a request a result belongs to.
pub const TERM: &str = "q";

pub fn labels(attributes: &[&str]) -> String {
    attributes.iter().map(|attribute| label(attribute)).collect::<Vec<_>>().join(",")
}

/// Joins terms into as few queries as a backend's limit on their length allows. An empty term has no results.
pub fn pack(terms: &[String]) -> Vec<String> {
    let mut queries: Vec<String> = Vec::new();
    for (number, term) in terms.iter().enumerate().filter(|(_, term)| !term.is_empty()) {
        let tagged = format!(r#"label_replace({term},"{TERM}","{number}","{TERM}",".*")"#);
        match queries.last_mut().filter(|query| query.len() + tagged.len() < MAX_QUERY_BYTES) {
            Some(query) => query.extend([" or ", &tagged]),
            None => queries.push(tagged),
        }
    }
    queries
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_inside_its_quotes_and_is_no_pattern() {
        let matchers =
            Matchers::default().equal("host.name", "b\"}or{a=\"\\\n").any_of("process.owner", ["a.*", "b|c"]);
        assert_eq!(matchers.0, r#"host_name="b\"}or{a=\"\\\u000a",process_owner=~"a\\.\\*|b\\|c""#);
    }

    #[test]
    fn many_terms_are_split_between_queries_and_keep_their_numbers() {
        let queries = pack(&vec!["x".repeat(7000); 3]);
        assert_eq!(queries.iter().map(|query| query.matches("label_replace").count()).collect::<Vec<_>>(), [2, 1]);
        assert!(queries[1].ends_with(r#","q","2","q",".*")"#));
    }
}
