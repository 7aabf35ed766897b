//! One thread's random puts, gets and accumulates, and its model of what they do.
//!
//! The thread has lanes of its own on every rank, so it knows what each get must return, with no
//! fence in between. One more lane on each rank takes the accumulates of all threads.

use farspan::{Complex64, Context, Element, Part, Result, Window};
use fastrand::Rng;

use crate::pattern::Pattern;

/// Elements in a lane: enough that a transfer can outgrow the links' buffers.
pub const LANE: usize = 10_000;
/// The lanes of one thread on one rank. Operations that overlap in time use different ones.
pub const LANES: usize = 2;

/// An element whose sums are exact, and so the same in any order.
pub trait Value: Element {
    fn random(rng: &mut Rng) -> Self;

    fn plus(self, scale: Self, other: Self) -> Self;
}

macro_rules! integers {
    ($($integer:ident),*) => {$(
        impl Value for $integer {
            fn random(rng: &mut Rng) -> Self {
                rng.$integer(..)
            }

            fn plus(self, scale: Self, other: Self) -> Self {
                self.wrapping_add(scale.wrapping_mul(other))
            }
        }
    )*};
}

integers!(u8, i64);

impl Value for Complex64 {
    fn random(rng: &mut Rng) -> Self {
        Self::new(rng.i8(..).into(), rng.i8(..).into())
    }

    fn plus(self, scale: Self, other: Self) -> Self {
        self + scale * other
    }
}

#[track_caller]
pub fn assert_same<T: Value>(got: &[T], expected: &[T], what: &dyn Fn() -> String) {
    if bytemuck::cast_slice::<T, u8>(got) != bytemuck::cast_slice::<T, u8>(expected) {
        let at = got.iter().zip(expected).position(|(a, b)| a != b);
        let values = at.map(|at| (got[at], expected[at]));
        panic!(
            "wrong element {at:?} (got, expected: {values:?}) in {}",
            what()
        );
    }
}

enum Kind<T> {
    Put,
    /// With what the buffer must hold afterwards.
    Get(Vec<T>),
    Accumulate(T),
}

struct Transfer<'a, T> {
    kind: Kind<T>,
    window: &'a Window<T>,
    rank: usize,
    remote: Pattern,
    local: Pattern,
    buffer: Vec<T>,
}

impl<T: Value> Transfer<'_, T> {
    fn check(&self) {
        if let Kind::Get(expected) = &self.kind {
            let what = || format!("a get of {:?} from rank {}", self.remote, self.rank);
            assert_same(&self.buffer, expected, &what);
        }
    }
}

pub struct Transfers<'a, T> {
    pub private: &'a Window<T>,
    pub shared: &'a Window<T>,
    /// Random values, at least three lanes of them.
    pub pool: &'a [T],
    /// Where this thread's lanes start in `private`.
    pub start: usize,
    /// By rank: what this thread's lanes hold.
    pub model: Vec<Vec<T>>,
    /// By rank: what this thread has added to `shared`.
    pub added: Vec<Vec<T>>,
}

impl<'a, T: Value> Transfers<'a, T> {
    /// Draws a transfer, and applies it to the model.
    fn draw(&mut self, rng: &mut Rng, rank: usize, lane: usize) -> Transfer<'a, T> {
        let choice = rng.u8(..8);
        let (window, model, start, lane) = match choice {
            0 => (self.shared, &mut self.added[rank], 0, 0),
            _ => (self.private, &mut self.model[rank], self.start, lane),
        };
        let (remote, local) = Pattern::pair(rng, start + lane * LANE..start + (lane + 1) * LANE);
        let near = local.indices();
        let len = near.iter().max().map_or(8, |last| last + 1);
        let buffer = self.pool[rng.usize(..=self.pool.len() - len)..][..len].to_vec();
        let pairs = remote.indices().into_iter().map(|at| at - start).zip(near);
        let kind = match choice {
            0..=2 => {
                let scale = T::random(rng);
                pairs.for_each(|(far, near)| model[far] = model[far].plus(scale, buffer[near]));
                Kind::Accumulate(scale)
            }
            3..=4 => {
                pairs.for_each(|(far, near)| model[far] = buffer[near]);
                Kind::Put
            }
            _ => {
                let mut expected = buffer.clone();
                pairs.for_each(|(far, near)| expected[near] = model[far]);
                Kind::Get(expected)
            }
        };
        Transfer {
            kind,
            window,
            rank,
            remote,
            local,
            buffer,
        }
    }

    /// A few blocking transfers on one lane, so that each meets the one before.
    pub fn blocking(&mut self, context: &Context, rng: &mut Rng) -> Result<()> {
        let (rank, lane) = (rng.usize(..context.size()), rng.usize(..LANES));
        // Drawn first, so that nothing slows the calls down and hides a wrong order.
        let mut transfers: Vec<_> = (0..rng.usize(1..5))
            .map(|_| self.draw(rng, rank, lane))
            .collect();
        for transfer in &mut transfers {
            let remote = transfer.window.at(rank, transfer.remote.selection())?;
            let local = Part::new(&mut transfer.buffer, transfer.local.selection());
            match transfer.kind {
                Kind::Put => context.put(remote, local)?,
                Kind::Get(_) => {
                    context.get(remote, local)?;
                    continue;
                }
                Kind::Accumulate(scale) => context.accumulate(remote, scale, local)?,
            }
            // The buffer is said to be reusable.
            bytemuck::fill_zeroes(&mut transfer.buffer);
        }
        transfers.iter().for_each(Transfer::check);
        Ok(())
    }

    /// Transfers on several lanes at once, completed in one of the ways that there are.
    pub fn overlapping(&mut self, context: &Context, rng: &mut Rng) -> Result<()> {
        let mut lanes: Vec<usize> = (0..context.size() * LANES).collect();
        rng.shuffle(&mut lanes);
        lanes.truncate(rng.usize(1..=6));
        let mut transfers: Vec<_> = lanes
            .into_iter()
            .map(|lane| self.draw(rng, lane / LANES, lane % LANES))
            .collect();
        context.scope(|scope| {
            let (mut handles, mut aggregate) = (Vec::new(), scope.aggregate());
            for transfer in &mut transfers {
                let remote = transfer
                    .window
                    .at(transfer.rank, transfer.remote.selection())?;
                let local = Part::new(&mut transfer.buffer, transfer.local.selection());
                match (&transfer.kind, rng.u8(..4) == 0) {
                    (Kind::Put, true) => aggregate.put(remote, local)?,
                    (Kind::Get(_), true) => aggregate.get(remote, local)?,
                    (&Kind::Accumulate(scale), true) => {
                        aggregate.accumulate(remote, scale, local)?;
                    }
                    (Kind::Put, false) => handles.push((scope.put(remote, local)?, None)),
                    (Kind::Get(expected), false) => {
                        handles.push((scope.get(remote, local)?, Some(expected)));
                    }
                    (&Kind::Accumulate(scale), false) => {
                        handles.push((scope.accumulate(remote, scale, local)?, None));
                    }
                }
            }
            rng.shuffle(&mut handles);
            let (mut handles, mut expected): (Vec<_>, Vec<_>) = handles.into_iter().unzip();
            while !handles.is_empty() {
                let (index, buffer) = match rng.u8(..4) {
                    0 => return Ok(()),
                    1 => scope.wait_any(&mut handles)?.expect("there are handles"),
                    way => {
                        while way == 2 && !handles[0].test()? {
                            std::thread::yield_now();
                        }
                        (0, handles.remove(0).wait()?)
                    }
                };
                match expected.remove(index) {
                    Some(expected) => {
                        assert_same(buffer.into_inner(), expected, &|| "a waited get".to_owned());
                    }
                    None => bytemuck::fill_zeroes(buffer.into_inner()),
                }
            }
            aggregate.wait()
        })?;
        transfers.iter().for_each(Transfer::check);
        Ok(())
    }
}
