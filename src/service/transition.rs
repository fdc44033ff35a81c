//! Which edits of the policy would lose sight of VMs or jobs. A start and a reload apply the same rule.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::Service;
use super::views::{Notes, view_of};
use crate::engine::{NodeId, NodeState, Power};
use crate::names::{split_node, without_domain};
use crate::policy::{Policy, last_good};
use crate::provider::gce;
use crate::report::cost::UsageInterval;
use crate::slurm::{self, hostlist};
use crate::store::FileId;
use crate::store::journal::Journal;
use crate::time::{Span, Time};

/// Well within systemd's timeout for a start, and the watchdog's.
const PATIENCE: Duration = Duration::from_secs(20);
const RETRY_FOR: Duration = Duration::from_secs(5);
/// After this, a request in the journal shows in the cloud or has come to nothing.
const REQUEST_SHOWS_AFTER: Span = Span::from_mins(10);
const NAMES_LISTED: usize = 16;

/// What there is under the old policy, by name.
#[derive(Default)]
struct InUse {
    /// VMs, and open requests for them.
    vms: BTreeSet<String>,
    /// Nodes that Slurm has started or given a job, whether or not they have a VM.
    wanted: BTreeSet<String>,
    /// Why `vms` comes from our records and not from the cloud.
    cloud_error: Option<String>,
}

pub(super) fn moves_state(old: &Policy, new: &Policy) -> bool {
    let [was, is] = [old, new].map(|policy| FileId::at(&policy.state_dir));
    old.state_dir != new.state_dir && (was.is_none() || was != is)
}

/// The first of the keys that say where the VMs and their records are, if any has changed.
fn changed_identity(old: &Policy, new: &Policy) -> Option<&'static str> {
    let keys = [
        ("cluster", old.cluster != new.cluster),
        ("state_dir", moves_state(old, new)),
        ("cloud.project", old.cloud.project != new.cloud.project),
        ("cloud.endpoint", old.cloud.endpoint != new.cloud.endpoint),
    ];
    keys.into_iter().find_map(|(key, changed)| changed.then_some(key))
}

pub(super) fn needs_restart(old: &Policy, new: &Policy) -> Option<String> {
    let (key, when) = match changed_identity(old, new) {
        Some(key) => (key, " once no VM is left"),
        None if old.serving.shared_dir != new.serving.shared_dir => ("shared_dir", ""),
        None if old.serving.http != new.serving.http => ("http", ""),
        None => return None,
    };
    Some(format!(
        "`{key}` cannot change while the service runs; change it back, or restart the service{when}"
    ))
}

pub(super) fn could_lose_sight(old: &Policy, new: &Policy) -> bool {
    let drops_a_pool = old.pools.iter().any(|pool| new.pool(&pool.name).is_none());
    !old.serving.shadow && (drops_a_pool || changed_identity(old, new).is_some())
}

fn list<'a>(names: impl Iterator<Item = &'a String>) -> Option<String> {
    let names: Vec<&String> = names.collect();
    let shown = hostlist::compress(names.iter().take(NAMES_LISTED).copied());
    match names.len().saturating_sub(NAMES_LISTED) {
        0 => Some(shown).filter(|_| !names.is_empty()),
        more => Some(format!("{shown} and {more} more")),
    }
}

impl InUse {
    fn objection(&self, old: &Policy, new: &Policy) -> Option<String> {
        let is_of =
            |name: &str, pool: &str| split_node(&old.cluster, name).is_some_and(|(own, _)| own == pool);
        let of_identity = changed_identity(old, new).and_then(|key| {
            // A job that waits keeps its nodes in another project, and may be waiting for just that correction.
            let is_lost = |name: &&String| key == "cluster" && old.pools.iter().any(|pool| is_of(name, &pool.name));
            let wanted = self.wanted.difference(&self.vms).filter(is_lost);
            let names = list(self.vms.iter().chain(wanted))?;
            Some(format!(
                "`{key}` cannot change while there are VMs or requests for them ({names}); change it back, and \
                 edit it again once they have gone, as they do with `ebbtide teardown`"
            ))
        });
        let of_pool = || {
            old.pools.iter().filter(|pool| new.pool(&pool.name).is_none()).find_map(|pool| {
                let names = list(self.vms.union(&self.wanted).filter(|name| is_of(name, &pool.name)))?;
                Some(format!(
                    "pool `{}` still has VMs or requests for them ({names}); set its counts to 0, and remove it \
                     once they have gone",
                    pool.name
                ))
            })
        };
        let objection = of_identity.or_else(of_pool)?;
        Some(match &self.cloud_error {
            None => objection,
            Some(error) => format!(
                "{objection}. That is from the last records, as Compute Engine cannot be read ({error}). If you know \
                 better, stop the service, remove {} and start it",
                last_good::path(&old.state_dir).display()
            ),
        })
    }

    /// Adds the journal's open requests and, if the cloud could not be read, the VMs that were last seen running.
    fn add_records(&mut self, journal: &Journal) {
        let since = if self.cloud_error.is_some() { Time::EPOCH } else { Time::now() - REQUEST_SHOWS_AFTER };
        let intents = journal.intents().unwrap_or_default().into_iter();
        self.vms.extend(intents.filter(|intent| intent.sent_at >= since).flat_map(|intent| intent.nodes));
        if self.cloud_error.is_some() {
            self.vms.extend(
                journal.unfinished::<UsageInterval>().unwrap_or_default().into_iter().map(|vm| vm.node),
            );
        }
    }
}

/// The objection to an edit, for a service that has no engine running. It asks the cloud and Slurm only if it must.
pub(super) async fn examine(old: &Policy, new: &Policy) -> Option<String> {
    if !could_lose_sight(old, new) {
        return None;
    }
    let slurm = slurm::Client::new(old);
    let (inventory, rows) =
        tokio::join!(timeout(PATIENCE, read_cloud(old)), timeout(PATIENCE, slurm.nodes()));
    let mut in_use = InUse::default();
    match inventory.unwrap_or_else(|_| Err(format!("no answer in {PATIENCE:?}"))) {
        Ok(gce::Inventory { vms, queued }) => {
            in_use.vms.extend(vms.into_iter().map(|vm| vm.name));
            in_use.vms.extend(queued.into_iter().flat_map(|request| request.names));
        }
        Err(error) => in_use.cloud_error = Some(error),
    }
    for row in rows.ok().and_then(Result::ok).unwrap_or_default() {
        let view = view_of(&row, &mut Notes::default());
        let names = match view.power {
            Power::On if in_use.cloud_error.is_some() && !view.unresponsive => &mut in_use.vms,
            Power::Requested | Power::PoweringUp => &mut in_use.wanted,
            _ if view.busy => &mut in_use.wanted,
            _ => continue,
        };
        let _ = hostlist::for_each(&row.nodes, |name| {
            let name = without_domain(name);
            let is_ours = split_node(&old.cluster, name).is_some_and(|(pool, _)| old.pool(pool).is_some());
            names.extend(is_ours.then(|| name.to_owned()));
        });
    }
    if let Ok(journal) = Journal::open_read_only(&old.state_dir) {
        in_use.add_records(&journal);
    }
    in_use.objection(old, new)
}

async fn read_cloud(policy: &Policy) -> Result<gce::Inventory, String> {
    let options = gce::Options { retry_outage_for: RETRY_FOR, ..gce::Options::default() };
    let client = gce::Client::with_options(Arc::new(policy.clone()), options);
    let client = client.map_err(|error| format!("{error:#}"))?;
    client.inventory().await.map_err(|failure| failure.message.to_string())
}

/// The cluster of the VMs that the ledger last saw running.
pub(super) fn cluster_in_ledger(state_dir: &Path) -> Option<String> {
    let UsageInterval { node, pool, .. } =
        Journal::open_read_only(state_dir).ok()?.unfinished().ok()?.pop()?;
    Some(node.rsplit_once('-')?.0.strip_suffix(&format!("-{pool}"))?.to_owned())
}

impl Service {
    /// The objection to an edit, from what the engine knows.
    pub(super) fn objection_to(&self, new: &Policy) -> Option<String> {
        if !could_lose_sight(&self.policy, new) {
            return None;
        }
        let mut in_use = InUse::default();
        if !self.has_inventory() {
            let Some(error) = self.links.iter().find_map(|link| link.error.as_ref()) else {
                return Some("no pool can be removed until Compute Engine has been read; try again".into());
            };
            in_use.cloud_error = Some(error.clone());
        }
        let fleet = self.engine.fleet();
        let nodes = (0..fleet.node_count() as u32).map(NodeId);
        let used = nodes.filter(|node| self.engine.node_status(*node).state != NodeState::Off);
        in_use.wanted.extend(used.map(|node| fleet.node_name(node)));
        in_use.add_records(&self.journal);
        in_use.objection(&self.policy, new)
    }
}
