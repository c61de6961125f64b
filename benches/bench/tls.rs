//! HTTPS for the endpoint, with the local stack's certificate.

use std::{net::SocketAddr, sync::Arc};

use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
    server::TlsStream,
};

use crate::support::setting;

pub fn certificate(name: &str) -> String {
    format!("{}/{name}", setting("RABBITMQ_CERTIFICATES"))
}

pub struct TlsListener {
    listener: TcpListener,
    acceptor: TlsAcceptor,
    handshakes: JoinSet<std::io::Result<TlsStream<TcpStream>>>,
}

impl TlsListener {
    pub fn new(listener: TcpListener) -> Self {
        let chain = vec![CertificateDer::from_pem_file(certificate("server.pem")).unwrap()];
        let key = PrivateKeyDer::from_pem_file(certificate("server.key")).unwrap();
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let acceptor = Arc::new(config.with_single_cert(chain, key).unwrap()).into();
        Self { listener, acceptor, handshakes: JoinSet::new() }
    }
}

impl axum::serve::Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            tokio::select! {
                Ok((socket, _)) = self.listener.accept() => {
                    let _ = socket.set_nodelay(true);
                    self.handshakes.spawn(self.acceptor.accept(socket));
                }
                Some(shaken) = self.handshakes.join_next() => if let Ok(Ok(stream)) = shaken {
                    return (stream, self.listener.local_addr().unwrap());
                },
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}
