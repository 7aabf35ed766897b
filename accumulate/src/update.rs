//! `dst += scale * src` and `dst ^= src`.

use std::fmt;

use farspan_strided::{Block, Vector};

use crate::rule::{Axpy, OnBf16, OnF16, Rule, Scale, Xor};
use crate::version::{InstructionSet, UpdateBlock, UpdateRow, VERSIONS, Version, for_each_version};
use crate::{Complex32, Complex64, Element, ElementType, Integer, loops};

/// One rule on one instruction set.
#[derive(Clone, Copy)]
struct Kernels {
    row: UpdateRow,
    block: UpdateBlock,
    scatter: unsafe fn(Scale, &Vector, *const u8, *mut u8),
    element: ElementType,
    is_xor: bool,
}

impl Kernels {
    /// `Rows` gives the same bits as `R` on whole rows, and lets types share their loops.
    const fn new<V: Version, R: Rule, Rows: Rule>(element: ElementType, is_xor: bool) -> Self {
        Self {
            row: V::update_row::<Rows>,
            block: V::update_block::<Rows>,
            scatter: loops::scatter::<R>,
            element,
            is_xor,
        }
    }

    const fn add<V: Version>(element: ElementType) -> Self {
        use ElementType::*;
        const fn of<V: Version, R: Rule>(element: ElementType) -> Kernels {
            Kernels::new::<V, R, R>(element, false)
        }
        match element {
            I8 | U8 => of::<V, Axpy<u8>>(element),
            I16 | U16 => of::<V, Axpy<u16>>(element),
            I32 | U32 => of::<V, Axpy<u32>>(element),
            I64 | U64 => of::<V, Axpy<u64>>(element),
            F16 => of::<V, OnF16<Axpy<f32>>>(element),
            Bf16 => of::<V, OnBf16<Axpy<f32>>>(element),
            F32 => of::<V, Axpy<f32>>(element),
            F64 => of::<V, Axpy<f64>>(element),
            C32 => of::<V, Axpy<Complex32>>(element),
            C64 => of::<V, Axpy<Complex64>>(element),
        }
    }

    const fn xor<V: Version>(element: ElementType) -> Self {
        match element.bytes() {
            1 => Self::new::<V, Xor<u8>, Xor<u8>>(element, true),
            2 => Self::new::<V, Xor<u16>, Xor<u8>>(element, true),
            4 => Self::new::<V, Xor<u32>, Xor<u8>>(element, true),
            _ => Self::new::<V, Xor<u64>, Xor<u8>>(element, true),
        }
    }

    const fn table<V: Version>() -> [Self; UPDATES] {
        let mut table = [Self::add::<V>(ElementType::I8); UPDATES];
        let mut code = 0;
        while code < FIRST_XOR {
            let element = ElementType::ALL[code];
            table[code] = Self::add::<V>(element);
            if element.is_integer() {
                table[FIRST_XOR + code] = Self::xor::<V>(element);
            }
            code += 1;
        }
        table
    }
}

const FIRST_XOR: usize = ElementType::ALL.len();
const UPDATES: usize = FIRST_XOR + ElementType::U64.code() as usize + 1;
static KERNELS: [[Kernels; UPDATES]; VERSIONS] = for_each_version!(V => Kernels::table::<V>());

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
        Self::on(InstructionSet::best(), T::TYPE, false, Scale::new(scale))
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
            kernels: &KERNELS[set.index()][index],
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
            .then(|| Self::on(InstructionSet::best(), element, is_xor, Scale::new(scale)))
    }

    /// Updates `bytes` contiguous bytes.
    ///
    /// # Safety
    /// `src` is valid for reading and `dst` for reading and writing `bytes` bytes, a whole
    /// number of elements. Neither need be aligned.
    #[inline]
    pub unsafe fn apply(&self, src: *const u8, dst: *mut u8, bytes: usize) {
        debug_assert!(bytes.is_multiple_of(self.element().bytes()));
        // SAFETY: the caller's contract; the kernels were chosen for this CPU.
        unsafe { (self.kernels.row)(self.scale, src, dst, bytes) }
    }

    /// Updates the rows of `block`, whose offsets count from `src` and `dst`.
    ///
    /// # Safety
    /// Every row meets the contract of [`apply`](Self::apply).
    #[inline]
    pub unsafe fn apply_block(&self, block: &Block, src: *const u8, dst: *mut u8) {
        debug_assert!(block.row_bytes.is_multiple_of(self.element().bytes()));
        // SAFETY: the caller's contract; the kernels were chosen for this CPU.
        unsafe { (self.kernels.block)(self.scale, block, src, dst) }
    }

    /// Updates the pieces of `vector`, whose offsets are added to `src` and `dst` with wrapping.
    ///
    /// # Safety
    /// Every piece meets the contract of [`apply`](Self::apply).
    pub unsafe fn apply_vector(&self, vector: &Vector, src: *const u8, dst: *mut u8) {
        let bytes = vector.piece_bytes();
        if bytes == self.element().bytes() {
            // SAFETY: the caller's contract, and each piece is one element.
            return unsafe { (self.kernels.scatter)(self.scale, vector, src, dst) };
        }
        let update = *self;
        vector.for_each_piece(move |from, to| {
            // SAFETY: the caller's contract.
            unsafe { update.apply(src.wrapping_add(from), dst.wrapping_add(to), bytes) }
        });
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
