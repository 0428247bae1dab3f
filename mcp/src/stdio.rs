//! MCP over standard input and output.
//!
//! A call is read only while few are in progress and every earlier answer has been written. A client that sends
//! faster than it reads is thus slowed down by its own pipe, and memory stays bounded without any call being lost.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use gpulore_query::{Answerer, Transport};
use rmcp::RoleServer;
use rmcp::model::{ClientJsonRpcMessage, GetExtensions, ServerJsonRpcMessage};
use rmcp::service::ServerInitializeError;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::BufReader;
use tokio::sync::{Mutex, Notify, Semaphore, mpsc};

use crate::message::{Incoming, Line};
use crate::tools::ToolServer;

/// Calls in progress. A long one counts once more for each [`BYTES_PER_CALL`].
const MAX_CALLS: usize = 64;
const BYTES_PER_CALL: usize = 32 << 10;
const MAX_RUNNING: usize = 4;
/// How long an answer waits for a client that has closed the input and reads nothing.
const LAST_ANSWER_WAIT: Duration = Duration::from_secs(5);

/// Serves until standard input ends, or standard output is closed. Calls that are still running are then cancelled.
pub async fn serve_stdio(answerer: Arc<dyn Answerer>) -> io::Result<()> {
    let stdout = io::stdout().as_fd().try_clone_to_owned()?;
    serve_stdin(answerer, stdout.into()).await
}

/// As [`serve_stdio`], with the answers going to `stdout`.
pub async fn serve_stdin(answerer: Arc<dyn Answerer>, stdout: File) -> io::Result<()> {
    let output = Arc::new(Output { stdout: Mutex::new(Arc::new(stdout)), client_has_gone: Notify::new() });
    let (sender, messages) = mpsc::channel(1);
    let session = async {
        let server = ToolServer::new(answerer, Transport::McpStdio, MAX_RUNNING);
        match rmcp::serve_server(server, Pipes { messages, output: output.clone() }).await {
            Ok(session) => session.waiting().await.map(drop).map_err(io::Error::other),
            Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(error) => Err(io::Error::other(error)),
        }
    };
    tokio::select! {
        biased;
        () = output.client_has_gone.notified() => Ok(()),
        ended = session => ended,
        // After the input's end, rmcp goes on for a few seconds to answer what was piped in.
        Err(error) = read_calls(sender, &output) => Err(error),
    }
}

async fn read_calls(messages: mpsc::Sender<ClientJsonRpcMessage>, output: &Output) -> io::Result<()> {
    let mut input = BufReader::new(tokio::io::stdin());
    let in_progress = Arc::new(Semaphore::new(MAX_CALLS));
    while let Some(line) = Line::read(&mut input).await? {
        let weight = 1 + (line.len() / BYTES_PER_CALL) as u32;
        let mut message = match line.parse() {
            Incoming::Message(message) => *message,
            Incoming::Refusal(refusal) => {
                output.write(serde_json::to_vec(&refusal)?).await?;
                continue;
            }
            Incoming::Stray => continue,
        };
        if let ClientJsonRpcMessage::Request(request) = &mut message {
            let permit = in_progress.clone().acquire_many_owned(weight).await.map_err(io::Error::other)?;
            // The handler keeps a request's extensions until it is done.
            request.request.extensions_mut().insert(Arc::new(permit));
            // The lock is fair, so having it means that every earlier answer is out.
            drop(output.stdout.lock().await);
        }
        if messages.send(message).await.is_err() {
            break;
        }
    }
    Ok(())
}

struct Output {
    stdout: Mutex<Arc<File>>,
    client_has_gone: Notify,
}

impl Output {
    async fn write(&self, mut line: Vec<u8>) -> io::Result<()> {
        line.push(b'\n');
        let stdout = self.stdout.lock().await;
        let mut file = stdout.clone();
        let write = tokio::task::spawn_blocking(move || file.write_all(&line));
        let written = tokio::select! {
            written = write => written?,
            () = input_closed() => Err(io::ErrorKind::BrokenPipe.into()),
        };
        written.inspect_err(|_| self.client_has_gone.notify_one())
    }
}

/// Sees the end of the input behind calls that have not been read.
async fn input_closed() {
    loop {
        tokio::time::sleep(LAST_ANSWER_WAIT).await;
        let stdin = io::stdin();
        if poll(&mut [PollFd::new(&stdin, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1) {
            return;
        }
    }
}

struct Pipes {
    messages: mpsc::Receiver<ClientJsonRpcMessage>,
    output: Arc<Output>,
}

impl rmcp::transport::Transport<RoleServer> for Pipes {
    type Error = io::Error;

    fn send(&mut self, message: ServerJsonRpcMessage) -> impl Future<Output = io::Result<()>> + Send + 'static {
        // An answer waits as text, which takes a fraction of the memory.
        let line = serde_json::to_vec(&message);
        let output = self.output.clone();
        async move { output.write(line?).await }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        self.messages.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}
