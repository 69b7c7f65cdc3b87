//! Runs a backward pass, and tells of each gradient as soon as the pass has made one.

use std::sync::{Arc, Mutex};

use burn::backend::autodiff::grads::Gradients;
use burn::module::{Module, ModuleVisitor, Param};
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::tensor::Tensor;

use crate::comm::lock;
use crate::ops::tap::{Hook, Leaf, tapped};

/// A parameter's index, and its flat gradient so far. More is added if the weight has another use.
pub(crate) type Sighting = (usize, Tensor<1>);

type Probe = Box<dyn Fn(&Gradients) -> Option<Tensor<1>> + Send>;

struct Watch<W> {
    /// The parameters that have yet to get a gradient.
    unseen: Vec<(usize, Probe)>,
    watcher: Option<W>,
}

pub(crate) trait Watcher: Send + 'static {
    /// It is called first at the depth of the loss, and then at each depth that was asked for.
    fn at_depth(&mut self, depth: usize, new: Vec<Sighting>);
}

/// The gradients of `loss`, added to the `earlier` ones. `watcher` has a turn at each depth below `depth`.
pub(crate) fn watched<M: Module, W: Watcher>(
    loss: Tensor<1>,
    model: &M,
    earlier: GradientsParams,
    depth: usize,
    watcher: W,
) -> (GradientsParams, W) {
    let mut prober = Prober {
        earlier: &earlier,
        probes: Vec::new(),
    };
    model.visit(&mut prober);
    let probes = prober.probes.into_iter().enumerate();
    let watch = Arc::new(Mutex::new(Watch {
        unseen: probes
            .filter_map(|(index, probe)| Some((index, probe?)))
            .collect(),
        watcher: Some(watcher),
    }));
    // Burn may keep the graph after a panic, and whoever waits for the watcher must see it go.
    let weak = Arc::downgrade(&watch);
    let hook = Hook(Arc::new(move |depth, gradients| {
        if let Some(watch) = weak.upgrade() {
            lock(&watch).look(depth, gradients);
        }
    }));
    let gradients = added(tapped(loss, depth, &hook), model, earlier);
    let watcher = lock(&watch).watcher.take();
    (gradients, watcher.expect("only this takes it"))
}

/// The gradients of `loss`, added to the `earlier` ones.
pub(crate) fn added<M: Module>(
    loss: Tensor<1>,
    model: &M,
    earlier: GradientsParams,
) -> GradientsParams {
    let mut all = GradientsAccumulator::new();
    all.accumulate(model, earlier);
    all.accumulate(model, GradientsParams::from_grads(loss.backward(), model));
    all.grads()
}

impl<W: Watcher> Watch<W> {
    fn look(&mut self, depth: usize, gradients: &Gradients) {
        let mut new = Vec::new();
        self.unseen.retain(|(index, probe)| {
            let gradient = probe(gradients).map(|gradient| new.push((*index, gradient)));
            gradient.is_none()
        });
        if let Some(watcher) = &mut self.watcher {
            watcher.at_depth(depth, new);
        }
    }
}

struct Prober<'a> {
    earlier: &'a GradientsParams,
    probes: Vec<Option<Probe>>,
}

impl ModuleVisitor for Prober<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let len = param.shape().num_elements();
        let probe = || -> Probe {
            let (leaf, earlier) = (Leaf::new(param.val()), self.earlier.get::<D>(param.id));
            Box::new(move |gradients| {
                let new = leaf.gradient::<D>(gradients)?;
                let all = earlier
                    .iter()
                    .cloned()
                    .fold(new, |new, earlier| earlier + new);
                Some(all.reshape([len]))
            })
        };
        self.probes
            .push((param.is_require_grad() && len > 0).then(probe));
    }
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
    use burn::tensor::Device;

    use super::*;
    use crate::model::parameters;

    impl Watcher for Vec<(usize, usize)> {
        fn at_depth(&mut self, depth: usize, new: Vec<Sighting>) {
            self.extend(new.into_iter().map(|(index, _)| (depth, index)));
        }
    }

    /// Burn's order is no promise. If it changed, the gradients would all come at the end.
    #[test]
    fn the_layers_of_burns_transformer_come_one_by_one_from_the_last() {
        let device = Device::flex().autodiff();
        let model = TransformerEncoderConfig::new(4, 8, 2, 3).init(&device);
        let input = TransformerEncoderInput::new(Tensor::ones([1, 2, 4], &device));
        let loss = model.forward(input).sum();
        let (_, mut seen) = watched(loss, &model, GradientsParams::new(), 1000, Vec::new());

        let parameters = parameters::list(&model);
        seen.retain(|&(_, index)| parameters[index].path.ends_with("linear_outer.weight"));
        let layer = |&(_, index): &(usize, usize)| &parameters[index].path[..8];
        let layers: Vec<_> = seen.iter().map(layer).collect();
        assert_eq!(layers, ["layers.2", "layers.1", "layers.0"]);
        assert!(seen.is_sorted_by(|earlier, later| earlier.0 > later.0 && later.0 > 1));
    }
}
