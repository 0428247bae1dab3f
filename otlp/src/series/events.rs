//! Events as series: a point for each, and a counter of XIDs.

use std::collections::{BTreeMap, HashSet};

use gpulore_model::exported::{self, key};
use gpulore_model::time::MINUTE_MS;
use gpulore_model::{Event, EventKind, EventQuery, GpuId, Label, Querier, ReadError, Severity, Timestamp, Window};

use super::device::Device;
use super::point::{Attributes, Points};

/// An event may be recorded, or a storm's count raised, this long after its own time.
const LATE_MS: i64 = 15 * MINUTE_MS;
const MAX_MESSAGE_CHARS: usize = 300;

fn read(
    reader: &dyn Querier,
    devices: &[Device],
    window: Window,
    kinds: Vec<EventKind>,
) -> Result<Vec<(Option<GpuId>, Event)>, ReadError> {
    let gpus = devices.iter().map(|device| device.gpu.id).collect();
    // Windows are short and storms are folded when they are recorded, so there is no need to leave any out.
    let found = reader.events(&EventQuery { gpus, window, kinds, min_severity: Severity::Info, limit: usize::MAX })?;
    Ok(found.items.into_iter().map(|record| (record.subject.gpu(), record.event)).collect())
}

/// The start or the end of an event.
#[derive(PartialEq, Eq, Hash)]
struct Edge {
    stamp: Timestamp,
    gpu: Option<GpuId>,
    identity: (Timestamp, EventKind, Option<String>, Option<u32>),
}

/// Makes a point of each edge once, also if its step has already been exported.
pub struct EventLog {
    /// What lies before this has been exported, or never will be.
    from: Timestamp,
    exported: HashSet<Edge>,
}

impl EventLog {
    pub fn new(from: Timestamp) -> Self {
        Self { from, exported: HashSet::new() }
    }

    pub fn add_until(
        &mut self,
        points: &mut Points,
        reader: &dyn Querier,
        host: &Attributes,
        devices: &[Device],
        until: Timestamp,
    ) -> Result<(), ReadError> {
        let window = Window::new(self.from, until);
        for (gpu, event) in read(reader, devices, Window::new(self.from - 1, until), Vec::new())? {
            let owner = devices.iter().find(|device| Some(device.gpu.id) == gpu).map_or(host, |it| &it.attributes);
            let attributes = (owner.clone().with(key::KIND, exported::word(event.kind)))
                .with(key::SEVERITY, exported::word(event.severity))
                .with(key::MESSAGE, event.message.chars().take(MAX_MESSAGE_CHARS).collect::<String>())
                .with_some(key::REASON, event.reason.as_deref())
                .with_some(key::COUNT, (event.count > 1).then_some(event.count))
                .with_some(key::XID, event.xid)
                .with_some(key::PCI_BUS_ID, event.pci_bus_id.as_deref())
                .with_some(key::ACTION, event.action.map(|action| action.word()))
                .with_some(key::PID, event.pid)
                .with_some(Label::Name.attribute(), event.process_name.as_deref());
            for (edge, stamp) in [(exported::FIRST, Some(event.at)), (exported::LAST, event.ended_at)] {
                let identity = (event.at, event.kind, event.reason.clone(), event.xid);
                if let Some(stamp) = stamp.filter(|&stamp| window.contains(stamp))
                    && self.exported.insert(Edge { stamp, gpu, identity })
                {
                    points.add(
                        &attributes.clone().with(key::EDGE, edge).series(exported::EVENT),
                        stamp,
                        event.at.0 as f64,
                    );
                }
            }
        }
        self.from = self.from.max(until - LATE_MS);
        self.exported.retain(|edge| edge.stamp >= self.from);
        Ok(())
    }
}

type Xid = (GpuId, u32, Severity);

/// Counts XIDs from a time on, without reading the old ones again and again.
pub struct XidTally {
    from: Timestamp,
    /// The counts up to `from`.
    settled: BTreeMap<Xid, u64>,
    /// The times and counts from then on.
    recent: BTreeMap<Xid, Vec<(Timestamp, u32)>>,
    announced: HashSet<Xid>,
    /// The time and number of each GPU's last.
    last: BTreeMap<GpuId, (Timestamp, u32)>,
}

impl XidTally {
    pub fn new(from: Timestamp) -> Self {
        Self {
            from,
            settled: BTreeMap::new(),
            recent: BTreeMap::new(),
            announced: HashSet::new(),
            last: BTreeMap::new(),
        }
    }

    pub fn read_until(&mut self, reader: &dyn Querier, devices: &[Device], until: Timestamp) -> Result<(), ReadError> {
        let window = Window::new(self.from, until);
        let events = read(reader, devices, window, vec![EventKind::Xid])?;
        self.from = self.from.max(until - 4 * LATE_MS);
        self.recent.clear();
        for (gpu, event) in events.into_iter().filter(|(_, event)| window.contains(event.at)) {
            let Some(xid) = gpu.zip(event.xid).map(|(gpu, xid)| (gpu, xid, event.severity)) else { continue };
            let own = (event.at, xid.1);
            self.last.entry(xid.0).and_modify(|last| *last = own.max(*last)).or_insert(own);
            let settled = self.settled.entry(xid).or_default();
            if event.at < self.from {
                *settled += u64::from(event.count);
            } else {
                self.recent.entry(xid).or_default().push((event.at, event.count));
            }
        }
        Ok(())
    }

    pub fn last_number(&self, gpu: GpuId) -> Option<u32> {
        self.last.get(&gpu).map(|&(_, number)| number)
    }

    /// With `lead_in`, a new series begins with a 0 just before its first count, so that `increase` sees that too.
    pub fn add(&mut self, points: &mut Points, device: &Device, stamps: &[Timestamp], lead_in: bool) {
        // A GPU without XIDs has a series too, so that none can be told from no data.
        let none = device.attributes.series(exported::XID_COUNT);
        stamps.iter().for_each(|&at| points.add(&none, at, 0.0));
        // A count starts afresh after a reboot, so it cannot show a repeat that comes at once.
        if let Some(&(last_at, _)) = self.last.get(&device.gpu.id) {
            let seen = device.attributes.series(exported::XID_SEEN);
            stamps.iter().filter(|&&at| at > last_at).for_each(|&at| points.add(&seen, at, last_at.0 as f64 / 1000.0));
        }
        for (&xid, settled) in self.settled.iter().filter(|(xid, _)| xid.0 == device.gpu.id) {
            let attributes = device.attributes.clone().with(key::XID, xid.1).with(key::SEVERITY, exported::word(xid.2));
            let series = attributes.series(exported::XID_COUNT);
            for &at in stamps {
                let recent = self.recent.get(&xid).into_iter().flatten().filter(|event| event.0 < at);
                let count = settled + recent.map(|event| u64::from(event.1)).sum::<u64>();
                if count > 0 && lead_in && self.announced.insert(xid) {
                    points.add(&series, at - 1, 0.0);
                }
                points.add(&series, at, (count > 0).then_some(count as f64));
            }
        }
    }
}
