//! Does the I/O that one route's machine asks for, and tells it what happened. It decides nothing.

use std::{
    panic::resume_unwind,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::mpsc::{UnboundedSender, unbounded_channel},
    task::{JoinError, JoinSet},
    time::sleep_until,
};
use tracing::Instrument;

use super::{
    calls,
    channel::{Channel, Order},
    replica::{Replica, Running},
    sync::locked,
};
use crate::route::{Action, Event, Machine};

/// Keeps a burst of deliveries from delaying the first requests.
const DELIVERIES_PER_TURN: usize = 100;
/// How often the route's health is worked out while deliveries and results stream in.
const HEALTH_EVERY: Duration = Duration::from_millis(100);

fn joined(result: Result<Event, JoinError>) -> Event {
    result.unwrap_or_else(|error| resume_unwind(error.into_panic()))
}

pub async fn drive(replica: &Arc<Replica>, running: &Arc<Running>) {
    let (mut conditions, now) = (running.conditions.subscribe(), Instant::now());
    let first = conditions.borrow_and_update().clone();
    let mut machine = Machine::new(
        running.route.clone(),
        replica.shared.clone(),
        running.counters.clone(),
        first,
        fastrand::u64(..),
        now,
    );
    let (mut calls, mut parks, mut channel) = (JoinSet::new(), JoinSet::new(), JoinSet::new());
    let (mut orders, mut events, mut deliveries) = (None, unbounded_channel().1, unbounded_channel().1);
    let (mut actions, mut arrived, mut is_told_to_stop, mut next_health) = (Vec::new(), Vec::new(), false, now);
    let (mut timer, mut stop) = (pin!(sleep_until(now.into())), pin!(running.stop.cancelled()));
    loop {
        let now = Instant::now();
        let wake = machine.poll(now, &mut actions).into();
        for action in actions.drain(..) {
            let owned = || (replica.clone(), running.clone());
            let order = |order| _ = orders.as_ref().map(|orders: &UnboundedSender<_>| orders.send(order));
            match action {
                Action::Open(opening) => {
                    let ((ordered, to_obey), (told, to_tell), (delivered, inbox)) =
                        (unbounded_channel(), unbounded_channel(), unbounded_channel());
                    let (replica, route) = (replica.clone(), running.route.clone());
                    channel.spawn(
                        Channel { replica, route, events: told }.run(opening, to_obey, delivered).in_current_span(),
                    );
                    (orders, events, deliveries) = (Some(ordered), to_tell, inbox);
                }
                Action::Consume(prefetch) => order(Order::Consume(prefetch)),
                Action::Cancel => order(Order::Cancel),
                Action::Ack(ack) => order(Order::Ack(ack)),
                Action::Close => (orders, parks, deliveries) = (None, JoinSet::new(), unbounded_channel().1),
                Action::Send(request) => _ = calls.spawn(calls::send(owned(), request)),
                Action::Probe(request) => _ = calls.spawn(calls::probe(owned(), request)),
                Action::Check => _ = calls.spawn(calls::check(owned()).in_current_span()),
                Action::Park(job) => _ = parks.spawn(calls::park(replica.clone(), job)),
            }
        }
        if now >= next_health {
            (*locked(&running.health), next_health) = (machine.health(now), now + HEALTH_EVERY);
        }
        if machine.is_stopped() {
            return;
        }
        if timer.deadline() > wake || timer.is_elapsed() {
            timer.as_mut().reset(wake);
        }
        let event = tokio::select! {
            biased;
            () = &mut stop, if !is_told_to_stop => {
                is_told_to_stop = true;
                Event::Stop
            }
            Ok(()) = conditions.changed() => Event::Conditions(conditions.borrow_and_update().clone()),
            Some(event) = events.recv() => {
                // What the broker delivered before it said this is handled first.
                std::iter::from_fn(|| deliveries.try_recv().ok()).for_each(|delivery| machine.handle(Event::Delivered(delivery), Instant::now()));
                event
            }
            Some(Err(error)) = channel.join_next() => joined(Err(error)),
            Some(parked) = parks.join_next() => joined(parked),
            Some(first) = calls.join_next() => {
                let now = Instant::now();
                for event in std::iter::successors(Some(first), |_| calls.try_join_next()).map(joined) {
                    if !matches!(event, Event::Sent(_, Ok(_))) {
                        next_health = now;
                    }
                    machine.handle(event, now);
                }
                continue;
            }
            1.. = deliveries.recv_many(&mut arrived, DELIVERIES_PER_TURN) => {
                let now = Instant::now();
                arrived.drain(..).for_each(|delivery| machine.handle(Event::Delivered(delivery), now));
                continue;
            }
            () = &mut timer => continue,
        };
        next_health = now;
        machine.handle(event, Instant::now());
    }
}
