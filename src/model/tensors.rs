//! Copies a model's tensors of every kind to the host, and puts others in their place.

use std::collections::{BTreeMap, BTreeSet};

use burn::module::{Module, ModuleMapper, Param, ParamId, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Int, Tensor, TensorData};

use super::walk::{Kind, Visit, walk};
use crate::Result;
use crate::compat::device::{catch_fault, download};
use crate::layout::Precision;
use crate::ops::{check_range, flat};

/// A layer may store a tensor in another layout than it computes with, as a column-major one does.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Live,
    Stored,
}

/// One of the model's tensors. Its values are not read, or drawn, until asked for.
pub(crate) trait AnyTensor {
    fn id(&self) -> ParamId;
    fn is_float(&self) -> bool;
    /// Whether the tensor takes gradients. The call draws a lazy float tensor.
    fn is_trained(&self) -> bool;
    /// Whether it takes no gradients, and reading it draws no weights. A frozen layer's integers are lazy, but not random.
    fn is_fixed(&self) -> bool;
    fn read(&self, form: Form) -> Result<TensorData>;
    /// `saved`, in the stored form, as this float tensor would hold it: flat, and at that precision.
    fn as_live(&self, saved: TensorData, precision: Precision) -> Result<Tensor<1>>;
    /// Says why `saved`, in the stored form, cannot replace this tensor.
    fn accepts(&self, saved: &TensorData) -> Result<(), String>;
}

impl<const D: usize, K: Basic> AnyTensor for (&Param<Tensor<D, K>>, Kind)
where
    Tensor<D, K>: Parameter,
{
    fn id(&self) -> ParamId {
        self.0.id
    }

    fn is_float(&self) -> bool {
        self.1 == Kind::Float
    }

    fn is_trained(&self) -> bool {
        self.1 == Kind::Float && Parameter::is_require_grad(&**self.0)
    }

    fn is_fixed(&self) -> bool {
        !self.is_float() || self.0.is_initialized() && !self.is_trained()
    }

    fn read(&self, form: Form) -> Result<TensorData> {
        download(catch_fault(|| match form {
            Form::Live => self.0.val(),
            Form::Stored => self.0.transform_for_save().val(),
        })?)
    }

    fn as_live(&self, saved: TensorData, precision: Precision) -> Result<Tensor<1>> {
        catch_fault(|| {
            let dtype = saved.dtype();
            let tensor = Tensor::from_data(saved, (&self.0.lazy_device(), dtype));
            let live = self.0.clone().transform_for_load(tensor, self.0.id).val();
            flat::flatten(Tensor::<D>::from_dispatch(live.into_dispatch()), precision)
        })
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
        if kind == Kind::Int && Kind::of(saved.dtype()) == kind {
            let own = catch_fault(|| param.val().dtype()).map_err(|error| error.to_string())?;
            return check_width(saved, own);
        }
        let fits = match drawn.filter(|_| kind == Kind::Float) {
            Some(drawn) => drawn.dtype() == saved.dtype(),
            None => kind == Kind::of(saved.dtype()),
        };
        fits.then_some(())
            .ok_or_else(|| format!("is {} there, and not here", saved.dtype().name()))
    }
}

/// Refuses integers that do not fit `own`, or are narrower than any backend's default of 32 bits or more.
fn check_width(saved: &TensorData, own: DType) -> Result<(), String> {
    let (found, wanted) = (saved.dtype().size(), own.size());
    let is_too_wide = wanted <= 4 && own.is_int() && check_range(saved, own).is_err();
    match is_too_wide || found < wanted.min(4) {
        true => Err(format!(
            "is {} there, and {} here",
            saved.dtype().name(),
            own.name()
        )),
        false => Ok(()),
    }
}

/// What `each` gives for every tensor and its path, in the model's order.
pub(crate) fn for_each<T>(
    model: &impl Module,
    each: impl FnMut(String, &dyn AnyTensor) -> T,
) -> Vec<T> {
    struct Each<F>(F);
    impl<T, F: FnMut(String, &dyn AnyTensor) -> T> Visit for Each<F> {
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

/// The tensors at those positions in the model, as they are stored.
pub(crate) fn read_stored(
    model: &impl Module,
    positions: impl Iterator<Item = usize>,
) -> Result<BTreeMap<usize, TensorData>> {
    let (wanted, mut positions) = (BTreeSet::from_iter(positions), 0..);
    let all = for_each(model, |_, tensor| {
        let position = positions
            .next()
            .filter(|position| wanted.contains(position))?;
        Some(tensor.read(Form::Stored).map(|data| (position, data)))
    });
    all.into_iter().flatten().collect()
}

/// `values` in the shape and the type of `like`.
pub(crate) fn with_values(like: &TensorData, values: Vec<f64>) -> TensorData {
    TensorData::new(values, like.shape().clone()).convert_dtype(like.dtype())
}

/// Maps a model's tensors to new values, without drawing the old ones.
pub(crate) struct Replacer {
    /// The new values, in the model's order. `None` keeps the old tensor.
    tensors: std::vec::IntoIter<Option<TensorData>>,
    form: Form,
}

impl Replacer {
    pub fn new(tensors: Vec<Option<TensorData>>, form: Form) -> Self {
        Self {
            tensors: tensors.into_iter(),
            form,
        }
    }

    fn replace<const D: usize, K: Basic>(
        &mut self,
        param: Param<Tensor<D, K>>,
    ) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter,
    {
        let Some(data) = self.tensors.next().flatten() else {
            return param;
        };
        let (id, dtype) = (param.id, data.dtype());
        let tensor = Tensor::from_data(data, (&param.lazy_device(), dtype));
        // Only loading keeps a parameter's settings without drawing its weights.
        let loaded = param.transform_for_load(tensor.clone(), id);
        match self.form {
            Form::Stored => loaded,
            // Loading has also changed the layout, which must be undone.
            Form::Live => loaded.map(|loaded| {
                Parameter::set_require_grad(tensor, Parameter::is_require_grad(&loaded))
            }),
        }
    }
}

impl ModuleMapper for Replacer {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let is_replaced = matches!(self.tensors.as_slice().first(), Some(Some(_)));
        let param = self.replace(param);
        if self.form == Form::Live || !is_replaced {
            return param;
        }
        // A column-major layer loads as a transposed view, which could sum in another order than the
        // plain layout that training had left it in.
        param.map(|tensor| {
            if !tensor.dtype().is_float() || D == 1 {
                return tensor;
            }
            let (shape, is_trained) = (tensor.shape(), tensor.is_require_grad());
            let flat: Tensor<1> = tensor.reshape([shape.num_elements()]);
            flat.reshape(shape).detach().set_require_grad(is_trained)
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
