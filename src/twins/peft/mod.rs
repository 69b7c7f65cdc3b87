//! Adapters in the format of Hugging Face's `peft`.

mod config;
mod file;

use std::collections::BTreeSet;
use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;

use burn::module::{Module, Param, ParamGroup};
use burn::tensor::{DType, Device, Tensor, TensorData};

use self::config::Config;
use self::file::Tensors;
use super::adapter;
use super::layer::{Layer, field_path, layers_of};
use super::lora::{check_trained, with_adapters};
use super::tensors::{Change, Place, changed, floats_of, running_states_of};
use super::waiting::refuse_random_base;
use crate::compat::device::download;
use crate::ops::flat::cast;
use crate::{BoxError, Error, Result};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";

/// Saves and loads a model's adapters as a folder that `peft` reads and writes.
///
/// The folder has their rank and alpha, and any modules that train in full, such as a head.
///
/// ```
/// use burn::module::Lora;
/// use burn::nn::SwiGluConfig;
/// use burn::prelude::*;
/// use burn_compress::twins::{Peft, Plan, SwiGlu, add_lora};
///
/// let mut base: SwiGlu = SwiGluConfig::new(64, 32).init(&Device::default()).into();
/// Plan::default().freeze(&mut base)?;
/// let (mut tuned, folder) = (base.clone(), tempfile::tempdir()?);
/// add_lora(&mut tuned, &Lora::new(4, 8.0))?;
///
/// let peft = Peft::new(|path| path.replace("linear_inner", "gate_proj").replace("linear_outer", "up_proj"));
/// peft.save(&tuned, &folder)?;
/// peft.load(&mut base, &folder)?;
/// assert_eq!(base.num_params(), tuned.num_params());
/// # Ok::<(), burn_compress::BoxError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Peft<F> {
    name_of: F,
}

impl<F: Fn(&str) -> String> Peft<F> {
    /// `name_of` turns the path of a module here, such as `layers.0.mha.query`, into its name in PyTorch.
    pub fn new(name_of: F) -> Self {
        Self { name_of }
    }

    /// The names of a layer's two factors.
    fn factors_of(&self, path: &str, layer: &Layer) -> [String; 2] {
        let module = (self.name_of)(path);
        ["A", "B"].map(|factor| match layer.is_table {
            true => field_path(&module, &format!("lora_embedding_{factor}")),
            false => field_path(&module, &format!("lora_{factor}.weight")),
        })
    }

    /// The names of a tensor's module, and of the tensor.
    fn names_of(&self, place: &Place) -> [String; 2] {
        let path = place.path();
        let (module, field) = path.rsplit_once('.').unwrap_or(("", &path));
        let field = match field {
            "gamma" => "weight",
            "beta" => "bias",
            other => other,
        };
        let module = (self.name_of)(module);
        [module.clone(), field_path(&module, field)]
    }

    /// Writes the adapters of the twin layers, and every module that has a trained parameter or a `RunningState`.
    ///
    /// # Errors
    ///
    /// If there is no such adapter, if they differ in rank or alpha, or if the folder cannot be written.
    pub fn save(&self, model: &impl Module, folder: impl AsRef<Path>) -> Result<()> {
        refuse_random_base(model)?;
        let (folder, mut tensors) = (folder.as_ref(), Tensors::new());
        let (mut targets, mut kind, mut factor_ids) = (Vec::new(), None, Vec::new());
        for (path, layer) in layers_of(model)? {
            let Some(adapter) = &layer.adapter else {
                continue;
            };
            let own = (adapter.b.dims()[0], adapter.scale);
            if *kind.get_or_insert(own) != own {
                return Err(Error::parameter(
                    &path,
                    "has another rank or alpha than the first adapter",
                ));
            }
            for (name, factor) in self
                .factors_of(&path, &layer)
                .into_iter()
                .zip([&adapter.a, &adapter.b])
            {
                add(
                    &mut tensors,
                    name,
                    download(cast(factor.val().transpose(), DType::F32))?,
                )?;
                factor_ids.push(factor.id);
            }
            targets.push((self.name_of)(&path));
        }
        let kind = kind.and_then(|(rank, scale)| Some((NonZeroUsize::new(rank)?, scale)));
        let (rank, scale) =
            kind.ok_or_else(|| Error::setting("model", "it has no adapter of `add_lora`"))?;

        // This draws what is lazy, and applies the last updates of running state.
        let mut floats = floats_of(&model.valid());
        floats.retain(|one| !factor_ids.contains(&one.id));
        if let Some(other) = floats.iter().find(|one| one.place.is_in_adapter()) {
            return Err(Error::parameter(
                &other.place.path(),
                "is an adapter of Burn's own; use `add_lora`",
            ));
        }
        // Training moves the statistics of a batch norm even if nothing in it has a gradient.
        let running = running_states_of(model);
        let trained = floats
            .iter()
            .filter(|one| one.is_trained && !one.is_lazy || running.contains(&one.id));
        let modules = BTreeSet::from_iter(trained.map(|one| self.names_of(&one.place)[0].clone()));
        for one in floats {
            let ([module, name], mut shape) = (self.names_of(&one.place), one.shape);
            if modules.contains(&module) {
                let mut values = cast((one.read)(), DType::F32);
                if one.place.is_linear_weight() {
                    values = values
                        .reshape([shape[0], shape[1]])
                        .transpose()
                        .flatten(0, 1);
                    shape.reverse();
                }
                add(
                    &mut tensors,
                    name,
                    TensorData::new(Vec::from_iter(download(values)?.iter::<f32>()), shape),
                )?;
            }
        }
        let config = Config::new(rank, scale, targets, modules.into_iter().collect());
        let write = || -> Result<(), BoxError> {
            fs::create_dir_all(folder)?;
            fs::write(folder.join(WEIGHTS), file::to_bytes(&tensors)?)?;
            Ok(fs::write(
                folder.join(CONFIG),
                serde_json::to_string_pretty(&config)?,
            )?)
        };
        write().map_err(|error| Error::checkpoint(folder, error))
    }

    /// Gives the twin layers the folder's adapters, and loads any whole modules. Only those train afterwards.
    ///
    /// The base may be in floats or frozen, and needs no [`add_lora`](super::add_lora) first.
    ///
    /// # Errors
    ///
    /// If the folder has a tensor that does not fit, or a setting beyond plain LoRA, such as DoRA. Also if the model has
    /// adapters that the folder lacks, or of another rank or alpha. `model` then stays as it was.
    pub fn load(&self, model: &mut impl Module, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        let config = read(&folder.join(CONFIG), |bytes| {
            let text = str::from_utf8(bytes)?.trim_start_matches('\u{feff}');
            let config: Config = serde_json::from_str(text)?;
            Ok(config.check().map(|()| config)?)
        })?;
        let mut tensors = read(&folder.join(WEIGHTS), file::from_bytes)?;
        let fault = |reason: String| Error::checkpoint(&folder.join(WEIGHTS), reason);
        let (rank, scale, mut adapted) = (config.r.get(), config.scale(), Vec::new());
        for (path, mut layer) in layers_of(model)? {
            let (names, [rows, columns]) = (self.factors_of(&path, &layer), layer.stored_dims());
            if layer.adapter.is_none() && !names.iter().any(|name| tensors.contains_key(name)) {
                continue;
            }
            let own = layer
                .adapter
                .as_ref()
                .map(|own| (own.b.dims()[0], own.scale as f32));
            if let Some((own_rank, own_scale)) = own.filter(|&own| own != (rank, scale as f32)) {
                let alpha = own_scale * own_rank as f32;
                let theirs = scale * rank as f64;
                return Err(fault(format!(
                    "it has rank {rank} and alpha {theirs}, and `{path}` has rank {own_rank} and alpha {alpha}"
                )));
            }
            let device = layer.training_device();
            let mut factor =
                |name, shape| take(&mut tensors, name, shape).map(|data| transposed(data, &device));
            let a = factor(&names[0], [rank, rows]).map_err(fault)?;
            let b = factor(&names[1], [columns, rank]).map_err(fault)?;
            layer.adapter = Some(adapter::new(a, b, scale));
            adapted.push((path, layer));
        }
        let (mut whole, mut paths) = (Whole(Tensors::new()), Vec::new());
        for one in floats_of(model) {
            let [_, name] = self.names_of(&one.place);
            let Some(data) = tensors.remove(&name) else {
                continue;
            };
            let data = fitted(data, &one.place, one.shape)
                .map_err(|reason| fault(format!("`{name}` {reason}")))?;
            paths.push(one.place.path());
            whole.0.insert(one.place.path(), data);
        }
        if let Some(name) = tensors.keys().next() {
            return Err(fault(format!(
                "no twin layer or float tensor of this model has the name `{name}`; check the names, and that a \
                 module which was saved whole is not frozen"
            )));
        }
        let trained = ParamGroup::from_paths(paths);
        check_trained(model, &trained)?;
        *model = changed(with_adapters(model, adapted, &trained)?, &mut whole);
        Ok(())
    }
}

fn add(tensors: &mut Tensors, name: String, data: TensorData) -> Result<()> {
    match tensors.insert(name.clone(), data) {
        Some(_) => Err(Error::setting(
            "name_of",
            format!("two tensors get the name `{name}`"),
        )),
        None => Ok(()),
    }
}

fn read<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, BoxError>) -> Result<T> {
    let parsed = fs::read(path)
        .map_err(BoxError::from)
        .and_then(|bytes| parse(&bytes));
    parsed.map_err(|error| Error::checkpoint(path, error))
}

fn take(tensors: &mut Tensors, name: &str, shape: [usize; 2]) -> Result<TensorData, String> {
    match tensors.remove(name) {
        Some(data) if data.shape().as_slice() == shape => Ok(data),
        Some(data) => Err(format!(
            "`{name}` has shape {:?}, and not {shape:?}",
            data.shape().as_slice()
        )),
        None => Err(format!("it lacks `{name}`")),
    }
}

/// The result lies in rows, as a trained tensor does.
fn transposed(data: TensorData, device: &Device) -> Tensor<2> {
    let view = Tensor::<2>::from_data(data, (device, DType::F32)).transpose();
    let dims = view.dims();
    view.flatten::<1>(0, 1).reshape(dims).detach()
}

/// Checks a whole tensor against the `shape` that it has here.
fn fitted(data: TensorData, place: &Place, mut shape: Vec<usize>) -> Result<TensorData, String> {
    if place.is_linear_weight() {
        shape.reverse();
    }
    match data.shape().as_slice() {
        found if found == shape => Ok(data),
        found => Err(format!("has shape {found:?}, and not {shape:?}")),
    }
}

/// The tensors that were saved whole, by their paths here.
struct Whole(Tensors);

impl Change for Whole {
    fn change<const D: usize>(
        &mut self,
        place: &Place,
        param: Param<Tensor<D>>,
    ) -> Param<Tensor<D>> {
        let Some(data) = self.0.remove(&place.path()) else {
            return param;
        };
        let is_trained = Module::valid(&param).train().is_require_grad();
        let replace = |old: Tensor<D>| {
            let new = match place.is_linear_weight() {
                true => transposed(data, &old.device()).reshape(old.shape()),
                false => Tensor::from_data(data, (&old.device(), DType::F32)),
            };
            cast(new, old.dtype()).detach()
        };
        param.map(replace).set_require_grad(is_trained)
    }
}
