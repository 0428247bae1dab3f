//! Reads one JSON-RPC message a line. A request that cannot be taken gets an error with its id, never silence.

use std::io;

use gpulore_model::text::json::{MAX_MESSAGE_BYTES, Outline};
use rmcp::ErrorData;
use rmcp::model::{ClientJsonRpcMessage, RequestId, ServerJsonRpcMessage};
use serde_json::Value;
use tokio::io::{AsyncBufRead, AsyncBufReadExt};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(crate) struct Line {
    /// Empty if the line is over the limit.
    text: Vec<u8>,
    outline: Outline,
}

pub(crate) enum Incoming {
    Message(Box<ClientJsonRpcMessage>),
    Refusal(Box<ServerJsonRpcMessage>),
    /// Not a call. Answering it could start an exchange of errors without end.
    Stray,
}

impl Line {
    /// `None` at the end of the input.
    pub async fn read(input: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Option<Self>> {
        let mut line = Self { text: Vec::new(), outline: Outline::default() };
        let mut length = 0_usize;
        loop {
            let available = input.fill_buf().await?;
            if available.is_empty() {
                return Ok((length > 0).then_some(line));
            }
            let end = available.iter().position(|&byte| byte == b'\n');
            let part = &available[..end.unwrap_or(available.len())];
            length = length.saturating_add(part.len());
            line.outline.read(part);
            if length <= MAX_MESSAGE_BYTES {
                line.text.extend_from_slice(part);
            } else {
                line.text = Vec::new();
            }
            let used = part.len() + usize::from(end.is_some());
            input.consume(used);
            if end.is_some() {
                return Ok(Some(line));
            }
        }
    }

    pub fn len(&self) -> usize {
        self.text.len()
    }

    pub fn parse(self) -> Incoming {
        let top_level: Option<Value> = serde_json::from_slice(without_mark(self.outline.top_level())).ok();
        let field = |name| top_level.as_ref().and_then(|fields| fields.get(name));
        let id = field("id").and_then(|id| serde_json::from_value::<RequestId>(id.clone()).ok());
        let is_reply = field("result").or(field("error")).is_some();
        let is_notification = field("method").is_some() && field("id").is_none();
        let why = match self.outline.check().map(|()| serde_json::from_slice(without_mark(&self.text))) {
            Ok(Ok(message @ ClientJsonRpcMessage::Request(_))) => return Incoming::Message(Box::new(message)),
            Ok(Ok(message @ ClientJsonRpcMessage::Notification(_))) if is_notification => {
                return Incoming::Message(Box::new(message));
            }
            _ if is_reply || is_notification => return Incoming::Stray,
            Ok(_) if top_level.is_none() => return Incoming::Stray,
            Ok(_) => "the message is no valid JSON-RPC request".into(),
            Err(over_a_limit) => over_a_limit,
        };
        Incoming::Refusal(Box::new(ServerJsonRpcMessage::error(ErrorData::invalid_request(why, None), id)))
    }
}

fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text)
}
