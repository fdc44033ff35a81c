//! `doctor --live --all`: tries on a user's project what the emulator can only assume.
//!
//! Each claim is tried as a cluster of its own, whose name no other has, so nothing here can see or change a node's VM.
//! Whatever is billed carries a time limit that Google enforces, so the stated cost holds even if we are killed.

mod bench;
mod claims;
mod kit;
mod probes;
mod recording;

use std::sync::Arc;

use serde::Serialize;
use tokio::sync::watch;
use tokio::time::sleep;
use uuid::Uuid;

use self::bench::Bench;
pub(crate) use self::bench::Leftover;
use self::claims::{CLAIMS, Claim, Method, Needs, Trial};
use self::kit::Kit;
pub(crate) use self::recording::Recorder;
use super::Client;
use crate::policy::{Policy, Pool};
use crate::provider::conformance::{Checked, Fault};

/// Begins the name of every resource that a trial makes.
const PREFIX: &str = "doctor-";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Verdict {
    Confirmed,
    Contradicted,
    NotTried,
}

#[derive(Serialize)]
pub(crate) struct Row {
    pub name: &'static str,
    pub claim: &'static str,
    pub verdict: Verdict,
    /// What was seen, or why nothing was.
    pub detail: String,
    /// Zero for a claim that is left out of the plan.
    pub max_cost_usd: f64,
    /// A shortage, an outage or a refusal ended the attempt.
    #[serde(skip)]
    pub is_blocked: bool,
}

#[derive(Serialize)]
pub(crate) struct Results {
    /// Begins the names of this run's resources.
    pub prefix: String,
    pub max_cost_usd: f64,
    pub rows: Vec<Row>,
    pub left: Vec<Leftover>,
}

pub(crate) struct Plan {
    /// The user's, which is only read.
    policy: Arc<Policy>,
    prefix: String,
    /// One for each claim: how it is tried, or why it is not.
    steps: Vec<Result<Step, String>>,
}

struct Step {
    trial: &'static Trial,
    kit: Arc<Kit>,
    cost: f64,
}

impl Plan {
    /// Only reads. The small VMs go in the first zone and network of `pool`, and the cheapest claims come first in the budget.
    pub async fn new(policy: &Arc<Policy>, pool: &Pool, max_cost: f64) -> anyhow::Result<Plan> {
        let client = Client::impatient(policy.clone())?;
        let plain = Kit::plain(&client, pool).await.map(Arc::new);
        let flex = Kit::flex_start(&client).await.map(Arc::new);
        let step = |claim: &'static Claim| match &claim.method {
            Method::Never(why) => Err((*why).to_owned()),
            Method::Try(trial) => {
                let kit = if trial.needs == Needs::FlexStart { flex.clone() } else { plain.clone() }?;
                Ok(Step { trial, cost: kit.cost(trial), kit })
            }
        };
        let mut steps: Vec<Result<Step, String>> = CLAIMS.iter().map(step).collect();
        let mut by_cost: Vec<(usize, f64)> =
            steps.iter().enumerate().filter_map(|(at, step)| Some((at, step.as_ref().ok()?.cost))).collect();
        by_cost.sort_by(|a, b| a.1.total_cmp(&b.1));
        let mut total = 0.0;
        for (at, cost) in by_cost {
            total += cost;
            if total > max_cost {
                steps[at] = Err(format!("it needs a --max-cost of {:.2}", cents_up(total)));
            }
        }
        let prefix = format!("{PREFIX}{:06x}", Uuid::new_v4().as_fields().0 >> 8);
        Ok(Plan { policy: policy.clone(), prefix, steps })
    }

    pub fn max_cost(&self) -> f64 {
        self.steps.iter().flatten().fold(0.0, |sum, step| sum + step.cost)
    }

    /// What would be made, and its cost, for the user to agree to.
    pub fn offer(&self) -> String {
        let (steps, project) = (|| self.steps.iter().flatten(), &self.policy.cloud.project);
        let mut lines = vec![format!(
            "This tries {} of {} claims about Compute Engine in project {project}, one at a time.",
            steps().count(),
            self.steps.len()
        )];
        for is_flex in [false, true] {
            let alike = || steps().filter(|step| (step.trial.needs == Needs::FlexStart) == is_flex);
            let count: u32 = alike().map(|step| step.trial.vms).sum();
            lines.extend(alike().next().filter(|_| count > 0).map(|step| step.kit.offer(count)));
        }
        if steps().any(|step| step.trial.needs == Needs::Reservation) {
            lines
                .push("Some claims also need a reservation of their own, for three of the small VMs.".into());
        }
        lines.push(format!(
            "All that it makes is named {}-…, and the cluster's VMs are not touched.",
            self.prefix
        ));
        lines.push(format!("That is at most ${:.2} at list prices.", cents_up(self.max_cost())));
        lines.join("\n")
    }

    /// The results if nothing is run.
    pub fn preview(&self) -> Results {
        let row = |(claim, step): (&Claim, &Result<Step, String>)| Row {
            name: claim.name,
            claim: claim.text,
            verdict: Verdict::NotTried,
            detail: step
                .as_ref()
                .map_or_else(String::clone, |_| "it is planned, and has not been run".into()),
            max_cost_usd: step.as_ref().map_or(0.0, |step| step.cost),
            is_blocked: false,
        };
        let rows = CLAIMS.iter().zip(&self.steps).map(row).collect();
        Results { prefix: self.prefix.clone(), max_cost_usd: self.max_cost(), rows, left: Vec::new() }
    }

    pub fn recorder(&self) -> Arc<Recorder> {
        Arc::new(Recorder::new(&self.policy.cloud.project, &self.prefix))
    }

    /// Ends early, but not before it has cleaned up, when `stop` turns true or something cannot be deleted.
    pub async fn run(
        &self,
        recorder: Option<&Arc<Recorder>>,
        stop: &watch::Receiver<bool>,
        say: fn(&str),
    ) -> Results {
        let mut results = self.preview();
        for (at, (row, step)) in results.rows.iter_mut().zip(&self.steps).enumerate() {
            let Ok(step) = step else { continue };
            if *stop.borrow() || !results.left.is_empty() {
                row.detail = "the run ended before its turn".into();
                continue;
            }
            say(&format!("Trying {}.", row.name));
            recorder.inspect(|recorder| recorder.begin(row.name));
            let cluster = format!("{}-{at}", self.prefix);
            let checked = match Bench::new(&self.policy, &step.kit, cluster, recorder, say) {
                Ok(mut bench) => {
                    let checked = attempt(&mut bench, step.trial, stop.clone()).await;
                    results.left = bench.clear().await;
                    checked
                }
                Err(error) => Err(Fault::Untried(format!("{error:#}"))),
            };
            row.is_blocked = matches!(checked, Err(Fault::Blocked(_)));
            (row.verdict, row.detail) = match checked {
                Ok(seen) => (Verdict::Confirmed, seen),
                Err(Fault::Broken(seen)) => (Verdict::Contradicted, seen),
                Err(Fault::Blocked(failure)) => (Verdict::NotTried, failure.message.to_string()),
                Err(Fault::Untried(why)) => (Verdict::NotTried, why),
            };
        }
        results
    }
}

/// A check is told to give up, and never dropped: a create that is in flight must end before the clean-up.
async fn attempt(bench: &mut Bench, trial: &Trial, mut stop: watch::Receiver<bool>) -> Checked<String> {
    if trial.needs != Needs::Nothing {
        bench.make_template().await?;
    }
    let (bench, patience) = (&*bench, trial.needs.patience());
    let mut check = (trial.run)(bench);
    let why = tokio::select! {
        biased;
        _ = stop.wait_for(|stop| *stop) => "it was interrupted".to_owned(),
        checked = &mut check => return checked,
        () = sleep(patience.to_std()) => format!("it had not ended after {patience}"),
    };
    bench.ask_to_give_up();
    check.await.map_err(|_| Fault::Untried(why))
}

fn cents_up(usd: f64) -> f64 {
    (usd * 100.0).ceil() / 100.0
}
