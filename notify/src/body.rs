//! The JSON that each kind of target takes.

use gpulore_model::time::DAY_MS;
use gpulore_model::{Severity, Timestamp};
use serde_json::{Value, json};

use crate::alert::{Alert, Origin, Realness, Status};
use crate::finding::Labels;
use crate::target::{Kind, Target};
use crate::wording::{self, Message};

/// How long Alertmanager keeps an alert that is not sent again. It outlasts a reboot or a repair, after which a
/// shorter time would tell of an end that nobody saw, and of the beginning once more.
const VALID_MS: i64 = DAY_MS;
const TEST_VALID_MS: i64 = 2 * crate::ledger::QUIET_MS;
/// Go's zero time, which is the `endsAt` of a firing alert in Alertmanager's webhook.
const NO_END: &str = "0001-01-01T00:00:00Z";

/// `None` if this kind of target has nothing to hear in `alerts`.
pub fn body(target: &Target, alerts: &[Alert], origin: &Origin, now: Timestamp) -> Option<Value> {
    let for_people: Vec<&Alert> = alerts.iter().filter(|alert| !alert.was_told_whole).collect();
    match target.kind {
        Kind::Alertmanager => Some(alertmanager(alerts, origin, now)),
        Kind::Webhook => Some(webhook(alerts, origin)),
        Kind::Slack => Some(slack(&Message::of(&for_people, origin)?)),
        Kind::Ntfy => Some(ntfy(target, &Message::of(&for_people, origin)?, for_people.first()?, origin)),
    }
}

fn alertmanager(alerts: &[Alert], origin: &Origin, now: Timestamp) -> Value {
    let valid_ms = if origin.realness == Realness::Test { TEST_VALID_MS } else { VALID_MS };
    let until = |alert: &Alert, end: Timestamp| described(alert, origin, &end.max(alert.since + 1).to_string());
    // Other labels are another alert to Alertmanager, so the earlier one would go on firing.
    let superseded = |alert: &Alert| Some(until(&Alert { labels: alert.superseded.clone()?, ..alert.clone() }, now));
    alerts.iter().map(|alert| until(alert, now + valid_ms)).chain(alerts.iter().filter_map(superseded)).collect()
}

fn webhook(alerts: &[Alert], origin: &Origin) -> Value {
    let entry = |alert: &Alert| {
        let mut entry = described(alert, origin, NO_END);
        entry["status"] = <&str>::from(alert.status).into();
        entry["fingerprint"] = format!("{:08x}{}", crc32fast::hash(origin.host.as_bytes()), alert.trouble).into();
        entry
    };
    json!({
        "version": "4",
        "status": alerts.iter().map(|alert| alert.status).min().map(<&str>::from),
        "receiver": "gpulore",
        "groupKey": format!("{{}}:{{host={:?}}}", origin.host),
        "groupLabels": {"host": origin.host},
        "commonLabels": common(alerts.iter().map(|alert| labels(alert, origin))),
        "commonAnnotations": common(alerts.iter().map(|alert| annotations(alert, origin))),
        "externalURL": origin.public_url.as_ref().map_or("", |url| url.as_str()),
        "truncatedAlerts": 0,
        "alerts": alerts.iter().map(entry).collect::<Value>(),
    })
}

fn described(alert: &Alert, origin: &Origin, end_if_firing: &str) -> Value {
    let ended_at = alert.latest.episode.ended_at.filter(|_| alert.status == Status::Resolved);
    json!({
        "labels": labels(alert, origin),
        "annotations": annotations(alert, origin),
        "startsAt": alert.since,
        // Alertmanager takes an end that equals the start for no new state of the alert that it has.
        "endsAt": ended_at.map_or(end_if_firing.into(), |end| end.max(alert.since + 1).to_string()),
        "generatorURL": alert.link(origin).unwrap_or_default(),
    })
}

fn labels(alert: &Alert, origin: &Origin) -> Labels {
    let mut labels = alert.labels.clone();
    let mut set = |name: &str, value: &str| labels.insert(name.into(), value.into());
    set("host", &origin.host);
    set("trouble", &alert.trouble);
    match origin.realness {
        Realness::Observed => {}
        Realness::Simulated => _ = set("simulated", "true"),
        Realness::Test => _ = [set("alertname", "GpuloreTest"), set("kind", "test"), set("test", "true")],
    }
    labels
}

fn annotations(alert: &Alert, origin: &Origin) -> Labels {
    let episode = &alert.latest.episode;
    let texts = [
        ("summary", wording::title(alert, origin)),
        ("description", wording::details(alert, origin)),
        ("advice", episode.advice.clone()),
        ("action", episode.action.word().into()),
        ("finding_id", episode.id.clone()),
    ];
    texts.into_iter().map(|(name, text)| (name.into(), text)).collect()
}

fn common(all: impl Iterator<Item = Labels>) -> Labels {
    let shared = |mut some: Labels, other: Labels| {
        some.retain(|name, value| other.get(name) == Some(value));
        some
    };
    all.reduce(shared).unwrap_or_default()
}

/// A name must not ping anybody or pose as a link: Slack reads `<…>`, and its look-alikes read `@channel`.
fn slack(Message { title, text }: &Message) -> Value {
    let escaped = format!("{title}\n{text}").replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    json!({"text": escaped.replace('@', "@\u{200b}"), "mrkdwn": false, "unfurl_links": false, "unfurl_media": false})
}

fn ntfy(target: &Target, message: &Message, worst: &Alert, origin: &Origin) -> Value {
    let (priority, emoji) = match (worst.status, worst.severity) {
        (Status::Resolved, _) => (3, "white_check_mark"),
        (_, Severity::Info) => (3, "information_source"),
        (_, Severity::Warning) => (4, "warning"),
        (_, Severity::Critical) => (5, "rotating_light"),
    };
    json!({
        "topic": target.topic,
        "title": message.title,
        "message": message.text,
        "priority": priority,
        "tags": [emoji],
        "click": worst.link(origin).unwrap_or_default(),
    })
}
