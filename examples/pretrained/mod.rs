//! Reads a model's folder as Hugging Face lays it out.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::module::{ModuleVisitor, Param};
use burn::prelude::*;
use burn::store::{FloatCastAdapter, ModuleSnapshot, SafetensorsStore};
use burn::store::{ModuleAdapter, PyTorchToBurnAdapter};
use burn::tensor::DType;
use burn_compress::twins::Plan;
use serde::de::DeserializeOwned;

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

pub fn read_config<T: DeserializeOwned>(folder: &Path) -> Result<T> {
    let file = folder.join("config.json");
    serde_json::from_str(&read_text(&file)?)
        .with_context(|| format!("cannot use {}", file.display()))
}

/// How the files name and lay out a model's tensors.
pub struct Layout {
    /// A pattern, and what replaces it in a name.
    pub renames: &'static [(&'static str, &'static str)],
    /// Whether linear layers have a row for each output, as PyTorch's do.
    pub is_transposed: bool,
}

/// Loads every safetensors file of `folder`. Each integer layer freezes as soon as it is read.
pub fn load<M: Module>(mut model: M, folder: &Path, layout: &Layout, plan: &Plan) -> Result<M> {
    plan.freeze_on_load(&mut model)?;
    let mut missing: Option<BTreeSet<String>> = None;
    for file in weight_files(folder)? {
        let (store, to_f32) = (
            SafetensorsStore::from_file(&file),
            FloatCastAdapter::to(DType::F32),
        );
        let mut store = match layout.is_transposed {
            true => store.with_from_adapter(PyTorchToBurnAdapter.chain(to_f32)),
            false => store.with_from_adapter(to_f32),
        };
        for (pattern, replacement) in layout.renames {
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

fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let (entry, is_weights) = (entry?, |name: &str| {
            name.starts_with("model") && name.ends_with(".safetensors")
        });
        if is_weights(&entry.file_name().to_string_lossy()) {
            files.push(entry.path());
        }
    }
    ensure!(
        !files.is_empty(),
        "{} has no model.safetensors",
        folder.display()
    );
    files.sort();
    Ok(files)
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
