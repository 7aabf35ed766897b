//! Random shapes against a model that moves one element at a time.

use farspan::{Blocks, Element, Layout, Operation, Part, Result, Route, Selection, Team, Window};
use fastrand::Rng;

use crate::support::layouts::{LEN, elements, permuted_layout, random_layout};

/// One rank's window and what it should hold.
struct Check<'a, T> {
    world: &'a Team,
    window: Window<T>,
    model: Vec<T>,
    rng: Rng,
    make: fn(u64) -> T,
    multiply_add: fn(T, T, T) -> T,
}

impl<'a, T: Element> Check<'a, T> {
    fn new(world: &'a Team, make: fn(u64) -> T, multiply_add: fn(T, T, T) -> T) -> Result<Self> {
        let (model, rng) = (vec![T::default(); LEN], Rng::with_seed(world.rank() as u64));
        Ok(Self {
            world,
            window: world.allocate(LEN)?,
            model,
            rng,
            make,
            multiply_add,
        })
    }

    /// A random operation on the next rank, which no other rank touches.
    fn operate(
        &mut self,
        far: Selection,
        near: Selection,
        pairs: impl Iterator<Item = (usize, usize)>,
    ) -> Result<()> {
        let (world, scale) = (self.world, (self.make)(self.rng.u64(..)));
        let peer = (world.rank() + 1) % world.size();
        let remote = self.window.at(peer, far)?;
        let salt = self.rng.u64(..) | 1;
        let mut local: Vec<T> = (0..LEN as u64)
            .map(|at| (self.make)(at.wrapping_mul(salt) >> 7))
            .collect();
        let (kind, blocking) = (self.rng.u8(..3), self.rng.bool());
        let mut expected = local.clone();
        for (far, near) in pairs {
            match kind {
                0 => self.model[far] = local[near],
                1 => self.model[far] = (self.multiply_add)(scale, local[near], self.model[far]),
                _ => expected[near] = self.model[far],
            }
        }
        let local_part = Part::new(&mut local, near);
        match (kind, blocking) {
            (0, true) => world.put(remote, local_part)?,
            (1, true) => world.accumulate(remote, scale, local_part)?,
            (_, true) => world.get(remote, local_part)?,
            (0, false) => world.scope(|scope| scope.put(remote, local_part).map(drop))?,
            (1, false) => {
                world.scope(|scope| scope.accumulate(remote, scale, local_part).map(drop))?
            }
            (_, false) => world.scope(|scope| scope.get(remote, local_part).map(drop))?,
        }
        assert!(
            local == expected,
            "operation {kind} between {far:?} and {near:?}"
        );
        world.get(self.window.at(peer, ..)?, &mut local)?;
        assert!(
            local == self.model,
            "operation {kind} between {far:?} and {near:?}"
        );
        Ok(())
    }

    fn layouts(mut self) -> Result<()> {
        for _ in 0..40 {
            let dims = self.rng.usize(..=10);
            let most = [1, 400, 30, 9, 5, 3, 2, 2, 2, 2, 2][dims];
            let least = usize::from(self.rng.u8(..20) > 0);
            let shape: Vec<usize> = (0..dims).map(|_| self.rng.usize(least..=most)).collect();
            let [far, near] = [(); 2].map(|()| random_layout(&mut self.rng, &shape));
            if self.rng.bool() {
                self.operate(
                    (&far).into(),
                    (&near).into(),
                    elements(&far).into_iter().zip(elements(&near)),
                )?;
            } else {
                self.operate(
                    (&far).into(),
                    (3..3 + far.len()).into(),
                    elements(&far).into_iter().zip(3..),
                )?;
            }
        }
        Ok(())
    }

    fn permutations(mut self) -> Result<()> {
        for _ in 0..24 {
            let mut shape = vec![1; self.rng.usize(2..=5)];
            while shape.iter().product::<usize>() < LEN / 2 {
                let axis = self.rng.usize(..shape.len());
                shape[axis] += 1;
            }
            shape[0] = LEN / shape[1..].iter().product::<usize>();
            let [far, near] = [(); 2].map(|()| permuted_layout(&mut self.rng, &shape));
            let pairs = elements(&far).into_iter().zip(elements(&near));
            self.operate((&far).into(), (&near).into(), pairs)?;
        }
        Ok(())
    }

    fn lists(mut self) -> Result<()> {
        // Past 4096 pieces, or 4096 bytes a piece, a list becomes several requests.
        for (count, len) in [
            (0, 3),
            (3, 0),
            (1, 1),
            (50, 1),
            (40, 7),
            (5000, 1),
            (4, 1100),
        ]
        .repeat(3)
        {
            let [far, near] = [(); 2].map(|()| {
                (0..count)
                    .map(|_| self.rng.usize(..=LEN - len))
                    .collect::<Vec<_>>()
            });
            let expand = |starts: &[usize]| {
                starts
                    .iter()
                    .flat_map(|&start| start..start + len)
                    .collect::<Vec<_>>()
            };
            let (listed, run) = (
                |starts| Selection::from(Blocks::new(starts, len)),
                Selection::from(..count * len),
            );
            match self.rng.u8(..3) {
                0 => self.operate(
                    listed(&far),
                    listed(&near),
                    expand(&far).into_iter().zip(expand(&near)),
                )?,
                1 => self.operate(listed(&far), run, expand(&far).into_iter().zip(0..))?,
                _ => self.operate(run, listed(&near), (0..).zip(expand(&near)))?,
            }
        }
        Ok(())
    }
}

fn bytes(world: &Team) -> Result<Check<'_, u8>> {
    Check::new(
        world,
        |bits| bits as u8,
        |scale, x, y| scale.wrapping_mul(x).wrapping_add(y),
    )
}

fn words(world: &Team) -> Result<Check<'_, i64>> {
    Check::new(
        world,
        |bits| bits as i64,
        |scale, x, y| scale.wrapping_mul(x).wrapping_add(y),
    )
}

pub fn random_layouts_match_the_model(world: &Team) -> Result<()> {
    bytes(world)?.layouts()?;
    words(world)?.layouts()
}

pub fn permuted_axes_match_the_model(world: &Team) -> Result<()> {
    bytes(world)?.permutations()?;
    words(world)?.permutations()
}

pub fn random_lists_match_the_model(world: &Team) -> Result<()> {
    bytes(world)?.lists()?;
    words(world)?.lists()
}

/// Chunks end in the middle of rows, and rows cross the accumulate locks' stripes. The last two
/// layouts have blocks that prefetch each other.
pub fn transfers_longer_than_any_buffer_arrive(world: &Team) -> Result<()> {
    const LONG: usize = 150_000;
    let window = world.allocate::<u32>(LONG)?;
    let peer = (world.rank() + 1) % world.size();
    let mut model = vec![0_u32; LONG];
    for layout in [
        Layout::packed(1, [LONG - 2])?,
        Layout::new(5, [3, 20_001], [40_000, 1])?,
        Layout::new(LONG - 7, [10_001, 5], [-13, 1])?,
        Layout::new(0, [7, 11, 301], [20_000, 1500, 1])?,
        Layout::new(3, [5, 37, 12, 32], [29_000, 750, 61, 1])?,
        Layout::new(LONG - 900, [300, 9, 27], [-490, 53, 1])?,
    ] {
        let (remote, places) = (window.at(peer, &layout)?, elements(&layout));
        let mut values: Vec<u32> = (0..layout.len() as u32).collect();
        world.put(remote, &values)?;
        world.accumulate(remote, 2, &values)?;
        world.get(remote, &mut values)?;
        for (at, place) in places.into_iter().enumerate() {
            assert_eq!(values[at], 3 * at as u32, "{layout:?}");
            model[place] = values[at];
        }
        let mut whole = vec![0; LONG];
        world.get(window.at(peer, ..)?, &mut whole)?;
        assert!(whole == model, "{layout:?}");
    }
    Ok(())
}

pub fn explanations_give_route_and_shape(world: &Team) -> Result<()> {
    let window = world.allocate::<f64>(4096)?;
    let layout = Layout::new(0, [3, 1, 5, 4, 8], [1000, 77, 100, 8, 1])?;
    for rank in 0..world.size() {
        let explained = world.explain(
            Operation::Accumulate,
            window.at(rank, &layout)?,
            &[0.0; 480],
        )?;
        let near = world.node_of(rank)? == world.node_of(world.rank())?;
        assert_eq!(
            explained.route,
            if near { Route::Shm } else { Route::Server }
        );
        assert_eq!((explained.row_bytes, explained.counts), (256, vec![3, 5]));
    }
    Ok(())
}
