//! What `mpirun` and `srun` tell a process through its environment.

/// The number of ranks that a launcher has started. An `mpirun` may run inside a Slurm step, and
/// then knows better, so Slurm's comes last.
const SIZE_VARIABLES: [&str; 4] = [
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "PMI_SIZE",
    SLURM_SIZE,
];
const SLURM_SIZE: &str = "SLURM_STEP_NUM_TASKS";
/// The process's own rank, for launchers that do not publish the size.
const RANK_VARIABLES: [&str; 3] = ["PMIX_RANK", "PMI_RANK", "PMI_ID"];

/// The first of `names` that is set to a number.
fn first_number(names: &[&'static str]) -> Option<(&'static str, usize)> {
    let read = |&name| Some((name, std::env::var(name).ok()?.parse().ok()?));
    names.iter().find_map(read)
}

/// A variable which shows that an MPI launcher has started this process.
pub fn mpi_launcher_variable() -> Option<&'static str> {
    // A batch script and an interactive shell are Slurm steps too, but have no sibling tasks.
    let size = first_number(&SIZE_VARIABLES).filter(|&size| size != (SLURM_SIZE, 1));
    Some(size.or_else(|| first_number(&RANK_VARIABLES))?.0)
}

/// Call if `MPI_COMM_WORLD` has one rank. Fails if the launcher has started more: MPI then has not
/// understood its launcher, and each process would do the whole work, or compute nonsense.
pub fn check_launched_alone() -> crate::Result<()> {
    let (name, value, started) =
        match (first_number(&SIZE_VARIABLES), first_number(&RANK_VARIABLES)) {
            (Some((name, size @ 2..)), _) => (name, size, size.to_string()),
            (None, Some((name, rank @ 1..))) => (name, rank, "several".to_owned()),
            _ => return Ok(()),
        };
    let is_slurm = |name| std::env::var(name).is_ok_and(|size| size == value.to_string());
    let remedy = if is_slurm(SLURM_SIZE) {
        "give srun the plug-in that this MPI needs, such as `srun --mpi=pmix` or `--mpi=pmi2` \
         (`srun --mpi=list` shows them), or use the mpirun of the MPI that this program was built \
         with. For separate jobs of one rank, start each with `mpirun -n 1`"
    } else {
        "use the mpirun of the MPI that this program was built with"
    };
    Err(crate::Error::Start(format!(
        "the launcher started {started} processes ({name}={value}) but MPI sees only one: {remedy}"
    )))
}
