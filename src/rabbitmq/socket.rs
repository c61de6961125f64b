//! The stream that lapin is given. lapin writes straight to the broker, while a task reads, hands
//! each delivery to its channel's inbox, and passes the other frames on.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use async_rs::{Tokio, traits::Reactor, util::DummyIO};
use bytes::{Buf, Bytes};
use futures_io::{AsyncRead, AsyncWrite};
use lapin::AsyncTcpStream;
use tokio::{
    runtime::Handle,
    sync::mpsc::{self, UnboundedReceiver, UnboundedSender},
};
use tokio_util::task::AbortOnDropHandle;

use super::frames::{HEARTBEAT, Sorter};
use crate::{flow::Meter, message::Delivery};

const READ_SIZE: usize = 64 * 1024;
/// A busy broker sends no heartbeats. So lapin gets one this often while only deliveries arrive.
const SIGN_OF_LIFE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

type Stream = AsyncTcpStream<<Tokio as Reactor>::TcpStream>;

/// Reading pauses while the buffer is full, which holds up heartbeats and replies too. So it pauses
/// only briefly, and never while a reply is overdue. The routes then leave what they cannot hold.
#[derive(Clone)]
pub struct BackPressure {
    pub buffer: Arc<Meter>,
    pub overdue_replies: Arc<Meter>,
}

/// Where the deliveries of one connection go, by channel. The prefetch bounds each inbox.
#[derive(Default)]
pub struct Inboxes(Mutex<BTreeMap<u16, UnboundedSender<Delivery>>>);

impl Inboxes {
    /// Replaces the inbox of a closed channel that had this number.
    pub fn open(&self, channel: u16, inbox: UnboundedSender<Delivery>) {
        let mut inboxes = self.0.lock().expect("no holder panics");
        inboxes.retain(|_, sender| !sender.is_closed());
        inboxes.insert(channel, inbox);
    }

    /// What reaches no inbox stays unacked, and returns to its queue when the channel closes.
    fn deliver(&self, channel: u16, delivery: Delivery) {
        self.0.lock().expect("no holder panics").get(&channel).map(|inbox| inbox.send(delivery));
    }
}

/// The stream that the reading task and lapin's thread take turns at. Its lock must block. One that says
/// `Pending` can drop its waker when it is tried again, and lapin then never writes again.
#[derive(Clone)]
struct SharedStream(Arc<Mutex<Stream>>);

impl SharedStream {
    fn with<T>(&self, poll: impl FnOnce(Pin<&mut Stream>) -> T) -> T {
        poll(Pin::new(&mut self.0.lock().expect("no holder panics")))
    }
}

pub struct Socket {
    writer: SharedStream,
    frames: UnboundedReceiver<io::Result<Bytes>>,
    unread: Bytes,
    _reading: AbortOnDropHandle<()>,
}

impl Socket {
    pub fn new(stream: Stream, runtime: &Handle, inboxes: Arc<Inboxes>, pressure: Option<BackPressure>) -> Self {
        let (writer, (to_lapin, frames)) = (SharedStream(Arc::new(stream.into())), mpsc::unbounded_channel());
        let reader = writer.clone();
        let reading = runtime.spawn(async move {
            if let Err(error) = read(reader, &inboxes, pressure, &to_lapin).await {
                let _ = to_lapin.send(Err(error));
            }
        });
        Self { writer, frames, unread: Bytes::new(), _reading: AbortOnDropHandle::new(reading) }
    }
}

/// A delivery is in its inbox before lapin sees any later frame, such as the end of its consumer.
async fn read(
    reader: SharedStream,
    inboxes: &Inboxes,
    pressure: Option<BackPressure>,
    to_lapin: &UnboundedSender<io::Result<Bytes>>,
) -> io::Result<()> {
    let (mut sorter, mut buffer, mut passed_on, mut in_a_row) = (Sorter::default(), vec![0; READ_SIZE], None, 0);
    let mut has_paused_enough = false;
    loop {
        if let Some(BackPressure { buffer, overdue_replies }) = &pressure {
            has_paused_enough = buffer.is_full()
                && (has_paused_enough
                    || overdue_replies.is_full()
                    || tokio::time::timeout(LONGEST_PAUSE, buffer.room()).await.is_err());
        }
        let count = poll_fn(|context| reader.with(|stream| stream.poll_read(context, &mut buffer))).await?;
        if count == 0 {
            return Ok(());
        }
        let frames = sorter.push(&buffer[..count], |channel, delivery| inboxes.deliver(channel, delivery))?;
        if !frames.is_empty() || passed_on.is_some_and(|at: Instant| at.elapsed() > SIGN_OF_LIFE) {
            let _ = to_lapin.send(Ok(if frames.is_empty() { HEARTBEAT.into() } else { frames }));
            passed_on = Some(Instant::now());
        }
        // More may be waiting. First the routes count what they now hold, and start to send it.
        in_a_row += count;
        if in_a_row >= READ_SIZE {
            in_a_row = 0;
            tokio::task::yield_now().await;
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        if self.unread.is_empty() {
            self.unread = ready!(self.frames.poll_recv(context)).transpose()?.unwrap_or_default();
        }
        let count = buffer.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buffer[..count]);
        Poll::Ready(Ok(count))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.writer.with(|stream| stream.poll_write(context, bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.writer.with(|stream| stream.poll_flush(context))
    }

    fn poll_close(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.writer.with(|stream| stream.poll_close(context))
    }
}

/// Tokio's reactor with `Socket` as its stream type, which is how lapin can be given a stream that
/// lies above TLS. lapin uses only its timers, because the connector makes the socket.
#[derive(Clone, Debug)]
pub struct SocketReactor(pub Tokio);

impl Reactor for SocketReactor {
    type TcpStream = Socket;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn register<H: Send + 'static>(&self, _: H) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        Err::<DummyIO, _>(io::ErrorKind::Unsupported.into())
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl futures_util::Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(&self, _: SocketAddr) -> impl Future<Output = io::Result<Self::TcpStream>> + Send + 'static {
        std::future::ready(Err(io::ErrorKind::Unsupported.into()))
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write, net::TcpListener, task::Waker};

    use async_rs::Runtime;
    use lapin::{
        tcp::{AMQPUriTcpExt, OwnedTLSConfig},
        uri::AMQPUri,
    };

    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn a_write_never_has_to_wait_for_a_read() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let node: AMQPUri = format!("amqp://{}", listener.local_addr().unwrap()).parse().unwrap();
        let (tls, runtime) = (OwnedTLSConfig::default(), Runtime::new(Tokio::current()));
        let stream = node.connect_with_config_async(tls.as_ref(), &runtime).await.unwrap();
        let (mut socket, (mut broker, _)) =
            (Socket::new(stream, &Handle::current(), Arc::default(), None), listener.accept().unwrap());
        let flood = std::thread::spawn(move || broker.write_all(&HEARTBEAT.repeat(2_000_000)).unwrap());
        while !flood.is_finished() {
            assert!(Pin::new(&mut socket).poll_flush(&mut Context::from_waker(Waker::noop())).is_ready());
        }
        flood.join().unwrap();
    }
}
