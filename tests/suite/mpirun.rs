//! The command line of the launcher that belongs to the linked MPI: Open MPI or MPICH.

#![cfg(all(unix, feature = "mpi", feature = "flex"))]

use std::env;
use std::sync::LazyLock;

use burn_compress::mpi;

static PROGRAM: LazyLock<String> = LazyLock::new(|| env::var("MPIRUN").unwrap_or("mpirun".into()));

/// Whether the library's name and version start so.
pub fn mpi_is(start: &str) -> bool {
    let version = mpi::environment::library_version().unwrap();
    version.starts_with(start)
}

/// `options` is for Open MPI.
fn with<'a>(ranks: &'a str, options: &[&'a str]) -> Vec<&'a str> {
    let mut words = vec![PROGRAM.as_str(), "--bind-to", "none", "-np", ranks];
    if mpi_is("Open MPI") {
        words.extend(["--allow-run-as-root", "--oversubscribe"]);
        words.extend(options.iter().flat_map(|line| line.split(' ')));
    }
    words
}

pub fn mpirun(ranks: &str) -> Vec<&str> {
    with(ranks, &[])
}

const TCP: &str = "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include 127.0.0.0/8";

/// MPICH stays on shared memory.
pub fn over_tcp(ranks: &str) -> Vec<&str> {
    with(ranks, &[TCP])
}

pub fn with_ulfm(ranks: &str) -> Vec<&str> {
    let ulfm = "--with-ft ulfm --mca btl_tcp_flags send,inplace --mca async_mpi_finalize 1";
    with(ranks, &[TCP, ulfm])
}

/// It is known before MPI starts, and stays when others are lost.
pub fn launched_rank() -> usize {
    let rank = env::var("OMPI_COMM_WORLD_RANK").or(env::var("PMI_RANK"));
    rank.unwrap().parse().unwrap()
}
