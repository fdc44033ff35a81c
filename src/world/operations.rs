//! Operations and request ids. A mutation whose id is remembered does nothing a second time.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::random::Purpose;
use super::timers::Timer;
use super::{Happened, Kind, Name, Refusal, World, Zone};
use crate::time::Time;

/// Past this many, the oldest finished operations are forgotten early.
const MAX_OPERATIONS: usize = 200_000;

pub type RequestId = Option<u128>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OperationId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Global,
    Region(Name),
    Zone(Zone),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    BulkInsert,
    Insert,
    Delete,
    Reset,
    Start,
    PerformMaintenance,
    ReportFaulty,
    Cancel,
    DeleteMembers,
    /// Not a call: the record that a preemption leaves.
    Preempted,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BulkStatus {
    /// How many VMs passed the up-front check of stock and quota.
    pub target: u32,
    pub created: u32,
    pub failed: u32,
    pub min_count_missed: bool,
    /// Why fewer than all were made. The API shows it only on the per-VM operations.
    pub shortfall: Option<Refusal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operation {
    pub id: OperationId,
    pub request_id: RequestId,
    pub scope: Scope,
    pub verb: Verb,
    /// A bulk insert names nothing.
    pub target: Option<(Kind, Name)>,
    pub target_id: Option<u64>,
    /// The group, if the target is a resize request.
    pub group: Option<Name>,
    /// The bulk insert that this per-VM operation belongs to.
    pub parent: Option<OperationId>,
    pub bulk: Option<BulkStatus>,
    pub started: Time,
    pub ended: Option<Time>,
    /// Not to be shown before `ended`. A missed minimum count may have no error besides.
    pub error: Option<Refusal>,
}

impl Operation {
    pub(super) fn new(now: Time, scope: Scope, verb: Verb, target: Option<(Kind, Name)>) -> Operation {
        Operation {
            id: OperationId(0),
            request_id: None,
            scope,
            verb,
            target,
            target_id: None,
            group: None,
            parent: None,
            bulk: None,
            started: now,
            ended: None,
            error: None,
        }
    }

    pub fn failed(&self) -> bool {
        self.ended.is_some() && (self.error.is_some() || self.bulk.is_some_and(|bulk| bulk.min_count_missed))
    }
}

#[derive(Default)]
pub(super) struct Operations {
    /// Ids are consecutive, so an id is an offset from the oldest one kept.
    kept: VecDeque<Operation>,
    forgotten: u64,
    by_request: FxHashMap<u128, OperationId>,
    in_flight: u32,
    pub bulk_in_flight: u32,
}

impl Operations {
    pub fn add(&mut self, mut operation: Operation) -> OperationId {
        operation.id = OperationId(self.forgotten + self.kept.len() as u64 + 1);
        self.in_flight += u32::from(operation.parent.is_none() && operation.ended.is_none());
        self.bulk_in_flight += u32::from(operation.bulk.is_some());
        self.kept.push_back(operation);
        operation.id
    }

    fn index(&self, id: OperationId) -> usize {
        id.0.wrapping_sub(self.forgotten + 1) as usize
    }

    /// Unfinished operations are never forgotten.
    pub fn unfinished(&mut self, id: OperationId) -> &mut Operation {
        let index = self.index(id);
        &mut self.kept[index]
    }

    pub fn forget_before(&mut self, cutoff: Time) {
        while let Some(oldest) = self.kept.front()
            && oldest.ended.is_some_and(|ended| ended < cutoff || self.kept.len() > MAX_OPERATIONS)
        {
            if let Some(request_id) = oldest.request_id {
                self.by_request.remove(&request_id);
            }
            self.kept.pop_front();
            self.forgotten += 1;
        }
    }
}

impl<P: Clone + Default> World<P> {
    pub fn operation(&self, id: OperationId) -> Option<&Operation> {
        self.operations.kept.get(self.operations.index(id))
    }

    pub fn operation_for(&self, request_id: u128) -> Option<&Operation> {
        self.operation(*self.operations.by_request.get(&request_id)?)
    }

    /// Oldest first.
    pub fn operations(&self) -> impl DoubleEndedIterator<Item = &Operation> {
        self.operations.kept.iter()
    }

    /// What every mutation goes through: outages, repeated request ids and the limit on operations.
    pub(super) fn mutate(
        &mut self,
        now: Time,
        scope: Scope,
        request_id: RequestId,
        act: impl FnOnce(&mut Self) -> Result<OperationId, Refusal>,
    ) -> Result<OperationId, Refusal> {
        self.run_timers(now);
        if now < self.outage_ends || matches!(scope, Scope::Zone(zone) if !self.reachable(now, zone)) {
            return Err(Refusal::Unavailable);
        }
        if let Some(first) = request_id.and_then(|id| self.operation_for(id)) {
            return Ok(first.id);
        }
        if self.limits.concurrent_operations.is_some_and(|limit| self.operations.in_flight >= limit) {
            return Err(Refusal::TooManyOperations);
        }
        let id = act(self)?;
        if let Some(request_id) = request_id {
            self.operations.unfinished(id).request_id = Some(request_id);
            self.operations.by_request.insert(request_id, id);
        }
        Ok(id)
    }

    /// Takes a mutation, does nothing, and fails its operation. A bulk insert misses its minimum count, and unless
    /// it `explains` that, only the operation of a single VM has the error.
    pub fn fail_mutation(
        &mut self,
        now: Time,
        (scope, verb): (Scope, Verb),
        error: Refusal,
        explains: bool,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, scope, request_id, |world| {
            let (ends, error) = (world.shortly(now), Some(error));
            let operation = Operation { error, ..Operation::new(now, scope, verb, None) };
            if verb != Verb::BulkInsert {
                return Ok(world.operate(operation, ends));
            }
            let bulk = Some(BulkStatus { min_count_missed: true, ..BulkStatus::default() });
            let parent =
                world.operations.add(Operation { bulk, error: error.filter(|_| explains), ..operation });
            world.operate(Operation { verb: Verb::Insert, parent: Some(parent), ..operation }, ends);
            world.timers.set(ends, Timer::Finish(parent));
            Ok(parent)
        })
    }

    /// Starts an operation that ends at a known time.
    pub(super) fn operate(&mut self, operation: Operation, ends: Time) -> OperationId {
        let id = self.operations.add(operation);
        self.timers.set(ends, Timer::Finish(id));
        id
    }

    /// When a mutation that makes or deletes no VM ends.
    pub(super) fn shortly(&mut self, now: Time) -> Time {
        now + self.random.delay(Purpose::Operation, self.timing.operation)
    }

    pub(super) fn fail(&mut self, now: Time, id: OperationId, error: Refusal) {
        self.operations.unfinished(id).error = Some(error);
        self.finish(now, id);
    }

    pub(super) fn finish(&mut self, now: Time, id: OperationId) {
        let operation = self.operations.unfinished(id);
        operation.ended = Some(now);
        let (parent, failed, is_bulk) =
            (operation.parent, operation.error.is_some(), operation.bulk.is_some());
        self.operations.bulk_in_flight -= u32::from(is_bulk);
        let Some(parent) = parent else {
            self.operations.in_flight -= 1;
            return self.emit(now, Happened::OperationDone(id));
        };
        if let Some(bulk) = &mut self.operations.unfinished(parent).bulk {
            *(if failed { &mut bulk.failed } else { &mut bulk.created }) += 1;
        }
    }
}
