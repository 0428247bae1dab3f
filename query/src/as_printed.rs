//! Filters that are copied from gpulore's own tables: `pod search/embedder-0`, `slurm:63680`, `python tr…`.

use gpulore_model::{Label, Matching, ProcessFilter};

/// Ends a name that a narrow terminal has cut.
const CUT: char = '…';

pub(crate) fn filter(mut filter: ProcessFilter) -> ProcessFilter {
    let without = |prefixes: [&str; 2], text: String| {
        prefixes.iter().find_map(|prefix| text.strip_prefix(prefix)).unwrap_or(&text).to_owned()
    };
    filter.name = filter.name.as_deref().map(program);
    filter.slurm_job = filter.slurm_job.map(|job| without(["job ", "slurm:"], job));
    if filter.label.is_none() {
        let task = filter.slurm_job.take_if(|job| job.contains('_'));
        filter.label = task.map(|task| (Label::SlurmArrayTask, Matching::Whole, task));
    }
    if let Some(pod) = filter.pod.take().map(|pod| without(["pod ", "pod:"], pod)) {
        let (namespace, name) =
            pod.split_once('/').map_or((None, pod.as_str()), |(namespace, name)| (Some(namespace), name));
        match label(Label::Pod, name) {
            start @ (_, Matching::Prefix, _) if filter.label.is_none() => filter.label = Some(start),
            _ => filter.pod = Some(name.into()),
        }
        filter.label = filter.label.or(namespace.map(|namespace| label(Label::Namespace, namespace)));
    }
    filter
}

/// The condition that a label is `text`, or begins with it where that was cut.
pub(crate) fn label(label: Label, text: &str) -> (Label, Matching, String) {
    text.strip_suffix(CUT)
        .map_or((label, Matching::Whole, text.into()), |start| (label, Matching::Prefix, start.into()))
}

/// The part to look for. An interpreter and its script are printed as one, and stored apart.
pub(crate) fn program(text: &str) -> String {
    let text = text.trim_end_matches(CUT).trim_end();
    // Some programs have a space in their own name.
    let is_a_pair = |(program, script): &(&str, &str)| program.starts_with("python") || script.contains('.');
    let script = text.split_once(' ').filter(is_a_pair).map(|(_, script)| script);
    script.unwrap_or(text).into()
}
