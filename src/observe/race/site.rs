//! Where in the program an operation was called.
//!
//! Unwinding takes microseconds, so each call stack is unwound once, and later recognized by its
//! stack pointer and its return addresses. It gets its names only when a report needs them.

use std::backtrace::Backtrace;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

use crate::memory::lock;

/// The frames of all call stacks that a rank keeps. Further stacks have no location.
const MOST_FRAMES: usize = 1 << 19;
/// Stacks that agree in this many frames count as one. An unoptimized library has half of them.
const DEPTH: usize = 48;
/// The program's frames that a report shows. Global Arrays has four between a program and ARMCI.
const SHOWN_FRAMES: usize = 8;
/// How the names of functions start that are not the program's, in lower case and without the P of
/// a profiling name.
const LIBRARY_PREFIXES: &[&str] = &[
    "farspan::",
    "farspan_",
    "armci::",
    "armci_",
    "armcix_",
    "shmem_",
    "shmemx_",
    "std::",
    "core::",
    "alloc::",
    "__rust",
    "__libc_",
];

/// The number of a call stack of its origin.
pub(super) type Site = u32;
const UNKNOWN: Site = Site::MAX;

/// By site.
#[derive(Default)]
pub(in crate::observe) struct Backtraces(Mutex<Vec<Arc<Backtrace>>>);

/// Each frame's stack pointer, and the address at which it goes on. The innermost comes first.
type Frames = Vec<[usize; 2]>;

/// A thread, its stack pointer and the frames above that.
type Stack = (ThreadId, usize, Frames);

pub(super) struct Sites {
    /// By [`list_of`] the stack pointer. The one that was seen last comes first.
    known: Box<[Vec<(Stack, Site)>; LISTS]>,
    frames: usize,
}

const LISTS: usize = 1024;

fn list_of(pointer: usize) -> usize {
    pointer / 16 % LISTS
}

impl Default for Sites {
    fn default() -> Self {
        let known = Box::new([const { Vec::new() }; LISTS]);
        Self { known, frames: 0 }
    }
}

unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        argument: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
    fn _Unwind_GetCFA(frame: *mut c_void) -> usize;
}

/// The frames above the stack address `floor`.
fn unwind(floor: usize) -> Frames {
    unsafe extern "C" fn visit(frame: *mut c_void, frames: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes a valid frame, and the list below.
        unsafe {
            let frames = &mut *frames.cast::<Frames>();
            frames.push([_Unwind_GetCFA(frame), _Unwind_GetIP(frame)]);
            c_int::from(frames.len() == MOST_FRAMES)
        }
    }
    let mut frames = Frames::new();
    // SAFETY: the unwinder only hands `frames` to `visit`.
    unsafe { _Unwind_Backtrace(visit, (&raw mut frames).cast()) };
    frames.retain(|&[pointer, address]| pointer > floor && address != 0);
    frames
}

/// Whether `frames`, which this thread has had above the same stack pointer, are its present ones.
#[inline]
fn is_current(frames: &Frames, unwound: &mut Option<Frames>, floor: usize) -> bool {
    // Other CPUs keep a return address in a place that only the unwinder knows.
    if !cfg!(target_arch = "x86_64") {
        return (unwound
            .get_or_insert_with(|| unwind(floor))
            .iter()
            .take(DEPTH))
        .eq(frames);
    }
    let is_intact = |&[pointer, address]: &[usize; 2]| {
        let slot = std::ptr::with_exposed_provenance::<usize>(pointer - size_of::<usize>());
        // SAFETY: a call leaves its return address just below the caller's stack pointer. The slot
        // is in this thread's stack, above the present frame.
        unsafe { slot.read_volatile() == address }
    };
    // The compiler unrolls a loop of known length, which halves the cost of a frame.
    let (groups, rest) = frames.as_chunks::<4>();
    groups.iter().all(|group| group.iter().all(is_intact)) && rest.iter().all(is_intact)
}

impl Sites {
    /// The site of the calling thread's stack.
    #[inline(never)]
    pub(super) fn here(&mut self, backtraces: &Backtraces) -> Site {
        thread_local!(static THREAD: ThreadId = std::thread::current().id());
        let Ok(thread) = THREAD.try_with(|&id| id) else {
            return UNKNOWN;
        };
        let (floor, mut unwound) = (std::hint::black_box(&raw const thread).addr(), None);
        let known = &mut self.known[list_of(floor)];
        if let Some(at) = known
            .iter()
            .position(|((its_thread, its_floor, frames), _)| {
                (*its_thread, *its_floor) == (thread, floor)
                    && is_current(frames, &mut unwound, floor)
            })
        {
            if at > 0 {
                known[..=at].rotate_right(1);
            }
            return known[0].1;
        }
        self.add(thread, floor, unwound, backtraces)
    }

    #[cold]
    fn add(
        &mut self,
        thread: ThreadId,
        floor: usize,
        unwound: Option<Frames>,
        backtraces: &Backtraces,
    ) -> Site {
        if self.frames >= MOST_FRAMES {
            return UNKNOWN;
        }
        let (frames, mut backtraces) = (
            unwound.unwrap_or_else(|| unwind(floor)),
            lock(&backtraces.0),
        );
        self.frames += frames.len().max(1);
        let (site, innermost) = (
            backtraces.len() as Site,
            frames.iter().copied().take(DEPTH).collect(),
        );
        self.known[list_of(floor)].push(((thread, floor, innermost), site));
        backtraces.push(Arc::new(Backtrace::force_capture()));
        site
    }
}

impl Backtraces {
    /// A line for each of the program's frames. The first call reads its debug information.
    pub(in crate::observe) fn describe(&self, site: Site) -> String {
        let backtrace = lock(&self.0).get(site as usize).cloned();
        backtrace.map_or_else(String::new, |it| programs_frames(&it.to_string()))
    }
}

/// The standard library shows a backtrace's frames only as text: a line "  3: function" for each,
/// and then a line "at file:line:column" if that is known.
fn programs_frames(backtrace: &str) -> String {
    let mut frames: Vec<(&str, &str)> = Vec::new();
    for line in backtrace.lines().map(str::trim) {
        match (line.strip_prefix("at "), frames.last_mut()) {
            (Some(place), Some(frame)) => frame.1 = place,
            _ => frames.push((line.split_once(": ").map_or(line, |it| it.1), "")),
        }
    }
    // With line tables alone, an inlined function's name does not say which crate it is from.
    let root = (frames.iter()).find_map(|it| it.1.split_once("src/observe/race/site.rs"));
    let is_library = |&&(function, place): &&(&str, &str)| {
        let name = function.trim_start_matches(['<', '&']).to_ascii_lowercase();
        let name = name.strip_prefix('p').unwrap_or(&name);
        let inside = root
            .and_then(|root| place.strip_prefix(root.0))
            .unwrap_or_default();
        let folders = ["src/", "capi/armci/src/", "capi/shmem/src/", "python/src/"];
        LIBRARY_PREFIXES.iter().any(|it| name.starts_with(it))
            || function.contains(" as farspan::")
            || place.starts_with("/rustc/")
            || folders.iter().any(|it| inside.starts_with(it))
    };
    let is_shown =
        |frame: &&(&str, &str)| !is_library(frame) && !["<unknown>", "_start"].contains(&frame.0);
    let line = |&(function, place): &(&str, &str)| match place {
        "" => format!("\n        in {function}"),
        _ => format!("\n        in {function}, at {place}"),
    };
    frames
        .iter()
        .filter(is_shown)
        .take(SHOWN_FRAMES)
        .map(line)
        .collect()
}
