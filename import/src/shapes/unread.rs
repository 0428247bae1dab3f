//! Files that are not read, each named as what it is.

use crate::text::Text;

const REMEDY: &str = "Log with nvidia-smi --query-gpu=timestamp,index,utilization.gpu,memory.used --format=csv -l 1";
const UNPACK: &str = "Unpack it, or compress it with gzip or zstd";

/// By how the file begins, whatever it holds further down.
pub fn by_signature(text: &Text) -> Option<String> {
    let mut lines = text.head().map(|line| line.text.trim()).filter(|line| !line.is_empty());
    let first = lines.next()?;
    let (what, remedy) = if first.starts_with("<?xml") || first.starts_with("<nvidia_smi_log") {
        ("XML, as from nvidia-smi -q -x", REMEDY)
    } else if first.starts_with("PK\x03\x04") {
        ("a zip archive or a spreadsheet's own file", "Unpack it, or save it as CSV")
    } else if first.starts_with("BZh") && first.contains("1AY&SY") {
        ("compressed with bzip2", UNPACK)
    } else if first.starts_with("\u{fffd}7zXZ") {
        ("compressed with xz", UNPACK)
    } else if [first].into_iter().chain(lines.take(5)).any(|line| line.contains("NVIDIA bug report log file")) {
        ("a report of nvidia-bug-report.sh", REMEDY)
    } else {
        return None;
    };
    Some(format!("it is {what}, which is not read. {remedy}"))
}

/// For a file in which no shape has found a row.
pub fn by_content(text: &Text) -> Option<String> {
    const MARKS: [(&str, &str); 5] = [
        ("=NVSMI LOG=", "a report of nvidia-smi -q"),
        ("<nvidia_smi_log>", "XML, as from nvidia-smi -q -x"),
        ("GR3D_FREQ", "a tegrastats log"),
        ("ROCm System Management", "a rocm-smi log"),
        ("#Entity", "a dcgmi dmon log"),
    ];
    let what = text.head().take(1000).find_map(|line| {
        let marked = MARKS.iter().find(|(mark, _)| line.text.contains(mark)).map(|(_, what)| *what);
        marked.or((line.number <= 2 && line.text.trim_start_matches(['[', ' ']).starts_with('{')).then_some("JSON"))
    })?;
    Some(format!("it is {what}, which is not read. {REMEDY}"))
}
