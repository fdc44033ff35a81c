//! The power of each VM's guest, which lags the API's status while the guest shuts down.
//!
//! Compute Engine presses the ACPI power button with a preemption notice, and as a deletion, an expiry or host
//! maintenance begins. It cuts the power later. A reset or a host's failure cuts it at once.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde::Serialize;
use tokio::sync::mpsc::UnboundedSender;

use super::Guest;
use super::wire::public_id;
use crate::time::{Span, Time};
use crate::world::{Cause, Change, Happened, VmId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Power {
    On,
    ShuttingDown,
    Off,
}

/// What whoever runs the guests must do. `id` is the instance id that the API shows.
pub(crate) enum Order {
    Boot { name: String, id: u64, address: Ipv4Addr, powered_on_at: Time },
    PressButton { id: u64 },
    CutPower { id: u64 },
}

pub struct Supply {
    powered: BTreeMap<VmId, Power>,
    /// When each guest that is shutting down loses its power, if the VM is not gone by then.
    deadlines: BTreeMap<VmId, Time>,
    orders: Option<UnboundedSender<Order>>,
}

impl Supply {
    pub fn new(orders: Option<UnboundedSender<Order>>) -> Supply {
        Supply { powered: BTreeMap::new(), deadlines: BTreeMap::new(), orders }
    }

    pub fn of(&self, vm: VmId) -> Power {
        self.powered.get(&vm).copied().unwrap_or(Power::Off)
    }

    pub fn next_cut(&self) -> Option<Time> {
        self.deadlines.values().min().copied()
    }

    /// `guest` is what the change means inside the VM, and `grace` is how long a guest has to shut down.
    pub fn follow(&mut self, Change { at, what }: Change, guest: Option<&Guest>, grace: Span) {
        match what {
            Happened::Running(vm) | Happened::Reset(vm) => {
                self.cut(vm.id);
                self.powered.insert(vm.id, Power::On);
            }
            Happened::PreemptionNotice(vm) => self.press_button(vm.id),
            Happened::PoweredOff {
                vm,
                cause: Cause::Deleted | Cause::Expired | Cause::ReservationEnded | Cause::Maintenance,
            } => {
                self.press_button(vm.id);
                self.deadlines.insert(vm.id, at + grace);
            }
            Happened::PoweredOff { vm, .. } | Happened::Gone { vm, .. } => self.cut(vm.id),
            _ => {}
        }
        if let Some(&Guest::Booted { ref name, id, address, powered_on_at }) = guest {
            self.order(Order::Boot { name: name.clone(), id, address, powered_on_at });
        }
    }

    pub fn cut_overdue(&mut self, now: Time) {
        let overdue = self.deadlines.iter().filter(|&(_, &deadline)| deadline <= now);
        for vm in Vec::from_iter(overdue.map(|(&vm, _)| vm)) {
            self.cut(vm);
        }
    }

    fn press_button(&mut self, vm: VmId) {
        if self.of(vm) == Power::On {
            self.powered.insert(vm, Power::ShuttingDown);
            self.order(Order::PressButton { id: public_id(vm.0) });
        }
    }

    fn cut(&mut self, vm: VmId) {
        self.deadlines.remove(&vm);
        if self.powered.remove(&vm).is_some() {
            self.order(Order::CutPower { id: public_id(vm.0) });
        }
    }

    fn order(&self, order: Order) {
        // Nobody may be listening any more, and the cloud goes on regardless.
        let _ = self.orders.as_ref().map(|orders| orders.send(order));
    }
}
