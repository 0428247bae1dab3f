//! A command that stays for a while: a client of the store's owner, or the owner itself while there is no other.
//!
//! A thread looks for the owner from the start, and goes on looking. It takes a vacant store, and gives it up to a
//! `serve`. Each call goes to whoever has the store then, and waits while the store is changing hands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use gpulore_api::{Controller, Operation};
use gpulore_query::{Answerer, Call, Entry, Error, ErrorKind, Tools};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::audit::Audit;
use crate::owner::{self, Owner, PATIENCE, RETRY, Remote};
use crate::place::Place;
use crate::recorder::{Recorder, Role};
use crate::settings::Settings;

/// How soon a vacant store or a waiting `serve` is noticed.
const WATCH_EVERY: Duration = Duration::from_millis(250);
/// Some clients allow 1.5 s for the whole handshake.
const HANDSHAKE_WAIT: Duration = Duration::from_millis(700);
/// Long enough for a `serve` to restart.
const RECONNECT_FOR: Duration = Duration::from_secs(5);

pub struct Session {
    settings: Settings,
    role: Role,
    runtime: Handle,
    /// For calls that another process answers. It logs them too, but the agent's user may not see that log.
    audit: Audit,
    ownership: Mutex<Option<Owner>>,
    /// Cleared for good once a `serve` has answered, or the session has ended.
    may_own: AtomicBool,
    is_hurried: AtomicBool,
}

impl Session {
    /// `role` is the one in which it owns the store.
    pub fn start(settings: Settings, runtime: Handle, role: Role) -> anyhow::Result<Arc<Self>> {
        let audit = Audit::new(&settings, Role::OneCommand)?;
        let may_own = settings.source.url.is_none().into();
        let session = Arc::new(Self {
            settings,
            role,
            runtime,
            audit,
            ownership: Mutex::new(None),
            may_own,
            is_hurried: false.into(),
        });
        let watching = session.clone();
        std::thread::Builder::new().name("ownership".into()).spawn(move || watching.watch())?;
        Ok(session)
    }

    /// Records from the start, and takes over or steps aside, whether or not it is ever asked.
    fn watch(&self) {
        let mut last_error = String::new();
        while self.may_own.load(Ordering::SeqCst) {
            let Err(error) = self.reach().map_err(|error| format!("{error:#}")) else {
                std::thread::sleep(WATCH_EVERY);
                continue;
            };
            if error != last_error {
                tracing::error!("{error}");
            }
            last_error = error;
            std::thread::sleep(RECONNECT_FOR);
        }
    }

    /// Whoever can answer now. `None` while the store is changing hands.
    fn reach(&self) -> anyhow::Result<Option<Reached>> {
        let place = Place::of(&self.settings.source);
        let mut ownership = self.ownership.lock();
        // That `serve` may yet fail to start, so the store is not given up for good.
        if place.as_ref().is_ok_and(Place::has_a_serve) {
            *ownership = None;
        }
        if let Some((owner, place)) = ownership.as_mut().zip(place.as_ref().ok()) {
            owner.keep_place(&self.settings, place, &self.runtime, None);
            return Ok(Some(Reached::Own(owner.recorder.clone())));
        }
        drop(ownership);
        if let Some(remote) = self.find(RECONNECT_FOR)? {
            return Ok(Some(Reached::Remote(Box::new(remote))));
        }
        let place = place?;
        let mut ownership = self.ownership.lock();
        if ownership.is_none()
            && self.may_own.load(Ordering::SeqCst)
            && !place.has_a_serve()
            && let Some(lock) = place.try_own()?
        {
            *ownership = Some(Owner::take(&self.settings, &place, lock, self.role, Some(&self.runtime))?);
        }
        Ok(ownership.as_ref().map(|owner| Reached::Own(owner.recorder.clone())))
    }

    fn find(&self, within: Duration) -> anyhow::Result<Option<Remote>> {
        let remote = Remote::find(&self.settings, within)?;
        if remote.as_ref().is_some_and(|remote| remote.info.lasting) {
            self.may_own.store(false, Ordering::SeqCst);
        }
        Ok(remote)
    }

    pub fn end(&self) {
        self.may_own.store(false, Ordering::SeqCst);
        *self.ownership.lock() = None;
    }

    /// For a session that is about to end: its own recorder, now or later, no longer waits for the driver.
    pub fn hurry(&self) {
        self.is_hurried.store(true, Ordering::SeqCst);
    }

    /// The reply to an operation that takes no input, and may be repeated.
    pub fn perform(&self, operation: Operation, call: &Call) -> Result<Vec<u8>, Error> {
        self.deliver(call, |owner| {
            let controller: &dyn Controller = match &owner {
                Reached::Own(recorder) => recorder.as_ref(),
                Reached::Remote(remote) => remote.as_ref(),
            };
            let mut reply = Vec::new();
            controller.perform(operation, call, Box::new(std::io::empty()), &mut reply).map(|()| reply)
        })
    }

    /// Gives `call` to whoever has the store. It must do no harm when it is made twice.
    fn deliver<T>(&self, call: &Call, to: impl Fn(Reached) -> Result<T, Error>) -> Result<T, Error> {
        let began = Instant::now();
        let failed = |error: anyhow::Error| Error::failed(format!("{error:#}"));
        loop {
            call.deadline.check()?;
            let owner = self.reach().map_err(failed)?;
            if let Some(Reached::Own(recorder)) = owner.as_ref().filter(|_| self.is_hurried.load(Ordering::SeqCst)) {
                recorder.hurry();
            }
            // An owner that left in the middle of the call has a successor.
            match owner.map(&to) {
                Some(Err(error)) if error.kind == ErrorKind::Unreachable && began.elapsed() < RECONNECT_FOR => {}
                Some(answer) => return answer,
                None => self.nobody_answers(began.elapsed()).map_or(Ok(()), |error| Err(failed(error)))?,
            }
            std::thread::sleep(RETRY);
        }
    }

    fn nobody_answers(&self, waited: Duration) -> Option<anyhow::Error> {
        let place = Place::of(&self.settings.source).ok()?;
        if self.may_own.load(Ordering::SeqCst) || place.has_a_serve() {
            (waited > PATIENCE).then(|| anyhow!(owner::silent_owner(&place)))
        } else {
            (waited > RECONNECT_FOR).then(|| {
                anyhow!("`gpulore serve` has ended, or does not answer; start it again, and these tools will reconnect")
            })
        }
    }
}

enum Reached {
    Own(Arc<Recorder>),
    Remote(Box<Remote>),
}

impl Answerer for Session {
    fn tools(&self) -> Tools {
        let remote = self.find(HANDSHAKE_WAIT).ok().flatten();
        remote.map_or_else(|| self.settings.access.policy().offered(), |remote| remote.tools())
    }

    fn ask(&self, question: &'static Entry, call: &Call) -> Result<String, Error> {
        self.settings.access.policy().require(question)?;
        self.deliver(call, |owner| match owner {
            Reached::Own(recorder) => recorder.ask(question, call),
            Reached::Remote(remote) => self.audit.question(question, call, || remote.ask(question, call)),
        })
    }
}
