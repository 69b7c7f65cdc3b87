//! Which ranks share a machine.

/// The ranks of each machine, in rising order. The machines are in the order of their first ranks.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Hosts(Vec<Vec<usize>>);

impl Hosts {
    /// Groups the ranks by what [`Communicator::host`](crate::Communicator::host) says on each.
    pub fn new(labels: &[usize]) -> Self {
        let mut hosts: Vec<Vec<usize>> = Vec::new();
        for (rank, label) in labels.iter().enumerate() {
            match hosts.iter_mut().rfind(|ranks| labels[ranks[0]] == *label) {
                Some(ranks) => ranks.push(rank),
                None => hosts.push(vec![rank]),
            }
        }
        Self(hosts)
    }

    /// Each of so many ranks on a host of its own.
    pub fn apart(ranks: usize) -> Self {
        Self((0..ranks).map(|rank| vec![rank]).collect())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn host_of(&self, rank: usize) -> usize {
        let host = self.0.iter().position(|ranks| ranks.contains(&rank));
        host.expect("every rank has a host")
    }

    pub fn ranks_of(&self, host: usize) -> &[usize] {
        &self.0[host]
    }

    /// Into how many shares a host's traffic is cut: one for each rank of the fullest host.
    pub fn rails(&self) -> usize {
        self.0.iter().map(Vec::len).max().unwrap_or(1)
    }

    /// The rank of `host` that carries `rail` to the other hosts.
    pub fn leader(&self, host: usize, rail: usize) -> usize {
        self.0[host][rail % self.0[host].len()]
    }
}
