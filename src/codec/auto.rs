use super::{Choice, Codec, Compression, Family, Subject};
use crate::{Error, Result};

/// What `auto` may pick, from the mildest to the strongest that is safe under Adam.
const CANDIDATES: [&str; 6] = ["none", "bf16", "scaled4", "scaled3", "scaled2", "signs"];

impl Compression {
    /// Lets the optimizer choose, for [`Method::Gradients`](crate::Method::Gradients).
    ///
    /// It starts with the default codec, and times the link and your compute for five steps. It then takes
    /// the mildest of `none`, `bf16`, `scaled4`, `scaled3`, `scaled2` and `signs` whose exchange adds at
    /// most a tenth to a step, or signs if none does. It chooses again if the link changes for long.
    ///
    /// [`compression`](crate::CompressedOptimizer::compression) tells the choice, and rank 0 logs
    /// the reason. The choice follows a clock, so two runs of one seed may differ.
    pub fn auto() -> Self {
        Self::new(&AutoFamily, 0.0)
    }

    pub(crate) fn candidates() -> [Self; CANDIDATES.len()] {
        CANDIDATES.map(|name| name.parse().expect("it is a codec's name"))
    }

    /// Returns `auto` as it is once it has picked the candidate of this index.
    pub(crate) fn picking(candidate: usize) -> Self {
        Self::new(&AutoFamily, (candidate + 1) as f64)
    }

    pub(crate) fn is_auto(self) -> bool {
        Self::new(&AutoFamily, self.parameter) == self
    }

    /// The index of the candidate that `auto` has picked.
    pub(crate) fn pick(self) -> Option<usize> {
        (self.parameter as usize)
            .checked_sub(1)
            .filter(|_| self.is_auto())
    }

    /// The codec that `auto` stands for at present. Any other compression stands for itself.
    pub(crate) fn resolved(self) -> Self {
        match self.pick() {
            Some(candidate) => Self::candidates()[candidate],
            None if self.is_auto() => Self::default(),
            None => self,
        }
    }
}

/// The parameter of `auto` counts the candidates from 1, and is zero before the first pick.
pub(super) struct AutoFamily;

impl Family for AutoFamily {
    fn names(&self) -> &'static str {
        "auto"
    }

    fn name(&self, parameter: f64) -> String {
        match (parameter as usize).checked_sub(1) {
            Some(candidate) => format!("auto:{}", CANDIDATES[candidate]),
            None => self.names().into(),
        }
    }

    fn parse(&self, name: &str) -> Option<Result<Compression>> {
        let pick = match name.strip_prefix("auto")? {
            "" => return Some(Ok(Compression::auto())),
            // Checkpoints of the first releases may hold these picks.
            ":8bit" | ":4bit" => "scaled4",
            rest => rest.strip_prefix(':')?,
        };
        let candidate = CANDIDATES.iter().position(|&name| name == pick);
        Some(candidate.map(Compression::picking).ok_or_else(|| {
            let reason = format!("auto picks from {}, not `{pick}`", CANDIDATES.join(", "));
            Error::setting("compression", reason)
        }))
    }

    fn fit(&self, plain: Choice, subject: Subject) -> Choice {
        let picked = plain.compression.resolved();
        picked.fitted(plain.precision, subject)
    }

    fn codec(&self, _: Choice) -> Box<dyn Codec> {
        unreachable!("`fit` has put another codec in its place")
    }
}
