//! The live ledger and the budgets.

use serde::{Deserialize, Serialize};

use super::Service;
use super::control::Reply;
use crate::engine::Record;
use crate::store::memory::Spend;

#[derive(Default)]
pub(super) struct Money {
    spend: Option<Spend>,
}

impl Money {
    /// The month's cost, at most a minute old. `None` until the cloud has been read.
    pub fn spend(&self) -> Option<&Spend> {
        self.spend.as_ref()
    }
}

pub(super) enum Message {}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {}

impl Service {
    /// Sees each message before it is acted on.
    pub(super) fn meter(&mut self, _message: &super::Message) {}

    pub(super) fn account_for(&mut self, _record: &Record) {}

    pub(super) fn take_money(&mut self, message: Message) {
        match message {}
    }

    pub(super) fn answer_money(&mut self, request: Request, _trusted: bool) -> Reply {
        match request {}
    }
}
