//! `dst += scale * src` and `dst ^= src`.

use std::fmt;

use farspan_strided::cpu::{Compiled, InstructionSet};
use farspan_strided::{Block, Level, Vector};

use crate::loops::{Blocks, UpdateBlock, UpdateRow};
use crate::rule::{Axpy, OnBf16, OnF16, Rule, Scale, Xor};
use crate::{
    Complex32, Complex64, Element, ElementType, Integer, float_mode, in_default_float_mode, loops,
};

/// One rule on one instruction set.
#[derive(Clone, Copy)]
struct Kernels {
    row: Compiled<Scale, usize>,
    block: Compiled<Scale, *const Blocks>,
    scatter: unsafe fn(Scale, &Vector, *const u8, *mut u8),
    element: ElementType,
    is_xor: bool,
}

impl Kernels {
    /// `Rows` gives the same bits as `R` on whole rows, and lets types share their loops.
    const fn new<R: Rule, Rows: Rule>(
        set: InstructionSet,
        element: ElementType,
        is_xor: bool,
    ) -> Self {
        Self {
            row: set.compile::<UpdateRow<Rows>>(),
            block: set.compile::<UpdateBlock<Rows>>(),
            scatter: loops::scatter::<R>,
            element,
            is_xor,
        }
    }

    const fn add(set: InstructionSet, element: ElementType) -> Self {
        use ElementType::*;
        const fn of<R: Rule>(set: InstructionSet, element: ElementType) -> Kernels {
            Kernels::new::<R, R>(set, element, false)
        }
        match element {
            I8 | U8 => of::<Axpy<u8>>(set, element),
            I16 | U16 => of::<Axpy<u16>>(set, element),
            I32 | U32 => of::<Axpy<u32>>(set, element),
            I64 | U64 => of::<Axpy<u64>>(set, element),
            F16 => of::<OnF16<Axpy<f32>>>(set, element),
            Bf16 => of::<OnBf16<Axpy<f32>>>(set, element),
            F32 => of::<Axpy<f32>>(set, element),
            F64 => of::<Axpy<f64>>(set, element),
            C32 => of::<Axpy<Complex32>>(set, element),
            C64 => of::<Axpy<Complex64>>(set, element),
        }
    }

    const fn xor(set: InstructionSet, element: ElementType) -> Self {
        match element.bytes() {
            1 => Self::new::<Xor<u8>, Xor<u8>>(set, element, true),
            2 => Self::new::<Xor<u16>, Xor<u8>>(set, element, true),
            4 => Self::new::<Xor<u32>, Xor<u8>>(set, element, true),
            _ => Self::new::<Xor<u64>, Xor<u8>>(set, element, true),
        }
    }
}

const FIRST_XOR: usize = ElementType::ALL.len();
const UPDATES: usize = FIRST_XOR + ElementType::U64.code() as usize + 1;
const SETS: usize = InstructionSet::ALL.len();

/// For each instruction set, the sums by their type's code, and then the XORs.
static KERNELS: [[Kernels; UPDATES]; SETS] = {
    let mut table = [[Kernels::add(InstructionSet::Portable, ElementType::I8); UPDATES]; SETS];
    let mut entry = 0;
    while entry < SETS * UPDATES {
        let (set, index) = (InstructionSet::ALL[entry / UPDATES], entry % UPDATES);
        table[set as usize][index] = match index.checked_sub(FIRST_XOR) {
            None => Kernels::add(set, ElementType::ALL[index]),
            Some(code) => Kernels::xor(set, ElementType::ALL[code]),
        };
        entry += 1;
    }
    table
};

/// The set whose kernels update `element` fastest on this CPU. All sets give the same bits.
#[inline]
fn fastest_set(element: ElementType) -> InstructionSet {
    match element {
        ElementType::F32 | ElementType::F64 => InstructionSet::best_for_light_floats(),
        _ => InstructionSet::best(),
    }
}

/// Marks an XOR in the first half of an encoded update.
const XOR_FLAG: u8 = 0x80;

/// `dst += scale * src` or `dst ^= src`, for an element type known at run time.
///
/// The [crate's page](crate#arithmetic) says how each type rounds. Rows and pieces are applied
/// in order, so where destinations overlap every one counts. A row's source may be its own
/// destination; if the two overlap in part, the values of that row are unspecified.
#[derive(Clone, Copy)]
pub struct Update {
    kernels: &'static Kernels,
    scale: Scale,
}

impl Update {
    /// `dst += scale * src`.
    #[inline]
    pub fn add<T: Element>(scale: T) -> Self {
        Self::on(fastest_set(T::TYPE), T::TYPE, false, Scale::new(scale))
    }

    /// `dst ^= src`.
    #[inline]
    pub fn xor<T: Integer>() -> Self {
        Self::on(InstructionSet::best(), T::TYPE, true, Scale::default())
    }

    /// The CPU must have `set`, and an XOR must be on integers.
    #[inline]
    pub(crate) fn on(
        set: InstructionSet,
        element: ElementType,
        is_xor: bool,
        scale: Scale,
    ) -> Self {
        let index = usize::from(element.code()) + if is_xor { FIRST_XOR } else { 0 };
        Self {
            kernels: &KERNELS[set as usize][index],
            scale,
        }
    }

    /// The type of the elements on both sides.
    #[inline]
    pub fn element(&self) -> ElementType {
        self.kernels.element
    }

    /// A code for the operation and type, and the scale: its bytes in memory, then zeros.
    #[inline]
    pub fn encode(&self) -> (u8, [u8; 16]) {
        let flag = if self.kernels.is_xor { XOR_FLAG } else { 0 };
        (self.element().code() | flag, self.scale.get())
    }

    /// The inverse of [`encode`](Self::encode), or `None` if no update has this code.
    #[inline]
    pub fn decode(code: u8, scale: [u8; 16]) -> Option<Self> {
        let element = ElementType::from_code(code & !XOR_FLAG)?;
        let is_xor = code & XOR_FLAG != 0;
        (!is_xor || element.is_integer())
            .then(|| Self::on(fastest_set(element), element, is_xor, Scale::new(scale)))
    }

    /// Updates `bytes` contiguous bytes.
    ///
    /// # Safety
    /// `src` is valid for reading and `dst` for reading and writing `bytes` bytes, a whole
    /// number of elements. Neither need be aligned.
    #[inline]
    pub unsafe fn apply(&self, src: *const u8, dst: *mut u8, bytes: usize) {
        debug_assert!(bytes.is_multiple_of(self.element().bytes()));
        if bytes == size_of::<f64>() && self.element() == ElementType::F64 {
            let (src, dst, scale) = (src.cast::<f64>(), dst.cast::<f64>(), self.scale.get());
            // SAFETY: both sides hold one `f64`.
            unsafe {
                let (x, y) = (src.read_unaligned(), dst.read_unaligned());
                if let Some(sum) = float_mode::try_axpy(scale, x, y) {
                    return dst.write_unaligned(sum);
                }
            }
        }
        // SAFETY: the row is valid, and the kernels were chosen for this CPU.
        self.compute(move |kernels, scale| unsafe { (kernels.row)(scale, src, dst, bytes) })
    }

    /// Updates the rows of `block`, whose offsets count from `src` and `dst`.
    ///
    /// # Safety
    /// Every row meets the contract of [`apply`](Self::apply).
    #[inline]
    pub unsafe fn apply_block(&self, block: &Block, src: *const u8, dst: *mut u8) {
        let once = Level {
            count: 1,
            src_stride: 0,
            dst_stride: 0,
        };
        // SAFETY: it is the same block.
        unsafe { self.apply_blocks((block, once), 0, src, dst) }
    }

    /// [`apply_block`](Self::apply_block) for each repetition of `first` in `level`. The first
    /// `prefetching` of them prefetch the next, which may lie beyond the level.
    ///
    /// # Safety
    /// Every row meets the contract of [`apply`](Self::apply).
    #[doc(hidden)]
    #[inline]
    pub unsafe fn apply_blocks(
        &self,
        (&first, level): (&Block, Level),
        prefetching: usize,
        src: *const u8,
        dst: *mut u8,
    ) {
        debug_assert!(first.row_bytes.is_multiple_of(self.element().bytes()));
        let blocks = Blocks {
            first,
            level,
            prefetching,
        };
        // SAFETY: the rows are valid, and the kernels were chosen for this CPU.
        self.compute(|kernels, scale| unsafe { (kernels.block)(scale, src, dst, &blocks) })
    }

    /// Updates the pieces of `vector`, whose offsets are added to `src` and `dst` with wrapping.
    ///
    /// # Safety
    /// Every piece meets the contract of [`apply`](Self::apply).
    pub unsafe fn apply_vector(&self, vector: &Vector, src: *const u8, dst: *mut u8) {
        let bytes = vector.piece_bytes();
        self.compute(move |kernels, scale| {
            if bytes == kernels.element.bytes() {
                // SAFETY: each piece is one valid element.
                return unsafe { (kernels.scatter)(scale, vector, src, dst) };
            }
            vector.for_each_piece(move |from, to| {
                // SAFETY: the piece is valid, and the kernels were chosen for this CPU.
                unsafe { (kernels.row)(scale, src.wrapping_add(from), dst.wrapping_add(to), bytes) }
            });
        });
    }

    #[inline(always)]
    fn compute(&self, run: impl FnOnce(&Kernels, Scale)) {
        let Self { kernels, scale } = *self;
        in_default_float_mode(!kernels.element.is_integer(), move || run(kernels, scale));
    }
}

impl fmt::Debug for Update {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = self.element();
        if self.kernels.is_xor {
            return write!(formatter, "Update::xor::<{element}>()");
        }
        let scale = &self.encode().1[..element.bytes()];
        write!(formatter, "Update::add::<{element}>({scale:02x?})")
    }
}
