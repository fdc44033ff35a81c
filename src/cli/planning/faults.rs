//! `ebbtide faults`.

use std::ops::Range;
use std::process::ExitCode;

use clap::Args;

use super::inputs::progress_bar;
use crate::cli::output;
use crate::sim::faults;

/// So many seeds reach every fault, node state and kind of capacity; fewer need not.
const SEEDS_FOR_COVERAGE: u64 = 1000;
const FAILURES_SHOWN: usize = 20;

/// Test the engine's invariants under seeded faults, on all cores
///
/// Each seed picks a policy, a workload and what goes wrong. Exits with 1 if a seed breaks an invariant, or
/// if 1,000 seeds or more never reach some fault, node state or kind of capacity.
#[derive(Args)]
#[command(after_help = "Examples:\n  ebbtide faults --seeds 0..10000\n  ebbtide faults --explain 4711")]
pub struct Faults {
    /// The seeds to run; the end is left out
    #[arg(long, value_name = "A..B", default_value = "0..2000", value_parser = parse_seeds)]
    seeds: Range<u64>,
    /// Print one seed's inputs and all that happens in it
    #[arg(long, value_name = "SEED", conflicts_with_all = ["seeds", "json"])]
    explain: Option<u64>,
    /// Print `failures`, by seed, and `coverage` as JSON
    #[arg(long)]
    json: bool,
}

fn parse_seeds(text: &str) -> Result<Range<u64>, &'static str> {
    let range = text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range.filter(|range| !range.is_empty()).ok_or("write it like 0..10000, with the start below the end")
}

impl Faults {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        if let Some(seed) = self.explain {
            let (story, violation) = faults::narrate(seed);
            output::text(&story.join("\n"))?;
            return violation
                .map_or(Ok(ExitCode::SUCCESS), |found| Err(anyhow::anyhow!("seed {seed}: {found}")));
        }
        let count = self.seeds.end - self.seeds.start;
        let bar = progress_bar(count, "seeds");
        let findings = faults::run(self.seeds, || bar.inc(1));
        bar.finish_and_clear();
        if self.json {
            output::json(&findings)?;
        } else {
            let counts = findings
                .coverage
                .entries()
                .map(|(group, name, times)| vec![group.to_owned(), name.to_owned(), times.to_string()]);
            let mut lines = vec![output::table(&["REACHED", "", "TIMES"], counts), String::new()];
            let failures = findings.failures.iter().take(FAILURES_SHOWN);
            lines.extend(failures.map(|(seed, violation)| format!("seed {seed}: {violation}")));
            lines.push(format!("{} of {count} seeds passed", count - findings.failures.len() as u64));
            output::text(&lines.join("\n"))?;
        }
        if let Some(seed) = findings.failures.keys().next() {
            anyhow::bail!("an invariant was broken; see `ebbtide faults --explain {seed}`");
        }
        let gaps = findings.coverage.gaps();
        anyhow::ensure!(count < SEEDS_FOR_COVERAGE || gaps.is_empty(), "never reached: {}", gaps.join("; "));
        Ok(ExitCode::SUCCESS)
    }
}
