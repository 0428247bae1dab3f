//! Finding the process that owns a store, or becoming it.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{anyhow, bail, ensure};
use gpulore_api::{Client, Controller, Listening, Operation, Server, ServerInfo};
use gpulore_mcp::HttpEndpoint;
use gpulore_model::text::read_small_file;
use gpulore_model::{Clock, SystemClock};
use gpulore_query::{Answerer, Call, Entry, Error, ErrorKind, Policy, Tools, calendar_for, resolve_local_times};
use tokio::runtime::Handle;

use crate::place::{Lock, Place, ShortPath, SocketFile};
use crate::recorder::{Recorder, Role};
use crate::settings::{Settings, SourceSettings};

const SYSTEM_SOCKET: &str = "/run/gpulore/gpulore.sock";
/// How long a store may be held by a process that does not answer: one that is opening it, or using it alone.
pub const PATIENCE: Duration = Duration::from_secs(30);
pub const RETRY: Duration = Duration::from_millis(20);
/// How long a directory must be left alone before it is taken anew, so that a copy or a removal can finish.
const SETTLING: Duration = Duration::from_secs(2);

/// Tells one listening of an owner from the next, without a request: its socket's inode, and when that was made.
pub fn listening(settings: &Settings) -> Option<(u64, SystemTime)> {
    let own = Place::of(&settings.source).ok().map(|place| place.socket);
    let system = names_nothing(&settings.source).then(|| SYSTEM_SOCKET.into());
    own.into_iter().chain(system).find_map(|socket| {
        UnixStream::connect(&ShortPath::to(&socket).path).ok()?;
        let file = fs::metadata(&socket).ok()?;
        Some((file.ino(), file.modified().ok()?))
    })
}

/// Whether the system service is looked for first.
pub fn names_nothing(source: &SourceSettings) -> bool {
    source.socket.is_none() && source.data_dir.is_none() && !source.demo
}

/// What a command talks to, in this process or another.
pub trait Backend: Answerer + Controller {}

impl<T: Answerer + Controller> Backend for T {}

/// A store's owner, seen from another process, whose own `--tools`, `--gpus` and `--no-processes` go with each call.
pub struct Remote {
    client: Client,
    pub info: ServerInfo,
    policy: Policy,
    _path: Option<ShortPath>,
}

impl Remote {
    /// The owner that `settings` lead to, if one answers within `within`.
    pub fn find(settings: &Settings, within: Duration) -> anyhow::Result<Option<Self>> {
        let source = &settings.source;
        let policy = settings.access.policy();
        if let Some(url) = &source.url {
            let authority = source
                .ca_file
                .as_deref()
                .map(read_small_file)
                .transpose()
                .map_err(|why| anyhow!("--ca-file: {why}"))?;
            let client = Client::at_url(url, source.tokens()?.as_ref(), authority.as_deref())?;
            return Ok(Some(Self { info: client.describe(within)?, client, policy, _path: None }));
        }
        let on_socket = |socket: &Path, remedy: &str| {
            if fs::metadata(socket).is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound) {
                return Ok(None);
            }
            let path = ShortPath::to(socket);
            let client = Client::on_socket(&path.path, socket)?;
            match client.describe(within) {
                Ok(info) => Ok(Some(Self { client, info, policy: policy.clone(), _path: Some(path) })),
                Err(error) if error.kind == ErrorKind::Unreachable => Ok(None),
                Err(error) if error.kind == ErrorKind::Forbidden => bail!("{error}; {remedy}"),
                Err(error) => bail!(error),
            }
        };
        let join_group = "join the group gpulore (`sudo usermod -aG gpulore $USER`, then log in again)";
        if names_nothing(source)
            && let Some(system) = on_socket(SYSTEM_SOCKET.as_ref(), join_group)?
        {
            return Ok(Some(system));
        }
        let remedy = if source.socket.is_some() {
            "join the socket's group, which is gpulore for the system service"
        } else {
            "give --data-dir a directory of your own"
        };
        on_socket(&Place::of(source)?.socket, remedy)
    }

    /// Whether the node is fit for jobs, and the JSON that says why.
    pub fn health(&self, call: &Call, within: Duration) -> Result<(bool, String), Error> {
        self.client.health(&self.prepared(call)?, within)
    }

    fn prepared(&self, call: &Call) -> Result<Call, Error> {
        let mut call = call.clone();
        call.access = self.policy.access.clone();
        call.local_zone = resolve_local_times(&mut call.arguments, SystemClock.now())?;
        call.calendar = calendar_for(&call.arguments, SystemClock.now());
        Ok(call)
    }
}

impl Answerer for Remote {
    fn tools(&self) -> Tools {
        self.info.tools().filtered(|question| self.policy.offered().contains(question))
    }

    fn ask(&self, question: &'static Entry, call: &Call) -> Result<String, Error> {
        Policy { tools: self.tools(), ..Policy::default() }.require(question)?;
        self.client.ask(question, &self.prepared(call)?)
    }
}

impl Controller for Remote {
    fn perform(
        &self,
        operation: Operation,
        call: &Call,
        input: Box<dyn Read + Send>,
        output: &mut dyn Write,
    ) -> Result<(), Error> {
        if operation == Operation::Export {
            self.policy.require_export()?;
        }
        self.client.perform(operation, &self.prepared(call)?, input, output)
    }
}

/// This process as a store's owner. Dropping it flushes the store and hands it on.
pub struct Owner {
    pub recorder: Arc<Recorder>,
    socket: Option<(SocketFile, Listening)>,
    lock: Lock,
    /// While some of its files are gone: how the store's file looks, and since when it has.
    upheaval: Option<(Option<(u64, SystemTime)>, Instant)>,
    last_failure: Option<String>,
}

impl Owner {
    /// Opens the store and, given a runtime, serves its socket.
    pub fn take(
        settings: &Settings,
        place: &Place,
        lock: Lock,
        role: Role,
        runtime: Option<&Handle>,
    ) -> anyhow::Result<Self> {
        let recorder = Arc::new(Recorder::open(settings, &place.dir, role)?);
        let mut owner = Self { recorder, socket: None, lock, upheaval: None, last_failure: None };
        if let Some(runtime) = runtime {
            owner.listen(place, runtime)?;
        }
        Ok(owner)
    }

    fn listen(&mut self, place: &Place, runtime: &Handle) -> anyhow::Result<()> {
        let (listener, file) = place.listen()?;
        let _entered = runtime.enter();
        self.socket = Some((file, server(&self.recorder).on_socket(listener, rustix::process::geteuid().as_raw())?));
        Ok(())
    }

    /// Takes the directory anew if it, the store, a lock or the socket has been deleted or replaced. While another
    /// process has it or its store cannot be opened, this one waits. `claim` is a `serve`'s. Returns whether there is a new recorder.
    pub fn keep_place(
        &mut self,
        settings: &Settings,
        place: &Place,
        runtime: &Handle,
        claim: Option<&mut Lock>,
    ) -> bool {
        let has_socket = self.socket.as_ref().is_some_and(|(file, _)| file.is_in_place());
        let has_locks = place.is_locked_by(&self.lock) && claim.as_ref().is_none_or(|claim| place.is_locked_by(claim));
        // A new recorder would load the driver, and nothing is recorded meanwhile.
        let is_displaced = self.recorder.is_displaced() && !self.recorder.is_paused();
        if has_socket && has_locks && !is_displaced {
            self.upheaval = None;
            return false;
        }
        let version = place.store_version();
        self.upheaval.take_if(|(earlier, _)| *earlier != version);
        let has_settled = self.upheaval.get_or_insert((version, Instant::now())).1.elapsed() >= SETTLING;
        if !(has_settled && claim.is_none_or(|claim| place.relock(claim)) && place.relock(&mut self.lock)) {
            return false;
        }
        self.upheaval = None;
        let renewed = is_displaced.then(|| self.recorder.hand_over(settings)).transpose();
        let renewed = renewed.map(|new| new.map(|new| self.recorder = Arc::new(new)).is_some());
        let is_renewed = matches!(renewed, Ok(true));
        let mut listened = Ok(());
        if is_renewed || !has_socket {
            self.socket = None;
            listened = self.listen(place, runtime);
        }
        // Both are tried again, and logged only when their cause changes.
        let failure = renewed.and(listened).err().map(|error| format!("{error:#}"));
        if let Some(failure) = failure.as_ref().filter(|_| failure != self.last_failure) {
            tracing::error!("{failure}");
        }
        self.last_failure = failure;
        is_renewed
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // Calls that are under way are served until the store has closed.
        let _listening = self.socket.take().map(|(_removed, listening)| listening);
        if let Err(error) = self.recorder.close() {
            tracing::error!("{error:#}");
        }
        if let count @ 1.. = self.recorder.stranded_samples() {
            tracing::error!(
                "{count} samples of the open hour are lost, since their store was deleted, moved or replaced"
            );
        }
    }
}

pub fn server(recorder: &Arc<Recorder>) -> Server {
    let mcp = HttpEndpoint::new(recorder.clone());
    Server::new(
        recorder.clone(),
        Arc::new(move |request| {
            let mcp = mcp.clone();
            Box::pin(async move { mcp.handle(request).await })
        }),
    )
}

/// What one command works on.
pub enum Connection {
    Remote(Remote),
    Own(Owner),
    Fleet(Box<Recorder>),
}

impl Connection {
    /// Reaches the owner or, if there is none, opens the store for this command alone.
    pub fn open_as(settings: &Settings, role: Role) -> anyhow::Result<Self> {
        if let Some(url) = settings.fleet.fleet_url.as_ref().filter(|_| settings.source.url.is_none()) {
            return Ok(Self::Fleet(Box::new(Recorder::of_fleet(settings, url, Role::OneCommand)?)));
        }
        let deadline = Instant::now() + PATIENCE;
        loop {
            let refusal = match Remote::find(settings, PATIENCE) {
                Ok(Some(remote)) => return Ok(Self::Remote(remote)),
                found => found.err(),
            };
            let place = Place::of(&settings.source);
            let only_reads = role == Role::OneCommand && !settings.source.demo;
            if let Some(refusal) = refusal {
                // A snapshot may have a socket that nobody listens on and that may not be written to.
                let is_vacant = |place: &Place| place.has_a_store() && matches!(place.try_read(), Ok(Some(_)));
                let source = &settings.source;
                let names_a_directory = source.data_dir.is_some() && source.url.is_none() && source.socket.is_none();
                ensure!(only_reads && names_a_directory && place.as_ref().is_ok_and(is_vacant), refusal);
            }
            let place = place?;
            if settings.source.socket.is_some()
                && !settings.source.demo
                && !(settings.source.data_dir.is_some() && place.has_a_store())
            {
                bail!(
                    "nothing answers at {}; start `gpulore serve`, or give --data-dir to read its store",
                    place.socket.display()
                );
            }
            if let Some(lock) = if only_reads { place.try_read()? } else { place.try_own()? } {
                return Ok(Self::Own(Owner::take(settings, &place, lock, role, None)?));
            }
            if Instant::now() > deadline {
                bail!(silent_owner(&place));
            }
            std::thread::sleep(RETRY);
        }
    }

    pub fn backend(&self) -> &dyn Backend {
        match self {
            Self::Remote(remote) => remote,
            Self::Own(owner) => owner.recorder.as_ref(),
            Self::Fleet(recorder) => recorder.as_ref(),
        }
    }
}

pub fn silent_owner(place: &Place) -> String {
    format!(
        "{} has the store in {} open, and does not answer at {}; wait for it, or give the --socket that it was given",
        place.owner(),
        place.dir.display(),
        place.socket.display()
    )
}
