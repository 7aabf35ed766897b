//! Operations in the order of a CUDA stream.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use farspan_accumulate::{Element, Update};

use super::DeviceWindow;
use crate::access::buffer::with_transfer;
use crate::access::transfer::signal_op;
use crate::access::{Compare, DeviceLocal, Remote};
use crate::memory::lock;
use crate::route::{Action, DeviceStream, SignalOp};
use crate::{Result, Signal};

/// The words with which streams meet: one for each round, and one that this rank sets when it is
/// through. Each holds the number of a barrier.
pub(crate) struct StreamBarrier {
    words: DeviceWindow<u64>,
    /// How many have been put on streams.
    count: Mutex<u64>,
}

impl StreamBarrier {
    pub(crate) const WORDS: usize = u32::BITS as usize + 1;

    pub(crate) fn new(words: DeviceWindow<u64>) -> Self {
        Self {
            words,
            count: Mutex::new(0),
        }
    }
}

/// Puts operations on a CUDA stream, between the program's own kernels.
/// [`Gpu::stream`](crate::cuda::Gpu::stream) and
/// [`Gpu::stream_from_raw`](crate::cuda::Gpu::stream_from_raw) make one.
///
/// A call returns without waiting, and only [`barrier`](Self::barrier) is collective. An operation
/// starts once the stream's earlier work is complete. When the stream has passed it, its local side
/// is reusable and every rank sees its data.
///
/// Both sides, and signals, are in device memory. They may be dropped at any time: the memory stays
/// until the stream is done with it.
pub struct Stream {
    pub(crate) stream: DeviceStream,
    barrier: Arc<StreamBarrier>,
    is_owned: bool,
}

impl Stream {
    /// If it `is_owned`, dropping it destroys the CUDA stream.
    pub(crate) fn new(stream: DeviceStream, barrier: &Arc<StreamBarrier>, is_owned: bool) -> Self {
        Self {
            stream,
            barrier: barrier.clone(),
            is_owned,
        }
    }

    /// Its `CUstream`, which is also a `cudaStream_t`.
    pub fn as_raw(&self) -> *mut c_void {
        self.stream.handle()
    }

    fn submit<T: Pod>(
        &self,
        action: Action,
        remote: Remote<T>,
        mut local: impl DeviceLocal<T>,
        signal: Option<SignalOp>,
    ) -> Result<()> {
        with_transfer(action, remote, local.lend(), signal, |transfer| {
            // SAFETY: `submit` refuses a local side that is not device memory, and that outlasts the
            // work on streams.
            self.stream.submit(unsafe { transfer.lend() })
        })
    }

    /// Copies `from` into `to`.
    pub fn put<T: Pod>(&self, to: Remote<T>, from: impl DeviceLocal<T>) -> Result<()> {
        self.submit(Action::Put, to, from, None)
    }

    /// Copies `from` into `into`.
    pub fn get<T: Pod>(&self, from: Remote<T>, into: impl DeviceLocal<T>) -> Result<()> {
        self.submit(Action::Get, from, into, None)
    }

    /// `to += scale * from`, atomically for each element against other accumulates.
    pub fn accumulate<T: Element>(
        &self,
        to: Remote<T>,
        scale: T,
        from: impl DeviceLocal<T>,
    ) -> Result<()> {
        self.submit(Action::Accumulate(&Update::add(scale)), to, from, None)
    }

    /// A [`put`](Self::put), then a change of `word` on the same rank. Whoever sees the signal sees
    /// the payload.
    pub fn put_signal<T: Pod>(
        &self,
        to: Remote<T>,
        from: impl DeviceLocal<T>,
        word: Remote<u64>,
        signal: Signal,
    ) -> Result<()> {
        self.submit(Action::Put, to, from, signal_op(word, signal)?)
    }

    /// Changes `word`. Whoever sees that sees the stream's earlier operations.
    pub fn signal(&self, word: Remote<u64>, signal: Signal) -> Result<()> {
        let (word, op) = (word.single()?, signal.into());
        self.stream.signal(SignalOp { word, op })
    }

    /// Holds the stream's later work back until this rank's word at `index` satisfies
    /// `word compare value`. No kernel spins meanwhile, so ranks may share a GPU.
    ///
    /// CUDA can wait for [`Compare::Eq`], for `Ne` with 0, and for `Ge` and `Gt` while the word and
    /// the value are below 2^63. Other comparisons are an error.
    pub fn wait_until(
        &self,
        window: &DeviceWindow<u64>,
        index: usize,
        compare: Compare,
        value: u64,
    ) -> Result<()> {
        let word = window
            .at(window.allocation().context.rank(), index)?
            .single()?;
        self.stream.wait_until(word, compare, value)
    }

    /// Collective. Holds the stream's later work back until every member's stream has come to its
    /// barrier. A rank's barriers on different streams take place in the order of their calls.
    pub fn barrier(&self) -> Result<()> {
        self.stream.queue()?.check_not_capturing("a barrier")?;
        let (StreamBarrier { words, count }, last) = (&*self.barrier, StreamBarrier::WORDS - 1);
        let (rank, size) = (
            words.allocation().context.rank(),
            words.allocation().ranks(),
        );
        let number = {
            let mut count = lock(count);
            *count += 1;
            *count
        };
        self.wait_until(words, last, Compare::Ge, number - 1)?;
        for round in 0..size.next_power_of_two().ilog2() as usize {
            self.signal(
                words.at((rank + (1 << round)) % size, round)?,
                Signal::Set(number),
            )?;
            self.wait_until(words, round, Compare::Ge, number)?;
        }
        self.signal(words.at(rank, last)?, Signal::Set(number))
    }

    /// Waits until the stream has passed all that is on it. Unlike CUDA's own call, it keeps
    /// `FARSPAN_TIMEOUT`. It fails if any kernel on the GPU has.
    pub fn synchronize(&self) -> Result<()> {
        self.stream.synchronize()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Some(Ok(queue)) = self.is_owned.then(|| self.stream.queue()) {
            // SAFETY: the stream is this one's own.
            let _ = unsafe { queue.destroy_stream() };
        }
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Stream({:p})", self.as_raw())
    }
}
