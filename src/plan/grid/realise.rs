//! The policy and the cloud that a shape stands for. What is simulated is the text that would be written.

use std::path::Path;
use std::sync::Arc;

use super::edit::PoolText;
use super::{Grid, Refusal, Shape, reservation_name};
use crate::policy::Policy;
use crate::sim::Setup;
use crate::world::{CloudFile, Event, ReservationEntry, TimedEvent};

impl Grid {
    /// Only what differs is written, so that the present shape gives the present text.
    pub fn edited(&self, shape: &Shape, commit: Option<u32>) -> String {
        let (mut document, present, held) = (self.document.clone(), &self.present, &self.config().commitment);
        let mut pool = PoolText::of(&mut document, self.name());
        if shape.node_count_static != present.node_count_static {
            pool.set("node_count_static", i64::from(shape.node_count_static));
        }
        if shape.node_count_dynamic_max != present.node_count_dynamic_max {
            pool.set("node_count_dynamic_max", i64::from(shape.node_count_dynamic_max));
        }
        if shape.idle_timeout != present.idle_timeout {
            pool.set("idle_timeout", &shape.idle_timeout);
        }
        match (self.rung, shape.reserve) {
            _ if self.search.reserve.is_none() => {}
            (None, 1..) => pool.add_reservation(&format!("{}-{}", self.policy.cluster, self.name())),
            (Some(index), 0) if self.config().rungs.len() > 1 => pool.remove_rung(index),
            _ => {}
        }
        if let Some(count) =
            commit.filter(|count| *count != held.count || (*count > 0 && self.term != held.term))
        {
            pool.commit(count, self.term.name());
        }
        document.to_string()
    }

    pub fn parse(&self, text: &str) -> Result<Policy, Refusal> {
        let loaded =
            Policy::parse(Path::new("a candidate"), text).map_err(|error| Refusal(error.to_string()))?;
        Ok(loaded.policy)
    }

    fn resize(&self, cloud: &mut CloudFile, count: u32) {
        let Some(rung) = self.reservation.as_ref().filter(|_| self.search.reserve.is_some()) else { return };
        let name = reservation_name(rung);
        let old = cloud
            .reservation
            .extract_if(.., |entry| entry.name == name)
            .collect::<Vec<_>>()
            .into_iter()
            .next();
        let entry = old.unwrap_or_else(|| ReservationEntry {
            name: name.to_owned(),
            zone: rung.zones[0].clone(),
            machine_type: rung.machine_type.clone(),
            ..ReservationEntry::default()
        });
        cloud.reservation.extend((count > 0).then_some(ReservationEntry {
            count,
            begins: None,
            ends: None,
            calendar: false,
            ..entry
        }));
        let resizes = |timed: &TimedEvent| matches!(&timed.event, Event::Reservation { name: other, .. } if other == name);
        if cloud.event.iter().any(resizes) {
            cloud.event = cloud.event.iter().filter(|timed| !resizes(timed)).cloned().collect();
        }
    }

    pub fn shaped(&self, shape: &Shape, setups: &[Setup]) -> Result<Vec<Setup>, Refusal> {
        let policy = Arc::new(self.parse(&self.edited(shape, None))?);
        let mut setups = setups.to_vec();
        for setup in &mut setups {
            setup.policy = policy.clone();
            self.resize(&mut setup.cloud, shape.reserve);
        }
        Ok(setups)
    }

    /// The policy as it stands, unless it cannot run in this cloud.
    pub fn present(&self, setups: &[Setup]) -> Result<Option<Vec<Setup>>, Refusal> {
        let policy = Arc::new(self.parse(&self.document.to_string())?);
        Ok((!self.lacking)
            .then(|| setups.iter().map(|setup| Setup { policy: policy.clone(), ..setup.clone() }).collect()))
    }
}
