//! A disk that knows what has been synced, and fails when told to.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek};
use std::sync::Arc;

use parking_lot::Mutex;
use redb::{BackendError, Builder, Database, StorageBackend};

use crate::error::Result;
use crate::file::disk::{Disk, FileId};

#[derive(Clone, Debug, Default)]
pub struct MemoryDisk(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    names: BTreeMap<String, usize>,
    files: Vec<File>,
    /// Those that change something.
    operations: u64,
    fail_from: Option<u64>,
    bytes_read: u64,
}

#[derive(Clone, Debug, Default)]
struct File {
    bytes: Vec<u8>,
    synced: Vec<u8>,
}

impl State {
    fn operate(&mut self) -> io::Result<()> {
        self.operations += 1;
        if self.fail_from.is_some_and(|from| self.operations > from) {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            Ok(())
        }
    }
}

impl MemoryDisk {
    pub fn holding<'a>(files: impl IntoIterator<Item = (&'a str, Vec<u8>)>) -> Self {
        let mut state = State::default();
        for (name, bytes) in files {
            state.names.insert(name.into(), state.files.len());
            state.files.push(File { synced: bytes.clone(), bytes });
        }
        Self(Arc::new(Mutex::new(state)))
    }

    /// What a power cut would leave.
    pub fn synced(&self) -> Self {
        let state = self.0.lock();
        Self::holding(state.names.iter().map(|(name, &file)| (name.as_str(), state.files[file].synced.clone())))
    }

    /// What a killed process would leave.
    pub fn written(&self) -> Self {
        let state = self.0.lock();
        Self::holding(state.names.iter().map(|(name, &file)| (name.as_str(), state.files[file].bytes.clone())))
    }

    pub fn file(&self, name: &str) -> Option<Vec<u8>> {
        let state = self.0.lock();
        state.names.get(name).map(|&file| state.files[file].bytes.clone())
    }

    /// Changes a file in place, behind the back of whoever has it open.
    pub fn overwrite(&self, name: &str, bytes: Vec<u8>) {
        let mut state = self.0.lock();
        let file = state.names[name];
        state.files[file] = File { synced: bytes.clone(), bytes };
    }

    /// Lets that many more changes succeed, and then none. `None` lets all.
    pub fn fail_after(&self, operations: Option<u64>) {
        let mut state = self.0.lock();
        state.fail_from = operations.map(|more| state.operations + more);
    }

    pub fn operations(&self) -> u64 {
        self.0.lock().operations
    }

    pub fn bytes_read(&self) -> u64 {
        self.0.lock().bytes_read
    }
}

impl Disk for MemoryDisk {
    fn open(&self, name: &str, builder: &Builder) -> Result<Database> {
        let mut state = self.0.lock();
        if !state.names.contains_key(name) {
            state.operate()?;
            let file = state.files.len();
            state.names.insert(name.into(), file);
            state.files.push(File::default());
        }
        let handle = Handle(self.clone(), state.names[name]);
        drop(state);
        Ok(builder.create_with_backend(handle)?)
    }

    fn peek(&self, name: &str) -> io::Result<Option<Box<dyn StorageBackend>>> {
        let state = self.0.lock();
        let file = state.names.get(name).filter(|&&file| !state.files[file].bytes.is_empty());
        Ok(file.map(|&file| Box::new(Handle(self.clone(), file)) as _))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.0.lock();
        state.operate()?;
        let file = state.names.remove(from).ok_or(io::ErrorKind::NotFound)?;
        state.names.insert(to.into(), file);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.0.lock();
        state.operate()?;
        state.names.remove(name);
        Ok(())
    }

    fn identity(&self, name: &str) -> io::Result<Option<FileId>> {
        Ok(self.0.lock().names.get(name).map(|&file| (0, file as u64)))
    }

    fn adopt(&self, mut file: &std::fs::File, name: &str) -> io::Result<()> {
        let mut bytes = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut bytes)?;
        let mut state = self.0.lock();
        state.operate()?;
        let number = state.files.len();
        state.names.insert(name.into(), number);
        state.files.push(File { synced: bytes.clone(), bytes });
        Ok(())
    }

    /// As on a file system with sparse files.
    fn allocated_bytes(&self, name: &str) -> u64 {
        let state = self.0.lock();
        let bytes = state.names.get(name).map_or(&[][..], |&file| &state.files[file].bytes);
        bytes.chunks(4096).filter(|page| **page != [0; 4096]).count() as u64 * 4096
    }
}

#[derive(Debug)]
struct Handle(MemoryDisk, usize);

impl Handle {
    fn change(&self, change: impl FnOnce(&mut File)) -> Result<(), BackendError> {
        let mut state = self.0.0.lock();
        state.operate()?;
        change(&mut state.files[self.1]);
        Ok(())
    }
}

impl StorageBackend for Handle {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.0.lock().files[self.1].bytes.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let mut state = self.0.0.lock();
        state.bytes_read += out.len() as u64;
        let bytes = state.files[self.1].bytes.get(offset as usize..offset as usize + out.len());
        out.copy_from_slice(bytes.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?);
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.change(|file| {
            let mut resized = vec![0; len as usize];
            let kept = file.bytes.len().min(resized.len());
            resized[..kept].copy_from_slice(&file.bytes[..kept]);
            file.bytes = resized;
        })
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.change(|file| file.synced = file.bytes.clone())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.change(|file| file.bytes[offset as usize..][..data.len()].copy_from_slice(data))
    }
}
