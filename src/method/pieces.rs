//! Makes one rank's share of an optimizer's state out of any other shares, or out of the whole.
//!
//! A share is Burn's record of an optimizer, in which each parameter's tensors have the values of one
//! stripe. Entries whose names begin with two underscores say which stripe, and hold our own arrays.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use burn::tensor::{Bytes, DType, Shape, Tensor, TensorData};
use burn_pack::Scalar;

use crate::BoxError;
use crate::compat::OptimizerState;
use crate::model::{Parameter, probe};
use crate::ops::flat;

pub(crate) const START: &str = "__start";
pub(crate) const END: &str = "__end";
/// The exact weights, and the coding error that waits for a later step.
pub(crate) const ARRAYS: [&str; 2] = ["__exact", "__deferred"];

/// The mean of a tensor comes from about this many values of each share.
const SAMPLE_LEN: usize = 1 << 12;

/// The wanted stripe of one tensor, as far as it has come.
pub(crate) struct Patchwork {
    index: usize,
    dtype: DType,
    bytes: Vec<u8>,
    /// Counted from the start of the stripe.
    covered: Vec<Range<usize>>,
    sample: Vec<u8>,
}

impl Patchwork {
    /// `base` with the values that have come.
    pub fn over(self, base: Tensor<1>) -> Tensor<1> {
        let (is_whole, dtype) = (self.is_whole(), base.dtype());
        let own: Tensor<1> =
            flat::cast(flat::upload(self.bytes, self.dtype, &base.device()), dtype);
        if is_whole {
            return own;
        }
        let lay = |base: Tensor<1>, range: Range<usize>| {
            base.slice_assign(range.clone(), own.clone().slice(range))
        };
        self.covered
            .into_iter()
            .filter(|range| !range.is_empty())
            .fold(base, lay)
    }

    fn is_whole(&self) -> bool {
        self.covered.iter().map(Range::len).sum::<usize>() * self.dtype.size() == self.bytes.len()
    }

    /// What no share had takes the mean of the others. Zeros would make Adam's next steps several times too large.
    fn filled(mut self) -> Result<Vec<u8>, BoxError> {
        if self.is_whole() {
            return Ok(self.bytes);
        }
        let size = self.dtype.size();
        let count = self.sample.len() / size;
        let sample = TensorData::try_from_bytes_vec(self.sample, [count], self.dtype)?;
        let mean = TensorData::new(vec![sample.iter::<f64>().sum::<f64>() / count as f64], [1])
            .convert_dtype(self.dtype);
        for (index, value) in self.bytes.chunks_mut(size).enumerate() {
            if !self.covered.iter().any(|range| range.contains(&index)) {
                value.copy_from_slice(mean.as_bytes());
            }
        }
        Ok(self.bytes)
    }
}

pub(crate) struct Assembly<'a> {
    parameters: &'a [Parameter],
    /// The wanted stripe of each.
    stripes: &'a [Range<usize>],
    /// All that needs no cutting.
    kept: OptimizerState,
    patchworks: BTreeMap<String, Patchwork>,
    /// Whether anything has been cut or left out.
    pub has_changed: bool,
    /// Whether any share had another stripe than the wanted one.
    pub has_other_stripes: bool,
}

pub(crate) struct Assembled {
    pub state: OptimizerState,
    /// For each of [`ARRAYS`], by the parameter's index.
    pub arrays: [BTreeMap<usize, Patchwork>; 2],
}

impl<'a> Assembly<'a> {
    pub fn new(parameters: &'a [Parameter], stripes: &'a [Range<usize>]) -> Self {
        Self {
            parameters,
            stripes,
            kept: OptimizerState::default(),
            patchworks: BTreeMap::new(),
            has_changed: false,
            has_other_stripes: false,
        }
    }

    /// The shape of the wanted stripe of a parameter.
    pub fn shape_of(&self, index: usize) -> Shape {
        probe::piece_shape(&self.parameters[index].shape, self.stripes[index].len())
    }

    /// `share` must have today's ids.
    pub fn add(&mut self, mut share: OptimizerState) -> Result<(), BoxError> {
        let ids = self.parameters.iter().enumerate().rev();
        let indices: HashMap<String, usize> = ids
            .map(|(index, one)| (one.id.val().to_string(), index))
            .collect();
        let mut held = HashMap::new();
        for (id, &index) in &indices {
            let mut edge = |name| {
                share
                    .scalars
                    .remove(&format!("{id}.{name}"))
                    .map(usize::try_from)
                    .transpose()
            };
            let len = self.parameters[index].len();
            let (start, end) = (edge(START)?, edge(END)?);
            let stripe = start.unwrap_or(0)..end.unwrap_or(len);
            if stripe.start > stripe.end || stripe.end > len {
                return Err(
                    format!("`{}` has no values {stripe:?}", self.parameters[index].path).into(),
                );
            }
            self.has_other_stripes |= start.is_some() && stripe != self.stripes[index];
            held.insert(index, stripe);
        }
        let stripes = self.stripes;
        let index_of = |name: &str| indices.get(name.split('.').next()?).copied();
        let is_wanted = |name: &str| index_of(name).is_none_or(|index| !stripes[index].is_empty());
        self.has_changed |= share.scalars.keys().any(|name| !is_wanted(name));
        for (name, value) in share
            .scalars
            .into_iter()
            .filter(|(name, _)| is_wanted(name))
        {
            self.kept.scalars.entry(name).or_insert(value);
        }
        self.kept
            .paths
            .extend(share.paths.into_iter().filter(|(id, _)| is_wanted(id)));
        for tensor in share
            .tensors
            .into_iter()
            .filter(|tensor| is_wanted(&tensor.name))
        {
            match index_of(&tensor.name) {
                Some(index) => self.add_tensor(tensor, index, held[&index].clone())?,
                None => self.kept.tensors.push(tensor),
            }
        }
        Ok(())
    }

    fn add_tensor(
        &mut self,
        tensor: burn_pack::Tensor,
        index: usize,
        held: Range<usize>,
    ) -> Result<(), BoxError> {
        let (wanted, parameter, len) = (
            self.stripes[index].clone(),
            &self.parameters[index],
            tensor.shape.num_elements(),
        );
        let is_ours = ARRAYS.iter().any(|array| tensor.name.ends_with(array));
        // An optimizer that came with state has all of it until its first step.
        let held = if len == parameter.len() { 0..len } else { held };
        let is_whole = [held.len(), wanted.len()] == [parameter.len(); 2];
        // An optimizer that has stepped this very share does not say which stripe it has.
        let is_in_shape = held.len() == parameter.len() && tensor.shape == self.shape_of(index);
        if !is_ours && (is_whole || is_in_shape) {
            self.kept.tensors.retain(|other| other.name != tensor.name);
            self.kept.tensors.push(tensor);
            return Ok(());
        }
        let (name, dtype, _, _, bytes) = tensor.into_parts()?;
        let size = dtype.size();
        let misfit = || {
            format!(
                "the state of `{}` cannot be cut into other shares; is it of another optimizer?",
                parameter.path
            )
        };
        let new = || Patchwork {
            index,
            dtype,
            bytes: vec![0; wanted.len() * size],
            covered: Vec::new(),
            sample: Vec::new(),
        };
        let patchwork = self.patchworks.entry(name).or_insert_with(new);
        if len != held.len()
            || bytes.len() != len * size
            || dtype != patchwork.dtype
            || !dtype.is_float()
        {
            return Err(misfit().into());
        }
        self.has_changed = true;
        let values = bytes.chunks(size).step_by((len / SAMPLE_LEN) | 1);
        patchwork.sample.extend(values.flatten());
        let both = held.start.max(wanted.start)..held.end.min(wanted.end);
        if !both.is_empty() {
            let from = |start: usize| (both.start - start) * size..(both.end - start) * size;
            patchwork.bytes[from(wanted.start)].copy_from_slice(&bytes[from(held.start)]);
            patchwork
                .covered
                .push(both.start - wanted.start..both.end - wanted.start);
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Assembled, BoxError> {
        let mut arrays = [BTreeMap::new(), BTreeMap::new()];
        for (name, patchwork) in std::mem::take(&mut self.patchworks) {
            let (index, dtype) = (patchwork.index, patchwork.dtype);
            if let Some(array) = ARRAYS.iter().position(|array| name.ends_with(array)) {
                arrays[array].insert(index, patchwork);
                continue;
            }
            let (shape, id) = (self.shape_of(index), self.parameters[index].id.val());
            let bytes = Bytes::from_bytes_vec(patchwork.filled()?);
            self.kept
                .tensors
                .push(burn_pack::Tensor::new(name, dtype, shape, Some(id), bytes));
        }
        Ok(Assembled {
            state: self.kept,
            arrays,
        })
    }
}

/// Makes a share of the state of an optimizer that has stepped `stripes`, with the data of [`ARRAYS`].
pub(crate) fn describe(
    state: &mut OptimizerState,
    stripes: Vec<(u64, Range<usize>, [Option<TensorData>; 2])>,
) {
    for (id, stripe, arrays) in stripes {
        for (name, edge) in [(START, stripe.start), (END, stripe.end)] {
            state
                .scalars
                .insert(format!("{id}.{name}"), Scalar::from(edge));
        }
        for (name, data) in ARRAYS.into_iter().zip(arrays) {
            if let Some((bytes, shape, dtype)) = data.map(TensorData::into_parts) {
                state.tensors.push(burn_pack::Tensor::new(
                    format!("{id}.{name}"),
                    dtype,
                    shape,
                    Some(id),
                    bytes,
                ));
            }
        }
    }
}
