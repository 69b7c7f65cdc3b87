//! Finds and loads the digits.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::prelude::*;

use super::idx;

pub const SIDE: usize = 28;
pub const PIXELS: usize = SIDE * SIDE;
pub const CLASSES: usize = 10;

/// Over the training set, with pixels from 0 to 1.
const MEAN: f32 = 0.1307;
const DEVIATION: f32 = 0.3081;

/// Where the files may be under `--data`: as torchvision and as Burn keep them.
const SUBFOLDERS: [&str; 5] = ["", "MNIST/raw", "raw", "train", "test"];

pub const FILE_NAMES: [&str; 4] = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
];
const SAMPLE: [&[u8]; 4] = [
    include_bytes!("sample/train-images-idx3-ubyte.gz"),
    include_bytes!("sample/train-labels-idx1-ubyte.gz"),
    include_bytes!("sample/t10k-images-idx3-ubyte.gz"),
    include_bytes!("sample/t10k-labels-idx1-ubyte.gz"),
];

pub struct Mnist {
    pub train: Digits,
    pub test: Digits,
    /// `None` for the sample.
    pub folder: Option<PathBuf>,
}

pub struct Digits {
    pixels: Vec<u8>,
    labels: Vec<u8>,
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub images: Tensor<2>,
    pub labels: Tensor<1, Int>,
}

impl Mnist {
    /// Without a folder, it loads the sample.
    pub fn load(folder: Option<PathBuf>) -> Result<Self> {
        let read = |file: usize, item: &[usize]| -> Result<(String, Vec<u8>)> {
            let Some(folder) = &folder else {
                return Ok((FILE_NAMES[file].into(), idx::read(SAMPLE[file], item)?));
            };
            let path = find(folder, FILE_NAMES[file])?;
            let opened = File::open(&path)
                .map(BufReader::new)
                .map_err(anyhow::Error::from);
            let bytes = opened.and_then(|opened| idx::read(opened, item));
            let name = path.display().to_string();
            Ok((
                name.clone(),
                bytes.with_context(|| format!("cannot read {name}"))?,
            ))
        };
        let train = Digits::new(read(0, &[SIDE, SIDE])?, read(1, &[])?)?;
        let test = Digits::new(read(2, &[SIDE, SIDE])?, read(3, &[])?)?;
        Ok(Self {
            train,
            test,
            folder,
        })
    }
}

fn find(folder: &Path, name: &str) -> Result<PathBuf> {
    ensure!(folder.is_dir(), "{} is not a folder", folder.display());
    let dotted = name.replace("-idx", ".idx");
    // The first is the one that --download has verified.
    let spellings = [
        format!("{name}.gz"),
        name.into(),
        format!("{dotted}.gz"),
        dotted,
    ];
    let in_subfolder = |subfolder| {
        spellings
            .iter()
            .map(move |spelling| folder.join(subfolder).join(spelling))
    };
    let found = SUBFOLDERS
        .into_iter()
        .flat_map(in_subfolder)
        .find(|path| path.is_file());
    found.with_context(|| {
        format!(
            "{} has no {name}, gzipped or not; --download fetches it",
            folder.display()
        )
    })
}

impl Digits {
    fn new(
        (images_file, pixels): (String, Vec<u8>),
        (labels_file, labels): (String, Vec<u8>),
    ) -> Result<Self> {
        let (images, count) = (pixels.len() / PIXELS, labels.len());
        ensure!(
            images == count,
            "{images_file} has {images} images, but {labels_file} has {count} labels"
        );
        let largest = labels.iter().copied().max().unwrap_or_default();
        ensure!(
            usize::from(largest) < CLASSES,
            "{labels_file} has the label {largest}, which is not a digit"
        );
        Ok(Self { pixels, labels })
    }

    pub fn len(&self) -> usize {
        self.labels.len()
    }

    pub fn batch(&self, indices: &[usize], device: &Device) -> Batch {
        let mut pixels = Vec::with_capacity(indices.len() * PIXELS);
        for index in indices {
            let image = self.pixels[index * PIXELS..][..PIXELS].iter();
            pixels.extend(image.map(|&pixel| (f32::from(pixel) / 255.0 - MEAN) / DEVIATION));
        }
        let labels: Vec<i32> = indices
            .iter()
            .map(|&index| self.labels[index].into())
            .collect();
        Batch {
            images: Tensor::from_data(TensorData::new(pixels, [indices.len(), PIXELS]), device),
            labels: Tensor::from_data(TensorData::new(labels, [indices.len()]), device),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use flate2::{Compression, write::GzEncoder};
    use tempfile::{TempDir, tempdir};

    use super::*;

    fn idx_file(shape: &[u32], bytes: &[u8]) -> Vec<u8> {
        let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
        [0, 0, 8, shape.len() as u8]
            .into_iter()
            .chain(sizes)
            .chain(bytes.iter().copied())
            .collect()
    }

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    /// Two digits in each set, stored at `place(name)`.
    fn folder_with(place: impl Fn(&str) -> String, is_gzipped: bool) -> TempDir {
        let folder = tempdir().unwrap();
        let (images, labels) = (
            idx_file(&[2, 28, 28], &[7; 2 * PIXELS]),
            idx_file(&[2], &[3, 9]),
        );
        for (name, bytes) in FILE_NAMES.iter().zip([&images, &labels, &images, &labels]) {
            let path = folder.path().join(place(name));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(
                path,
                if is_gzipped {
                    gzip(bytes)
                } else {
                    bytes.clone()
                },
            )
            .unwrap();
        }
        folder
    }

    #[test]
    fn the_sample_starts_as_mnist_does() {
        let mnist = Mnist::load(None).unwrap();
        assert_eq!((mnist.train.len(), mnist.test.len()), (8000, 2000));
        assert_eq!(mnist.train.labels[..5], [5, 0, 4, 1, 9]);
        assert_eq!(mnist.test.labels[..5], [7, 2, 1, 0, 4]);
    }

    #[test]
    fn every_usual_spelling_is_found() {
        for folder in [
            folder_with(|name| name.into(), false),
            folder_with(|name| name.into(), true),
            folder_with(|name| format!("{name}.gz"), true),
            folder_with(|name| format!("{name}.gz"), false),
            folder_with(|name| name.replace("-idx", ".idx"), false),
            folder_with(|name| name.replace("-idx", ".idx") + ".gz", true),
            folder_with(|name| format!("MNIST/raw/{name}"), false),
        ] {
            let mnist = Mnist::load(Some(folder.path().into())).unwrap();
            assert_eq!(
                (mnist.test.labels, mnist.train.pixels),
                (vec![3, 9], vec![7; 2 * PIXELS])
            );
        }
    }

    #[test]
    fn a_bad_file_is_named_with_the_cause() {
        let good = idx_file(&[2, 28, 28], &[7; 2 * PIXELS]);
        let zipped = gzip(&good);
        let mut wrong_checksum = zipped.clone();
        wrong_checksum[zipped.len() - 6] ^= 1;
        for (file, bytes, cause) in [
            (0, vec![], "ends inside its header"),
            (0, b"<html>Not found</html>".to_vec(), "not the right kind"),
            (0, idx_file(&[2], &[1, 2]), "not the right kind"),
            (0, good[..100].to_vec(), "cut short"),
            (0, zipped[..zipped.len() - 4].to_vec(), "cut short"),
            (0, wrong_checksum, "damaged"),
            (0, [&good[..], &[0]].concat(), "goes on after"),
            (2, idx_file(&[u32::MAX, 28, 28], &[0; 9]), "cut short"),
            (2, idx_file(&[1, 32, 32], &[0; 1024]), "shape [32, 32]"),
            (2, idx_file(&[0, 28, 28], &[]), "no items"),
            (1, idx_file(&[3], &[1, 2, 3]), "has 3 labels"),
            (3, idx_file(&[2], &[1, 10]), "label 10"),
        ] {
            let folder = folder_with(|name| name.into(), false);
            fs::write(folder.path().join(FILE_NAMES[file]), bytes).unwrap();
            let message = format!(
                "{:#}",
                Mnist::load(Some(folder.path().into())).err().unwrap()
            );
            assert!(
                message.contains(FILE_NAMES[file]) && message.contains(cause),
                "{message}"
            );
        }
    }
}
