//! Turning the descriptors of a vector call into few transfers, and starting those in list order.

use std::borrow::Cow;
use std::ffi::c_int;
use std::ops::RangeInclusive;

use farspan::raw::{self, Action, Mode, Places, Ticket, Transfer, Vector};
use farspan::{Context, Error, Result};

use crate::memory::{Memory, Part};

/// The segments of one descriptor, by their addresses. There are none if `bytes` is 0.
#[derive(Clone, Copy)]
pub struct Segments<'a> {
    pub bytes: usize,
    pub local: &'a [usize],
    pub remote: &'a [usize],
}

/// Consecutive segments of one length in one allocation, and in one kind of local memory. They make
/// one transfer, which applies them in order.
pub struct Run<'a> {
    bytes: usize,
    /// Not empty.
    pub local: Cow<'a, [usize]>,
    remote: Cow<'a, [usize]>,
    pub part: Part<'a>,
    /// The descriptors that they come from.
    descriptors: RangeInclusive<usize>,
}

impl<'a> Run<'a> {
    /// `segments`, which are not none, in the allocation of the first.
    #[inline]
    pub fn new(segments: Segments<'a>, part: Part<'a>, descriptor: usize) -> Self {
        Self {
            bytes: segments.bytes,
            local: segments.local.into(),
            remote: segments.remote.into(),
            part,
            descriptors: descriptor..=descriptor,
        }
    }

    /// Its shape, relative to its first local segment and to the start of its part.
    #[inline]
    pub fn vector(&self, action: Action) -> Result<Vector<'_>> {
        let places = |indices, origin| Places::Listed {
            indices,
            origin,
            unit: 1,
        };
        let local = places(&self.local, self.local[0]);
        let remote = places(&self.remote, self.part.start);
        let (src, dst) = match action {
            Action::Get => (remote, local),
            _ => (local, remote),
        };
        let vector = Vector::new(self.bytes, self.local.len(), src, dst)?;
        Ok(match action {
            Action::Accumulate(_) => vector.with_dst_summary(),
            _ => vector,
        })
    }

    /// Says which part of the list `error` is about.
    #[cold]
    pub fn explain(&self, error: Error) -> Error {
        let (count, bytes) = (self.local.len(), self.bytes);
        let from = match self.descriptors.clone().into_inner() {
            (first, last) if first == last => format!("descriptor {first}"),
            (first, last) => format!("descriptor {first} to descriptor {last}"),
        };
        invalid!("{error} ({from}: {count} segments of {bytes} bytes)")
    }

    /// The starts of the segments that it overwrites. Accumulates add up in any order.
    fn overwritten(&self, action: Action) -> &[usize] {
        match action {
            Action::Put => &self.remote,
            Action::Get => &self.local,
            Action::Accumulate(_) => &[],
        }
    }
}

/// Joins and cuts a list of descriptors into runs, keeping its order.
pub fn runs<'a>(
    memory: &'a Memory,
    list: impl Iterator<Item = Result<Segments<'a>>>,
    target: c_int,
) -> Result<Vec<Run<'a>>> {
    let mut runs: Vec<Run> = Vec::new();
    for (number, segments) in list.enumerate() {
        let explain = |error| invalid!("{error} (descriptor {number})");
        let mut rest = segments.map_err(explain)?;
        while let Some(&first) = rest.remote.first() {
            let last = runs.last_mut().filter(|last| last.part.contains(first));
            let part = match &last {
                Some(last) => last.part,
                None => memory.part(first, target).map_err(explain)?,
            };
            let is_inside = |address: &&usize| part.contains(**address);
            let mut count = rest.remote.iter().take_while(is_inside).count();
            let mut last = last.filter(|last| last.bytes == rest.bytes);
            if raw::may_have_device_memory() {
                // A transfer reports the address that cannot be looked up.
                let gpu_of = |address: &usize| raw::gpu_of(*address).ok();
                let gpu = gpu_of(&rest.local[0]);
                count = rest.local[..count]
                    .iter()
                    .take_while(|it| gpu_of(it) == gpu)
                    .count();
                last.take_if(|last| gpu_of(&last.local[0]) != gpu);
            }
            let mut leading = rest;
            (leading.local, rest.local) = rest.local.split_at(count);
            (leading.remote, rest.remote) = rest.remote.split_at(count);
            match last {
                Some(last) => {
                    last.local.to_mut().extend(leading.local);
                    last.remote.to_mut().extend(leading.remote);
                    last.descriptors = *last.descriptors.start()..=number;
                }
                None => runs.push(Run::new(leading, part, number)),
            }
        }
    }
    Ok(runs)
}

/// For each run, how many of the first runs must be complete before it starts, because it may
/// overwrite what they write.
fn prerequisites(action: Action, runs: &[Run]) -> Vec<usize> {
    let mut segments = Vec::new();
    for (number, run) in runs.iter().enumerate() {
        segments.extend(run.overwritten(action).iter().map(|&start| (start, number)));
    }
    segments.sort_unstable_by_key(|&(start, _)| start);
    let mut needed = vec![0; runs.len()];
    let mut rest = &mut segments[..];
    while let Some(&(mut end, _)) = rest.first() {
        // A cluster is a chain of segments that overlap. Its runs take turns.
        let mut count = 0;
        while let Some(&(start, run)) = rest.get(count).filter(|next| count == 0 || next.0 < end) {
            end = end.max(start.saturating_add(runs[run].bytes));
            count += 1;
        }
        let cluster;
        (cluster, rest) = rest.split_at_mut(count);
        cluster.sort_unstable_by_key(|&(_, run)| run);
        for pair in cluster.windows(2).filter(|pair| pair[0].1 != pair[1].1) {
            needed[pair[1].1] = needed[pair[1].1].max(pair[0].1 + 1);
        }
    }
    needed
}

/// Starts the transfer of each run so that, where they overlap, the last one wins. Operations that
/// have not been waited for are unordered, so it waits there, and nowhere else.
pub fn start(
    context: &Context,
    action: Action,
    runs: &[Run],
    transfers: Vec<Transfer<'_, 'static>>,
    mode: Mode,
) -> Result<Ticket> {
    let mode = match mode {
        Mode::Blocking if runs.len() > 1 => Mode::Aggregate,
        mode => mode,
    };
    // Within a node every transfer is complete at once, and `needed` is never worked out.
    let (mut started, mut complete, mut needed) = (Ticket::DONE, 0, None);
    for (number, transfer) in transfers.into_iter().enumerate() {
        if started != Ticket::DONE
            && needed.get_or_insert_with(|| prerequisites(action, runs))[number] > complete
        {
            raw::wait(context, started)?;
            (started, complete) = (Ticket::DONE, number);
        }
        started = started.and(raw::submit(context, transfer, mode)?);
    }
    Ok(started)
}
