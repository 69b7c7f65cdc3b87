//! Loads a frozen model, whose file says what each layer is.

use std::collections::HashMap;
use std::path::Path;

use burn::module::{Module, Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Tensor};
use burn_pack::Reader;

use super::form::{FLOAT_TYPE, Form, Mode, codes_name, float_type};
use super::layer::{field_path, layers_of};
use super::plan::check;
use crate::compat::with_layers;
use crate::model::walk::{Kind, Visit, walk};
use crate::{Error, FrozenLinear, LinearPrecision, Result};

/// Loads what Burn's `save_file` wrote of a frozen model.
///
/// `model` can be new. Each twin layer takes the precision that the file has, and never draws float
/// weights. One that the file has in floats multiplies floats.
///
/// ```
/// use burn::nn::SwiGluConfig;
/// use burn::prelude::*;
/// use burn_compress::LinearPrecision::Int4Blocks;
/// use burn_compress::twins::{Plan, SwiGlu, load_frozen};
///
/// let (device, folder) = (Device::default(), tempfile::tempdir()?);
/// let new_model = || SwiGlu::from(SwiGluConfig::new(64, 32).init(&device));
/// let mut model = new_model();
/// Plan::new(Int4Blocks).freeze(&mut model)?;
/// model.save_file(folder.path().join("model.bpk"))?;
///
/// let mut loaded = new_model();
/// load_frozen(&mut loaded, folder.path().join("model.bpk"))?;
/// assert_eq!(loaded.linear_inner.precision(), Some(Int4Blocks));
/// # Ok::<(), burn_compress::BoxError>(())
/// ```
///
/// # Errors
///
/// If the file cannot be read, has no frozen layer, or is of another model. `model` then stays as it was.
pub fn load_frozen(model: &mut impl Module, file: impl AsRef<Path>) -> Result<()> {
    let file = file.as_ref();
    let fault = |reason: String| Error::checkpoint(file, reason);
    let tensors = Reader::from_file(file).and_then(Reader::into_tensors);
    let tensors = tensors
        .map_err(|error| fault(error.to_string()))?
        .into_iter();
    let dtypes: HashMap<String, DType> = tensors
        .map(|tensor| (tensor.name.clone(), tensor.dtype))
        .collect();

    let (mut layers, mut is_any_frozen) = (layers_of(model)?, false);
    for (path, layer) in &mut layers {
        // A plain `FrozenLinear` has one name for two precisions, so there the layer's own decides.
        let own = layer.precision().map(|own| (own, own.codes_name()));
        let mut names = own
            .into_iter()
            .chain(LinearPrecision::ALL.map(|any| (any, codes_name(any))));
        let stored = names.find_map(|(precision, field)| {
            Some((
                precision,
                field,
                dtypes.get_key_value(&field_path(path, field))?,
            ))
        });
        if let Some((precision, field, (name, &dtype))) = stored {
            if dtype != precision.codes_dtype() {
                let (found, wanted) = (dtype.name(), precision.codes_dtype().name());
                return Err(fault(format!("`{name}` is {found}, and must be {wanted}")));
            }
            check(name, layer, precision)?;
            let device = layer.identity().1;
            let blank = FrozenLinear::zeros(layer.dims(), layer.has_bias(), precision, &device);
            let has_type = layer.is_table && dtypes.contains_key(&field_path(path, FLOAT_TYPE[0]));
            // The load gives it the file's type.
            let float_type = has_type.then(|| float_type(DType::F32, &device));
            (*layer.form, is_any_frozen) =
                (Form::Frozen(blank.with_codes_name(field), float_type), true);
        } else if let Form::Floats(_, mode) = &mut *layer.form {
            *mode = Mode::Exact;
        }
    }
    if !is_any_frozen {
        let reason = "it has no frozen layer of this model in a format that this release knows; \
                      for floats, use `Plan::freeze_on_load` and Burn's loaders";
        return Err(fault(reason.into()));
    }
    let blank = with_layers(model, layers);
    // Burn's loader would panic at a tensor of the wrong kind.
    for (path, kind) in walk(&blank, Kinds) {
        let fits = |&&dtype: &&DType| {
            Kind::of(dtype) == kind
                && (!path.ends_with("_bits") || kind != Kind::Int || dtype == DType::I32)
        };
        if let Some(dtype) = dtypes.get(&path).filter(|dtype| !fits(dtype)) {
            return Err(fault(format!("`{path}` cannot be {}", dtype.name())));
        }
    }
    *model = blank
        .try_load_file(file)
        .map_err(|error| fault(error.to_string()))?;
    Ok(())
}

struct Kinds;

impl Visit for Kinds {
    type Output = (String, Kind);

    fn visit<const D: usize, K: Basic>(
        &mut self,
        path: String,
        kind: Kind,
        _: &Param<Tensor<D, K>>,
    ) -> Self::Output
    where
        Tensor<D, K>: Parameter,
    {
        (path, kind)
    }
}
