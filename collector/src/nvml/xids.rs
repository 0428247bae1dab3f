//! NVML's XID events. Each GPU has an event set of its own, so that one which cannot be registered costs no other.
//!
//! An event names its GPU by a handle, which need not be that of the set that it came from. The handles are noted
//! when the GPUs are opened, since a GPU that has fallen off the bus can no longer be asked who it is.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use gpulore_model::GpuKey;
use nvml_wrapper::{Device, Nvml};
use parking_lot::Mutex;

use super::raw::{self, XidSet};
use crate::driver::{Fault, Xids};

/// From one set in one round, so that a storm there does not starve the rest. The driver keeps the others meanwhile.
const MAX_PER_POLL: usize = 1000;

pub(super) struct Subscriptions {
    nvml: Arc<Nvml>,
    handles: Mutex<HashMap<usize, GpuKey>>,
    /// Each set has its own lock, so that this one is not held across a driver call.
    sets: Mutex<BTreeMap<GpuKey, Arc<Mutex<XidSet>>>>,
}

impl Subscriptions {
    pub(super) fn new(nvml: Arc<Nvml>) -> Self {
        Self { nvml, handles: Mutex::default(), sets: Mutex::default() }
    }

    pub(super) fn note_handle(&self, device: &Device, gpu: &GpuKey) {
        self.handles.lock().insert(raw::handle_id(device), gpu.clone());
    }

    pub(super) fn subscribe(&self, device: &Device, gpu: &GpuKey) -> Result<(), Fault> {
        if !self.sets.lock().contains_key(gpu) {
            let set = XidSet::register(&self.nvml, device)?;
            self.sets.lock().insert(gpu.clone(), Arc::new(Mutex::new(set)));
        }
        Ok(())
    }

    pub(super) fn take(&self) -> Xids {
        let sets = self.sets.lock().clone();
        let mut xids = Xids::default();
        let mut taken = HashMap::<(GpuKey, u32), usize>::new();
        for (own_gpu, set) in sets {
            let mut in_this_set = HashMap::<(GpuKey, u32), usize>::new();
            let mut fault = None;
            for _ in 0..MAX_PER_POLL {
                let next = set.lock().next();
                fault = next.err();
                let Ok(Some((handle, code))) = next else { break };
                let xid = (self.handles.lock().get(&handle).unwrap_or(&own_gpu).clone(), code);
                let count = in_this_set.entry(xid.clone()).or_default();
                *count += 1;
                // One that several sets deliver happened once.
                let most = taken.entry(xid.clone()).or_default();
                if *count > *most {
                    *most = *count;
                    xids.codes.push(xid);
                }
            }
            xids.streams.push((own_gpu, fault));
        }
        xids
    }
}
