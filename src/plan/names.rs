//! The names and arguments of hopgate's own objects in the broker.

use serde_json::json;

use crate::{
    mapping::{MirrorBound, Side, shorten},
    topology::{Arguments, QueueInfo},
};

/// Out of reach on every version. -1 means no limit from 4.0, but drops at once before that.
pub const NO_DELIVERY_LIMIT: i32 = i32::MAX;
/// Leaves room for the rest of a name within AMQP's 255 bytes.
const MAX_PART: usize = 180;

/// One installation's names. A rehearsal has a namespace of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct Names(String);

impl Default for Names {
    fn default() -> Self {
        Self("hopgate".into())
    }
}

fn queue(name: String, arguments: serde_json::Value) -> QueueInfo {
    let arguments: Arguments = arguments.as_object().cloned().unwrap_or_default();
    QueueInfo { name, durable: true, arguments, ..QueueInfo::default() }
}

impl Names {
    pub fn scratch(id: &str) -> Self {
        Self(format!("hopgate.verify.{id}"))
    }

    pub fn of(&self, part: &str) -> String {
        format!("{}.{part}", self.0)
    }

    /// An object of ours that belongs to one of the user's.
    pub fn about(&self, part: &str, name: &str) -> String {
        format!("{}.{part}.{}", self.0, shorten(name, MAX_PART))
    }

    /// The exchange whose bindings hold the applied state.
    pub fn state(&self) -> String {
        self.of("state")
    }

    /// The exchange on which gateways say how they are doing.
    pub fn reports(&self) -> String {
        self.of("reports")
    }

    /// The parking queue, and the exchange that feeds it.
    pub fn parked(&self) -> String {
        self.of("parked")
    }

    /// Where mirror taps dead-letter to. It has no binding.
    pub fn shed(&self) -> String {
        self.of("shed")
    }

    /// The exchanges that exist for as long as hopgate is installed.
    pub fn exchanges(&self) -> [String; 4] {
        [self.state(), self.reports(), self.parked(), self.shed()]
    }

    /// An exclusive queue, held by whoever changes the applied state or the broker.
    pub fn lock(&self) -> String {
        self.of("lock")
    }

    /// What the exclusive queue that shows a running replica starts with.
    pub fn presence_prefix(&self) -> String {
        self.of("replica.")
    }

    /// An exclusive queue, held by the one replica that takes a share or an ordered queue.
    pub fn lease(&self, queue: &str) -> QueueInfo {
        self.plain_queue(self.about("lease", queue))
    }

    /// An exclusive queue, held by the one replica that polls SQS.
    pub fn poller(&self) -> QueueInfo {
        self.plain_queue(self.of("poller"))
    }

    /// An exclusive queue for the gateways' reports, with a new name each time.
    pub fn listener(&self, id: u64) -> QueueInfo {
        let mut listener = self.plain_queue(self.of(&format!("listener.{id:016x}")));
        listener.arguments.insert("x-max-length".into(), json!(1000));
        listener
    }

    /// A classic queue that dead-letters nowhere, whatever the user's policies say.
    pub fn plain_queue(&self, name: String) -> QueueInfo {
        queue(name, json!({"x-queue-type": "classic", "x-dead-letter-exchange": self.shed()}))
    }

    pub fn tap_name(&self, side: Side, exchange: &str, id: u32) -> String {
        format!("{}.{id}", self.about(if side == Side::Live { "live" } else { "mirror" }, exchange))
    }

    pub fn parking_queue(&self) -> QueueInfo {
        queue(self.parked(), json!({"x-queue-type": "quorum", "x-delivery-limit": NO_DELIVERY_LIMIT}))
    }

    /// A live tap is unbounded. A mirror tap is classic unless it must be `replicated`, because only
    /// there does the `drop-head` argument beat a `reject-publish` policy.
    pub fn tap_queue(&self, name: &str, bound: Option<MirrorBound>, replicated: bool, ordered: bool) -> QueueInfo {
        let mut tap = if replicated { self.parking_queue() } else { self.plain_queue(String::new()) };
        let mut set = |key: &str, value| tap.arguments.insert(key.into(), value);
        if let Some(bound) = bound {
            set("x-max-length", json!(bound.max_messages));
            set("x-max-length-bytes", json!(bound.max_bytes));
            set("x-overflow", json!("drop-head"));
            set("x-dead-letter-exchange", json!(self.shed()));
        } else {
            set("x-dead-letter-exchange", json!(self.parked()));
        }
        if ordered {
            set("x-single-active-consumer", json!(true));
        }
        QueueInfo { name: name.into(), ..tap }
    }
}
