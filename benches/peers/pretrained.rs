//! Our side of `pretrained.py`: default layers that another process makes and calls.
//!
//! A request on standard input is four u64 and then a matrix of f32: a layer's number, how many more layers
//! share its input, and the matrix's rows and columns. A new number brings that layer's weights. Any other is
//! answered with its output.

use std::io::{BufRead, Read, Write, stdin, stdout};

use burn::module::Param;
use burn::prelude::*;
use burn_compress::twins::{Linear, Plan, share_input};

fn main() -> anyhow::Result<()> {
    let (mut requests, mut layers, mut group) = (stdin().lock(), Vec::<Linear>::new(), Vec::new());
    while !requests.fill_buf()?.is_empty() {
        let mut header = [0u64; 4];
        requests.read_exact(bytemuck::cast_slice_mut(&mut header))?;
        let [number, more, rows, columns] = header.map(|word| word as usize);
        let mut values = vec![0f32; rows * columns];
        requests.read_exact(bytemuck::cast_slice_mut(&mut values))?;
        let matrix =
            Tensor::<2>::from_data(TensorData::new(values, [rows, columns]), &Device::flex());
        if let Some(layer) = layers.get(number) {
            stdout().write_all(layer.forward(matrix).into_data().as_bytes())?;
            stdout().flush()?;
            continue;
        }
        let weight = Param::from_tensor(matrix);
        group.push(Linear::from(burn::nn::Linear { weight, bias: None }));
        if more == 0 {
            share_input(&mut group);
            Plan::default().freeze(&mut group)?;
            layers.append(&mut group);
        }
    }
    Ok(())
}
