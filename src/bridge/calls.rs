//! A route's calls to AWS and to the parking queue. Each ends in an event for its machine.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::warn;

use super::replica::{Replica, Running};
use crate::{
    message::{Field, Property},
    plan::{Mark, PathCheck, Snapshot, Sought, Tap, check_paths},
    problem::one_line,
    request::Sent,
    route::{BLOCKED_BY_ALARM, Event, Outgoing, Parking, Request},
};

/// A check does not wait longer than this for the management API.
const STATE_PATIENCE: Duration = Duration::from_secs(2);

type Caller = (Arc<Replica>, Arc<Running>);

pub async fn send(caller: Caller, mut request: Request) -> Event {
    let sent = match &caller.0.shared_cache {
        None => attempt(&caller, &mut request).await,
        Some(cache) => {
            let ids: Vec<_> = request.jobs.iter().map(Outgoing::shared_id).collect();
            let served = cache.served(&ids).await;
            request.jobs.iter_mut().zip(served).for_each(|(job, served)| job.is_duplicate = served);
            let sent = attempt(&caller, &mut request).await;
            let accepted = ids.iter().zip(sent.iter().flatten()).filter(|(_, result)| result.is_ok());
            cache.record(accepted.filter_map(|(id, _)| id.as_ref())).await;
            sent
        }
    };
    Event::Sent(request, sent)
}

async fn attempt((replica, running): &Caller, request: &mut Request) -> Sent {
    for job in request.jobs.iter_mut().filter(|job| !job.is_duplicate) {
        if let Some((claim, body)) = &job.upload {
            replica.aws.put(claim, body.clone()).await?;
            job.upload = None;
        }
    }
    let entries: Vec<_> = request.jobs.iter().filter(|job| !job.is_duplicate).map(|job| &job.entry).collect();
    let mut answers = Vec::new().into_iter();
    if !entries.is_empty() {
        let (started, sent) = (Instant::now(), replica.aws.send(&running.account, &request.target, &entries).await);
        running.histograms.latency.observe(started.elapsed().as_secs_f64());
        running.histograms.batch_fill.observe(entries.len() as f64);
        answers = sent?.into_iter();
    }
    Ok(request.jobs.iter().flat_map(|job| if job.is_duplicate { Some(Ok(())) } else { answers.next() }).collect())
}

pub async fn probe((replica, running): Caller, request: Request) -> Event {
    let result = replica.aws.probe(&running.account, &request.target).await;
    Event::Sent(request, result.map(|()| Vec::new()))
}

pub async fn park(replica: Arc<Replica>, job: Parking) -> Event {
    let mut message = job.parked.clone().wrap();
    message.set(Property::Timestamp, Field::Number(crate::unix_time()));
    let result = replica.publisher.publish(&replica.broker.names.parked(), message, true).await;
    let why = |error| match replica.publisher.is_blocked() {
        true => BLOCKED_BY_ALARM.into(),
        false => format!("cannot park, so the message stays in its queue: {}", one_line(&error)),
    };
    Event::Parked(job, result.map_err(why))
}

pub async fn check((replica, running): Caller) -> Event {
    let Some(tap) = running.route.as_tap() else { return Event::Checked(Ok(Vec::new())) };
    let found = match replica.aws.find(&running.account, &Sought::for_taps([tap]), &|| ()).await {
        Ok(found) => found,
        Err(failure) => return Event::Checked(Err(failure)),
    };
    // `apply` dates a repair before it makes it, so a state that is read after AWS shows any repair.
    let mut state = (*replica.state()).clone();
    let newer = async {
        if replica.broker.store().has_changed(&state).await.ok()? {
            replica.broker.store().load().await.ok()
        } else {
            None
        }
    };
    if let Some(newer) =
        tokio::time::timeout(STATE_PATIENCE, newer).await.ok().flatten().filter(|newer| newer.revision > 0)
    {
        state = newer;
    }
    let (delay, now) = (replica.aws.delays(&running.account).filter.as_secs(), crate::unix_time());
    if delay > 0 {
        let checks = check_paths(tap, &found, &state, delay, now);
        if let Err(error) = remember_blockages(&replica, tap, &checks, &mut state, now).await {
            warn!("{}", one_line(&error));
        }
    }
    Event::Checked(Ok(check_paths(tap, &found, &state, delay, now)))
}

/// Marks when a way was blocked and when it was repaired, so that a restart does not cut the wait short.
async fn remember_blockages(
    replica: &Replica,
    tap: &Tap,
    checks: &[PathCheck],
    state: &mut Snapshot,
    now: u64,
) -> anyhow::Result<()> {
    let (mut added, mut removed) = (Vec::new(), Vec::new());
    for (member, check) in tap.members.iter().zip(checks) {
        let (ends, is_blocked) = (tap.path_to(member), check.blockage.as_ref().is_some_and(|why| why.misses_messages));
        match (is_blocked, state.marks.contains(&Mark::blocked(&ends))) {
            (true, false) => added.push(Mark::blocked(&ends)),
            (false, true) => {
                added.push(Mark::repaired(&ends, now));
                let earlier =
                    state.repairs_seen(&ends).into_iter().filter(|(_, time)| *time < now).map(|(mark, _)| mark);
                removed.extend(earlier.chain([Mark::blocked(&ends)]));
            }
            _ => {}
        }
    }
    state.marks.extend(added.iter().cloned());
    for mark in &added {
        replica.broker.store().mark(mark).await?;
    }
    if removed.is_empty() { Ok(()) } else { replica.broker.store().unmark(&removed).await }
}
