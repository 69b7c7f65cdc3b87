//! Every rank steps its inner optimizer on the mean of the gradients.

use super::{Algorithm, Context};
use crate::Result;
use crate::collective::Contribution;
use crate::comm::Call;
use crate::model::Flat;

pub(crate) struct Gradients;

impl Algorithm for Gradients {
    fn mean(&mut self, own: Result<Contribution>, context: &mut Context) -> Result<Option<Flat>> {
        let Some(summation) = context.agree(Call::Step, own)? else {
            return Ok(None);
        };
        let means = context.sum(summation)?;
        context.reducer.counts.steps += 1;
        Ok(Some(means))
    }
}
