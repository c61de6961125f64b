//! What a promotion does next with one queue.

use std::time::Duration;

use super::state::Applied;
use crate::{
    consumer::{Judgement, Verdict},
    mapping::Stage,
};

/// The way that every selected queue takes.
#[derive(Clone, Debug)]
pub struct Course {
    pub goal: Stage,
    /// The stages on the way, in rising order.
    pub steps: Vec<Stage>,
    /// The least time at each stage.
    pub soak: Duration,
}

/// What is known of the queue now.
pub struct Circumstances<'a> {
    /// The gateways' latest, if it is fresh.
    pub judgement: Option<&'a Judgement>,
    /// Whether it can only move whole, as an ordered queue does.
    pub moves_whole: bool,
    pub has_old_consumers: bool,
    pub has_gateway: bool,
    /// Seconds since 1970.
    pub now: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Advance(Stage),
    /// Its time at this stage is not over.
    Soak,
    /// It would advance or arrive but for this.
    Wait(String),
    Arrive,
    /// Roll it back, or finish doing that, for this reason.
    TakeBack(String),
    /// Someone else has taken it back.
    Leave(String),
}

impl Course {
    fn after(&self, stage: Stage, moves_whole: bool) -> Option<Stage> {
        let is_possible = |step: &Stage| !moves_whole || !matches!(step, Stage::Share(..100));
        // `sqs` is reached from 100%.
        let steps =
            self.steps.iter().copied().chain([Stage::FULL]).filter(|step| *step < self.goal).filter(is_possible);
        steps.chain([self.goal]).find(|step| *step > stage)
    }

    pub fn decide(&self, queue: &str, applied: &Applied, circumstances: &Circumstances) -> Decision {
        let &Circumstances { judgement, moves_whole, has_old_consumers, has_gateway, now } = circumstances;
        let (stage, record) = (applied.stage(queue), applied.record(queue));
        let moves_whole = moves_whole || record.promotion.as_ref().is_some_and(|promotion| promotion.moves_whole);
        match (record.promotion.map(|promotion| promotion.failure), record.hold) {
            (Some(Some(failure)), _) => return Decision::TakeBack(failure),
            (_, Some(hold)) => return Decision::Leave(hold.description()),
            (None, None) => return Decision::Leave("another command has ended its promotion".into()),
            (Some(None), None) => {}
        }
        if !has_gateway {
            return Decision::Wait("no gateway is reporting; start `hopgate run`".into());
        }
        let next = self.after(stage, moves_whole);
        let go_on = || match next {
            Some(next) if has_old_consumers && (next == Stage::Sqs || next == Stage::FULL && moves_whole) => {
                Decision::Wait(format!("stop its old consumers, and it will go on to {next}"))
            }
            Some(next) => Decision::Advance(next),
            None => Decision::Arrive,
        };
        // A mirror that is not one of the steps proves nothing.
        if stage == Stage::RabbitMq || stage == Stage::Mirror && self.goal != stage && !self.steps.contains(&stage) {
            return go_on();
        }
        let judgement = judgement.filter(|judgement| judgement.stage == stage);
        if let Some(broken) = judgement.filter(|judgement| judgement.is_confirmed) {
            return Decision::TakeBack(format!(
                "its SQS consumer was {} at {stage}: {}",
                broken.verdict, broken.evidence
            ));
        }
        if now < record.moved_at.unwrap_or(0) + self.soak.as_secs() {
            return Decision::Soak;
        }
        match judgement {
            Some(good) if good.verdict == Verdict::Healthy && good.is_working => go_on(),
            Some(pausing) if pausing.verdict == Verdict::Healthy => {
                Decision::Wait("its SQS consumer has yet to be seen at work after the soak".into())
            }
            _ if matches!(stage, Stage::Share(..100)) && !has_old_consumers => Decision::Wait(
                "a share takes nothing while no old consumer reads; start one, or use --steps 100".into(),
            ),
            Some(new) if new.verdict == Verdict::Unproven => {
                Decision::Wait("its SQS consumer is unproven: it has yet to handle enough at this stage".into())
            }
            Some(other) => Decision::Wait(format!("its SQS consumer is {}", other.verdict)),
            None => Decision::Wait("there is no verdict on its SQS consumer yet".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{mapping::tests::layout, plan::Promotion};

    /// The decision for a queue that has been at the stage for this many seconds of a soak of 60.
    fn decide(stage: &str, seconds: u64, judged: Option<(Verdict, &str)>, moves_whole: bool) -> Decision {
        let course =
            Course { goal: Stage::Sqs, steps: vec![Stage::Share(5), Stage::Share(50)], soak: Duration::from_secs(60) };
        let mut applied = Applied {
            layout: layout(&format!(
                "exchanges: {{x: {{type: fanout}}}}\nqueues: {{q: {{stage: {stage}, bindings: [{{exchange: x}}]}}}}"
            )),
            ..Applied::default()
        };
        let record = applied.queues.entry("q".into()).or_default();
        record.promotion =
            Some(Promotion { to: Stage::Sqs, old_dead_letters_until: None, moves_whole: false, failure: None });
        record.moved_at = Some(1000);
        let judgement = judged.map(|(verdict, stage)| Judgement {
            verdict,
            evidence: String::new(),
            stage: stage.parse().unwrap(),
            handled: 0,
            is_working: true,
            is_suspect: verdict.is_broken(),
            is_confirmed: verdict.is_broken(),
        });
        let (judgement, now) = (judgement.as_ref(), 1000 + seconds);
        course.decide(
            "q",
            &applied,
            &Circumstances { judgement, moves_whole, has_old_consumers: true, has_gateway: true, now },
        )
    }

    #[test]
    fn a_queue_advances_only_after_a_soak_that_ends_healthy_at_that_stage() {
        use {Decision::*, Verdict::*};
        assert_eq!(decide("rabbitmq", 0, None, false), Advance(Stage::Share(5)));
        assert_eq!(decide("mirror", 0, Some((Absent, "mirror")), false), Advance(Stage::Share(5)));
        assert_eq!(decide("rabbitmq", 0, None, true), Wait("stop its old consumers, and it will go on to 100%".into()));
        assert_eq!(decide("5%", 59, Some((Healthy, "5%")), false), Soak);
        assert_eq!(decide("5%", 60, Some((Healthy, "5%")), false), Advance(Stage::Share(50)));
        assert_eq!(decide("70%", 60, Some((Healthy, "70%")), false), Advance(Stage::FULL));
        assert_eq!(decide("sqs", 60, Some((Healthy, "sqs")), false), Arrive);
        for judged in [None, Some((Healthy, "5%")), Some((Unproven, "50%")), Some((Behind, "50%"))] {
            assert!(matches!(decide("50%", 600, judged, false), Wait(_)));
        }
        assert!(matches!(decide("50%", 1, Some((Failing, "50%")), false), TakeBack(_)));
    }
}
