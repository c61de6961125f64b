//! Connections: to the first node that answers, with a timeout, and again after a failure.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, anyhow};
use async_rs::{Runtime, Tokio, util::RuntimeParts};
use lapin::{
    AsyncTcpStream, Channel, Connection, ConnectionProperties, ErrorKind,
    protocol::{AMQPErrorKind, AMQPSoftError},
    tcp::{AMQPUriTcpExt, OwnedIdentity, OwnedTLSConfig},
    uri::AMQPUri,
};
use tokio::{
    runtime::Handle,
    sync::{Mutex, mpsc::UnboundedSender},
    time::sleep,
};

use super::socket::{BackPressure, Inboxes, Socket, SocketReactor};
use crate::{flow::Meter, mapping::RabbitMq, message::Delivery, problem::Problem};

/// A reply that takes longer than this may be stuck behind deliveries.
const OVERDUE: Duration = Duration::from_secs(3);
/// Seconds. A dead peer is noticed after two of them are missed.
const HEARTBEAT: u16 = 10;

/// The contents of the PEM files.
#[derive(Clone, Default)]
pub struct Pems {
    pub authority: Option<Vec<u8>>,
    /// The certificate and its key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

#[derive(Clone)]
struct Connected {
    connection: Arc<Connection>,
    inboxes: Arc<Inboxes>,
}

pub struct Connector {
    nodes: Vec<AMQPUri>,
    /// The node that answered last.
    preferred: AtomicUsize,
    pems: Pems,
    pub timeout: Duration,
}

impl Connector {
    pub fn new(settings: &RabbitMq) -> anyhow::Result<Self> {
        let read = |path: &Option<PathBuf>| {
            path.as_ref()
                .map(|path| {
                    std::fs::read(path)
                        .with_context(|| format!("cannot read {}, named under rabbitmq.tls", path.display()))
                })
                .transpose()
        };
        let tls = &settings.tls;
        let pems = Pems { authority: read(&tls.ca_file)?, identity: read(&tls.cert_file)?.zip(read(&tls.key_file)?) };
        Ok(Self { nodes: settings.nodes.clone(), preferred: AtomicUsize::new(0), pems, timeout: settings.timeout })
    }

    pub fn tls(&self) -> &Pems {
        &self.pems
    }

    async fn connect(&self, purpose: &str, pressure: Option<BackPressure>) -> anyhow::Result<Connected> {
        let (first, mut failures) = (self.preferred.load(Relaxed), Vec::new());
        for at in (first..self.nodes.len()).chain(0..first) {
            let node = &self.nodes[at];
            let why = match tokio::time::timeout(self.timeout, self.open(node.clone(), purpose, pressure.clone())).await
            {
                Ok(Ok(connection)) => {
                    self.preferred.store(at, Relaxed);
                    return Ok(connection);
                }
                Ok(Err(error)) => error.to_string(),
                Err(_) => format!("no answer in {:?}", self.timeout),
            };
            failures.push(format!("{}:{} ({why})", node.authority.host, node.authority.port));
        }
        let cause = format!("cannot connect to RabbitMQ at {}", failures.join(" or "));
        let remedy = match cause.to_lowercase().contains("certificate") {
            true => "check the host's name, and ca_file, cert_file and key_file under rabbitmq.tls",
            false => "check the host, port, user, password and virtual host in rabbitmq.url",
        };
        Err(Problem::new(cause, remedy).into())
    }

    async fn open(&self, mut node: AMQPUri, purpose: &str, pressure: Option<BackPressure>) -> lapin::Result<Connected> {
        node.query.heartbeat.get_or_insert(HEARTBEAT);
        let tls = OwnedTLSConfig {
            identity: self.pems.identity.clone().map(|(pem, key)| OwnedIdentity::PKCS8 { pem, key }),
            cert_chain: self.pems.authority.as_ref().map(|pem| String::from_utf8_lossy(pem).into()),
        };
        let (tokio, handle, inboxes) = (Tokio::current(), Handle::current(), Arc::<Inboxes>::default());
        let (plain, ours) =
            (Runtime::new(tokio.clone()), Runtime::new(RuntimeParts::new(tokio.clone(), SocketReactor(tokio))));
        let for_socket = inboxes.clone();
        let connect = async move |node: AMQPUri, _| {
            let stream = node.connect_with_config_async(tls.as_ref(), &plain).await?;
            Ok(AsyncTcpStream::Plain(Socket::new(stream, &handle, for_socket.clone(), pressure.clone())))
        };
        let properties = ConnectionProperties::default().with_connection_name(format!("hopgate {purpose}").into());
        Ok(Connected { connection: Connection::connector(node, ours, connect, properties).await?.into(), inboxes })
    }
}

/// Connections for one purpose. One is made on first use, another when it has failed, and more
/// whenever the broker's `channel_max` leaves no room for a channel.
pub struct Link {
    connector: Arc<Connector>,
    purpose: &'static str,
    pressure: Option<BackPressure>,
    connections: Mutex<Vec<Connected>>,
}

impl Link {
    pub fn new(connector: &Arc<Connector>, purpose: &'static str) -> Self {
        Self { connector: connector.clone(), purpose, pressure: None, connections: Mutex::default() }
    }

    /// For deliveries, which are read more slowly while `buffer` is full.
    pub fn for_consuming(connector: &Arc<Connector>, buffer: Arc<Meter>) -> Self {
        Self {
            pressure: Some(BackPressure { buffer, overdue_replies: Meter::new(1) }),
            ..Self::new(connector, "consumer")
        }
    }

    /// The first connection that is not among the full ones.
    async fn connected(&self, full: &[Arc<Connection>]) -> anyhow::Result<Connected> {
        let mut connections = self.connections.lock().await;
        connections.retain(|known| known.connection.status().connected());
        if let Some(known) =
            connections.iter().find(|known| !full.iter().any(|full| Arc::ptr_eq(full, &known.connection)))
        {
            return Ok(known.clone());
        }
        let new = self.connector.connect(self.purpose, self.pressure.clone()).await?;
        connections.push(new.clone());
        Ok(new)
    }

    pub async fn connection(&self) -> anyhow::Result<Arc<Connection>> {
        Ok(self.connected(&[]).await?.connection)
    }

    /// Whether the broker has stopped reading from a connection, as it does during an alarm.
    pub fn is_blocked(&self) -> bool {
        self.connections.try_lock().is_ok_and(|all| {
            all.iter().any(|known| known.connection.status().blocked() && known.connection.status().connected())
        })
    }

    /// A channel. What is delivered on it goes to `inbox`.
    pub async fn channel(&self, inbox: Option<UnboundedSender<Delivery>>) -> anyhow::Result<Channel> {
        let mut full = Vec::new();
        loop {
            let Connected { connection, inboxes } = self.connected(&full).await?;
            match self.timed(connection.create_channel()).await {
                Err(error) if matches!(kind_of(&error), Some(ErrorKind::ChannelsLimitReached)) => full.push(connection),
                result => {
                    return result
                        .inspect(|channel| inbox.into_iter().for_each(|inbox| inboxes.open(channel.id(), inbox)));
                }
            }
        }
    }

    /// Bounds one request to the broker. The time during an alarm does not count: a publish that was
    /// given up then would still arrive, and be repeated by the next try.
    pub async fn timed<T>(&self, request: impl Future<Output = lapin::Result<T>>) -> anyhow::Result<T> {
        // Declaring a quorum queue takes an election, and a loaded broker is slow with it.
        let limit = self.connector.timeout * 3;
        let give_up = async {
            sleep(OVERDUE.min(limit)).await;
            let _overdue = self.pressure.as_ref().map(|pressure| pressure.overdue_replies.hold(1));
            let mut left = limit.saturating_sub(OVERDUE);
            while !left.is_zero() {
                sleep(OVERDUE.min(left)).await;
                left = if self.is_blocked() { limit } else { left.saturating_sub(OVERDUE) };
            }
        };
        tokio::select! {
            biased;
            reply = request => Ok(reply?),
            () = give_up => Err(anyhow!("RabbitMQ did not answer in {limit:?}")),
        }
    }
}

fn kind_of(error: &anyhow::Error) -> Option<&ErrorKind> {
    error.downcast_ref::<lapin::Error>().map(lapin::Error::kind)
}

pub fn refused_as(error: &anyhow::Error, reason: AMQPSoftError) -> bool {
    matches!(kind_of(error), Some(ErrorKind::ProtocolError(error)) if *error.kind() == AMQPErrorKind::Soft(reason))
}

/// Whether the broker said that the queue or exchange does not exist.
pub fn is_missing(error: &anyhow::Error) -> bool {
    // A classic queue whose node is down gets the same code, with other words.
    refused_as(error, AMQPSoftError::NOTFOUND) && format!("{error:#}").contains("NOT_FOUND - no ")
}
