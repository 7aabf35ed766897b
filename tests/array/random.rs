//! Random teams, arrays, patches and views. The members of a team draw the same ones.

use farspan::array::ndarray::{ArrayD, ArrayViewMutD, IxDyn, Slice, SliceInfoElem};
use farspan::array::{Distribution, GlobalArray};
use farspan::{Element, Result, Team};
use fastrand::Rng;

pub type Array = GlobalArray<i32, IxDyn>;

/// Runs `case` with each seed: on the world, on the world backwards, or on two halves at once.
pub fn for_each_seed(
    world: &Team,
    seeds: u64,
    case: impl Fn(&Team, &mut Rng) -> Result<()>,
) -> Result<()> {
    let backwards = world.split(Some(0), -(world.rank() as i64))?.unwrap();
    let half = world.split(Some(world.rank() % 2), 0)?.unwrap();
    let teams = [world, &backwards, world, &half];
    // Each route covers other cases, and a failure's trial names all that its seed depends on.
    let route: u64 = crate::support::route_name().bytes().map(u64::from).sum();
    (0..seeds).try_for_each(|seed| {
        let mut rng = Rng::with_seed(route << 32 | (world.size() as u64) << 16 | seed);
        case(teams[seed as usize % teams.len()], &mut rng)
    })
}

/// 1 to 7 axes, with some hundreds of elements, and now and then none.
pub fn shape(rng: &mut Rng) -> Vec<usize> {
    let axes = rng.choice([1, 1, 2, 2, 2, 3, 3, 4, 5, 6, 7]).unwrap();
    let longest = [150, 30, 9, 5, 3, 3, 2][axes - 1];
    let mut shape: Vec<_> = (0..axes).map(|_| rng.usize(1..=longest)).collect();
    // One long axis lets even seven dimensions have several cycles.
    shape[rng.usize(..axes)] += rng.usize(..12);
    if rng.u8(..16) == 0 {
        shape[rng.usize(..axes)] = 0;
    }
    shape
}

/// Numbers of parts that use most of `ranks`.
pub fn parts(rng: &mut Rng, axes: usize, mut ranks: usize) -> Vec<usize> {
    let mut parts = vec![1; axes];
    for _ in 0..3 {
        let factor = rng.usize(ranks.min(2)..=ranks);
        parts[rng.usize(..axes)] *= factor;
        ranks /= factor;
    }
    parts
}

/// Block lengths for each axis, of which some may be zero.
pub fn lengths(rng: &mut Rng, shape: &[usize], parts: &[usize]) -> Vec<Vec<usize>> {
    let cut = |(&len, &parts): (&usize, &usize)| {
        let mut bounds: Vec<_> = (1..parts).map(|_| rng.usize(..=len)).collect();
        bounds.extend([0, len]);
        bounds.sort();
        bounds.windows(2).map(|pair| pair[1] - pair[0]).collect()
    };
    shape.iter().zip(parts).map(cut).collect()
}

pub fn block(rng: &mut Rng, axes: usize) -> Vec<usize> {
    let side = |_| rng.choice([1, 1, 2, 3, 5, 8]).unwrap();
    (0..axes).map(side).collect()
}

/// Regular or irregular blocks.
pub fn blocks(rng: &mut Rng, shape: &[usize], ranks: usize) -> Distribution {
    let parts = parts(rng, shape.len(), ranks);
    match rng.u8(..4) {
        0 => Distribution::blocks(),
        1 => Distribution::blocks().parts(parts),
        _ => Distribution::irregular(lengths(rng, shape, &parts)),
    }
}

pub fn distribution(rng: &mut Rng, shape: &[usize], ranks: usize) -> Distribution {
    let cyclic = Distribution::cyclic(block(rng, shape.len()));
    match rng.u8(..6) {
        0 => cyclic,
        1 | 2 => cyclic.parts(parts(rng, shape.len(), ranks)),
        3 => {
            let widths: Vec<_> = shape.iter().map(|_| rng.usize(..2)).collect();
            blocks(rng, shape, ranks).ghosts(widths)
        }
        _ => blocks(rng, shape, ranks),
    }
}

pub fn values(rng: &mut Rng, shape: &[usize]) -> ArrayD<i32> {
    ArrayD::from_shape_simple_fn(shape, || rng.i32(-99..100))
}

pub fn everything(axes: usize) -> Vec<SliceInfoElem> {
    vec![(..).into(); axes]
}

/// Collective. An array that holds `model`.
pub fn holding<T: Element>(
    team: &Team,
    model: &ArrayD<T>,
    distribution: &Distribution,
) -> Result<GlobalArray<T, IxDyn>> {
    let array = GlobalArray::distributed(team, model.shape(), distribution)?;
    if team.rank() == 0 {
        array.put(&everything(model.ndim())[..], model)?;
    }
    team.barrier().map(|()| array)
}

/// Collective. An array of any distribution, and its contents.
pub fn array(team: &Team, rng: &mut Rng, shape: &[usize]) -> Result<(Array, ArrayD<i32>)> {
    let model = values(rng, shape);
    let array = holding(team, &model, &distribution(rng, shape, team.size()))?;
    Ok((array, model))
}

/// Collective.
#[track_caller]
pub fn assert_holds(array: &Array, model: &ArrayD<i32>) {
    array.team().barrier().unwrap();
    assert_eq!(array.get(&everything(model.ndim())[..]).unwrap(), model);
    array.team().barrier().unwrap();
}

/// A patch with steps of both signs, indices from the end, dropped axes and new ones.
pub fn patch(rng: &mut Rng, shape: &[usize]) -> Vec<SliceInfoElem> {
    let entry = |&len: &usize| {
        let (len, step) = (len as isize, [1, 1, 1, 2, 3, 4, 7, -1, -2][rng.usize(..9)]);
        let start = rng.isize(0..=len / 2);
        match rng.u8(..8) {
            0 if len > 0 => SliceInfoElem::Index(rng.isize(-len..len)),
            1 if start < len => Slice::new(start - len, None, step).into(),
            2 | 3 => Slice::new(start, Some(rng.isize(start..=len)), step).into(),
            _ => Slice::new(0, None, step).into(),
        }
    };
    let mut patch: Vec<_> = shape.iter().map(entry).collect();
    if rng.u8(..8) == 0 {
        patch.insert(rng.usize(..=patch.len()), SliceInfoElem::NewAxis);
    }
    patch
}

/// Memory for a view whose axes are in any order, run either way, and may have gaps.
#[derive(Clone)]
pub struct Buffer {
    pub memory: ArrayD<i32>,
    steps: Vec<isize>,
}

impl Buffer {
    pub fn new(rng: &mut Rng, shape: &[usize]) -> Self {
        let step = |_| [1, 1, 1, 1, 1, -1, 2, -2][rng.usize(..8)];
        let steps: Vec<isize> = shape.iter().map(step).collect();
        let mut order: Vec<_> = (0..shape.len()).collect();
        if rng.bool() {
            rng.shuffle(&mut order);
        }
        let mut stored = vec![0; shape.len()];
        for (axis, &place) in order.iter().enumerate() {
            stored[place] = shape[axis] * steps[axis].unsigned_abs();
        }
        let memory = values(rng, &stored).permuted_axes(order);
        Self { memory, steps }
    }

    pub fn view(&mut self) -> ArrayViewMutD<'_, i32> {
        let steps = &self.steps;
        (self.memory).slice_each_axis_mut(|axis| Slice::new(0, None, steps[axis.axis.index()]))
    }
}
