//! A device that runs nothing. It has the properties of some GPU, and keeps the kernels that are
//! launched on it.

use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};

use cubecl::bytes::Bytes;
use cubecl::future::DynFut;
use cubecl::ir::{DeviceProperties, TargetProperties};
use cubecl::prelude::*;
use cubecl::profile::ProfileDuration;
use cubecl::server::{
    BufferBinding, CopyDescriptor, IoError, KernelArguments, ProfileError, ProfilingToken, Server,
    ServerCommunication, ServerError, ServerStorage, ServerUtilities,
};
use cubecl::{CubeKernel, MemoryAllocationMode};
use cubecl_common::device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId};
use cubecl_environment::stream::StreamId;
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_server::dry_run::LaunchMode;
use cubecl_server::logging::ServerLogger;
use cubecl_server::memory_management::{ManagedMemoryHandle, StreamMemoryReport};
use cubecl_server::storage::{ComputeStorage, ManagedResource, StorageHandle, StorageId};

type Kernels = Arc<Mutex<Vec<Box<dyn CubeKernel>>>>;

pub(super) struct Recording {
    pub client: Client,
    kernels: Kernels,
}

impl Recording {
    pub fn start(device: DeviceProperties, target: TargetProperties) -> Self {
        static DEVICES: AtomicU16 = AtomicU16::new(0);
        let id = DeviceId::new(u16::MAX, DEVICES.fetch_add(1, Ordering::Relaxed));
        let layout = ContiguousMemoryLayoutPolicy::new(device.memory.alignment as usize);
        let service = ServiceId::of::<Recorder>(id);
        let (utilities, _) =
            ServerUtilities::init(service, "recorder", device, target, Arc::default(), layout);
        let kernels = Kernels::default();
        let recorder = Recorder {
            utilities: Arc::new(utilities),
            kernels: Arc::clone(&kernels),
        };
        let client = Client::init(id, recorder);
        Self { client, kernels }
    }

    /// The kernels launched since the last call.
    pub fn take(&self) -> Vec<Box<dyn CubeKernel>> {
        self.client.flush().unwrap();
        std::mem::take(&mut self.kernels.lock().unwrap())
    }
}

struct Recorder {
    utilities: Arc<ServerUtilities>,
    kernels: Kernels,
}

impl std::fmt::Debug for Recorder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Recorder")
    }
}

impl DeviceService for Recorder {
    fn init(_: DeviceId) -> Self {
        unreachable!("`record` makes it")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        Arc::clone(&self.utilities) as _
    }
}

impl ServerCommunication for Recorder {}

impl Server for Recorder {
    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        _: CubeCount,
        _: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        self.kernels.lock().unwrap().push(kernel);
    }

    fn logger(&self) -> Arc<ServerLogger> {
        Arc::clone(&self.utilities.logger)
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        Arc::clone(&self.utilities)
    }

    fn initialize_memory(
        &mut self,
        _: ManagedMemoryHandle,
        _: u64,
        _: StreamId,
    ) -> Result<(), ServerError> {
        Ok(())
    }

    fn write(&mut self, _: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {}

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn read(
        &mut self,
        _: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        unreachable!("no kernel reads back")
    }

    fn sync(&mut self, _: Vec<BufferBinding>, _: StreamId) -> DynFut<Result<(), ServerError>> {
        unreachable!("no kernel waits")
    }

    fn check(&mut self, _: Vec<BufferBinding>, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn memory_report(&mut self, _: StreamId) -> Option<StreamMemoryReport> {
        None
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        unreachable!("nothing is timed")
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        _: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        unreachable!("nothing is timed")
    }
}

/// A client's server must name a storage.
enum NoStorage {}

impl ServerStorage for Recorder {
    type Storage = NoStorage;

    fn get_resource(
        &mut self,
        _: BufferBinding,
        _: StreamId,
    ) -> Result<ManagedResource<()>, ServerError> {
        unreachable!("it has no memory")
    }
}

impl ComputeStorage for NoStorage {
    type Resource = ();

    fn alignment(&self) -> usize {
        match *self {}
    }

    fn get(&mut self, _: &StorageHandle) -> Result<(), IoError> {
        match *self {}
    }

    fn alloc(&mut self, _: u64) -> Result<StorageHandle, IoError> {
        match *self {}
    }

    fn dealloc(&mut self, _: StorageId) {}

    fn flush(&mut self) {}

    fn bytes_allocated(&self) -> u64 {
        match *self {}
    }
}
