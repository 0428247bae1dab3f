//! Finds and loads `libnvidia-ml.so.1`. Where that fails, the error names the cause and the remedy.

use std::path::{Path, PathBuf};

use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::InitFlags;
use nvml_wrapper::error::NvmlError;

use super::raw;
use crate::driver::LoadError;

const FILE_NAME: &str = "libnvidia-ml.so.1";

/// Tried after the loader's own path, which an MCP client may have stripped from the environment.
const FOLDERS: [&str; 9] = [
    "/usr/lib64-nvidia",                            // Colab
    "/usr/lib/wsl/lib",                             // WSL
    "/usr/local/nvidia/lib64",                      // GKE, in a pod
    "/home/kubernetes/bin/nvidia/lib64",            // GKE, on the node
    "/run/nvidia/driver/usr/lib/x86_64-linux-gnu",  // GPU Operator
    "/run/nvidia/driver/usr/lib/aarch64-linux-gnu", // GPU Operator
    "/run/nvidia/driver/usr/lib64",                 // GPU Operator on Red Hat
    "/usr/lib64",
    "/run/opengl-driver/lib", // NixOS
];

/// `given` is the library or its folder. Returns NVML, started, and where it was found.
pub(super) fn load(given: Option<&Path>) -> Result<(Nvml, PathBuf), LoadError> {
    let places = places(given);
    let mut refusal: Option<LoadError> = None;
    for path in &places {
        // Without the flag, a machine whose only GPU has gone looks like one with a broken driver.
        let start = || Nvml::builder().lib_path(path.as_os_str()).flags(InitFlags::NO_GPUS).init();
        let (started, printed) = raw::capturing_stdout(start);
        let error = match started {
            Ok(nvml) => return Ok((nvml, path.clone())),
            Err(NvmlError::LibloadingError(_)) if !(path.is_absolute() && path.exists()) => continue,
            Err(_) if printed.contains("stub") || path.iter().any(|part| part == "stubs") => stub(path),
            Err(error) => LoadError { is_installed: true, cause: explain(&error, path) },
        };
        // A later place may hold the copy that matches the kernel module.
        refusal.get_or_insert(error);
    }
    Err(refusal.unwrap_or_else(|| LoadError { is_installed: false, cause: not_found(&places) }))
}

fn stub(path: &Path) -> LoadError {
    let cause = format!(
        "{} is the stub library that comes with CUDA for linking, not the NVIDIA driver's. Take its folder off \
         LD_LIBRARY_PATH, or name the driver's library with --nvml-lib",
        path.display()
    );
    LoadError { is_installed: true, cause }
}

fn places(given: Option<&Path>) -> Vec<PathBuf> {
    match given.map(|path| std::path::absolute(path).unwrap_or_else(|_| path.into())) {
        Some(folder) if folder.is_dir() => vec![folder.join(FILE_NAME)],
        Some(file) => vec![file],
        None => std::iter::once("").chain(FOLDERS).map(|folder| Path::new(folder).join(FILE_NAME)).collect(),
    }
}

fn not_found(places: &[PathBuf]) -> String {
    let folders = places.iter().filter_map(|path| path.parent());
    let tried: Vec<String> = match places {
        [given] => vec![given.display().to_string()],
        _ => folders
            .map(|at| if at.is_absolute() { at.display().to_string() } else { "the loader's path".into() })
            .collect(),
    };
    format!(
        "no NVIDIA driver was found: {FILE_NAME} is not in {}. Install the driver, give the container its GPUs, or \
         name the library with --nvml-lib; --demo shows a simulated node",
        tried.join(", ")
    )
}

fn explain(error: &NvmlError, path: &Path) -> String {
    let path = path.display();
    match error {
        NvmlError::DriverNotLoaded => {
            format!("the NVIDIA driver is not loaded, though {path} is there. Load the nvidia kernel module, or reboot")
        }
        NvmlError::LibRmVersionMismatch => format!(
            "the NVIDIA driver's kernel module and {path} have a version mismatch, as after an upgrade. Reload the \
             module, or reboot"
        ),
        NvmlError::NoPermission => {
            "this user has no permission to use the NVIDIA driver. Give it access to /dev/nvidiactl and /dev/nvidia*"
                .into()
        }
        NvmlError::LibloadingError(_) | NvmlError::FailedToLoadSymbol(_) => {
            format!("{path} is not the NVIDIA driver's library ({error}). Name {FILE_NAME} with --nvml-lib")
        }
        _ => format!("the NVIDIA driver failed to start through {path} ({error}). See whether nvidia-smi works"),
    }
}
