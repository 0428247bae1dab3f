//! Accepts connections on TCP, with or without TLS, and on the Unix socket, and speaks HTTP/1.1 on each.

use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use gpulore_model::text::read_small_file;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, UnixListener};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutStream;
use tokio_rustls::TlsAcceptor;
use tokio_util::io::InspectReader;

use crate::connections::{Connection, Connections};
use crate::peer::Peer;
use crate::wire::SLOW_CLIENT;

/// On each listener.
const MAX_CONNECTIONS: u64 = 1024;
/// A probe that arrives when the kernel's queue is full loses a second, and the default of 128 fills at once.
const ACCEPT_BACKLOG: u32 = 4096;
/// The kernel doubles it. Left alone, it would hold megabytes for each client that reads nothing.
const SEND_BUFFER_BYTES: u32 = 256 << 10;
const MAX_HEAD_BYTES: usize = 64 << 10;

/// A certificate and its key.
#[derive(Clone)]
pub struct Tls(TlsAcceptor);

impl Tls {
    /// From PEM files. The error names the one at fault.
    pub fn load(certificate: &Path, key: &Path) -> Result<Self, String> {
        let chain = read_small_file(certificate)?;
        let key = read_small_file(key)?;
        let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
        let chain = chain.filter(|chain| !chain.is_empty()).ok_or("--tls-cert holds no PEM certificate")?;
        let key =
            PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| "--tls-key holds no unencrypted PEM key")?;
        let provider = rustls::crypto::CryptoProvider::get_default().ok_or("no TLS provider is installed")?;
        let builder = rustls::ServerConfig::builder_with_provider(provider.clone());
        let config = builder
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        let config = config.map_err(|error| format!("--tls-cert and --tls-key do not make a pair: {error}"))?;
        Ok(Self(Arc::new(config).into()))
    }
}

/// Serves until dropped, and then closes every connection.
pub struct Listening {
    _accepting: JoinSet<()>,
}

pub(crate) fn on_tcp(listener: std::net::TcpListener, router: Router, tls: Option<Tls>) -> io::Result<Listening> {
    listener.set_nonblocking(true)?;
    let socket = TcpSocket::from_std_stream(OwnedFd::from(listener).into());
    socket.set_send_buffer_size(SEND_BUFFER_BYTES)?;
    let listener = Arc::new(socket.listen(ACCEPT_BACKLOG)?);
    Ok(accept_all(router, tls, move || {
        let listener = listener.clone();
        async move {
            let (stream, address) = listener.accept().await?;
            let _ = stream.set_nodelay(true);
            let mut stream = TimeoutStream::new(stream);
            stream.set_write_timeout(Some(SLOW_CLIENT));
            Ok((Box::pin(stream), Peer::Address(address.ip().to_canonical()), None))
        }
    }))
}

pub(crate) fn on_socket(
    listener: std::os::unix::net::UnixListener,
    router: Router,
    owner_uid: u32,
) -> io::Result<Listening> {
    listener.set_nonblocking(true)?;
    let listener = Arc::new(UnixListener::from_std(listener)?);
    Ok(accept_all(router, None, move || {
        let listener = listener.clone();
        async move {
            let (stream, _) = listener.accept().await?;
            let credentials = stream.peer_cred()?;
            let peer = match credentials.uid() {
                uid if uid == 0 || uid == owner_uid => Peer::Operator { pid: credentials.pid().unwrap_or(0), uid },
                uid => Peer::User { uid },
            };
            Ok((stream, peer, credentials.pid().map(i32::unsigned_abs).filter(|&pid| pid > 0)))
        }
    }))
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

/// Two listeners leave a third of the process's descriptors to the store and the collector.
fn connection_limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(MAX_CONNECTIONS, |files| MAX_CONNECTIONS.min(files / 3)) as usize
}

fn accept_all<S: Stream, Accepting>(
    router: Router,
    tls: Option<Tls>,
    accept: impl Fn() -> Accepting + Send + 'static,
) -> Listening
where
    Accepting: Future<Output = io::Result<(S, Peer, Option<u32>)>> + Send,
{
    let tls = tls.map(|tls| tls.0);
    let mut accepting = JoinSet::new();
    accepting.spawn(async move {
        let connections = Connections::new(connection_limit());
        let mut tasks = JoinSet::new();
        loop {
            let accepted = accept().await;
            while tasks.try_join_next().is_some() {}
            match accepted {
                Ok((stream, peer, pid)) => {
                    if let Some(mut connection) = connections.admit(peer) {
                        connection.pid = pid;
                        tasks.spawn(serve(stream, connection, router.clone(), tls.clone()));
                    }
                    // In a flood, a connection must get to read its request before it is the oldest.
                    tokio::task::yield_now().await;
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(_) => {
                    connections.free_a_descriptor();
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
            }
        }
    });
    Listening { _accepting: accepting }
}

async fn serve(stream: impl Stream, connection: Connection, router: Router, tls: Option<TlsAcceptor>) {
    let metered = connection.clone();
    let stream = InspectReader::new(stream, move |bytes: &[u8]| metered.note_received(bytes.len()));
    let conversation = async {
        let Some(tls) = tls else { return converse(stream, &connection, router).await };
        // Boxed, so that a connection without TLS does not pay for its state.
        let secured = Box::pin(async {
            if let Ok(Ok(stream)) = timeout(SLOW_CLIENT, tls.accept(stream)).await {
                converse(stream, &connection, router).await;
            }
        });
        secured.await;
    };
    connection.closed.run_until_cancelled(conversation).await;
    connection.end();
}

async fn converse(stream: impl Stream, connection: &Connection, router: Router) {
    let router = TowerToHyperService::new(router);
    let connection = connection.clone();
    let service = service_fn(move |mut request: hyper::Request<Incoming>| {
        let connection = connection.clone();
        request.extensions_mut().insert(connection.clone());
        let response = router.call(request);
        async move {
            let count = move |frame: hyper::body::Frame<_>| frame.map_data(|bytes| connection.sending(bytes));
            Ok::<_, Infallible>(response.await?.map(|body| body.map_frame(count)))
        }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(SLOW_CLIENT).max_buf_size(MAX_HEAD_BYTES);
    // A client that hangs up or talks nonsense is its own problem.
    let _ = http.serve_connection(TokioIo::new(stream), service).await;
}
