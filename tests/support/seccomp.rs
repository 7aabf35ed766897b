//! Real refusals of system calls, as containers make them.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

/// Has a seccomp filter refuse the system call `number` to this thread, and to those that it starts.
pub fn forbid(number: libc::c_long) {
    // An emulator of user programs has no filters.
    if let Err(error) = forbid_if(number, None) {
        assert_eq!(error.raw_os_error(), Some(libc::EINVAL));
    }
}

/// The same, only where an argument, given by its index, passes a BPF comparison with a value.
pub fn forbid_if(number: libc::c_long, test: Option<(u32, u32, u32)>) -> std::io::Result<()> {
    let instruction = |code: u32, k, jf| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut filter = vec![
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        instruction(BPF_JMP | BPF_JEQ, number as u32, test.map_or(1, |_| 3)),
    ];
    if let Some((argument, comparison, value)) = test {
        filter.push(instruction(BPF_LD | BPF_W | BPF_ABS, 16 + 8 * argument, 0));
        filter.push(instruction(BPF_JMP | comparison, value, 1));
    }
    let refusal = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
    filter.extend([refusal, libc::SECCOMP_RET_ALLOW].map(|it| instruction(BPF_RET, it, 0)));
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: `program` describes `filter`, and the kernel copies both.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}
