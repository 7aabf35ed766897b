//! Compiles a loop once for each instruction set, and picks among them at run time.

/// A loop that gains from wide registers. `run` must be `#[inline(always)]`, because it takes
/// on the instruction set of the function that it lands in.
pub(crate) trait Kernel {
    type Output;

    /// # Safety
    /// As the implementing type says.
    unsafe fn run(self) -> Self::Output;
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Isa {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Isa {
    #[inline]
    pub(crate) fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512f") {
            return Self::Avx512;
        } else if is_x86_feature_detected!("avx2") {
            return Self::Avx2;
        }
        Self::Portable
    }

    #[cfg(test)]
    pub(crate) fn available() -> Vec<Self> {
        let mut all = vec![Self::Portable, Self::best()];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            all.push(Self::Avx2);
        }
        all.dedup();
        all
    }

    /// # Safety
    /// As for the kernel.
    #[inline(always)]
    pub(crate) unsafe fn run<K: Kernel>(self, kernel: K) -> K::Output {
        // SAFETY: an `Isa` is only made for a processor that has it; the rest is the caller's.
        unsafe {
            match self {
                Self::Portable => portable(kernel),
                #[cfg(target_arch = "x86_64")]
                Self::Avx2 => avx2(kernel),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512 => avx512(kernel),
            }
        }
    }
}

macro_rules! compiled_for {
    ($($(#[$attribute:meta])* $name:ident;)*) => {$(
        $(#[$attribute])*
        #[inline(never)]
        unsafe fn $name<K: Kernel>(kernel: K) -> K::Output {
            // SAFETY: the caller's contract.
            unsafe { kernel.run() }
        }
    )*};
}

compiled_for! {
    portable;
    #[cfg(target_arch = "x86_64")] #[target_feature(enable = "avx2")] avx2;
    #[cfg(target_arch = "x86_64")] #[target_feature(enable = "avx512f")] avx512;
}
