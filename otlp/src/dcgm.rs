//! `/metrics/dcgm`: the latest values under dcgm-exporter's names, units and labels.

use std::collections::{BTreeMap, BTreeSet};

use gpulore_model::dcgm::{self, UnderMig, key};
use gpulore_model::{Allocations, JobKind, LiveGpu, Metric, exported, xid};

use crate::Sources;
use crate::series::Attributes;
use crate::text_format::Families;

/// A pod's namespace and name, and a Slurm job's id.
type Job<'a> = (Option<(&'a str, &'a str)>, Option<&'a str>);

/// `last_xids` is by UUID, and `None` where they could not be read.
pub fn render(sources: &Sources, gpus: &[LiveGpu], last_xids: Option<&BTreeMap<String, u32>>) -> String {
    let allocations = sources.live.allocations();
    let mut families = Families::default();
    for card in gpus.iter().filter(|gpu| gpu.info.mig.is_none()) {
        let Some(uuid) = card.info.uuid.as_deref() else { continue };
        let is_its = |gpu: &&LiveGpu| gpu.info.mig.as_ref().is_some_and(|mig| mig.parent_uuid == uuid);
        let instances: Vec<&LiveGpu> = gpus.iter().filter(is_its).collect();
        // A GPU in MIG mode has no series of its own.
        for device in if instances.is_empty() { vec![card] } else { instances } {
            for job in jobs(card, device, &allocations) {
                let labels = labels(sources, card, device, job);
                add_readings(&mut families, &labels, card, device);
                // Also without readings, since a GPU that has fallen off the bus gives none.
                if let Some(last_xids) = last_xids {
                    add_xid(&mut families, labels, last_xids.get(uuid).copied());
                }
            }
        }
    }
    families.to_string()
}

/// Every series is repeated for each. They are its allocations where those are known, else its processes' owners.
fn jobs<'a>(card: &'a LiveGpu, device: &LiveGpu, allocations: &'a Allocations) -> BTreeSet<Job<'a>> {
    let instance = device.info.mig.as_ref().and(device.info.uuid.as_deref());
    let mut jobs: BTreeSet<Job> = match card.info.uuid.as_deref().and_then(|uuid| allocations.of_gpu(uuid)) {
        Some(known) => (known.into_iter())
            .filter(|own| own.mig_uuids.is_empty() || instance.is_none_or(|instance| own.has_gpu(instance)))
            .map(|own| (own.pod(), (own.job.kind == JobKind::Slurm).then_some(&*own.job.name)))
            .collect(),
        None => (card.processes.iter().flatten().map(|sample| &sample.process))
            .filter(|process| process.is_holder() && process.mig_uuid.as_deref() == instance)
            .map(|process| (process.namespace.as_deref().zip(process.pod.as_deref()), process.slurm_job.as_deref()))
            .collect(),
    };
    if jobs.len() > 1 {
        jobs.remove(&(None, None));
    } else if jobs.is_empty() {
        jobs.insert((None, None));
    }
    jobs
}

fn labels(sources: &Sources, card: &LiveGpu, device: &LiveGpu, (pod, slurm_job): Job) -> Attributes {
    let info = &card.info;
    let mig = device.info.mig.as_ref();
    let labels = (Attributes::default().with_some(key::INDEX, info.index))
        .with_some(key::UUID, info.uuid.as_deref())
        .with_some(key::PCI_BUS_ID, info.pci_bus_id.as_deref())
        .with_some(key::DEVICE, info.index.map(|index| format!("nvidia{index}")))
        .with_some(key::MODEL, info.name.as_deref())
        .with_some(key::MIG_PROFILE, mig.and_then(|mig| mig.profile.as_deref()))
        .with_some(key::MIG_ID, mig.and(device.info.uuid.as_deref()));
    (key::HOSTS.into_iter().fold(labels, |labels, key| labels.with(key, &*sources.host_name)))
        .with_some(key::DRIVER, info.driver_version.as_deref())
        // Being there, it keeps a scrape from adding the name of gpulore's own container.
        .with_some(key::CONTAINER, pod.map(|_| ""))
        .with_some(key::NAMESPACE, pod.map(|(namespace, _)| namespace))
        .with_some(key::POD, pod.map(|(_, name)| name))
        .with_some(key::SLURM_JOB, slurm_job)
        .with_some(exported::key::SIMULATED, sources.simulated.then_some("true"))
}

fn add_readings(families: &mut Families, labels: &Attributes, card: &LiveGpu, device: &LiveGpu) {
    let value = |metric: Metric| {
        let whose = if dcgm::under_mig(metric) == UnderMig::Repeated { card } else { device };
        whose.reading.as_ref()?.values.get(&metric).copied()
    };
    for field in dcgm::FIELDS.iter().chain([&dcgm::ENGINE_ACTIVE]) {
        let exported = value(field.metric).map(|value| (value * field.per_unit * 1e6).round() / 1e6);
        families.add(field.name, field.metric.is_counter(), field.help, labels, exported);
    }
    let free = value(Metric::MemoryTotal).zip(value(Metric::MemoryUsed)).map(|(total, used)| total - used);
    let free = free.map(|mib| (mib - value(Metric::MemoryReserved).unwrap_or(0.0)).max(0.0));
    families.add(dcgm::MEMORY_FREE, false, "Memory that is free, in MiB", labels, free);
    let traffic = value(Metric::NvlinkTx).zip(value(Metric::NvlinkRx)).map(|(tx, rx)| ((tx + rx) * 1.024).round());
    // Typed as the exporter types it.
    families.add(dcgm::NVLINK_TRAFFIC, true, "NVLink traffic, both ways, in 1000 KiB a second", labels, traffic);
}

fn add_xid(families: &mut Families, labels: Attributes, number: Option<u32>) {
    let meaning = number.map_or("No Error", |number| xid::explain(number, None).meaning);
    let number = number.unwrap_or(0);
    let labels = labels.with("err_code", number).with("err_msg", meaning);
    let help = "The number of the last XID since the recorder started";
    families.add(dcgm::LAST_XID, false, help, &labels, Some(number.into()));
}
