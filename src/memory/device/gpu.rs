//! One GPU as this process uses it: its primary context, streams and events.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute, CUstreamCaptureMode};

use super::allocation::Garbage;
use super::driver::{self, check_query, cuda};
use super::kernels::Kernels;
use super::pinned::PinnedMemory;
use crate::memory::lock;
use crate::{Error, Result};

pub(super) type Uuid = [u64; 2];

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;

/// The GPUs that this process has opened. They stay open, since a context takes a second to make.
static OPENED: Mutex<Vec<&'static Device>> = Mutex::new(Vec::new());

/// A handle of the driver's.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Handle(pub(super) *mut c_void);

// SAFETY: any thread may use any of the driver's handles.
unsafe impl Send for Handle {}
// SAFETY: the driver does its own locking.
unsafe impl Sync for Handle {}

pub(crate) struct Device {
    ordinal: i32,
    pub(super) uuid: Uuid,
    /// The primary context, which is the one that CUDA's runtime uses.
    pub(super) context: Handle,
    resources: OnceLock<Resources>,
    /// The waits that have been put on streams, and how many of them are known to be over.
    waits: [AtomicU64; 2],
    /// A graph has a wait, and may be launched at any time.
    has_captured_waits: AtomicBool,
    /// Memory that is to be released once the GPU has been waited for. After a failed kernel it
    /// stays until the process ends.
    pub(super) garbage: Mutex<Vec<Garbage>>,
}

pub(super) struct Resources {
    /// The library's own stream. It never waits for a signal.
    stream: Handle,
    pub(super) kernels: Kernels,
    pub(super) pinned: PinnedMemory,
}

impl Device {
    /// The GPUs that this process can see. It fails if there are none.
    pub(crate) fn count() -> Result<usize> {
        driver::load()?;
        let mut count = 0;
        // SAFETY: the driver is loaded, and `count` is writable.
        unsafe { cuda!(cuDeviceGetCount(&mut count))? };
        Ok(count as usize)
    }

    /// The GPU of the calling thread's current context, if it has one.
    pub(crate) fn current_ordinal() -> Result<Option<usize>> {
        driver::load()?;
        let mut ordinal = 0;
        // SAFETY: the driver is loaded, and `ordinal` is writable.
        let found = unsafe { cuda!(cuCtxGetDevice(&mut ordinal)) };
        Ok(found.ok().map(|()| ordinal as usize))
    }

    pub(crate) fn open(ordinal: usize) -> Result<&'static Self> {
        let mut opened = lock(&OPENED);
        if let Some(device) = opened.iter().find(|device| device.ordinal() == ordinal) {
            return Ok(device);
        }
        let count = Self::count()?;
        if ordinal >= count {
            return Err(Error::Device(format!(
                "there is no GPU {ordinal}: this process sees {count}"
            )));
        }
        let (ordinal, mut context, mut generation) = (ordinal as i32, null_mut(), 0);
        let major = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
        // SAFETY: the GPU exists, and the result is writable.
        unsafe { cuda!(cuDeviceGetAttribute(&mut generation, major, ordinal))? };
        if generation < 7 {
            return Err(Error::Device(format!(
                "GPU {ordinal} has compute capability {generation}.x, but 7.0 or later is needed"
            )));
        }
        // SAFETY: the GPU exists, and the result is writable.
        unsafe { cuda!(cuDevicePrimaryCtxRetain(&mut context, ordinal))? };
        let device: &'static Self = Box::leak(Box::new(Self {
            ordinal,
            uuid: uuid_of(ordinal)?,
            context: Handle(context.cast()),
            resources: OnceLock::new(),
            waits: Default::default(),
            has_captured_waits: AtomicBool::new(false),
            garbage: Mutex::default(),
        }));
        let queue = device.enter(null_mut())?;
        let resources = Resources {
            kernels: Kernels::load(&queue)?,
            pinned: PinnedMemory::allocate(&queue)?,
            // Streams of one priority share a few hardware queues, where one that waits holds up
            // the others. Each priority has queues of its own.
            stream: Handle(queue.create_stream(i32::MIN)?),
        };
        device.resources.get_or_init(|| resources);
        opened.push(device);
        Ok(device)
    }

    /// The GPU through which a data server reaches memory on the GPU `owner`.
    pub(super) fn serving(owner: Uuid) -> Result<&'static Self> {
        let in_use = lock(&OPENED).first().copied();
        in_use.map_or_else(|| Self::open(ordinal_of(owner)?.unwrap_or(0)), Ok)
    }

    /// The open GPU whose primary context this is, if any.
    pub(super) fn of_context(context: *mut c_void) -> Option<&'static Self> {
        (lock(&OPENED).iter().copied()).find(|device| device.context.0 == context)
    }

    pub(crate) fn ordinal(&self) -> usize {
        self.ordinal as usize
    }

    pub(super) fn resources(&self) -> &Resources {
        self.resources.get().expect("`open` has made them")
    }

    /// Whether this GPU's atomics on the memory of `owner` are atomic against that one's own.
    pub(super) fn has_atomics_on(&self, owner: Uuid) -> Result<bool> {
        let native = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        let mut has = i32::from(owner == self.uuid);
        if let Some(other) = ordinal_of(owner)?.filter(|&other| other != self.ordinal()) {
            let other = other as i32;
            // SAFETY: both GPUs exist, and the result is writable.
            unsafe {
                cuda!(cuDeviceGetP2PAttribute(
                    &mut has,
                    native,
                    self.ordinal,
                    other
                ))?
            };
        }
        Ok(has != 0)
    }

    fn enter(&'static self, stream: *mut c_void) -> Result<Queue> {
        let mut capture_mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is never released, and the mode is writable.
        unsafe {
            cuda!(cuCtxPushCurrent_v2(self.context.0.cast()))?;
            // In the default mode, a query would spoil a graph that another thread is capturing.
            // This fails only for a mode that does not exist.
            let _ = cuda!(cuThreadExchangeStreamCaptureMode(&mut capture_mode));
        }
        Ok(Queue {
            device: self,
            stream: stream.cast(),
            capture_mode,
            thread: PhantomData,
        })
    }

    /// The library's own stream.
    pub(crate) fn queue(&'static self) -> Result<Queue> {
        self.enter(self.resources().stream.0)
    }

    /// A stream of the program's. It fails if that belongs to another context.
    ///
    /// # Safety
    /// `stream` is a live `CUstream`, or one of the constants for a default stream.
    pub(crate) unsafe fn queue_on(&'static self, stream: *mut c_void) -> Result<Queue> {
        let (queue, mut context) = (self.enter(stream)?, null_mut());
        // SAFETY: the stream is live, and the result is writable.
        unsafe { cuda!(cuStreamGetCtx(queue.stream, &mut context))? };
        if context.cast() != self.context.0 {
            return Err(Error::invalid(format!(
                "the stream does not belong to the primary context of GPU {}",
                self.ordinal
            )));
        }
        Ok(queue)
    }

    /// Whether a stream may be waiting for a signal, so that waiting for all might never end.
    pub(crate) fn may_be_waiting(&self) -> bool {
        self.waits[1].load(SeqCst) != self.waits[0].load(SeqCst)
            || self.has_captured_waits.load(SeqCst)
    }

    /// Waits for all of the process's work on this GPU, and frees the memory that waited for that.
    pub(crate) fn synchronize(&'static self) -> Result<()> {
        let (current, waits) = (self.queue()?, self.waits[0].load(SeqCst));
        let garbage = std::mem::take(&mut *lock(&self.garbage));
        // SAFETY: the context is current.
        unsafe { cuda!(cuCtxSynchronize())? };
        self.waits[1].fetch_max(waits, SeqCst);
        garbage
            .into_iter()
            .try_for_each(|memory| memory.release(&current))
    }
}

fn uuid_of(ordinal: i32) -> Result<Uuid> {
    let mut uuid: Uuid = [0; 2];
    // SAFETY: the driver is loaded, and a `CUuuid` is 16 bytes.
    unsafe { cuda!(cuDeviceGetUuid_v2(uuid.as_mut_ptr().cast(), ordinal))? };
    Ok(uuid)
}

/// Processes may number the GPUs differently, and need not see all.
fn ordinal_of(uuid: Uuid) -> Result<Option<usize>> {
    let is_it = |&ordinal: &usize| uuid_of(ordinal as i32).is_ok_and(|its| its == uuid);
    Ok((0..Device::count()?).find(is_it))
}

/// What a stream waits for a word to become.
#[derive(Clone, Copy)]
pub(crate) enum WaitCondition {
    /// The difference counts, as a signed number.
    AtLeast(u64),
    Equal(u64),
    NotZero,
}

/// A stream, whose context is current on this thread for as long as this lives.
pub(crate) struct Queue {
    pub(crate) device: &'static Device,
    pub(super) stream: sys::CUstream,
    /// The mode that the thread had before.
    capture_mode: CUstreamCaptureMode,
    thread: PhantomData<*const ()>,
}

impl Queue {
    /// A new stream that does not wait for the default one. A lower `priority` is more urgent.
    pub(crate) fn create_stream(&self, priority: i32) -> Result<*mut c_void> {
        let mut stream = null_mut();
        // SAFETY: the context is current, the result is writable, and any priority is clamped.
        unsafe {
            cuda!(cuStreamCreateWithPriority(
                &mut stream,
                STREAM_NON_BLOCKING,
                priority
            ))?
        };
        Ok(stream.cast())
    }

    /// Its work still completes.
    ///
    /// # Safety
    /// The stream is not used again.
    pub(crate) unsafe fn destroy_stream(self) -> Result<()> {
        // SAFETY: the stream is live, and this is its last use.
        unsafe { cuda!(cuStreamDestroy_v2(self.stream)) }
    }

    /// Whether the stream has no work left. It fails if any kernel on the GPU has.
    pub(crate) fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        check_query("a kernel has failed: cuStreamQuery", unsafe {
            sys::cuStreamQuery(self.stream)
        })
    }

    fn is_capturing(&self) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: the stream is live, and the result is writable.
        unsafe { cuda!(cuStreamIsCapturing(self.stream, &mut status))? };
        Ok(status != none)
    }

    /// Refuses a stream that is being captured into a graph, for work that cannot be replayed.
    pub(crate) fn check_not_capturing(&self, work: &str) -> Result<()> {
        if self.is_capturing()? {
            return Err(Error::invalid(format!(
                "{work} cannot be captured into a CUDA graph"
            )));
        }
        Ok(())
    }

    /// An event that is complete once the stream's work so far is.
    pub(crate) fn record(&self) -> Result<Event> {
        let mut handle = null_mut();
        // SAFETY: the context is current, and the result is writable.
        unsafe { cuda!(cuEventCreate(&mut handle, EVENT_DISABLE_TIMING))? };
        let event = Event {
            device: self.device,
            handle: Handle(handle.cast()),
        };
        // SAFETY: the event and the stream are live, and of one context.
        unsafe { cuda!(cuEventRecord(handle, self.stream))? };
        Ok(event)
    }

    /// Holds the stream's later work back. This is no kernel, so other processes keep the GPU.
    ///
    /// # Safety
    /// `word` is an aligned device address of 8 bytes, until the stream has passed this.
    pub(crate) unsafe fn wait_for_word(&self, word: u64, condition: WaitCondition) -> Result<()> {
        let (flags, value) = match condition {
            WaitCondition::AtLeast(value) => (0, value),
            WaitCondition::Equal(value) => (1, value),
            WaitCondition::NotZero => (2, u64::MAX),
        };
        // SAFETY: the stream is live, and the word valid for long enough.
        unsafe { cuda!(cuStreamWaitValue64_v2(self.stream, word, value, flags))? };
        self.device.waits[0].fetch_add(1, SeqCst);
        (self.device.has_captured_waits).fetch_or(self.is_capturing()?, SeqCst);
        Ok(())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: this undoes `Device::enter` on the same thread.
        unsafe {
            let _ = cuda!(cuThreadExchangeStreamCaptureMode(&mut self.capture_mode));
            let _ = cuda!(cuCtxPopCurrent_v2(&mut null_mut()));
        }
    }
}

/// A point in a stream's work.
pub(crate) struct Event {
    device: &'static Device,
    handle: Handle,
}

impl Event {
    /// It fails if any kernel on the GPU has, after which none runs.
    pub(crate) fn is_complete(&self) -> Result<bool> {
        let _current = self.device.queue()?;
        // SAFETY: the event is live.
        check_query("a kernel has failed: cuEventQuery", unsafe {
            sys::cuEventQuery(self.handle.0.cast())
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_current) = self.device.queue() {
            // SAFETY: this is the event's last use. It need not be complete.
            let _ = unsafe { cuda!(cuEventDestroy_v2(self.handle.0.cast())) };
        }
    }
}
