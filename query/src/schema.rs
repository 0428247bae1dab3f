//! JSON Schemas in the plain form that every MCP client accepts: no references, formats or nullable inputs.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Map, Value};

pub(crate) fn input<T: JsonSchema>() -> Map<String, Value> {
    let mut schema = generate::<T>(SchemaSettings::draft2020_12().with_transform(RecursiveTransform(without_null)));
    schema.entry("properties").or_insert(Value::Object(Map::new()));
    schema
}

pub(crate) fn with_default_window(mut schema: Map<String, Value>, default: &str) -> Map<String, Value> {
    let description = schema.get_mut("properties").and_then(|properties| properties.pointer_mut("/window/description"));
    if let Some(Value::String(description)) = description {
        *description += &format!(" Default: {default}.");
    }
    schema
}

/// Cuts each argument's description to its first paragraph, and leaves out that a count or an index is not negative.
pub(crate) fn brief(mut schema: Map<String, Value>) -> Map<String, Value> {
    let properties = schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut);
    for property in properties.filter_map(Value::as_object_mut) {
        if let Some(Value::String(description)) = property.get_mut("description") {
            *description = description.split("\n\n").next().unwrap_or_default().replace('\n', " ");
        }
        property.shift_remove("minimum");
        if let Some(Value::Object(items)) = property.get_mut("items") {
            items.shift_remove("minimum");
        }
    }
    schema
}

pub(crate) fn output<T: JsonSchema>() -> Map<String, Value> {
    generate::<T>(SchemaSettings::draft2020_12().for_serialize())
}

fn generate<T: JsonSchema>(mut settings: SchemaSettings) -> Map<String, Value> {
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    let without_format = RecursiveTransform(|schema: &mut Schema| drop(schema.remove("format")));
    let mut schema = settings.with_transform(without_format).into_generator().into_root_schema_for::<T>();
    schema.remove("title");
    schema.remove("description");
    std::mem::take(schema.ensure_object())
}

/// An absent argument is left out, so none needs to be nullable.
fn without_null(schema: &mut Schema) {
    if let Some(Value::Array(types)) = schema.get("type") {
        let only = types.iter().find(|name| *name != "null").cloned().unwrap_or_default();
        schema.insert("type".into(), only);
    }
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::registry;

    /// Calls `check` on a schema and on every schema within it.
    fn walk(schema: &Value, check: &dyn Fn(&Map<String, Value>)) {
        let object = schema.as_object().expect("the schema `true` stops some clients");
        check(object);
        let properties = object.get("properties").and_then(Value::as_object).into_iter().flat_map(Map::values);
        properties.chain(object.get("items")).chain(object.get("additionalProperties")).for_each(|s| walk(s, check));
    }

    #[test]
    fn no_schema_has_a_form_that_disables_a_client() {
        let plain = |schema: &Map<String, Value>| {
            for word in ["oneOf", "anyOf", "allOf", "$ref", "$defs", "$schema", "format"] {
                assert!(!schema.contains_key(word), "{word} in {schema:?}");
            }
            let is_array = schema["type"] == "array" || schema["type"][0] == "array";
            assert_eq!(is_array, schema.contains_key("items"), "{schema:?}");
        };
        for entry in registry() {
            let input = Value::Object(entry.brief_input_schema());
            assert_eq!(input["type"], "object");
            assert!(!input.to_string().contains("\"null\""), "{}", entry.tool);
            walk(&input, &plain);
            walk(&Value::Object(entry.output_schema()), &plain);
        }
    }

    #[test]
    fn an_agent_reads_under_18_kb_before_it_starts() {
        let tool = |entry: &crate::Entry| serde_json::json!({"name": entry.tool, "description": entry.description, "inputSchema": entry.brief_input_schema()});
        let bytes = Value::from_iter(registry().iter().map(tool)).to_string().len();
        assert!(bytes < 18_000, "{bytes} bytes; move detail into the second paragraph of an argument's description");
    }

    #[test]
    fn every_description_names_a_neighbour() {
        for entry in registry() {
            let mut others = registry().iter().filter(|other| other.tool != entry.tool);
            assert!(others.any(|other| entry.description.contains(other.tool)), "{}", entry.tool);
        }
    }

    #[test]
    fn every_argument_is_described() {
        for entry in registry() {
            for (name, schema) in entry.input_schema()["properties"].as_object().unwrap() {
                assert!(schema["description"].is_string(), "{name} of {}", entry.tool);
            }
        }
    }
}
