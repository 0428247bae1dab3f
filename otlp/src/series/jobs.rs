//! What a fleet needs of jobs besides their processes: allocations, and accounts of how they ran and ended.

use gpulore_model::exported::{self, key};
use gpulore_model::time::MINUTE_MS;
use gpulore_model::{Allocation, JobAccount, JobKind, Label, Process, Querier, ReadError, Steps, Timestamp, Window};

use super::device::{Device, physical, unless_refused};
use super::point::{Attributes, Points};
use super::processes::describe;

/// An end may be recorded after its step has been exported, so points go on for this long after the last word.
const AFTERWARDS_MS: i64 = MINUTE_MS;
/// Of one stretch of steps. Runs come first, and then the longest.
const MAX_ACCOUNTS: usize = 256;

fn stamps(steps: Steps, since: Timestamp, until: Timestamp) -> impl Iterator<Item = Timestamp> {
    let ends = (0..steps.count()).map(move |index| steps.span(index).end);
    ends.filter(move |&at| since < at && at - steps.step_ms < until + AFTERWARDS_MS)
}

pub fn add_stored_jobs(
    points: &mut Points,
    reader: &dyn Querier,
    host: &Attributes,
    devices: &[Device],
    steps: Steps,
) -> Result<(), ReadError> {
    let window = Window::new(steps.window.start - AFTERWARDS_MS, steps.window.end);
    let allocations = unless_refused(reader.allocations(window))?;
    for Device { gpu, attributes } in physical(devices) {
        let uuid = gpu.info.uuid.as_deref().unwrap_or_default();
        let known = attributes.series(exported::ALLOCATIONS_KNOWN);
        for at in (0..steps.count()).map(|index| steps.span(index).end) {
            let watches = allocations.watches.iter().filter(|watch| watch.has_gpu(uuid) && watch.since < at);
            let until = watches.map(|watch| watch.until.min(at)).max();
            points.add(
                &known,
                at,
                until.filter(|&until| at - steps.step_ms < until + AFTERWARDS_MS).map(|until| until.0 as f64),
            );
        }
        for allocation in allocations.items.iter().filter(|allocation| allocation.has_gpu(uuid)) {
            let instances = devices.iter().filter(|device| device.gpu.is_instance_of(gpu));
            let instances =
                instances.filter_map(|device| device.gpu.info.uuid.clone()).filter(|uuid| allocation.has_gpu(uuid));
            for mig_uuid in instances.map(Some).chain(allocation.mig_uuids.is_empty().then_some(None)) {
                let process = Process { mig_uuid, ..allocation.as_process() };
                add_allocation(points, &describe(attributes, &process, Some(allocation.since)), allocation, steps);
            }
        }
    }

    let mut accounts = unless_refused(reader.job_accounts(window))?;
    accounts.sort_by_key(|account| (account.job.kind != JobKind::Run, account.since - account.until));
    for account in accounts.iter().take(MAX_ACCOUNTS) {
        add_account(points, host, devices, account, steps);
    }
    Ok(())
}

fn add_allocation(points: &mut Points, attributes: &Attributes, allocation: &Allocation, steps: Steps) {
    let &Allocation { since, until, has_ended, .. } = allocation;
    let [last, ended] = [exported::LAST, exported::ENDED]
        .map(|edge| attributes.clone().with(key::EDGE, edge).series(exported::ALLOCATION_SEEN));
    for at in stamps(steps, since, until) {
        points.add(if has_ended && until <= at { &ended } else { &last }, at, until.min(at).0 as f64);
    }
}

fn add_account(points: &mut Points, host: &Attributes, devices: &[Device], account: &JobAccount, steps: Steps) {
    // An index means nothing beyond this machine.
    let was_given = |device: &&Device| {
        let is_called = |name: &String| {
            device.gpu.has_uuid(name) || device.gpu.index().is_some_and(|index| name.parse() == Ok(index))
        };
        account.given_gpus.iter().any(is_called)
    };
    let given: Vec<_> =
        physical(devices).filter(was_given).filter_map(|device| device.gpu.info.uuid.as_deref()).collect();
    let attributes = (host.clone().with(key::JOB_KIND, <&str>::from(account.job.kind)))
        .with(key::JOB_NAME, &*account.job.name)
        .with_some(key::JOB_INSTANCE, Some(&*account.job.instance).filter(|instance| !instance.is_empty()))
        .with(key::FIRST_SEEN, account.since.0)
        .with_some(key::JOB_GPUS, (!given.is_empty()).then(|| given.join(",")))
        .with_some(Label::User.attribute(), account.user.as_deref())
        .with_some(Label::Name.attribute(), account.program.as_deref());
    for at in stamps(steps, account.since, account.until) {
        let mut so_far = account.clone();
        so_far.until = account.until.min(at);
        so_far.end = account.end.filter(|_| account.until <= at);
        for (figure, value) in exported::job_figures(&so_far) {
            points.add(&attributes.clone().with(key::FIGURE, figure).series(exported::JOB_FIGURE), at, value);
        }
    }
}
