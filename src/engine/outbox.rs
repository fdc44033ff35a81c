//! Gathers one step's actions into batches, and hands them over in the order that they must happen.

use std::mem::take;
use std::net::Ipv4Addr;

use super::action::{Action, Command, Premise, VmTarget};
use super::fleet::{JobId, NodeId, PoolId};
use super::record::{Record, What};

/// How many recent batches are searched for one to join.
const LOOK_BACK: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Outbox {
    records: Vec<Record>,
    commands: Vec<(Command, Vec<(NodeId, Premise)>)>,
    pub addresses: Vec<(NodeId, Option<Ipv4Addr>)>,
    pub deletes: Vec<VmTarget>,
    pub others: Vec<Action>,
    pub job_orders: Vec<Action>,
    pub read_slurm: bool,
    pub details: Vec<NodeId>,
}

impl Outbox {
    pub fn record(&mut self, record: Record) {
        self.records.push(record);
    }

    pub fn record_node(&mut self, pool: PoolId, node: NodeId, job: Option<JobId>, what: What) {
        let mut recent = self.records.iter_mut().rev().take(LOOK_BACK);
        match recent.find(|record| record.what == what && record.pool == pool) {
            Some(record) => {
                record.nodes.push(node);
                record.jobs.extend(job.filter(|job| record.jobs.last() != Some(job)));
            }
            None => {
                self.records.push(Record { pool, nodes: vec![node], jobs: job.into_iter().collect(), what })
            }
        }
    }

    pub fn command(&mut self, command: Command, node: NodeId, premise: Premise) {
        match self.commands.iter_mut().rev().take(LOOK_BACK).find(|(known, _)| *known == command) {
            Some((_, nodes)) => nodes.push((node, premise)),
            None => self.commands.push((command, vec![(node, premise)])),
        }
    }

    pub fn flush(&mut self, actions: &mut Vec<Action>) {
        if !self.records.is_empty() {
            actions.extend(self.records.drain(..).map(Action::Record));
        }
        actions.append(&mut self.others);
        if !self.addresses.is_empty() {
            actions.push(Action::SetAddresses(take(&mut self.addresses)));
        }
        if !self.commands.is_empty() {
            // Drains go first, or a job that a failure requeues would land on the nodes being closed.
            self.commands
                .sort_by_key(|(command, _)| !matches!(command, Command::Drain(_) | Command::Retire(_)));
            actions.extend(self.commands.drain(..).map(|(command, nodes)| Action::Slurm(command, nodes)));
            self.read_slurm = true;
        }
        if !self.job_orders.is_empty() {
            // After fences and drains, or a requeued job would land where it was.
            actions.append(&mut self.job_orders);
        }
        if !self.deletes.is_empty() {
            actions.push(Action::Delete(take(&mut self.deletes)));
        }
        if take(&mut self.read_slurm) {
            actions.push(Action::ReadSlurm { details: take(&mut self.details) });
        }
    }
}
