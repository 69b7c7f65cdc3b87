use super::dense::Dense;
use super::interface::HEADROOM;
use super::{Choice, Codec, Compression, Family, Subject};
use crate::layout::LowRank;
use crate::{Error, Result};

const MAX_RANK: usize = 256;

impl Compression {
    pub(crate) fn is_low_rank(self) -> bool {
        Self::new(&LowRankFamily, self.parameter) == self
    }

    /// PowerSGD: sends each matrix as `rank` pairs of a column and a row, from 1 to 256.
    ///
    /// A large matrix takes far less than a bit for each value, and a step takes five exchanges in
    /// place of three. A tensor for which 4 bits are no larger, such as a vector, goes at 4 bits.
    pub fn low_rank(rank: usize) -> Result<Self> {
        if (1..=MAX_RANK).contains(&rank) {
            return Ok(Self::new(&LowRankFamily, rank as f64));
        }
        let reason = format!("the rank {rank} is not from 1 to {MAX_RANK}");
        Err(Error::setting("compression", reason))
    }
}

/// This family's parameter is the rank.
pub(super) struct LowRankFamily;

impl Family for LowRankFamily {
    fn names(&self) -> &'static str {
        "lowrank[:RANK]"
    }

    fn name(&self, rank: f64) -> String {
        format!("lowrank:{rank}")
    }

    fn parse(&self, name: &str) -> Option<Result<Compression>> {
        let rank = match name.strip_prefix("lowrank")? {
            "" => 4,
            rest => rest.strip_prefix(':')?.parse().ok()?,
        };
        Some(Compression::low_rank(rank))
    }

    fn fit(&self, plain: Choice, subject: Subject) -> Choice {
        let len = subject.shape.num_elements();
        subject.smallest_matrix(plain, |Choice { width, .. }| {
            plain.compression.parameter as usize * (len / width + width) * plain.precision.bytes()
        })
    }

    fn low_rank(&self, choice: Choice, len: usize) -> Option<LowRank> {
        Some(LowRank {
            rows: len.checked_div(choice.width)?,
            width: choice.width,
            rank: choice.compression.parameter as usize,
            precision: choice.precision,
        })
    }

    /// Only the factors travel, and they are sent dense.
    fn codec(&self, choice: Choice) -> Box<dyn Codec> {
        Box::new(Dense {
            precision: choice.precision,
            headroom: HEADROOM,
        })
    }
}
