//! A model of SNS and SQS. As the real one does, a topic accepts what it cannot deliver.

use std::collections::{BTreeMap, BTreeSet};

use super::broker::number_in;
use crate::{
    attribute,
    plan::{AwsChange, Found, FoundSubscription},
    request::{Entry, Failure, Sent, Target},
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Weather {
    #[default]
    Fine,
    Down,
    /// Sends fail, and other calls work.
    Denied,
    Throttled,
    /// Some entries fail.
    Patchy,
    /// Some requests are carried out, and their replies are lost.
    Deaf,
}

#[derive(Default)]
pub struct Aws {
    pub resources: Found,
    pub weather: Weather,
    /// An entry with this number always fails.
    pub poison: Option<u32>,
    /// By SQS queue, in the order of arrival.
    pub arrived: BTreeMap<String, Vec<u32>>,
    fifo_ids: BTreeSet<(String, String)>,
    subscriptions_made: u32,
}

pub fn failure(code: &str) -> Failure {
    Failure::new("send", "", code, "", code == "AccessDenied")
}

impl Aws {
    pub fn change(&mut self, change: &AwsChange) {
        let Found { topics, queues, subscriptions } = &mut self.resources;
        match change.clone() {
            AwsChange::Topic { name, set, .. } => topics.entry(name).or_default().extend(set),
            AwsChange::Queue { name, set, .. } => queues.entry(name).or_default().extend(set),
            AwsChange::Subscription { topic, queue, set, .. } => {
                self.subscriptions_made += 1;
                let new =
                    FoundSubscription { arn: self.subscriptions_made.to_string(), ..FoundSubscription::default() };
                subscriptions.entry((topic, queue)).or_insert(new).attributes.extend(set);
            }
            AwsChange::Unsubscribe { topic, queue, .. } => _ = subscriptions.remove(&(topic, queue)),
        }
    }

    pub fn send(&mut self, target: &Target, entries: &[&Entry], rng: &mut fastrand::Rng) -> Sent {
        match self.weather {
            Weather::Down => return Err(failure("ServiceUnavailable")),
            Weather::Denied if !entries.is_empty() => return Err(failure("AccessDenied")),
            Weather::Throttled if !entries.is_empty() && rng.bool() => return Err(failure("Throttling")),
            _ => {}
        }
        let results = entries.iter().map(|entry| {
            let number = number_in(&entry.envelope.body);
            if self.poison == Some(number) || self.weather == Weather::Patchy && rng.u8(..4) == 0 {
                return Err(failure("InternalError"));
            }
            if entry.fifo.as_ref().is_none_or(|(_, id)| self.fifo_ids.insert((target.name().into(), id.clone()))) {
                self.destinations(target, entry)
                    .into_iter()
                    .for_each(|queue| self.arrived.entry(queue).or_default().push(number));
            }
            Ok(())
        });
        let results = results.collect();
        if self.weather == Weather::Deaf && rng.bool() { Err(failure("RequestTimeout")) } else { Ok(results) }
    }

    fn destinations(&self, target: &Target, entry: &Entry) -> Vec<String> {
        let Target::Topic(topic) = target else { return vec![target.name().into()] };
        let labels = str::from_utf8(entry.envelope.attribute(attribute::TO).unwrap().bytes()).unwrap();
        let passes = |filter: &str| {
            labels
                .trim_matches(['[', ']'])
                .split(',')
                .any(|label| filter.contains(&format!(r#""hopgate_to":[{label}]"#)))
        };
        let subscribed = self
            .resources
            .subscriptions
            .iter()
            .filter(|((from, _), found)| from == topic && passes(&found.attributes["FilterPolicy"]));
        subscribed.map(|((_, queue), _)| queue.clone()).collect()
    }
}
