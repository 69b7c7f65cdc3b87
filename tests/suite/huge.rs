//! Layers beyond the 2^30 values that one launch of a GPU kernel takes.

#![cfg(feature = "cuda")]

mod cuda {
    use burn::module::Param;
    use burn::nn::Linear;
    use burn::prelude::*;
    use burn_compress::QuantizedLinear;

    use crate::support::tensor;

    /// The input is a column of row factors times ones, and the weights are ones times a row of
    /// channel factors. So each output is the inputs' count times its two factors.
    fn compare(rows: usize, inputs: usize, channels: usize) {
        let device = Device::cuda(0);
        let factors = |len: usize, period: usize| -> Vec<f32> {
            (0..len).map(|index| (1 + index % period) as f32).collect()
        };
        let by_row = tensor(&factors(rows, 251), [rows, 1], &device);
        let by_channel = tensor(&factors(channels, 241), [1, channels], &device);
        let ones = Tensor::<2>::ones([1, inputs], &device);
        let layer = QuantizedLinear::from(Linear {
            weight: Param::from_tensor(ones.clone().transpose() * by_channel.clone()),
            bias: None,
        });
        let output = layer.into_frozen().forward(by_row.clone() * ones);
        let error = output / by_row / by_channel / inputs as f32 - 1.0;
        let largest: f32 = error.abs().max_dim(1).max().into_scalar();
        assert!(largest < 1e-5, "the error is {largest}");
    }

    #[test]
    #[ignore = "needs 24 GB on the card"]
    fn weights_of_2_to_the_30_values() {
        compare(3, 4096, 262_144 + 512);
    }

    #[test]
    #[ignore = "needs 24 GB on the card"]
    fn an_input_of_2_to_the_30_values() {
        compare(262_144 + 100, 4096, 24);
    }

    #[test]
    #[ignore = "needs 24 GB on the card"]
    fn an_output_of_2_to_the_30_values() {
        compare(32_768 + 100, 64, 32_768);
    }
}
