//! Reductions on bytes, for C programs, some of whose types Rust does not have.

use farspan_accumulate::{ElementType, Op, Reduction};

use super::call::Call;
use super::reduce::{Combiner, Operands};
use crate::{Error, Result, Team};

/// What the bytes of a reduction hold.
#[derive(Clone, Copy)]
pub enum Operand {
    /// Elements of a type of ours.
    Element(ElementType),
    /// Elements whose size divides 64, and for which zeroed bytes are zero.
    Foreign {
        /// `(left, right, out, bytes)`, with the contract of [`Reduction::combine`].
        combine: unsafe fn(*const u8, *const u8, *mut u8, usize),
    },
}

impl Operand {
    fn prepare(self, name: &str, op: Op, bytes: usize) -> Result<(Call, Combiner)> {
        let call = Call::named(name).with_op(op);
        match self {
            Self::Element(element) => {
                let call = call
                    .with_element(element)
                    .with_count(bytes / element.bytes());
                let missing = || Error::invalid(format!("{call}: {element} has no such operation"));
                let reduction = Reduction::new(op, element).ok_or_else(missing)?;
                Ok((call, Combiner::Plain(reduction)))
            }
            Self::Foreign { combine } => Ok((call.with_count(bytes), Combiner::Custom(combine))),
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
    let (call, combiner) = operand.prepare("all_reduce", op, dst.len())?;
    let operands = match src {
        Some(src) => Operands::Apart(src, dst),
        None => Operands::InPlace(dst),
    };
    team.collective(|engine| engine.enter(call).reduce(combiner, operands))
}

/// [`Team::prefix_sum`] of whole elements, or its exclusive form.
pub fn prefix_sum(team: &Team, operand: Operand, data: &mut [u8], inclusive: bool) -> Result<()> {
    let name = if inclusive {
        "prefix_sum"
    } else {
        "exclusive_prefix_sum"
    };
    let (call, sum) = operand.prepare(name, Op::Sum, data.len())?;
    team.collective(|engine| engine.enter(call).prefix_sum(sum, data, inclusive))
}
