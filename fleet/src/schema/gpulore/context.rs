//! What the reads of one question share: the requests, the cache, and the inventory, which is read once.

use std::cell::OnceCell;

use gpulore_model::{Hints, ReadError, Subject, Window};

use super::inventory::Inventory;
use super::names::Figure;
use crate::cache::{Cache, Column};
use crate::schema::why_empty;
use crate::settings::{FleetSchema, FleetSettings};
use crate::transport::Api;

pub struct Context<'a> {
    pub api: Api<'a>,
    settings: &'a FleetSettings,
    hints: Hints,
    cache: Cache<Figure>,
    inventory: OnceCell<Inventory>,
}

impl<'a> Context<'a> {
    pub fn new(api: Api<'a>, settings: &'a FleetSettings, hints: Hints) -> Self {
        Self { api, settings, hints, cache: Cache::default(), inventory: OnceCell::new() }
    }

    pub fn inventory(&self) -> Result<&Inventory, ReadError> {
        if let Some(inventory) = self.inventory.get() {
            return Ok(inventory);
        }
        let inventory = Inventory::read(&self.api, self.settings, &self.hints)?;
        if inventory.devices.is_empty() {
            self.api.incomplete(why_empty(&self.api, FleetSchema::Gpulore, self.api.memory(&self.hints)));
        }
        Ok(self.inventory.get_or_init(|| inventory))
    }

    /// Unlike [`Self::inventory`], it does not look for the reason why there are none.
    pub fn has_gpus(&self) -> Result<bool, ReadError> {
        let inventory = Inventory::read(&self.api, self.settings, &self.hints)?;
        Ok(!inventory.devices.is_empty() && self.inventory.set(inventory).is_ok())
    }

    pub fn is_simulated(&self) -> bool {
        self.inventory.get().is_some_and(|inventory| inventory.is_simulated)
    }

    pub fn columns(&self, wanted: &[(Figure, &[Subject])], stamps: Window) -> Result<Vec<Column>, ReadError> {
        self.cache.columns(&self.api, self.inventory()?, wanted, stamps)
    }
}
