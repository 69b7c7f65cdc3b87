//! Tells whether a launcher such as `mpirun` started this process as one of several.

use std::env;

use crate::{Error, Result};

/// The variables for the number of processes and for the rank within the host, as set by Open MPI,
/// by MVAPICH, by MPICH and Intel MPI, and by Slurm's `srun`. The first that is present counts,
/// since `mpirun` can itself run inside a Slurm step.
const VARIABLES: [[&str; 2]; 4] = [
    ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"],
    ["PMI_SIZE", "MPI_LOCALRANKID"],
    ["SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];

/// This variable allows separate runs, as a sweep wants.
const OPT_OUT: &str = "BURN_COMPRESS_SEPARATE_RUNS";

pub(super) fn number(variable: &str) -> Option<usize> {
    env::var(variable).ok()?.trim().parse().ok()
}

/// The launcher's variables, and the number of processes.
fn launcher() -> Option<([&'static str; 2], usize)> {
    VARIABLES
        .into_iter()
        .find_map(|variables| Some((variables, number(variables[0])?)))
}

#[cfg(all(unix, feature = "train"))]
pub(crate) fn is_launched() -> bool {
    launcher().is_some()
}

#[cfg(feature = "mpi")]
pub(super) fn local_rank() -> Option<usize> {
    launcher().and_then(|([_, local_rank], _)| number(local_rank))
}

/// Fails if this process is about to train alone beside its siblings.
pub(super) fn refuse_separate_runs(remedy: &str) -> Result<()> {
    let is_wanted = number(OPT_OUT) == Some(1);
    match launcher() {
        Some(([name, _], size)) if size > 1 && !is_wanted => Err(Error::launch(format!(
            "a launcher started {size} processes ({name}), and each would train a copy of its \
             own; {remedy}, or set {OPT_OUT}=1 if that is what you want"
        ))),
        _ => Ok(()),
    }
}
