//! A TCP relay to the broker that can cut or stall its connections, and put bytes into a stream that
//! no client library would send.

use std::sync::Arc;

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
};

pub struct Relay {
    pub port: u16,
    cuts: watch::Sender<()>,
    stalled: watch::Sender<bool>,
}

/// Text to look for, and bytes of the same length to put in its place.
type Swaps = Arc<[(&'static [u8], &'static [u8])]>;

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    swaps: &Swaps,
    mut stalled: watch::Receiver<bool>,
) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(count @ 1..) = from.read(&mut buffer).await {
        for (text, bytes) in swaps.iter() {
            while let Some(at) = memchr::memmem::find(&buffer[..count], text) {
                buffer[at..at + text.len()].copy_from_slice(bytes);
            }
        }
        if stalled.wait_for(|stalled| !stalled).await.is_err() || to.write_all(&buffer[..count]).await.is_err() {
            return;
        }
    }
}

impl Relay {
    pub async fn start(to_port: u16, swaps: &[(&'static [u8], &'static [u8])]) -> Self {
        let (listener, swaps) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Swaps::from(swaps));
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            cuts: watch::Sender::new(()),
            stalled: watch::Sender::new(false),
        };
        let (cuts, stalled) = (relay.cuts.subscribe(), relay.stalled.subscribe());
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let (mut cuts, stalled, swaps) = (cuts.clone(), stalled.clone(), swaps.clone());
                cuts.mark_unchanged();
                tokio::spawn(async move {
                    let mut server = TcpStream::connect(("127.0.0.1", to_port)).await.ok()?;
                    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
                    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
                    tokio::select! {
                        () = copy(from_client, to_server, &swaps, stalled.clone()) => {}
                        () = copy(from_server, to_client, &swaps, stalled) => {}
                        _ = cuts.changed() => {}
                    }
                    Some(())
                });
            }
        });
        relay
    }

    pub fn cut(&self) {
        self.cuts.send_replace(());
    }

    pub fn stall(&self, stalled: bool) {
        self.stalled.send_replace(stalled);
    }
}
