//! Patches of a `.npy` file, which may be larger than memory.

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use ndarray::{Order, SliceInfoElem};

use super::header::{FileHeader, data_bytes};
use super::{agree, extents, replace};
use crate::array::grid::MAX_AXES;
use crate::array::mapping::Mapping;
use crate::array::patch::check_shape;
use crate::array::{Patch, PatchMut, invalid};
use crate::team::Call;
use crate::{Element, Result, Team};

/// A NumPy `.npy` file of elements `T`, to read and write in patches. Each rank moves only the
/// elements that it owns, through a few MiB of scratch, so the file may be of any size.
///
/// All members must see the same file. If one cannot do its part, all get the same
/// [`Error::Io`](crate::Error::Io), which names the file and the cause.
///
/// ```no_run
/// # use farspan::array::{GlobalArray, NpyFile, s};
/// # farspan::run(|world| {
/// let file = NpyFile::<f64>::open(world, "frames.npy")?;
/// let mut frame = GlobalArray::new(world, &file.shape()[1..])?;
/// for time in 0..file.shape()[0] {
///     file.read(s![time, .., ..], &mut frame)?;
///     frame.map(f64::sqrt)?;
///     file.write(s![time, .., ..], &frame)?;
/// }
/// # Ok(())
/// # })?;
/// # Ok::<(), farspan::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct NpyFile<T> {
    path: PathBuf,
    shape: Vec<usize>,
    element: PhantomData<T>,
}

impl<T: Element> NpyFile<T> {
    fn new(path: &Path, shape: Vec<usize>) -> Self {
        Self {
            path: std::path::absolute(path).unwrap_or_else(|_| path.to_owned()),
            shape,
            element: PhantomData,
        }
    }

    /// Collective. Checks the file as [`load_npy`](crate::array::GlobalArray::load_npy) does.
    pub fn open(team: &Team, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let collective = &mut team.begin(Call::named("NpyFile::open").with_element(T::TYPE))?;
        let opened = FileHeader::open(path, T::TYPE, None, false).map_err(Into::into);
        let (header, _) = agree(collective, "open", path, opened)?;
        Ok(Self::new(path, header.shape))
    }

    /// Collective. Makes a file of zeros, which replaces any old one. Most file systems give it
    /// room only as it is written.
    pub fn create(
        team: &Team,
        path: impl AsRef<Path>,
        shape: impl AsRef<[usize]>,
        order: Order,
    ) -> Result<Self> {
        let (path, shape) = (path.as_ref(), shape.as_ref());
        let call = Call::named("NpyFile::create").with_element(T::TYPE);
        let collective = &mut team.begin(call.with_arguments(shape))?;
        collective.sync()?;
        let bytes = data_bytes(T::TYPE, shape);
        if !(1..=MAX_AXES).contains(&shape.len()) || bytes > isize::MAX as usize / 2 {
            return Err(invalid(format!(
                "a file has 1 to {MAX_AXES} axes and less than 4 EiB, so not the shape {shape:?}"
            )));
        }
        replace::<T>(
            collective,
            ("create", path),
            (shape, order),
            &|header, file| {
                if team.rank() == 0 {
                    file.set_len(header.data_start + bytes as u64)?;
                }
                Ok(())
            },
        )?;
        Ok(Self::new(path, shape.to_vec()))
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Each call opens the file anew, which is when NFS shows a rank what others have written.
    fn reopen(&self, writes: bool) -> Result<(FileHeader, File)> {
        let (header, file) = FileHeader::open(&self.path, T::TYPE, None, writes)?;
        if header.shape != self.shape {
            let (old, new) = (&self.shape, header.shape);
            let fault = format!("its shape has changed from {old:?} to {new:?}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, fault).into());
        }
        Ok((header, file))
    }

    /// Collective over the team of `array`. Moves the elements of the file's `patch`.
    fn transfer(&self, doing: &str, patch: &[SliceInfoElem], array: &Patch<T>) -> Result<()> {
        let name = format!("NpyFile::{doing}");
        let collective = &mut array.begin(&name, &[], (&self.shape, patch))?;
        let selected = Mapping::whole(&self.shape).sliced(patch)?;
        check_shape(&name, &selected.shape, array.shape())?;
        let writes = doing == "write";
        let (header, file) = agree(collective, doing, &self.path, self.reopen(writes))?;
        let moved = match writes {
            true => extents::write(&file, &header, &selected, array)
                .and_then(|()| Ok(file.sync_data()?)),
            false => extents::read(&file, &header, &selected, array),
        };
        agree(collective, doing, &self.path, moved)
    }

    /// [Collective](PatchMut#collective-operations) over the team of `into`. Copies the file's
    /// `patch`, written with [`s!`](ndarray::s), into an array or patch of its shape.
    pub fn read<'a>(
        &self,
        patch: impl AsRef<[SliceInfoElem]>,
        into: impl Into<PatchMut<'a, T>>,
    ) -> Result<()> {
        self.transfer("read", patch.as_ref(), &into.into().0)
    }

    /// [Collective](PatchMut#collective-operations) over the team of `from`. Copies an array or
    /// patch into the file's `patch`, and returns when it is on disk. The file is changed in place,
    /// so after a failure the patch may be partly written.
    pub fn write<'a>(
        &self,
        patch: impl AsRef<[SliceInfoElem]>,
        from: impl Into<Patch<'a, T>>,
    ) -> Result<()> {
        self.transfer("write", patch.as_ref(), &from.into())
    }
}
