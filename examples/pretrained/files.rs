//! Finds a folder's files of weights as `transformers` does.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::store::{ModuleStore, SafetensorsStore};
use burn::tensor::Bytes;
use serde::Deserialize;

use super::read_optional;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

/// The one file, or else the shards that the index names. Any others are left from an earlier save.
pub fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let single = folder.join("model.safetensors");
    if single.exists() {
        return Ok(vec![single]);
    }
    let index: Index =
        read_optional(folder, "model.safetensors.index.json")?.with_context(|| {
            format!(
                "{} has no model.safetensors, and no index of shards",
                folder.display()
            )
        })?;
    let names = BTreeSet::from_iter(index.weight_map.into_values());
    let files = Vec::from_iter(names.into_iter().map(|name| folder.join(name)));
    for file in &files {
        ensure!(
            file.is_file(),
            "the index names {}, which is not there",
            file.display()
        );
    }
    Ok(files)
}

/// Whether the files have the tied `table` only under the name of the output layer.
pub fn has_only_the_head(files: &[PathBuf], table: &str) -> Result<bool> {
    let mut found = [None, None];
    for file in files {
        let mut store = SafetensorsStore::from_file(file);
        let all = store
            .get_all_tensors()
            .with_context(|| format!("cannot load {}", file.display()))?;
        for (found, wanted) in found.iter_mut().zip([table, "lm_head.weight"]) {
            let tensor = all.iter().find(|(name, _)| name.ends_with(wanted));
            *found = found.take().or(tensor.map(|(_, tensor)| tensor.clone()));
        }
    }
    if let [Some(table), Some(head)] = &found {
        let [table, head]: [Bytes; 2] = [table.to_bytes()?, head.to_bytes()?];
        ensure!(
            *table == *head,
            "tie_word_embeddings is on, but lm_head.weight differs from the table of tokens"
        );
    }
    Ok(matches!(found, [None, Some(_)]))
}
