//! gpulore's reads, answered by a Prometheus-compatible backend from what the nodes export, or what it has scraped
//! from dcgm-exporter.
//!
//! The backend aggregates, so each read is a few requests, however many GPUs there are. There are three parts:
//!
//! - `transport` writes PromQL, sends it and reads the replies. It knows nothing of GPUs.
//! - `cache` keeps the figures that one question has already asked for.
//! - `schema` knows the names and labels of one exporter's series, and turns the model's reads into queries on them.
//!
//! The other modules are what the schemas share.

mod aggregate;
mod cache;
mod peaks;
mod schema;
mod settings;
mod shares;
mod stepped;
mod transport;

use std::sync::Arc;

use gpulore_model::{
    Capabilities, Clock, Deadline, Health, Hints, History, Live, PresentQuery, Querier, ReadError, Snapshot,
    SourceHealth,
};

use crate::transport::{Api, Backend};

pub use settings::{FleetError, FleetSchema, FleetSettings};

/// Each row of an answer costs the backend queries of its own, and nobody reads a thousand.
const MOST_DETAILED_GPUS: usize = 64;

/// Every call blocks, so none belongs on an async runtime's thread.
pub struct Fleet {
    backend: Backend,
    settings: FleetSettings,
    schema: FleetSchema,
    clock: Arc<dyn Clock>,
}

impl Fleet {
    /// One that reads gpulore's own series.
    pub fn new(settings: FleetSettings, clock: Arc<dyn Clock>) -> Result<Arc<Self>, FleetError> {
        Self::with_schema(settings, FleetSchema::Gpulore, clock)
    }

    /// Checks the settings, and leaves the backend alone until the first question.
    pub fn with_schema(
        settings: FleetSettings,
        schema: FleetSchema,
        clock: Arc<dyn Clock>,
    ) -> Result<Arc<Self>, FleetError> {
        Ok(Arc::new(Self { backend: Backend::new(&settings).map_err(FleetError)?, settings, schema, clock }))
    }
}

impl History for Fleet {
    fn querier(&self, hints: &Hints, deadline: &Deadline) -> Result<Box<dyn Querier + '_>, ReadError> {
        let api = Api::new(&self.backend, self.clock.now(), deadline.clone());
        schema::open(self.schema, api, &self.settings, hints)
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.of_other_machines = true;
        capabilities.knows_the_present = true;
        capabilities.most_detailed_gpus = Some(MOST_DETAILED_GPUS);
        capabilities.ranks_by_growth = true;
        capabilities
    }
}

impl Live for Fleet {
    fn snapshot(&self) -> Result<Snapshot, ReadError> {
        let querier = self.querier(&Hints::default(), &Deadline::NEVER)?;
        let gpus = querier.present(&PresentQuery::ALL)?.unwrap_or_default().gpus;
        Ok(Snapshot { gpus, notes: querier.caveats().into_iter().map(|caveat| caveat.note).collect() })
    }
}

impl Health for Fleet {
    fn sources(&self) -> Vec<SourceHealth> {
        vec![self.backend.health()]
    }
}
