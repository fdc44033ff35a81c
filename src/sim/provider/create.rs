//! An attempt, from sending or finding its request to reading back what exists.

use super::order::Draft;
use super::{Answer, Call, Client, is_transient};
use crate::engine::{Create, OpenRequest, RequestId};
use crate::machines::Capacity;
use crate::policy::Pool;
use crate::provider::{Failure, FailureClass};
use crate::time::{Span, Time};
use crate::world::{OperationId, Refusal, RequestState, Status};

/// How often a new policy, template or group is asked whether it is ready.
const READY_POLL: Span = Span::from_millis(100);

pub(super) struct Request {
    attempt: OpenRequest,
    stage: Stage,
    withdrawn: bool,
}

enum Stage {
    Unsent(Box<Draft>),
    /// It may have been sent, and is looked up by its request id.
    Sent,
    /// Its queued VM is being deleted.
    Leaving(OperationId),
    /// Refused, with the reason for the VMs that are missing.
    Refused(Refusal),
}

enum Progress {
    Waiting,
    /// With the reason, unless it made all of its VMs.
    Ended(Option<Refusal>),
    /// Answer at once, with no VMs.
    Failed(Failure),
}

fn in_doubt() -> Failure {
    Failure::new(FailureClass::Unknown, "the service is unavailable")
}

impl Client {
    pub(in crate::sim) fn create(
        &mut self,
        now: Time,
        at: Time,
        create: Create,
        pool: &Pool,
        template: Option<crate::engine::RevisionId>,
    ) {
        let (attempt, mut draft) = (create.request.clone(), self.draft(now, create, pool));
        draft.order.iter_mut().for_each(|order| order.payload.template = template);
        self.call(at, Call::Pursue(attempt.id));
        let request = Request { attempt, stage: Stage::Unsent(Box::new(draft)), withdrawn: false };
        self.requests.insert(request.attempt.id, request);
    }

    pub(in crate::sim) fn follow(&mut self, at: Time, attempt: OpenRequest) {
        self.call(at, Call::Pursue(attempt.id));
        self.requests.entry(attempt.id).or_insert(Request { attempt, stage: Stage::Sent, withdrawn: false });
    }

    pub(in crate::sim) fn withdraw(&mut self, at: Time, serial: RequestId) {
        if let Some(request) = self.requests.get_mut(&serial) {
            request.withdrawn = true;
            self.call(at, Call::Pursue(serial));
        }
    }

    /// Returns whether to try again after a pause.
    pub(super) fn pursue(&mut self, now: Time, serial: RequestId, last_try: bool) -> bool {
        let Some(mut request) = self.requests.remove(&serial) else { return false };
        let answer = match self.progress(now, &mut request) {
            Ok(Progress::Waiting) => Ok(None),
            Ok(Progress::Ended(cause)) => self.read_back(now, &request.attempt, cause).map(Some),
            Ok(Progress::Failed(failure)) => Ok(Some(without_vms(serial, failure))),
            Err(refusal) => Err(refusal),
        };
        let answer = match (answer, &request.stage) {
            (Ok(answer), _) => answer,
            (Err(refusal), Stage::Unsent(_)) if last_try => Some(without_vms(serial, self.classify(refusal))),
            // An outage does not end a wait in the queue.
            (Err(_), _) if last_try && request.attempt.class.label != Capacity::FlexStart => {
                Some(without_vms(serial, in_doubt()))
            }
            (Err(_), _) => {
                self.requests.insert(serial, request);
                return true;
            }
        };
        match answer {
            Some(answer) => self.answers.push(answer),
            None => drop(self.requests.insert(serial, request)),
        }
        false
    }

    /// An error is a transient one.
    fn progress(&mut self, now: Time, request: &mut Request) -> Result<Progress, Refusal> {
        let (serial, zone) = (request.attempt.id, self.zone(request.attempt.location));
        match &request.stage {
            Stage::Unsent(_) if request.withdrawn => request.stage = Stage::Refused(Refusal::Cancelled),
            Stage::Unsent(draft) => match self.send(now, draft) {
                Ok(_) if self.world.loses_reply() => return Ok(Progress::Failed(in_doubt())),
                Ok(_) => request.stage = Stage::Sent,
                Err(Refusal::NotReady(..)) => {
                    self.call(now + READY_POLL, Call::Pursue(serial));
                    return Ok(Progress::Waiting);
                }
                Err(refusal) if is_transient(refusal) => return Err(refusal),
                Err(refusal) => request.stage = Stage::Refused(refusal),
            },
            Stage::Sent | Stage::Leaving(_) | Stage::Refused(_) => {}
        }
        self.reach(now, zone)?;
        match request.stage {
            Stage::Refused(refusal) => Ok(Progress::Ended(Some(refusal))),
            Stage::Leaving(operation) => Ok(self.after(serial, operation, Some(Refusal::Cancelled))),
            _ if request.attempt.class.label == Capacity::FlexStart && request.attempt.nodes.len() > 1 => {
                self.look_at_group(now, request)
            }
            _ => self.look_at_insert(now, request),
        }
    }

    fn after(&mut self, serial: RequestId, id: OperationId, cause: Option<Refusal>) -> Progress {
        match self.world.operation(id) {
            Some(operation) if operation.ended.is_none() => {
                self.awaited.insert(id, serial);
                Progress::Waiting
            }
            operation => {
                Progress::Ended(cause.or(operation.and_then(|one| one.error.or_else(|| one.bulk?.shortfall))))
            }
        }
    }

    fn look_at_insert(&mut self, now: Time, request: &mut Request) -> Result<Progress, Refusal> {
        let OpenRequest { id: serial, location: zone, ref nodes, .. } = request.attempt;
        let (zone, name) = (self.zone(zone), self.name_of(nodes[0]));
        let found = self.world.get(zone, name);
        if request.withdrawn
            && found.is_some_and(|vm| vm.status == Status::Pending && vm.payload.serial == serial)
        {
            let operation = self.world.delete(now, zone, name, None)?;
            request.stage = Stage::Leaving(operation);
            return Ok(self.after(serial, operation, Some(Refusal::Cancelled)));
        }
        Ok(match self.world.operation_for(serial.into()).map(|operation| operation.id) {
            Some(operation) => self.after(serial, operation, None),
            None => Progress::Ended(Some(Refusal::Unavailable)),
        })
    }

    fn look_at_group(&mut self, now: Time, request: &Request) -> Result<Progress, Refusal> {
        let key @ (zone, name) = (self.zone(request.attempt.location), self.numbered(request.attempt.id));
        let Ok((group, resize)) =
            self.world.group(zone, name).and_then(|group| Ok((group, group.request(name)?)))
        else {
            return Ok(Progress::Ended(Some(Refusal::Unavailable)));
        };
        let is_starting = |id: &_| self.world.vm(*id).is_some_and(|vm| vm.status == Status::Provisioning);
        Ok(match resize.state {
            RequestState::Succeeded if group.members.iter().any(is_starting) => Progress::Waiting,
            RequestState::Succeeded => Progress::Ended(None),
            RequestState::Failed(refusal) => Progress::Ended(Some(refusal)),
            RequestState::Cancelled => Progress::Ended(Some(Refusal::Cancelled)),
            RequestState::Accepted => {
                if request.withdrawn {
                    self.world.cancel_request(now, key, name, None)?;
                }
                Progress::Waiting
            }
        })
    }

    fn read_back(
        &mut self,
        now: Time,
        attempt: &OpenRequest,
        cause: Option<Refusal>,
    ) -> Result<Answer, Refusal> {
        let zone = self.zone(attempt.location);
        self.reach(now, zone)?;
        let (mut vms, mut taken) = (Vec::with_capacity(attempt.nodes.len()), Vec::new());
        for &node in &attempt.nodes {
            match self.world.get(zone, self.name_of(node)) {
                Some(vm) if vm.payload.ours => vms.extend(self.fact(vm, vm.address)),
                Some(_) => taken.push(node),
                None => {}
            }
        }
        let failure = match cause {
            _ if !taken.is_empty() => Some(Failure::new(
                FailureClass::NameTaken,
                "a VM of that name exists and is not this cluster's",
            )),
            _ if vms.len() == attempt.nodes.len() => None,
            None => Some(Failure::new(FailureClass::Stockout, "a VM was granted, but has gone")),
            Some(cause) => Some(self.classify(cause)),
        };
        Ok(Answer::Created { request: attempt.id, instances: vms, failure, taken })
    }
}

fn without_vms(attempt: RequestId, failure: Failure) -> Answer {
    Answer::Created { request: attempt, instances: Vec::new(), failure: Some(failure), taken: Vec::new() }
}
