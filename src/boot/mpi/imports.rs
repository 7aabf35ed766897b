//! Redirecting the calls that the loaded libraries, and the program, make to functions of another.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::{Elf64_Sym, dl_phdr_info};
use rustix::mm::{MprotectFlags, mprotect};

// The tags of a dynamic section.
const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;

/// The relocations that fill an entry of a global offset table: `GLOB_DAT` and `JUMP_SLOT`.
const TABLE_ENTRIES: &[u32] = cfg_select! {
    target_arch = "x86_64" => &[6, 7],
    target_arch = "aarch64" => &[1025, 1026],
    _ => &[],
};

#[repr(C)]
struct Relocation {
    offset: usize,
    info: u64,
    addend: i64,
}

struct Search<'a> {
    replacement: &'a dyn Fn(&CStr) -> Option<usize>,
    outcome: io::Result<()>,
}

/// Has each imported function for whose name `replacement` gives an address be called there.
///
/// # Safety
/// Each replacement has the function's signature, and is never unloaded.
pub(super) unsafe fn redirect(replacement: &dyn Fn(&CStr) -> Option<usize>) -> io::Result<()> {
    unsafe extern "C" fn visit(object: *mut dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: `search` is the one below, and the linker keeps the object loaded during this call.
        unsafe {
            let search = &mut *search.cast::<Search>();
            search.outcome = redirect_in(&*object, search.replacement);
            search.outcome.is_err().into()
        }
    }
    let outcome = Ok(());
    let mut search = Search {
        replacement,
        outcome,
    };
    // SAFETY: `visit` gets the search that it expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.outcome
}

/// # Safety
/// `object` is loaded, and the replacements are as for [`redirect`].
unsafe fn redirect_in(
    object: &dl_phdr_info,
    replacement: &dyn Fn(&CStr) -> Option<usize>,
) -> io::Result<()> {
    use std::ptr::with_exposed_provenance_mut as at;
    use std::slice::from_raw_parts;

    let (base, page) = (object.dlpi_addr as usize, rustix::param::page_size());
    // SAFETY: the linker passes this many headers.
    let headers = unsafe { from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
    let segment = |kind| {
        let header = headers.iter().find(|header| header.p_type == kind)?;
        let start = base.wrapping_add(header.p_vaddr as usize);
        Some(start..start + header.p_memsz as usize)
    };
    let Some(dynamic) = segment(libc::PT_DYNAMIC) else {
        return Ok(());
    };
    // SAFETY: the segment is mapped, and holds pairs of a tag and a value.
    let dynamic: &[[usize; 2]] = unsafe { from_raw_parts(at(dynamic.start), dynamic.len() / 16) };
    let value = |tag| {
        Some(
            dynamic
                .iter()
                .take_while(|it| it[0] != 0)
                .find(|it| it[0] == tag)?[1],
        )
    };
    // glibc has added the base already, wherever the section is writable.
    let address = |tag| value(tag).map(|it| if it < base { it + base } else { it });
    let read_only = segment(libc::PT_GNU_RELRO).map_or(0..0, |it| it.start / page..it.end / page);

    for (table, size) in [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)] {
        let found = (
            address(table),
            value(size),
            address(DT_SYMTAB),
            address(DT_STRTAB),
        );
        let (Some(table), Some(bytes), Some(symbols), Some(names)) = found else {
            continue;
        };
        // SAFETY: the linker has read these tables in the same way. An entry is an aligned word, and
        // a page that the linker has made read-only is made so again.
        unsafe {
            let table: &[Relocation] = from_raw_parts(at(table), bytes / size_of::<Relocation>());
            for relocation in table
                .iter()
                .filter(|it| TABLE_ENTRIES.contains(&(it.info as u32)))
            {
                let symbol = &*at::<Elf64_Sym>(symbols).add((relocation.info >> 32) as usize);
                let name = CStr::from_ptr(at::<c_char>(names + symbol.st_name as usize));
                // An object that defines it, or whose stub stands for it everywhere, keeps its own.
                let Some(function) = replacement(name).filter(|_| symbol.st_value == 0) else {
                    continue;
                };
                let entry = base.wrapping_add(relocation.offset);
                let protect = |flags| match read_only.contains(&(entry / page)) {
                    true => mprotect(at(entry / page * page), page, flags),
                    false => Ok(()),
                };
                protect(MprotectFlags::READ | MprotectFlags::WRITE)?;
                AtomicUsize::from_ptr(at(entry)).store(function, Ordering::Release);
                protect(MprotectFlags::READ)?;
            }
        }
    }
    Ok(())
}
