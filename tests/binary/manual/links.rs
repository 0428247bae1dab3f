//! Every link within the repository leads to a file, and to a heading if it names one.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::page::Part;
use super::{pages, parts_of, root};

fn prose_of(page: &Path) -> Vec<String> {
    let prose = |part| if let Part::Prose(line) = part { Some(line) } else { None };
    parts_of(page).into_iter().filter_map(prose).collect()
}

/// The targets of a line's links and pictures, but not those on the web.
fn targets(line: &str) -> Vec<String> {
    let without_code: String = line.split('`').step_by(2).collect();
    let targets = without_code.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
    targets.filter(|target| !target.contains("://")).map(String::from).collect()
}

/// As GitHub makes it from a heading.
fn anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    Some(title.replace(|letter: char| !(letter.is_alphanumeric() || "-_".contains(letter)), ""))
}

fn follow(page: &Path, target: &str) -> Option<PathBuf> {
    let (file, heading) = target.split_once('#').unwrap_or((target, ""));
    let file = if file.is_empty() { page.into() } else { page.with_file_name(file) };
    let file = file.canonicalize().ok()?;
    let has_heading = || prose_of(&file).iter().any(|line| anchor(line).as_deref() == Some(heading));
    (heading.is_empty() || has_heading()).then_some(file)
}

#[test]
fn links_lead_somewhere_and_every_page_has_one() {
    let mut faults = Vec::new();
    let mut linked = BTreeSet::from([root().join("README.md").canonicalize().unwrap()]);
    for page in pages() {
        for target in prose_of(&page).iter().flat_map(|line| targets(line)) {
            match follow(&page, &target) {
                Some(file) => linked.extend((!target.starts_with('#')).then_some(file)),
                None => faults.push(format!("{}: {target} leads nowhere", page.display())),
            }
        }
    }
    let unlinked = pages().into_iter().filter(|page| !linked.contains(&page.canonicalize().unwrap()));
    faults.extend(unlinked.map(|page| format!("no page links to {}", page.display())));
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_link_to_a_missing_file_or_heading_leads_nowhere() {
    assert_eq!(targets("[`a`](a.md#b), `[c](d)`, ![e](f.png) and [g](https://example.org)"), ["a.md#b", "f.png"]);
    assert_eq!(anchor("## Is `gpu_lost` bad, or not?").unwrap(), "is-gpu_lost-bad-or-not");
    let readme = root().join("README.md");
    assert!(follow(&readme, "README.md#gpulore").is_some());
    assert_eq!(follow(&readme, "#no-such-heading").or(follow(&readme, "no-such-page.md")), None);
}
