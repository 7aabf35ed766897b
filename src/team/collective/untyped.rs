//! Reductions on bytes, which also serve C programs, some of whose types Rust does not have.

use farspan_accumulate::{ElementType, Op};

use super::Call;
use super::api::{check_same_length, combiner};
use crate::access::{BytesMut, Combiner};
use crate::{Error, Result, Team};

/// What the bytes of a reduction hold.
#[derive(Clone, Copy)]
pub enum Operand {
    /// Elements of a type of ours.
    Element(ElementType),
    /// Elements of a type that only C has.
    Foreign(ForeignKernel),
}

/// Combines elements whose size divides 64, and for which zeroed bytes are zero.
#[derive(Clone, Copy)]
pub struct ForeignKernel(Combiner);

impl ForeignKernel {
    /// The kernel `combine(left, right, out, bytes)`.
    ///
    /// # Safety
    /// For any `bytes`, it only reads that many at `left` and `right`, and writes that many at `out`.
    pub unsafe fn new(combine: unsafe fn(*const u8, *const u8, *mut u8, usize)) -> Self {
        Self(Combiner::Foreign(combine))
    }
}

impl Operand {
    fn prepare(self, call: Call, op: Op, bytes: usize) -> Result<(Call, Combiner)> {
        match self {
            Self::Element(element) if !bytes.is_multiple_of(element.bytes()) => {
                Err(Error::invalid(format!(
                    "{bytes} bytes are no whole number of elements of {element:?}"
                )))
            }
            Self::Element(element) => {
                let call = call.with_element(element).with_len(bytes / element.bytes());
                Ok((call, combiner(call, op, element)?))
            }
            Self::Foreign(kernel) => Ok((call.with_len(bytes), kernel.0)),
        }
    }
}

/// [`Team::all_reduce`] of whole elements; in place without `src`.
pub fn all_reduce(
    team: &Team,
    op: Op,
    operand: Operand,
    src: Option<&[u8]>,
    dst: &mut [u8],
) -> Result<()> {
    let (call, combiner) = operand.prepare(Call::named("all_reduce").with_op(op), op, dst.len())?;
    check_same_length("all_reduce", src.map_or(dst.len(), <[u8]>::len), dst.len())?;
    let dst = BytesMut::from(dst);
    let src = src.map_or(dst.into(), Into::into);
    (team.begin(call)?).phase(|phase| phase.reduce(combiner, src, Some(dst)))
}

/// [`Team::prefix_sum`] of whole elements, or its exclusive form.
pub fn prefix_sum(team: &Team, operand: Operand, data: &mut [u8], inclusive: bool) -> Result<()> {
    let name = if inclusive {
        "prefix_sum"
    } else {
        "exclusive_prefix_sum"
    };
    let (call, sum) = operand.prepare(Call::named(name), Op::Sum, data.len())?;
    (team.begin(call)?).phase(|phase| phase.prefix_sum(sum, data, inclusive))
}
