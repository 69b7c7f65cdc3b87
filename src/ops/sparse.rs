use std::fmt;

use burn::tensor::{DType, Device, Int, Tensor};

use super::flat;
use crate::backends::check_support;
use crate::compat::device::{self, download};
use crate::layout::{Columns, Precision, Quota, SparseFormat};
use crate::{Error, Result, TopK};

/// The values that [`top_k`](crate::top_k) selected, with their indices, kept on its device.
///
/// It stands for a flat tensor that is zero elsewhere. Clones share their memory.
/// [`to_bytes`](Self::to_bytes) has no header. Serde adds a version and the description, and loads
/// onto Burn's default device.
///
/// ```
/// use burn::{prelude::*, tensor::DType};
/// use burn_compress::{SparseTensor, TopK, ValueFormat, top_k};
///
/// let (device, selection) = (Device::flex(), TopK::per_block(5).with_values(ValueFormat::Bf16));
/// let input = Tensor::<2>::ones([10, 512], &device);
/// let (sparse, _) = top_k(input.clone(), input.zeros_like(), selection)?;
/// assert_eq!((sparse.entries(), sparse.size_in_bytes()), (50, 160));
///
/// let copy = SparseTensor::from_bytes(&sparse.to_bytes()?, 5120, selection, DType::F32, &device)?;
/// assert_eq!(copy.indices()?[..6], [0, 1, 2, 3, 4, 512]);
/// # Ok::<(), burn_compress::Error>(())
/// ```
#[derive(Clone)]
pub struct SparseTensor {
    /// There are no records if there are no entries.
    pub(super) records: Option<Tensor<1, Int>>,
    len: usize,
    selection: TopK,
    precision: Precision,
    device: Device,
}

impl SparseTensor {
    pub(super) fn unfilled(
        len: usize,
        selection: TopK,
        precision: Precision,
        device: &Device,
    ) -> Result<Self> {
        let device = device.clone().without_autodiff();
        check_support(&device, precision, len)?;
        let longest = selection.block_size.unwrap_or(len).min(len);
        // The second limit keeps every size in bits within a `usize`.
        if u32::try_from(longest).is_err() || len > usize::MAX / 128 {
            let reason = format!("{len} values in blocks of {longest} are too many to index");
            return Err(Error::unsupported(reason));
        }
        Ok(Self {
            records: None,
            len,
            selection,
            precision,
            device,
        })
    }

    /// Reads sparse records onto `device`.
    ///
    /// The bytes do not describe themselves, so pass what [`len`](Self::len),
    /// [`selection`](Self::selection) and [`dtype`](Self::dtype) gave.
    ///
    /// # Errors
    ///
    /// If the length does not fit the description, an index is out of range, repeated or out of
    /// order, or a value is not finite. Nothing is allocated before these checks pass.
    pub fn from_bytes(
        bytes: &[u8],
        len: usize,
        selection: TopK,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let mut sparse = Self::unfilled(len, selection, Precision::of(dtype)?, device)?;
        let (entries, expected) = (sparse.entries(), sparse.size_in_bytes());
        if bytes.len() != expected {
            let reason = format!(
                "{entries} of {len} values take {expected} bytes, not {}",
                bytes.len()
            );
            return Err(Error::bytes(reason));
        }
        sparse
            .format()
            .validate(bytes, &sparse.columns())
            .map_err(Error::bytes)?;
        sparse.records =
            (entries > 0).then(|| flat::upload(bytes.to_vec(), DType::U32, &sparse.device));
        Ok(sparse)
    }

    /// The records, little-endian. Waits for the device.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        match self.records.clone() {
            Some(records) => Ok(download(records)?.as_bytes().to_vec()),
            None => Ok(Vec::new()),
        }
    }

    /// The selected indices into the flattened tensor, rising. Waits for the device.
    pub fn indices(&self) -> Result<Vec<usize>> {
        let (bytes, columns, format) = (self.to_bytes()?, self.columns(), self.format());
        let (mut indices, mut start) = (Vec::with_capacity(self.entries()), 0);
        if !bytes.is_empty() {
            for (len, word) in format.records(&bytes, &columns) {
                indices.extend(format.read(word, len).map(|(index, _)| start + index));
                start += len;
            }
        }
        Ok(indices)
    }

    /// The number of values in the tensor that it stands for.
    ///
    /// A few stored bytes can claim any length. Check it before you [`scatter`](crate::scatter)
    /// what you do not trust, since that allocates them all.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether that tensor has no values.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number of selected values.
    pub fn entries(&self) -> usize {
        self.columns().sum(|len| self.format().entries(len))
    }

    /// How they were selected.
    pub fn selection(&self) -> TopK {
        self.selection
    }

    /// The type that [`scatter`](crate::scatter) gives: f32 or f64.
    pub fn dtype(&self) -> DType {
        self.precision.float()
    }

    /// The size of the records, which is the length of [`to_bytes`](Self::to_bytes).
    pub fn size_in_bytes(&self) -> usize {
        4 * self.format().words(&self.columns())
    }

    /// Where the records are.
    pub fn device(&self) -> Device {
        self.device.clone()
    }

    /// The same values on another device, of any enabled backend.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        let mut moved = Self::unfilled(self.len, self.selection, self.precision, device)?;
        moved.records = self
            .records
            .clone()
            .map(|records| device::moved(records, &moved.device))
            .transpose()?;
        Ok(moved)
    }

    /// Blocks until the device has finished the work queued so far, this selection included.
    pub fn wait(&self) -> Result<()> {
        device::wait_for(&self.device)
    }

    pub(super) fn format(&self) -> SparseFormat {
        let TopK { k, values, .. } = self.selection;
        SparseFormat {
            quota: Quota::Count(k),
            values,
            precision: self.precision,
        }
    }

    pub(super) fn columns(&self) -> Columns {
        Columns::blocks(
            self.len,
            self.selection.block_size.unwrap_or(self.len.max(1)),
        )
    }
}

impl fmt::Debug for SparseTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SparseTensor")
            .field("len", &self.len)
            .field("selection", &self.selection)
            .field("dtype", &self.dtype())
            .field("device", &self.device)
            .finish()
    }
}
