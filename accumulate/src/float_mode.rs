//! Computing in IEEE 754's default mode, whatever mode the program has set.
//!
//! The rounding direction and flush-to-zero belong to a thread, and any thread may end up
//! applying an accumulate. So each floating-point kernel looks at its thread's mode first.

use std::hint::black_box;

cfg_select! {
    target_arch = "x86_64" => {
        /// The rounding direction, flush-to-zero and denormals-are-zero in MXCSR.
        const MODE_BITS: u64 = 3 << 13 | 1 << 15 | 1 << 6;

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
            // SAFETY: the value came from `read`, and differs from that only in mode bits.
            unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &(register as u32), options(nostack)) };
        }
    }
    target_arch = "aarch64" => {
        /// The rounding direction, and the flush-to-zero and alternative-format bits, in FPCR.
        const MODE_BITS: u64 = 0x1f << 22 | 1 << 19 | 3;

        #[inline(always)]
        fn read() -> u64 {
            let register;
            // SAFETY: any program may read FPCR.
            unsafe { std::arch::asm!("mrs {}, fpcr", out(reg) register, options(nostack, preserves_flags)) };
            register
        }

        fn write(register: u64) {
            // SAFETY: the value came from `read`, and differs from that only in mode bits.
            unsafe { std::arch::asm!("msr fpcr, {}", in(reg) register, options(nostack)) };
        }
    }
    _ => {
        // Other architectures compute in the mode of the thread.
        const MODE_BITS: u64 = 0;

        fn read() -> u64 {
            0
        }

        fn write(_: u64) {}
    }
}

/// Runs `compute`, in the default mode if it `uses_floats`, and leaves the thread's mode as it was.
#[doc(hidden)]
#[inline(always)]
pub fn in_default_float_mode<R>(uses_floats: bool, compute: impl FnOnce() -> R) -> R {
    if uses_floats && read() & MODE_BITS != 0 {
        switch_and_run(compute)
    } else {
        compute()
    }
}

/// `y + a * x`, if it is sure to have the bits of the default mode.
///
/// Reading MXCSR takes AMD processors half as long as a whole 8-byte accumulate. This instead tries
/// the rounding direction, and checks that flushing subnormals to zero could change nothing.
#[inline(always)]
pub(crate) fn try_axpy(a: f64, x: f64, y: f64) -> Option<f64> {
    let product = a * x;
    let is_default = cfg_select! {
        target_arch = "x86_64" => {{
            use std::arch::x86_64::{__m128d, __m128i};
            let probe: __m128d = bytemuck::cast([0.75_f64, -0.75]);
            let rounded: __m128i;
            // SAFETY: the instruction only converts between registers.
            unsafe {
                std::arch::asm!(
                    "cvtpd2dq {}, {}",
                    out(xmm_reg) rounded,
                    in(xmm_reg) probe,
                    options(nostack),
                );
            }
            let rounds_to_nearest = bytemuck::cast::<_, [[i32; 2]; 2]>(rounded)[0] == [1, -1];
            // A product this large has had no factor flushed. Beside it a subnormal `y` is lost in
            // the rounding anyway, and the sum is normal or zero. Subnormals may compare equal to
            // zero, so zeros are told by their bits.
            let is_large = |value: f64| value.abs() > 1e-270;
            let is_zero = |value: f64| black_box(value.to_bits()) << 1 == 0;
            rounds_to_nearest && (is_large(product) || (is_zero(x) && (is_large(y) || is_zero(y))))
        }}
        _ => read() & MODE_BITS == 0,
    };
    is_default.then_some(y + product)
}

#[cold]
#[inline(never)]
fn switch_and_run<R, F: FnOnce() -> R>(compute: F) -> R {
    let saved = read();
    write(saved & !MODE_BITS);
    // The compiler knows of no modes. A call that it cannot see into stays between the two writes.
    let result = black_box((|compute| compute()) as fn(F) -> R)(compute);
    write(saved);
    result
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// The default, the three directed roundings, and each way of flushing to zero.
    pub(crate) const MODES: &[u64] = cfg_select! {
        target_arch = "x86_64" => &[0, 1 << 13, 2 << 13, 3 << 13, 1 << 15, 1 << 6],
        target_arch = "aarch64" => &[0, 1 << 22, 2 << 22, 3 << 22, 1 << 24, 1 << 19],
        _ => &[0],
    };

    /// Runs `kernel` in one of the [`MODES`], and checks that it keeps it.
    pub(crate) fn in_mode(choice: usize, kernel: &mut dyn FnMut()) {
        let default = read();
        write(default | MODES[choice % MODES.len()]);
        let before = read();
        black_box(kernel)();
        let after = read();
        write(default);
        assert_eq!(before & MODE_BITS, after & MODE_BITS);
    }
}
