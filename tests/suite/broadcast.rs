//! Every kind of parameter must arrive whole, and only rank 0 may draw from Burn's generator.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::module::{Param, ParamId, RunningState};
use burn::nn::{Linear, LinearConfig, LinearLayout};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::{QuantizedLinearConfig, run_threads};

use crate::support::{Bag, sgd, small_config, values};

on_every_backend!(
    every_kind_of_parameter_arrives,
    only_rank_0_draws_its_weights,
    a_pending_statistic_does_not_undo_it,
    a_frozen_base_travels_only_if_a_rank_lacks_it,
    large_models_take_several_messages
);

#[derive(Module, Debug)]
struct Mixed {
    by_column: Linear,
    frozen: Linear,
    running: RunningState<Tensor<1>>,
    counts: Param<Tensor<1, Int>>,
    mask: Param<Tensor<1, Bool>>,
}

fn every_kind_of_parameter_arrives(device: &Device) {
    let results = run_threads(3, |worker| {
        let (device, rank) = (device.clone().autodiff(), worker.rank());
        let model = Mixed {
            by_column: LinearConfig::new(3, 5)
                .with_layout(LinearLayout::Col)
                .init(&device),
            frozen: LinearConfig::new(5, 5).init(&device).no_grad(),
            running: RunningState::new(Tensor::full([2], rank as f32 + 0.5, &device)),
            counts: Param::initialized(ParamId::new(), Tensor::full([2], rank as i32 + 7, &device)),
            mask: Param::initialized(
                ParamId::new(),
                Tensor::from_data([rank == 0, rank != 0], &device),
            ),
        };
        // Until it is drawn, this layout reports its shape transposed. Rank 2 has drawn it.
        if rank == 2 {
            model.by_column.weight.val();
        }
        let id = model.by_column.weight.id;
        let model = sgd(&small_config("1bit"), &worker).broadcast(model)?;

        assert_eq!(model.by_column.weight.id, id);
        assert_eq!(
            model.by_column.weight.transform_for_save().dims(),
            [5, 3],
            "the file layout is kept"
        );
        assert_eq!(values::<f32, 1>(model.running.value()), [0.5, 0.5]);
        assert_eq!(model.counts.val().try_into_vec_as::<i64>()?, [7, 7]);
        assert_eq!(model.mask.val().int().try_into_vec_as::<i64>()?, [1, 0]);
        let output = model
            .frozen
            .forward(model.by_column.forward(Tensor::<2>::ones([1, 3], &device)));
        assert_eq!(
            GradientsParams::from_grads(output.sum().backward(), &model).len(),
            2,
            "frozen stays frozen"
        );
        Ok([model.by_column.weight.val(), model.frozen.weight.val()].map(values::<f32, 2>))
    });
    let results = results.unwrap();
    assert!(results.iter().all(|weights| *weights == results[0]));
}

fn only_rank_0_draws_its_weights(device: &Device) {
    let draws = Arc::new(AtomicUsize::new(0));
    let results = run_threads(4, |worker| {
        let (draws, rank) = (draws.clone(), worker.rank());
        let draw = move |device: &Device, requires_grad| {
            draws.fetch_add(1, Ordering::Relaxed);
            Tensor::<1>::full([3], rank as f32 + 2.0, device).set_require_grad(requires_grad)
        };
        let lazy = Param::uninitialized(
            ParamId::new(),
            draw,
            device.clone().autodiff(),
            true,
            Shape::new([3]),
        );
        Ok(sgd(&small_config("1bit"), &worker)
            .broadcast(Bag {
                tensors: vec![lazy],
            })?
            .weights())
    });
    assert_eq!(results.unwrap(), vec![vec![vec![2.0; 3]]; 4]);
    assert_eq!(draws.load(Ordering::Relaxed), 1);
}

fn a_pending_statistic_does_not_undo_it(device: &Device) {
    let results = run_threads(2, |worker| {
        let running = RunningState::new(Tensor::<1>::zeros([1], device));
        running.update(Tensor::full([1], worker.rank() as f32 + 1.0, device));
        let frozen = QuantizedLinearConfig::new(2, 2).init_frozen(device);
        let (running, _) = sgd(&small_config("1bit"), &worker).broadcast((running, frozen))?;
        Ok(values::<f32, 1>(running.value_sync()))
    });
    assert_eq!(results.unwrap(), [[1.0], [1.0]]);
}

fn large_models_take_several_messages(device: &Device) {
    const LENS: [usize; 3] = [3, 1 << 22, 5];
    // With two receivers, each passes half of the bytes on.
    run_threads(3, |worker| {
        let param = |len: usize| {
            Param::from_data(
                TensorData::new(vec![(len + worker.rank()) as f32; len], [len]),
                device,
            )
        };
        let model = sgd(&small_config("1bit"), &worker).broadcast(Bag {
            tensors: LENS.map(param).into(),
        })?;
        for (param, len) in model.tensors.iter().zip(LENS) {
            assert_eq!(
                values::<f32, 1>(param.val().narrow(0, len - 2, 2)),
                [len as f32; 2]
            );
        }
        Ok(())
    })
    .unwrap();
}

fn a_frozen_base_travels_only_if_a_rank_lacks_it(device: &Device) {
    let broadcast = |odd_rank: usize| {
        let results = run_threads(3, |worker| {
            let plain = crate::integer_reference::Plain::random(
                [256, 64],
                1 + u64::from(worker.rank() == odd_rank),
            );
            let device = device.clone().autodiff();
            let frozen = burn_compress::QuantizedLinear::from(plain.linear(&device)).into_frozen();
            let model = (
                plain.linear(&device).no_grad(),
                frozen,
                LinearConfig::new(64, 2).init(&device),
            );
            let mut optim = sgd(&small_config("none"), &worker);
            let (base, frozen, head) = optim.broadcast(model)?;
            let input = Tensor::<2>::ones([1, 256], &device);
            let output = head.forward(base.forward(input.clone()) + frozen.forward(input));
            Ok((values::<f32, 2>(output), optim.stats().bytes_sent))
        });
        let results = results.unwrap();
        assert!(results.iter().all(|other| other.0 == results[0].0));
        results[0].1
    };
    let (alike, odd) = (broadcast(3), broadcast(2));
    assert!(alike < 3000 && odd > 5 * 256 * 64, "{alike}, {odd}");
}
