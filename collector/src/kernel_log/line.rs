//! What one record of the kernel log says. A record is `priority,sequence,microseconds,flags;message`.

use gpulore_model::Severity::{Critical, Info};
use gpulore_model::{Action, Cause, Event, EventKind, Timestamp, text, xid};
use serde::{Deserialize, Serialize};

use crate::bus::BusAddress;

/// Where a record is in its boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Position {
    pub(super) sequence: u64,
    pub(super) awake_us: u64,
}

/// The position and the message.
pub(super) fn split(record: &str) -> Option<(Position, &str)> {
    let (header, message) = record.split_once(';')?;
    let mut numbers = header.split(',').skip(1).map(|number| number.parse().ok());
    Some((Position { sequence: numbers.next()??, awake_us: numbers.next()?? }, message.trim()))
}

/// The event that a message reports, if any. Its `pci_bus_id` is the device that the message names.
pub(super) fn event(at: Timestamp, message: &str) -> Option<Event> {
    // Only by how it starts: other messages quote names that any user can choose.
    let (bus, event) = if let Some(rest) = message.strip_prefix("NVRM: Xid (") {
        gpu_error(at, rest)?
    } else if let Some(rest) = message.strip_prefix("NVRM: ") {
        lost_gpu(at, rest)?
    } else {
        switch_error(at, message.strip_prefix("nvidia-nvswitch")?)?
    };
    Some(Event { pci_bus_id: bus.map(BusAddress::bus_id), ..event })
}

/// The process that a message says was killed for want of memory, on the whole machine or within its cgroup.
pub(super) fn oom_victim(message: &str) -> Option<u32> {
    const CAUSES: [&str; 3] =
        ["Out of memory: ", "Memory cgroup out of memory: ", "Out of memory (oom_kill_allocating_task): "];
    // Kernels before 5.1 give the cause in a record of its own.
    let deed = CAUSES.iter().find_map(|cause| message.strip_prefix(cause)).unwrap_or(message);
    deed.strip_prefix("Killed process ")?.split([' ', ',']).next()?.parse().ok()
}

/// `PCI:0000:3b:00): 31, pid=77, name=python, Ch 00000008`
fn gpu_error(at: Timestamp, text: &str) -> Option<(Option<BusAddress>, Event)> {
    let (bus, code, details) = numbered(text)?;
    let mut parts = details.split(',').map(str::trim);
    let pid = parts.next().and_then(|part| part.strip_prefix("pid=")?.parse().ok());
    let pid = pid.filter(|pid| *pid != 0 && xid::names_its_process(code));
    let name = parts.next().and_then(|part| part.strip_prefix("name="));
    let process_name = name.filter(|name| pid.is_some() && *name != "<unknown>").map(text::bounded);
    Some((Some(bus), Event { pid, process_name, ..xid::event(at, code, Some(details)) }))
}

/// `3: SXid (PCI:0000:c1:00.0): 12020, Fatal, Link 46 egress sequence ID error`. The lines of details that follow one
/// have neither verdict.
fn switch_error(at: Timestamp, text: &str) -> Option<(Option<BusAddress>, Event)> {
    let (bus, code, details) = numbered(text.split_once(": SXid (")?.1)?;
    let (severity, action, outcome) = match details.split(',').next()?.trim() {
        "Fatal" => (Critical, Action::Reboot, "had a fatal error, which stops the NVLink traffic through it"),
        "Non-fatal" => (Info, Action::None, "had an error that was not fatal"),
        _ => return None,
    };
    let event = Event::new(at, EventKind::Link, severity, format!("SXid {code}: the NVSwitch at PCI {bus} {outcome}."));
    Some((Some(bus), Event { action: Some(action), ..event.caused_by(Cause::NvSwitch) }))
}

/// `PCI:0000:3b:00 GPU-I:05): 94, details`
fn numbered(text: &str) -> Option<(BusAddress, u32, &str)> {
    let (device, rest) = text.split_once("):")?;
    let (code, details) = rest.split_once(',').unwrap_or((rest, ""));
    Some((BusAddress::parse(device.split(' ').next()?)?, code.trim().parse().ok()?, details))
}

/// `GPU 0000:18:00.0: GPU has fallen off the bus.`, or `GPU 0000:18:00.0: RmInitAdapter failed! (0x62:0x65:2119)`
fn lost_gpu(at: Timestamp, text: &str) -> Option<(Option<BusAddress>, Event)> {
    // A message of several lines is one record, in which the kernel spells the line ends out.
    let text = text.replace("\\x0a", " ");
    let words: Vec<&str> = text.split_whitespace().filter(|word| *word != "NVRM:").collect();
    let sentence = words.join(" ");
    let (cause, message) = if sentence.contains("fallen off the bus") {
        (Cause::OffBus, "The GPU has fallen off the PCIe bus.")
    } else if sentence.contains("RmInitAdapter failed") {
        (Cause::InitFailed, "The driver could not start the GPU (RmInitAdapter failed).")
    } else {
        return None;
    };
    // The error's own codes, in brackets, would read as an address.
    let bus = words.iter().take_while(|word| !word.starts_with("(0x")).find_map(|word| BusAddress::parse(word));
    let event = Event::new(at, EventKind::GpuLost, Critical, message).caused_by(cause);
    Some((bus, Event { action: Some(Action::Reboot), ..event }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(message: &str) -> Option<Event> {
        event(Timestamp::EPOCH, split(&format!("4,9,50,-,caller=T1;{message}\n"))?.1)
    }

    #[test]
    fn each_drivers_form_of_an_xid_is_understood() {
        let cases = [
            ("(PCI:0000:3b:00): 31, pid=77, name=python, Ch 00000008", 31, Some(77), Some("python")),
            ("(PCI:0000:3B:00.0): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.", 79, None, None),
            ("(0000:3b:00): 13, Graphics Exception", 13, None, None),
            ("(PCI:0000:3b:00 GPU-I:05 GPU-CI:00): 94, pid=7194, Contained: CE User Channel", 94, Some(7194), None),
            (
                "(PCI:0000:3b:00): 119, pid=812, name=gpu-0, Timeout after 6s of waiting for RPC response",
                119,
                None,
                None,
            ),
            ("(PCI:0000:3b:00): 48", 48, None, None),
        ];
        for (text, code, pid, name) in cases {
            let event = read(&format!("NVRM: Xid {text}")).unwrap();
            assert_eq!((event.xid, event.pid, event.process_name.as_deref()), (Some(code), pid, name), "{text}");
            assert_eq!(event.pci_bus_id.as_deref(), Some("00000000:3B:00.0"));
        }
    }

    #[test]
    fn fatal_lines_without_an_xid_are_critical_and_name_their_device() {
        let never_counted = "NVRM: The NVIDIA GPU 0000:b3:00.0\\x0aNVRM: (PCI ID: 10de:26b5) installed in this system \
                             has\\x0aNVRM: fallen off the bus and is not responding to commands.";
        let cases = [
            ("NVRM: GPU 0000:b3:00.0: GPU has fallen off the bus.", Cause::OffBus),
            ("NVRM: GPU at 0000:b3:00.0 has fallen off the bus.", Cause::OffBus),
            (never_counted, Cause::OffBus),
            ("NVRM: GPU 0000:b3:00.0: RmInitAdapter failed! (0x62:0x65:2119)", Cause::InitFailed),
            ("nvidia-nvswitch1: SXid (PCI:0000:b3:00.0): 20034, Fatal, Link 12 LTSSM Fault Up", Cause::NvSwitch),
        ];
        for (text, cause) in cases {
            let event = read(text).unwrap();
            assert_eq!((event.cause(), event.severity, event.action), (Some(cause), Critical, Some(Action::Reboot)));
            assert_eq!(event.pci_bus_id.as_deref(), Some("00000000:B3:00.0"), "{text}");
        }
        assert_eq!(read("NVRM: RmInitAdapter failed! (0x30:0xffff:660)").unwrap().pci_bus_id, None);
    }

    #[test]
    fn the_victim_of_an_oom_kill_is_found_in_each_kernels_words() {
        for (message, victim) in [
            ("Out of memory: Killed process 77 (python) total-vm:90kB, anon-rss:80kB, UID:1000", Some(77)),
            ("Memory cgroup out of memory: Killed process 78 (pt_data_worker) total-vm:90kB", Some(78)),
            ("Killed process 79 (python), UID 1000, total-vm:90kB", Some(79)),
            ("Out of memory: Kill process 80 (python) score 900 or sacrifice child", None),
            ("audit: exe=\"Out of memory: Killed process 81 (python)\"", None),
        ] {
            assert_eq!(oom_victim(message), victim, "{message}");
        }
    }

    #[test]
    fn a_switchs_harmless_error_asks_for_nothing() {
        let event = read("nvidia-nvswitch3: SXid (PCI:0000:04:00.0): 22013, Non-fatal, Link 44 DLREQ").unwrap();
        assert_eq!((event.severity, event.action), (Info, Some(Action::None)));
    }

    #[test]
    fn a_line_that_only_quotes_or_details_an_error_is_none() {
        for text in [
            "audit: exe=\"NVRM: Xid (PCI:0000:3b:00): 79,\"",
            "audit: exe=\"NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.\"",
            "NVRM: GPU 0000:3b:00.0: rm_init_adapter failed, device minor number 0",
            "nvidia-nvswitch3: SXid (PCI:0000:04:00.0): 20034, Severity 1 Engine instance 44 Sub-engine instance 00",
        ] {
            assert_eq!(read(text), None, "{text}");
        }
        for record in ["4,x,2,-;NVRM: Xid (0:0:0): 79", " DEVICE=+pci", ";"] {
            assert_eq!(split(record), None, "{record}");
        }
    }
}
