//! What each XID, the driver's number for an error, means and asks for.
//!
//! One table follows the immediate actions of NVIDIA's XID catalogue. A few numbers cover both harmless and fatal
//! errors, and the kernel's line says which. NVML's events carry the number alone.

use crate::Action::{Inspect, Reboot, ResetGpu, RestartJob, Watch};
use crate::Cause::{Application, Hardware, Unknown};
use crate::{Action, Cause, Event, EventKind, Severity, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explanation {
    /// `Application`, `Hardware` or `Unknown`. It follows from the number alone, whatever the line says.
    pub cause: Cause,
    pub severity: Severity,
    pub action: Action,
    /// What happened, as a clause that names no process.
    pub meaning: &'static str,
}

/// `line` is the kernel's text after the number, where there is one.
pub fn explain(code: u32, line: Option<&str>) -> Explanation {
    let (cause, usual_action, usual_meaning) = by_number(code);
    let (action, meaning) = line.and_then(|line| by_line(code, line)).unwrap_or((usual_action, usual_meaning));
    let severity = match action {
        Action::None => Severity::Info,
        // A board without its power cable runs nothing, though no reset helps.
        _ if action.needs_a_drain() || code == 54 => Severity::Critical,
        _ => Severity::Warning,
    };
    Explanation { cause, severity, action, meaning }
}

/// The event for one XID, as yet without its process.
pub fn event(at: Timestamp, code: u32, line: Option<&str>) -> Event {
    // NVML's number for an XID that it cannot tell. Higher ones count as this, which bounds the kinds of events.
    let code = code.min(999);
    let Explanation { cause, severity, action, meaning } = explain(code, line);
    let event = Event::new(at, EventKind::Xid, severity, format!("XID {code}: {meaning}."));
    Event { xid: Some(code), action: Some(action), ..event.caused_by(cause) }
}

/// Whether the process in the kernel's line had a part in the error. A firmware timeout names whoever happened to be
/// calling the driver, which is often a monitor.
pub fn names_its_process(code: u32) -> bool {
    code != 119
}

/// What a recovery action of the driver asks for, by the number that XID 154 and NVML give it.
pub fn recovery_action(number: u32) -> (Action, &'static str) {
    match number {
        0 => (Action::None, "the driver no longer asks for any recovery"),
        1 => (ResetGpu, "the driver asks for a reset of the GPU"),
        2 => (Reboot, "the driver asks for a reboot of the machine"),
        3 => (ResetGpu, "the driver asks that all traffic between GPUs be stopped, and may then ask for a reset"),
        4 => (ResetGpu, "the driver asks that the GPU be drained of jobs, and then reset"),
        5 => (Inspect, "the driver asks that the IMEX domain, which shares memory between machines, be recovered"),
        _ => (Inspect, "the driver asks for a recovery that gpulore does not know; nvidia-smi -q names it"),
    }
}

fn by_number(code: u32) -> (Cause, Action, &'static str) {
    const NOTHING: Action = Action::None;
    match code {
        8 => (Application, RestartJob, "a job kept the GPU busy past the watchdog's limit and was stopped"),
        11 | 25 | 69 => (Application, RestartJob, "a job sent the GPU a command that it could not run"),
        13 => (Application, RestartJob, "a kernel raised an exception, such as an index out of range"),
        31 => (Application, RestartJob, "a job touched GPU memory that was not its own; usually a bug in that job"),
        32 => (Hardware, RestartJob, "a job's commands reached the GPU corrupted; repeats point to the PCIe link"),
        37 | 38 => (Unknown, NOTHING, "the GPU's firmware reported an error that needs no action"),
        39..=41 | 70..=72 | 75..=77 | 85 | 126..=135 => (Application, RestartJob, "a job's memory copy failed"),
        43 => (Application, NOTHING, "a job was stopped after a fault of its own; the GPU is unharmed"),
        44 | 66 | 67 => (Unknown, NOTHING, "the GPU reported an error while switching between jobs, and went on"),
        45 => (Application, NOTHING, "the driver cleaned up after a job that was killed, or after an earlier error"),
        46 => (Hardware, ResetGpu, "the GPU stopped working on its queue"),
        48 | 171 | 172 => (Hardware, ResetGpu, "memory had an error that ECC could not correct"),
        54 => (Hardware, Inspect, "the board's extra power cable is not connected"),
        56 => (Hardware, Watch, "the display engine had an error"),
        57 | 58 => (Hardware, Watch, "the memory interface reported an error"),
        60 => (Application, RestartJob, "the GPU's security engine failed on a job's work"),
        61 => (Hardware, Watch, "one of the GPU's controllers reported a warning"),
        62 | 169 => (Hardware, ResetGpu, "one of the GPU's controllers has halted"),
        63 | 160 => (Hardware, NOTHING, "a failing part of memory will be replaced at the next reset"),
        64 => (Hardware, ResetGpu, "the replacement of a failing part of memory could not be recorded"),
        65 | 68 | 82..=84 | 86 | 88 | 89 | 96..=105 | 139 => {
            (Application, RestartJob, "a video or image engine failed on a job's stream")
        }
        74 => (Hardware, ResetGpu, "an NVLink failed; have the link checked if it fails again"),
        78 => (Unknown, Inspect, "a virtual GPU could not start; the host's and the guest's drivers may not match"),
        79 => (Hardware, Reboot, "the GPU has fallen off the PCIe bus; check its power and seating"),
        80 => (Hardware, RestartJob, "a job's data reached the GPU with a wrong checksum"),
        92 => (Hardware, NOTHING, "ECC is correcting memory errors at a high rate"),
        93 => (Hardware, NOTHING, "the GPU's settings memory is being written more often than it should be"),
        94 => (Hardware, RestartJob, "a memory error hit one job and was contained"),
        95 => (Hardware, ResetGpu, "a memory error was not contained, so every job is suspect"),
        106 | 107 => (Unknown, NOTHING, "the machine's management controller sent a test message"),
        109 => (Hardware, ResetGpu, "a switch between jobs timed out"),
        110 => (Hardware, ResetGpu, "the GPU raised a security fault"),
        119 => (Hardware, ResetGpu, "the GPU's firmware did not answer the driver in time"),
        120 => (Hardware, ResetGpu, "the GPU's firmware crashed"),
        121 => (Hardware, NOTHING, "the link between CPU and GPU corrected errors"),
        136 => (Hardware, ResetGpu, "an NVLink could not be brought up"),
        137 => (Application, NOTHING, "a job reached over NVLink for memory that it may not use"),
        140 => (Hardware, ResetGpu, "a memory error got past the driver's recovery"),
        141 => (Application, NOTHING, "CUDA's fast path reported an error that needs no action"),
        142 => (Hardware, Inspect, "a video encoder failed; ask the vendor"),
        143 => (Hardware, ResetGpu, "the GPU failed to start"),
        144..=150 => (Hardware, Watch, "an NVLink reported an error; the kernel log says whether it was fatal"),
        151 => (Hardware, Reboot, "the keys of a confidential virtual machine could not be renewed"),
        152 | 153 => (Unknown, NOTHING, "the deep learning accelerator reported an error that needs no action"),
        154 => (Hardware, Watch, "the driver changed its advice on recovery; the kernel log names the action"),
        155 => (Hardware, ResetGpu, "an NVLink was taken down by software"),
        156 => (Hardware, ResetGpu, "a failing part of the GPU was marked for replacement"),
        157 | 161 => (Hardware, NOTHING, "a failing part of the GPU has no spare, so the GPU goes on without it"),
        158 | 167 => (Hardware, ResetGpu, "the GPU had a timeout that it cannot recover from"),
        159 => (Hardware, Watch, "the link between CPU and GPU had an error; a reset is needed only if jobs fail"),
        162 | 163 => (Hardware, NOTHING, "the GPU's power smoothing was switched on or off"),
        164 | 165 => (Hardware, Watch, "the circuit that smooths the GPU's power is wearing out"),
        166 | 170 => (Unknown, Watch, "an encrypted NVLink reported an error"),
        168 => (Hardware, Watch, "the GPU has less memory than it should, after errors in a protected region"),
        173 | 175 => (Hardware, ResetGpu, "the GPU had an error that it cannot recover from"),
        _ => (Unknown, Watch, "the driver reported an error that gpulore does not know; see NVIDIA's XID catalogue"),
    }
}

/// A process's name comes before the driver's own words and may imitate them, so the last match counts.
fn by_line(code: u32, line: &str) -> Option<(Action, &'static str)> {
    match code {
        74 if has_only_harmless_bits(line)? => Some((Action::None, "an NVLink reported an error that can be ignored")),
        144..=150 => Some(match is_fatal(line)? {
            true => (ResetGpu, "an NVLink had a fatal error; have the link checked if it fails again"),
            false => (Action::None, "an NVLink had an error that was not fatal"),
        }),
        // A reset that can wait shows in the driver's recovery action when it is due.
        94 if flag(line, " RST: ")? => Some((ResetGpu, "a memory error hit one job, and the driver asks for a reset")),
        95 if !flag(line, " RST: ")? && flag(line, " D-RST: ") != Some(true) => {
            Some((RestartJob, "a memory error was not contained, but the driver says that no reset is needed"))
        }
        154 => {
            let (_, new_action) = line.rsplit_once(" to 0x")?;
            let digits = new_action.split(|c: char| !c.is_ascii_hexdigit()).next()?;
            Some(recovery_action(u32::from_str_radix(digits, 16).ok()?))
        }
        _ => None,
    }
}

/// `NVLink: fatal error detected on link 4(0x40000001, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)`. NVIDIA's catalogue says to
/// ignore bits 0, 23 and 30 of the first register.
fn has_only_harmless_bits(line: &str) -> Option<bool> {
    const HARMLESS: u32 = 1 | 1 << 23 | 1 << 30;
    let registers = line.rsplit_once('(')?.1.split_once(')')?.0.split(',');
    let bits = registers.map(|hex| u32::from_str_radix(hex.trim().strip_prefix("0x")?, 16).ok());
    let bits = bits.collect::<Option<Vec<u32>>>()?;
    let (first, rest) = bits.split_first()?;
    Some(*first != 0 && first & !HARMLESS == 0 && rest.iter().all(|bits| *bits == 0))
}

/// `RLW_RXPIPE Nonfatal XC0 i0 Link 03`
fn is_fatal(line: &str) -> Option<bool> {
    line.rsplit([' ', ',']).find_map(|word| match word.to_ascii_lowercase().as_str() {
        "fatal" => Some(true),
        "nonfatal" | "non-fatal" => Some(false),
        _ => None,
    })
}

/// `RST: No, D-RST: Yes`. The first asks for a reset now, the second for one once the jobs have ended.
fn flag(line: &str, name: &str) -> Option<bool> {
    line.rsplit_once(name).map(|(_, value)| value.starts_with("Yes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbers(list: &str) -> impl Iterator<Item = u32> {
        list.split(' ').flat_map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            first.parse().unwrap()..=last.parse().unwrap()
        })
    }

    #[test]
    fn each_number_asks_for_what_the_catalogue_says() {
        let catalogue = [
            (RestartJob, "8 11 13 25 31 32 39-41 60 68-72 75-77 80 82-86 88 89 94 96-105 126-135 139"),
            (Action::None, "37 38 43-45 63 66 67 92 93 106 107 121 137 141 152 153 157 160-163"),
            (ResetGpu, "46 48 62 64 74 95 109 110 119 120 136 140 143 155 156 158 167 169 171-173 175"),
            (Reboot, "79 151"),
            (Inspect, "54 78 142"),
            (Watch, "57 58 144-150 154 159 999"),
        ];
        for (action, list) in catalogue {
            for code in numbers(list) {
                let explanation = explain(code, None);
                assert_eq!(explanation.action, action, "XID {code}");
                assert_eq!(explanation.severity == Severity::Critical, action.needs_a_drain() || code == 54);
            }
        }
    }

    #[test]
    fn the_line_decides_both_ways() {
        let cases = [
            (145, " RLW_RXPIPE Nonfatal XC0 i0 Link 03 (0x00000001 0x00000008)", Action::None),
            (149, " NETIR_INT  Fatal   XC0 i0 Link -1", ResetGpu),
            (145, " pid=7, name=a Fatal b, RLW_RXPIPE Nonfatal XC0", Action::None),
            (145, " a new wording", Watch),
            (74, " NVLink: fatal error detected on link 4(0x0, 0x0, 0x10000)", ResetGpu),
            (74, " NVLink: fatal error detected on link 4(0x40800001, 0x0, 0x0)", Action::None),
            (74, " NVLink: fatal error detected on link 4(0x1, 0x0, 0x10000)", ResetGpu),
            (94, " Contained: SM (0x1). RST: No, D-RST: Yes", RestartJob),
            (154, " GPU recovery action changed from 0x0 (None) to 0x5 (Recover IMEX Domain)", Inspect),
            (94, " Contained: SM (0x1). RST: No, D-RST: No", RestartJob),
            (94, " Contained: SM (0x1). RST: Yes, D-RST: No", ResetGpu),
            (94, " pid=7, name=a RST: Yes, Contained: SM (0x1). RST: No, D-RST: No", RestartJob),
            (95, " Uncontained: FBHUB. RST: No, D-RST: Yes", ResetGpu),
            (95, " Uncontained: FBHUB. RST: No, D-RST: No", RestartJob),
            (95, " Uncontained: FBHUB.", ResetGpu),
            (154, " GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", Action::None),
            (154, " GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)", Reboot),
            (154, " GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)", ResetGpu),
            (31, " pid=7, name=Fatal, Ch 00000008", RestartJob),
        ];
        for (code, line, action) in cases {
            assert_eq!(explain(code, Some(line)).action, action, "{code},{line}");
        }
    }
}
