//! Other people's text: process, pod, host and GPU names, and whatever a caller sends.

pub mod json;

use std::io::Read;
use std::path::Path;

/// The most characters of a name that are kept.
pub const MAX_NAME_CHARS: usize = 128;

/// A name cut to [`MAX_NAME_CHARS`], for storing.
pub fn bounded(name: &str) -> String {
    name.chars().take(MAX_NAME_CHARS).collect()
}

/// Text that cannot move a terminal's cursor, break a log's line or reorder what is around it.
pub fn inert(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_inert(c) { safe.push(c) } else { safe.extend(c.escape_default()) }
    }
    safe
}

pub fn is_inert(c: char) -> bool {
    !c.is_control() && !matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A file of tokens or certificates, as any editor saves it. The error names the file.
pub fn read_small_file(path: &Path) -> Result<String, String> {
    const MAX_BYTES: usize = 1 << 20;
    let decoded = |file| encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
    let mut bytes = Vec::new();
    match std::fs::File::open(path).and_then(|file| decoded(file).take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)) {
        Ok(length) if length > MAX_BYTES => Err(format!("{} is over the limit of 1 MiB", path.display())),
        // A stray byte spoils its own line, and no other.
        Ok(_) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    }
}

/// A caller's text, short, inert and in quotes, for an error message.
pub fn quoted(text: &str) -> String {
    let cut = if text.chars().nth(MAX_NAME_CHARS).is_some() { "…" } else { "" };
    format!("\"{}{cut}\"", inert(&bounded(text)))
}

/// The innermost cause of an error, which is the one that says something.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let innermost = std::iter::successors(Some(error), |error| error.source()).last();
    inert(&innermost.map(ToString::to_string).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_and_direction_characters_are_spelt_out() {
        assert_eq!(inert("a\x1b[2J\n\u{202e}é"), "a\\u{1b}[2J\\n\\u{202e}é");
    }

    #[test]
    fn a_long_argument_is_not_echoed_whole() {
        assert_eq!(quoted(&"é".repeat(10_000)).chars().count(), MAX_NAME_CHARS + 3);
    }
}
