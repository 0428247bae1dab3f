//! Where a text is going: a pipe, which gets it whole and plain, or a terminal of some width.

/// By default, for a pipe.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    pub(super) columns: Option<usize>,
    colour: bool,
}

/// Each adds to what the words say, and never stands in for them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Tone {
    Plain,
    Heading,
    Aside,
    Good,
    Warning,
    Bad,
}

impl Layout {
    pub fn terminal(columns: usize, colour: bool) -> Self {
        Self { columns: Some(columns.max(1)), colour }
    }

    pub(super) fn paint(self, tone: Tone, text: &str) -> String {
        let code = match tone {
            Tone::Plain => None,
            Tone::Heading => Some("1"),
            Tone::Aside => Some("2"),
            Tone::Good => Some("32"),
            Tone::Warning => Some("33"),
            Tone::Bad => Some("1;31"),
        };
        code.filter(|_| self.colour && !text.is_empty())
            .map_or(text.into(), |code| format!("\x1b[{code}m{text}\x1b[0m"))
    }

    /// One line of prose, broken between words. What follows a break is indented.
    pub(super) fn prose(self, tone: Tone, line: &str) -> String {
        let lines = self.columns.map_or_else(|| vec![line.into()], |columns| wrap(line, columns, "  "));
        lines.iter().map(|line| self.paint(tone, line) + "\n").collect()
    }
}

pub(super) fn wrap(text: &str, columns: usize, indent: &str) -> Vec<String> {
    // An id or a flag stays in one piece, so that it can be copied.
    let options = textwrap::Options::new(columns).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(text, options.subsequent_indent(indent)).into_iter().map(Into::into).collect()
}
