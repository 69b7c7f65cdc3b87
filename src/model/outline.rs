//! Compares the ranks' models without drawing their lazy weights.

use burn::module::{Module, Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};

use super::walk::{Kind, Visit, walk};
use crate::comm::{Description, odd_one_out};
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
pub(crate) struct Outline {
    entries: Vec<Entry>,
    #[serde(skip)]
    has_lazy_floats: bool,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    name: String,
    /// Before the weights are drawn the shape may be transposed, as for a column-major `Linear`.
    shape: Vec<usize>,
    /// The type is known only once the weights are drawn.
    dtype: Option<DType>,
}

impl Outline {
    pub fn of(model: &impl Module) -> Self {
        let tensors = walk(model, Describer);
        let is_lazy_float =
            |(kind, entry): &(Kind, Entry)| *kind == Kind::Float && entry.dtype.is_none();
        Self {
            has_lazy_floats: tensors.iter().any(is_lazy_float),
            entries: tensors.into_iter().map(|(_, entry)| entry).collect(),
        }
    }

    /// Whether all float parameters are drawn. A frozen layer's integers are always lazy.
    pub fn is_drawn(&self) -> bool {
        !self.has_lazy_floats
    }

    /// Checks every rank's names and shapes against the majority's.
    pub fn check_alike(outlines: &[Self]) -> Result<()> {
        let is_drawn =
            |outline: &Self, index: usize| Some(outline.entries.get(index)?.dtype.is_some());
        let line = |(index, entry): (usize, &Entry)| {
            let mut shape = entry.shape.clone();
            let other_state = Some(entry.dtype.is_none());
            if outlines
                .iter()
                .any(|other| is_drawn(other, index) == other_state)
            {
                shape.sort_unstable();
            }
            format!("{} {shape:?}", entry.name)
        };
        let describe =
            |outline: &Self| Description(outline.entries.iter().enumerate().map(line).collect());
        odd_one_out(outlines, describe, Description::difference)
    }

    /// Checks the weights that any rank has drawn against the types and shapes of rank 0's.
    pub fn check_drawn(outlines: &[Self], tensors: Vec<(DType, &[usize])>) -> Result<()> {
        if tensors.len() != outlines[0].entries.len() {
            return Err(Error::bytes_from(0, "the weights do not fit the model"));
        }
        let show = |(dtype, shape): (DType, &[usize])| format!("{shape:?} {}", dtype.name());
        for (rank, outline) in outlines.iter().enumerate() {
            for (entry, &usual) in outline.entries.iter().zip(&tensors) {
                let drawn = entry.dtype.map(|dtype| (dtype, entry.shape.as_slice()));
                if let Some(odd) = drawn.filter(|&drawn| drawn != usual) {
                    let difference =
                        format!("its {} is {}, not {}", entry.name, show(odd), show(usual));
                    return Err(Error::RankMismatch {
                        rank,
                        reference: 0,
                        difference,
                    });
                }
            }
        }
        Ok(())
    }
}

struct Describer;

impl Visit for Describer {
    type Output = (Kind, Entry);

    fn visit<const D: usize, K: Basic>(
        &mut self,
        path: String,
        kind: Kind,
        param: &Param<Tensor<D, K>>,
    ) -> Self::Output
    where
        Tensor<D, K>: Parameter,
    {
        let adjective = match kind {
            Kind::Float => "",
            Kind::Int => "integer ",
            Kind::Bool => "boolean ",
        };
        let entry = Entry {
            name: format!("{adjective}parameter `{path}`"),
            shape: param.lazy_shape().to_vec(),
            dtype: param.is_initialized().then(|| param.dtype()),
        };
        (kind, entry)
    }
}
