//! Errors that a test words itself with the `fail` event, and the places in which Google can put one.

use serde::Deserialize;

use super::call::Call;
use super::errors::Problem;
use crate::world::{Name, OperationId, Refusal, RequestId, Verb, Zone};

/// For each of an error's texts.
pub const MAX_TEXT_BYTES: usize = 4096;

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Place {
    #[default]
    Reply,
    Operation,
    /// A bulk insert says only that it missed its minimum count.
    VmOperation,
    ResizeRequest,
    LastAttempt,
}

pub struct Script {
    pub status: u16,
    /// A reply's `reason`, or an operation's `code`.
    pub code: Option<String>,
    pub message: Option<String>,
    /// The `reason` of an `ErrorInfo`.
    pub detail: Option<String>,
    pub place: Place,
}

impl Script {
    /// What the script leaves out is as usual for its status.
    pub fn problem(&self) -> Problem {
        let usual = Problem::injected(self.status);
        let code = self.code.as_deref().unwrap_or(&usual.reason);
        Problem::worded(
            self.status,
            code,
            self.message.as_ref().unwrap_or(&usual.message),
            self.detail.as_deref(),
        )
    }
}

impl Call<'_> {
    /// The call's scripted error, if it belongs in one of these places.
    fn scripted(&mut self, places: [Place; 2]) -> Option<(Refusal, Place)> {
        let script = self.script.filter(|script| places.contains(&script.place))?;
        let usual = if script.status < 500 { "CONDITION_NOT_MET" } else { "INTERNAL_ERROR" };
        let refusal = Refusal::Scripted {
            status: script.status,
            code: self.world.name(script.code.as_deref().unwrap_or(usual)),
            message: self.world.name(&script.problem().message),
            detail: script.detail.as_deref().map(|detail| self.world.name(detail)),
        };
        Some((refusal, script.place))
    }

    /// The failing operation that takes the place of this mutation, if its script says so.
    pub fn scripted_operation(&mut self, request_id: RequestId) -> Option<Result<OperationId, Refusal>> {
        let (error, place) = self.scripted([Place::Operation, Place::VmOperation])?;
        let verb = match self.path.rsplit('/').next() {
            Some("bulkInsert") => Verb::BulkInsert,
            Some("cancel") => Verb::Cancel,
            Some("deleteInstances") => Verb::DeleteMembers,
            Some("performMaintenance") => Verb::PerformMaintenance,
            Some("reportHostAsFaulty") => Verb::ReportFaulty,
            Some("reset") => Verb::Reset,
            Some("start") => Verb::Start,
            _ if self.raw_body.is_empty() => Verb::Delete,
            _ => Verb::Insert,
        };
        Some(self.world.fail_mutation(
            self.now,
            (self.scope, verb),
            error,
            place == Place::Operation,
            request_id,
        ))
    }

    /// Gives the resize request that this call has made its scripted error, if it has one.
    pub fn script_request(&mut self, group: (Zone, Name)) {
        if let Some((error, place)) = self.scripted([Place::ResizeRequest, Place::LastAttempt]) {
            self.world.hinder_request(self.now, group, error, place == Place::LastAttempt);
        }
    }
}
