//! NumPy's `.npy` files, of which each rank reads or writes only the elements that it owns.

mod extents;
mod file;
mod header;
mod replace;

use std::fs::File;
use std::io;
use std::path::Path;

pub use file::NpyFile;
use header::FileHeader;
use ndarray::{Dimension, Order};
use replace::Replacement;

use super::mapping::Mapping;
use super::{Distribution, GlobalArray, Storage};
use crate::team::{Call, Collective};
use crate::{Element, Result, Team};

/// Gives every member the error of the first that has one, so that none goes on alone.
fn agree<R>(
    collective: &mut Collective,
    doing: &str,
    path: &Path,
    outcome: Result<R>,
) -> Result<R> {
    // A report is one digit for the kind of error, and the message.
    let report = outcome.as_ref().err().map(|error| {
        let place = match collective.team.rank() {
            0 => String::new(),
            rank => format!(" on rank {rank}"),
        };
        format!(
            "{}cannot {doing} {}{place}: {error}",
            kind_of(error),
            path.display()
        )
    });
    let Some(report) = collective.first_text(report.as_deref())? else {
        return outcome;
    };
    let kind = KINDS[usize::from(report.as_bytes()[0] - b'0')];
    Err(io::Error::new(kind, &report[1..]).into())
}

/// The kinds of error that callers tell apart.
const KINDS: [io::ErrorKind; 5] = [
    io::ErrorKind::Other,
    io::ErrorKind::NotFound,
    io::ErrorKind::PermissionDenied,
    io::ErrorKind::InvalidData,
    io::ErrorKind::StorageFull,
];

fn kind_of(error: &crate::Error) -> usize {
    let is_its = |kind: &_| matches!(error, crate::Error::Io(error) if error.kind() == *kind);
    KINDS.iter().position(is_its).unwrap_or(0)
}

/// Collective. Makes a file with this shape, which each rank may `write` to, and then puts it in
/// the place of `path`.
fn replace<T: Element>(
    collective: &mut Collective,
    (doing, path): (&str, &Path),
    (shape, order): (&[usize], Order),
    write: &dyn Fn(&FileHeader, &File) -> Result<()>,
) -> Result<()> {
    // Ranks that disagreed on the order would write over each other, so rank 0 decides.
    let mine = [order.is_column_major().into(), Replacement::random_tag()];
    let choice = collective.all_gather(mine)?[0];
    let is_first = collective.team.rank() == 0;
    let prepare = || {
        let (header, text) = FileHeader::new(T::TYPE, shape, choice[0] == 1)?;
        let replacement = Replacement::new(path, choice[1])?;
        if is_first {
            replacement.create(&text)?;
        }
        Ok((header, replacement))
    };
    let (header, replacement) = agree(collective, doing, path, prepare())?;
    let write = || {
        let file = replacement.open()?;
        write(&header, &file)?;
        Ok(file.sync_all()?)
    };
    agree(collective, doing, path, write())?;
    let finished = if is_first {
        replacement.finish()
    } else {
        Ok(())
    };
    agree(collective, doing, path, finished.map_err(Into::into))
}

impl<T: Element> Storage<T> {
    fn load(
        team: &Team,
        path: &Path,
        axes: Option<usize>,
        distribution: &Distribution,
    ) -> Result<Self> {
        let collective = &mut team.begin(Call::named("load_npy").with_element(T::TYPE))?;
        let opened = FileHeader::open(path, T::TYPE, axes, false).map_err(Into::into);
        let (header, file) = agree(collective, "load", path, opened)?;
        let storage = Self::new(collective, &header.shape, distribution)?;
        let everything = Mapping::whole(&header.shape);
        let read = extents::read(&file, &header, &everything, &storage.whole());
        agree(collective, "load", path, read).map(|()| storage)
    }

    fn save(&self, path: &Path, order: Order) -> Result<()> {
        let collective = &mut self.team.begin(self.call("save_npy"))?;
        collective.quiesce()?;
        let whole = self.whole();
        let write = |header: &_, file: &_| extents::write(file, header, &whole.mapping, &whole);
        replace::<T>(collective, ("save", path), (whole.shape(), order), &write)
    }
}

/// # Files
///
/// Both methods are collective, and all members must see the same file. If one cannot do its
/// part, all get the same [`Error::Io`](crate::Error::Io), which names the file and the cause.
/// [`NpyFile`] reads and writes patches of a file.
impl<T: Element, D: Dimension> GlobalArray<T, D> {
    /// Reads a NumPy `.npy` file, in C or Fortran order and of either byte order. Its element type
    /// must be `T`, and it must have the axes of `D`.
    pub fn load_npy(
        team: &Team,
        path: impl AsRef<Path>,
        distribution: &Distribution,
    ) -> Result<Self> {
        Storage::load(team, path.as_ref(), D::NDIM, distribution).map(Self::wrap)
    }

    /// Writes a NumPy `.npy` file, in C ([`Order::C`]) or Fortran ([`Order::F`]) order.
    ///
    /// The data go to a new file in the same directory, which replaces the old one only once it is
    /// complete and on disk. So a failed save leaves the old file whole.
    pub fn save_npy(&self, path: impl AsRef<Path>, order: Order) -> Result<()> {
        self.storage.save(path.as_ref(), order)
    }
}
