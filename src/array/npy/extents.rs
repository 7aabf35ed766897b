//! Moving a rank's own elements of a patch to or from a patch of a file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::header::FileHeader;
use crate::array::Patch;
use crate::array::grid::{Axes, for_each_index, row_major};
use crate::array::mapping::Mapping;
use crate::array::tiles::{self, Indices, Tiling, lengths};
use crate::{Element, Result};

const TILE_BYTES: usize = 4 << 20;
/// Reading through a gap up to this long is faster than another system call.
const SHORT_GAP: u64 = 2048;

/// Bytes of the file, ascending.
type Extents = [Range<u64>];

/// The bytes of the file that hold a `tile`, in its row-major order.
fn extents(header: &FileHeader, selected: &Mapping, tile: &[Indices]) -> Result<Vec<Range<u64>>> {
    let size = header.element.bytes();
    let mut shape = Axes::from(&header.shape[..]);
    let mut maps = selected.axes.clone();
    if header.fortran {
        shape.reverse();
        maps.reverse();
    }
    let (mut origin, mut strides) = (
        header.data_start as usize,
        Axes::from_elem(size, tile.len()),
    );
    for (map, stride) in maps.iter().zip(row_major(&shape)) {
        origin += map.at(0) * stride as usize * size;
        if let Some(axis) = map.follows {
            strides[axis] = map.step as usize * stride as usize * size;
        }
    }
    let mut extents = Vec::<Range<u64>>::new();
    let mut add = |start: usize, count: usize| {
        let (start, end) = (start as u64, (start + count * size) as u64);
        match extents.last_mut() {
            Some(before) if before.end == start => before.end = end,
            _ => extents.push(start..end),
        }
    };
    let (inner, outer) = tile
        .split_last()
        .map_or((Indices::range(0..1), tile), |at| (*at.0, at.1));
    let step = strides.last().copied().unwrap_or(size);
    for_each_index(&lengths(outer), |index| {
        let offset = |axis: usize| outer[axis].at(index[axis]) * strides[axis];
        let row = origin + (0..outer.len()).map(offset).sum::<usize>();
        for run in inner.runs() {
            match step == size {
                true => add(row + run.start * size, run.len()),
                false => run.for_each(|at| add(row + at * step, 1)),
            }
        }
        Ok(())
    })?;
    Ok(extents)
}

/// What is done with a tile of a patch, its extents, and room for its elements.
type Visit<'a, T> = &'a mut dyn FnMut(&Patch<T>, &[Indices], &Extents, &mut [T]) -> Result<()>;

fn for_each_tile<T: Element>(
    header: &FileHeader,
    selected: &Mapping,
    patch: &Patch<T>,
    each: Visit<T>,
) -> Result<()> {
    // Both patches are turned so that their row-major order runs forwards through the file.
    let mut order = selected.storage_order();
    if header.fortran {
        let added = order.partition_point(|&axis| selected.followers(axis).next().is_none());
        order[added..].reverse();
    }
    let mut mappings = [selected, &patch.mapping].map(|mapping| mapping.permuted(&order));
    for map in mappings[0].axes.clone() {
        if let Some(axis) = map.follows.filter(|_| map.step < 0) {
            mappings = mappings.map(|mapping| mapping.reversed(axis));
        }
    }
    let ([selected, mapping], mut values) = (mappings, Vec::new());
    let patch = patch.with(mapping);
    for owned in patch.owned() {
        // Each element may need an extent of its own.
        let most = TILE_BYTES / size_of::<T>().max(size_of::<Range<u64>>());
        let sides = tiles::sides(&lengths(&owned), most);
        for tile in Tiling::new(&owned, &sides).tiles() {
            values.resize(tiles::volume(&tile), T::default());
            each(
                &patch,
                &tile,
                &extents(header, &selected, &tile)?,
                &mut values,
            )?;
        }
    }
    Ok(())
}

/// Fills `packed` from the extents, of which near neighbours share one read into `spanned`.
fn read_extents(
    file: &File,
    mut extents: &Extents,
    mut packed: &mut [u8],
    spanned: &mut Vec<u8>,
) -> io::Result<()> {
    while let [first, ..] = extents {
        let is_near = |pair: &&Extents| {
            pair[1].start - pair[0].end <= SHORT_GAP
                && pair[1].end - first.start <= TILE_BYTES as u64
        };
        let (near, rest) = extents.split_at(1 + extents.windows(2).take_while(is_near).count());
        if let [_, .., last] = near {
            spanned.resize((last.end - first.start) as usize, 0);
            file.read_exact_at(spanned, first.start)?;
        }
        for extent in near {
            let part = packed.split_off_mut(..(extent.end - extent.start) as usize);
            let part = part.expect("the extents add up to the tile");
            let start = (extent.start - first.start) as usize;
            match near.len() {
                1 => file.read_exact_at(part, extent.start)?,
                _ => part.copy_from_slice(&spanned[start..start + part.len()]),
            }
        }
        extents = rest;
    }
    Ok(())
}

/// Fills this rank's elements of `patch`, which has the shape of `selected`.
pub(super) fn read<T: Element>(
    file: &File,
    header: &FileHeader,
    selected: &Mapping,
    patch: &Patch<T>,
) -> Result<()> {
    let mut spanned = Vec::new();
    for_each_tile(
        header,
        selected,
        patch,
        &mut |patch, tile, extents, values| {
            let bytes = bytemuck::cast_slice_mut(values);
            read_extents(file, extents, bytes, &mut spanned)?;
            header.convert(bytes);
            patch.put_tile(tile, values)
        },
    )?;
    // Other ranks may get these elements as soon as all have agreed.
    patch.team().fence_all()
}

/// Writes this rank's elements of `patch`, which has the shape of `selected`.
pub(super) fn write<T: Element>(
    file: &File,
    header: &FileHeader,
    selected: &Mapping,
    patch: &Patch<T>,
) -> Result<()> {
    for_each_tile(
        header,
        selected,
        patch,
        &mut |patch, tile, extents, values| {
            patch.get_tile(tile, values)?;
            let bytes = bytemuck::cast_slice_mut(values);
            header.convert(bytes);
            let mut packed = &*bytes;
            extents.iter().try_for_each(|extent| {
                let part = packed.split_off(..(extent.end - extent.start) as usize);
                Ok(file.write_all_at(part.expect("the extents add up to the tile"), extent.start)?)
            })
        },
    )
}
