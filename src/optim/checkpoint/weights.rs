//! A model's tensors by path, in the form that Burn's own records have.
//!
//! Burn's loader is not used. It fails part-way, replaces the parameters' ids that the caller's
//! groups may name, and refuses a column-major layer that has been drawn.

use std::collections::{BTreeMap, HashMap};

use burn::module::{Module, ModuleMapper, Param, ParamId, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, Bytes, Int, Tensor, TensorData};
use burn_pack::{Reader, Writer};

use crate::Result;
use crate::ops::device::{catch_fault, download};
use crate::optim::upload::tensor_for;
use crate::optim::walk::{Kind, Visit, walk};

/// One of the model's tensors. Its values are not read, or drawn, until asked for.
trait Stored {
    fn id(&self) -> ParamId;
    fn read(&self) -> Result<TensorData>;
    fn accepts(&self, saved: &TensorData) -> Result<(), String>;
}

impl<const D: usize, K: Basic> Stored for (&Param<Tensor<D, K>>, Kind)
where
    Tensor<D, K>: Parameter,
{
    fn id(&self) -> ParamId {
        self.0.id
    }

    fn read(&self) -> Result<TensorData> {
        download(catch_fault(|| self.0.transform_for_save().val())?)
    }

    fn accepts(&self, saved: &TensorData) -> Result<(), String> {
        let (param, kind) = *self;
        let drawn = param
            .is_initialized()
            .then(|| param.transform_for_save().val());
        let shape = drawn
            .as_ref()
            .map_or_else(|| param.lazy_shape(), Tensor::shape);
        if *saved.shape() != shape {
            let (saved, shape) = (saved.shape().as_slice(), shape.as_slice());
            return Err(format!("has shape {saved:?} there and {shape:?} here"));
        }
        // Integers and booleans have other widths on other backends.
        let fits = match drawn.filter(|_| kind == Kind::Float) {
            Some(drawn) => drawn.dtype() == saved.dtype(),
            None => kind == Kind::of(saved.dtype()),
        };
        fits.then_some(())
            .ok_or_else(|| format!("is {} there, and not here", saved.dtype().name()))
    }
}

/// What `each` gives for every tensor and its path, in the model's order.
fn for_each<T>(model: &impl Module, each: impl FnMut(String, &dyn Stored) -> T) -> Vec<T> {
    struct Each<F>(F);
    impl<T, F: FnMut(String, &dyn Stored) -> T> Visit for Each<F> {
        type Output = T;

        fn visit<const D: usize, K: Basic>(
            &mut self,
            path: String,
            kind: Kind,
            param: &Param<Tensor<D, K>>,
        ) -> Self::Output
        where
            Tensor<D, K>: Parameter,
        {
            self.0(path, &(param, kind))
        }
    }
    walk(model, Each(each))
}

pub(super) fn checksums(model: &impl Module) -> Result<Vec<u32>> {
    let checksum = |_, tensor: &dyn Stored| Ok(crc32fast::hash(tensor.read()?.as_bytes()));
    for_each(model, checksum).into_iter().collect()
}

/// A burnpack file of the tensors whose positions are `wanted`.
pub(super) fn pack(model: &impl Module, wanted: impl Fn(usize) -> bool) -> Result<Bytes, String> {
    let mut positions = 0..;
    let tensors = for_each(model, |path, tensor| {
        positions.next().is_some_and(&wanted).then(|| {
            let (bytes, shape, dtype) = tensor
                .read()
                .map_err(|error| error.to_string())?
                .into_parts();
            Ok(burn_pack::Tensor::new(
                path,
                dtype,
                shape,
                Some(tensor.id().val()),
                bytes,
            ))
        })
    });
    let tensors = tensors
        .into_iter()
        .flatten()
        .collect::<Result<_, String>>()?;
    Writer::new(tensors)
        .into_bytes()
        .map_err(|error| error.to_string())
}

/// Saved tensors that are known to fit a model.
pub(super) struct Weights {
    /// In the model's order.
    tensors: Vec<Option<TensorData>>,
    /// From each parameter's id when it was saved to its id now.
    pub ids: HashMap<u64, u64>,
    next: usize,
}

impl Weights {
    /// `is_whole` says that the file must have all of the model's tensors.
    pub fn unpack(bytes: Vec<u8>, model: &impl Module, is_whole: bool) -> Result<Self, String> {
        let read = |tensor: burn_pack::Tensor| {
            let (path, dtype, shape, id, bytes) =
                tensor.into_parts().map_err(|error| error.to_string())?;
            let data = TensorData::try_from_bytes(bytes, shape, dtype)
                .map_err(|error| error.to_string())?;
            Ok((path, (id, data)))
        };
        let saved = Reader::from_bytes(Bytes::from_bytes_vec(bytes)).and_then(Reader::into_tensors);
        let saved = saved
            .map_err(|error| error.to_string())?
            .into_iter()
            .map(read);
        let mut saved = saved.collect::<Result<BTreeMap<_, _>, String>>()?;

        let another =
            |path: &str, reason: &str| format!("it is of another model: `{path}` {reason}");
        let mut ids = HashMap::new();
        let tensors = for_each(model, |path, tensor| match saved.remove(&path) {
            Some((id, data)) => {
                tensor
                    .accepts(&data)
                    .map_err(|reason| another(&path, &reason))?;
                ids.extend(id.map(|id| (id, tensor.id().val())));
                Ok(Some(data))
            }
            None if is_whole => Err(another(&path, "is not in it")),
            None => Ok(None),
        });
        let tensors = tensors.into_iter().collect::<Result<_, _>>()?;
        match saved.keys().next() {
            Some(path) => Err(another(path, "is not in this one")),
            None => Ok(Self {
                tensors,
                ids,
                next: 0,
            }),
        }
    }

    /// Takes the tensors that `own` has in place of these.
    pub fn overlay(&mut self, own: Self) {
        for (tensor, own) in self.tensors.iter_mut().zip(own.tensors) {
            *tensor = own.or(tensor.take());
        }
    }

    fn replace<const D: usize, K: Basic>(
        &mut self,
        param: Param<Tensor<D, K>>,
    ) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter,
    {
        self.next += 1;
        let Some(data) = self.tensors.get_mut(self.next - 1).and_then(Option::take) else {
            return param;
        };
        let (id, tensor) = (param.id, tensor_for(&param, data));
        param.transform_for_load(tensor, id)
    }
}

impl ModuleMapper for Weights {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        // A column-major layer loads as a transposed view, which could sum in another order than the
        // plain layout that training had left it in.
        self.replace(param)
            .map(|tensor| match tensor.dtype().is_float() && D > 1 {
                true => {
                    let (shape, is_trained) = (tensor.shape(), tensor.is_require_grad());
                    let flat: Tensor<1> = tensor.reshape([shape.num_elements()]);
                    flat.reshape(shape).detach().set_require_grad(is_trained)
                }
                false => tensor,
            })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.replace(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.replace(param)
    }
}
