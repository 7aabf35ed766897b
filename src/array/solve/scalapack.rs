//! The solvers' routines on all members, with a ScaLAPACK that is loaded at run time.

use std::ffi::{c_char, c_int, c_void};
use std::sync::{LazyLock, Mutex, MutexGuard};

use farspan_accumulate::ElementType;
use libloading::Library;
use mpi::ffi::MPI_Comm;

use super::{Backend, Matrix};
use crate::array::float::{is_complex, narrow};
use crate::array::{Distribution, Float, invalid};
use crate::boot::mpi::{Comm, MpiUse};
use crate::team::Call;
use crate::{Op, Result, Team};

const BLOCK: usize = 64;

/// Debian builds one for each MPI. Other systems have one, for the MPI that they have chosen.
static LIBRARY: LazyLock<Result<Library, String>> = LazyLock::new(|| {
    let is_open_mpi = mpi::environment::library_version().is_ok_and(|at| at.contains("Open MPI"));
    let debian = format!(
        "libscalapack-{}.so",
        if is_open_mpi { "openmpi" } else { "mpich" }
    );
    let names = [
        format!("{debian}.2.2"),
        debian,
        "libscalapack.so".to_owned(),
    ];
    // SAFETY: the library's initializers have no preconditions.
    let library = names
        .iter()
        .find_map(|name| unsafe { Library::new(name) }.ok());
    library.ok_or_else(|| format!("none of {} could be loaded", names.join(", ")))
});

/// BLACS keeps its grids in global variables.
static IN_USE: Mutex<()> = Mutex::new(());

/// # Safety
/// `F` is the type of the function.
unsafe fn function<F: Copy>(name: &str) -> F {
    let library = LIBRARY.as_ref().expect("a grid has loaded the library");
    // SAFETY: the type is right, and the library is never unloaded.
    let symbol = unsafe { library.get::<F>(name.as_bytes()) };
    *symbol.unwrap_or_else(|error| panic!("ScaLAPACK lacks {name}: {error}"))
}

/// Calls a Fortran routine for the type `$type`. It takes its arguments by address, and after them
/// the length of each option letter.
macro_rules! fortran {
    ($type:ty, $name:expr, [$($letter:expr),*], $($argument:expr),*) => {{
        let kind = match <$type>::TYPE {
            ElementType::F32 => 's',
            ElementType::F64 => 'd',
            ElementType::C32 => 'c',
            _ => 'z',
        };
        function::<unsafe extern "C" fn(
            $(fortran!(@for $letter, *const c_char),)*
            $(fortran!(@for $argument, *const c_void),)*
            $(fortran!(@for $letter, usize),)*
        )>(&format!("p{kind}{}_", $name))(
            $($letter.as_ptr(),)*
            $($argument as *const _ as *const c_void,)*
            $({ let _ = $letter; 1 },)*
        )
    }};
    (@for $unused:expr, $type:ty) => { $type };
}

/// The team as a BLACS grid, whose ranks go down its columns.
pub(super) struct ProcessGrid<'a> {
    team: &'a Team,
    rows: usize,
    columns: usize,
    comm: Comm,
    handle: c_int,
    context: c_int,
    _only_thread: MutexGuard<'static, ()>,
    _only_in_mpi: Option<MutexGuard<'static, ()>>,
    _mpi: MpiUse,
}

impl<'a> ProcessGrid<'a> {
    /// Collective. There is none in a job that MPI did not start.
    pub(super) fn new(team: &'a Team) -> Result<Option<Self>> {
        let Some(mpi) = team.runtime().boot.mpi() else {
            return Ok(None);
        };
        // Waiting for the lock could deadlock with a rank whose threads came in another order.
        let guard = IN_USE.try_lock().ok();
        let fault = match &*LIBRARY {
            Err(fault) => Some(&fault[..]),
            Ok(_) if !mpi.may_call() => Some("MPI's thread level allows only the main thread"),
            Ok(_) => guard.is_none().then_some("another thread is in a solver"),
        };
        let fault =
            fault.map(|fault| format!("cannot use ScaLAPACK on rank {}: {fault}", team.rank()));
        if let Some(fault) = (team.begin(Call::named("ScaLAPACK"))?).first_text(fault.as_deref())? {
            return Err(invalid(fault));
        }
        let (mpi_use, only_in_mpi) = (MpiUse::new()?, mpi.exclude_waits());
        let members = (0..team.size()).map(|rank| Ok(team.world_rank(rank)? as c_int));
        let comm = mpi.include(&members.collect::<Result<Vec<_>>>()?)?;
        let rows = (1..=team.size().isqrt()).rfind(|&rows| team.size().is_multiple_of(rows));
        let rows = rows.unwrap_or(1);
        let columns = team.size() / rows;
        // SAFETY: these are the types of BLACS's C interface, and the communicator has the grid's size.
        let (handle, context) = unsafe {
            let handle =
                function::<unsafe extern "C" fn(MPI_Comm) -> c_int>("Csys2blacs_handle")(comm.0);
            let mut context = handle;
            let start: unsafe extern "C" fn(*mut c_int, *const c_char, c_int, c_int) =
                function("Cblacs_gridinit");
            start(&mut context, c"C".as_ptr(), rows as c_int, columns as c_int);
            (handle, context)
        };
        Ok(Some(Self {
            team,
            rows,
            columns,
            comm,
            handle,
            context,
            _only_thread: guard.expect("no rank has found a fault"),
            _only_in_mpi: only_in_mpi,
            _mpi: mpi_use,
        }))
    }

    /// The most rows and columns that a rank has of a matrix, in whole blocks.
    fn most(&self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        let most = |len: usize, parts: usize| len.div_ceil(BLOCK * parts) * BLOCK;
        [most(rows, self.rows), most(columns, self.columns)]
    }

    /// This rank's elements of a matrix, and its descriptor.
    fn describe<T: Float>(&self, matrix: &Matrix<T>) -> Result<(*mut T, [c_int; 9])> {
        let (columns, rows) = (matrix.0.shape()[0], matrix.0.shape()[1]);
        integer(self.most([rows, columns]).iter().product())?;
        let mut own = matrix.0.raw_local();
        let (block, leading) = (BLOCK as c_int, integer(own.shape()[1].max(1))?);
        let (rows, columns) = (integer(rows)?, integer(columns)?);
        let descriptor = [1, self.context, rows, columns, block, block, 0, 0, leading];
        Ok((own.as_mut_ptr(), descriptor))
    }

    /// Collective. The `info` of a routine, which is 0 only if it was on all ranks.
    fn agree(&self, info: c_int) -> Result<usize> {
        assert!(info >= 0, "ScaLAPACK refused argument {}", -info);
        let mut info = [info as usize];
        self.team
            .all_reduce_in_place(Op::Max, &mut info)
            .map(|()| info[0])
    }
}

/// The numbers that can fail here are the same on all ranks.
fn integer(count: usize) -> Result<c_int> {
    c_int::try_from(count).map_err(|_| {
        invalid(format!(
            "ScaLAPACK counts in 32 bits, but a rank would need {count} elements; use more ranks"
        ))
    })
}

impl Drop for ProcessGrid<'_> {
    fn drop(&mut self) {
        // SAFETY: these are the types of BLACS's C interface, and nothing uses the grid again.
        unsafe {
            function::<unsafe extern "C" fn(c_int)>("Cblacs_gridexit")(self.context);
            function::<unsafe extern "C" fn(c_int)>("Cfree_blacs_system_handle")(self.handle);
        }
        // SAFETY: `new` made the communicator for this grid alone. A failure only leaks it.
        let _ = unsafe { self.comm.free() };
    }
}

/// The first row or column, in Fortran's count.
const FIRST: &c_int = &1;

impl<T: Float> Backend<T> for ProcessGrid<'_> {
    fn distribution(&self) -> Distribution {
        Distribution::cyclic([BLOCK; 2]).parts([self.columns, self.rows])
    }

    fn cholesky(&self, a: &mut Matrix<T>) -> Result<Option<usize>> {
        let ((a, of_a), mut info) = (self.describe(a)?, 0);
        // SAFETY: the descriptor is that of the matrix, which no other rank touches meanwhile.
        unsafe {
            fortran!(
                T,
                "potrf",
                [c"L"],
                &of_a[2],
                a,
                FIRST,
                FIRST,
                &of_a,
                &raw mut info
            )
        };
        Ok(self.agree(info)?.checked_sub(1))
    }

    fn solve_triangular(&self, l: &Matrix<T>, is_adjoint: bool, b: &mut Matrix<T>) -> Result<()> {
        let ((l, of_l), (b, of_b)) = (self.describe(l)?, self.describe(b)?);
        let form = if is_adjoint { c"C" } else { c"N" };
        // SAFETY: the descriptors are those of the matrices, which no other rank touches meanwhile.
        unsafe {
            fortran! {
                T, "trsm", [c"L", c"L", form, c"N"], &of_b[2], &of_b[3], &T::ONE,
                l, FIRST, FIRST, &of_l, b, FIRST, FIRST, &of_b
            }
        };
        Ok(())
    }

    fn solve(&self, a: &mut Matrix<T>, sides: &mut Matrix<T>) -> Result<()> {
        let mut pivots = vec![0 as c_int; a.0.shape()[0] + BLOCK];
        let ((a, of_a), (b, of_b), mut info) = (self.describe(a)?, self.describe(sides)?, 0);
        // SAFETY: the descriptors are those of the matrices, which no other rank touches meanwhile,
        // and there is a pivot for each local row and for a block more.
        unsafe {
            fortran! {
                T, "gesv", [], &of_b[2], &of_b[3], a, FIRST, FIRST, &of_a, pivots.as_mut_ptr(),
                b, FIRST, FIRST, &of_b, &raw mut info
            }
        };
        match self.agree(info)? {
            0 => Ok(()),
            _ => sides.0.fill(narrow(f64::NAN.into())),
        }
    }

    fn eigh(&self, a: &mut Matrix<T>, vectors: &mut Matrix<T>) -> Result<Option<Vec<f64>>> {
        // The routines' own workspace queries leave out what their subroutines need. These sizes
        // are above both. The real workspace is counted in real numbers, whatever `T` is.
        let order = a.0.shape()[0];
        let [rows, columns] = self.most([order; 2]);
        let panels = 3 * order + (rows + columns + 4 * BLOCK) * BLOCK;
        let reals = 1 + 9 * order + (2 + usize::from(is_complex::<T>())) * rows * columns + panels;
        let integers = 7 * order + 8 * self.columns + 2 + 2 * BLOCK;
        let lengths = [integer(reals)?, integer(panels)?, integer(integers)?];
        let real_bytes = size_of::<T>() / (1 + usize::from(is_complex::<T>()));
        let window = super::workspace(self.team, reals * real_bytes)?;
        let reals = window.own_bytes().as_ptr();
        let (mut panels, mut integers) = (vec![T::default(); panels], vec![0 as c_int; integers]);
        let (panels, integers) = (panels.as_mut_ptr(), integers.as_mut_ptr());
        let (mut values, mut info) = (vec![0.0_f64; order], 0);
        let ((a, of_a), (z, of_z)) = (self.describe(a)?, self.describe(vectors)?);
        // SAFETY: the descriptors are those of the matrices, which no other rank touches meanwhile,
        // and each workspace has the length that is given for it.
        unsafe {
            match is_complex::<T>() {
                true => fortran! {
                    T, "heevd", [c"V", c"L"], &of_a[2], a, FIRST, FIRST, &of_a, values.as_mut_ptr(),
                    z, FIRST, FIRST, &of_z, panels, &lengths[1], reals, &lengths[0],
                    integers, &lengths[2], &raw mut info
                },
                false => fortran! {
                    T, "syevd", [c"V", c"L"], &of_a[2], a, FIRST, FIRST, &of_a, values.as_mut_ptr(),
                    z, FIRST, FIRST, &of_z, reals, &lengths[0], integers, &lengths[2], &raw mut info
                },
            }
        }
        if real_bytes == size_of::<f32>() {
            let singles: &[f32] = &bytemuck::cast_slice(&values)[..order];
            values = singles.iter().map(|&value| value.into()).collect();
        }
        self.team.broadcast(0, &mut values)?;
        Ok((self.agree(info)? == 0).then_some(values))
    }
}
