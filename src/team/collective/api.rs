//! The public collectives: checks of their arguments, and the step from elements to bytes.

use super::Call;
use super::untyped::{self, Operand};
use crate::access::{Bytes, BytesMut, Combiner};
use crate::{Error, Result, Team};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use farspan_accumulate::{Element, ElementType, Op, Real};

/// # Collectives
///
/// Every member of the team must make the same collective calls in the same order, with the same
/// element type, length, operation and root. If they differ, or if two threads of one member are in
/// calls at once, every member gets an [`Error::Mismatch`] that names the calls. When a call
/// returns, its slices are free for reuse and hold their results, and every member has entered it.
/// None of these calls completes earlier puts or accumulates: [`barrier`](Team::barrier) does. A
/// call that returns an error for its arguments has changed nothing, and has not met the others.
impl Team {
    /// Waits until every member has called it. Stores made before it to memory that members share
    /// are visible after it. Collective.
    pub fn sync(&self) -> Result<()> {
        self.meet("sync")
    }

    /// Copies the `data` of member `root` into the `data` of all others. Collective.
    pub fn broadcast<T: Pod>(&self, root: usize, data: &mut [T]) -> Result<()> {
        self.check_root("broadcast", root)?;
        let call = Call::of::<T>("broadcast", data.len()).with_root(root);
        self.begin(call)?
            .phase(|phase| phase.broadcast(root, cast_slice_mut(data)))
    }

    /// Fills `all` with every member's `mine`, in team order. All give the same length. Collective.
    pub fn fcollect<T: Pod>(&self, mine: &[T], all: &mut [T]) -> Result<()> {
        if mine.len().checked_mul(self.size()) != Some(all.len()) {
            return Err(Error::invalid(format!(
                "fcollect: {} members give {} elements each, but the result holds {}",
                self.size(),
                mine.len(),
                all.len()
            )));
        }
        let call = Call::of::<T>("fcollect", mine.len());
        let start = |member: usize| member * size_of_val(mine);
        self.begin(call)?
            .phase(|phase| phase.gather(cast_slice(mine), cast_slice_mut(all), &start))
    }

    /// Returns every member's `mine`, joined in team order. Their lengths may differ. Collective.
    pub fn collect<T: Pod>(&self, mine: &[T]) -> Result<Vec<T>> {
        let call = Call::named("collect").with_type::<T>();
        self.begin(call)?.phase(|phase| {
            let mut starts = vec![0u64; self.size() + 1];
            let bytes = (size_of_val(mine) as u64).to_ne_bytes();
            let lengths = cast_slice_mut(&mut starts[1..]);
            phase.gather(&bytes, lengths, &|member| member * bytes.len())?;
            for member in 0..self.size() {
                starts[member + 1] += starts[member];
            }
            let start = |member: usize| starts[member] as usize;
            let mut all = vec![T::zeroed(); start(self.size()) / size_of::<T>()];
            phase.gather(cast_slice(mine), cast_slice_mut(&mut all), &start)?;
            Ok(all)
        })
    }

    /// Both slices hold one block for each member. Block `n` of `src` goes to member `n`, and
    /// block `n` of `dst` comes from it. Collective.
    pub fn all_to_all<T: Pod>(&self, src: &[T], dst: &mut [T]) -> Result<()> {
        check_same_length("all_to_all", src.len(), dst.len())?;
        if !src.len().is_multiple_of(self.size()) {
            return Err(Error::invalid(format!(
                "all_to_all: {} elements do not make equal blocks for {} members",
                src.len(),
                self.size()
            )));
        }
        let call = Call::of::<T>("all_to_all", src.len());
        self.begin(call)?
            .phase(|phase| phase.all_to_all(cast_slice(src), cast_slice_mut(dst)))
    }

    /// [`all_to_all`](Team::all_to_all) with blocks of `count` elements, among every
    /// `src_stride`th element of `src` and every `dst_stride`th of `dst`. The elements between are
    /// left alone, and strides may differ from member to member. Collective.
    pub fn all_to_all_strided<T: Pod>(
        &self,
        src: &[T],
        src_stride: usize,
        dst: &mut [T],
        dst_stride: usize,
        count: usize,
    ) -> Result<()> {
        self.check_strided("source", src.len(), src_stride, count)?;
        self.check_strided("destination", dst.len(), dst_stride, count)?;
        let total = count * self.size();
        let outgoing: Vec<T> = src
            .iter()
            .step_by(src_stride)
            .take(total)
            .copied()
            .collect();
        let mut incoming = vec![T::zeroed(); total];
        let call = Call::of::<T>("all_to_all_strided", total);
        self.begin(call)?.phase(|phase| {
            phase.all_to_all(cast_slice(&outgoing), cast_slice_mut(&mut incoming))
        })?;
        for (to, value) in dst.iter_mut().step_by(dst_stride).zip(incoming) {
            *to = value;
        }
        Ok(())
    }

    /// Combines the members' `src`, element by element, into the `dst` of member `root`. The
    /// others' `dst` is left alone, and may be empty. Collective.
    pub fn reduce<T: Element>(&self, root: usize, op: Op, src: &[T], dst: &mut [T]) -> Result<()> {
        self.check_root("reduce", root)?;
        let operands = if self.rank() == root {
            check_same_length("reduce", src.len(), dst.len())?;
            (view(src), Some(view_mut(dst)))
        } else {
            (view(src), None)
        };
        let call = Call::of::<T>("reduce", src.len()).with_root(root);
        self.reduce_as::<T>(call, op, operands)
    }

    /// [`reduce`](Team::reduce), replacing the root's `data`. The others' is left alone. Members
    /// may mix the two forms. Collective.
    pub fn reduce_in_place<T: Element>(&self, root: usize, op: Op, data: &mut [T]) -> Result<()> {
        self.check_root("reduce", root)?;
        let call = Call::of::<T>("reduce", data.len()).with_root(root);
        let operands = match self.rank() == root {
            true => in_place(data),
            false => (view(data), None),
        };
        self.reduce_as::<T>(call, op, operands)
    }

    /// Combines the members' `src`, element by element, into every member's `dst`. All get the
    /// same bits, on every run that places the members on nodes in the same way. Collective.
    pub fn all_reduce<T: Element>(&self, op: Op, src: &[T], dst: &mut [T]) -> Result<()> {
        check_same_length("all_reduce", src.len(), dst.len())?;
        let operands = (view(src), Some(view_mut(dst)));
        self.reduce_as::<T>(Call::of::<T>("all_reduce", src.len()), op, operands)
    }

    /// [`all_reduce`](Team::all_reduce), replacing `data`. Members may mix the two forms.
    /// Collective.
    pub fn all_reduce_in_place<T: Element>(&self, op: Op, data: &mut [T]) -> Result<()> {
        let call = Call::of::<T>("all_reduce", data.len());
        self.reduce_as::<T>(call, op, in_place(data))
    }

    /// Replaces each value by the largest that any member has there, and each location by the one
    /// given with that value; by the lowest, among equal values. A NaN wins over any number, as
    /// it does for [`Op::Max`]. Collective.
    pub fn max_location<T: Real>(&self, values: &mut [T], locations: &mut [u64]) -> Result<()> {
        self.locate::<T, true>("max_location", None, values, locations)
    }

    /// [`max_location`](Team::max_location) for the smallest values. Collective.
    pub fn min_location<T: Real>(&self, values: &mut [T], locations: &mut [u64]) -> Result<()> {
        self.locate::<T, false>("min_location", None, values, locations)
    }

    /// [`max_location`](Team::max_location) for member `root` only. The others' slices are left
    /// alone. Collective.
    pub fn reduce_max_location<T: Real>(
        &self,
        root: usize,
        values: &mut [T],
        locations: &mut [u64],
    ) -> Result<()> {
        self.locate::<T, true>("reduce_max_location", Some(root), values, locations)
    }

    /// [`reduce_max_location`](Team::reduce_max_location) for the smallest values. Collective.
    pub fn reduce_min_location<T: Real>(
        &self,
        root: usize,
        values: &mut [T],
        locations: &mut [u64],
    ) -> Result<()> {
        self.locate::<T, false>("reduce_min_location", Some(root), values, locations)
    }

    /// Replaces each element by its sum over the members up to and including this one. Collective.
    pub fn prefix_sum<T: Element>(&self, data: &mut [T]) -> Result<()> {
        untyped::prefix_sum(self, Operand::Element(T::TYPE), cast_slice_mut(data), true)
    }

    /// Replaces each element by its sum over the members before this one; by zero on the first.
    /// Collective.
    pub fn exclusive_prefix_sum<T: Element>(&self, data: &mut [T]) -> Result<()> {
        untyped::prefix_sum(self, Operand::Element(T::TYPE), cast_slice_mut(data), false)
    }
}

impl Team {
    fn reduce_as<T: Element>(
        &self,
        call: Call,
        op: Op,
        (input, output): InputAndOutput,
    ) -> Result<()> {
        let call = call.with_op(op);
        let combiner = combiner(call, op, T::TYPE)?;
        (self.begin(call)?).phase(|phase| phase.reduce(combiner, input, output))
    }

    fn locate<T: Real, const LARGEST: bool>(
        &self,
        name: &str,
        root: Option<usize>,
        values: &mut [T],
        locations: &mut [u64],
    ) -> Result<()> {
        let mut call = Call::of::<T>(name, values.len());
        if let Some(root) = root {
            self.check_root(name, root)?;
            call = call.with_root(root);
        }
        if values.len() != locations.len() {
            return Err(Error::invalid(format!(
                "{name}: there are {} values but {} locations",
                values.len(),
                locations.len()
            )));
        }
        let pair = |(&value, &location): (&T, &u64)| {
            let mut pair: Located = [0, location];
            cast_slice_mut(&mut pair)[0] = value;
            pair
        };
        let mut pairs: Vec<Located> = values.iter().zip(locations.iter()).map(pair).collect();
        let combiner = Combiner::Custom(keep_extreme::<T, LARGEST>);
        let operands = match root.is_none_or(|root| root == self.rank()) {
            true => in_place(&mut pairs),
            false => (view(&pairs), None),
        };
        self.begin(call)?
            .phase(|phase| phase.reduce(combiner, operands.0, operands.1))?;
        for ((value, location), pair) in values.iter_mut().zip(locations).zip(pairs) {
            (*value, *location) = (cast_slice(&pair)[0], pair[1]);
        }
        Ok(())
    }

    fn check_root(&self, name: &str, root: usize) -> Result<()> {
        if root < self.size() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{name}: root {root} is not in a team of {}",
            self.size()
        )))
    }

    fn check_strided(&self, side: &str, length: usize, stride: usize, count: usize) -> Result<()> {
        if stride == 0 {
            return Err(Error::invalid(format!(
                "all_to_all_strided: the {side} stride is 0"
            )));
        }
        if count <= length.div_ceil(stride) / self.size() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "all_to_all_strided: {} blocks of {count} elements at stride {stride} do not fit in a \
             {side} of {length}",
            self.size()
        )))
    }
}

/// The input of a reduction, and where this rank wants the result.
type InputAndOutput<'a> = (Bytes<'a>, Option<BytesMut<'a>>);

fn view<T: Pod>(slice: &[T]) -> Bytes<'_> {
    cast_slice::<T, u8>(slice).into()
}

fn view_mut<T: Pod>(slice: &mut [T]) -> BytesMut<'_> {
    cast_slice_mut::<T, u8>(slice).into()
}

fn in_place<T: Pod>(slice: &mut [T]) -> InputAndOutput<'_> {
    let data = view_mut(slice);
    (data.into(), Some(data))
}

pub(super) fn combiner(call: Call, op: Op, element: ElementType) -> Result<Combiner> {
    Combiner::new(op, element)
        .ok_or_else(|| Error::invalid(format!("{call}: {element} has no such operation")))
}

pub(super) fn check_same_length(name: &str, src: usize, dst: usize) -> Result<()> {
    if src == dst {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{name}: the source has {src} elements, but the destination has {dst}"
    )))
}

/// A value, at the start of the first word, and its location.
type Located = [u64; 2];

/// Keeps the better of each two [`Located`] values.
fn keep_extreme<T: Real, const LARGEST: bool>(left: Bytes, right: Bytes, out: BytesMut) {
    use std::cmp::Ordering;
    const { assert!(size_of::<T>() <= size_of::<u64>()) };
    let is_nan = |value: T| value.partial_cmp(&value).is_none();
    // With denormals-are-zero, different subnormals would compare as equal.
    farspan_accumulate::in_default_float_mode(!T::TYPE.is_integer(), move || {
        for offset in (0..out.len()).step_by(size_of::<Located>()) {
            let [left, right]: [Located; 2] = [left.read(offset), right.read(offset)];
            let [a, b]: [T; 2] = [cast_slice(&left)[0], cast_slice(&right)[0]];
            let better_first = match a.partial_cmp(&b) {
                Some(order) if LARGEST => order.reverse(),
                Some(order) => order,
                None => is_nan(b).cmp(&is_nan(a)),
            };
            let best = match better_first.then(left[1].cmp(&right[1])) {
                Ordering::Greater => right,
                _ => left,
            };
            out.write(offset, best);
        }
    });
}
