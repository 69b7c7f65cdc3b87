use serde::{Deserialize, Serialize};

/// The collective call that a message opens. New calls go at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Call {
    Barrier,
    Mean,
    Init,
    Build,
    Broadcast,
    Step,
    Flush,
    AllReduce,
    Save,
    Load,
    Update,
    Learner,
    Forecast,
    Backward,
    Recover,
    Gather,
    Merge,
    Compare,
    Pause,
}

impl Call {
    pub(super) fn opens(self, message: &[u8]) -> bool {
        postcard::take_from_bytes::<Self>(message).is_ok_and(|(call, _)| call == self)
    }
}
