//! Int8 products on tensor cores. All sums are exact, so every strategy gives the same bits.

mod blocks;
mod fragments;
mod strips;

use std::fmt;

use burn_cubecl::CubeTuneId;
use burn_cubecl::tensor::CubeTensor;
use cubecl::tune::{LocalTuner, Tunable, TunableSet, local_tuner};

use self::blocks::Block;
use super::operands::{FEW_ROWS, Operands};
use super::tiled;

/// Beyond this many rows, strips are not worth timing.
const MOST_STRIP_ROWS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Strategy {
    Strips,
    Blocks(Block),
    /// Without tensor cores, in case the others are slower or do not compile.
    Tiled,
}

impl Strategy {
    /// Those that the device of `like` can run.
    pub fn all(like: &CubeTensor) -> Vec<Self> {
        let mut all = Vec::new();
        if fragments::are_present(like) {
            all.extend(Block::all(like).map(Self::Blocks));
            all.push(Self::Strips);
        }
        all.push(Self::Tiled);
        all
    }

    pub fn launch(self, operands: &Operands) {
        match self {
            Self::Strips => strips::launch(operands),
            Self::Blocks(block) => blocks::launch(operands, block),
            Self::Tiled => tiled::launch(operands),
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Returns whether it launched the product, which it does if tensor cores can help.
pub(super) fn launch(operands: &Operands) -> bool {
    if !fragments::are_present(&operands.output) {
        return false;
    }
    match operands.rows <= FEW_ROWS {
        true => strips::launch(operands),
        false => launch_fastest(operands),
    }
    true
}

/// Times every strategy at the first product of each size, to the next powers of two.
pub(super) fn launch_fastest(operands: &Operands) {
    static TUNER: LocalTuner<String, CubeTuneId> = local_tuner!();

    let output = &operands.output;
    let id = CubeTuneId::new(&output.client, &output.device);
    let like = output.clone();
    let tunables = TUNER.init(&id, move || {
        let key = |operands: &Operands| {
            let sizes = [operands.rows, operands.row_words, operands.channels];
            format!("{:?}", sizes.map(usize::next_power_of_two))
        };
        let tunable = |strategy: Strategy| {
            Tunable::<_, Operands, _, _>::identified(strategy, move |operands: Operands| {
                if strategy == Strategy::Strips && operands.rows > MOST_STRIP_ROWS {
                    return Err("there are too many rows");
                }
                strategy.launch(&operands);
                Ok(())
            })
        };
        let tunables = Strategy::all(&like).into_iter().map(tunable);
        tunables.fold(TunableSet::new_cloning_inputs(key), TunableSet::with)
    });
    TUNER.execute(&id, &output.client, tunables, operands.clone());
}
