//! Tells whether a launcher such as `mpirun` started this process as one of several.

use std::env;

use crate::{Error, Result};

/// Set by Open MPI, by MPICH and Intel MPI, by MVAPICH, and by Slurm's `srun`.
const SIZE_VARIABLES: [&str; 4] = [
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
];

/// For those who do want separate runs, as in a sweep.
const OPT_OUT: &str = "BURN_COMPRESS_SEPARATE_RUNS";

/// Fails if this process is about to train alone beside its siblings.
pub(super) fn refuse_separate_runs(remedy: &str) -> Result<()> {
    let size_of = |name| Some((name, env::var(name).ok()?.trim().parse::<usize>().ok()?));
    let is_wanted = env::var_os(OPT_OUT).is_some_and(|value| value == "1");
    // The first counts, since `mpirun` can itself run inside a Slurm step.
    match SIZE_VARIABLES.into_iter().find_map(size_of) {
        Some((name, size)) if size > 1 && !is_wanted => Err(Error::launch(format!(
            "a launcher started {size} processes ({name}), and each would train a copy of its \
             own; {remedy}, or set {OPT_OUT}=1 if that is what you want"
        ))),
        _ => Ok(()),
    }
}
