//! Random patches of a given shape, each inside a larger array of any distribution.

use farspan::array::ndarray::{ArrayD, ArrayViewMutD, IxDyn, Slice, SliceInfoElem};
use farspan::array::{Distribution, GlobalArray, Patch, PatchMut};
use farspan::{Element, Result, Team};
use fastrand::Rng;

use crate::random;

pub struct Embedded<T> {
    array: GlobalArray<T, IxDyn>,
    model: ArrayD<T>,
    slices: Vec<SliceInfoElem>,
    /// The patch is the diagonal of the slice, or else has its axes in this order.
    order: Option<Vec<usize>>,
}

impl<T: Element> Embedded<T> {
    /// Collective.
    pub fn new(
        team: &Team,
        rng: &mut Rng,
        shape: &[usize],
        number: fn(&mut Rng) -> T,
    ) -> Result<Self> {
        let is_small = shape.iter().product::<usize>() < 500;
        let (mut lengths, mut order) = (shape.to_vec(), Some(Vec::from_iter(0..shape.len())));
        match (shape, &mut order) {
            (&[len @ ..50], _) if rng.u8(..3) == 0 => {
                (lengths, order) = (vec![len, len + rng.usize(..2)], None)
            }
            (_, Some(order)) if rng.bool() => {
                rng.shuffle(order);
                (order.iter().zip(shape)).for_each(|(&axis, &len)| lengths[axis] = len);
            }
            _ => (),
        }
        let (mut outer, mut slices) = (Vec::new(), Vec::new());
        // Two axes with margins or steps keep the array small.
        let framed = [(); 2].map(|()| rng.usize(..lengths.len() + 1));
        for (axis, &len) in lengths.iter().enumerate() {
            let steps = &[1, 1, -1, 1, 2, 3, -2_isize][..if is_small { 7 } else { 4 }];
            let (step, start, rest) = match framed.contains(&axis) {
                true => (
                    steps[rng.usize(..steps.len())],
                    rng.usize(..7),
                    rng.usize(..4),
                ),
                false => (1, 0, 0),
            };
            let end = start + len * step.unsigned_abs();
            outer.push(end + rest);
            slices.push(Slice::new(start as isize, Some(end as isize), step).into());
        }
        if outer.is_empty() || (is_small && outer.len() < 7 && rng.u8(..4) == 0) {
            let axis = rng.usize(..=outer.len());
            outer.insert(axis, 3);
            slices.insert(axis, SliceInfoElem::Index(rng.isize(-3..3)));
        }
        let distribution = random::distribution(rng, &outer, team.size());
        let model = ArrayD::from_shape_simple_fn(outer, || number(rng));
        Self::holding(team, model, &distribution, slices, order)
    }

    /// Collective. All of an array.
    pub fn whole(team: &Team, model: ArrayD<T>, distribution: &Distribution) -> Result<Self> {
        let (slices, order) = (
            random::everything(model.ndim()),
            (0..model.ndim()).collect(),
        );
        Self::holding(team, model, distribution, slices, Some(order))
    }

    fn holding(
        team: &Team,
        model: ArrayD<T>,
        distribution: &Distribution,
        slices: Vec<SliceInfoElem>,
        order: Option<Vec<usize>>,
    ) -> Result<Self> {
        Ok(Self {
            array: random::holding(team, &model, distribution)?,
            model,
            slices,
            order,
        })
    }

    /// Collective. Gives the patch and its model these values.
    pub fn assign(&mut self, values: &ArrayD<T>) -> Result<()> {
        self.expected().assign(values);
        self.patch_mut().fill_with(|index| values[index])
    }

    pub fn patch(&self) -> Patch<'_, T> {
        let slice = self.array.patch(&self.slices[..]).unwrap();
        match &self.order {
            Some(order) => slice.permuted(order).unwrap(),
            None => slice.diagonal().unwrap(),
        }
    }

    pub fn patch_mut(&mut self) -> PatchMut<'_, T> {
        let slice = self.array.patch_mut(&self.slices[..]).unwrap();
        match &self.order {
            Some(order) => slice.permuted(order).unwrap(),
            None => slice.diagonal().unwrap(),
        }
    }

    /// The patch in the model.
    pub fn expected(&mut self) -> ArrayViewMutD<'_, T> {
        let slice = self.model.slice_mut(&self.slices[..]);
        match &self.order {
            Some(order) => slice.permuted_axes(&order[..]),
            None => slice.into_diag().into_dyn(),
        }
    }

    /// Collective. The whole array equals the model, outside the patch too.
    #[track_caller]
    pub fn check(&self) {
        let team = self.array.team();
        if team.rank() == team.size() - 1 {
            let values = self.array.get(&random::everything(self.model.ndim())[..]);
            assert_eq!(
                values.unwrap(),
                self.model,
                "in {:?}, {:?}",
                self.slices,
                self.order
            );
        }
        team.barrier().unwrap();
    }
}
