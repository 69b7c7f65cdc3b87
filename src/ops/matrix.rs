use std::ops::{Bound, Range, RangeBounds};

use burn::tensor::{DType, Device, Int, Tensor};

use super::flat;
use crate::backends::check_support;
use crate::compat::device::{download, moved, wait_for};
use crate::layout::{Columns, Precision, RecordFormat};
use crate::{Error, Result};

/// Packed codes with two bounds per column, kept on the device that made them.
///
/// A *column* is a run along the last dimension of the tensor given to
/// [`quantize`](crate::quantize), so it is a row as Burn prints it. The name is CNTK's, whose
/// matrices are column-major. Clones share their memory.
///
/// [`to_bytes`](Self::to_bytes) gives CNTK's layout, which has no header. Serde adds a version,
/// the shape, the width and the float type, and loads onto Burn's default device.
///
/// ```
/// use burn::{prelude::*, tensor::DType};
/// use burn_compress::{Quantization, QuantizedMatrix, quantize};
///
/// let device = Device::flex();
/// let input = Tensor::<2>::ones([10, 512], &device);
/// let (matrix, _) = quantize(input.clone(), input.zeros_like(), Quantization::new(1)?)?;
/// assert_eq!(matrix.size_in_bytes(), 10 * (8 + 512 / 8));
///
/// let bytes = matrix.slice_columns(2..5).to_bytes()?;
/// let part = QuantizedMatrix::from_bytes(&bytes, [3, 512], 1, DType::F32, &device)?;
/// assert_eq!(part.bounds()?, matrix.bounds()?[2..5]);
/// # Ok::<(), burn_compress::Error>(())
/// ```
#[derive(Clone)]
pub struct QuantizedMatrix {
    /// An empty matrix has no records, and the bounds of its columns are zero.
    records: Option<Tensor<1, Int>>,
    dims: [usize; 2],
    format: RecordFormat,
    device: Device,
}

impl QuantizedMatrix {
    pub(super) fn new(records: Tensor<1, Int>, dims: [usize; 2], format: RecordFormat) -> Self {
        let empty = Self::empty(dims, format, records.device());
        let records = Some(records);
        Self { records, ..empty }
    }

    pub(super) fn empty(dims: [usize; 2], format: RecordFormat, device: Device) -> Self {
        Self {
            records: None,
            dims,
            format,
            device,
        }
    }

    /// Reads column records in CNTK's layout onto `device`.
    ///
    /// The bytes do not describe themselves, so pass what [`dims`](Self::dims),
    /// [`bits`](Self::bits) and [`dtype`](Self::dtype) gave.
    ///
    /// # Errors
    ///
    /// If the length does not fit the description, if bounds are reversed or not finite, or if
    /// an unused bit is set. Nothing is allocated before these checks pass.
    pub fn from_bytes(
        bytes: &[u8],
        dims: [usize; 2],
        bits: u32,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let format = RecordFormat::new(bits, Precision::of(dtype)?)?;
        let [count, len] = dims;
        let described = format!("{count} columns of {len} {bits}-bit {} codes", dtype.name());
        let expected = format.checked_bytes(count, len);
        let expected =
            expected.ok_or_else(|| Error::bytes(format!("{described} cannot fit in memory")))?;
        if bytes.len() != expected {
            let reason = format!("{described} take {expected} bytes, not {}", bytes.len());
            return Err(Error::bytes(reason));
        }
        format
            .validate(bytes, &Columns::uniform(count, len))
            .map_err(Error::bytes)?;

        let device = device.clone().without_autodiff();
        check_support(&device, format.precision, count * len)?;
        if count * len > 0 {
            let records = flat::upload(bytes.to_vec(), format.precision.word(), &device);
            Ok(Self::new(records, dims, format))
        } else if bytes.iter().all(|&byte| byte == 0) {
            Ok(Self::empty(dims, format, device))
        } else {
            Err(Error::bytes(
                "an empty column has bounds that are not zero".into(),
            ))
        }
    }

    /// The column records in CNTK's layout, little-endian. Waits for the device.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(match self.records() {
            Some(records) => download(records)?.as_bytes().to_vec(),
            None => vec![0; self.size_in_bytes()],
        })
    }

    /// The number of columns and the values in each: the shape of the decoded tensor.
    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }

    /// Bits per value.
    pub fn bits(&self) -> u32 {
        self.format.bits
    }

    /// The type of the bounds and of the decoded values: f32 or f64.
    pub fn dtype(&self) -> DType {
        self.format.precision.float()
    }

    /// The size of the records, which is the length of [`to_bytes`](Self::to_bytes).
    pub fn size_in_bytes(&self) -> usize {
        self.format.words(&self.columns()) * self.format.precision.bytes()
    }

    /// Where the records are.
    pub fn device(&self) -> Device {
        self.device.clone()
    }

    /// The same matrix on another device, of any enabled backend.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        let device = device.clone().without_autodiff();
        check_support(&device, self.format.precision, self.columns().values())?;
        let records = self
            .records()
            .map(|records| moved(records, &device))
            .transpose()?;
        Ok(Self {
            records,
            device,
            ..*self
        })
    }

    /// Blocks until the device has finished the work queued so far, this matrix included.
    ///
    /// Ops and reads keep their order without it. Use it to time work or to see its errors early.
    pub fn wait(&self) -> Result<()> {
        wait_for(&self.device)
    }

    /// Each column's lower and upper bound. Reads back only those.
    ///
    /// The bounds are not the levels: see [`unquantize`](crate::unquantize).
    pub fn bounds(&self) -> Result<Vec<(f64, f64)>> {
        let [count, len] = self.dims;
        let Some(records) = self.records() else {
            return Ok(vec![(0.0, 0.0); count]);
        };
        let records = records.reshape([count, self.format.record_words(len)]);
        let bounds = download(records.narrow(1, 0, RecordFormat::BOUNDS))?;
        let pairs = bounds
            .as_bytes()
            .chunks_exact(RecordFormat::BOUNDS * self.format.precision.bytes());
        Ok(pairs.map(|pair| self.format.read_bounds(pair)).collect())
    }

    /// A range of columns as a matrix of its own, on the same device.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    #[track_caller]
    pub fn slice_columns(&self, columns: impl RangeBounds<usize>) -> Self {
        let columns = self.resolve("slice_columns", 0, columns);
        let words = self.format.record_words(self.dims[1]);
        let records = self.records().filter(|_| !columns.is_empty());
        Self {
            records: records
                .map(|records| records.narrow(0, columns.start * words, columns.len() * words)),
            dims: [columns.len(), self.dims[1]],
            ..self.clone()
        }
    }

    /// The indices that `range` selects along `axis`.
    #[track_caller]
    pub(super) fn resolve(
        &self,
        operation: &str,
        axis: usize,
        range: impl RangeBounds<usize>,
    ) -> Range<usize> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.dims[axis],
        };
        assert!(
            start <= end && end <= self.dims[axis],
            "{operation}: {start}..{end} is not within dimension {axis} of {:?}",
            self.dims
        );
        start..end
    }

    pub(super) fn records(&self) -> Option<Tensor<1, Int>> {
        self.records.clone()
    }

    pub(super) fn format(&self) -> RecordFormat {
        self.format
    }

    pub(super) fn columns(&self) -> Columns {
        Columns::uniform(self.dims[0], self.dims[1])
    }
}
