//! How long things take: the cloud file's `[timing]`, and the defaults behind it.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::{Deserialize, Deserializer, de};

use crate::time::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delay {
    Fixed(Span),
    /// Log-normal, with `0 < median <= p95`.
    Spread {
        median: Span,
        p95: Span,
    },
}

impl Delay {
    pub const ZERO: Delay = Delay::Fixed(Span::ZERO);

    pub fn median(self) -> Span {
        match self {
            Delay::Fixed(median) | Delay::Spread { median, .. } => median,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timing {
    /// From request, or flex-start grant, to RUNNING. A failed creation takes as long.
    pub provision: Delay,
    /// From RUNNING to a booted guest.
    pub boot: Delay,
    pub delete: Delay,
    /// The least time that a flex-start request spends queued.
    pub flex_wait: Delay,
    /// Any other mutation: making a group, template or policy, or cancelling a request.
    pub operation: Delay,
    /// From a preemption notice to power-off.
    pub preemption_notice: Delay,
    /// From a booted guest to staged data, in a simulated pool that has datasets. The sandbox really stages.
    pub staging: Delay,
    /// From the report of a faulty host until its VM stops.
    pub fault_report: Delay,
}

impl Timing {
    pub fn simulator() -> Timing {
        Timing::fixed([20_000, 60_000, 30_000, 600_000, 0, 30_000, 120_000, 660_000])
    }

    pub fn sandbox() -> Timing {
        Timing::fixed([500, 1000, 300, 2000, 50, 2000, 0, 1000])
    }

    pub fn zero() -> Timing {
        Timing::fixed([0; 8])
    }

    fn fixed(millis: [i64; 8]) -> Timing {
        let [provision, boot, delete, flex_wait, operation, preemption_notice, staging, fault_report] =
            millis.map(|millis| Delay::Fixed(Span::from_millis(millis)));
        Timing { provision, boot, delete, flex_wait, operation, preemption_notice, staging, fault_report }
    }
}

/// The parts of a [`Timing`] that a file or an event sets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TimingFile {
    pub provision: Option<Delay>,
    pub boot: Option<Delay>,
    pub delete: Option<Delay>,
    pub flex_wait: Option<Delay>,
    pub operation: Option<Delay>,
    pub preemption_notice: Option<Delay>,
    pub staging: Option<Delay>,
    pub fault_report: Option<Delay>,
}

impl TimingFile {
    pub fn over(&self, base: Timing) -> Timing {
        Timing {
            provision: self.provision.unwrap_or(base.provision),
            boot: self.boot.unwrap_or(base.boot),
            delete: self.delete.unwrap_or(base.delete),
            flex_wait: self.flex_wait.unwrap_or(base.flex_wait),
            staging: self.staging.unwrap_or(base.staging),
            fault_report: self.fault_report.unwrap_or(base.fault_report),
            operation: self.operation.unwrap_or(base.operation),
            preemption_notice: self.preemption_notice.unwrap_or(base.preemption_notice),
        }
    }
}

impl<'de> Deserialize<'de> for Delay {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Delay, D::Error> {
        deserializer.deserialize_any(DelayVisitor)
    }
}

struct DelayVisitor;

impl<'de> de::Visitor<'de> for DelayVisitor {
    type Value = Delay;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a duration like \"40s\", or { median = \"40s\", p95 = \"90s\" }")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Delay, E> {
        text.parse().map(Delay::Fixed).map_err(E::custom)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Delay, A::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Spread {
            median: Span,
            p95: Span,
        }
        let Spread { median, p95 } = Spread::deserialize(MapAccessDeserializer::new(map))?;
        if median == p95 {
            Ok(Delay::Fixed(median))
        } else if Span::ZERO < median && median < p95 {
            Ok(Delay::Spread { median, p95 })
        } else {
            Err(de::Error::custom(format!("median ({median}) must be above zero and at most p95 ({p95})")))
        }
    }
}
