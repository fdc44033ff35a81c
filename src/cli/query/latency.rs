//! `ebbtide latency`.

use std::path::Path;
use std::process::ExitCode;

use clap::Args;
use serde_json::json;

use crate::cli::history::Selection;
use crate::cli::output;
use crate::report::PHASES;
use crate::report::latency::{self, Group, Grouping};
use crate::time::Span;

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
