//! Our side of `pretrained.py`: default layers that another process makes and calls.
//!
//! A request on standard input is three u64 and then a matrix of f32: a layer's number, and the matrix's
//! rows and columns. A new number brings that layer's weights. Any other is answered with its output.

use std::io::{BufRead, Read, Write, stdin, stdout};

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use burn_compress::{FrozenLinear, QuantizedLinear};

fn main() -> anyhow::Result<()> {
    let (mut requests, mut layers) = (stdin().lock(), Vec::<FrozenLinear>::new());
    while !requests.fill_buf()?.is_empty() {
        let mut header = [0u64; 3];
        requests.read_exact(bytemuck::cast_slice_mut(&mut header))?;
        let [number, rows, columns] = header.map(|word| word as usize);
        let mut values = vec![0f32; rows * columns];
        requests.read_exact(bytemuck::cast_slice_mut(&mut values))?;
        let matrix =
            Tensor::<2>::from_data(TensorData::new(values, [rows, columns]), &Device::flex());
        match layers.get(number) {
            Some(layer) => stdout().write_all(layer.forward(matrix).into_data().as_bytes())?,
            None => {
                let weight = Param::from_tensor(matrix);
                layers.push(QuantizedLinear::from(Linear { weight, bias: None }).into_frozen());
            }
        }
        stdout().flush()?;
    }
    Ok(())
}
