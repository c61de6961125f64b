//! What a change does to holds and to the history.

use super::{
    finding::Finding,
    inputs::{Reach, Seen, Wanted},
    journal::{Hold, Signature},
    state::Applied,
};
use crate::{mapping::Layout, problem::command};

/// Keeps each held queue that the layout would move forwards where it is, and says so.
pub fn keep_held(layout: &mut Layout, applied: &Applied) -> Vec<Finding> {
    let kept = layout.queues.iter_mut().filter_map(|(name, queue)| {
        let (hold, stage) = (applied.queues.get(name)?.hold.as_ref()?, applied.stage(name));
        let asked = Some(queue.stage).filter(|asked| *asked > stage)?;
        queue.stage = stage;
        let text = format!("it is held at {stage} and does not go to {asked}, because {}", hold.description());
        let remedy = format!("set stage: {stage} in the mapping, or run `{} {asked}`", command("cutover", name));
        Some(Finding::new(name, text, remedy))
    });
    kept.collect()
}

/// Enters the change's moves in `next`, and returns a note for each hold that it lifts.
pub(super) fn record(next: &mut Applied, wanted: &Wanted, seen: &Seen) -> Vec<Finding> {
    let (applied, mut notes) = (&seen.state.applied, Vec::new());
    for (name, queue) in &wanted.layout.queues {
        let (from, to, named) = (applied.stage(name), queue.stage, wanted.moves.get(name));
        let why = named.map_or(wanted.why, |named| &named.why);
        let signature = || Signature { at: seen.now, by: wanted.by.into(), why: why.into() };
        let record = next.queues.entry(name.clone()).or_default();
        let agrees = wanted.reach == Reach::Everything && !wanted.held.iter().any(|held| held.about == *name);
        if let Some(hold) = record.hold.take_if(|_| agrees || named.is_some() && to > from) {
            notes.push(Finding::new(name, format!("this lifts its hold: {}", hold.description()), ""));
        }
        if to < from && named.is_some() {
            record.hold = Some(Hold { from, signature: signature() });
        } else if to < from {
            record.promotion = None;
        }
        // Someone has given a queue that a promotion took back another chance.
        record.promotion.take_if(|promotion| to > from && promotion.failure.is_some());
        if to != from {
            record.moved_at = Some(seen.now);
            next.history.add(name, from, to, signature());
        }
    }
    next.history.trim();
    notes
}
