//! What must hold at the end of every history.

use std::collections::{BTreeMap, BTreeSet};

use super::{broker::Message, world::World};
use crate::mapping::Side;

/// Each queue, with its exchange and binding key. `ordered` keeps the order of each routing key.
pub const QUEUES: [(&str, &str, &str); 3] = [("some", "x", "a"), ("all", "x", "#"), ("ordered", "fifo", "#")];

/// What producers published.
#[derive(Default)]
pub struct Ledger {
    /// By queue, the messages that it must get, in order.
    owed: BTreeMap<&'static str, Vec<Message>>,
}

/// What the faults of a history excuse.
#[derive(Clone, Copy, Default)]
pub struct Excused {
    pub repeats: bool,
    pub disorder: bool,
    /// A deleted exchange has no bindings, so for a moment the broker routes to nobody.
    pub unrouted: bool,
}

impl Ledger {
    pub fn publish(&mut self, world: &World, message: &Message, excused: Excused) {
        let (reached, state) = (world.broker().publish(message), world.state.borrow());
        for (queue, ..) in QUEUES
            .into_iter()
            .filter(|(_, exchange, key)| *exchange == message.exchange && ["#", message.key].contains(key))
        {
            let taps = state.applied.taps.iter().filter(|tap| tap.side == Side::Live && tap.serves(queue));
            let is_routed = reached.contains(queue) || taps.into_iter().any(|tap| reached.contains(&tap.name));
            assert!(is_routed || excused.unrouted, "{} went nowhere for {queue}", message.number);
            self.owed.entry(queue).or_default().extend(is_routed.then(|| message.clone()));
        }
    }

    pub fn check(&self, world: &World, excused: Excused) {
        let (broker, aws, parked) = (world.broker(), world.aws.borrow(), world.parked.borrow());
        assert_eq!(broker.dead_letters, [0; 0], "hopgate's returns took messages past their delivery limit");
        for (queue, owed) in &self.owed {
            let in_sqs =
                aws.arrived.get(*queue).or(aws.arrived.get(&format!("{queue}.fifo"))).cloned().unwrap_or_default();
            let parked: Vec<_> =
                parked.iter().filter(|(_, to)| to.iter().any(|to| to == queue)).map(|(number, _)| *number).collect();
            let mut surplus = BTreeMap::<u32, i32>::new();
            owed.iter().for_each(|message| *surplus.entry(message.number).or_default() -= 1);
            for number in in_sqs.iter().chain(&parked).chain(broker.handled.get(*queue).into_iter().flatten()) {
                *surplus
                    .get_mut(number)
                    .unwrap_or_else(|| panic!("{queue} got {number}, which its bindings do not match")) += 1;
            }
            for (number, surplus) in surplus {
                assert!(surplus >= 0, "{queue} lost {number}");
                // A copy that an alarm holds up cannot be called back, and may be parked after its original was returned.
                let was_held_up =
                    parked.contains(&number) && owed.iter().any(|sent| sent.number == number && sent.is_oversized);
                assert!(surplus == 0 || excused.repeats || was_held_up, "{queue} got {number} twice, with no fault");
            }
            let is_bad = |number: &u32| {
                aws.poison == Some(*number) || owed.iter().any(|sent| sent.number == *number && sent.is_oversized)
            };
            // A tap that must stop in an outage parks the copies that it could not prove delivered.
            let is_copy = |number: &u32| excused.repeats && in_sqs.contains(number);
            assert!(
                excused.disorder || parked.iter().all(|number| is_bad(number) || is_copy(number)),
                "{queue} had good messages parked: {parked:?}"
            );
            if *queue == "ordered" && !excused.disorder {
                let (mut seen, mut latest) = (BTreeSet::new(), BTreeMap::new());
                for number in in_sqs.into_iter().filter(|number| seen.insert(*number)) {
                    let key = owed.iter().find(|message| message.number == number).unwrap().key;
                    assert!(latest.insert(key, number) < Some(number), "{number} was overtaken");
                }
            }
        }
    }
}
