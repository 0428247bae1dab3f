//! The calls that nvml-wrapper lacks or gets wrong. All of the collector's `unsafe` is here.
//!
//! Every call is sound for the same reasons: the symbol has the signature that the bindings give it, the handle
//! comes from a `Device` whose library is still loaded, and each pointer is to memory as large as the call is told.
#![allow(unsafe_code)]

use std::mem::{size_of, zeroed};
use std::sync::Arc;

use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper::{Device, FieldIdScheme, Nvml};
use nvml_wrapper_sys::bindings as c;

use super::error::or_else_supported;
use crate::driver::Fault;

/// Calls a symbol that the driver may lack.
macro_rules! call {
    ($nvml:expr, $symbol:ident($($argument:expr),*)) => {
        match $nvml.lib().$symbol.as_ref() {
            Ok(function) => nvml_try(unsafe { function($($argument),*) }),
            Err(_) => Err(NvmlError::FunctionNotFound),
        }
    };
}

/// The scope of a field that is summed over all NVLinks.
pub(super) const ALL_LINKS: u32 = u32::MAX;
/// The most rows that are taken from a process list or its utilization samples.
const MAX_ROWS: usize = 16_384;
const CAPTURED_BYTES: usize = 4096;

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
}

/// Returns what C code printed during `call`, in place of printing it: CUDA's stub library prints a banner when it is
/// started, and stdout may belong to a protocol. Rust's own output does not go through C's `stdout`.
pub(super) fn capturing_stdout<T>(call: impl FnOnce() -> T) -> (T, String) {
    // The stream is never closed, since a library may keep a pointer to it.
    static CAPTURE: parking_lot::Mutex<usize> = parking_lot::Mutex::new(0);
    let mut stream = CAPTURE.lock();
    if *stream == 0 {
        *stream = unsafe { libc::fmemopen(std::ptr::null_mut(), CAPTURED_BYTES, c"w+".as_ptr()) }.expose_provenance();
    }
    let capture: *mut libc::FILE = std::ptr::with_exposed_provenance_mut(*stream);
    if capture.is_null() {
        return (call(), String::new());
    }
    // glibc documents `stdout` as a variable that may be assigned, and the lock keeps two calls apart.
    let original = unsafe { std::ptr::replace(&raw mut stdout, capture) };
    let result = call();
    let mut printed = vec![0u8; CAPTURED_BYTES];
    unsafe {
        stdout = original;
        let length = (libc::ftell(capture).max(0) as usize).min(CAPTURED_BYTES);
        libc::rewind(capture);
        let read = libc::fread(printed.as_mut_ptr().cast(), 1, length, capture);
        printed.truncate(read);
        libc::rewind(capture);
    }
    (result, String::from_utf8_lossy(&printed).into_owned())
}

/// What tells one GPU's handle from another's, also when the GPU no longer answers.
pub(super) fn handle_id(device: &Device) -> usize {
    unsafe { device.handle() }.addr()
}

/// The wrapper refuses a name that is not UTF-8.
pub(super) fn name(device: &Device) -> Result<String, Fault> {
    let mut bytes = [0u8; 256];
    call!(device.nvml(), nvmlDeviceGetName(device.handle(), bytes.as_mut_ptr().cast(), bytes.len() as u32))?;
    Ok(String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into())
}

/// Used and total bytes by the call before driver 510, which counts the reserved part as used.
pub(super) fn memory_v1(device: &Device) -> Result<(u64, u64), Fault> {
    let mut memory = c::nvmlMemory_t { total: 0, free: 0, used: 0 };
    call!(device.nvml(), nvmlDeviceGetMemoryInfo(device.handle(), &mut memory))?;
    Ok((memory.used, memory.total))
}

/// The successor of the temperature call that CUDA 13 deprecates.
pub(super) fn temperature_v(device: &Device) -> Result<i64, Fault> {
    let version = size_of::<c::nvmlTemperature_v1_t>() as u32 | 1 << 24;
    let mut reading = c::nvmlTemperature_v1_t { version, sensorType: 0, temperature: 0 };
    call!(device.nvml(), nvmlDeviceGetTemperatureV(device.handle(), &mut reading))?;
    Ok(reading.temperature.into())
}

/// The wrapper drops the bits that it does not know.
pub(super) fn throttle_mask(device: &Device) -> Result<u64, Fault> {
    let mut mask = 0;
    match call!(device.nvml(), nvmlDeviceGetCurrentClocksEventReasons(device.handle(), &mut mask)) {
        Err(NvmlError::FunctionNotFound) => {
            call!(device.nvml(), nvmlDeviceGetCurrentClocksThrottleReasons(device.handle(), &mut mask))?
        }
        other => other?,
    }
    Ok(mask)
}

/// The wrapper cannot tell an unknown P-state from an unknown error.
pub(super) fn performance_state(device: &Device) -> Result<u32, Fault> {
    let mut state = 0;
    call!(device.nvml(), nvmlDeviceGetPerformanceState(device.handle(), &mut state))?;
    Ok(state)
}

/// A MIG handle's GPU instance and compute instance.
pub(super) fn instance_ids(device: &Device) -> Result<(u32, u32), Fault> {
    let (mut gpu, mut compute) = (0, 0);
    call!(device.nvml(), nvmlDeviceGetGpuInstanceId(device.handle(), &mut gpu))?;
    call!(device.nvml(), nvmlDeviceGetComputeInstanceId(device.handle(), &mut compute))?;
    Ok((gpu, compute))
}

/// Fields by the bindings' id and a scope, answered by position.
pub(super) fn fields(device: &Device, wanted: &[(u32, u32)]) -> Vec<Result<i64, Fault>> {
    let renumbered = device.nvml().field_id_scheme() != FieldIdScheme::V12;
    let request = |&(id, scope): &(u32, u32)| c::nvmlFieldValue_t {
        // Driver 580.82 moved these up by 18.
        fieldId: if renumbered && (251..=255).contains(&id) { id + 18 } else { id },
        scopeId: scope,
        ..unsafe { zeroed() }
    };
    let mut fields: Vec<_> = wanted.iter().map(request).collect();
    match call!(device.nvml(), nvmlDeviceGetFieldValues(device.handle(), fields.len() as i32, fields.as_mut_ptr())) {
        Ok(()) => fields.iter().map(field_value).collect(),
        Err(error) => vec![Err(error.into()); wanted.len()],
    }
}

fn field_value(field: &c::nvmlFieldValue_t) -> Result<i64, Fault> {
    match nvml_try(field.nvmlReturn) {
        // How a driver answers for a field that is newer than itself.
        Err(NvmlError::InvalidArg) => return Err(Fault::Unsupported),
        other => other?,
    }
    // Every bit pattern is valid for each member of the union.
    unsafe {
        match field.valueType {
            // Driver 545 tags some integers as doubles. Read as one, an integer is far smaller than any real value.
            0 if field.value.dVal.is_subnormal() => field.value.ullVal.try_into().map_err(|_| Fault::Implausible),
            0 if field.value.dVal.is_finite() => Ok(field.value.dVal.round() as i64),
            1 => Ok(field.value.uiVal.into()),
            2 | 3 => field.value.ullVal.try_into().map_err(|_| Fault::Implausible),
            4 => Ok(field.value.sllVal),
            5 => Ok(field.value.siVal.into()),
            6 => Ok(field.value.usVal.into()),
            _ => Err(Fault::Implausible),
        }
    }
}

/// Fetches a list in one call where it fits the buffer, so that nothing can start between a probe and the fetch.
fn fetch<T: Copy>(blank: T, call: impl Fn(&mut u32, *mut T) -> Result<(), NvmlError>) -> Result<Vec<T>, NvmlError> {
    let mut room = 128;
    loop {
        let mut rows = vec![blank; room];
        let mut count = room as u32;
        match call(&mut count, rows.as_mut_ptr()) {
            Err(NvmlError::InsufficientSize(_)) if room < MAX_ROWS => {
                room = (2 * room.max(count as usize)).min(MAX_ROWS)
            }
            Err(error) => return Err(error),
            Ok(()) => {
                rows.truncate(count as usize);
                return Ok(rows);
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum List {
    Compute,
    Graphics,
    MpsClients,
}

/// The `_v3` record of drivers 535.43 to 535.86.
#[derive(Clone, Copy)]
#[repr(C)]
struct WideRow(c::nvmlProcessInfo_v2_t, u64);

pub(super) fn processes(device: &Device, list: List) -> Result<Vec<c::nvmlProcessInfo_v2_t>, Fault> {
    let lib = device.nvml().lib();
    let (v1, v2, v3) = match list {
        List::Compute => (
            &lib.nvmlDeviceGetComputeRunningProcesses,
            &lib.nvmlDeviceGetComputeRunningProcesses_v2,
            &lib.nvmlDeviceGetComputeRunningProcesses_v3,
        ),
        List::Graphics => (
            &lib.nvmlDeviceGetGraphicsRunningProcesses,
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v2,
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v3,
        ),
        List::MpsClients => (
            &lib.nvmlDeviceGetMPSComputeRunningProcesses,
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v2,
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v3,
        ),
    };
    let blank =
        c::nvmlProcessInfo_v2_t { pid: 0, usedGpuMemory: 0, gpuInstanceId: u32::MAX, computeInstanceId: u32::MAX };
    let handle = unsafe { device.handle() };
    // `_v2` has the same fields as `_v3`, and has never changed its size.
    let by_v2 = || {
        let v2 = v2.as_ref().map_err(|_| Fault::Unsupported)?;
        Ok(fetch(blank, |count, rows| nvml_try(unsafe { v2(handle, count, rows) }))?)
    };
    let by_v3 = || {
        let v3 = v3.as_ref().map_err(|_| Fault::Unsupported)?;
        if !has_wide_rows(&device.nvml().sys_driver_version()?) {
            return Ok(fetch(blank, |count, rows| nvml_try(unsafe { v3(handle, count, rows) }))?);
        }
        let wide = fetch(WideRow(blank, 0), |count, rows| nvml_try(unsafe { v3(handle, count, rows.cast()) }))?;
        Ok(wide.iter().map(|row| row.0).collect())
    };
    let by_v1 = || {
        let v1 = v1.as_ref().map_err(|_| Fault::Unsupported)?;
        let empty = c::nvmlProcessInfo_v1_t { pid: 0, usedGpuMemory: 0 };
        let old = fetch(empty, |count, rows| nvml_try(unsafe { v1(handle, count, rows) }))?;
        Ok(old
            .iter()
            .map(|row| c::nvmlProcessInfo_v2_t { pid: row.pid, usedGpuMemory: row.usedGpuMemory, ..blank })
            .collect())
    };
    // A library may export a version that it does not support.
    or_else_supported(or_else_supported(by_v2(), by_v3), by_v1)
}

fn has_wide_rows(driver_version: &str) -> bool {
    let mut parts = driver_version.split('.').map(str::parse::<u32>);
    matches!((parts.next(), parts.next()), (Some(Ok(535)), Some(Ok(43..=86))))
}

/// The PID and SM percentage of each sample after `since_us`. Idle processes have none.
pub(super) fn process_utilization(device: &Device, since_us: u64) -> Result<Vec<(u32, u32)>, Fault> {
    let samples = fetch(unsafe { zeroed::<c::nvmlProcessUtilizationSample_t>() }, |count, rows| {
        call!(device.nvml(), nvmlDeviceGetProcessUtilization(device.handle(), rows, count, since_us))
    });
    let shares = samples.map(|rows| rows.iter().map(|row| (row.pid, row.smUtil)).collect());
    // Some Blackwell GPUs have only the newer call.
    or_else_supported(shares.map_err(Fault::from), || {
        let rows = fetch(unsafe { zeroed::<c::nvmlProcessUtilizationInfo_v1_t>() }, |count, rows| {
            let mut request = c::nvmlProcessesUtilizationInfo_v1_t {
                version: size_of::<c::nvmlProcessesUtilizationInfo_v1_t>() as u32 | 1 << 24,
                processSamplesCount: *count,
                lastSeenTimeStamp: since_us,
                procUtilArray: rows,
            };
            let outcome = call!(device.nvml(), nvmlDeviceGetProcessesUtilizationInfo(device.handle(), &mut request));
            *count = request.processSamplesCount;
            outcome
        })?;
        Ok(rows.iter().map(|row| (row.pid, row.smUtil)).collect())
    })
}

/// One GPU's XIDs. The wrapper's set borrows the library, and so cannot be handed to another thread.
pub(super) struct XidSet {
    library: Arc<Nvml>,
    set: c::nvmlEventSet_t,
}

// A set may move between threads; it is not `Sync`.
unsafe impl Send for XidSet {}

impl XidSet {
    pub(super) fn register(library: &Arc<Nvml>, device: &Device) -> Result<Self, Fault> {
        let mut set = std::ptr::null_mut();
        call!(library, nvmlEventSetCreate(&mut set))?;
        let owned = Self { library: library.clone(), set };
        call!(library, nvmlDeviceRegisterEvents(device.handle(), c::nvmlEventTypeXidCriticalError.into(), set))?;
        Ok(owned)
    }

    /// The next XID that is waiting, after the [`handle_id`] of its GPU.
    pub(super) fn next(&self) -> Result<Option<(usize, u32)>, Fault> {
        let mut event: c::nvmlEventData_t = unsafe { zeroed() };
        match call!(self.library, nvmlEventSetWait_v2(self.set, &mut event, 0)) {
            Ok(()) => Ok(Some((event.device.addr(), event.eventData.try_into().unwrap_or(u32::MAX)))),
            Err(NvmlError::Timeout) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

impl Drop for XidSet {
    fn drop(&mut self) {
        // `nvmlShutdown` frees whatever this could not.
        let _ = call!(self.library, nvmlEventSetFree(self.set));
    }
}
