//! NVLinks that have been up and are down, or that are down where its peers' are up.

use gpulore_model::time::MINUTE_MS;
use gpulore_model::{Action, Episode, Metric, ReadError, Window};

use super::past::Past;
use crate::diagnosis::case::Case;
use crate::diagnosis::rule::{Advice, Spec};
use crate::diagnosis::timeline::{Track, runs};
use crate::diagnosis::words::{counted, evidence};

/// How long links may take to come up after a start.
pub const TRAINING_MS: i64 = 2 * MINUTE_MS;

const LINKS: Metric = Metric::NvlinkActive;
const TEXT: &str = "Drain the node, see that the fabric manager runs or the bridges are seated, and reset the GPU; \
    nvidia-smi nvlink -s shows the links. If they are meant to be so, run gpulore forget --links with the GPU's UUID.";
const SOME_DOWN: Advice = Advice::warning(Action::ResetGpu, TEXT);
const ALL_DOWN: Advice = Advice::critical(Action::ResetGpu, TEXT);

/// A GPU of the same model, at one time.
#[derive(Clone, Copy)]
struct Peer {
    index: Option<u32>,
    up: f64,
}

pub fn judge(case: &Case, past: &Past, peers: &[&Case], spec: Spec) -> Result<Vec<Episode>, ReadError> {
    let Some(least) = case.screened(LINKS).and_then(|links| links.min) else { return Ok(Vec::new()) };
    let remembered = past.best(LINKS).unwrap_or_default();
    let most = peers.iter().chain([&case]).filter_map(|gpu| gpu.highest(LINKS)).fold(remembered, f64::max);
    if least >= most {
        return Ok(Vec::new());
    }
    let timeline = case.timeline.with_fine_end();
    let own = case.read_track(&timeline, LINKS)?;
    let theirs: Vec<Track> = peers.iter().map(|peer| peer.read_track(&timeline, LINKS)).collect::<Result<_, _>>()?;
    let changed_at = past.changed_at;

    // For each slot that can be judged, how many links should be up.
    let mut expected: Vec<Option<f64>> = vec![None; own.len()];
    let mut best = remembered;
    let mut last_known: Vec<Option<f64>> = vec![None; peers.len()];
    for (slot, &span) in timeline.slots.iter().enumerate() {
        for (known, track) in last_known.iter_mut().zip(&theirs) {
            *known = track[slot].map(|step| step.max).or(*known);
        }
        let Some(step) = own[slot].filter(|_| changed_at < Some(span.start) && !is_in_mig_mode(case, span)) else {
            continue;
        };
        best = best.max(step.max);
        let usable = peers.iter().zip(&last_known).filter(|(peer, _)| !is_in_mig_mode(peer, span));
        let usable: Vec<Peer> =
            usable.filter_map(|(peer, up)| Some(Peer { index: peer.gpu.index(), up: (*up)? })).collect();
        // MIG switches a GPU's links off, and so their other ends too.
        let is_excused =
            peers.iter().any(|peer| is_in_mig_mode(peer, span)) && usable.iter().all(|peer| peer.up <= step.max);
        let has_links = case.latest(Metric::NvlinkTotal) != Some(0.0);
        let by_peers = by_peers(Peer { index: case.gpu.index(), up: step.max }, &usable).filter(|_| has_links);
        expected[slot] = Some(if is_excused { step.min } else { best.max(by_peers.unwrap_or_default()) });
    }

    let down = runs(timeline.all(), |slot| {
        let step = own[slot]?;
        // A slot in which links came up for the first time holds no fall.
        let earlier = own[..slot].iter().flatten().next_back();
        let is_coming_up = step.last >= expected[slot]? && earlier.is_none_or(|earlier| earlier.last <= step.min);
        Some((step.min < expected[slot]? && !is_coming_up, step.covered_ms))
    });
    let mut episodes = Vec::new();
    for mut run in down {
        let last = run.slots.end - 1;
        let (Some(step), Some(expected)) = (own[last], expected[last]) else { continue };
        run.open &= step.last < expected;
        let span = timeline.span(&run.slots);
        let just_before =
            timeline.within(Window::new(span.start - TRAINING_MS - 10 * case.gpu.interval_ms, span.start));
        let follows_a_start = own[just_before].iter().all(Option::is_none);
        let enters_mig = is_in_mig_mode(case, Window::new(span.end, span.end + TRAINING_MS));
        run.open &= !enters_mig;
        if !run.open && (follows_a_start || enters_mig) && run.observed_ms <= TRAINING_MS {
            continue;
        }
        let up = if run.open { step.last } else { step.min };
        episodes.push(Episode {
            variant: LINKS.name().into(),
            summary: format!("{} had {} down, of {expected:.0}.", case.label(), counted(expected - up, "NVLink")),
            evidence: evidence([(LINKS.name(), Some(up)), ("nvlink_expected_links", Some(expected))]),
            ..spec.episode(if up == 0.0 { ALL_DOWN } else { SOME_DOWN }, span.start, (!run.open).then_some(span.end))
        });
    }
    Ok(episodes)
}

/// MIG mode shows in its instances or, before there are any, in a GPU that has memory and no utilization.
fn is_in_mig_mode(case: &Case, span: Window) -> bool {
    let slots = case.timeline.within(span);
    let absence = case.live.and_then(|live| live.reading.as_ref()?.absences.get(&Metric::GpuUtilization));
    let lacks_utilization = !case.gpu.imported
        && !absence.is_some_and(|why| why.is_a_failure())
        && case.steps(Metric::MemoryUsed, slots.clone()).next().is_some()
        && case.steps(Metric::GpuUtilization, slots).next().is_none();
    lacks_utilization || case.is_partitioned(span)
}

/// How many links its peers show that it should have, unless bridges could explain the difference.
///
/// A bridge joins two neighbours, so GPUs with bridges come in pairs that have the same number of links up.
fn by_peers(own: Peer, peers: &[Peer]) -> Option<f64> {
    let most = peers.iter().map(|peer| peer.up).reduce(f64::max).filter(|&most| most > own.up)?;
    let whole = peers.iter().filter(|peer| peer.up == most).count();
    let short = peers.len() + 1 - whole;
    let partner = peers.iter().find(|peer| peer.index.is_some() && peer.index == own.index.map(|index| index ^ 1));
    let is_odd_one_out = own.up > 0.0 && peers.iter().all(|peer| peer.up != own.up);
    // A bridge carries several links. One that has failed between two GPUs shows at both its ends.
    let lacks_one_link = most - own.up == 1.0 && own.up > 1.0;
    let is_at_an_end = |peer: &Peer| peer.index == Some(0) || peer.index == Some(peers.len() as u32);
    let only_the_ends = peers.iter().chain([&own]).filter(|peer| peer.up < most).all(is_at_an_end);
    let splits_a_pair = whole >= 3 * short
        && peers.len() % 2 == 1
        && !only_the_ends
        && partner.is_some_and(|partner| partner.up == most);
    let is_unpaired = whole % 2 == 1 && (whole > 1 || short == 1);
    (is_unpaired || (whole >= short && (is_odd_one_out || lacks_one_link || splits_a_pair))).then_some(most)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The indices of the GPUs that are at fault.
    fn faulty(links: &[u8]) -> Vec<u32> {
        let all: Vec<Peer> = (0..).zip(links).map(|(index, &up)| Peer { index: Some(index), up: up.into() }).collect();
        let others = |own: &Peer| all.iter().filter(|peer| peer.index != own.index).copied().collect::<Vec<_>>();
        all.iter().filter(|own| by_peers(**own, &others(own)).is_some()).filter_map(|own| own.index).collect()
    }

    #[test]
    fn what_bridges_can_explain_is_no_fault() {
        for links in [
            &[0][..],
            &[0, 0],
            &[12, 12, 0],
            &[12, 12, 0, 0],
            &[4, 4, 12, 12],
            &[12, 12, 12, 12, 12, 12, 0, 0],
            &[0, 12, 12, 12, 12, 12, 12, 0],
        ] {
            assert_eq!(faulty(links), [0_u32; 0], "{links:?}");
        }
    }

    #[test]
    fn what_they_cannot_explain_is() {
        assert_eq!(faulty(&[18, 18, 0, 18, 18, 18, 18, 18]), [2]);
        assert_eq!(faulty(&[18, 18, 0, 18, 18, 0, 18, 18]), [2, 5]);
        assert_eq!(faulty(&[18, 17, 18]), [1]);
        assert_eq!(faulty(&[12, 0]), [1]);
        assert_eq!(faulty(&[12, 12, 11, 11]), [2, 3]);
        assert_eq!(faulty(&[18, 0, 0, 18, 0, 0, 18, 0]).len(), 5);
    }
}
