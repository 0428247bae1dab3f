//! How much history a question asks about, as far as its queue has to know. The question itself checks its arguments.

use gpulore_model::time::{HOUR_MS, parse_duration_ms};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Extent {
    window: Option<Length>,
    start: Option<IgnoredAny>,
    month: Option<IgnoredAny>,
    job: Option<IgnoredAny>,
}

/// A window of any form, so that a wrong one does not hide which question is asked.
#[derive(Clone, Copy)]
struct Length {
    is_brief: bool,
}

impl Length {
    fn of(text: &str) -> Self {
        Self { is_brief: parse_duration_ms(text).is_ok_and(|ms| ms <= HOUR_MS) }
    }
}

impl<'de> Deserialize<'de> for Length {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::of(serde_json::Value::deserialize(deserializer)?.as_str().unwrap_or_default()))
    }
}

impl Extent {
    /// A body's arguments replace those of the address.
    pub fn of_request(query: Option<&str>, body: &[u8]) -> Self {
        let mut extent = match serde_json::from_slice(body) {
            Ok(extent) => extent,
            Err(_) if body.trim_ascii().is_empty() => Self::default(),
            Err(_) => Self { window: Some(Length { is_brief: false }), ..Self::default() },
        };
        for (name, value) in form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
            match &*name {
                "window" => _ = extent.window.get_or_insert(Length::of(&value)),
                "start" => extent.start = Some(IgnoredAny),
                "month" => extent.month = Some(IgnoredAny),
                "job" => extent.job = Some(IgnoredAny),
                _ => {}
            }
        }
        extent
    }

    pub fn is_brief(&self) -> bool {
        let is_bounded = self.window.map_or(self.start.is_none(), |window| window.is_brief);
        is_bounded && self.month.is_none() && self.job.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_default_window_or_one_of_an_hour_at_most_is_brief() {
        for (query, body, is_brief) in [
            ("", "", true),
            ("index=1&window=5m", "", true),
            ("window=1h&start=2d+ago", "", true),
            ("window=61m", "", false),
            ("month=last", "", false),
            ("window=5m", r#"{"job": "7"}"#, false),
            ("window=all", "", false),
            ("start=2d+ago", "", false),
            ("", r#"{"window": "90s", "index": 1}"#, true),
            ("window=5m", r#"{"window": "30d"}"#, false),
            ("", r#"{"window": 5}"#, false),
            ("", r#"{"window": "5m", "window": "30d"}"#, false),
        ] {
            assert_eq!(Extent::of_request(Some(query), body.as_bytes()).is_brief(), is_brief, "{query} {body}");
        }
    }
}
