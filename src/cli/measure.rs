//! `ebbtide latency` and `ebbtide calibrate`, which read the journal and need no running service.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::Args;
use serde_json::json;

use super::events::parse_since;
use super::{BadInput, load_policy, output};
use crate::policy::Policy;
use crate::report::calibrate::{self, Answer};
use crate::report::latency::{self, Group, Grouping};
use crate::report::{Boot, PHASES};
use crate::store::journal::{Journal, MAX_EVENTS_PER_QUERY, Query};
use crate::store::write_atomically;
use crate::time::{Span, Time};

#[derive(Args)]
struct Selection {
    /// Only this pool
    #[arg(long)]
    pool: Option<String>,
    /// From this long ago, such as 7d, or from an RFC 3339 time [default: all history]
    #[arg(long, value_parser = parse_since)]
    since: Option<Time>,
    /// Up to this long ago, or up to an RFC 3339 time
    #[arg(long, value_parser = parse_since)]
    until: Option<Time>,
}

impl Selection {
    fn read(&self, flag: Option<&Path>) -> anyhow::Result<(Policy, Journal, Vec<Boot>)> {
        let policy = load_policy(flag)?.policy;
        if let Some(name) = self.pool.as_ref().filter(|name| policy.pool(name).is_none()) {
            return Err(
                BadInput(format!("there is no pool {name:?}; `ebbtide status` lists the pools")).into()
            );
        }
        let journal = super::money::open_journal(&policy.state_dir)?;
        let mut boots =
            journal.boots(self.since.unwrap_or(Time::EPOCH), self.until.unwrap_or(Time::NEVER))?;
        boots.retain(|boot| self.includes(&boot.pool));
        Ok((policy, journal, boots))
    }

    fn includes(&self, pool: &str) -> bool {
        self.pool.as_ref().is_none_or(|wanted| wanted == pool)
    }
}

/// Show how long nodes take to start, phase by phase
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide latency --since 7d --by template")]
pub struct Latency {
    #[command(flatten)]
    selection: Selection,
    /// How to divide each pool's boots
    #[arg(long, value_enum, default_value = "pool")]
    by: Grouping,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Latency {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let (policy, _, boots) = self.selection.read(flag)?;
        let chosen = policy.pools.iter().filter(|pool| self.selection.includes(&pool.name));
        let pools: Vec<_> =
            chosen.map(|pool| latency::of_pool(&pool.name, pool.boot_timeout, &boots, self.by)).collect();
        if self.json {
            return output::json(&json!({ "pools": pools }));
        }
        let mut parts = Vec::new();
        for pool in &pools {
            parts.extend(pool.groups.is_empty().then(|| describe(&pool.all.name, &pool.all)));
            parts.extend(
                pool.groups
                    .iter()
                    .map(|group| describe(&format!("{}, {}", pool.all.name, group.name), group)),
            );
            parts.extend(pool.advice.iter().map(|advice| format!("{}: {advice}", pool.all.name)));
        }
        output::text(&parts.join("\n\n"))
    }
}

fn describe(title: &str, group: &Group) -> String {
    let heading = format!("{title}: {}, {} failed", output::count(group.samples, "boot"), group.failed);
    if group.samples == 0 {
        return heading;
    }
    let mut rows = Vec::new();
    for phase in PHASES {
        let marks = group
            .marks_s
            .iter()
            .filter(|_| phase == "scripts")
            .map(|(name, figures)| (format!("  {name}"), figures));
        for (name, figures) in [(phase.replace('_', " "), &group.phases_s[phase])].into_iter().chain(marks) {
            let shown = |secs| {
                if figures.samples == 0 {
                    "-".to_owned()
                } else {
                    Span::from_secs_f64(secs).rough().to_string()
                }
            };
            rows.push(vec![
                name,
                shown(figures.p50),
                shown(figures.p95),
                shown(figures.max),
                figures.samples.to_string(),
            ]);
        }
    }
    format!("{heading}\n{}", output::table(&["PHASE", "P50", "P95", "MAX", "SAMPLES"], rows))
}

/// Write a cloud file from the recorded timings, stockouts and preemptions
#[derive(Args)]
#[command(after_help = "Example:\n  ebbtide calibrate --pool h4d --since 30d --output cloud.toml")]
pub struct Calibrate {
    #[command(flatten)]
    selection: Selection,
    /// Write it to this file instead of printing it
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print it, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Print it as JSON
    #[arg(long, conflicts_with = "output")]
    json: bool,
}

impl Calibrate {
    pub fn run(self, flag: Option<&Path>) -> anyhow::Result<ExitCode> {
        let (_, journal, boots) = self.selection.read(flag)?;
        if boots.is_empty() {
            bail!("no VM was made in that period, so there is nothing to measure; try a longer --since");
        }
        let Selection { pool, since, until } = self.selection;
        let end = until.unwrap_or_else(Time::now);
        let query = Query {
            kind: Some("attempt".into()),
            pool,
            since,
            limit: MAX_EVENTS_PER_QUERY,
            ..Query::default()
        };
        let events = journal.events(&query)?;
        if events.len() == MAX_EVENTS_PER_QUERY as usize {
            eprintln!("Stockouts come from the newest {MAX_EVENTS_PER_QUERY} attempts only.");
        }
        let answers = events.into_iter().filter(|event| event.at <= end).filter_map(|event| {
            let step = event.attempt.filter(|step| {
                step.serial.is_some() && ["stockout", "created"].contains(&step.outcome.as_str())
            })?;
            Some(Answer {
                at: event.at,
                zone: step.zone,
                capacity: step.capacity,
                stockout: step.outcome == "stockout",
            })
        });
        let text = calibrate::cloud_file(&boots, &answers.collect::<Vec<_>>(), end);
        match self.output.filter(|_| !self.dry_run) {
            Some(path) => {
                write_atomically(&path, &text).with_context(|| format!("cannot write {}", path.display()))?;
                output::text(&format!("Wrote {} from {}.", path.display(), output::count(boots.len(), "VM")))
            }
            None if self.json => output::json(&text.parse::<toml::Table>()?),
            None => output::text(&text),
        }
    }
}
