//! One file of a checkpoint, on its way to bytes and back.

use std::ops::Deref;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{BoxError, Error, Result};

pub(super) type Content = Box<dyn Deref<Target = [u8]> + Send>;

/// A file that is yet to be encoded, on any thread.
pub(super) struct File {
    pub name: String,
    encode: Box<dyn FnOnce() -> Result<Content, BoxError> + Send>,
}

impl File {
    pub fn new<B: Deref<Target = [u8]> + Send + 'static>(
        name: impl Into<String>,
        encode: impl FnOnce() -> Result<B, BoxError> + Send + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            encode: Box::new(|| Ok(Box::new(encode()?))),
        }
    }

    pub fn cbor(name: impl Into<String>, value: impl Serialize + Send + 'static) -> Self {
        Self::new(name, move || Ok(to_cbor(&value)?))
    }

    /// An error names `folder`.
    pub fn encode(self, folder: &Path) -> Result<Content> {
        (self.encode)().map_err(at(folder))
    }
}

pub(super) fn to_cbor(value: &impl Serialize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).map_err(|error| error.to_string())?;
    Ok(bytes)
}

pub(super) fn from_cbor<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    ciborium::from_reader(bytes).map_err(|error| match error {
        ciborium::de::Error::Semantic(_, reason) => reason,
        other => other.to_string(),
    })
}

/// Puts `path` into an error.
pub(super) fn at<E: ToString>(path: &Path) -> impl FnOnce(E) -> Error {
    move |reason| Error::checkpoint(path, reason)
}
