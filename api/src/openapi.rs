//! The OpenAPI document and the short list of routes, both made from the registry.

use gpulore_query::{Entry, Tools};
use serde_json::{Map, Value, json};

use crate::format::{self, Format};
use crate::problem::CONTENT_TYPE_PROBLEM;
use crate::wire::HEALTH_PATH;

const PROBLEMS: [(&str, &str); 9] = [
    ("400", "A bad argument"),
    ("401", "No or wrong token"),
    ("403", "A foreign Host or Origin"),
    ("404", "An unknown GPU"),
    ("408", "The body arrived too slowly"),
    ("413", "The body is over 1 MiB"),
    ("429", "Too many queries at once; see Retry-After"),
    ("500", "The store could not be read"),
    ("503", "No driver, or the backend is unreachable"),
];

/// For someone who has only the server's address and `curl`.
pub(crate) fn routes(tools: Tools) -> Value {
    let questions = tools.iter().map(|question| {
        let arguments = arguments(question).keys().cloned().collect::<Vec<_>>().join(", ");
        json!({"path": format!("/api/v1/{}", question.short), "answers": question.title, "arguments": arguments})
    });
    let others = [
        (HEALTH_PATH, "Is this node fit for jobs?"),
        ("/api/v1/openapi.json", "The arguments and answers of these routes"),
        ("/mcp", "The same questions as MCP tools"),
        ("/metrics", "The latest readings, for Prometheus"),
        ("/metrics/dcgm", "The same under dcgm-exporter's names"),
        ("/healthz", "Is the process serving?"),
        ("/readyz", "Are samples being stored?"),
    ];
    let others = others.map(|(path, answers)| json!({"path": path, "answers": answers}));
    json!({"version": env!("CARGO_PKG_VERSION"), "routes": questions.chain(others).collect::<Vec<_>>()})
}

/// The schema of each argument that `question` takes over HTTP.
fn arguments(question: &Entry) -> Map<String, Value> {
    let own = question.input_schema().get("properties").and_then(Value::as_object);
    let formats: Vec<_> = Format::all_of(question).map(Format::name).collect();
    let format = json!({"description": "The form of the answer. Default: `json`.", "type": "string", "enum": formats});
    own.cloned().into_iter().flatten().chain([(format::ARGUMENT.into(), format)]).collect()
}

pub(crate) fn document(tools: Tools) -> Value {
    let mut paths: Map<_, _> =
        tools.iter().map(|question| (format!("/api/v1/{}", question.short), path(question))).collect();
    paths.insert(HEALTH_PATH.into(), health_path());
    let mut schemas: Map<_, _> =
        tools.iter().map(|question| (question.tool.into(), question.output_schema().into())).collect();
    let text = json!({"type": "string"});
    let properties = json!({"title": text, "status": {"type": "integer"}, "kind": text, "detail": text});
    schemas.insert(
        "problem".into(),
        json!({"type": "object", "properties": properties, "required": ["status", "detail"]}),
    );
    let verdict = json!({"healthy": {"type": "boolean"}, "reasons": {"type": "array", "items": text}});
    schemas
        .insert("health".into(), json!({"type": "object", "properties": verdict, "required": ["healthy", "reasons"]}));
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "gpulore",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Live and historical questions about NVIDIA GPUs. Every route is read-only.",
        },
        "security": [{}, {"token": []}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    })
}

fn response(description: &str, media_type: &str, schema: &str) -> Value {
    let schema = json!({"$ref": format!("#/components/schemas/{schema}")});
    json!({"description": description, "content": {media_type: {"schema": schema}}})
}

/// The answer with the schema named, and every error.
fn responses(description: &str, schema: &str) -> Map<String, Value> {
    let answer = ("200".into(), response(description, "application/json", schema));
    let problems =
        PROBLEMS.map(|(status, meaning)| (status.into(), response(meaning, CONTENT_TYPE_PROBLEM, "problem")));
    [answer].into_iter().chain(problems).collect()
}

fn health_path() -> Value {
    let mut responses = responses("The node is fit for jobs", "health");
    let mut unfit = response("The node is unfit, and `reasons` says why", "application/json", "health");
    unfit["content"][CONTENT_TYPE_PROBLEM] = responses["503"]["content"][CONTENT_TYPE_PROBLEM].clone();
    responses.insert("503".into(), unfit);
    let parameter = |name: &str, description: &str, schema: Value| json!({"name": name, "in": "query", "description": description, "schema": schema});
    json!({"get": {
        "operationId": "get_node_health",
        "summary": "Is this node fit for jobs?",
        "description": "For a scheduler, a load balancer or a probe. It does not wait behind questions.",
        "parameters": [
            parameter("expect_gpus", "Unfit with fewer GPUs than this.", json!({"type": "integer", "minimum": 0})),
            parameter("strict", "Unfit with any active hardware warning too.", json!({"type": "boolean"})),
            parameter("timeout", "Unfit without a verdict in this time. Default: 5s.", json!({"type": "string"})),
        ],
        "responses": responses,
    }})
}

fn path(question: &Entry) -> Value {
    let mut responses = responses("The answer", question.tool);
    for format in Format::all_of(question).filter(|format| *format != Format::Json) {
        responses["200"]["content"][format.media_type()] = json!({"schema": {"type": "string"}});
    }
    let operation = |id: String, input: &str, value: Value| {
        json!({
            "operationId": id,
            "summary": question.title,
            "description": question.description,
            input: value,
            "responses": responses,
        })
    };
    let arguments = arguments(question);
    let parameters = arguments.iter().map(|(name, schema)| {
        json!({"name": name, "in": "query", "description": schema["description"], "schema": schema, "explode": false})
    });
    let mut body = question.input_schema().clone();
    body.insert("properties".into(), arguments.clone().into());
    body.insert("additionalProperties".into(), false.into());
    json!({
        "get": operation(question.tool.into(), "parameters", parameters.collect()),
        "post": operation(
            format!("{}_by_post", question.tool),
            "requestBody",
            json!({"content": {"application/json": {"schema": body}}}),
        ),
    })
}
