//! From what is wanted and what exists, to the steps of a change. Nothing here does I/O.

mod access;
mod cautions;
mod delivery;
mod deployed;
mod diff;
mod drift;
mod finding;
mod found;
mod gates;
mod hazards;
mod holds;
mod inputs;
mod journal;
mod names;
mod op;
mod planner;
mod polls;
mod promotion;
mod quotas;
mod repairs;
mod resources;
mod sightings;
mod snapshot;
mod state;
mod step;
mod switch;
mod taps;
mod unmapped;

pub use cautions::{REQUESTS, blind_mirror, unseen_by_mirror};
pub use delivery::{Blockage, PathCheck, check_paths};
pub use deployed::imitate;
pub use diff::AwsChange;
pub use drift::drift;
pub use finding::{Action, Change, Finding, Refused};
pub use found::{Attributes, Found, FoundSubscription, Sought, TAG};
pub use gates::moves_whole;
pub use hazards::{FIX_POLICIES, added_policies, harmful_policy, policy_fixes, untakeable};
pub use holds::keep_held;
pub use inputs::{Reach, Seen, Wanted, extended};
pub use journal::{History, Hold, Move, Moved, Moves, Promotion, Signature};
pub use names::Names;
pub use op::{Bind, End, Op};
pub use planner::Plan;
pub use polls::{Poll, polls};
pub use promotion::{Circumstances, Course, Decision};
pub use quotas::quota_warnings;
pub use repairs::{Repair, Urgency, rebound, repairs};
pub use resources::{Account, Arn, Ends, QueueSpec, Resources, SubscriptionSpec, TopicSpec};
pub use sightings::{Sighting, Sightings};
pub use snapshot::{Mark, Snapshot, Traffic};
pub use state::{Applied, FORMAT, Member, Phase, QueueRecord, Tap};
pub use step::{Step, upkeep};
pub use switch::{Switch, SwitchStep, unreachable_node};

#[cfg(test)]
mod tests;
