//! NumPy's `.npy` files, of which each rank reads or writes only the elements that it owns.

mod header;
mod replace;

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use header::FileHeader;
use ndarray::{Dimension, Order};
use replace::Replacement;

use super::grid::{Axes, for_each_index, for_each_tile, lengths};
use super::{Distribution, GlobalArray, Share, Storage};
use crate::team::{Call, Collective};
use crate::{Element, Layout, Result, Team};

const TILE_BYTES: usize = 4 << 20;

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

/// Some of a rank's elements, in the file's order.
struct FileTile {
    /// In the rank's storage.
    layout: Layout,
    /// The bytes of the file that hold them.
    extents: Vec<Range<u64>>,
}

impl FileTile {
    fn for_each(
        own: &Share,
        header: &FileHeader,
        each: &mut dyn FnMut(Self) -> Result<()>,
    ) -> Result<()> {
        fn turn<V>(mut axes: Axes<V>, header: &FileHeader) -> Axes<V> {
            if header.fortran {
                axes.reverse();
            }
            axes
        }
        let axes = turn(own.axes.clone(), header);
        let shape = turn(header.shape[..].into(), header);
        let strides = turn(own.strides(), header);
        let (last, size) = (axes.len() - 1, header.element.bytes());
        let local_shape = turn(own.shape().into(), header);
        for_each_tile(&local_shape, TILE_BYTES / size, &mut |tile| {
            let mut extents = Vec::<Range<u64>>::new();
            for_each_index(&lengths(&tile[..last]), |row| {
                let row = (0..last).fold(0, |outer, axis| {
                    outer * shape[axis] + axes[axis].at(tile[axis].start + row[axis])
                });
                let byte =
                    |column| header.data_start + ((row * shape[last] + column) * size) as u64;
                for run in axes[last].runs(tile[last].clone()) {
                    match extents.last_mut() {
                        Some(before) if before.end == byte(run.start) => before.end = byte(run.end),
                        _ => extents.push(byte(run.start)..byte(run.end)),
                    }
                }
                Ok(())
            })?;
            let position = own.position(&turn(tile.into(), header));
            let layout = Layout::new(position, lengths(tile), &strides)?;
            each(Self { layout, extents })
        })
    }

    /// Hands `each` the parts of the packed tile, with their offsets in the file.
    fn split(
        &self,
        mut packed: &mut [u8],
        each: &dyn Fn(&mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<()> {
        self.extents.iter().try_for_each(|extent| {
            let part = packed.split_off_mut(..(extent.end - extent.start) as usize);
            each(part.expect("the extents add up to the tile"), extent.start)
        })
    }
}

impl<T: Element> Storage<T> {
    fn load(
        team: &Team,
        path: &Path,
        axes: Option<usize>,
        distribution: &Distribution,
    ) -> Result<Self> {
        let collective = &mut team.begin(Call::named("load_npy").with_element(T::TYPE))?;
        let opened = FileHeader::open(path, T::TYPE, axes).map_err(Into::into);
        let (header, file) = agree(collective, "load", path, opened)?;
        let storage = Self::new(collective, &header.shape, distribution)?;
        let mut values = Vec::new();
        let read = FileTile::for_each(&storage.own(), &header, &mut |tile| {
            values.resize(tile.layout.len(), T::default());
            let bytes = bytemuck::cast_slice_mut(&mut values);
            tile.split(bytes, &|part, offset| file.read_exact_at(part, offset))?;
            header.make_native(bytes);
            team.put(storage.window.at(team.rank(), &tile.layout)?, &values)
        });
        // Other ranks may get these elements as soon as all have agreed.
        let read = read.and_then(|()| team.fence_all());
        agree(collective, "load", path, read).map(|()| storage)
    }

    fn save(&self, path: &Path, order: Order) -> Result<()> {
        let team = &self.team;
        let collective = &mut team.begin(self.call("save_npy", []))?;
        collective.quiesce()?;
        // Ranks that disagreed on the order would write over each other, so rank 0 decides.
        let mine = [order.is_column_major().into(), Replacement::random_tag()];
        let choice = collective.all_gather(mine)?[0];
        let is_first = team.rank() == 0;
        let prepare = || {
            let (header, text) = FileHeader::new(T::TYPE, &self.grid.shape, choice[0] == 1)?;
            let replacement = Replacement::new(path, choice[1])?;
            if is_first {
                replacement.create(&text)?;
            }
            Ok((header, replacement))
        };
        let (header, replacement) = agree(collective, "save", path, prepare())?;
        let write = || {
            let (file, mut values) = (replacement.open()?, Vec::new());
            FileTile::for_each(&self.own(), &header, &mut |tile| {
                values.resize(tile.layout.len(), T::default());
                team.get(self.window.at(team.rank(), &tile.layout)?, &mut values)?;
                let bytes = bytemuck::cast_slice_mut(&mut values);
                Ok(tile.split(bytes, &|part, offset| file.write_all_at(part, offset))?)
            })?;
            Ok(file.sync_all()?)
        };
        agree(collective, "save", path, write())?;
        let finished = if is_first {
            replacement.finish()
        } else {
            Ok(())
        };
        agree(collective, "save", path, finished.map_err(Into::into))
    }
}

/// # Files
///
/// Both methods are collective, and all members must see the same file. If one cannot do its
/// part, all get the same [`Error::Io`](crate::Error::Io), which names the file and the cause.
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
