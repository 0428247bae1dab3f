//! The file of targets: `KIND URL` on each line.
//!
//! A URL is a secret, so no message here repeats any part of a line. A target is named by its kind and line instead.

use std::fmt;
use std::path::Path;

use gpulore_model::text::read_small_file;
use strum::{Display, EnumString};
use url::Url;

const MOST_TARGETS: usize = 32;
const MOST_NAMED_LINES: usize = 10;
const KINDS: &str = "alertmanager, slack, ntfy or webhook";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub(crate) enum Kind {
    Alertmanager,
    Slack,
    Ntfy,
    Webhook,
}

#[derive(Clone)]
pub struct Target {
    pub(crate) kind: Kind,
    pub(crate) line: usize,
    /// Where requests go.
    pub(crate) url: Url,
    /// ntfy takes it in the body.
    pub(crate) topic: Option<String>,
}

impl Target {
    fn parse(line: usize, words: &[&str]) -> Result<Self, String> {
        let &[kind, url] = words else { return Err(format!("write a kind ({KINDS}), a space and one URL")) };
        let kind: Kind = kind.trim_end_matches(':').parse().map_err(|_| format!("the first word must be {KINDS}"))?;
        let mut url = web_address(url.trim_matches(['"', '\'', '<', '>']))?;
        let path = url.path().trim_end_matches('/').to_owned();
        let mut topic = None;
        match kind {
            Kind::Alertmanager => {
                let prefix = path.trim_end_matches("/alerts").trim_end_matches("/api/v2").trim_end_matches("/api/v1");
                url.set_path(&format!("{prefix}/api/v2/alerts"));
            }
            Kind::Ntfy => {
                let (root, name) = path.rsplit_once('/').ok_or("an ntfy URL ends with its topic")?;
                url.set_path(&format!("{root}/"));
                topic = Some(name.to_owned());
            }
            Kind::Slack | Kind::Webhook => {}
        }
        Ok(Self { kind, line, url, topic })
    }

    /// The same wherever its line stands, and too short to give the URL away. A new password keeps it.
    pub(crate) fn id(&self) -> String {
        let origin = self.url.origin().ascii_serialization();
        let query = self.url.query().filter(|_| self.kind == Kind::Webhook);
        let place = [&origin, self.url.path(), query.unwrap_or_default(), self.topic.as_deref().unwrap_or_default()];
        format!("{}.{:08x}", self.kind, crc32fast::hash(place.join(" ").as_bytes()))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} on line {}", self.kind, self.line)
    }
}

#[non_exhaustive]
pub struct TargetFile {
    /// One that is listed twice is here once.
    pub targets: Vec<Target>,
    /// Names the bad lines by their numbers, or says that there is no target.
    pub problem: Option<String>,
}

impl TargetFile {
    pub fn read(path: &Path) -> Result<Self, String> {
        // The likeliest slip is to give the URL itself, which an error about a missing file would repeat.
        if path.to_string_lossy().contains("://") {
            return Err("give the path of a file that has `KIND URL` on each line, not a URL".into());
        }
        let mut file = Self::parse(&read_small_file(path)?);
        file.problem = file.problem.map(|problem| format!("{}: {problem}", path.display()));
        Ok(file)
    }

    pub(crate) fn parse(text: &str) -> Self {
        let mut targets: Vec<Target> = Vec::new();
        let mut problems = Vec::new();
        for (number, line) in (1..).zip(text.lines()) {
            let words: Vec<&str> = line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
            if words.is_empty() {
                continue;
            }
            match Target::parse(number, &words) {
                Ok(target) if targets.iter().any(|known| known.id() == target.id()) => {}
                Ok(target) if targets.len() < MOST_TARGETS => targets.push(target),
                Ok(_) => problems.push(format!("line {number}: the limit is {MOST_TARGETS} targets")),
                Err(why) => problems.push(format!("line {number}: {why}")),
            }
        }
        if problems.len() > MOST_NAMED_LINES {
            let more = problems.split_off(MOST_NAMED_LINES).len();
            problems.push(format!("and {more} more lines"));
        }
        if problems.is_empty() && targets.is_empty() {
            problems.push(format!("it names no target; write a kind ({KINDS}) and a URL on each line"));
        }
        Self { targets, problem: (!problems.is_empty()).then(|| problems.join("; ")) }
    }
}

/// The address of the page, as those who are told can reach it.
pub fn parse_public_url(text: &str) -> Result<Url, String> {
    let url = web_address(text)?;
    let has_credentials = !url.username().is_empty() || url.password().is_some();
    if has_credentials { Err("it is sent to every target, so it may hold no password".into()) } else { Ok(url) }
}

fn web_address(text: &str) -> Result<Url, String> {
    const MOST_BYTES: usize = 2000;
    if text.len() > MOST_BYTES {
        return Err(format!("the URL is over the limit of {MOST_BYTES} bytes"));
    }
    match Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        Ok(_) | Err(url::ParseError::RelativeUrlWithoutBase) => {
            Err("the URL must begin with http:// or https://".into())
        }
        Err(why) => Err(format!("the URL is not valid: {why}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_people_type_it() {
        let text = "# On call\r\n\r\n Slack:\t\"https://chat.example/a/b\"  # lab\r\nslack https://chat.example/a/b\r\n\
            alertmanager http://am:9093/api/v2/alerts/\nALERTMANAGER http://am:9093/x/\nntfy https://n.example/gpus?auth=k";
        let file = TargetFile::parse(text);
        assert_eq!(file.problem, None);
        let found: Vec<_> = file.targets.iter().map(|it| (it.line, it.url.as_str(), it.topic.as_deref())).collect();
        let expected = [
            (3, "https://chat.example/a/b", None),
            (5, "http://am:9093/api/v2/alerts", None),
            (6, "http://am:9093/x/api/v2/alerts", None),
            (7, "https://n.example/?auth=k", Some("gpus")),
        ];
        assert_eq!(found, expected);
    }

    #[test]
    fn a_bad_line_is_named_by_its_number_alone_and_the_others_are_kept() {
        let bad =
            ["https://a/hush", "https://a/hush slack", "slack a/hush", "slack http://a:hush", "ntfy http://hush/"];
        for line in bad {
            let file = TargetFile::parse(&format!("webhook http://a/b\n{line}"));
            let problem = file.problem.unwrap();
            assert!(problem.starts_with("line 2: ") && !problem.contains("hush"), "{problem}");
            assert_eq!(file.targets.len(), 1);
        }
        assert!(TargetFile::parse("# nothing\n").problem.unwrap().contains("no target"));
    }

    #[test]
    fn a_long_file_gives_a_short_message() {
        let file = TargetFile::parse(&(0..5000).map(|n| format!("webhook http://a/{n}\n")).collect::<String>());
        assert_eq!(file.targets.len(), MOST_TARGETS);
        assert!(file.problem.unwrap().ends_with("line 42: the limit is 32 targets; and 4958 more lines"));
    }
}
