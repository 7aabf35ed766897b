//! Computing in IEEE 754's default mode, whatever mode the program has set.
//!
//! The rounding direction, flush-to-zero and traps belong to a thread, and any thread may end up
//! applying an accumulate. So each floating-point kernel looks at its thread's mode first.

use std::hint::black_box;

cfg_select! {
    target_arch = "x86_64" => {
        /// MXCSR with rounding to nearest, subnormals kept, and all traps masked.
        const DEFAULT: u64 = 0x1f80;
        /// The other bits of MXCSR only record which exceptions have occurred.
        const MODE_BITS: u64 = 0xffc0;

        #[inline(always)]
        fn read() -> u64 {
            let mut register = std::mem::MaybeUninit::<u32>::uninit();
            // SAFETY: the instruction stores four bytes in `register`, and does nothing else.
            unsafe {
                std::arch::asm!("stmxcsr [{}]", in(reg) register.as_mut_ptr(), options(nostack, preserves_flags));
                register.assume_init().into()
            }
        }

        fn write(register: u64) {
            // SAFETY: the value is the default or came from `read`, so no reserved bit is set.
            unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &(register as u32), options(nostack)) };
        }
    }
    target_arch = "aarch64" => {
        /// FPCR with rounding to nearest, subnormals and NaN payloads kept, and no traps.
        const DEFAULT: u64 = 0;
        const MODE_BITS: u64 = u64::MAX;

        #[inline(always)]
        fn read() -> u64 {
            let register;
            // SAFETY: any program may read FPCR.
            unsafe { std::arch::asm!("mrs {}, fpcr", out(reg) register, options(nostack, preserves_flags)) };
            register
        }

        fn write(register: u64) {
            // SAFETY: the value is the default or came from `read`, so no reserved bit is set.
            unsafe { std::arch::asm!("msr fpcr, {}", in(reg) register, options(nostack)) };
        }
    }
    _ => {
        // Other architectures compute in the mode of the thread.
        const DEFAULT: u64 = 0;
        const MODE_BITS: u64 = 0;

        fn read() -> u64 {
            DEFAULT
        }

        fn write(_: u64) {}
    }
}

/// Runs `compute`, in the default mode if it `uses_floats`, and leaves the thread's mode as it was.
#[doc(hidden)]
#[inline(always)]
pub fn in_default_float_mode<R>(uses_floats: bool, compute: impl FnOnce() -> R) -> R {
    if uses_floats && read() & MODE_BITS != DEFAULT {
        switch_and_run(compute)
    } else {
        compute()
    }
}

#[cold]
#[inline(never)]
fn switch_and_run<R, F: FnOnce() -> R>(compute: F) -> R {
    let saved = read();
    write(DEFAULT);
    // The compiler knows of no modes. A call that it cannot see into stays between the two writes.
    let result = black_box((|compute| compute()) as fn(F) -> R)(compute);
    write(saved);
    result
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// The three directed roundings, then flush-to-zero, then traps.
    const OTHER_MODES: &[u64] = cfg_select! {
        target_arch = "x86_64" => &[0x3f80, 0x5f80, 0x7f80, 0x9fc0, 0],
        target_arch = "aarch64" => &[1 << 22, 2 << 22, 3 << 22, 1 << 24 | 1 << 19, 0x1f00],
        _ => &[DEFAULT],
    };

    /// Runs `kernel` in one of the other modes or in the default one, and checks that it keeps it.
    pub(crate) fn in_some_mode(choice: usize, kernel: &mut dyn FnMut()) {
        write(
            *OTHER_MODES
                .get(choice % (2 * OTHER_MODES.len()))
                .unwrap_or(&DEFAULT),
        );
        let before = read();
        black_box(kernel)();
        let after = read();
        write(DEFAULT);
        assert_eq!(before & MODE_BITS, after & MODE_BITS);
    }
}
