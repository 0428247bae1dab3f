//! The two words that are taken from a command line. The rest may hold secrets, and is never kept.

/// The kernel cuts a process's `comm` to this many bytes.
const COMM_BYTES: usize = 15;

/// Interpreters other than Python, with the endings of the files that they run.
const INTERPRETERS: [(&str, &[&str]); 9] = [
    ("node", &[".js", ".mjs", ".cjs", ".ts"]),
    ("julia", &[".jl"]),
    ("java", &[".jar"]),
    ("ruby", &[".rb"]),
    ("perl", &[".pl"]),
    ("luajit", &[".lua"]),
    ("lua", &[".lua"]),
    ("Rscript", &[".R", ".r"]),
    ("R", &[".R", ".r"]),
];

fn file_name(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or(path)
}

/// The program of a command line and, if that is an interpreter, its script.
pub(crate) fn program_and_script<'a>(words: &[&'a str]) -> Vec<&'a str> {
    let Some((program, arguments)) = words.split_first() else { return Vec::new() };
    let name = file_name(program);
    [name].into_iter().chain(script(name, arguments)).collect()
}

/// The program as it was called. `comm` alone will not do: it is cut short, and PyTorch renames it.
pub(super) fn name<'a>(argv0: &'a str, comm: &'a str, exe: Option<&'a str>) -> &'a str {
    let exe = exe.map(|path| file_name(path.strip_suffix(" (deleted)").unwrap_or(path)));
    let called = file_name(argv0);
    // A title that a program set for itself can be its whole command line.
    if !called.is_empty() && (!argv0.contains(' ') || exe == Some(called) || called == comm) {
        return called;
    }
    exe.filter(|exe| comm.len() == COMM_BYTES && exe.starts_with(comm)).unwrap_or(comm)
}

/// The file or module that an interpreter runs.
pub(super) fn script<'a>(name: &str, arguments: &[&'a str]) -> Option<&'a str> {
    let family = name.split(|c: char| c.is_ascii_digit()).next()?;
    let found = if matches!(family, "python" | "pypy") {
        python_script(arguments)?
    } else {
        let endings = INTERPRETERS.iter().find(|known| known.0 == family)?.1;
        // Only the first word that is no option can be the script; later ones are its arguments.
        let first = arguments.iter().take_while(|word| !matches!(**word, "-e" | "-E" | "-p" | "--eval"));
        let mut first =
            first.filter_map(|word| word.strip_prefix("--file=").or((!word.starts_with('-')).then_some(word)));
        first.next().filter(|word| endings.iter().any(|ending| word.ends_with(ending)))?
    };
    Some(file_name(found)).filter(|found| !found.is_empty())
}

fn python_script<'a>(arguments: &[&'a str]) -> Option<&'a str> {
    let mut words = arguments.iter().copied();
    while let Some(word) = words.next() {
        let options = match word {
            "-" => return None,
            "--" => return words.next(),
            "--check-hash-based-pycs" => "W",
            _ if word.starts_with("--") => "",
            _ if word.starts_with('-') => word,
            _ => return Some(word),
        };
        // The first option that takes a value ends a group such as `-um`.
        if let Some(position) = options.find(['c', 'm', 'W', 'X']) {
            let value = Some(&options[position + 1..]).filter(|rest| !rest.is_empty()).or_else(|| words.next());
            match &options[position..=position] {
                "c" => return None,
                "m" => return value,
                _ => {}
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn script_of(command: &str) -> Option<&str> {
        let words: Vec<&str> = command.split(' ').collect();
        script(words[0], &words[1..])
    }

    #[test]
    fn the_script_is_found_behind_an_interpreters_options() {
        let cases = [
            ("python3.12 -u -W ignore -Xdev /srv/train.py --key secret", "train.py"),
            ("python -um vllm.entrypoints.api_server --token secret", "vllm.entrypoints.api_server"),
            ("python -mtorch.distributed.run", "torch.distributed.run"),
            ("python3 /venv/bin/torchrun job.py", "torchrun"),
            ("java -Xmx8g -jar /opt/app.jar", "app.jar"),
            ("R --no-echo --file=/home/fit.R", "fit.R"),
        ];
        for (command, expected) in cases {
            assert_eq!(script_of(command), Some(expected));
        }
    }

    #[test]
    fn code_and_arguments_are_never_taken_for_a_script() {
        for command in
            ["python -c secret", "python -Bcsecret x.py", "python - secret", "node -e a.js", "gmx secret.py", "python"]
        {
            assert_eq!(script_of(command), None, "{command}");
        }
    }

    #[test]
    fn a_rewritten_title_does_not_leak_into_the_name() {
        assert_eq!(name("server --key /run/secret", "server", None), "server");
        assert_eq!(name("/usr/bin/python3", "pt_main_thread", Some("/usr/bin/python3.12")), "python3");
        assert_eq!(name("/opt/My Tools/render", "render", None), "render");
        assert_eq!(name("", "a-very-long-nam", Some("/bin/a-very-long-name (deleted)")), "a-very-long-name");
    }
}
