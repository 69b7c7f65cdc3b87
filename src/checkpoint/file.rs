//! One file of a checkpoint, on its way to bytes and back.

use std::fs;
use std::io::{BufWriter, Write};
use std::ops::Deref;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{BoxError, Error, Result};

type Streamer = Box<dyn FnOnce(&mut dyn Write) -> Result<(), BoxError> + Send>;
/// It gets a path that it may use for a scratch file, if it is on its way to a disk.
type Packer = Box<dyn FnOnce(Option<&Path>) -> Result<burn_pack::Writer, BoxError> + Send>;

enum Body {
    Stream(Streamer),
    Tensors(Packer),
}

/// A file that is yet to be encoded, on any thread. On its way to a disk, it is never whole in memory.
pub(super) struct File {
    pub name: String,
    body: Body,
}

impl File {
    pub fn new<B: Deref<Target = [u8]>>(
        name: impl Into<String>,
        encode: impl FnOnce() -> Result<B, BoxError> + Send + 'static,
    ) -> Self {
        let body = Body::Stream(Box::new(|sink| Ok(sink.write_all(&encode()?)?)));
        Self {
            name: name.into(),
            body,
        }
    }

    pub fn cbor(name: impl Into<String>, value: impl Serialize + Send + 'static) -> Self {
        let body = Body::Stream(Box::new(move |sink| {
            Ok(ciborium::into_writer(&value, sink)?)
        }));
        Self {
            name: name.into(),
            body,
        }
    }

    pub fn tensors(
        name: impl Into<String>,
        pack: impl FnOnce(Option<&Path>) -> Result<burn_pack::Writer, BoxError> + Send + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            body: Body::Tensors(Box::new(pack)),
        }
    }

    /// An error names `folder`.
    pub fn encode(self, folder: &Path) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let encoded = match self.body {
            Body::Stream(stream) => stream(&mut bytes),
            Body::Tensors(pack) => pack(None).and_then(|writer| {
                bytes.resize(writer.size()?, 0);
                Ok(writer.write_into(&mut bytes)?)
            }),
        };
        encoded.map(|()| bytes).map_err(at(folder))
    }

    pub fn write_to(self, path: &Path) -> Result<(), BoxError> {
        match self.body {
            Body::Stream(stream) => {
                let mut sink = BufWriter::new(fs::File::create(path)?);
                stream(&mut sink)?;
                Ok(sink.flush()?)
            }
            Body::Tensors(pack) => {
                let scratch = path.with_extension("scratch");
                pack(Some(&scratch))?.write_to_file_in_place(path)?;
                match scratch.exists() {
                    true => Ok(fs::remove_file(scratch)?),
                    false => Ok(()),
                }
            }
        }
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
