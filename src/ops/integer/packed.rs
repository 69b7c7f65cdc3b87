use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::{DType, Device, FloatDType, Int, Tensor, TensorData};

use super::bands::{self, largest_len, padded_len};
use super::operands::{check_weights, download_bits, fitted, fitted_bias, product_of};
use super::symmetric::codes_of;
use crate::Result;
use crate::backends::{IntegerOps, check_support, len_limit};
use crate::compat::device::{download, moved};
use crate::layout::{Encoding, Precision, Product, Width};
use crate::ops::flat::{cast, upload};

/// The right-hand side of a product, in the form that its device's kernels read. It is not empty.
#[derive(Clone, Debug)]
pub(crate) struct PackedWeights {
    packed: Tensor<1, Int>,
    /// The packed matrix's numbers of inputs and of output channels.
    dims: [usize; 2],
    width: Width,
    precision: Precision,
    scales: Tensor<1>,
    /// A layer with no bias has zeros here.
    bias: Tensor<1>,
}

impl PackedWeights {
    /// Whether a layer of these inputs and outputs can be packed on `device`.
    pub fn check(dims: [usize; 2], device: &Device) -> Result<()> {
        check_weights(device, Precision::F32, dims)
    }

    pub fn encode(matrix: Tensor<2>, encoding: Encoding, precision: Precision) -> Result<Self> {
        let (dims, width) = (matrix.dims(), encoding.width());
        let device = matrix.device();
        check_weights(&device, precision, dims)?;
        if matches!(encoding, Encoding::Whole { .. }) {
            // One scale for the whole matrix cannot be found band by band.
            check_support(&device, precision, padded_len(dims))?;
        }
        let matrix = cast(matrix.without_autodiff(), precision.float());
        let (packed, scales) = bands::pack(matrix, encoding, precision, len_limit(&device));
        Ok(Self::unbiased(packed, scales, dims, width, precision))
    }

    /// Weights that are all zero.
    pub fn zeros(dims: [usize; 2], width: Width, device: &Device) -> Result<Self> {
        let (device, precision) = (device.clone().without_autodiff(), Precision::F32);
        check_weights(&device, precision, dims)?;
        let row_words = width.row_words(dims[0]);
        let rows = Tensor::zeros([dims[1] * row_words], (&device, DType::I32));
        let scales = Tensor::zeros([dims[1]], (&device, DType::F32));
        Ok(Self::unbiased(
            pack(rows, row_words, width),
            scales,
            dims,
            width,
            precision,
        ))
    }

    pub fn unbiased(
        packed: Tensor<1, Int>,
        scales: Tensor<1>,
        dims: [usize; 2],
        width: Width,
        precision: Precision,
    ) -> Self {
        Self {
            packed,
            dims,
            width,
            precision,
            bias: scales.zeros_like(),
            scales,
        }
    }

    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }

    /// The same codes for `len` inputs, which must fill as many words.
    pub fn with_len(self, len: usize) -> Self {
        assert_eq!(self.width.row_words(len), self.row_words());
        let dims = [len, self.dims[1]];
        Self { dims, ..self }
    }

    pub fn device(&self) -> Device {
        self.scales.device()
    }

    pub fn scales(&self) -> Tensor<1> {
        self.scales.clone()
    }

    pub fn bias(&self) -> Tensor<1> {
        self.bias.clone()
    }

    #[track_caller]
    pub fn with_bias(self, bias: Tensor<1>) -> Self {
        let bias = fitted_bias(bias, &self.bias);
        Self { bias, ..self }
    }

    /// The bit patterns of f32 scales, as i32. Waits for the device.
    pub fn scale_bits(&self) -> Result<TensorData> {
        download_bits(self.scales())
    }

    #[track_caller]
    pub fn with_scale_bits(self, bits: TensorData) -> Self {
        let bits = fitted(bits, &[self.dims[1]], DType::I32);
        let scales = upload(bits.as_bytes().to_vec(), DType::F32, &self.device());
        Self { scales, ..self }
    }

    /// The packed words, the scales and the bias.
    pub fn dispatched(&self) -> [DispatchTensor; 3] {
        [
            self.packed.clone().into_dispatch(),
            self.scales().into_dispatch(),
            self.bias().into_dispatch(),
        ]
    }

    fn row_words(&self) -> usize {
        self.width.row_words(self.dims[0])
    }

    fn rows(&self) -> Tensor<1, Int> {
        unpack(self.packed.clone(), self.dims[1], self.width)
    }

    /// The codes as i8 or i16, with a row for each channel and no padding. Waits for the device.
    pub fn codes(&self) -> Result<TensorData> {
        let ([len, channels], dtype) = (self.dims, self.width.dtype());
        let words = download(self.rows())?;
        let rows = words.as_bytes().chunks(4 * self.row_words());
        let rows: Vec<_> = rows.map(|row| &row[..len * dtype.size()]).collect();
        Ok(TensorData::from_bytes_vec(
            rows.concat(),
            [channels, len],
            dtype,
        ))
    }

    /// Takes the codes in the form that [`Self::codes`] gives.
    #[track_caller]
    pub fn with_codes(self, codes: TensorData) -> Self {
        let ([len, channels], dtype) = (self.dims, self.width.dtype());
        let codes = fitted(codes, &[channels, len], dtype);
        let mut bytes = vec![0; channels * 4 * self.row_words()];
        let rows = codes.as_bytes().chunks(len * dtype.size());
        for (padded, row) in bytes.chunks_mut(4 * self.row_words()).zip(rows) {
            padded[..row.len()].copy_from_slice(row);
        }
        let packed = pack(
            upload(bytes, DType::I32, &self.device()),
            self.row_words(),
            self.width,
        );
        Self { packed, ..self }
    }

    pub fn to_device(&self, device: &Device) -> Result<Self> {
        let device = device.clone().without_autodiff();
        if device == self.device() {
            return Ok(self.clone());
        }
        check_weights(&device, self.precision, self.dims)?;
        Ok(Self {
            packed: pack(moved(self.rows(), &device)?, self.row_words(), self.width),
            scales: moved(self.scales(), &device)?,
            bias: moved(self.bias(), &device)?,
            ..*self
        })
    }

    /// The matrix that the codes stand for.
    pub fn unquantize(&self) -> Tensor<2> {
        let [len, channels] = self.dims;
        let codes = codes_of(self.rows(), [channels, len], self.width);
        (codes.cast(FloatDType::from(self.precision.float())) * self.scales().unsqueeze_dim(1))
            .transpose()
    }

    /// Maps the last dimension of `input` to the channels. The result has the input's type, and no
    /// autodiff.
    #[track_caller]
    pub fn multiply<const D: usize>(
        &self,
        operation: &str,
        input: Tensor<D>,
        product: Product,
    ) -> Result<Tensor<D>> {
        product_of(operation, input, (self.dims, &self.bias), |input| {
            if matches!(product.input, Some(Encoding::Whole { .. })) {
                let rows = input.shape().num_elements() / self.dims[0];
                check_support(&self.device(), self.precision, largest_len(rows, self.dims))?;
            }
            let weights = (self.packed.clone(), self.scales(), self.bias());
            let limit = len_limit(&self.device());
            Ok(bands::multiply(
                input,
                weights,
                product,
                self.precision,
                limit,
            ))
        })
    }
}

pub(crate) fn pack(rows: Tensor<1, Int>, row_words: usize, width: Width) -> Tensor<1, Int> {
    Tensor::from_dispatch(Dispatch::pack_rows(rows.into_dispatch(), row_words, width))
}

pub(crate) fn unpack(packed: Tensor<1, Int>, channels: usize, width: Width) -> Tensor<1, Int> {
    let rows = Dispatch::unpack_rows(packed.into_dispatch(), channels, width);
    Tensor::from_dispatch(rows)
}
