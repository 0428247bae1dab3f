//! NVML's errors as faults.

use nvml_wrapper::error::NvmlError;

use crate::driver::Fault;

const ARGUMENT_VERSION_MISMATCH: u32 = 25;
const DEPRECATED: u32 = 26;
const GPU_NOT_FOUND: u32 = 28;

impl From<NvmlError> for Fault {
    fn from(error: NvmlError) -> Self {
        match error {
            NvmlError::NotSupported
            | NvmlError::FailedToLoadSymbol(_)
            | NvmlError::FunctionNotFound
            | NvmlError::UnexpectedVariant(ARGUMENT_VERSION_MISMATCH | DEPRECATED) => Self::Unsupported,
            NvmlError::NoPermission => Self::NoPermission,
            NvmlError::GpuLost | NvmlError::UnexpectedVariant(GPU_NOT_FOUND) => Self::Lost,
            NvmlError::ResetRequired => Self::ResetRequired,
            NvmlError::Uninitialized | NvmlError::DriverNotLoaded | NvmlError::LibRmVersionMismatch => Self::DriverGone,
            NvmlError::NoData | NvmlError::NotFound => Self::NoData,
            NvmlError::Utf8Error(_) => Self::Implausible,
            other => Self::Failed(other.into()),
        }
    }
}

/// Tries an older or newer way of reading something where the first is unsupported.
pub(super) fn or_else_supported<T>(
    first: Result<T, Fault>,
    other: impl FnOnce() -> Result<T, Fault>,
) -> Result<T, Fault> {
    first.or_else(|fault| if fault.is_unsupported() { other() } else { Err(fault) })
}
