//! Joins what an examination found with the episodes that were known before it.
//!
//! A known episode keeps its id and its start, since it was judged when its beginning was recent and finely cut.

use gpulore_model::{Episode, Timestamp};

pub struct Merged {
    pub episodes: Vec<Episode>,
    /// The places of the open episodes that were not found again. Only a rule can tell whether they have ended.
    pub unconfirmed: Vec<usize>,
}

pub fn overlap(a: &Episode, b: &Episode) -> bool {
    let begins_in_time = |a: &Episode, b: &Episode| b.ended_at.is_none_or(|end| a.since < end || a.since == b.since);
    a.gpu == b.gpu && a.kind == b.kind && a.variant == b.variant && begins_in_time(a, b) && begins_in_time(b, a)
}

/// A known episode that has ended is changed only by one that goes on, or that ended later and after `recent`.
pub fn merge(mut known: Vec<Episode>, mut found: Vec<Episode>, recent: Timestamp) -> Merged {
    let mut unconfirmed: Vec<usize> = (0..known.len()).filter(|&place| known[place].is_active()).collect();
    let mut new = Vec::new();
    found.sort_by_key(|episode| episode.since);
    for episode in found {
        let twins = (0..known.len()).filter(|&place| overlap(&known[place], &episode));
        let Some(place) = twins.max_by_key(|&place| (known[place].is_active(), known[place].since)) else {
            new.push(episode);
            continue;
        };
        let twin = &mut known[place];
        let has_more = |known_end: Timestamp| episode.ended_at.is_none_or(|end| end > known_end.max(recent));
        if twin.ended_at.is_none_or(has_more) {
            unconfirmed.retain(|&other| other != place);
            *twin = Episode {
                id: std::mem::take(&mut twin.id),
                since: twin.since,
                ended_at: episode.ended_at.map(|end| end.max(twin.since)),
                process: episode.process.clone().or(twin.process.take()),
                ..episode
            };
        }
    }
    known.extend(new);
    Merged { episodes: known, unconfirmed }
}
