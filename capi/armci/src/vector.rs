//! The vector forms.

use std::ffi::c_int;
use std::ops::Range;

use farspan::raw::{self, Action, Mode, Places, Shape, Ticket, Transfer, Vector};
use farspan::{Error, Result};

use crate::argument;
use crate::handle::{Blocking, Completion, Handle};
use crate::library::Library;
use crate::memory::Part;
use crate::transfer::{Address, local_first, update};

/// `armci_giov_t`.
#[repr(C)]
struct Descriptor {
    sources: *mut usize,
    destinations: *mut usize,
    bytes: c_int,
    count: c_int,
}

/// Segments of one length, of which there is at least one.
#[derive(Clone, Copy)]
struct Segments<'a> {
    bytes: usize,
    local: &'a [usize],
    remote: &'a [usize],
}

impl Descriptor {
    unsafe fn segments(&self, action: Action) -> Result<Option<Segments<'_>>> {
        let bytes = argument::size("bytes", self.bytes)?;
        let count = argument::size("ptr_array_len", self.count)?;
        if bytes == 0 || count == 0 {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let (local, remote) = unsafe {
            let sources = argument::array("src_ptr_array", self.sources, count)?;
            local_first(
                action,
                sources,
                argument::array("dst_ptr_array", self.destinations, count)?,
            )
        };
        // Only a null address sets the top bit, and this loop becomes vector instructions.
        if local
            .iter()
            .fold(0, |bits, address| bits | address.wrapping_sub(1))
            > isize::MAX as usize
        {
            return Err(invalid!("a local address is null"));
        }
        Ok(Some(Segments {
            bytes,
            local,
            remote,
        }))
    }
}

/// Segments that are taken to lie in one allocation.
struct Run<'a> {
    segments: Segments<'a>,
    part: Part<'a>,
}

impl<'a> Run<'a> {
    /// All of `segments`, in the allocation of the first.
    fn new(library: &'a Library, segments: Segments<'a>, target: c_int) -> Result<Self> {
        let part = library.memory.part(segments.remote[0] as Address, target)?;
        Ok(Self { segments, part })
    }

    /// Keeps the leading segments that do start in that allocation, and returns the rest.
    fn cut(&mut self) -> Option<Segments<'a>> {
        let (
            Segments {
                bytes,
                local,
                remote,
            },
            part,
        ) = (self.segments, self.part);
        let is_outside = |address: &usize| address.wrapping_sub(part.start) >= part.target.bytes();
        let at = remote.iter().position(is_outside)?;
        (self.segments.local, self.segments.remote) = (&local[..at], &remote[..at]);
        Some(Segments {
            bytes,
            local: &local[at..],
            remote: &remote[at..],
        })
    }

    /// # Safety
    /// The local segments are valid until the transfer is complete.
    unsafe fn with_transfer<R>(
        &self,
        action: Action,
        run: impl FnOnce(Transfer<'_, 'static>) -> Result<R>,
    ) -> Result<R> {
        let Segments {
            bytes,
            local,
            remote,
        } = self.segments;
        let places = |indices, origin| Places::Listed {
            indices,
            origin,
            unit: 1,
        };
        // The swap for a get is its own inverse.
        let (src, dst) = local_first(
            action,
            places(local, local[0]),
            places(remote, self.part.start),
        );
        let shape = Shape::Vector(&Vector::new(bytes, local.len(), src, dst)?);
        let (remote, local) = (self.part.target.at(0), local[0] as Address);
        // SAFETY: the local side of the shape is the local segments.
        run(unsafe { Transfer::from_raw(action, remote, local, shape, None) }?)
    }

    /// Spans the addresses that it overwrites. Accumulates add up in any order.
    fn overwritten(&self, action: Action) -> Option<Range<usize>> {
        let starts = match action {
            Action::Put => self.segments.remote,
            Action::Get => self.segments.local,
            Action::Accumulate(_) => return None,
        };
        Some(*starts.iter().min()?..starts.iter().max()? + self.segments.bytes)
    }
}

/// Cuts the descriptors into runs, and checks all of them.
unsafe fn checked_runs<'a>(
    library: &'a Library,
    action: Action,
    descriptors: &'a [Descriptor],
    target: c_int,
) -> Result<Vec<Run<'a>>> {
    let mut runs = Vec::new();
    for (number, descriptor) in descriptors.iter().enumerate() {
        let mut add = || -> Result<()> {
            // SAFETY: the caller's promise.
            let mut rest = unsafe { descriptor.segments(action)? };
            while let Some(segments) = rest {
                let mut run = Run::new(library, segments, target)?;
                rest = run.cut();
                // SAFETY: the transfer is only checked.
                unsafe { run.with_transfer(action, |_| Ok(())) }?;
                runs.push(run);
            }
            Ok(())
        };
        let Descriptor { bytes, count, .. } = *descriptor;
        add().map_err(|error| {
            invalid!("{error} (descriptor {number}: {count} segments of {bytes} bytes)")
        })?;
    }
    Ok(runs)
}

/// Starts `runs` so that, where they overlap, the last one wins.
unsafe fn start_runs(
    library: &Library,
    action: Action,
    runs: &[Run],
    mode: Mode,
) -> Result<Ticket> {
    let (mut started, mut unfinished) = (Ticket::DONE, None::<Range<usize>>);
    let mode = if mode == Mode::Blocking {
        Mode::Aggregate
    } else {
        mode
    };
    for run in runs {
        unfinished = match (unfinished, run.overwritten(action)) {
            (Some(old), Some(new)) if old.end <= new.start || new.end <= old.start => {
                Some(old.start.min(new.start)..old.end.max(new.end))
            }
            (Some(_), new) => raw::wait(library.team(), started).map(|()| new)?,
            (None, new) => new,
        };
        // SAFETY: ARMCI requires the program to keep its buffers until the transfer is complete.
        started = started.and(unsafe {
            run.with_transfer(action, |transfer| {
                raw::submit(library.team(), transfer, mode)
            })
        }?);
    }
    Ok(started)
}

unsafe fn start(
    action: Action,
    descriptors: &[Descriptor],
    target: c_int,
    mode: Mode,
) -> Result<Ticket> {
    let library = Library::get()?;
    library.rank(target)?;
    // SAFETY: the caller's promise.
    unsafe {
        // Mostly one descriptor addresses one allocation. If not, this is refused and does nothing.
        if let [only] = descriptors
            && let Ok(Some(segments)) = only.segments(action)
            && let Ok(run) = Run::new(library, segments, target)
        {
            match run.with_transfer(action, |transfer| {
                raw::submit(library.team(), transfer, mode)
            }) {
                Err(Error::OutOfBounds { .. } | Error::Misaligned { .. }) => {}
                outcome => return outcome,
            }
        }
        start_runs(
            library,
            action,
            &checked_runs(library, action, descriptors, target)?,
            mode,
        )
    }
}

type List = *mut Descriptor;

unsafe fn transfer(
    action: Action,
    list: List,
    count: c_int,
    target: c_int,
    completion: impl Completion,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let descriptors = argument::array("descriptors", list, argument::size("count", count)?)?;
        completion.follow(
            Library::get()?,
            start(action, descriptors, target, completion.mode())?,
        )
    }
}

exports! { "P":
    fn ARMCI_PutV(descriptors: List, count: c_int, target: c_int) -> c_int
        = transfer(Action::Put, descriptors, count, target, Blocking);
    fn ARMCI_GetV(descriptors: List, count: c_int, target: c_int) -> c_int
        = transfer(Action::Get, descriptors, count, target, Blocking);
    fn ARMCI_AccV(
        datatype: c_int, scale: Address, descriptors: List, count: c_int, target: c_int,
    ) -> c_int = {
        let update = update(datatype, scale)?;
        transfer(Action::Accumulate(&update), descriptors, count, target, Blocking)
    };

    fn ARMCI_NbPutV(descriptors: List, count: c_int, target: c_int, handle: Handle) -> c_int
        = transfer(Action::Put, descriptors, count, target, handle);
    fn ARMCI_NbGetV(descriptors: List, count: c_int, target: c_int, handle: Handle) -> c_int
        = transfer(Action::Get, descriptors, count, target, handle);
    fn ARMCI_NbAccV(
        datatype: c_int, scale: Address, descriptors: List, count: c_int, target: c_int,
        handle: Handle,
    ) -> c_int = {
        let update = update(datatype, scale)?;
        transfer(Action::Accumulate(&update), descriptors, count, target, handle)
    };
}
