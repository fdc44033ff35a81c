//! `ebbtide simulate`.

use std::fs::File;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::{ArgGroup, Args, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;
use serde::Serialize;

use crate::cli::{BadInput, output};
use crate::policy::locate;
use crate::sim::scenario::{self, Overrides, Variant};
use crate::sim::trace::{DateOrder, Options};
use crate::sim::{Scheduler, Simulation, Summary, side_by_side};

/// Replay a job history, or a scenario, through the production engine
///
/// Needs no Slurm and no credentials. Exits with 1 if some job could never run.
#[derive(Args)]
#[command(after_help = "Examples:\n  ebbtide simulate --policy ebbtide.toml --trace jobs.psv.gz\n  \
                        ebbtide simulate simulations/static-or-autoscaled.toml")]
#[command(group = ArgGroup::new("jobs").required(true).multiple(true))]
pub struct Simulate {
    /// A scenario file, which names a policy, a cloud and jobs; the options replace what it says
    #[arg(group = "jobs")]
    scenario: Option<PathBuf>,
    /// The job history: sacct output, jobcomp/filetxt or SWF, gzipped or not; - is standard input
    #[arg(long, value_name = "FILE", group = "jobs")]
    trace: Option<PathBuf>,
    /// The cloud file [default: unlimited stock, and typical timings]
    #[arg(long, value_name = "FILE")]
    cloud: Option<PathBuf>,
    /// [default: slurm]
    #[arg(long)]
    scheduler: Option<Scheduler>,
    /// Count every node as having this many processors
    #[arg(long, value_name = "N")]
    cores_per_node: Option<NonZeroU32>,
    /// Seeds the cloud and a generated workload [default: the cloud file's]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The columns of a trace that has no header, as given to `sacct --format`
    #[arg(long, value_name = "A,B,…")]
    columns: Option<String>,
    /// The IANA zone of the trace's local times [default: UTC]
    #[arg(long, value_name = "ZONE")]
    timezone: Option<String>,
    /// How to read a date such as 01/02/2024, if no other row settles it
    #[arg(long)]
    date_order: Option<Order>,
    /// Run only this variant of the scenario
    #[arg(long, value_name = "NAME", requires = "scenario")]
    variant: Option<String>,
    /// Write one CSV row for each job to this file
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Print the summary as JSON; several variants come as `variants`, each with its `name`
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Order {
    DayFirst,
    MonthFirst,
}

#[derive(Serialize)]
struct Named<'a> {
    name: &'a str,
    #[serde(flatten)]
    summary: &'a Summary,
}

#[derive(Serialize)]
struct Comparison<'a> {
    variants: Vec<Named<'a>>,
}

impl Simulate {
    pub fn run(self, policy: Option<&Path>) -> anyhow::Result<ExitCode> {
        let variants = self.variants(policy)?;
        report_remarks(&variants);
        let csv = self.csv.as_ref().map(|path| {
            File::create(path).map_err(|error| BadInput(format!("cannot write {}: {error}", path.display())))
        });
        let csv = csv.transpose()?;
        let bar =
            progress_bar(variants.iter().map(|variant| variant.setup.trace.jobs.len() as u64).sum(), "jobs");
        let replay = |variant: &Variant| -> anyhow::Result<Summary> {
            let simulation =
                Simulation::new(variant.setup.clone()).map_err(|error| BadInput(error.to_string()))?;
            let mut shown = 0;
            let outcome =
                simulation.run(|done| bar.inc((done - std::mem::replace(&mut shown, done)) as u64))?;
            if let Some(file) = &csv {
                outcome.write_jobs(file).context("cannot write the CSV file")?;
            }
            Ok(outcome.summary())
        };
        let summaries: Vec<_> = match &variants[..] {
            [only] => vec![replay(only)],
            several => several.par_iter().map(replay).collect(),
        };
        bar.finish_and_clear();
        let summaries = summaries.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
        let columns: Vec<_> = variants.iter().map(|variant| variant.name.as_str()).zip(&summaries).collect();
        match &summaries[..] {
            _ if !self.json => output::text(&side_by_side(&columns))?,
            [only] => output::json(only)?,
            _ => output::json(&Comparison {
                variants: columns.iter().map(|&(name, summary)| Named { name, summary }).collect(),
            })?,
        };
        let unfinished: u64 = summaries.iter().map(|summary| summary.unfinished).sum();
        anyhow::ensure!(
            unfinished == 0,
            "{} never finished, and the cost includes five weeks or more of trying; check that the cloud has \
             the stock, quota and reservations that the policy needs, and that the longest job fits a VM's life",
            output::count(unfinished as usize, "job")
        );
        Ok(ExitCode::SUCCESS)
    }

    fn variants(&self, policy: Option<&Path>) -> Result<Vec<Variant>, BadInput> {
        let date_order = self.date_order.map(|order| match order {
            Order::DayFirst => DateOrder::DayFirst,
            Order::MonthFirst => DateOrder::MonthFirst,
        });
        let overrides = Overrides {
            policy: if self.scenario.is_some() {
                policy.map(Path::to_owned)
            } else {
                Some(locate::find(policy))
            },
            cloud: self.cloud.clone(),
            trace: self.trace.clone(),
            trace_options: Options {
                columns: self.columns.clone(),
                timezone: self.timezone.clone(),
                date_order,
            },
            scheduler: self.scheduler,
            cores_per_node: self.cores_per_node,
            seed: self.seed,
        };
        let mut variants = scenario::load(self.scenario.as_deref(), &overrides)
            .map_err(|error| BadInput(error.to_string()))?;
        let names = variants.iter().map(|variant| variant.name.as_str()).collect::<Vec<_>>().join(", ");
        variants.retain(|variant| self.variant.as_ref().is_none_or(|name| *name == variant.name));
        match variants.len() {
            0 if names.is_empty() => {
                Err(BadInput("the scenario has no variants; leave out --variant".into()))
            }
            0 => Err(BadInput(format!("the scenario has no such variant; it has {names}"))),
            2.. if self.csv.is_some() => {
                Err(BadInput(format!("--csv takes one run; add --variant with one of {names}")))
            }
            _ => Ok(variants),
        }
    }
}

/// The policy's warnings and the trace's notes, each once.
fn report_remarks(variants: &[Variant]) {
    let mut said = Vec::new();
    for Variant { warnings, setup, .. } in variants {
        let notes = setup.trace.notes.iter().map(|note| format!("note: {note}"));
        for remark in warnings.iter().map(|warning| format!("warning: {warning}")).chain(notes) {
            if !said.contains(&remark) {
                eprintln!("{remark}");
                said.push(remark);
            }
        }
    }
}

/// Drawn on standard error, and only if that is a terminal.
pub(super) fn progress_bar(length: u64, unit: &str) -> ProgressBar {
    let template = format!("{{wide_bar}} {{human_pos}}/{{human_len}} {unit}, {{eta}} left");
    ProgressBar::new(length)
        .with_style(ProgressStyle::with_template(&template).expect("the template is valid"))
}
