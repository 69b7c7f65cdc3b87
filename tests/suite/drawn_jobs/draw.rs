//! What a job is made of, how a seed picks each part, and what can be expected of the result.

use burn::module::ParamGroup;
use burn_compress::BackwardPrecision;
use burn_compress::{CompressedOptimizerConfig, Method};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use serde_json::{Value, json};

use crate::support::{CODECS, MATRIX_CODECS};

/// The samples in a step, of all ranks together. Any drawn number of ranks divides it.
pub const ROWS: usize = 60;
pub const STEPS: usize = 7;

/// Some go dense, some share a bucket, and some are several buckets long.
const VECTORS: [&[usize]; 5] = [&[1], &[7], &[40], &[300], &[1501]];
const MATRICES: [&[usize]; 7] = [
    &[3, 5],
    &[20, 12],
    &[4, 4, 3, 3],
    &[9, 64],
    &[16, 6, 3, 3],
    &[48, 33],
    &[130, 16],
];

#[derive(Clone, Debug)]
pub struct Job {
    /// The keys of a settings file.
    pub settings: Value,
    /// Those of the run before a resume, if they are others. The method may differ too.
    pub earlier_settings: Option<Value>,
    /// Whether the model has a tensor without a gradient for each rule.
    pub has_state: bool,
    /// The matrices are the weights of integer layers with this backward pass.
    pub backward: Option<BackwardPrecision>,
    /// The positions of tensors that have a codec of their own.
    pub groups: Vec<(usize, &'static str)>,
    pub inner: Inner,
    /// Whether the inner optimizer rounds differently on each rank, as on a GPU.
    pub drifts: bool,
    pub shapes: Vec<&'static [usize]>,
    /// The position of a tensor that the model has a second time, at its end.
    pub tied: Option<usize>,
    /// The position of a tensor that only the first sample of every third step uses.
    pub rare: Option<usize>,
    /// Above zero, the gradients depend on the weights.
    pub curvature: f32,
    pub is_uneven: bool,
    /// The step in which the first sample's gradient is NaN.
    pub spoilt_step: Option<usize>,
    pub acts: Vec<Act>,
    pub cluster: Cluster,
    pub store: Store,
    pub upset: Upset,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Inner {
    Sgd,
    Momentum,
    Adam,
    /// SGD with Burn's clipping of each tensor's norm.
    Clipped,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Act {
    Step(usize),
    Flush,
    Switch(&'static str),
    /// The user adds a constant to every weight.
    Shift,
}

/// The ranks, and the choices that must change no bit of the result.
#[derive(Clone, Debug)]
pub struct Cluster {
    pub hosts: Vec<usize>,
    pub has_bulk_channel: bool,
    pub overlaps: bool,
    /// The rank that plans as a GPU does, which makes all of them do so.
    pub gpu: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    Gathered,
    Parts,
    Background,
}

#[derive(Clone, Debug)]
pub enum Upset {
    /// The job saves and stops before act number `at`, and goes on in `cluster`.
    Resume {
        at: usize,
        cluster: Cluster,
    },
    LostRank(Loss),
}

/// A rank ends after its exchange of this number on either channel, counted from the start of an act.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    pub rank: usize,
    pub act: usize,
    pub exchange: usize,
}

struct Dice {
    rng: ChaCha8Rng,
    /// Whether every codec is `none`, so that one device's weights are to be expected.
    is_dense: bool,
}

impl Dice {
    fn new(seed: u64) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        Self {
            is_dense: rng.random_ratio(1, 4),
            rng,
        }
    }

    fn below(&mut self, end: usize) -> usize {
        self.rng.random_range(0..end)
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    /// Once in `count` times, a number below `end`.
    fn sometimes(&mut self, count: usize, end: usize) -> Option<usize> {
        self.one_in(count).then(|| self.below(end))
    }

    fn pick<T: Clone>(&mut self, all: &[T]) -> T {
        all.choose(&mut self.rng).unwrap().clone()
    }

    fn codec(&mut self) -> &'static str {
        match self.is_dense {
            true => "none",
            false => self.pick(&[&CODECS[..], &MATRIX_CODECS].concat()),
        }
    }

    /// Layers of a matrix and a vector: a small one, a large one and perhaps one more, or in any order.
    fn shapes(&mut self) -> Vec<&'static [usize]> {
        let mut matrices = vec![self.pick(&MATRICES[1..3]), self.pick(&MATRICES[4..])];
        matrices.extend(self.one_in(2).then(|| self.pick(&MATRICES)));
        let is_network = !self.one_in(3);
        let vectors = if is_network { &VECTORS[..3] } else { &VECTORS };
        let mut shapes: Vec<_> = matrices
            .into_iter()
            .flat_map(|matrix| [matrix, self.pick(vectors)])
            .collect();
        if !is_network {
            shapes.shuffle(&mut self.rng);
            shapes.truncate(2 + self.below(5));
        }
        shapes
    }

    fn hosts(&mut self) -> Vec<usize> {
        let (ranks, hosts) = (self.pick(&[1, 2, 2, 2, 3, 3, 4, 5]), 1 + self.below(3));
        (0..ranks).map(|_| self.below(hosts)).collect()
    }

    fn cluster(&mut self, hosts: Vec<usize>) -> Cluster {
        Cluster {
            has_bulk_channel: !self.one_in(3),
            overlaps: !self.one_in(4),
            gpu: self.sometimes(2, hosts.len()),
            hosts,
        }
    }

    /// Once in `count` times, gives `key` one of the `values`.
    fn set(&mut self, settings: &mut Value, count: usize, key: &str, values: Value) -> bool {
        let is_set = self.one_in(count);
        if is_set {
            settings[key] = self.pick(values.as_array().unwrap());
        }
        is_set
    }

    /// `is_linear` leaves out all that bends or forgets a gradient.
    fn settings(&mut self, is_linear: bool) -> Value {
        use Method::{Gradients, OneBitAdam, Outer, Updates};
        let methods = [Gradients, Gradients, Gradients, Updates, Outer, OneBitAdam];
        let method = self.pick(&methods[..methods.len() - usize::from(is_linear)]);
        let mut all = json!({ "compression": self.codec(), "method": method });
        self.set(&mut all, 6, "dense_warmup", json!([1, 2, 4]));
        if method == Gradients {
            if self.set(&mut all, 3, "delay", json!([true])) {
                self.set(&mut all, 2, "delayed_agreement", json!([true]));
            }
            self.set(&mut all, 6, "local_momentum", json!([0.5]));
        } else if method == OneBitAdam {
            self.set(&mut all, 1, "dense_warmup", json!([1, 3, STEPS]));
        } else {
            self.set(&mut all, 1, "local_steps", json!([1, 2, 3, 5]));
            all["outer_momentum"] = json!(if is_linear {
                0.0
            } else {
                self.pick(&[0.0, 0.5])
            });
        }
        if method == Outer {
            self.set(&mut all, 3, "overlap_steps", json!([1, 2, 9]));
        }
        if !is_linear {
            self.set(&mut all, 2, "clip_norm", json!([1.0, 20.0, 500.0]));
            self.set(&mut all, 6, "residual_decay", json!([0.1]));
        }
        self.set(&mut all, 3, "two_level", json!([true]));
        self.set(&mut all, 6, "keep_zeros", json!([true]));
        self.set(&mut all, 6, "density_warmup", json!([4]));
        self.set(&mut all, 4, "top_k_values", json!(["f32", "int8"]));
        self.set(
            &mut all,
            1,
            "dense_below",
            json!([0, 10, 100, 100, 100, 1024]),
        );
        self.set(&mut all, 1, "block_size", json!([7, 32, 32, 100, 512]));
        all
    }
}

impl Job {
    pub fn draw(seed: u64) -> Self {
        let dice = &mut Dice::new(seed);
        let is_linear = dice.one_in(2);
        let mut settings = dice.settings(is_linear);
        let has_own_momentum =
            settings["method"] == "onebit-adam" || settings["local_momentum"] == 0.5;
        let inner = match is_linear || has_own_momentum {
            true => Inner::Sgd,
            false => dice.pick(&[Inner::Sgd, Inner::Momentum, Inner::Adam, Inner::Clipped]),
        };
        let (shapes, hosts) = (dice.shapes(), dice.hosts());
        let tensors = shapes.len();
        // Just under a stripe, it cuts that into two parts, and leaves room beside each in a batch.
        let stripe = shapes
            .iter()
            .map(|shape| shape.iter().product::<usize>())
            .max()
            .unwrap()
            .div_ceil(hosts.len());
        let most = (9 * stripe).div_ceil(10);
        dice.set(
            &mut settings,
            1,
            "bucket_size",
            json!([60, 200, most.div_ceil(2), most, most, most]),
        );

        let mut acts: Vec<Act> = (0..STEPS).map(Act::Step).collect();
        for extra in [Act::Flush, Act::Switch(dice.codec())] {
            if let Some(at) = dice.sometimes(5, STEPS) {
                acts.insert(at, extra);
            }
        }
        acts.push(Act::Flush);
        let at = 1 + dice.below(acts.len() - 1);
        let upset = match dice.below(4) {
            0 if hosts.len() > 1 => Upset::LostRank(Loss {
                rank: dice.below(hosts.len()),
                act: at - 1,
                exchange: dice.below(6),
            }),
            kind => {
                let hosts = if kind == 1 {
                    dice.hosts()
                } else {
                    hosts.clone()
                };
                Upset::Resume {
                    at,
                    cluster: dice.cluster(hosts),
                }
            }
        };
        let mut job = Self {
            settings,
            earlier_settings: None,
            has_state: false,
            backward: None,
            groups: (0..dice.pick(&[0, 0, 1, 2]))
                .map(|_| (dice.below(tensors), dice.codec()))
                .collect(),
            inner,
            drifts: dice.one_in(6),
            shapes,
            tied: dice.sometimes(4, tensors),
            rare: dice.sometimes(4, tensors),
            curvature: if is_linear { 0.0 } else { 0.5 },
            is_uneven: dice.one_in(2),
            spoilt_step: dice.sometimes(5, STEPS),
            acts,
            cluster: dice.cluster(hosts),
            store: dice.pick(&[Store::Gathered, Store::Parts, Store::Background]),
            upset,
        };
        job.has_state = dice.one_in(3);
        let passes = [
            BackwardPrecision::Int8InputGradient,
            BackwardPrecision::Int8,
        ];
        job.backward = passes.get(Dice::new(!seed).below(10)).copied();
        if let Some(at) = dice
            .sometimes(5, STEPS)
            .filter(|_| is_linear && job.spoilt_step.is_none())
        {
            job.acts.insert(at + 1, Act::Shift);
        }
        if is_linear
            && job.spoilt_step.is_none()
            && !job.has("local_momentum")
            && job.loss().is_none()
            && dice.one_in(5)
        {
            let mut earlier = dice.settings(true);
            earlier.as_object_mut().unwrap().remove("local_momentum");
            job.earlier_settings = Some(earlier);
        }
        let has_low_rank = format!("{job:?}").contains("lowrank");
        for settings in job.earlier_settings.iter_mut().chain([&mut job.settings]) {
            let fits = ["delay", "local_momentum", "keep_zeros"]
                .iter()
                .all(|&key| settings[key].is_null());
            if fits && settings["method"] == "gradients" && !has_low_rank {
                dice.set(settings, 2, "sharding", json!([true]));
            }
        }
        job
    }

    pub fn config(&self) -> CompressedOptimizerConfig {
        let mut settings = self.settings.clone();
        if self.has_state {
            settings["state"] = json!({ "state.0": "mean", "state.1": "sum", "state.2": "first", "state.3": "own" });
        }
        let config: CompressedOptimizerConfig = serde_json::from_value(settings).unwrap();
        self.groups
            .iter()
            .fold(config, |config, (position, codec)| {
                let group = ParamGroup::from_predicate(format!("tensors.{position}."));
                config.with_group(group, codec.parse().unwrap())
            })
    }

    /// The job as it runs before its resume.
    pub fn earlier(&self) -> Self {
        let settings = self
            .earlier_settings
            .clone()
            .unwrap_or(self.settings.clone());
        Self {
            settings,
            ..self.clone()
        }
    }

    /// Whether any part of the job takes local steps.
    fn ever_steps_alone(&self) -> bool {
        self.steps_alone() || self.earlier().steps_alone()
    }

    pub fn has(&self, key: &str) -> bool {
        !self.settings[key].is_null()
    }

    /// Under sharding, signs and the scaled codecs round their residuals to 8 bits.
    pub fn packs_residuals(&self) -> bool {
        let settings = format!("{} {:?} {:?}", self.settings, self.groups, self.acts);
        self.has("sharding")
            && ["signs", "scaled"]
                .iter()
                .any(|name| settings.contains(name))
    }

    pub fn loss(&self) -> Option<Loss> {
        match self.upset {
            Upset::LostRank(loss) => Some(loss),
            Upset::Resume { .. } => None,
        }
    }

    /// Whether each rank has an inner optimizer of its own.
    pub fn steps_alone(&self) -> bool {
        self.has("local_steps")
    }

    pub fn can_overlap(&self) -> bool {
        self.settings["method"] == "gradients" && !self.has("delay")
    }

    pub fn changes_ranks(&self) -> bool {
        matches!(&self.upset, Upset::Resume { cluster, .. } if cluster.hosts != self.cluster.hosts)
    }

    fn loses_a_rank(&self) -> bool {
        self.loss().is_some()
    }

    pub fn resumes_to_the_same_bits(&self) -> bool {
        !self.loses_a_rank()
            && !self.changes_ranks()
            && !self.drifts
            && self.earlier_settings.is_none()
    }

    /// Whether the weights are a weighted sum of the gradients, which are known beforehand.
    fn is_linear(&self) -> bool {
        // A rank with an optimizer of its own skips a NaN by itself.
        self.curvature == 0.0 && !(self.steps_alone() && self.spoilt_step.is_some())
    }

    /// Whether the weights and the residuals together have all that went in.
    pub fn loses_nothing(&self) -> bool {
        // An edit keeps the weights as they are, and so drops what was unsent. A
        // mask is for the residuals of its own run.
        let drops_residuals = self.acts.contains(&Act::Shift)
            || self.earlier_settings.is_some()
                && (self.has("keep_zeros") || self.earlier().has("keep_zeros"));
        self.is_linear() && !self.loses_a_rank() && !drops_residuals && self.has_exact_gradients()
    }

    fn has_exact_gradients(&self) -> bool {
        self.backward != Some(BackwardPrecision::Int8)
    }

    /// Without a delay, a delayed gradient that was saved waits in the residuals for a step.
    fn ends_with_a_saved_delay(&self) -> bool {
        let Upset::Resume { at, .. } = self.upset else {
            return false;
        };
        let has_step = self.acts[at..]
            .iter()
            .any(|act| matches!(act, Act::Step(_)));
        self.earlier().has("delay") && !self.has("delay") && !has_step
    }

    pub fn equals_one_device(&self) -> bool {
        let switches = self.acts.iter().filter_map(|act| match act {
            Act::Switch(codec) => Some(*codec),
            _ => None,
        });
        let mut codecs = self.groups.iter().map(|group| group.1).chain(switches);
        let is_dense = self.earlier().settings["compression"] == "none"
            && self.settings["compression"] == "none"
            && codecs.all(|codec| codec == "none");
        let has_mean_gradient =
            self.settings["method"] == "gradients" && !self.has("local_momentum");
        let is_plain_adam = self.settings["dense_warmup"] == STEPS && self.rare.is_none();
        let has_reference = match self.steps_alone() {
            true => self.is_linear(),
            false if has_mean_gradient => true,
            // These clip by an estimate of the norm.
            false => !self.has("clip_norm") && (self.has("local_momentum") || is_plain_adam),
        };
        // Local steps, a delayed gradient, a velocity and a share of the optimizer go with a lost rank.
        let has_share = self.has("sharding") && matches!(self.inner, Inner::Momentum | Inner::Adam);
        let holds_gradients =
            self.steps_alone() || self.has("delay") || self.has("local_momentum") || has_share;
        // An edit drops a delayed gradient, which the reference knows of only under one set of settings,
        // and only if that is not in a velocity too.
        let drops_unknown = self.acts.contains(&Act::Shift)
            && (self.earlier_settings.is_some() || self.has("local_momentum") && self.has("delay"));
        is_dense
            && has_reference
            && self.has_exact_gradients()
            && !self.ends_with_a_saved_delay()
            && !drops_unknown
            && !(self.loses_a_rank() && holds_gradients)
    }

    /// The samples of a step that `rank` has. It may have none.
    pub fn rows(&self, step: usize, rank: usize, ranks: usize) -> std::ops::Range<usize> {
        // A round of local steps is weighted as a whole, so only steady shares give one device's mean.
        let seed = if self.ever_steps_alone() { 0 } else { step };
        let dice = &mut Dice::new((STEPS * self.shapes.len() + seed) as u64);
        let cut = |rank: usize| match self.is_uneven {
            true => 10 * dice.below(ROWS / 10 + 1),
            false => rank * ROWS / ranks,
        };
        let mut edges: Vec<usize> = (1..ranks).map(cut).chain([0, ROWS]).collect();
        edges.sort();
        edges[rank]..edges[rank + 1]
    }
}
