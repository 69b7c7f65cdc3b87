//! Walks a model's float parameters, and moves their gradients in and out of `GradientsParams`.

use std::collections::{HashMap, HashSet};

use burn::module::{self, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, Shape, Tensor};

use super::walk::{Kind, Visit, address_of, walk};
use crate::backends::check_support;
use crate::comm::Description;
use crate::compat::device::{moved, wait_for};
use crate::layout::Precision;
use crate::ops::flat;
use crate::{Error, Result};

/// The largest finite f16.
const F16_MAX: f32 = 65504.0;

/// For each parameter, a tensor such as its gradient if it has one: flat, and at working precision.
pub(crate) type Flat = Vec<Option<Tensor<1>>>;

pub(crate) fn are_present(flat: &Flat) -> Vec<bool> {
    flat.iter().map(Option::is_some).collect()
}

#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    /// A path is the same in every process, and an id is not.
    pub path: String,
    pub id: ParamId,
    pub shape: Shape,
    pub dtype: DType,
    pub is_trained: bool,
    pub device: Device,
    pub tie: Option<Tie>,
}

/// Links a parameter to the first one with the same id.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tie {
    pub(super) first: usize,
    /// Whether the two have become separate tensors, so that Burn keeps only one of their gradients.
    pub(super) is_loose: bool,
}

impl Parameter {
    pub fn len(&self) -> usize {
        self.shape.num_elements()
    }

    /// Whether this parameter is the very tensor of an earlier one.
    pub fn is_tied(&self) -> bool {
        self.tie.is_some_and(|tie| !tie.is_loose)
    }

    pub fn is_narrower_than(&self, dtype: DType) -> bool {
        self.dtype.is_float() && self.dtype.size() < dtype.size()
    }

    /// A quantized weight has no gradient, so its precision is never used.
    pub fn precision(&self) -> Precision {
        Precision::of(self.dtype).unwrap_or(Precision::F32)
    }
}

/// The model's float parameters. Every `Flat` has this order.
pub(crate) fn list(model: &impl Module) -> Vec<Parameter> {
    struct Lister;
    impl Visit for Lister {
        type Output = Option<(Parameter, usize)>;

        fn visit<const D: usize, K: Basic>(
            &mut self,
            path: String,
            kind: Kind,
            param: &Param<Tensor<D, K>>,
        ) -> Self::Output
        where
            Tensor<D, K>: module::Parameter,
        {
            let parameter = (kind == Kind::Float).then(|| Parameter {
                path,
                id: param.id,
                shape: param.shape(),
                dtype: param.dtype(),
                is_trained: module::Parameter::is_require_grad(&**param),
                device: param.device().without_autodiff(),
                tie: None,
            })?;
            Some((parameter, address_of(param)))
        }
    }
    let (mut firsts, mut parameters) = (HashMap::new(), Vec::<Parameter>::new());
    for (index, (mut parameter, address)) in walk(model, Lister).into_iter().flatten().enumerate() {
        let (first, first_address) = *firsts.entry(parameter.id).or_insert((index, address));
        // A frozen copy, such as a moving average, takes no part in the first one's gradient.
        if first != index && (parameter.is_trained || !parameters[first].is_trained) {
            let is_loose = address != first_address;
            parameter.tie = Some(Tie { first, is_loose });
        }
        parameters.push(parameter);
    }
    parameters
}

fn refuse_loose_ties(parameters: &[Parameter], has_gradient: impl Fn(usize) -> bool) -> Result<()> {
    for parameter in parameters {
        if let Some(tie) = parameter
            .tie
            .filter(|tie| tie.is_loose && has_gradient(tie.first))
        {
            let reason = format!(
                "has the id of `{}`, but is another tensor, so Burn mixes up their gradients; if it \
                 is a clone, call `retie` after a `fork`, a load or a step of your own, and \
                 otherwise make it with `Param::from_tensor`",
                parameters[tie.first].path
            );
            return Err(Error::parameter(&parameter.path, reason));
        }
    }
    Ok(())
}

pub(crate) fn describe(parameters: &[Parameter]) -> Description {
    let line = |one: &Parameter| {
        let (path, shape) = (&one.path, one.shape.as_slice());
        format!("parameter `{path}` {shape:?} {}", one.dtype.name())
    };
    Description(parameters.iter().map(line).collect())
}

/// The devices that the parameters are on.
pub(crate) struct Devices(Vec<Device>);

impl Devices {
    pub fn of(parameters: &[Parameter]) -> Self {
        let mut devices = Vec::new();
        for Parameter { device, .. } in parameters {
            if !devices.contains(device) {
                devices.push(device.clone());
            }
        }
        Self(devices)
    }

    pub fn seed(&self, seed: u64) {
        self.0.iter().for_each(|device| device.seed(seed));
    }

    /// Finishes this thread's queued work, before its tensors go to another thread.
    ///
    /// On a GPU each thread has a stream. CubeCL makes a reader wait for the stream that allocated a
    /// buffer, and not for one that has since written to it in place, as our kernels do.
    pub fn release(&self) -> Result<()> {
        self.0.iter().try_for_each(wait_for)
    }
}

/// Takes each parameter's gradient out of `gradients`, and moves it to the first parameter's device.
pub(crate) fn take_gradients(
    model: &impl Module,
    parameters: &[Parameter],
    mut gradients: GradientsParams,
) -> Result<Flat> {
    struct Taker<'a> {
        gradients: &'a mut GradientsParams,
        taken: Vec<Option<(Shape, Tensor<1>)>>,
    }
    impl ModuleVisitor for Taker<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let gradient = self.gradients.remove::<D>(param.id);
            // An empty tensor has nothing to send or to update.
            let gradient = gradient.filter(|_| param.shape().num_elements() > 0);
            self.taken.push(gradient.map(|gradient| {
                let len = gradient.shape().num_elements();
                (gradient.shape(), gradient.without_autodiff().reshape([len]))
            }));
        }
    }
    let mut taker = Taker {
        gradients: &mut gradients,
        taken: Vec::new(),
    };
    model.visit(&mut taker);
    let taken = taker.taken;
    if !gradients.is_empty() {
        let reason = format!(
            "{} of them belong to no parameter of this model",
            gradients.len()
        );
        return Err(Error::setting("gradients", reason));
    }
    refuse_loose_ties(parameters, |index| taken[index].is_some())?;

    let prepare = |(parameter, taken): (&Parameter, Option<(Shape, Tensor<1>)>)| {
        let Some((shape, gradient)) = taken else {
            return Ok(None);
        };
        if shape != parameter.shape {
            let (shape, expected) = (shape.as_slice(), parameter.shape.as_slice());
            let reason = format!("has shape {expected:?}, but its gradient has {shape:?}");
            return Err(Error::parameter(&parameter.path, reason));
        }
        to_working_form(gradient, parameter, &parameters[0].device).map(Some)
    };
    parameters.iter().zip(taken).map(prepare).collect()
}

/// Like `take_gradients`, for the chosen parameters. It leaves `gradients` alone, and skips
/// a gradient of the wrong shape.
pub(crate) fn copy_gradients(
    model: &impl Module,
    parameters: &[Parameter],
    gradients: &GradientsParams,
    chosen: &[bool],
) -> Flat {
    struct Copier<'a> {
        gradients: &'a GradientsParams,
        chosen: &'a [bool],
        copies: Flat,
        /// Only the first use of a `Param` has its gradient.
        seen: HashSet<ParamId>,
    }
    impl ModuleVisitor for Copier<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let len = param.shape().num_elements();
            let is_wanted = self.seen.insert(param.id) && self.chosen[self.copies.len()] && len > 0;
            let gradient = self.gradients.get::<D>(param.id);
            let gradient = gradient.filter(|one| is_wanted && one.shape() == param.shape());
            self.copies
                .push(gradient.map(|one| one.without_autodiff().reshape([len])));
        }
    }
    let mut copier = Copier {
        gradients,
        chosen,
        copies: Flat::new(),
        seen: HashSet::new(),
    };
    model.visit(&mut copier);
    let prepare = |(flat, parameter): (Option<_>, _)| {
        to_working_form(flat?, parameter, &parameters[0].device).ok()
    };
    copier
        .copies
        .into_iter()
        .zip(parameters)
        .map(prepare)
        .collect()
}

pub(crate) fn to_working_form(
    flat: Tensor<1>,
    parameter: &Parameter,
    device: &Device,
) -> Result<Tensor<1>> {
    let precision = Precision::of(parameter.dtype)?;
    check_support(device, precision, parameter.len())?;
    moved(flat::cast(flat, precision.float()), device)
}

pub(crate) fn from_working_form<const D: usize>(
    mut flat: Tensor<1>,
    parameter: &Parameter,
    is_mean: bool,
) -> Tensor<D> {
    if is_mean && parameter.dtype == DType::F16 {
        // With its residual, a mean of finite f16 values can lie beyond them all.
        flat = flat.clamp(-F16_MAX, F16_MAX);
    }
    flat::cast(flat, parameter.dtype).reshape(parameter.shape.clone())
}

/// Moves each tensor to its parameter's device.
pub(crate) fn send_home(flat: Flat, parameters: &[Parameter]) -> Result<Flat> {
    let send = |(tensor, parameter): (Option<Tensor<1>>, &Parameter)| {
        tensor
            .map(|tensor| moved(tensor, &parameter.device))
            .transpose()
    };
    flat.into_iter().zip(parameters).map(send).collect()
}

/// Turns flat gradients back into `GradientsParams`, which undoes `take_gradients`.
pub(crate) fn restore_gradients(
    model: &impl Module,
    parameters: &[Parameter],
    flat: Flat,
) -> Result<GradientsParams> {
    struct Restorer<I> {
        flat: I,
        gradients: GradientsParams,
    }
    impl<'a, I: Iterator<Item = (Option<Tensor<1>>, &'a Parameter)>> ModuleVisitor for Restorer<I> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if let Some((Some(flat), parameter)) = self.flat.next() {
                self.gradients
                    .register::<D>(param.id, from_working_form(flat, parameter, true));
            }
        }
    }
    let mut restorer = Restorer {
        flat: send_home(flat, parameters)?.into_iter().zip(parameters),
        gradients: GradientsParams::new(),
    };
    model.visit(&mut restorer);
    Ok(restorer.gradients)
}

/// The weights of the chosen parameters, in working form.
pub(crate) fn read(model: &impl Module, parameters: &[Parameter], chosen: &[bool]) -> Result<Flat> {
    struct Reader<'a> {
        chosen: std::slice::Iter<'a, bool>,
        weights: Flat,
    }
    impl ModuleVisitor for Reader<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let is_wanted = self.chosen.next() == Some(&true) && param.shape().num_elements() > 0;
            let precision = Precision::of(param.dtype()).ok().filter(|_| is_wanted);
            self.weights
                .push(precision.map(|precision| flat::flatten(param.val(), precision)));
        }
    }
    let mut reader = Reader {
        chosen: chosen.iter(),
        weights: Vec::new(),
    };
    model.visit(&mut reader);
    let gather = |weights: Option<Tensor<1>>| {
        weights
            .map(|weights| moved(weights, &parameters[0].device))
            .transpose()
    };
    reader.weights.into_iter().map(gather).collect()
}

/// Puts `weights` into the model, once `send_home` has moved them. The other parameters stay as they are.
pub(crate) fn write<M: Module>(model: M, parameters: &[Parameter], weights: Flat) -> M {
    struct Writer<I>(I);
    impl<'a, I: Iterator<Item = (Option<Tensor<1>>, &'a Parameter)>> ModuleMapper for Writer<I> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let Some((Some(flat), parameter)) = self.0.next() else {
                return param;
            };
            let new: Tensor<D> = from_working_form(flat, parameter, true);
            param.map(|old| match old.gradient_checkpointing_strategy() {
                Some(strategy) => new
                    .autodiff()
                    .with_gradient_checkpointing_strategy(strategy)
                    .set_require_grad(old.is_require_grad()),
                None => new,
            })
        }
    }
    // Mapping would drop caches, such as a `QuantizedLinear`'s packed weights.
    if weights.iter().all(Option::is_none) {
        return model;
    }
    model.map(&mut Writer(weights.into_iter().zip(parameters)))
}

pub(crate) fn refuse_none(parameters: &[Parameter]) -> Result<()> {
    match parameters {
        [] => Err(Error::setting("model", "it has no float parameters")),
        _ => Ok(()),
    }
}

/// The bits of each distinct learning rate.
pub(crate) fn distinct_rates(rates: &ModuleLearningRate, parameters: &[Parameter]) -> Vec<u64> {
    let mut distinct = Vec::new();
    for parameter in parameters {
        let rate = rates
            .lr_from_param(parameter.id, Some(&parameter.path))
            .to_bits();
        if !distinct.contains(&rate) {
            distinct.push(rate);
        }
    }
    distinct
}
