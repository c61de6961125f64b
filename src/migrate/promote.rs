//! Takes queues through their steps, as `Course::decide` says. All progress is in the applied state, so
//! a new run goes on where one stopped, and the lock is held only during a move.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::{sync::mpsc, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{migration::Migration, prepare::Scope, rollback::DeadLetters, wave::Wave};
use crate::{
    bridge::{self, Polled},
    change::for_each,
    consumer::{Judgement, Verdict},
    mapping::{Layout, Queue, Side, Stage},
    plan::{Applied, Circumstances, Course, Decision, Finding, Move, Moves, Promotion, Snapshot, moves_whole},
    problem::one_line,
    rabbitmq::Lock,
    topology::Topology,
};

const PURPOSE: &str = "`hopgate promote`";
/// A verdict is too old to act on after a longer wait for the lock.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);
const TOPOLOGY_EVERY: Duration = Duration::from_secs(5);
const AFTER_REFUSAL: Duration = Duration::from_secs(15);
/// How long one try at returning messages waits for those that a consumer holds.
const RETURN_PATIENCE: Duration = Duration::from_secs(60);
const AFTER_FAILURE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Footing {
    Soaking,
    Waiting,
    /// It is back at `rabbitmq`, and its messages are on their way.
    Returning,
    Arrived,
    TakenBack,
    Refused,
    TimedOut,
}

impl Footing {
    pub fn is_final(self) -> bool {
        self >= Self::Arrived
    }
}

/// How one queue's promotion stands.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Standing {
    pub stage: Stage,
    #[serde(rename = "outcome")]
    pub footing: Footing,
    pub verdict: Option<Verdict>,
    pub why: String,
    /// The messages that went back to RabbitMQ.
    pub returned: usize,
    #[serde(skip)]
    waiting_since: Option<Instant>,
    #[serde(skip)]
    retry_at: Option<Instant>,
}

/// By queue.
pub type Standings = BTreeMap<String, Standing>;

pub struct Promoter<'a> {
    pub migration: &'a Migration,
    pub course: &'a Course,
    /// How long a queue may wait at one stage, beyond its soak.
    pub timeout: Duration,
    pub lock_timeout: Duration,
    pub stop: &'a CancellationToken,
    /// Called whenever the standings may have changed.
    pub show: &'a dyn Fn(&Standings),
}

/// The systems at one moment.
struct Sight<'a> {
    applied: Applied,
    topology: &'a Topology,
    judgements: BTreeMap<String, Judgement>,
    has_gateway: bool,
}

type Returns = BTreeMap<String, DeadLetters>;

struct Run<'a> {
    promoter: &'a Promoter<'a>,
    standings: RefCell<Standings>,
    /// What was applied when it began.
    first_layout: Layout,
}

fn is_unshareable(layout: &Layout, topology: &Topology, name: &str) -> bool {
    topology.queues.get(name).is_some_and(|real| moves_whole(layout, &layout.queues[name], topology, real).is_some())
}

impl Promoter<'_> {
    pub async fn run(&self, queues: &BTreeSet<String>) -> anyhow::Result<Standings> {
        let (standings, first_layout) = self.begin(queues).await?;
        let run = Run { promoter: self, standings: standings.into(), first_layout };
        let (to_return, mut batches) = mpsc::unbounded_channel();
        let returning = stream::poll_fn(|context| batches.poll_recv(context));
        tokio::join!(run.steer(to_return), returning.for_each_concurrent(None, |batch| run.bring_back(batch)));
        let standings = run.standings.into_inner();
        if !self.stop.is_cancelled() {
            self.end(&standings).await?;
        }
        Ok(standings)
    }

    /// Records the promotion of each queue that has a way to go, and lifts its hold.
    async fn begin(&self, queues: &BTreeSet<String>) -> anyhow::Result<(Standings, Layout)> {
        let (migration, goal) = (self.migration, self.course.goal);
        let (topology, Snapshot { applied, .. }) = migration.broker.survey().await?;
        let has_dead_letters = async |name: &String| {
            let Some(_) = applied.layout.queues.get(name) else { return Ok(false) };
            let [_, queue] = applied.layout.queue_names(name, Side::Live);
            anyhow::Ok(migration.aws.depth(&applied.account, &queue).await?.is_some_and(|depth| depth.total() > 0))
        };
        let (have_dead_letters, now) = (for_each(queues, &has_dead_letters).await?, crate::unix_time());
        let lock = migration.lock(PURPOSE, self.lock_timeout).await?;
        let record = |applied: &mut Applied| {
            for (name, has_dead_letters) in queues.iter().zip(have_dead_letters) {
                let (stage, record) = (applied.stage(name), applied.queues.entry(name.clone()).or_default());
                match &mut record.promotion {
                    Some(_) if stage > goal => record.promotion = None,
                    Some(resumed) => resumed.to = goal,
                    None if stage >= goal => {}
                    None => {
                        let old_dead_letters_until = has_dead_letters.then_some(now);
                        let moves_whole = is_unshareable(&migration.mapping.layout, &topology, name);
                        record.promotion =
                            Some(Promotion { to: goal, old_dead_letters_until, moves_whole, failure: None });
                        record.hold = None;
                    }
                }
            }
        };
        let applied = migration.amend(&lock, record).await?;
        lock.release().await;
        let judgements = Polled::among(&bridge::listen(&migration.broker).await?).judgements(&applied);
        let standing = |name: &String| {
            let (stage, verdict) = (applied.stage(name), judgements.get(name).map(|judgement| judgement.verdict));
            let (footing, why) = match verdict.filter(|verdict| verdict.is_broken()) {
                _ if applied.record(name).promotion.is_some() => (Footing::Waiting, String::new()),
                _ if stage < goal => (Footing::Refused, "nothing has been applied; start `hopgate run --apply`".into()),
                Some(broken) => (Footing::Refused, format!("it was there already, but its SQS consumer is {broken}")),
                None => (Footing::Arrived, "it was there already".into()),
            };
            (name.clone(), Standing { stage, footing, verdict, why, returned: 0, waiting_since: None, retry_at: None })
        };
        Ok((queues.iter().map(standing).collect(), applied.layout))
    }

    /// A promotion that timed out stays on record, so that the next run does not take its stage for proven.
    async fn end(&self, standings: &Standings) -> anyhow::Result<()> {
        let lock = self.migration.lock(PURPOSE, self.lock_timeout).await?;
        let ended = standings.iter().filter(|(_, standing)| standing.footing != Footing::TimedOut);
        let forget = |applied: &mut Applied| {
            ended.for_each(|(name, _)| _ = applied.queues.get_mut(name).map(|record| record.promotion = None))
        };
        self.migration.amend(&lock, forget).await?;
        lock.release().await;
        Ok(())
    }
}

impl Run<'_> {
    fn set(&self, queue: &str, footing: Footing, why: String) {
        let mut standings = self.standings.borrow_mut();
        let Some(standing) = standings.get_mut(queue) else { return };
        let is_waiting = matches!(footing, Footing::Waiting | Footing::Returning);
        let since = standing.waiting_since.filter(|_| standing.footing == footing).unwrap_or_else(Instant::now);
        standing.footing =
            if is_waiting && since.elapsed() >= self.promoter.timeout { Footing::TimedOut } else { footing };
        (standing.why, standing.waiting_since) = (why, is_waiting.then_some(since));
    }

    fn on(&self, footings: &[Footing]) -> Vec<String> {
        let standings = self.standings.borrow();
        standings
            .iter()
            .filter(|(_, standing)| footings.contains(&standing.footing))
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Until every queue's footing is final. A failure of the broker or of AWS is waited out like any other obstacle.
    async fn steer(&self, to_return: mpsc::UnboundedSender<Returns>) {
        let (Promoter { migration, stop, show, .. }, mut known) = (self.promoter, None::<(Instant, Topology)>);
        while !stop.is_cancelled() && self.standings.borrow().values().any(|standing| !standing.footing.is_final()) {
            let round = async {
                let reports = bridge::listen(&migration.broker).await?;
                let (_, topology) = match known.take().filter(|(at, _)| at.elapsed() < TOPOLOGY_EVERY) {
                    Some(fresh) => known.insert(fresh),
                    None => known.insert((Instant::now(), migration.broker.management.topology().await?)),
                };
                let applied = migration.broker.store().load().await?.applied;
                let (judgements, has_gateway) = (Polled::among(&reports).judgements(&applied), !reports.is_empty());
                self.round(Sight { applied, topology, judgements, has_gateway }, &to_return).await
            };
            if let Err(error) = round.await {
                for queue in self.on(&[Footing::Soaking, Footing::Waiting]) {
                    self.set(&queue, Footing::Waiting, one_line(&error));
                }
                sleep(AFTER_FAILURE).await;
            }
            show(&self.standings.borrow());
            sleep(AFTER_FAILURE / 10).await;
        }
    }

    async fn round(&self, mut sight: Sight<'_>, to_return: &mpsc::UnboundedSender<Returns>) -> anyhow::Result<()> {
        let migration = self.promoter.migration;
        if self.decide(&sight).iter().all(Moves::is_empty) {
            return Ok(());
        }
        let lock = migration.lock(PURPOSE, LOCK_PATIENCE).await?;
        let work = async {
            // Someone may have rolled a queue back while this waited.
            sight.applied = migration.broker.store().load().await?.applied;
            let [back, forwards] = self.decide(&sight);
            let note_failures = |applied: &mut Applied| {
                for (name, asked) in &back {
                    let promotion = applied.queues.get_mut(name).and_then(|record| record.promotion.as_mut());
                    promotion.map(|promotion| promotion.failure.get_or_insert_with(|| asked.why.clone()));
                }
            };
            let applied = migration.amend(&lock, note_failures).await?;
            let returns = self.make(back, &lock).await?.into_iter().map(|(name, asked)| {
                self.set(&name, Footing::Returning, asked.why);
                let old_until = applied.record(&name).promotion.and_then(|promotion| promotion.old_dead_letters_until);
                (name, old_until.map_or(DeadLetters::All, DeadLetters::Since))
            });
            let _ = to_return.send(returns.collect());
            for name in self.make(forwards, &lock).await?.into_keys() {
                self.set(&name, Footing::Soaking, String::new());
            }
            anyhow::Ok(())
        };
        let result = work.await;
        lock.release().await;
        result
    }

    /// Brings the standings up to date, and gives the moves back and the moves forwards that are due.
    fn decide(&self, Sight { applied, topology, judgements, has_gateway }: &Sight) -> [Moves; 2] {
        let (Promoter { migration, course, .. }, [mut back, mut forwards]) = (self.promoter, <[Moves; 2]>::default());
        let (layout, now) = (&migration.mapping.layout, crate::unix_time());
        for name in self.on(&[Footing::Soaking, Footing::Waiting, Footing::Arrived]) {
            let (judgement, has_old_consumers) = (judgements.get(&name), topology.old_consumer_count(&name) > 0);
            let moves_whole = is_unshareable(layout, topology, &name);
            // What was applied since this command read the mapping must not be undone.
            let [first, present] = [&self.first_layout, &applied.layout]
                .map(|layout| layout.queues.get(&name).map(|queue| Queue { stage: Stage::RabbitMq, ..queue.clone() }));
            let keeps_settings = first != present;
            let circumstances =
                Circumstances { judgement, moves_whole, has_old_consumers, has_gateway: *has_gateway, now };
            let Standing { footing, why, retry_at, .. } = {
                let mut standings = self.standings.borrow_mut();
                let standing = standings.get_mut(&name).expect("`on` has listed it");
                (standing.stage, standing.verdict) =
                    (applied.stage(&name), judgement.map(|judgement| judgement.verdict));
                standing.clone()
            };
            match course.decide(&name, applied, &circumstances) {
                Decision::TakeBack(_) | Decision::Advance(_) if retry_at.is_some_and(|at| Instant::now() < at) => {
                    self.set(&name, Footing::Waiting, why)
                }
                // A queue that has arrived is watched for as long as there is someone to go back to.
                Decision::TakeBack(why) if footing != Footing::Arrived || has_old_consumers => {
                    back.insert(name, Move { stage: Stage::RabbitMq, why, keeps_settings });
                }
                _ if footing == Footing::Arrived && applied.stage(&name) >= course.goal => {}
                Decision::Advance(stage) => {
                    _ = forwards.insert(name, Move { stage, why: migration.author.why(), keeps_settings })
                }
                Decision::Soak => self.set(&name, Footing::Soaking, String::new()),
                Decision::Wait(why) => self.set(&name, Footing::Waiting, why),
                Decision::Arrive => {
                    self.set(&name, Footing::Arrived, judgement.map(|good| good.evidence.clone()).unwrap_or_default())
                }
                Decision::TakeBack(why) | Decision::Leave(why) => self.set(&name, Footing::TakenBack, why),
            }
        }
        [back, forwards]
    }

    /// Makes the moves, and returns those that were not refused.
    async fn make(&self, moves: Moves, lock: &Lock) -> anyhow::Result<Moves> {
        let (migration, mut wave) = (self.promoter.migration, Wave::new(moves));
        migration.prepare_wave(&mut wave).await?;
        migration.apply_wave(&mut wave, lock).await?;
        for (name, refusals) in &wave.refused {
            self.obstructed(name, refusals, Footing::Waiting, Footing::Refused, "");
            self.standings
                .borrow_mut()
                .entry(name.clone())
                .and_modify(|standing| standing.retry_at = Some(Instant::now() + AFTER_REFUSAL));
        }
        for (name, made) in &wave.moves {
            self.standings.borrow_mut().entry(name.clone()).and_modify(|standing| standing.stage = made.stage);
        }
        Ok(wave.moves)
    }

    /// Puts the queue on one footing if its obstacles will pass, and otherwise on the other.
    fn obstructed(&self, queue: &str, obstacles: &[Finding], passing: Footing, lasting: Footing, lead: &str) {
        let Some(worst) = obstacles.iter().min_by_key(|obstacle| obstacle.will_pass) else { return };
        let about = if worst.about == queue { String::new() } else { format!("{}: ", worst.about) };
        let why = format!("{lead}{about}{}; {}", worst.text, worst.remedy);
        self.set(queue, if worst.will_pass { passing } else { lasting }, why);
    }

    /// Returns the queues' messages. A broken consumer may hold them, so that can take many tries.
    async fn bring_back(&self, mut queues: Returns) {
        let Promoter { migration, timeout, stop, .. } = self.promoter;
        let failures: BTreeMap<_, _> =
            queues.keys().map(|name| (name.clone(), self.standings.borrow()[name].why.clone())).collect();
        while !queues.is_empty() && !stop.is_cancelled() {
            let results = migration.return_messages(&queues, RETURN_PATIENCE.min(*timeout), stop).await;
            for (name, failure) in failures.iter().filter(|(name, _)| queues.contains_key(*name)) {
                let (returned, obstacles) = match &results {
                    Ok(results) => (results[name].returned, results[name].incomplete.clone()),
                    Err(error) => (0, vec![Finding::new(name, one_line(error), "run the command again").passing()]),
                };
                self.standings.borrow_mut().entry(name.clone()).and_modify(|standing| standing.returned += returned);
                if obstacles.is_empty() {
                    self.set(name, Footing::TakenBack, failure.clone());
                }
                self.obstructed(name, &obstacles, Footing::Returning, Footing::TakenBack, &format!("{failure}; "));
            }
            let returning = self.on(&[Footing::Returning]);
            queues.retain(|name, _| returning.contains(name));
            if !queues.is_empty() {
                // A failure here shows as the obstacle that it leaves.
                let _ = self.delete_drained_taps().await;
                sleep(AFTER_FAILURE).await;
            }
        }
    }

    /// A tap that had not drained when its queue went back stays until a later change deletes it.
    async fn delete_drained_taps(&self) -> anyhow::Result<()> {
        let migration = self.promoter.migration;
        if migration.broker.store().load().await?.applied.taps.iter().any(|tap| tap.retired) {
            let lock = migration.lock(PURPOSE, LOCK_PATIENCE).await?;
            migration.apply(&migration.prepare(Scope::Move(&Moves::new())).await?, &lock).await?;
            lock.release().await;
        }
        Ok(())
    }
}
