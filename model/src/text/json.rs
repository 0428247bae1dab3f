//! Looks a caller's JSON over before it is parsed.
//!
//! A parsed value takes many times the memory of its text, so a message with too many values is refused unparsed.
//! [`Outline`] reads any length in constant memory. It keeps the top level, so that a refusal can name the request's id.

/// The most bytes of one message, on any surface.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
const MAX_VALUES: usize = 10_000;
const MAX_DEPTH: usize = 64;
const MAX_TOP_LEVEL_BYTES: usize = 4096;

#[derive(Debug, Default)]
pub struct Outline {
    top_level: Vec<u8>,
    bytes: usize,
    values: usize,
    depth: usize,
    deepest: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Outline {
    pub fn of(text: &[u8]) -> Self {
        let mut outline = Self::default();
        outline.read(text);
        outline
    }

    /// Takes the next part of the text, which need not be valid.
    pub fn read(&mut self, text: &[u8]) {
        self.bytes = self.bytes.saturating_add(text.len());
        for &byte in text {
            let depth_before = self.depth;
            let is_padding = !self.is_in_string && byte.is_ascii_whitespace();
            match (self.is_in_string, byte) {
                (true, _) if self.is_escaped => self.is_escaped = false,
                (true, b'\\') => self.is_escaped = true,
                (_, b'"') => self.is_in_string = !self.is_in_string,
                (false, b'[' | b'{') => self.depth += 1,
                (false, b']' | b'}') => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            self.values += usize::from(!self.is_in_string && matches!(byte, b',' | b'[' | b'{'));
            self.deepest = self.deepest.max(self.depth);
            if self.depth.min(depth_before) <= 1 && !is_padding && self.top_level.len() < MAX_TOP_LEVEL_BYTES {
                self.top_level.push(byte);
            }
        }
    }

    /// The start of the text, with each nested array and object emptied.
    pub fn top_level(&self) -> &[u8] {
        &self.top_level
    }

    /// The error says which limit the text is over.
    pub fn check(&self) -> Result<(), String> {
        if self.bytes > MAX_MESSAGE_BYTES {
            Err("the message is over the limit of 1 MiB".into())
        } else if self.deepest > MAX_DEPTH {
            Err(format!("the message is nested more than {MAX_DEPTH} deep"))
        } else if self.values > MAX_VALUES {
            Err(format!("the message has more than {MAX_VALUES} values"))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_top_level_is_kept_however_the_text_is_cut() {
        let text = br#"{"params": {"a": ["}\"]", {}]}, "list": [1, [2]], "id": "x \\"}"#;
        for length in 1..text.len() {
            let mut outline = Outline::default();
            text.chunks(length).for_each(|part| outline.read(part));
            assert_eq!(outline.top_level(), br#"{"params":{},"list":[],"id":"x \\"}"#);
        }
    }

    #[test]
    fn each_limit_is_named_and_punctuation_in_a_string_counts_for_none() {
        let check = |text: String| Outline::of(text.as_bytes()).check();
        assert!(check(" ".repeat(MAX_MESSAGE_BYTES + 1)).unwrap_err().contains("1 MiB"));
        assert!(check("[".repeat(MAX_DEPTH + 1)).unwrap_err().contains("deep"));
        assert!(check(format!("[{}0]", "0,".repeat(MAX_VALUES))).unwrap_err().contains("values"));
        assert_eq!(check(format!("\"{}\"", "[,".repeat(MAX_VALUES))), Ok(()));
    }
}
