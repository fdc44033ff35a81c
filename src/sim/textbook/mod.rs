//! The textbook queue disciplines, first come first served and EASY backfilling, by node counts.
//!
//! The queue knows neither which nodes a job gets nor how many are free: the caller says so on each
//! pass. Within one instant the caller reports every end, then every arrival, then makes one pass.

mod deadlines;
mod waiting;

use crate::time::{Span, Time};
use deadlines::Deadlines;
use waiting::{Room, Waiting};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Discipline {
    Fcfs,
    Easy,
}

/// A job's place in the order, which it keeps for life. Tickets count up from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Started {
    pub job: u32,
    pub ticket: Ticket,
    pub nodes: u32,
}

#[derive(Debug)]
struct Slot {
    job: u32,
    nodes: u32,
    limit: Span,
    /// `NOT_RUNNING` while the job waits, and once it has finished.
    deadline: Time,
}

const NOT_RUNNING: Time = Time::from_millis(i64::MIN);

#[derive(Debug)]
pub struct Queue {
    discipline: Discipline,
    slots: Vec<Slot>,
    waiting: Waiting,
    /// The first waiting job, or the number of slots when none waits.
    head: usize,
    deadlines: Deadlines,
    /// No waiting job below this place fits this room, so a pass with no more room starts there.
    refused: (usize, Room),
}

impl Queue {
    pub fn new(discipline: Discipline) -> Queue {
        Queue {
            discipline,
            slots: Vec::new(),
            waiting: Waiting::new(),
            head: 0,
            deadlines: Deadlines::default(),
            refused: (0, Room::ANY),
        }
    }

    /// Puts a job last in the order. `job` is the caller's own index, handed back when it starts.
    pub fn submit(&mut self, job: u32, nodes: u32, limit: Span) -> Ticket {
        let place = self.slots.len();
        self.slots.push(Slot { job, nodes, limit, deadline: NOT_RUNNING });
        self.waiting.insert(place, nodes, limit);
        Ticket(place as u32)
    }

    /// Reports the end of a started job.
    pub fn finished(&mut self, ticket: Ticket) {
        let slot = &mut self.slots[ticket.0 as usize];
        assert_ne!(slot.deadline, NOT_RUNNING, "job {} is not running", slot.job);
        if self.discipline == Discipline::Easy {
            self.deadlines.remove(slot.deadline, slot.nodes);
        }
        slot.deadline = NOT_RUNNING;
    }

    /// Puts a started job back at its original place. Call it instead of [`Queue::finished`].
    pub fn requeue(&mut self, ticket: Ticket) {
        self.finished(ticket);
        let place = ticket.0 as usize;
        self.waiting.insert(place, self.slots[place].nodes, self.slots[place].limit);
        self.head = self.head.min(place);
        self.refused.0 = self.refused.0.min(place);
    }

    /// Moves the deadline of a started job, as when its nodes had to boot first.
    pub fn set_deadline(&mut self, ticket: Ticket, deadline: Time) {
        self.finished(ticket);
        self.hold(ticket.0 as usize, deadline);
    }

    /// Whether no job waits.
    pub fn is_empty(&self) -> bool {
        self.head == self.slots.len()
    }

    /// Starts what the discipline allows on `free_nodes`, and appends it to `started` in order.
    pub fn pass(&mut self, now: Time, free_nodes: u32, started: &mut Vec<Started>) {
        let mut free = free_nodes.min(Room::ANY.free);
        while self.slots.get(self.head).is_some_and(|slot| slot.nodes <= free) {
            free -= self.start(self.head, now, started);
            self.head = self.waiting.find(self.head + 1, Room::ANY).unwrap_or(self.slots.len());
        }
        if self.discipline == Discipline::Easy && self.waiting.smallest() <= free {
            self.backfill(now, free, started);
        }
    }

    fn backfill(&mut self, now: Time, free: u32, started: &mut Vec<Started>) {
        let mut room = match self.deadlines.shadow(self.slots[self.head].nodes - free) {
            Some((shadow, extra)) => Room { free, extra: extra.min(free), window: shadow - now },
            // No known end makes room for the head, so there is no promise to keep.
            None => Room { free, extra: free, window: Span::ZERO },
        };
        let (checked, last_room) = self.refused;
        let mut from = if room.within(last_room) { checked.max(self.head) } else { self.head };
        while let Some(place) = self.waiting.find(from, room) {
            let nodes = self.start(place, now, started);
            room.free -= nodes;
            if self.slots[place].limit > room.window {
                room.extra -= nodes;
            }
            room.extra = room.extra.min(room.free);
            from = place + 1;
        }
        self.refused = (self.slots.len(), room);
    }

    fn start(&mut self, place: usize, now: Time, started: &mut Vec<Started>) -> u32 {
        let Slot { job, nodes, limit, .. } = self.slots[place];
        self.waiting.remove(place);
        self.hold(place, now + limit);
        started.push(Started { job, ticket: Ticket(place as u32), nodes });
        nodes
    }

    fn hold(&mut self, place: usize, deadline: Time) {
        self.slots[place].deadline = deadline;
        if self.discipline == Discipline::Easy {
            self.deadlines.add(deadline, self.slots[place].nodes);
        }
    }
}

#[cfg(test)]
mod tests;
