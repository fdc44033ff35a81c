//! The live ledger and the budgets.

use serde::{Deserialize, Serialize};

use super::Service;
use super::control::Reply;
use crate::engine::Record;

#[derive(Default)]
pub(super) struct Money {}

pub(super) enum Message {}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {}

impl Service {
    /// Called once, when the cloud has first been read.
    pub(super) fn open_ledger(&mut self) {}

    pub(super) fn account_for(&mut self, _record: &Record) {}

    pub(super) fn take_money(&mut self, message: Message) {
        match message {}
    }

    pub(super) fn answer_money(&mut self, request: Request, _trusted: bool) -> Reply {
        match request {}
    }
}
