//! The gateway's main loop. What a command checked once, this goes on checking: the applied state,
//! the broker's bindings and policies, and the AWS account.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{bail, ensure};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{poller, replica::Replica, reporter, supervisor::Supervisor, survey::Survey, sync::locked, upkeep};
use crate::{
    mapping::{Side, Stage},
    plan::{self, Account, Snapshot, drift, harmful_policy},
    problem::{Problem, one_line},
    route::{Conditions, Route, routes},
    topology::Topology,
};

/// How soon a replica notices a new applied state.
const FOLLOW: Duration = Duration::from_millis(500);
/// The least time between looks at the bindings, and between whole readings. A broker that is slow to
/// answer is asked less often, so that this takes only a small part of its time.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const READ_EVERY: Duration = Duration::from_secs(5);
const READ_AT_LEAST_EVERY: Duration = Duration::from_secs(60);
const ACCOUNT_EVERY: Duration = Duration::from_secs(30);
const ALARM: &str = "RabbitMQ has a memory or disk alarm, so nothing can be parked until it ends; other messages flow";

/// Runs until `stop`, and then drains.
pub async fn run(replica: Arc<Replica>, stop: CancellationToken) -> anyhow::Result<()> {
    let (own_account, mut follower) = (Mutex::new(None), Follower::new(&replica));
    let following = async {
        find_account(&replica, &own_account).await;
        tokio::select! {
            failed = follower.follow(&own_account) => failed,
            never = watch_account(&replica, &own_account) => match never {},
            never = replica.shares.run(&replica.broker) => match never {},
            never = poller::run(&replica) => match never {},
        }
    };
    let mut reporting = std::pin::pin!(reporter::publish(&replica));
    let result = tokio::select! {
        result = stop.run_until_cancelled(following) => result,
        never = &mut reporting => match never {},
    };
    info!("draining");
    // A route gives up by itself after the timeout, unless the broker has stopped answering.
    let patience =
        replica.shared.settings.drain_timeout + replica.aws.settings.attempt_timeout + Duration::from_secs(2);
    let drained = tokio::select! {
        drained = timeout(patience, follower.supervisor.stop()) => drained,
        never = reporting => match never {},
    };
    if drained.is_err() {
        warn!("RabbitMQ did not answer; it will deliver again whatever was not acked");
    }
    result.map_or(Ok(()), |failed| failed.map(drop))
}

/// If STS cannot say, the last answer stands. Every call is pinned to the applied account in any case.
async fn find_account(replica: &Replica, known: &Mutex<Option<Account>>) {
    if let Ok(Ok(account)) = timeout(replica.aws.settings.connect_timeout, replica.aws.account()).await {
        *locked(known) = Some(account);
    }
}

async fn watch_account(replica: &Replica, known: &Mutex<Option<Account>>) -> Infallible {
    loop {
        sleep(ACCOUNT_EVERY).await;
        find_account(replica, known).await;
    }
}

struct Follower<'a> {
    replica: &'a Arc<Replica>,
    supervisor: Supervisor,
    survey: Survey,
    routes: BTreeMap<String, (Route, Conditions)>,
    bindings: String,
    next_look: Instant,
    next_reading: Instant,
    needs_upkeep: bool,
    upkeep_failure: Option<String>,
    /// What the last reading found to warn of, and all that is in the log.
    warnings: BTreeSet<String>,
    logged: BTreeSet<String>,
}

impl<'a> Follower<'a> {
    fn new(replica: &'a Arc<Replica>) -> Self {
        Self {
            replica,
            supervisor: Supervisor::default(),
            survey: Survey::default(),
            routes: BTreeMap::new(),
            bindings: String::new(),
            next_look: Instant::now(),
            next_reading: Instant::now(),
            needs_upkeep: false,
            upkeep_failure: None,
            warnings: BTreeSet::new(),
            logged: BTreeSet::new(),
        }
    }

    async fn follow(&mut self, own_account: &Mutex<Option<Account>>) -> anyhow::Result<Infallible> {
        let replica = self.replica;
        loop {
            let reading = self.read_if_due().await;
            let failure = reading.as_ref().err().map(|error| one_line(error));
            let state = match reading {
                Ok(Some((topology, state))) => self.take_in(&topology, state)?,
                _ => replica.state(),
            };
            replica.share_quotas(&state.applied.account);
            self.direct_routes(&state, locked(own_account).as_ref());
            *locked(&replica.state) = state;
            self.note(failure);
            if std::mem::take(&mut self.needs_upkeep) {
                let result = upkeep::run(replica).await;
                self.upkeep_failure = result.as_ref().err().map(|error| one_line(error));
                self.next_reading = match result {
                    Ok(true) => Instant::now(),
                    Ok(false) => self.next_reading.min(self.next_look + LOOK_EVERY),
                    Err(_) => Instant::now() + READ_EVERY,
                };
            }
            sleep(FOLLOW).await;
        }
    }

    /// A whole reading, if the state or a binding has changed, or the last one is getting old.
    async fn read_if_due(&mut self) -> anyhow::Result<Option<(Topology, Snapshot)>> {
        let (broker, known, started) = (&self.replica.broker, self.replica.state(), Instant::now());
        let mut is_due = started >= self.next_reading || broker.store().has_changed(&known).await?;
        if started >= self.next_look {
            let bindings = broker.management.bindings_digest().await?;
            self.next_look = started + (started.elapsed() * 10).clamp(LOOK_EVERY, LOOK_EVERY * 3);
            if std::mem::replace(&mut self.bindings, bindings) != self.bindings {
                (is_due, self.next_reading) = (true, started);
            }
        }
        if !is_due {
            return Ok(None);
        }
        let (topology, state) = broker.survey().await?;
        match (state.revision, known.revision) {
            (0, 0) if self.replica.is_applying() => return Ok(None),
            (0, 0) => bail!("nothing has been applied yet; waiting for `hopgate apply`"),
            (0, _) => bail!(Problem::new(
                "the management API shows no applied state, so the last one is kept",
                "check rabbitmq.management_url"
            )),
            _ => self.next_reading = Instant::now() + (started.elapsed() * 20).clamp(READ_EVERY, READ_AT_LEAST_EVERY),
        }
        Ok(Some((topology, state)))
    }

    fn take_in(&mut self, topology: &Topology, state: Snapshot) -> anyhow::Result<Arc<Snapshot>> {
        let (Replica { broker, aws, .. }, applied) = (&**self.replica, &state.applied);
        let (names, region) = (&broker.names, &applied.account.region);
        let cause = format!("the mapping was applied in {region}, and this process is set to {}", aws.region);
        ensure!(region.is_empty() || *region == aws.region, Problem::new(cause, format!("set aws.region to {region}")));
        if state.revision != self.replica.state().revision {
            info!(revision = state.revision, "following the applied state");
        }
        self.routes = routes(names, applied, topology);
        self.replica.shares.note_leases(topology);
        self.survey.record(
            &self.replica.metrics,
            names,
            applied,
            topology,
            self.routes.values().map(|(route, _)| route),
        );
        let polls = plan::polls(applied, aws.delays(&applied.account), |queue| topology.old_consumer_count(queue) > 0);
        let (heard, own) = (locked(&self.replica.hearing).polled.clone(), locked(&self.replica.sightings).clone());
        *locked(&self.replica.sightings) = applied.sight(topology, &[&own, &heard.sightings], crate::unix_time());
        *locked(&self.replica.polls) = polls.into();
        self.needs_upkeep = !plan::upkeep(names, applied, topology, &|_| true).is_empty();
        self.upkeep_failure.take_if(|_| !self.needs_upkeep);

        let parking = harmful_policy(topology, &names.parking_queue());
        let mut defects = Vec::from_iter(parking.map(|problem| format!("{}: {}", names.parked(), one_line(&problem))));
        // The routes report the repairs that are about their own queues.
        let due = plan::repairs(names, applied, &applied.layout, topology, &|_| false).into_iter();
        defects
            .extend(due.filter(|repair| !self.routes.contains_key(&repair.about)).filter_map(|repair| repair.defect()));
        let of_routes = self.routes.iter().filter_map(|(queue, (_, conditions))| {
            Some(format!("{queue}: {}", one_line(conditions.obstacle.as_ref().or(conditions.defect.as_ref())?)))
        });
        self.warnings = of_routes.chain(defects.clone()).collect();
        if !self.warnings.is_empty() {
            self.next_reading = self.next_reading.min(self.next_look + LOOK_EVERY);
        }
        let is_moved = |name: &str| !applied.layout.queues.contains_key(name) || applied.stage(name) >= Stage::FULL;
        let drift = drift(&applied.layout, applied, topology).into_iter().filter(|finding| is_moved(&finding.about));
        self.warnings.extend(drift.filter(|_| !self.needs_upkeep).map(|finding| finding.to_string()));
        *locked(&self.replica.defects) = defects;
        Ok(state.into())
    }

    fn direct_routes(&mut self, state: &Snapshot, own_account: Option<&Account>) {
        let (applied, has_alarm) = (&state.applied.account, self.replica.publisher.is_blocked());
        let mismatch = own_account.filter(|own| own.id != applied.id && !self.routes.is_empty()).map(|own| {
            let cause =
                format!("the mapping was applied in account {}, and these credentials are for {}", applied.id, own.id);
            Problem::new(cause, "give the gateway credentials for the applied account")
        });
        self.warnings.extend(mismatch.as_ref().map(|problem| one_line(problem)));
        // A suspicion stands until there is newer evidence, however old it is.
        let polled = locked(&self.replica.hearing).polled.clone();
        let suspects =
            polled.judged(&state.applied).filter(|(look, judgement)| judgement.is_suspect && look.side == Side::Live);
        let suspects: BTreeSet<_> = suspects.map(|(look, _)| look.queue.as_str()).collect();
        let adjust = |queue: &str, read: &Conditions| {
            let (obstacle, has_suspect_consumer) =
                (mismatch.clone().or(read.obstacle.clone()), suspects.contains(queue));
            let mut conditions = Conditions { obstacle, has_alarm, has_suspect_consumer, ..read.clone() };
            if let Some((defect, why)) = conditions.defect.as_mut().zip(self.upkeep_failure.as_ref()) {
                defect.remedy.clone_from(why);
            }
            conditions
        };
        self.supervisor.adopt(self.replica, applied, &self.routes, adjust);
    }

    /// Logs each warning once for as long as it lasts.
    fn note(&mut self, failure: Option<String>) {
        let alarm = self.replica.publisher.is_blocked().then(|| ALARM.into());
        let now: BTreeSet<_> = self
            .warnings
            .iter()
            .cloned()
            .chain([failure.clone(), self.upkeep_failure.clone(), alarm].into_iter().flatten())
            .collect();
        now.difference(&self.logged).for_each(|warning| warn!("{warning}"));
        self.logged = now;
        let mut reading = locked(&self.replica.reading);
        *reading = (if failure.is_some() { reading.0 } else { Instant::now() }, failure);
    }
}
