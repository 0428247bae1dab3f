//! Keeps the manual true: its commands are run, and its links are followed. CONTRIBUTING.md says how to write a page.

mod links;
mod messages;
mod page;
mod shell;

use std::path::{Path, PathBuf};
use std::{env, fs};

use parking_lot::Mutex;

use page::{Part, parse};
use shell::Shell;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn pages() -> Vec<PathBuf> {
    let folders = ["", "docs/guide", "docs/reference", "docs/internals"];
    let files = folders.iter().flat_map(|folder| files_in(&root().join(folder)));
    files.filter(|file| file.extension().is_some_and(|extension| extension == "md")).collect()
}

fn parts_of(page: &Path) -> Vec<Part> {
    parse(&fs::read_to_string(page).unwrap()).unwrap_or_else(|why| panic!("{}: {why}", page.display()))
}

fn text_of(parts: &[Part]) -> String {
    parts.iter().map(Part::to_string).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Suite {
    First,
    Second,
}

/// The output without its numbers, and without the padding that depends on them.
fn wording(output: &str) -> Vec<String> {
    let word = |word: &str| word.replace(|letter: char| letter.is_ascii_digit() || letter == '.', "");
    output.split_whitespace().map(word).collect()
}

/// Its last line, if that says that the command failed.
fn failure(output: &str) -> Option<&str> {
    output.lines().last().filter(|line| line.starts_with(shell::FAILED))
}

/// Describes each command that prints something else than the page shows. `rewrite` puts that into `parts` instead,
/// unless the command has begun to fail: a broken example is never taken for a new output.
fn run_page(parts: &mut [Part], suite: Suite, shell: &mut Shell, rewrite: bool) -> Vec<String> {
    let mut differences = Vec::new();
    for part in parts {
        match part {
            Part::SecondSuite if suite == Suite::First => break,
            Part::Setup(command) => shell.set_up(command),
            Part::Example { command, output, varies } => {
                let printed = shell.show(command);
                let ends_alike = failure(&printed) == failure(output);
                if printed == *output || (*varies && ends_alike && wording(&printed) == wording(output)) {
                    continue;
                }
                if rewrite && (ends_alike || failure(&printed).is_none()) {
                    *output = printed;
                } else {
                    differences.push(format!("$ {command}\n--- the page has\n{output}--- it prints\n{printed}"));
                }
            }
            _ => {}
        }
    }
    differences
}

fn check_examples(suite: Suite) {
    // Both suites may rewrite one page.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let only = env::var_os("MANUAL_PAGE");
    let mut pages = pages();
    pages.retain(|page| only.is_none() || page.file_stem() == only.as_deref());
    assert!(!pages.is_empty(), "MANUAL_PAGE is a page's file name, without .md");

    let demo = shell::demo_store();
    let mut stale = String::new();
    for page in pages {
        let mut parts = parts_of(&page);
        if suite == Suite::Second && !parts.contains(&Part::SecondSuite) {
            continue;
        }
        eprintln!("running {}", page.display());
        let before = text_of(&parts);
        let differences = run_page(&mut parts, suite, &mut Shell::new(&demo), env::var_os("UPDATE_DOCS").is_some());
        stale.extend(differences.iter().map(|difference| format!("\n{}\n{difference}", page.display())));
        if text_of(&parts) != before {
            fs::write(&page, text_of(&parts)).unwrap();
        }
    }
    assert!(stale.is_empty(), "{stale}\nUPDATE_DOCS=1 rewrites the pages, but an `[exit status N]` is added by hand.");
}

#[test]
fn commands_print_what_the_pages_show() {
    check_examples(Suite::First);
}

#[test]
#[ignore = "needs the second suite's backends; .ci/run runs it"]
fn commands_that_ask_a_backend_print_what_the_pages_show() {
    check_examples(Suite::Second);
}

#[test]
fn commands_without_output_have_flags_that_exist() {
    let mut shell = Shell::new(&[]);
    for page in pages() {
        for part in parts_of(&page) {
            let Part::Recipe(line) = part else { continue };
            for call in page::calls_in(&line) {
                // The parser reads all that comes before --help, and then nothing is run.
                let printed = shell.show(&format!("{call} --help >/dev/null"));
                assert_eq!(printed, "", "{}: {line}", page.display());
            }
        }
    }
}

#[test]
fn a_page_that_shows_something_else_is_caught_and_mended() {
    let page = |outputs: [&str; 3]| {
        let [first, second, third] = outputs;
        format!(
            "<!-- setup: export WHO=you -->\n```console\n$ echo $WHO; exit 3\n{first}```\n\
             <!-- varies -->\n```console\n$ echo took 12.5 s\n{second}$ echo 4 GPUs\n{third}```\n"
        )
    };
    let run = |outputs, rewrite| {
        let mut parts = parse(&page(outputs)).unwrap();
        (run_page(&mut parts, Suite::First, &mut Shell::new(&[]), rewrite).len(), text_of(&parts))
    };
    let stale = ["me\n[exit status 3]\n", "took  7 s\n", "4 jobs\n"];
    assert_eq!(run(stale, false), (2, page(stale)));
    assert_eq!(run(stale, true), (0, page(["you\n[exit status 3]\n", "took  7 s\n", "4 GPUs\n"])));
    let broken = ["you\n", "took  7 s\n", "4 GPUs\n"];
    assert_eq!(run(broken, true), (1, page(broken)));

    let printed = Shell::new(&[]).show("gpulore peak --widow 1h --help");
    assert!(printed.contains("--widow") && printed.ends_with("[exit status 2]\n"), "{printed}");
}
