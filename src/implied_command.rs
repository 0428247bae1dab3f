//! gpu-mcp-server's command line, so that a client set up for it works by changing the program's name.

use std::ffi::OsString;

use clap::Command;

/// Reads gpu-mcp-server's command line, which has no command, as `mcp` or `serve`.
pub fn with_implied_command(
    mut words: Vec<OsString>,
    is_interactive: bool,
    command: &Command,
) -> Result<Vec<OsString>, String> {
    let is_ours = |word: &OsString| {
        ["-h", "--help", "-v", "-V", "--version"].iter().any(|flag| word == flag)
            || !word.as_encoded_bytes().starts_with(b"-")
    };
    let names_a_command = |pair: &[OsString]| pair[0] != "--tools" && command.find_subcommand(&pair[1]).is_some();
    if words.is_empty() || words.get(1).is_some_and(is_ours) || words.windows(2).any(names_a_command) {
        return Ok(words);
    }
    let (transport, port) = (take_flag(&mut words, "transport"), take_flag(&mut words, "port"));
    let implied = match transport.as_deref() {
        None if is_interactive => return Ok(words),
        None | Some("stdio") => vec!["mcp".into()],
        Some("http") => {
            let port =
                port.map_or(Ok(8080), |port| port.parse::<u16>()).map_err(|_| "--port takes a number up to 65535")?;
            vec!["serve".into(), format!("--listen=127.0.0.1:{port}").into()]
        }
        Some(other) => return Err(format!("--transport is stdio or http, not {}", gpulore_model::text::quoted(other))),
    };
    words.splice(1..1, implied);
    Ok(words)
}

/// Removes `-name value`, `--name value` or their forms with `=`, and gives the value.
fn take_flag(words: &mut Vec<OsString>, name: &str) -> Option<String> {
    let rest_of = |word: &OsString| {
        let rest = word.to_str()?.strip_prefix('-')?.trim_start_matches('-').strip_prefix(name)?;
        (rest.is_empty() || rest.starts_with('=')).then(|| rest.to_owned())
    };
    let (place, rest) = words.iter().enumerate().skip(1).find_map(|(place, word)| Some((place, rest_of(word)?)))?;
    words.remove(place);
    let next = || if place < words.len() { words.remove(place).to_string_lossy().into_owned() } else { String::new() };
    Some(rest.strip_prefix('=').map_or_else(next, Into::into))
}
