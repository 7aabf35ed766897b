//! `.npy` files.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use farspan::array::ndarray::{Ix2, arr2};
use farspan::array::{Distribution, GlobalArray, NpyFile, Order, s};
use farspan::{Complex32, Error, Result, Team};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::embedded::Embedded;
use crate::random::{self, Array, assert_holds, for_each_seed};
use crate::refusals::assert_refused;

/// Collective. Lends `body` the path of a file in a new directory.
fn with_path(team: &Team, body: &mut dyn FnMut(&Path) -> Result<()>) -> Result<()> {
    let mut tag = [fastrand::u64(..)];
    team.broadcast(0, &mut tag)?;
    let directory: PathBuf = std::env::temp_dir().join(format!("farspan-test-{:x}", tag[0]));
    on_first(team, &|| fs::create_dir(&directory))?;
    body(&directory.join("array.npy"))?;
    on_first(team, &|| fs::remove_dir_all(&directory))
}

/// Collective.
fn on_first(team: &Team, action: &dyn Fn() -> std::io::Result<()>) -> Result<()> {
    team.barrier()?;
    if team.rank() == 0 {
        action()?;
    }
    team.barrier()
}

/// A file as NumPy writes it, in the format with that major `version`.
fn npy(version: u8, descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let text = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}");
    let length_bytes = if version == 1 { 2 } else { 4 };
    let width = (text.len() + 9 + length_bytes).next_multiple_of(64) - 9 - length_bytes;
    let text = format!("{text:width$}\n");
    let length = &text.len().to_le_bytes()[..length_bytes];
    [
        b"\x93NUMPY",
        &[version, 0][..],
        length,
        text.as_bytes(),
        data,
    ]
    .concat()
}

pub fn files_agree_with_ndarray(world: &Team) -> Result<()> {
    for_each_seed(world, 8, |team, rng| {
        let shape = random::shape(rng);
        let (array, model) = random::array(team, rng, &shape)?;
        let (order, flag, in_order) = match rng.bool() {
            true => (Order::F, "'fortran_order': True", model.t()),
            false => (Order::C, "'fortran_order': False", model.view()),
        };
        let data: Vec<u8> = in_order.iter().flat_map(|n| n.to_ne_bytes()).collect();
        let distribution = random::distribution(rng, &shape, team.size());
        with_path(team, &mut |path| {
            array.save_npy(path, order)?;
            let bytes = fs::read(path)?;
            let length = usize::from(u16::from_le_bytes([bytes[8], bytes[9]]));
            let (header, saved) = bytes.split_at(10 + length);
            assert!(String::from_utf8_lossy(header).contains(flag));
            assert_eq!(saved, data);
            assert_holds(&Array::load_npy(team, path, &distribution)?, &model);
            Ok(())
        })
    })
}

pub fn numpy_forms_load(world: &Team) -> Result<()> {
    let parts = (1..=12).map(|part| part as f32);
    let little: Vec<u8> = parts.clone().flat_map(f32::to_le_bytes).collect();
    let big: Vec<u8> = parts.flat_map(f32::to_be_bytes).collect();
    let (by_rows, by_columns) = ([[1, 3, 5], [7, 9, 11]], [[1, 5, 9], [3, 7, 11]]);
    let forms = [
        (npy(1, "'<c8'", "False", "(2, 3)", &little), by_rows),
        (npy(2, "'>c8'", "True", "(2, 3)", &big), by_columns),
        (npy(3, "'>c8'", "False", "(2L, 3L)", &big), by_rows),
    ];
    with_path(world, &mut |path| {
        for (bytes, reals) in &forms {
            on_first(world, &|| fs::write(path, bytes))?;
            let array =
                GlobalArray::<Complex32, Ix2>::load_npy(world, path, &Distribution::blocks())?;
            let expected = arr2(reals).mapv(|re| Complex32::new(re as f32, re as f32 + 1.0));
            assert_eq!(array.get(s![.., ..])?, expected);
        }
        Ok(())
    })
}

pub fn bad_files_name_their_fault(world: &Team) -> Result<()> {
    let file = |descr, shape| npy(1, descr, "False", shape, &[0; 48]);
    let (good, nested) = (file("'<f8'", "(2, 3)"), "[".repeat(999));
    let cases = [
        (file("'<f4'", "(2, 3)"), "holds float32, but float64 is"),
        (file("'<i8'", "(2, 3)"), "holds int64"),
        (file("'|O'", "(2, 3)"), "holds Python objects"),
        (file("[('x', '<f8')]", "(2, 3)"), "holds records"),
        (file(&nested, "(2, 3)"), "holds records"),
        (file("'<f8'", "(6,)"), "the number of axes must be 2"),
        (file("'<f8'", "(2, 4)"), "64 bytes of data, but it has 48"),
        (file("'<f8'", "(1099511627776, 1099511627776)"), "cut short"),
        (
            file("'<f8'", "(18446744073709551616, 1)"),
            "not a .npy file",
        ),
        (file("'<f8'", "(-2, 3)"), "not a .npy file"),
        (file("'<f8'", "(2, 3"), "not a .npy file"),
        (
            file("'<f8'", "(0, 9223372036854775807)"),
            "too large to address",
        ),
        (file("'<f8'", "(0 2, 3)"), "not a .npy file"),
        (file("'<f8'", "(1, 03)"), "not a .npy file"),
        (file("'<f8'", "(2, 3]"), "not a .npy file"),
        (file("'<f8'", "(2, 3), 'shape': (3, 2)"), "not a .npy file"),
        (
            file("'<f8'", "(2, 3), 'strides': (8, 16)"),
            "not a .npy file",
        ),
        (file("'<f8'", "(2, 3)\x1b[2J"), r"(2, 3)\u{1b}[2J"),
        (file("'é'", "(2, 3)"), "holds the type"),
        (good[..9].to_vec(), "does not end within 9 bytes"),
        (good[..40].to_vec(), "does not end within 40 bytes"),
        (Vec::new(), "it is empty"),
        (b"1.0,2.0\n3.0,4.0\n".to_vec(), "not a .npy file"),
        (b"PK\x03\x04".to_vec(), ".npz"),
    ];
    let load =
        |path: &Path| GlobalArray::<f64, Ix2>::load_npy(world, path, &Distribution::blocks());
    with_path(world, &mut |path| {
        assert!(matches!(load(path), Err(Error::Io(error)) if error.kind() == ErrorKind::NotFound));
        assert_refused(load(path), path.to_str().unwrap());
        assert_refused(load(path.parent().unwrap()), "not a regular file");
        for (bytes, phrase) in &cases {
            on_first(world, &|| fs::write(path, bytes))?;
            assert_refused(load(path), phrase);
        }
        Ok(())
    })
}

pub fn a_failed_save_leaves_the_old_file(world: &Team) -> Result<()> {
    let array = Array::new(world, &[60_000][..])?;
    with_path(world, &mut |path| {
        let link = path.with_file_name("link.npy");
        on_first(world, &|| {
            fs::write(path, "old")?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o640))?;
            symlink(path, &link)
        })?;
        let nowhere = path.with_file_name("missing/array.npy");
        assert_refused(array.save_npy(nowhere, Order::C), "No such file");

        // The last rank runs into its limit halfway through its part.
        let limit = getrlimit(Resource::Fsize);
        if world.rank() == world.size() - 1 {
            // SAFETY: ignoring a signal runs no code.
            unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
            let current = Some(220_000);
            setrlimit(Resource::Fsize, Rlimit { current, ..limit }).unwrap();
        }
        let outcome = array.save_npy(&link, Order::C);
        setrlimit(Resource::Fsize, limit).unwrap();
        assert_refused(outcome, "File too large");
        world.barrier()?;
        assert_eq!(fs::read(path)?, b"old");
        assert_eq!(fs::read_dir(path.parent().unwrap())?.count(), 2);

        array.save_npy(&link, Order::C)?;
        let saved = fs::metadata(path)?;
        assert!(link.is_symlink() && saved.len() > 240_000);
        assert_eq!(saved.permissions().mode() & 0o777, 0o640);
        Ok(())
    })
}

pub fn patches_of_files_agree_with_ndarray(world: &Team) -> Result<()> {
    for_each_seed(world, 8, |team, rng| {
        let shape = random::shape(rng);
        let (array, mut model) = random::array(team, rng, &shape)?;
        with_path(team, &mut |path| {
            array.save_npy(path, [Order::C, Order::F][rng.usize(..2)])?;
            let (file, mut patch) = (NpyFile::open(team, path)?, random::patch(rng, &shape));
            patch.retain(|entry| shape.len() < 7 || !entry.is_new_axis());
            let mut selected = model.slice_mut(&patch[..]);
            let mut part = Embedded::new(team, rng, selected.shape(), |rng| rng.i32(..99))?;
            let old = selected.to_owned();
            file.write(&patch, part.patch())?;
            selected.assign(&part.expected());
            part.assign(&old)?;
            file.read(&patch, part.patch_mut())?;
            part.expected().assign(&selected);
            part.check();
            assert_holds(
                &Array::load_npy(team, path, &Distribution::blocks())?,
                &model,
            );
            Ok(())
        })
    })
}

pub fn files_may_be_larger_than_memory(world: &Team) -> Result<()> {
    with_path(world, &mut |path| {
        // It has 1 TiB, of which the file system stores a few pages.
        let file = NpyFile::<i32>::create(world, path, [1 << 19, 1 << 19], Order::C)?;
        let mut corner = GlobalArray::new(world, [3, 5])?;
        corner.fill(7)?;
        file.write(s![-2.., -4..], corner.patch(s![..2, ..4])?)?;
        NpyFile::open(world, path)?.read(s![-3.., -5..], &mut corner)?;
        let row = [0, 7, 7, 7, 7];
        assert_eq!(corner.get(s![.., ..])?, arr2(&[[0; 5], row, row]));
        assert_refused(file.read(s![..3, ..4], &mut corner), "the shape [3, 4]");
        assert_refused(file.write(s![1 << 19, ..], &corner), "out of bounds");
        assert_refused(NpyFile::<f64>::open(world, path), "it holds int32");
        assert_refused(
            NpyFile::<i32>::create(world, path, [1 << 40; 2], Order::C),
            "4 EiB",
        );

        let data = [1, 2].map(i32::to_be_bytes).concat();
        on_first(world, &|| {
            fs::write(path, npy(1, "'>i4'", "False", "(2,)", &data))
        })?;
        assert_refused(
            file.read(s![..3, ..5], &mut corner),
            "its shape has changed",
        );
        NpyFile::open(world, path)?.write(s![1], corner.patch(s![2, 2])?)?;
        assert!(fs::read(path)?.ends_with(&[0, 0, 0, 1, 0, 0, 0, 7]));
        Ok(())
    })
}
