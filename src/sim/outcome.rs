//! What a simulation found, and its forms: a summary for people and for JSON, and a row for each job.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use super::books::Books;
use super::cluster::{Fate, JobResult, Scheduler};
use super::job::Skip;
use super::simulation::Setup;
use crate::machines::Capacity;
use crate::policy::{Policy, prices};
use crate::report::{Ledger, Part, Parts, Spread, csv_text};
use crate::time::{Span, Time};

/// Shorter jobs count as this long in the bounded slowdown.
const SLOWDOWN_FLOOR: Span = Span::from_secs(10);

pub struct Outcome {
    pub setup: Setup,
    pub first_arrival: Time,
    /// By place in the trace.
    pub results: Vec<JobResult>,
    pub ledger: Ledger,
    /// By pool.
    pub(super) books: Vec<Books>,
    /// From the first arrival to the last end: what reservations and commitments are billed for.
    pub period: Range<Time>,
    /// VMs started after the first arrival.
    pub boots: u64,
    /// Node time for which nodes were up and empty, but drained or down.
    pub outage: Span,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub scheduler: Scheduler,
    pub seed: u64,
    /// Those replayed, whatever their fate.
    pub jobs: u64,
    pub skipped: u64,
    pub skipped_by_reason: BTreeMap<String, u64>,
    /// Lost a node and could not be requeued.
    pub failed: u64,
    /// Had not ended when the simulation gave up.
    pub unfinished: u64,
    pub requeues: u64,
    /// From arrival to the start of the run that finished.
    pub wait_s: Spread,
    pub bounded_slowdown_mean: f64,
    pub makespan_s: f64,
    pub boots: u64,
    /// The busy share of the billed time.
    pub utilisation: f64,
    pub node_s: Parts,
    /// Node time for which nodes were up and empty, but drained or down, as they are for maintenance.
    pub out_of_service_node_s: f64,
    pub cost_usd: Parts,
    pub staging_usd_per_job: f64,
    pub cost_usd_by_capacity: BTreeMap<Capacity, f64>,
    pub prices: Vec<Price>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Price {
    pub machine_type: String,
    pub capacity: Capacity,
    pub usd_per_hour: f64,
    pub source: String,
}

impl fmt::Display for Price {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Price { machine_type, capacity, usd_per_hour, source } = self;
        write!(f, "Price: {machine_type} {capacity}, {usd_per_hour:.4} USD an hour ({source})")
    }
}

#[derive(Serialize)]
struct Row<'a> {
    job: String,
    user: Cow<'a, str>,
    account: Cow<'a, str>,
    submit: Time,
    start: Option<Time>,
    end: Option<Time>,
    wait_s: Option<f64>,
    run_s: f64,
    nodes: Option<u32>,
    requeues: u16,
    outcome: &'static str,
}

pub(super) fn rough(seconds: f64) -> String {
    Span::from_secs_f64(seconds).rough().to_string()
}

pub(super) fn rounded(value: f64) -> f64 {
    (value * 10_000.0).round() / 10_000.0
}

impl Outcome {
    pub fn summary(&self) -> Summary {
        let count = |fate| self.results.iter().filter(|result| result.fate == fate).count() as u64;
        let mut skipped: BTreeMap<_, _> =
            self.setup.trace.skipped.iter().map(|(why, n)| (why.key().to_owned(), n)).collect();
        let too_large = count(Fate::TooLarge);
        skipped.extend((too_large > 0).then_some((Skip::TooLarge.key().to_owned(), too_large)));
        let (mut waits, mut slowdowns, mut last_end) = (Vec::new(), 0.0, self.first_arrival);
        for (job, result) in self.setup.trace.jobs.iter().zip(&self.results) {
            if result.fate == Fate::Completed {
                let wait = result.start - job.submit;
                slowdowns += ((wait + job.run).secs_f64() / job.run.max(SLOWDOWN_FLOOR).secs_f64()).max(1.0);
                last_end = last_end.max(result.start + job.run);
                waits.push(wait);
            }
        }
        let node_s = self.ledger.seconds();
        let by_capacity = Capacity::ALL.map(|capacity| (capacity, self.ledger.only(capacity).cost().total));
        Summary {
            scheduler: self.setup.scheduler,
            seed: self.setup.cloud.seed,
            jobs: self.results.len() as u64 - too_large,
            skipped: skipped.values().sum(),
            skipped_by_reason: skipped,
            failed: count(Fate::Failed),
            unfinished: count(Fate::Unfinished),
            requeues: self.results.iter().map(|result| u64::from(result.requeues)).sum(),
            bounded_slowdown_mean: rounded(slowdowns / waits.len().max(1) as f64),
            wait_s: Spread::of(waits),
            makespan_s: (last_end - self.first_arrival).secs_f64(),
            boots: self.boots,
            utilisation: rounded(node_s[Part::Busy] / node_s.total.max(f64::MIN_POSITIVE)),
            node_s,
            out_of_service_node_s: self.outage.secs_f64(),
            cost_usd: self.ledger.cost(),
            staging_usd_per_job: rounded(
                self.ledger.cost()[Part::Staging] / (self.results.len() as u64 - too_large).max(1) as f64,
            ),
            cost_usd_by_capacity: by_capacity.into_iter().filter(|(_, cost)| *cost > 0.0).collect(),
            prices: prices_of(&self.setup.policy),
        }
    }

    pub fn write_jobs(&self, out: impl io::Write) -> csv::Result<()> {
        let (mut writer, trace) = (csv::Writer::from_writer(out), &self.setup.trace);
        for (job, result) in trace.jobs.iter().zip(&self.results) {
            let start = result.launched.then_some(result.start);
            writer.serialize(Row {
                job: csv_text(&job.id.display(&trace.names).to_string()).into_owned(),
                user: csv_text(trace.names.get(job.user)),
                account: csv_text(trace.names.get(job.account)),
                submit: job.submit,
                start,
                end: (result.fate == Fate::Completed).then_some(result.start + job.run),
                wait_s: start.map(|start| (start - job.submit).secs_f64()),
                run_s: job.run.secs_f64(),
                nodes: result.launched.then_some(result.nodes),
                requeues: result.requeues,
                outcome: match result.fate {
                    Fate::Unfinished => "unfinished",
                    Fate::Completed => "completed",
                    Fate::Failed => "failed",
                    Fate::Cancelled => "cancelled",
                    Fate::TooLarge => Skip::TooLarge.key(),
                },
            })?;
        }
        Ok(writer.flush()?)
    }
}

pub(super) fn prices_of(policy: &Policy) -> Vec<Price> {
    let mut all = Vec::new();
    for rung in policy.pools.iter().flat_map(|pool| &pool.rungs) {
        let list = prices::list(&rung.machine_type).filter(|list| list.of(rung.kind) == rung.price);
        let source = list.map_or("the policy".to_owned(), |list| {
            format!("us-central1 list price of {}, {} confidence", list.date, list.confidence)
        });
        let (machine_type, usd_per_hour) = (rung.machine_type.clone(), rung.price.unwrap_or_default());
        let price = Price { machine_type, capacity: rung.kind, usd_per_hour, source };
        if !all.contains(&price) {
            all.push(price);
        }
    }
    all
}

impl Summary {
    pub(super) fn too_large(&self) -> u64 {
        self.skipped_by_reason.get(Skip::TooLarge.key()).copied().unwrap_or(0)
    }

    /// Label, value, and whether the line is worth showing.
    pub(super) fn lines(&self) -> Vec<(String, String, bool)> {
        let mut lines = Vec::new();
        let mut line = |label: &str, value: String, shown| lines.push((label.to_owned(), value, shown));
        line("Jobs", self.jobs.to_string(), true);
        for (label, count) in
            [("  failed", self.failed), ("  unfinished", self.unfinished), ("  requeues", self.requeues)]
        {
            line(label, count.to_string(), count > 0);
        }
        line("Records skipped", self.skipped.to_string(), self.skipped > 0);
        let Spread { mean, p50, p95, max, .. } = self.wait_s;
        for (label, seconds) in [("Wait, mean", mean), ("  median", p50), ("  p95", p95), ("  longest", max)]
        {
            line(label, rough(seconds), true);
        }
        line("Bounded slowdown", format!("{:.2}", self.bounded_slowdown_mean), true);
        line("Makespan", rough(self.makespan_s), true);
        line("Boots", self.boots.to_string(), true);
        line("Node-hours billed", format!("{:.1}", self.node_s.total / 3600.0), true);
        for (label, seconds) in [
            ("Lost work, node-hours", self.node_s[Part::Lost]),
            ("Out of service, node-hours", self.out_of_service_node_s),
        ] {
            line(label, format!("{:.1}", seconds / 3600.0), seconds >= 360.0);
        }
        line("Utilisation", format!("{:.1}%", self.utilisation * 100.0), true);
        line("Cost, USD", format!("{:.2}", self.cost_usd.total), true);
        for part in Part::ALL {
            let label = format!("  {}", part.label());
            line(&label, format!("{:.2}", self.cost_usd[part]), self.node_s[part] > 0.0);
        }
        line(
            "Staging per job, USD",
            format!("{:.2}", self.staging_usd_per_job),
            self.node_s[Part::Staging] > 0.0,
        );
        for capacity in Capacity::ALL {
            let cost = self.cost_usd_by_capacity.get(&capacity).copied().unwrap_or(0.0);
            let offered = self.prices.iter().any(|price| price.capacity == capacity);
            let alone = self.prices.iter().all(|price| price.capacity == capacity);
            line(&format!("Spent on {capacity}"), format!("{cost:.2}"), offered && !alone);
        }
        lines
    }
}

/// A table with a column for each summary, and then what was skipped and where the prices come from.
pub fn side_by_side(columns: &[(&str, &Summary)]) -> String {
    let lines: Vec<_> = columns.iter().map(|(_, summary)| summary.lines()).collect();
    let mut rows: Vec<Vec<&str>> = Vec::new();
    if columns.len() > 1 {
        rows.push([""].into_iter().chain(columns.iter().map(|(name, _)| *name)).collect());
    }
    for (index, (label, ..)) in lines.first().into_iter().flatten().enumerate() {
        if lines.iter().any(|column| column[index].2) {
            rows.push(
                [label.as_str()]
                    .into_iter()
                    .chain(lines.iter().map(|column| column[index].1.as_str()))
                    .collect(),
            );
        }
    }
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let mut text = String::new();
    for row in &rows {
        text += &format!("{:1$}", row[0], width(0));
        text.extend((1..row.len()).map(|column| format!("{:>1$}", row[column], width(column) + 3)));
        text.push('\n');
    }
    let mut notes = Vec::new();
    for (_, summary) in columns {
        let skips = summary
            .skipped_by_reason
            .iter()
            .map(|(why, n)| format!("Skipped: {n} {}", why.replace('_', " ")));
        let prices = summary.prices.iter().map(Price::to_string);
        for note in skips.chain(prices) {
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
    }
    format!("{text}\n{}\n", notes.join("\n"))
}
