//! Between the engine's types and the store's. A change to one of the engine's fails to compile here, and so cannot
//! alter a stored format unnoticed.

use crate::engine;
use crate::store::memory as stored;

/// Converts both ways between two enums with the same variants.
macro_rules! same_variants {
    ($a:ty, $b:ty: $($variant:ident),+) => {
        same_variants!(@ $a, $b: $($variant),+);
        same_variants!(@ $b, $a: $($variant),+);
    };
    (@ $from:ty, $to:ty: $($variant:ident),+) => {
        impl From<$from> for $to {
            fn from(value: $from) -> $to {
                type Source = $from;
                match value {
                    $(Source::$variant => Self::$variant,)+
                }
            }
        }
    };
}

/// Converts both ways between two structs with the same fields. Those after `;` are options that need converting.
macro_rules! same_fields {
    ($a:ty, $b:ty: $($field:ident),+ $(; $option:ident)?) => {
        same_fields!(@ $a, $b: $($field),+ $(; $option)?);
        same_fields!(@ $b, $a: $($field),+ $(; $option)?);
    };
    (@ $from:ty, $to:ty: $($field:ident),+ $(; $option:ident)?) => {
        impl From<$from> for $to {
            fn from(value: $from) -> $to {
                Self { $($field: value.$field.into(),)+ $($option: value.$option.map(Into::into))? }
            }
        }
    };
}

same_variants!(engine::BreakerCause, stored::BreakerCause: NeverRegistered, Drained);
same_variants!(engine::RolloutState, stored::RolloutState: Canary, Rolling, Paused, Halted, Done);
same_variants!(engine::MaintenanceStartMode, stored::StartMode: WhenIdle, AfterItsJobs);
same_fields!(engine::Rollout, stored::Rollout: to, from, state, reversed, canaries, max_unavailable, since, reason);
same_fields!(engine::JobAtRisk, stored::JobAtRisk: started_at, deadline, signalled_at, requeued_at);
same_fields!(engine::IdleModel, stored::IdleModel: bridged, outlasted, faded_at, boot, wait, shutdown);
same_fields!(
    engine::InstanceState, stored::Instance:
    id, in_maintenance_since, maintenance_begun, host_reported, kept, reshaped; requested_start
);
