//! All that hopgate knows about one framework.

use std::time::Duration;

use crate::{envelope::Envelope, message::Message};

pub struct Framework {
    /// The value of `format:`.
    pub key: &'static str,
    pub title: &'static str,
    /// `None` if its SQS transport reads the raw format.
    pub codec: Option<Codec>,
    /// What stands for a queue's name in AWS names, given `aws.prefix`, so that its SQS transport finds the queue.
    pub sqs_name: fn(prefix: &str, queue: &str) -> String,
    pub visibility_timeout: Option<Duration>,
    pub max_receives: Option<u32>,
    pub recognise: fn(&Clues) -> Recognition,
    /// What a queue of this name is, if it is one of the framework's own.
    pub machinery: fn(&Clues) -> Option<Machinery>,
    /// Whether an exchange is one through which it delivers delayed messages.
    pub delivers_delayed: fn(exchange: &str) -> bool,
    /// Whether its producers usually address a queue by name, which no tap can see.
    pub sends_by_name: bool,
    /// Whether a worker sends a retry to the exchange and key that the message came by. A message must then
    /// come by its queue's name, which means the same on both sides and always exists.
    pub retries_by_origin: bool,
    /// Whether the sender of this message waits for a reply in RabbitMQ.
    pub is_request: fn(&Message) -> bool,
    /// The lines that point a worker at the SQS queue.
    pub worker: fn(prefix: &str, sqs_queue: &str) -> String,
    /// What becomes of work that is to run later.
    pub delayed_work: &'static str,
}

impl Framework {
    /// What most of them have in common.
    pub(super) const USUAL: Self = Self {
        key: "",
        title: "",
        codec: None,
        sqs_name: |_, queue| queue.into(),
        visibility_timeout: None,
        max_receives: None,
        recognise: |_| Recognition::No,
        machinery: |_| None,
        delivers_delayed: |_| false,
        sends_by_name: false,
        retries_by_origin: false,
        is_request: |_| false,
        worker: |_, _| String::new(),
        delayed_work: "",
    };
}

pub struct Codec {
    /// As the framework's own SQS producer would send it, with at most `OWN_ATTRIBUTES`, or why it cannot be.
    pub encode: fn(&Message) -> Result<Envelope, String>,
    /// As its RabbitMQ producer would have published it. `None` if it is not in this format.
    pub decode: fn(&Envelope) -> anyhow::Result<Option<Message>>,
    /// False if an attribute holds JSON, for which SNS's filters silently drop a message.
    pub passes_filters: bool,
}

/// What can be seen of one queue, and of what is around it.
pub struct Clues<'a> {
    pub queue: &'a str,
    /// The exchanges that it is bound to.
    pub exchanges: &'a [&'a str],
    /// What the connections of its consumers say of themselves, in lower case.
    pub clients: &'a str,
    pub is_polled: bool,
    /// Whether the virtual host has a queue or an exchange whose name starts this way.
    pub has_name: &'a dyn Fn(&str) -> bool,
    /// What follows this start in the names of the first few queues that have it.
    pub queue_endings: &'a dyn Fn(&str) -> Vec<String>,
}

impl Clues<'_> {
    pub(super) fn has_queue(&self, name: &str) -> bool {
        (self.queue_endings)(name).first().is_some_and(String::is_empty)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Recognition {
    No,
    /// The framework is in use here, or the client is one that it uses, but that is all.
    Possibly,
    Surely,
}

impl Recognition {
    pub(super) fn of(surely: bool, possibly: bool) -> Self {
        if surely {
            Self::Surely
        } else if possibly {
            Self::Possibly
        } else {
            Self::No
        }
    }
}

/// A queue that only the framework's RabbitMQ transport needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machinery {
    /// For control messages and events.
    Control,
    /// It holds work that is to run later.
    Delay,
    /// It holds work that has failed.
    Failed,
}
