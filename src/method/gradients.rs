//! Every rank steps its inner optimizer on the mean of the gradients.

use super::{Algorithm, Context, Stepped};
use crate::Result;
use crate::collective::Contribution;
use crate::comm::Call;

pub(crate) struct Gradients;

impl Algorithm for Gradients {
    fn mean(&mut self, own: Result<Contribution>, context: &mut Context) -> Result<Stepped> {
        let Some(summation) = context.agree(Call::Step, own)? else {
            return Ok(Stepped::Skipped);
        };
        Ok(Stepped::Taken(Some(context.sum(summation)?)))
    }
}
