//! Seeded randomness. Each purpose has its own stream, so one kind of draw never shifts another.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Exp1, StandardNormal};

use super::{Delay, Fraction};
use crate::time::Span;

/// The 95th percentile of the standard normal distribution.
pub const NORMAL_P95: f64 = 1.644_853_626_951_472;

/// A purpose's position is its stream number: add new ones at the end.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Provision,
    Boot,
    Delete,
    FlexWait,
    Operation,
    Preemption,
    Death,
    BootFailure,
    Listing,
    Api,
    Errors,
    Races,
    Staging,
}

pub(super) struct Streams {
    seed: u64,
    /// Made on first use, which keeps a new world cheap.
    streams: [Option<Box<ChaCha8Rng>>; Purpose::Staging as usize + 1],
}

impl Streams {
    pub fn new(seed: u64) -> Streams {
        Streams { seed, streams: Default::default() }
    }

    fn stream(&mut self, purpose: Purpose) -> &mut ChaCha8Rng {
        self.streams[purpose as usize].get_or_insert_with(|| {
            let mut stream = ChaCha8Rng::seed_from_u64(self.seed);
            stream.set_stream(purpose as u64);
            Box::new(stream)
        })
    }

    pub fn chance(&mut self, purpose: Purpose, fraction: Fraction) -> bool {
        fraction.0 > 0.0 && self.stream(purpose).random::<f64>() < fraction.0
    }

    pub fn delay(&mut self, purpose: Purpose, delay: Delay) -> Span {
        match delay {
            Delay::Fixed(span) => span,
            Delay::Spread { median, p95 } => {
                let normal: f64 = self.stream(purpose).sample(StandardNormal);
                let ratio = p95.secs_f64() / median.secs_f64();
                Span::from_secs_f64(median.secs_f64() * ratio.powf(normal / NORMAL_P95))
            }
        }
    }

    /// The wait for something that is equally likely at any moment.
    pub fn lifetime(&mut self, purpose: Purpose, mean: Span) -> Span {
        let draw: f64 = self.stream(purpose).sample(Exp1);
        Span::from_secs_f64(mean.secs_f64() * draw)
    }
}
