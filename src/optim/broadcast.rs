//! Gives every rank the weights of rank 0.
//!
//! Burn draws weights lazily from one global generator. So the other ranks never read theirs:
//! they would race with rank 0 for it, and a seed would no longer fix the run.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Int, Shape, Tensor, TensorData};

use crate::comm::{Call, Description, odd_one_out};
use crate::{Error, Result, Worker};

/// Tensors share a message up to this size.
const MESSAGE_BYTES: usize = 1 << 24;

/// Rank 0's tensors in the model's order, or none on rank 0 itself.
pub(super) struct Weights(std::vec::IntoIter<TensorData>);

/// Fetches the weights without touching `model`, so that a failure leaves it whole.
pub(super) fn exchange(model: &impl Module, worker: &Worker) -> Result<Weights> {
    let mut outline = Outline::default();
    model.visit(&mut outline);
    // This also holds rank 0 back until every rank is done seeding and building.
    let outlines =
        worker.all_gather(Call::Broadcast, Ok((outline.lines.clone(), outline.dtypes)))?;
    odd_one_out(
        &outlines,
        |(lines, _)| lines,
        |odd, usual| odd.difference(usual),
    )?;

    // Reading fixes the order in which the weights are drawn, so a lone worker does it too.
    let mut reader = Reader(Vec::new());
    if worker.rank() == 0 {
        model.visit(&mut reader);
    }
    let mut own = Vec::new();
    let sizes = reader.0.into_iter().map(|data| {
        let data = data?;
        let size = (data.dtype(), data.as_bytes().len());
        own.push(data);
        Ok(size)
    });
    let sizes: Vec<(DType, usize)> = worker
        .all_gather(Call::Broadcast, sizes.collect())?
        .swap_remove(0);
    check_dtypes(&outlines, &sizes)?;

    let received =
        transfer(worker, own, &sizes, outline.shapes).inspect_err(|error| worker.abort(error))?;
    Ok(Weights(received.into_iter()))
}

/// A weight that is not yet drawn has no type, and takes rank 0's.
fn check_dtypes(
    outlines: &[(Description, Vec<Option<DType>>)],
    sizes: &[(DType, usize)],
) -> Result<()> {
    for (rank, (lines, dtypes)) in outlines.iter().enumerate() {
        for ((line, dtype), (usual, _)) in lines.0.iter().zip(dtypes).zip(sizes) {
            if let Some(dtype) = dtype.filter(|dtype| dtype != usual) {
                let difference = format!("its {line} is {}, not {}", dtype.name(), usual.name());
                return Err(Error::RankMismatch {
                    rank,
                    reference: 0,
                    difference,
                });
            }
        }
    }
    Ok(())
}

fn transfer(
    worker: &Worker,
    own: Vec<TensorData>,
    sizes: &[(DType, usize)],
    shapes: Vec<Shape>,
) -> Result<Vec<TensorData>> {
    if sizes.len() != shapes.len() {
        return Err(Error::bytes_from(0, "the weights do not fit the model"));
    }
    let (mut own, mut tensors) = (own.into_iter(), sizes.iter().zip(shapes).peekable());
    let (mut received, mut incoming) = (Vec::new(), vec![Vec::new(); worker.size()]);
    while tensors.peek().is_some() {
        let (mut batch, mut bytes) = (Vec::new(), 0usize);
        while let Some(tensor @ (&(_, len), _)) = tensors.next_if(|_| bytes < MESSAGE_BYTES) {
            bytes = bytes.saturating_add(len);
            batch.push(tensor);
        }
        let mut message = Vec::new();
        own.by_ref()
            .take(batch.len())
            .for_each(|data| message.extend_from_slice(data.as_bytes()));
        worker.exchange(&vec![message.as_slice(); worker.size()], &mut incoming)?;
        if worker.rank() == 0 {
            continue;
        }

        let mut rest = incoming[0].as_slice();
        if rest.len() != bytes {
            return Err(Error::bytes_from(
                0,
                format!("there are {} bytes, not {bytes}", rest.len()),
            ));
        }
        for (&(dtype, len), shape) in batch {
            let bytes = rest.split_off(..len).unwrap_or_default().to_vec();
            let data = TensorData::try_from_bytes_vec(bytes, shape, dtype);
            received.push(data.map_err(|error| Error::bytes_from(0, error))?);
        }
    }
    Ok(received)
}

/// What can be known of a model without drawing its weights.
#[derive(Default)]
struct Outline {
    path: Vec<String>,
    lines: Description,
    shapes: Vec<Shape>,
    dtypes: Vec<Option<DType>>,
}

impl Outline {
    fn add<const D: usize, K: Basic>(&mut self, kind: &str, param: &Param<Tensor<D, K>>)
    where
        Tensor<D, K>: Parameter,
    {
        let shape = param.lazy_shape();
        self.lines.0.push(format!(
            "{kind} `{}` {:?}",
            self.path.join("."),
            shape.as_slice()
        ));
        self.shapes.push(shape);
        self.dtypes
            .push(param.is_initialized().then(|| param.dtype()));
    }
}

impl ModuleVisitor for Outline {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.add("parameter", param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add("integer parameter", param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add("boolean parameter", param);
    }
}

struct Reader(Vec<Result<TensorData>>);

impl Reader {
    fn read<const D: usize, K: Basic>(&mut self, tensor: Tensor<D, K>) {
        self.0.push(tensor.try_into_data().map_err(Error::from));
    }
}

impl ModuleVisitor for Reader {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.read(param.val());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.read(param.val());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.read(param.val());
    }
}

impl Weights {
    fn replace<const D: usize, K: Basic>(
        &mut self,
        param: Param<Tensor<D, K>>,
    ) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter,
    {
        let Some(data) = self.0.next() else {
            return param;
        };
        let (id, dtype) = (param.id, data.dtype());
        let tensor = Tensor::<D, K>::from_data(data, (&param.lazy_device(), dtype));
        // Only loading keeps a parameter's settings without drawing its weights. It also applies
        // the layer's file layout, which these weights are not in, so that is undone.
        param
            .transform_for_load(tensor.clone(), id)
            .map(|loaded| Parameter::set_require_grad(tensor, Parameter::is_require_grad(&loaded)))
    }
}

impl ModuleMapper for Weights {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.replace(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.replace(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.replace(param)
    }
}
