//! Where the executable's globals and statics lie, and which executable it is.

use std::ffi::{c_int, c_void};
use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

#[derive(Default)]
pub struct Executable {
    /// Whole pages, ascending.
    pub writable: Vec<Range<usize>>,
    /// Constants without addresses in them, which are the same on every PE.
    pub constant: Vec<Range<usize>>,
    /// Its ELF notes, end to end.
    notes: Vec<u8>,
}

impl Executable {
    pub fn find() -> Self {
        unsafe extern "C" fn first(
            object: *mut libc::dl_phdr_info,
            _: usize,
            found: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader describes an object, whose notes it has mapped, and `found` is the
            // value below.
            unsafe {
                let headers =
                    std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
                let base = (*object).dlpi_addr as usize;
                let mut executable = Executable::of(base, headers);
                for notes in headers.iter().filter(|one| one.p_type == libc::PT_NOTE) {
                    let (start, bytes) = (base + notes.p_vaddr as usize, notes.p_memsz as usize);
                    let notes = std::ptr::with_exposed_provenance::<u8>(start);
                    executable
                        .notes
                        .extend(std::slice::from_raw_parts(notes, bytes));
                }
                *found.cast() = executable;
            }
            1
        }
        let mut found = Self::default();
        // SAFETY: the callback stops at the first object, which is the executable.
        unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut found).cast()) };
        found
    }

    /// A hash of its build ID, or else of its file.
    pub fn identity(&self) -> u64 {
        let build_id = [&3_u32.to_ne_bytes(), b"GNU\0".as_slice()].concat();
        let mut hasher = DefaultHasher::new();
        hasher.write(&self.notes);
        if !self.notes.windows(8).any(|kind| kind == build_id) {
            hasher.write(&std::fs::read("/proc/self/exe").unwrap_or_default());
        }
        hasher.finish()
    }

    fn of(base: usize, headers: &[libc::Elf64_Phdr]) -> Self {
        let page = rustix::param::page_size();
        let place = |header: &libc::Elf64_Phdr| {
            let start = base + header.p_vaddr as usize;
            start..start + header.p_memsz as usize
        };
        // The loader has made the start of one segment read-only, after relocating it.
        let relocated = headers
            .iter()
            .find(|header| header.p_type == libc::PT_GNU_RELRO);
        let relocated = relocated.map_or(0..0, place);
        let mut executable = Self::default();
        for header in headers
            .iter()
            .filter(|header| header.p_type == libc::PT_LOAD)
        {
            let Range { mut start, end } = place(header);
            if header.p_flags & libc::PF_W == 0 {
                executable.constant.push(start..end);
                continue;
            }
            if relocated.start < end && start < relocated.end {
                start = relocated.end;
            }
            let pages = start / page * page..end.next_multiple_of(page);
            match executable.writable.last_mut() {
                _ if start >= end => {}
                Some(last) if last.end >= pages.start => last.end = pages.end,
                _ => executable.writable.push(pages),
            }
        }
        executable
    }
}
