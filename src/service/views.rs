//! Turns Slurm's states and reasons into the engine's view of a node.

use std::collections::HashMap;

use crate::engine::{Mark, NodeView, NoteId, Power};
use crate::slurm::{Base, HEALTH_PREFIX, NodeRow, REASON_PREFIX};

/// Reasons that Slurm itself gives for a fault that a new VM mends.
const FAULTS: &[&str] = &[
    "Not responding",
    "ResumeTimeout reached",
    "Node unexpectedly rebooted",
    "reboot timed out",
    "Kill task failed",
    "Duplicate jobid",
    "batch job complete failure",
];
/// Reasons for a node that is smaller than its line in slurm.conf.
const MISMATCHES: &[&str] = &["Low RealMemory", "Low socket", "Low CPUs", "Low TmpDisk", "gres/"];

/// Other people's drain reasons, numbered for the engine.
#[derive(Default)]
pub(super) struct Notes {
    texts: Vec<String>,
    ids: HashMap<String, NoteId>,
}

impl Notes {
    pub fn intern(&mut self, text: &str) -> NoteId {
        *self.ids.entry(text.to_owned()).or_insert_with(|| {
            self.texts.push(text.to_owned());
            NoteId(self.texts.len() as u32 - 1)
        })
    }

    pub fn text(&self, id: NoteId) -> &str {
        &self.texts[id.0 as usize]
    }
}

pub(super) fn view_of(row: &NodeRow, notes: &mut Notes) -> NodeView {
    let (state, reason) = (&row.state, row.reason.as_str());
    let busy = state.base() == Base::Busy || state.has("completing");
    let power = match () {
        () if state.has("powering_up") => Power::PoweringUp,
        () if state.has("powering_down") => Power::PoweringDown,
        () if state.has("powered_down") && (state.base() == Base::Busy || state.has("power_up")) => {
            Power::Requested
        }
        () if state.has("powered_down") => Power::Off,
        () => Power::On,
    };
    let (down, drain) = (state.base() == Base::Down, state.has("drain") || state.has("fail"));
    let among = |reasons: &[&str]| reasons.iter().any(|known| reason.starts_with(known));
    let mark = match () {
        () if !down && !drain => Mark::None,
        // A person must give a reason. Resuming a node wipes it, but leaves the drain.
        () if reason.is_empty() || among(&[REASON_PREFIX, "POWER_DOWN_ASAP"]) => Mark::Ours,
        () if state.has("invalid_reg") || among(MISMATCHES) => Mark::Mismatch(notes.intern(reason)),
        () if among(&[HEALTH_PREFIX]) => Mark::Unhealthy,
        () if among(FAULTS) => Mark::Slurm,
        () => Mark::Admin(notes.intern(reason)),
    };
    NodeView {
        power,
        busy,
        down,
        drain,
        mark,
        unresponsive: state.has("not_responding"),
        stopping: state.has("power_down"),
        renewing: power == Power::PoweringUp && state.has("powered_down"),
        rebooting: matches!(power, Power::On | Power::PoweringUp) && state.has("reboot_issued"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::State;

    fn view(state: &str, reason: &str) -> NodeView {
        view_of(
            &NodeRow { nodes: "n1".into(), state: State::new(state), reason: reason.into() },
            &mut Notes::default(),
        )
    }

    #[test]
    fn flags_are_a_set() {
        assert_eq!(view("MIXED+CLOUD+POWERED_DOWN", "").power, Power::Requested);
        let renewing = view("allocated+cloud+power_up+powered_down+not_responding+powering_up", "");
        assert!(renewing.power == Power::PoweringUp && renewing.renewing && renewing.busy);
        assert!(view("idle+cloud+completing", "").busy);
    }

    #[test]
    fn a_leftover_reason_marks_nothing() {
        assert_eq!(view("idle+cloud+powered_down", "bad disk").mark, Mark::None);
        assert_eq!(view("idle+cloud+drain", "bad disk").mark, Mark::Admin(NoteId(0)));
        assert_eq!(view("down+cloud+powered_down", "ResumeTimeout reached").mark, Mark::Slurm);
        assert_eq!(view("idle+drain+invalid_reg", "Low RealMemory").mark, Mark::Mismatch(NoteId(0)));
    }
}
