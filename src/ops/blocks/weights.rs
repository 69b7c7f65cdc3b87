use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use super::terms::{bands, terms_of};
use crate::Result;
use crate::backends::{BlockOps, check_support, len_limit};
use crate::compat::device::{download, moved};
use crate::layout::{BlockCodes, Blocks, Precision};
use crate::ops::flat::{joined, upload};
use crate::ops::integer::operands::{
    check_weights, download_bits, fitted, fitted_bias, product_of,
};
use crate::ops::integer::{in_id_bands, in_row_bands, pack, unpack};

/// Weights in [`Blocks`], in the form that their device's kernels read. They are not empty.
#[derive(Clone, Debug)]
pub(crate) struct BlockWeights {
    codes: Tensor<1, Int>,
    scales: Tensor<1, Int>,
    terms: Tensor<1, Int>,
    /// A layer with no bias has zeros here.
    bias: Tensor<1>,
    format: Blocks,
    channels: usize,
}

impl BlockWeights {
    /// `dims` are the inputs, then the output channels.
    pub fn check(dims: [usize; 2], device: &Device) -> Result<()> {
        check_weights(device, Precision::F32, dims)?;
        let padded_len = dims[0].next_multiple_of(Blocks::LEN);
        check_support(device, Precision::F32, padded_len.saturating_mul(dims[1]))
    }

    /// `matrix` has a column for each channel, and no autodiff.
    pub fn encode(matrix: Tensor<2>, codes: BlockCodes) -> Result<Self> {
        let [len, channels] = matrix.dims();
        Self::check([len, channels], &matrix.device())?;
        let (format, terms) = (Blocks { codes, len }, terms_of(&matrix, codes));
        let encode = |band: Tensor<2>| {
            let terms = terms.clone().into_dispatch();
            let (codes, scales) = Dispatch::encode_blocks(band.into_dispatch(), terms, format);
            (Tensor::from_dispatch(codes), Tensor::from_dispatch(scales))
        };
        let (codes, scales) = bands(&matrix).map(encode).unzip();
        drop(matrix);
        Ok(Self::from_rows(
            [joined(codes, 0), joined(scales, 0)],
            terms,
            format,
        ))
    }

    pub fn zeros([len, channels]: [usize; 2], codes: BlockCodes, device: &Device) -> Result<Self> {
        let device = &device.clone().without_autodiff();
        Self::check([len, channels], device)?;
        let format = Blocks { codes, len };
        let rows = [format.code_words(), format.scale_words()]
            .map(|words| Tensor::zeros([channels * words], (device, DType::I32)));
        Ok(Self::from_rows(
            rows,
            Tensor::zeros([len], (device, DType::U32)),
            format,
        ))
    }

    fn from_rows(
        [codes, scales]: [Tensor<1, Int>; 2],
        terms: Tensor<1, Int>,
        format: Blocks,
    ) -> Self {
        let [code_width, scale_width] = format.panel_widths();
        let channels = scales.dims()[0] / format.scale_words();
        Self {
            channels,
            bias: Tensor::zeros([channels], (&terms.device(), DType::F32)),
            codes: pack(codes, format.code_words(), code_width),
            scales: pack(scales, format.scale_words(), scale_width),
            terms,
            format,
        }
    }

    fn rows(&self) -> [Tensor<1, Int>; 2] {
        let [code_width, scale_width] = self.format.panel_widths();
        [
            unpack(self.codes.clone(), self.channels, code_width),
            unpack(self.scales.clone(), self.channels, scale_width),
        ]
    }

    pub fn dims(&self) -> [usize; 2] {
        [self.format.len, self.channels]
    }

    pub fn device(&self) -> Device {
        self.terms.device()
    }

    pub fn bias(&self) -> Tensor<1> {
        self.bias.clone()
    }

    #[track_caller]
    pub fn with_bias(self, bias: Tensor<1>) -> Self {
        let bias = fitted_bias(bias, &self.bias);
        Self { bias, ..self }
    }

    /// A row for each channel: its codes, and then its scales.
    pub fn stored_dims(&self) -> [usize; 2] {
        [
            self.channels,
            self.format.code_words() + self.format.scale_words(),
        ]
    }

    /// Downloads the codes and scales in their stored form.
    pub fn words(&self) -> Result<TensorData> {
        let parts = self.rows().map(|rows| {
            let words = rows.dims()[0] / self.channels;
            rows.reshape([self.channels, words])
        });
        download(Tensor::cat(parts.into(), 1))
    }

    /// Takes the form that [`Self::words`] gives.
    #[track_caller]
    pub fn with_words(self, words: TensorData) -> Self {
        let words = fitted(words, &self.stored_dims(), DType::I32);
        let words = Tensor::<2, Int>::from_data(words, (&self.device(), DType::I32));
        let (codes, scales) = (self.format.code_words(), self.format.scale_words());
        let rows = [
            words.clone().narrow(1, 0, codes),
            words.narrow(1, codes, scales),
        ];
        Self::from_rows(rows.map(|rows| rows.flatten(0, 1)), self.terms, self.format)
            .with_bias(self.bias)
    }

    /// Downloads each input's mean and factor.
    pub fn terms(&self) -> Result<TensorData> {
        download_bits(self.terms.clone())
    }

    #[track_caller]
    pub fn with_terms(self, terms: TensorData) -> Self {
        let terms = fitted(terms, &[self.format.len], DType::I32);
        let terms = upload(terms.as_bytes().to_vec(), DType::U32, &self.device());
        Self { terms, ..self }
    }

    pub fn to_device(&self, device: &Device) -> Result<Self> {
        let device = &device.clone().without_autodiff();
        if *device == self.device() {
            return Ok(self.clone());
        }
        Self::check(self.dims(), device)?;
        let [codes, scales] = self.rows().map(|rows| moved(rows, device));
        let terms = upload(self.terms()?.as_bytes().to_vec(), DType::U32, device);
        Ok(Self::from_rows([codes?, scales?], terms, self.format)
            .with_bias(moved(self.bias(), device)?))
    }

    /// Returns a row of weights for each id in `wanted`, which is on this device and not empty.
    pub fn decode(&self, wanted: Tensor<1, Int>) -> Tensor<2> {
        in_id_bands(wanted, self.format.len, |wanted| {
            let ([codes, scales, terms], wanted) = (self.dispatched(), wanted.into_dispatch());
            let (channels, format) = (self.channels, self.format);
            Tensor::from_dispatch(Dispatch::decode_blocks(
                wanted, codes, scales, terms, channels, format,
            ))
        })
    }

    /// Maps the last dimension of `input` to the channels. The result has the input's type, and no
    /// autodiff.
    #[track_caller]
    pub fn multiply<const D: usize>(&self, operation: &str, input: Tensor<D>) -> Result<Tensor<D>> {
        product_of(operation, input, (self.dims(), &self.bias), |input| {
            Ok(self.multiply_within(len_limit(&self.device()), input))
        })
    }

    fn multiply_within<const D: usize>(&self, limit: usize, input: Tensor<D>) -> Tensor<D> {
        let dims = [self.format.count() * Blocks::LEN, self.channels];
        in_row_bands(input, dims, limit, |input| {
            let ([codes, scales, terms], bias) = (self.dispatched(), self.bias().into_dispatch());
            Dispatch::multiply_blocks(input, codes, scales, terms, bias, self.format)
        })
    }

    fn dispatched(&self) -> [DispatchTensor; 3] {
        [&self.codes, &self.scales, &self.terms].map(|words| words.clone().into_dispatch())
    }
}

#[cfg(all(test, any(feature = "flex", feature = "ndarray", feature = "_cube")))]
mod tests {
    use burn::tensor::Distribution;

    use super::*;

    #[test]
    fn a_product_in_bands_has_the_bits_of_a_whole_one() {
        let (device, normal) = (Device::default(), Distribution::Normal(0.0, 1.0));
        let input = Tensor::<3>::random([3, 5, 20], normal, &device);
        let matrix = Tensor::random([20, 9], normal, &device);
        let weights = BlockWeights::encode(matrix, BlockCodes::Int8).unwrap();
        let run = |limit| weights.multiply_within(limit, input.clone()).into_data();
        assert_eq!(run(7 * 64 + 1), run(usize::MAX));
    }
}
