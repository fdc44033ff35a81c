//! Getting instances: demands climb their pools' ladders, and send requests to providers.

mod block;
mod breaker;
mod complete;
mod cooldown;
mod demand;
mod idle_model;
mod ladder;
mod offering;
mod placement;
mod request;
mod stock;

pub(super) use block::Block;
pub(super) use breaker::BreakerState;
pub use breaker::{BreakerCause, OpenBreaker};
pub(super) use cooldown::Cooldowns;
pub(super) use demand::{Demand, DemandId};
pub use idle_model::IdleModel;
pub(super) use idle_model::Learner;
pub(super) use offering::{Ladder, Offering, fits};
pub(super) use placement::{Collection, Placements};
pub(super) use request::Request;
pub(super) use stock::Slots;
