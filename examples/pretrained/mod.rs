//! Reads a model's folder as Hugging Face lays it out.

mod files;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::module::{ModuleVisitor, Param};
use burn::prelude::*;
use burn::store::{FloatCastAdapter, ModuleSnapshot, SafetensorsStore};
use burn::store::{ModuleAdapter, PyTorchToBurnAdapter};
use burn::tensor::DType;
use burn_compress::twins::Plan;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// Editors on Windows start a text with this.
const BYTE_ORDER_MARK: char = '\u{feff}';

/// What files may hold beyond a model's weights: masks, positions, and heads that go unused.
const SPARE: [&str; 7] = [
    "attn.bias",
    "masked_bias",
    "inv_freq",
    "position_ids",
    "lm_head.",
    "pooler.",
    "cls.",
];

pub fn read_text(file: &Path) -> Result<String> {
    let text =
        fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(text
        .trim_start_matches(BYTE_ORDER_MARK)
        .replace("\r\n", "\n"))
}

/// A JSON file that the folder may lack.
pub fn read_optional<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<T>> {
    let file = folder.join(name);
    let parse = || {
        serde_json::from_str(&read_text(&file)?)
            .with_context(|| format!("cannot use {}", file.display()))
    };
    file.exists().then(parse).transpose()
}

/// Fails if `file` has turned any of those `keys` on.
pub fn refuse_settings(settings: &Map<String, Value>, file: &str, keys: &[&str]) -> Result<()> {
    let is_on = |(key, value): &(&String, &Value)| {
        keys.contains(&key.as_str()) && !value.is_null() && **value != false
    };
    match settings.iter().find(is_on) {
        Some((key, value)) => bail!("{key} in {file} is {value}, which is not supported"),
        None => Ok(()),
    }
}

/// The config of a model of one of those `types`.
pub fn read_config<T: DeserializeOwned>(folder: &Path, types: &[&str]) -> Result<T> {
    const FILE: &str = "config.json";
    let settings: Map<String, Value> = read_optional(folder, FILE)?
        .with_context(|| format!("{} has no {FILE}", folder.display()))?;
    let found = settings.get("model_type").unwrap_or(&Value::Null);
    ensure!(
        types.iter().any(|known| found == known),
        "model_type in {FILE} is {found}, and not one of {types:?}"
    );
    refuse_settings(
        &settings,
        FILE,
        &[
            "quantization_config",
            "auto_map",
            "is_decoder",
            "add_cross_attention",
        ],
    )?;
    ensure!(
        !folder.join("adapter_config.json").exists(),
        "{} has an adapter_config.json, which would be left out; merge it, or give the folder of its base",
        folder.display()
    );
    serde_json::from_value(settings.into())
        .with_context(|| format!("cannot use {}", folder.join(FILE).display()))
}

/// How the files name and lay out a model's tensors.
pub struct Layout {
    /// A pattern, and what replaces it in a name.
    pub renames: &'static [(&'static str, &'static str)],
    /// Whether linear layers have a row for each output, as PyTorch's do.
    pub is_transposed: bool,
    /// The name of the table of tokens, if that is the output layer too.
    pub tied: Option<&'static str>,
}

/// Loads the weights in `folder`. Each integer layer freezes as soon as it is read.
pub fn load<M: Module>(mut model: M, folder: &Path, layout: &Layout, plan: &Plan) -> Result<M> {
    plan.freeze_on_load(&mut model)?;
    let mut missing: Option<BTreeSet<String>> = None;
    let (files, mut renames) = (files::weight_files(folder)?, layout.renames.to_vec());
    if let Some(table) = layout.tied
        && files::has_only_the_head(&files, table)?
    {
        renames.push((r"^lm_head\.weight", table));
    }
    for file in files {
        let (store, to_f32) = (
            SafetensorsStore::from_file(&file),
            FloatCastAdapter::to(DType::F32),
        );
        let mut store = match layout.is_transposed {
            true => store.with_from_adapter(PyTorchToBurnAdapter.chain(to_f32)),
            false => store.with_from_adapter(to_f32),
        };
        for (pattern, replacement) in &renames {
            store = store.with_key_remapping(pattern, *replacement);
        }
        let result = model.load_from(&mut store.allow_partial(true));
        let result = result.with_context(|| format!("cannot load {}", file.display()))?;
        let is_spare = |name: &&String| SPARE.iter().any(|spare| name.contains(spare));
        if let Some(name) = result.unused.iter().find(|name| !is_spare(name)) {
            bail!(
                "{} has the tensor {name}, and config.json has no place for it",
                file.display()
            );
        }
        let absent = result.missing.into_iter().map(|(path, _)| path);
        let missing = missing.get_or_insert_with(|| absent.collect());
        missing.retain(|path| !result.applied.contains(path));
    }
    match missing.into_iter().flatten().next() {
        Some(path) => Err(anyhow!(
            "no file in {} has the tensor {path}",
            folder.display()
        )),
        None => Ok(model),
    }
}

/// The bytes of all tensors, as a file would hold them.
pub fn weight_bytes(model: &impl Module) -> usize {
    struct Bytes(usize);
    impl ModuleVisitor for Bytes {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0 += param.shape().num_elements() * param.dtype().size();
        }

        fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
            self.0 += param.shape().num_elements() * param.dtype().size();
        }
    }
    let mut bytes = Bytes(0);
    model.visit(&mut bytes);
    bytes.0
}

/// One sequence, as a batch.
pub fn ids_on(ids: &[u32], device: &Device) -> Tensor<2, Int> {
    Tensor::from_data(TensorData::new(ids.to_vec(), [1, ids.len()]), device)
}
