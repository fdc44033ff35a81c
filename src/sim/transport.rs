//! What goes wrong between the engine and the world around it. By default, nothing does.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::time::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransportFault {
    LostHook,
    RepeatedHook,
    LateHook,
    FailedReading,
    StaleReading,
    LostCommand,
    SlowCall,
    LateAnswer,
    SlowReading,
    SlowCommand,
    GuessedInventory,
}

impl TransportFault {
    pub const COUNT: usize = 11;
    pub const ALL: [(TransportFault, &str); TransportFault::COUNT] = [
        (TransportFault::LostHook, "lost hook"),
        (TransportFault::RepeatedHook, "repeated hook"),
        (TransportFault::LateHook, "late hook"),
        (TransportFault::FailedReading, "failed reading of Slurm"),
        (TransportFault::StaleReading, "stale reading of Slurm"),
        (TransportFault::LostCommand, "lost command"),
        (TransportFault::SlowCall, "slow call"),
        (TransportFault::LateAnswer, "late answer"),
        (TransportFault::SlowReading, "slow reading of Slurm"),
        (TransportFault::SlowCommand, "slow command"),
        (TransportFault::GuessedInventory, "new VM that cannot be read at start-up"),
    ];
}

pub struct Transport {
    /// By fault.
    pub odds: [f64; TransportFault::COUNT],
    pub counts: [u64; TransportFault::COUNT],
    random: ChaCha8Rng,
}

impl Transport {
    pub fn new(seed: u64) -> Transport {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(0x2000);
        Transport { odds: [0.0; TransportFault::COUNT], counts: [0; TransportFault::COUNT], random }
    }

    pub(super) fn strikes(&mut self, fault: TransportFault) -> bool {
        let odds = self.odds[fault as usize];
        let strikes = odds > 0.0 && self.random.random_bool(odds);
        self.counts[fault as usize] += u64::from(strikes);
        strikes
    }

    pub(super) fn up_to(&mut self, most: Span) -> Span {
        Span::from_millis(self.random.random_range(0..=most.millis()))
    }

    /// Zero, unless the fault strikes.
    pub(super) fn delay(&mut self, fault: TransportFault, most: Span) -> Span {
        if self.strikes(fault) { self.up_to(most) } else { Span::ZERO }
    }
}
