//! Dense arrays that are spread over a team, in the manner of Global Arrays.
//!
//! Any rank gets, puts and accumulates any patch of a [`GlobalArray`], without the owners' help.
//! Patches are written with [`s!`], and their data are [`ndarray`] arrays and views. A [`Patch`]
//! or [`PatchMut`] makes one an operand of the collective operations: arithmetic, reductions, tensor
//! contractions and solvers.
//!
//! ```no_run
//! use farspan::array::{GlobalArray, s};
//!
//! farspan::run(|world| {
//!     let mut matrix = GlobalArray::new(world, [1000, 1000])?;
//!     matrix.fill(1.0)?;
//!     let patch = matrix.get(s![400..600, ..;2])?;
//!     world.barrier()?;
//!     matrix.accumulate(s![..200, 500..], 0.5, &patch)?;
//!     println!("{}", matrix.dot(&matrix)?);
//!     Ok(())
//! })?;
//! # Ok::<(), farspan::Error>(())
//! ```

mod contract;
mod distribution;
mod elementwise;
mod float;
mod ghosts;
mod grid;
mod indexed;
mod loans;
mod local;
mod mapping;
mod matrix;
mod npy;
mod patch;
mod periodic;
mod pieces;
mod reduce;
mod rows;
mod slices;
mod solve;
mod tiles;
mod transfer;
#[doc(hidden)]
pub mod untyped;
mod whole;

use std::marker::PhantomData;

pub use distribution::Distribution;
pub use float::Float;
use ghosts::GhostExchange;
use grid::Grid;
pub use grid::Share;
use loans::Loans;
pub use local::Local;
/// The crate whose arrays and views hold local data.
pub use ndarray;
use ndarray::{Dimension, IntoDimension, IxDyn, SliceArg};
#[doc(no_inline)]
pub use ndarray::{Order, s};
pub use npy::NpyFile;
pub use patch::{Patch, PatchMut};
pub use reduce::Norm;
pub use transfer::PendingPatch;

use crate::team::{Call, Collective};
use crate::{Element, Error, Result, Team, Window};

/// An array of 1 to 7 dimensions, whose elements are spread over the members of a team.
///
/// `D` is a dimension type of [`ndarray`], such as `Ix2`; seven dimensions need `IxDyn`. Ranks are
/// numbered by the array's team. Dropping it is not collective.
///
/// # Order
/// Patches and index lists use the team's default context, and are ordered and completed as its
/// other operations are. A collective method first completes all operations of all members, and
/// every rank sees its result when it returns.
pub struct GlobalArray<T, D> {
    storage: Storage<T>,
    dimension: PhantomData<D>,
}

/// An array without its dimension type, so that most code is compiled once for each element type.
struct Storage<T> {
    team: Team,
    distribution: Distribution,
    grid: Grid,
    /// Each rank's share, with its ghost cells, in row-major order.
    window: Window<T>,
    exchange: Option<GhostExchange>,
    loans: Loans,
}

impl<T: Element> Storage<T> {
    fn new(
        collective: &mut Collective,
        shape: &[usize],
        distribution: &Distribution,
    ) -> Result<Self> {
        let team = collective.team;
        distribution.check_agreed(collective, shape)?;
        let grid = distribution.grid(shape, team.size(), size_of::<T>())?;
        let window = collective.allocate(grid.share(team.rank()).padded().iter().product())?;
        let exchange = grid
            .has_ghosts()
            .then(|| GhostExchange::new(collective, &grid));
        Ok(Self {
            exchange: exchange.transpose()?,
            team: team.clone(),
            distribution: distribution.clone(),
            loans: Loans::default(),
            grid,
            window,
        })
    }

    fn own(&self) -> Share {
        self.grid.share(self.team.rank())
    }

    /// The identity of the collective method `name` of this array.
    fn call(&self, name: &str) -> Call {
        Call::on(name, &self.window.allocation, &[])
    }
}

impl<T: Element, D: Dimension> GlobalArray<T, D> {
    /// Collective. An array of zeros in [regular blocks](Distribution::blocks).
    pub fn new(team: &Team, shape: impl IntoDimension<Dim = D>) -> Result<Self> {
        Self::distributed(team, shape, &Distribution::blocks())
    }

    /// Collective. An array of zeros. If the members' shapes or distributions differ, all get an
    /// error.
    pub fn distributed(
        team: &Team,
        shape: impl IntoDimension<Dim = D>,
        distribution: &Distribution,
    ) -> Result<Self> {
        Self::made_by(
            "GlobalArray::new",
            team,
            shape.into_dimension(),
            distribution,
        )
    }

    /// A program's call cannot take the place of one with another `name`, and so gets no handle.
    fn made_by(name: &str, team: &Team, shape: D, distribution: &Distribution) -> Result<Self> {
        let call = Call::named(name).with_element(T::TYPE);
        Storage::new(&mut team.begin(call)?, shape.slice(), distribution).map(Self::wrap)
    }

    /// Collective. An array of zeros with the team, shape and distribution of this one.
    pub fn zeros_like(&self) -> Result<Self> {
        Self::distributed(
            self.team(),
            dimension::<D>(self.shape()),
            self.distribution(),
        )
    }

    /// The same array, with a number of axes that is checked at run time. Not collective.
    pub fn into_dyn(self) -> GlobalArray<T, IxDyn> {
        GlobalArray::wrap(self.storage)
    }

    fn wrap(storage: Storage<T>) -> Self {
        Self {
            storage,
            dimension: PhantomData,
        }
    }

    /// The team that holds it.
    pub fn team(&self) -> &Team {
        &self.storage.team
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.storage.grid.shape
    }

    /// The distribution that it was made with.
    pub fn distribution(&self) -> &Distribution {
        &self.storage.distribution
    }

    /// The elements that `rank` owns. Not collective.
    pub fn share(&self, rank: usize) -> Result<Share> {
        self.team().world_rank(rank)?;
        Ok(self.storage.grid.share(rank))
    }

    /// The rank that owns the element at `index`. Not collective.
    pub fn owner(&self, index: impl AsRef<[usize]>) -> Result<usize> {
        Ok(self.storage.grid.locate(index.as_ref())?.0)
    }

    /// The ranks that own elements of `patch`, ascending. Not collective.
    pub fn owners(&self, patch: impl SliceArg<D>) -> Result<Vec<usize>> {
        slices::owners(&self.storage.grid, patch.as_ref())
    }
}

impl<T: Element, D> std::fmt::Debug for GlobalArray<T, D> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Storage { grid, team, .. } = &self.storage;
        let (shape, ranks) = (&grid.shape, team.size());
        write!(
            formatter,
            "GlobalArray({shape:?} of {}, {ranks} ranks)",
            T::TYPE
        )
    }
}

fn dimension<D: Dimension>(lengths: &[usize]) -> D {
    let mut dimension = D::zeros(lengths.len());
    dimension.slice_mut().copy_from_slice(lengths);
    dimension
}

#[cold]
fn invalid(message: String) -> Error {
    Error::Invalid(message)
}
