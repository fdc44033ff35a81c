//! How long one VM worked. A second counts once however many jobs share it, and as lost only if all were.

use crate::time::{Span, Time};

/// One run of one job on one VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobSpan {
    pub start: Time,
    pub end: Time,
    /// The run was cut short by the loss of a node, so its work has to be done again.
    pub lost: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Usage {
    busy: Span,
    lost: Span,
    /// Not counted yet, as later spans may overlap them.
    open: Vec<JobSpan>,
}

impl Usage {
    /// Spans may overlap, and come in any order.
    pub fn add(&mut self, span: JobSpan) {
        self.open.push(span);
    }

    /// Adds a span that no later one will reach back into, which lets all so far be summed and forgotten.
    #[inline]
    pub fn add_last(&mut self, span: JobSpan) {
        if self.open.is_empty() && !span.lost {
            self.busy += span.end - span.start;
        } else {
            self.add(span);
            self.sum();
        }
    }

    /// Adds the usage of another stretch of the same VM.
    pub fn absorb(&mut self, other: Usage) {
        let (busy, lost) = other.totals();
        (self.busy, self.lost) = (self.busy + busy, self.lost + lost);
    }

    /// Busy and lost time.
    pub fn totals(mut self) -> (Span, Span) {
        self.sum();
        (self.busy, self.lost)
    }

    fn sum(&mut self) {
        self.open.sort_unstable_by_key(|span| span.start);
        let busy = covered(self.open.iter().filter(|span| !span.lost));
        self.busy += busy;
        self.lost += covered(self.open.iter()) - busy;
        self.open.clear();
    }
}

impl FromIterator<JobSpan> for Usage {
    fn from_iter<I: IntoIterator<Item = JobSpan>>(spans: I) -> Usage {
        Usage { open: spans.into_iter().collect(), ..Usage::default() }
    }
}

/// The length of the union of spans that are in order of their starts.
fn covered<'a>(spans: impl Iterator<Item = &'a JobSpan>) -> Span {
    let (mut total, mut reached) = (Span::ZERO, Time::LONG_AGO);
    for span in spans {
        total += (span.end - span.start.max(reached)).max(Span::ZERO);
        reached = reached.max(span.end);
    }
    total
}
