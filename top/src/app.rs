//! The view and the latest replies, and which requests follow from them.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};

use gpulore_model::time::{MINUTE_MS, SECOND_MS};
use gpulore_model::{EventKind, GpuStatus, Timestamp, Window};
use gpulore_query::questions::gpus::Device;
use gpulore_query::questions::{diagnose, events, processes};
use gpulore_query::{Answerer, Error};

use crate::Options;
use crate::charts::{Charted, Charts, HOST_INTERVAL_MS};
use crate::processes::ProcessView;
use crate::screen::chart_columns;
use crate::source::{HostLoad, Moment, Reply, Request, Scope, Source, findings_end};
use crate::timeline::Timeline;
use crate::view::{Edge, GpuKey, Jump, Page, View};

/// Samples are taken on whole seconds, and are there this much later.
pub(crate) const SAMPLE_DELAY_MS: i64 = 150;
const GATHERING_MS: i64 = 80;
const FINDINGS_EVERY_MS: i64 = 15 * SECOND_MS;
/// What is not expected to change is asked again all the same, since it may have failed or an import may have come.
const SETTLED_EVERY_MS: i64 = MINUTE_MS;

/// A part of the screen. It has one request under way at most, so keys that are held down pile nothing up.
pub(crate) type Part = Discriminant<Request>;

#[derive(Clone, PartialEq)]
pub(crate) struct Task {
    pub scope: Scope,
    pub request: Request,
    /// Counts the periods after which the request is due again.
    round: i64,
}

impl Task {
    pub fn part(&self) -> Part {
        discriminant(&self.request)
    }

    pub fn perform(&self, answerer: &dyn Answerer) -> Reply {
        Source { answerer, scope: &self.scope }.reply(&self.request)
    }
}

pub(crate) struct App {
    pub options: Options,
    pub view: View,
    pub columns: u16,
    /// The last task of each part, and since when its reply has been awaited.
    asked: HashMap<Part, (Task, Option<Timestamp>)>,
    pub moment: Option<Moment>,
    /// All that were seen while no host was chosen.
    pub hosts: Vec<String>,
    host_load: Option<(Option<Timestamp>, HostLoad)>,
    pub driver: Option<String>,
    /// From the first sample to the last, once that was needed.
    pub recorded: Option<Window>,
    pub charts: Option<Result<Charts, Error>>,
    pub events: Vec<events::Row>,
    findings: Option<(Option<Timestamp>, Result<diagnose::Answer, Error>)>,
    page: Option<(Page, Result<String, Error>)>,
}

impl App {
    pub fn new(options: Options, columns: u16, now: Timestamp) -> Self {
        let mut timeline = Timeline::new(now, chart_columns(columns), options.window_ms);
        timeline.go_to(options.at.unwrap_or(now));
        let view = View {
            timeline,
            host: options.host.clone(),
            gpu: None,
            charted: Charted::Utilization,
            shows_charts: true,
            processes: ProcessView::filtered_by(options.filter.clone()),
            page: None,
            prompt: None,
            jump: None,
            edge: None,
            event: None,
            message: None,
        };
        Self {
            options,
            view,
            columns,
            asked: HashMap::new(),
            moment: None,
            hosts: Vec::new(),
            host_load: None,
            driver: None,
            recorded: None,
            charts: None,
            events: Vec::new(),
            findings: None,
            page: None,
        }
    }

    pub fn resize(&mut self, columns: u16) {
        if std::mem::replace(&mut self.columns, columns) != columns {
            self.view.timeline.resize(chart_columns(columns));
        }
    }

    /// What to ask now. Each must be followed by [`Self::take`].
    pub fn due(&mut self) -> Vec<Task> {
        let now = self.view.timeline.now;
        let scope = self.scope();
        let mut due = Vec::new();
        for (request, every_ms) in self.wanted() {
            let round = (now - SAMPLE_DELAY_MS).0.div_euclid(every_ms.max(self.options.refresh_ms));
            let task = Task { scope: scope.clone(), request, round };
            if self.asked.get(&task.part()).is_none_or(|(last, since)| since.is_none() && *last != task) {
                self.asked.insert(task.part(), (task.clone(), Some(now)));
                due.push(task);
            }
        }
        due
    }

    fn scope(&self) -> Scope {
        Scope { host: self.view.host.clone(), indices: self.options.indices.clone() }
    }

    /// Each request, and how often it is repeated.
    fn wanted(&self) -> Vec<(Request, i64)> {
        let View { timeline, charted, page, jump, edge, .. } = &self.view;
        let at = timeline.at();
        let every = |live_ms: i64| if at.is_none() { live_ms.min(SETTLED_EVERY_MS) } else { SETTLED_EVERY_MS };
        let mut wanted = vec![(Request::Moment(at), every(1))];
        wanted.extend(jump.map(|jump| (Request::Jump(jump, timeline.now), i64::MAX)));
        if edge.is_some() || self.moment.as_ref().is_some_and(|moment| moment.gpus.is_err()) {
            wanted.push((Request::Recorded, if edge.is_some() { i64::MAX } else { SETTLED_EVERY_MS }));
        }
        if let Some((page, _)) = page {
            let every_ms = every(if matches!(page, Page::Readings(_)) { 1 } else { FINDINGS_EVERY_MS });
            wanted.push((Request::Page { page: page.clone(), at, columns: self.columns }, every_ms));
            return wanted;
        }
        // The first screen does not wait behind the rest.
        if self.moment.is_none() {
            return wanted;
        }
        let findings_end = findings_end(at, timeline.now);
        let findings_every_ms = if findings_end.is_none() { FINDINGS_EVERY_MS } else { SETTLED_EVERY_MS };
        wanted.push((Request::Findings(findings_end), findings_every_ms));
        if self.only_host().is_some() {
            wanted.push((Request::Host(at), every(HOST_INTERVAL_MS)));
            let gpu = self.devices().iter().find(|device| device.status == GpuStatus::Ok);
            wanted.extend(gpu.map(|device| (Request::Driver(at, GpuKey::of(&device.gpu)), SETTLED_EVERY_MS)));
        }
        // The charts move on at each step, and are asked for no sooner than the rest.
        let mut steps = timeline.steps();
        if at.is_none() && self.options.refresh_ms > steps.step_ms {
            let end = (timeline.now + 1).ceil(self.options.refresh_ms);
            steps.window.start = end - self.options.refresh_ms - steps.window.length_ms();
            steps.window.end = end;
        }
        wanted.push((Request::Charts(steps, *charted), every(steps.step_ms)));
        wanted.push((Request::Events(steps.window), every(steps.step_ms)));
        wanted
    }

    pub fn take(&mut self, task: &Task, reply: Reply) {
        if let Some((_, since)) = self.asked.get_mut(&task.part()) {
            *since = None;
        }
        if task.scope != self.scope() {
            return;
        }
        match reply {
            Reply::Moment(moment) => self.take_moment(*moment),
            Reply::Host(at, load) => self.host_load = Some((at, load)),
            Reply::Driver(driver) => self.driver = driver,
            Reply::Charts(charts) => self.charts = Some(charts),
            Reply::Events(events) => self.events = events,
            Reply::Findings(end, findings) => self.findings = Some((end, findings)),
            Reply::Jump(jump, found) if self.view.jump == Some(jump) => self.land(jump, found),
            Reply::Jump(..) => {}
            Reply::Recorded(recorded) => self.go_to_edge(recorded),
            Reply::Page(page, text) => self.page = Some((page, text)),
        }
    }

    fn take_moment(&mut self, moment: Moment) {
        let statuses = |app: &Self| app.devices().iter().map(|device| device.status).collect::<Vec<_>>();
        let before = statuses(self);
        let is_first = self.moment.replace(moment).is_none();
        // Only an imported log is unobserved in the present, and it opens where it ends.
        let is_a_log =
            !self.devices().is_empty() && self.devices().iter().all(|device| device.status == GpuStatus::Unobserved);
        if is_first && is_a_log && self.view.timeline.at().is_none() {
            self.view.edge = Some(Edge::Last);
        }
        // A GPU that is lost must not stand beside "No active finding".
        if statuses(self) != before {
            self.ask_again(&Request::Findings(None));
        }
        if self.view.host.is_none() && !self.devices().is_empty() {
            let mut hosts: Vec<&String> = self.devices().iter().filter_map(|device| device.gpu.host.as_ref()).collect();
            hosts.dedup();
            self.hosts = hosts.into_iter().cloned().collect();
        }
    }

    fn ask_again(&mut self, like: &Request) {
        if let Some((task, _)) = self.asked.get_mut(&discriminant(like)) {
            task.round = i64::MIN;
        }
    }

    fn land(&mut self, jump: Jump, found: Result<Option<Box<events::Row>>, Error>) {
        self.ask_again(&Request::Jump(jump, jump.from.at));
        let view = &mut self.view;
        view.jump = None;
        let side = if jump.is_backwards { "earlier" } else { "later" };
        match found {
            Ok(Some(event)) => {
                // What an event ends is gone by its own second.
                let is_a_beginning = matches!(event.kind, EventKind::ProcessStarted | EventKind::GpuReturned);
                view.timeline.go_to(event.at - if is_a_beginning { 0 } else { SECOND_MS });
                view.processes.select(event.pid.map(|pid| (pid, GpuKey::of(&event.gpu))));
                view.event = Some(*event);
            }
            Ok(None) if jump.of_processes => view.message = Some(format!("No process started or exited {side}.")),
            Ok(None) => view.message = Some(format!("No {side} event is recorded.")),
            Err(error) => view.message = Some(error.message),
        }
    }

    fn go_to_edge(&mut self, recorded: Result<Option<Window>, Error>) {
        self.recorded = recorded.clone().ok().flatten();
        let Some(edge) = self.view.edge.take() else { return };
        self.ask_again(&Request::Recorded);
        let view = &mut self.view;
        match recorded {
            Ok(Some(recorded)) if edge == Edge::First => view.timeline.go_to(recorded.start),
            Ok(Some(recorded)) => view.timeline.show(recorded),
            Ok(None) => view.message = Some("Nothing has been recorded.".into()),
            Err(error) => view.message = Some(error.message),
        }
    }

    /// What was shown is of another host.
    pub fn choose_host(&mut self, host: Option<String>) {
        self.view.host = host;
        self.view.gpu = None;
        self.moment = None;
        self.host_load = None;
        self.driver = None;
        self.recorded = None;
        self.charts = None;
        self.findings = None;
        self.events.clear();
        self.asked.values_mut().for_each(|(task, _)| task.round = i64::MIN);
    }

    /// Asks on this thread until nothing more is due.
    pub fn settle(&mut self, answerer: &dyn Answerer) {
        while let due = self.due()
            && !due.is_empty()
        {
            due.iter().for_each(|task| self.take(task, task.perform(answerer)));
        }
    }

    /// The moment that the readings on the screen are of. `None` is the present.
    pub fn shown_at(&self) -> Option<Timestamp> {
        self.moment.as_ref().map_or(self.view.timeline.at(), |moment| moment.at)
    }

    /// For how long the readings have been awaited.
    pub fn waited_ms(&self) -> i64 {
        let since = self.asked.get(&discriminant(&Request::Moment(None))).and_then(|(_, since)| *since);
        since.map_or(0, |since| self.view.timeline.now - since)
    }

    /// For how much longer a drawing should wait for the replies that are under way.
    pub fn gathering_ms(&self) -> i64 {
        let ages = self.asked.values().filter_map(|(_, since)| Some(self.view.timeline.now - (*since)?));
        ages.filter(|age_ms| (0..GATHERING_MS).contains(age_ms)).min().map_or(0, |age_ms| GATHERING_MS - age_ms)
    }

    pub fn devices(&self) -> &[Device] {
        self.moment.as_ref().and_then(|moment| moment.gpus.as_ref().ok()).map_or(&[], |gpus| &gpus.devices.items)
    }

    pub fn chosen_place(&self) -> Option<usize> {
        let chosen = self.view.gpu.as_ref()?;
        self.devices().iter().position(|device| GpuKey::of(&device.gpu) == *chosen)
    }

    /// The host of all the GPUs that are shown, if they have one.
    pub fn only_host(&self) -> Option<&str> {
        let (first, last) = self.devices().first().zip(self.devices().last())?;
        first.gpu.host.as_deref().filter(|_| first.gpu.host == last.gpu.host)
    }

    pub fn all_processes(&self) -> &[processes::Row] {
        let answer = self.moment.as_ref().and_then(|moment| moment.processes.as_ref().ok());
        answer.map_or(&[], |answer| &answer.processes.items)
    }

    pub fn processes(&self) -> Vec<&processes::Row> {
        self.view.processes.list(self.all_processes(), self.view.gpu.as_ref())
    }

    // A reply that is of another moment or page than the one shown is withheld.

    pub fn host_load(&self) -> Option<&HostLoad> {
        self.host_load.as_ref().filter(|(at, _)| *at == self.shown_at()).map(|(_, load)| load)
    }

    pub fn findings(&self) -> Option<&Result<diagnose::Answer, Error>> {
        let wanted = findings_end(self.shown_at(), self.view.timeline.now);
        self.findings.as_ref().filter(|(end, _)| *end == wanted).map(|(_, findings)| findings)
    }

    pub fn page_text(&self) -> Option<&str> {
        let (page, text) = self.page.as_ref()?;
        (self.view.page.as_ref()?.0 == *page).then(|| text.as_deref().unwrap_or_else(|error| &error.message))
    }
}
