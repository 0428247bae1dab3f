//! PCI addresses, which NVML and the kernel write with different widths and letter cases.

use std::fmt;

/// Without the function, which is always 0 for a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BusAddress {
    domain: u32,
    bus: u32,
    device: u32,
}

impl BusAddress {
    /// `00000000:3B:00.0`, `0000:3b:00` or `PCI:0000:3b:00.0:`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut parts = text.trim_start_matches("PCI:").split([':', '.']);
        let mut number = || u32::from_str_radix(parts.next()?, 16).ok();
        Some(Self { domain: number()?, bus: number()?, device: number()? })
    }

    /// As NVML writes a GPU's `pci_bus_id`.
    pub(crate) fn bus_id(self) -> String {
        format!("{:08X}:{:02X}:{:02X}.0", self.domain, self.bus, self.device)
    }
}

/// As the kernel writes it.
impl fmt::Display for BusAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}", self.domain, self.bus, self.device)
    }
}
