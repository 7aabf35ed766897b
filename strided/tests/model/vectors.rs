use farspan_strided::{LayoutError, Places, Vector, copy_vector};
use fastrand::Rng;

use crate::reference::check_vector;
use crate::{extreme, for_seeds, noise};

/// Random places, with their list kept in `indices`, and the offset of each piece.
fn random_places<'a>(
    rng: &mut Rng,
    piece_bytes: usize,
    indices: &'a mut [usize],
) -> (Places<'a>, Vec<usize>) {
    if rng.u8(..3) == 0 {
        return (
            Places::Packed,
            (0..indices.len())
                .map(|piece| piece * piece_bytes)
                .collect(),
        );
    }
    let (origin, unit, spacing) = (extreme(rng), rng.usize(..10), 1 << rng.u8(..3));
    let steps: Vec<_> = indices.iter().map(|_| spacing * rng.usize(..50)).collect();
    for (index, &step) in indices.iter_mut().zip(&steps) {
        *index = origin.wrapping_add(step);
    }
    (
        Places::Listed {
            indices,
            origin,
            unit,
        },
        steps.iter().map(|step| step * unit).collect(),
    )
}

#[test]
fn vectors_match_the_model() {
    for_seeds(3000, |rng| {
        let (piece_bytes, count) = (rng.usize(1..40), rng.usize(1..80));
        let (mut src_list, mut dst_list) = (vec![0; count], vec![0; count]);
        let (src_places, from) = random_places(rng, piece_bytes, &mut src_list);
        let (dst_places, to) = random_places(rng, piece_bytes, &mut dst_list);
        let vector = Vector::new(piece_bytes, count, src_places, dst_places).unwrap();
        let vector = [vector, vector.with_dst_summary()][rng.usize(..2)];

        let span = |at: &[usize]| *at.iter().min().unwrap()..at.iter().max().unwrap() + piece_bytes;
        let (src_len, dst_len) = (span(&from).end, span(&to).end);
        assert_eq!(vector.check_src(src_len), Ok(span(&from)));
        assert_eq!(vector.check_dst(dst_len), Ok(span(&to)));
        let short = rng.usize(..dst_len);
        let Err(LayoutError::PieceOutOfBounds { piece, .. }) = vector.check_dst(short) else {
            panic!("{vector:?} passed for {short} bytes");
        };
        assert_eq!(
            Some(piece),
            to.iter().position(|at| at + piece_bytes > short)
        );
        for align in [1, 2, 3, 8] {
            assert_eq!(
                vector.dst_is_aligned(align),
                to.iter().all(|at| at % align == 0)
            );
        }

        let (src, mut dst) = (noise(rng, src_len), noise(rng, dst_len + 64));
        let mut expected = dst.clone();
        for (piece, (&from, &to)) in from.iter().zip(&to).enumerate() {
            assert_eq!(
                (vector.src_offset(piece), vector.dst_offset(piece)),
                (from, to)
            );
            (0..piece_bytes).for_each(|byte| expected[to + byte] = src[from + byte]);
        }
        // SAFETY: both sides were checked above.
        unsafe { copy_vector(&vector, src.as_ptr(), dst.as_mut_ptr()) };
        assert_eq!(dst, expected);
    });
}

#[test]
fn extreme_vectors_are_refused_exactly_when_they_do_not_fit() {
    for_seeds(20_000, |rng| {
        let indices: Vec<_> = (0..rng.u8(..4)).map(|_| extreme(rng)).collect();
        let listed = Places::Listed {
            indices: &indices,
            origin: extreme(rng),
            unit: extreme(rng),
        };
        for (places, count) in [(listed, indices.len()), (Places::Packed, extreme(rng))] {
            check_vector(extreme(rng), count, places, extreme(rng), rng.usize(1..=8));
        }
    });
}

#[test]
fn indices_that_wrap_into_bounds_are_refused() {
    for index in [99, 100 + (1 << 61), usize::MAX] {
        let listed = Places::Listed {
            indices: &[100, index],
            origin: 100,
            unit: 8,
        };
        let error = LayoutError::PieceOutOfBounds {
            piece: 1,
            index,
            len: 4096,
        };
        assert_eq!(
            Vector::new(8, 2, listed, listed).unwrap().check_src(4096),
            Err(error)
        );
    }
}

#[test]
fn lists_and_sizes_are_validated() {
    let listed = Places::Listed {
        indices: &[1, 2],
        origin: 0,
        unit: 8,
    };
    let error = LayoutError::ListLength {
        count: 3,
        listed: 2,
    };
    assert_eq!(Vector::new(8, 3, Places::Packed, listed), Err(error));
    let error = LayoutError::SizeOverflow {
        count: 2,
        size: 1 << 62,
    };
    assert_eq!(Vector::new(1 << 62, 2, listed, listed), Err(error));

    let empty = Vector::new(0, 2, listed, listed).unwrap();
    assert_eq!(empty.check_dst(0), Ok(0..0));
    empty.for_each_piece(|_, _| panic!("an empty transfer has no pieces"));
}
