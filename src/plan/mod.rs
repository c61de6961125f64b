//! From what is wanted and what exists, to the steps of a change. Nothing here does I/O.

mod access;
mod delivery;
mod diff;
mod drift;
mod finding;
mod found;
mod gates;
mod hazards;
mod inputs;
mod names;
mod op;
mod planner;
mod quotas;
mod repairs;
mod resources;
mod snapshot;
mod state;
mod step;
mod switch;
mod taps;

pub use delivery::{Blockage, PathCheck, check_paths};
pub use diff::AwsChange;
pub use drift::drift;
pub use finding::{Action, Change, Finding, Refused};
pub use found::{Attributes, Found, FoundSubscription, Sought};
pub use hazards::{harmful_policy, untakeable};
pub use inputs::{Reach, Seen, Wanted, extended};
pub use names::Names;
pub use op::{Bind, End, Op};
pub use planner::Plan;
pub use quotas::quota_warnings;
pub use repairs::{Repair, Urgency, rebound, repairs};
pub use resources::{Account, Arn, Ends, QueueSpec, Resources, SubscriptionSpec, TopicSpec};
pub use snapshot::{Mark, Snapshot, Traffic};
pub use state::{Applied, FORMAT, Member, Phase, QueueRecord, Tap};
pub use step::{Step, upkeep};
pub use switch::{Switch, SwitchStep, unreachable_node};

#[cfg(test)]
mod tests;
