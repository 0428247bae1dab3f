//! From arguments as clients really send them to typed ones, led by the question's schema.

use gpulore_model::text::quoted;
use gpulore_model::time::{Calendar, local_zone_name, parse_time};
use gpulore_model::{Metric, Timestamp};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Error;
use crate::error::in_argument;
use crate::spelling::{self, is_a_duration, respell, suggestion};

pub type Arguments = Map<String, Value>;

/// What some MCP clients add to every call.
const ADDED_BY_CLIENTS: [&str; 6] = ["toolCallId", "sessionId", "chatInput", "action", "tool", "task_progress"];
/// Clients that fill in every argument put 0 in these, where it means nothing.
const ZERO_IS_ABSENT: [&str; 4] = ["pid", "limit", "points", "price_per_gpu_hour"];
const TIMES: [&str; 5] = ["at", "start", "end", "since", "until"];
const MAX_TEXT_BYTES: usize = 4096;
const MAX_LIST_ITEMS: usize = 256;

pub(crate) fn decode<T: DeserializeOwned>(schema: &Map<String, Value>, given: &Arguments) -> Result<T, Error> {
    let none = Map::new();
    let properties = schema.get("properties").and_then(Value::as_object).unwrap_or(&none);
    let mut clean = Map::new();
    let mut given = given.clone();
    respell(schema, &mut given);
    for (name, value) in &given {
        let Some(property) = properties.get(name) else {
            if ADDED_BY_CLIENTS.contains(&name.as_str()) {
                continue;
            }
            let valid = properties.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            let valid = if valid.is_empty() { "it takes none".into() } else { format!("there are: {valid}") };
            let hint = suggestion(name, properties.keys().map(|name| (name.as_str(), name.as_str())));
            return Err(Error::bad_argument(format!(
                "{} is no argument of this question;{hint} {valid}",
                quoted(name)
            )));
        };
        let zero_is_absent = ZERO_IS_ABSENT.contains(&name.as_str());
        if is_absent(value) || (zero_is_absent && whole_number(value) == Some(0)) {
            continue;
        }
        let value = convert(value, property).map_err(|why| Error::bad_argument(format!("{name}: {why}")))?;
        if !is_absent(&value) {
            clean.insert(name.clone(), value);
        }
    }
    serde_json::from_value(Value::Object(clean)).map_err(Error::bad_argument)
}

fn is_absent(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.trim().is_empty(),
        Value::Array(items) => items.is_empty(),
        _ => false,
    }
}

fn convert(value: &Value, schema: &Value) -> Result<Value, String> {
    match (schema["type"].as_str(), value) {
        (_, Value::String(text)) if text.len() > MAX_TEXT_BYTES => Err(format!("longer than {MAX_TEXT_BYTES} bytes")),
        (Some("array"), _) => list(value, &schema["items"]),
        (_, Value::Array(items)) => match items.as_slice() {
            [only] => convert(only, schema),
            _ => Err("takes one value, not several".into()),
        },
        (Some("integer"), _) => integer(value, schema),
        (Some("number"), _) => amount(value),
        (Some("boolean"), _) => boolean(value),
        (_, Value::String(text)) => choice(text.trim(), schema),
        (_, Value::Number(number)) => {
            choice(&whole_number(value).map_or(number.to_string(), |n| n.to_string()), schema)
        }
        _ => Err(format!("{} is not text", shown(value))),
    }
}

fn list(value: &Value, item_schema: &Value) -> Result<Value, String> {
    let mut items = Vec::new();
    for given in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
        match given.as_str().map(str::trim) {
            Some(json) if json.starts_with('[') => {
                items.extend(
                    serde_json::from_str::<Vec<Value>>(json).map_err(|_| format!("{} is no list", quoted(json)))?,
                );
            }
            Some(text) => {
                let parts = text.split(',').flat_map(|part| {
                    let range = spelling::range(part);
                    range.is_none().then(|| part.into()).into_iter().chain(range.into_iter().flatten().map(Value::from))
                });
                items.extend(parts.take(MAX_LIST_ITEMS + 1));
            }
            None => items.push(given.clone()),
        }
        if items.len() > MAX_LIST_ITEMS {
            return Err(format!("more than {MAX_LIST_ITEMS} items"));
        }
    }
    let mut unique = Vec::new();
    for item in items.iter().filter(|item| !is_absent(item)) {
        let item = convert(item, item_schema)?;
        if !unique.contains(&item) {
            unique.push(item);
        }
    }
    Ok(Value::Array(unique))
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn whole_number(value: &Value) -> Option<i64> {
    number(value).filter(|number| number.fract() == 0.0).map(|number| number as i64)
}

fn amount(value: &Value) -> Result<Value, String> {
    const MOST: f64 = 1e9;
    let wrong = || format!("{} is not a number from 0 to {MOST}; write it like 2.5, without a unit", shown(value));
    number(value).filter(|number| (0.0..=MOST).contains(number)).map(Value::from).ok_or_else(wrong)
}

fn integer(value: &Value, schema: &Value) -> Result<Value, String> {
    let least = schema["minimum"].as_i64().unwrap_or(0);
    let most = schema["maximum"].as_i64().unwrap_or(u32::MAX.into());
    let number = whole_number(value).filter(|number| (least..=most).contains(number));
    number.map(Value::from).ok_or_else(|| format!("{} is not a whole number from {least} to {most}", shown(value)))
}

fn boolean(value: &Value) -> Result<Value, String> {
    match value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_lowercase()).as_str() {
        "true" | "1" | "yes" => Ok(true.into()),
        "false" | "0" | "no" => Ok(false.into()),
        _ => Err(format!("{} is neither true nor false", shown(value))),
    }
}

/// The text itself or, where the schema lists values, the one that it names in any letter case.
fn choice(text: &str, schema: &Value) -> Result<Value, String> {
    let Some(values) = schema["enum"].as_array() else { return Ok(text.into()) };
    let valid: Vec<&str> = values.iter().filter_map(Value::as_str).collect();
    if valid.contains(&Metric::GpuUtilization.name()) {
        return spelling::metric(text)
            .map(|metric| metric.name().into())
            .map_err(|why| format!("{} {why}", quoted(text)));
    }
    let named = valid.iter().find(|value| value.eq_ignore_ascii_case(&text.replace('-', "_")));
    named.map(|&value| value.into()).ok_or_else(|| {
        let hint = suggestion(text, valid.iter().map(|&value| (value, value)));
        format!("{} is not one of: {}{}{hint}", quoted(text), valid.join(", "), if hint.is_empty() { "" } else { ";" })
    })
}

fn shown(value: &Value) -> String {
    value.as_str().map_or_else(|| quoted(&value.to_string()), quoted)
}

/// Rewrites local times as UTC, for a client whose zone is not its server's. Gives the zone's name if there were any.
pub fn resolve_local_times(arguments: &mut Arguments, now: Timestamp) -> Result<Option<String>, Error> {
    let mut zone = None;
    for name in TIMES {
        let Some(value) = arguments.get_mut(name).filter(|value| !is_absent(value)) else { continue };
        let Some(text) = value.as_str().filter(|text| name != "since" || !is_a_duration(text)) else { continue };
        let time = parse_time(text, now).map_err(in_argument(name))?;
        if time.local {
            *value = time.at.to_string().into();
            zone = Some(local_zone_name());
        }
    }
    Ok(zone)
}

/// This process's calendar, if the arguments may ask about local days or months.
pub fn calendar_for(arguments: &Arguments, now: Timestamp) -> Option<Calendar> {
    ["month", "group_by", "then_by"].iter().any(|name| arguments.contains_key(*name)).then(|| Calendar::local(now))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Entry;

    fn clean(question: &str, given: Value) -> Result<Value, String> {
        decode(Entry::find(question).unwrap().input_schema(), given.as_object().unwrap()).map_err(|error| error.message)
    }

    #[test]
    fn values_of_another_type_are_converted_where_nothing_is_lost() {
        let given = json!({"index": "0", "limit": 30.0, "slurm_job": 8812, "start": 1772323200.0, "sort": "Growth"});
        let expected = json!({"index": 0, "limit": 30, "slurm_job": "8812", "start": "1772323200", "sort": "growth"});
        assert_eq!(clean("process-history", given), Ok(expected));
        for lossy in [json!({"limit": 30.5}), json!({"index": -1}), json!({"index": true}), json!({"pid": [1, 2]})] {
            assert!(clean("process-history", lossy.clone()).is_err(), "{lossy}");
        }
    }

    #[test]
    fn a_list_may_come_in_any_of_its_forms() {
        for kinds in [json!(["xid", "gap"]), json!("xid, gap,"), json!(r#"["xid","gap"]"#), json!(["xid,gap", "xid"])] {
            assert_eq!(clean("events", json!({"kinds": kinds})), Ok(json!({"kinds": ["xid", "gap"]})));
        }
    }

    #[test]
    fn everyday_spellings_become_the_arguments_that_they_stand_for() {
        let given =
            json!({"index": "0,2", "since": "2h", "until": "3am", "metrics": "util,Power,temperature.gpu,sm_active"});
        let metrics = ["gpu_utilization_percent", "power_draw_watts", "temperature_celsius", "sm_active_percent"];
        assert_eq!(
            clean("stats", given),
            Ok(json!({"indices": [0, 2], "start": "2h ago", "end": "3am", "metrics": metrics}))
        );
        assert_eq!(clean("peak", json!({"since": "yesterday"})), Ok(json!({"start": "yesterday"})));
        assert_eq!(clean("gpus", json!({"index": "0-2,5"})), Ok(json!({"indices": [0, 1, 2, 5]})));
        assert_eq!(clean("gpus", json!({"indices": "GPU-57a9"})), Ok(json!({"uuid": "GPU-57a9"})));
        assert!(clean("gpus", json!({"indices": "0-4000000000"})).unwrap_err().contains("more than 256"));
        assert!(clean("peak", json!({"since": "2h", "start": "3am"})).is_err());
        assert!(clean("events", json!({"kinds": "xids"})).unwrap_err().ends_with("did you mean xid?"));
    }

    #[test]
    fn filled_in_and_added_arguments_are_absent_but_index_zero_is_not() {
        let given = json!({"pid": 0, "points": "0", "start": "", "uuid": null, "index": 0, "toolCallId": "call_1"});
        assert_eq!(clean("process-history", given), Ok(json!({"index": 0})));
        assert_eq!(clean("stats", json!({"metrics": "[]"})), Ok(json!({})));
    }

    #[test]
    fn an_unknown_argument_or_value_lists_the_valid_ones() {
        assert!(clean("peak", json!({"indx": 0})).unwrap_err().contains("index, indices, uuid, host"));
        assert!(clean("stats", json!({"metrics": "heat"})).unwrap_err().contains("temperature_celsius"));
        assert!(clean("history", json!({"points": 2001})).unwrap_err().contains("2000"));
    }
}
