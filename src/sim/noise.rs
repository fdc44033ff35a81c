//! What goes wrong between the engine and the world around it. By default, nothing does.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::time::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Glitch {
    LostHook,
    RepeatedHook,
    LateHook,
    FailedReading,
    StaleReading,
    LostCommand,
    SlowCall,
    LateAnswer,
}

impl Glitch {
    pub const ALL: [(Glitch, &str); 8] = [
        (Glitch::LostHook, "lost hook"),
        (Glitch::RepeatedHook, "repeated hook"),
        (Glitch::LateHook, "late hook"),
        (Glitch::FailedReading, "failed reading of Slurm"),
        (Glitch::StaleReading, "stale reading of Slurm"),
        (Glitch::LostCommand, "lost command"),
        (Glitch::SlowCall, "slow call"),
        (Glitch::LateAnswer, "late answer"),
    ];
}

pub struct Noise {
    /// By glitch.
    pub odds: [f64; 8],
    pub counts: [u64; 8],
    random: ChaCha8Rng,
}

impl Noise {
    pub fn new(seed: u64) -> Noise {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(0x2000);
        Noise { odds: [0.0; 8], counts: [0; 8], random }
    }

    pub(super) fn strikes(&mut self, glitch: Glitch) -> bool {
        let odds = self.odds[glitch as usize];
        let strikes = odds > 0.0 && self.random.random_bool(odds);
        self.counts[glitch as usize] += u64::from(strikes);
        strikes
    }

    pub(super) fn up_to(&mut self, most: Span) -> Span {
        Span::from_millis(self.random.random_range(0..=most.millis()))
    }

    /// Zero, unless the glitch strikes.
    pub(super) fn delay(&mut self, glitch: Glitch, most: Span) -> Span {
        if self.strikes(glitch) { self.up_to(most) } else { Span::ZERO }
    }
}
