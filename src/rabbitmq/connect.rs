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
use tokio::{runtime::Handle, sync::Mutex};

use super::{
    Buffered,
    socket::{Inbox, Inboxes, Socket, SocketReactor},
};
use crate::mapping::RabbitMq;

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

    async fn connect(&self, purpose: &str, buffered: Option<Arc<Buffered>>) -> anyhow::Result<Connected> {
        let (first, mut failures) = (self.preferred.load(Relaxed), Vec::new());
        for at in (first..self.nodes.len()).chain(0..first) {
            let node = &self.nodes[at];
            let why = match tokio::time::timeout(self.timeout, self.open(node.clone(), purpose, buffered.clone())).await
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
        Err(anyhow!(
            "cannot connect to RabbitMQ at {}\nhelp: check the host, port, user, password and virtual host in rabbitmq.url",
            failures.join(" or ")
        ))
    }

    async fn open(
        &self,
        mut node: AMQPUri,
        purpose: &str,
        buffered: Option<Arc<Buffered>>,
    ) -> lapin::Result<Connected> {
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
            Ok(AsyncTcpStream::Plain(Socket::new(stream, &handle, for_socket.clone(), buffered.clone())))
        };
        let properties = ConnectionProperties::default().with_connection_name(format!("hopgate {purpose}").into());
        Ok(Connected { connection: Connection::connector(node, ours, connect, properties).await?.into(), inboxes })
    }
}

/// A connection that is made on first use, and made again when it has failed.
pub struct Link {
    connector: Arc<Connector>,
    purpose: &'static str,
    buffered: Option<Arc<Buffered>>,
    connected: Mutex<Option<Connected>>,
}

impl Link {
    pub fn new(connector: &Arc<Connector>, purpose: &'static str, buffered: Option<Arc<Buffered>>) -> Self {
        Self { connector: connector.clone(), purpose, buffered, connected: Mutex::default() }
    }

    async fn connected(&self) -> anyhow::Result<Connected> {
        let mut slot = self.connected.lock().await;
        match slot.as_ref().filter(|connected| connected.connection.status().connected()) {
            Some(connected) => Ok(connected.clone()),
            None => Ok(slot.insert(self.connector.connect(self.purpose, self.buffered.clone()).await?).clone()),
        }
    }

    pub async fn connection(&self) -> anyhow::Result<Arc<Connection>> {
        Ok(self.connected().await?.connection)
    }

    pub async fn channel(&self) -> anyhow::Result<Channel> {
        self.timed(self.connection().await?.create_channel()).await
    }

    /// A channel, and everything that is delivered on it.
    pub async fn channel_to_read(&self) -> anyhow::Result<(Channel, Inbox)> {
        let Connected { connection, inboxes } = self.connected().await?;
        let channel = self.timed(connection.create_channel()).await?;
        let inbox = inboxes.open(channel.id());
        Ok((channel, inbox))
    }

    /// Bounds one request to the broker.
    pub async fn timed<T>(&self, request: impl Future<Output = lapin::Result<T>>) -> anyhow::Result<T> {
        // Declaring a quorum queue takes an election, and a loaded broker is slow with it.
        let limit = self.connector.timeout * 3;
        Ok(tokio::time::timeout(limit, request)
            .await
            .map_err(|_| anyhow!("RabbitMQ did not answer in {limit:?}"))??)
    }
}

pub fn refused_as(error: &anyhow::Error, reason: AMQPSoftError) -> bool {
    let kind = error.downcast_ref::<lapin::Error>().map(lapin::Error::kind);
    matches!(kind, Some(ErrorKind::ProtocolError(error)) if *error.kind() == AMQPErrorKind::Soft(reason))
}

/// Whether the broker said that the queue or exchange does not exist.
pub fn is_missing(error: &anyhow::Error) -> bool {
    // A classic queue whose node is down gets the same code, with other words.
    refused_as(error, AMQPSoftError::NOTFOUND) && format!("{error:#}").contains("NOT_FOUND - no ")
}
