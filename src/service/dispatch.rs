//! Hands each message to the part of the service that it concerns.

use super::listener::Call;
use super::slurm_worker::Work;
use super::{Message, Service};
use crate::control;
use crate::engine::Event;

impl Service {
    pub(super) fn receive(&mut self, message: Message) {
        self.meter(&message);
        match message {
            Message::Spool => self.read_spool(),
            Message::Prolog(waiter) => {
                let nodes = self.nodes_in(&waiter.hostlist);
                if self.prologs.admit(waiter, nodes) {
                    self.slurm.send(Work::Read { details: Vec::new() });
                }
            }
            Message::Control(Call { request: control::Request::Staging, .. }, reply) => {
                self.ask_for_reports(reply)
            }
            Message::Control(Call { request: control::Request::Console { nodes, saved }, uid }, reply) => {
                self.show_consoles(nodes, saved, uid, reply)
            }
            Message::Report(node, report) => self.take_report(node, report),
            Message::Control(call, reply) => drop(reply.send(self.answer(call))),
            Message::Query(_, reply) if reply.is_closed() => {}
            Message::Query(request, reply) => drop(reply.send(self.begin_query(request))),
            Message::StateDir(finding) => self.take_finding(finding),
            Message::Reload => drop(self.reload()),
            Message::Stop | Message::Duty(_) => {}
            Message::Overview(reply) => drop(reply.send(self.overview())),
            Message::Slurm(Ok(snapshot)) => self.take_snapshot(&snapshot),
            Message::Slurm(Err(error)) => {
                self.prologs.release_all();
                self.set_health("Slurm", Some(error));
            }
            Message::Requeued(jobs) => self.prologs.release(&jobs),
            Message::RunningJobs(as_of, jobs) => self.take_running_jobs(as_of, jobs),
            Message::Inventory(inventory) => self.take_inventory(inventory),
            Message::Listing(as_of, Ok(listing)) => self.take_listing(as_of, listing),
            Message::Listing(_, Err(failure)) => {
                self.set_health("Compute Engine", Some(failure.message.to_string()))
            }
            Message::Inspected(target, vm) => {
                let found = vm.and_then(|vm| self.fact(&vm));
                self.step(Event::Inspected { node: target.node, vm: target.id, found });
            }
            Message::Created(serial, outcome) => self.take_outcome(serial, outcome),
            Message::Deleted(target, failure) => {
                self.step(Event::Deleted { node: target.node, zone: target.zone, failure })
            }
            Message::Reservation(as_of, id, state) => self.step(Event::Reservation { as_of, id, state }),
            Message::Money(message) => self.take_money(message),
            Message::Swept(clean) => self.step(Event::Swept { clean }),
            Message::Console(target, result) => self.take_console(target, result),
        }
    }

    /// Logs a change, not every failed poll.
    pub(super) fn set_health(&mut self, what: &str, error: Option<String>) {
        let slot = if what == "Slurm" { &mut self.health.slurm_error } else { &mut self.health.cloud_error };
        match (std::mem::replace(slot, error.clone()), error) {
            (None, Some(error)) => {
                tracing::error!(%error, "{what} cannot be read");
                self.log(
                    "unreachable",
                    format!("{what} cannot be read, so nothing is deleted on its account: {error}"),
                );
            }
            (Some(_), None) => self.log("reachable", format!("{what} can be read again")),
            _ => {}
        }
    }
}
