//! The episodes of findings.

use std::collections::BTreeMap;

use super::*;
use crate::file::rows::Table;

pub fn episode(id: &str, since: i64, ended_at: Option<i64>) -> Episode {
    let process = Process { incarnation: 9, slurm_job: Some("8812".into()), ..Process::clone(&process(7, "ada")) };
    Episode {
        id: id.into(),
        gpu: Some(GpuId(0)),
        kind: FindingKind::MemoryLeak,
        variant: "7".into(),
        since: T0 + since,
        ended_at: ended_at.map(|end| T0 + end),
        severity: Severity::Warning,
        action: Action::RestartJob,
        hardware: false,
        process: Some(Arc::new(process)),
        tells_of_processes: true,
        summary: "It grows.".into(),
        evidence: vec![("growth_mib_per_hour".into(), 512.5)],
        advice: "Restart the job.".into(),
    }
}

fn episodes(rig: &Rig, window: Window) -> Vec<Episode> {
    let mut found = rig.reader().episodes(&[GpuId(0)], window).unwrap();
    found.sort_by(|a, b| a.id.cmp(&b.id));
    found
}

#[test]
fn any_window_has_the_latest_form_of_the_episodes_that_touch_it() {
    let mut rig = Rig::new();
    let mut random = fastrand::Rng::with_seed(1);
    let mut latest = BTreeMap::new();
    for _ in 0..300 {
        let since = random.i64(0..100) * HOUR_MS;
        let length = random.choice([None, Some(0), Some(HOUR_MS), Some(2 * HOUR_MS), Some(DAY_MS), Some(2 * DAY_MS)]);
        let mut kept = episode(&random.u8(..40).to_string(), since, length.unwrap().map(|length| since + length));
        kept.gpu = random.choice([None, Some(GpuId(0)), Some(GpuId(1))]).unwrap();
        rig.store.keep(kept.clone());
        latest.insert(kept.id.clone(), kept);
        match random.u8(..30) {
            0 => rig.restart(),
            1 => {
                rig.store.flush().unwrap();
                rig.crash();
            }
            _ => {}
        }
        let start = random.i64(0..150) * HOUR_MS;
        let asked = window(start, start + random.choice([1, HOUR_MS, DAY_MS]).unwrap());
        let expected = latest.values().filter(|own| own.gpu != Some(GpuId(1)) && own.touches(asked));
        assert_eq!(episodes(&rig, asked), expected.cloned().collect::<Vec<_>>());
    }
}

#[test]
fn an_ended_episode_expires_with_the_summaries_and_an_open_one_never() {
    let mut rig = Rig::new();
    rig.store.keep(episode("ended", 0, Some(MINUTE_MS)));
    rig.store.keep(episode("open", 0, None));
    rig.restart();
    for (days, left) in [(399, 2), (2, 1), (1000, 1)] {
        rig.clock.advance(days * DAY_MS);
        rig.store.expire().unwrap();
        assert_eq!(episodes(&rig, Window::ALL).len(), left);
        assert_eq!(rig.store.shared.main.read().unwrap().rows().all(Table::FindingKeys).count(), left);
    }
    assert_eq!(episodes(&rig, Window::ALL), [episode("open", 0, None)]);
}

#[test]
fn a_warning_is_journalled_at_once_and_a_backup_has_it() {
    let rig = Rig::with(|options| options.flush_interval_ms = DAY_MS);
    rig.store.start_background();
    rig.store.keep(episode("leak", 0, None));
    let found_on = |disk| episodes(&Rig::on(disk, rig.clock.clone(), |_| {}).unwrap(), Window::ALL);
    eventually(|| found_on(rig.disk.synced()) == [episode("leak", 0, None)]);
    let mut copy = Vec::new();
    rig.store.backup(&mut copy).unwrap();
    assert_eq!(found_on(MemoryDisk::holding([("gpulore.redb", copy)])), [episode("leak", 0, None)]);
}
