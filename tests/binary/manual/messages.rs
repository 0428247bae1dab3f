//! The messages that the troubleshooting page quotes are ones that the code has.

use std::fs;
use std::path::Path;

use super::{files_in, root};

fn sources_in(folder: &Path) -> String {
    let read =
        |path: &Path| if path.is_dir() { sources_in(path) } else { fs::read_to_string(path).unwrap_or_default() };
    files_in(folder).iter().map(|path| read(path)).collect()
}

#[test]
fn troubleshooting_quotes_real_messages() {
    let crates = files_in(root()).into_iter().chain([root().into()]);
    let sources: String = crates.map(|folder| sources_in(&folder.join("src"))).collect();
    let page = fs::read_to_string(root().join("docs/guide/troubleshooting.md")).unwrap();
    let messages: Vec<_> = page.lines().filter_map(|row| Some(row.strip_prefix("| `")?.split_once("` |")?.0)).collect();
    assert!(!messages.is_empty());
    for part in messages.iter().flat_map(|message| message.split(" … ")) {
        assert!(sources.contains(part), "no message says {part:?}");
    }
}
