//! Reservations that are consumed automatically. The Toolkit's VMs take them unasked, and ours only if a rung names them.

use std::sync::Arc;

use crate::machines::Capacity;
use crate::policy::Policy;
use crate::provider::gce::Client;

/// Each one that the policy would leave empty, if Compute Engine may be asked; and else how to find them.
pub async fn notes(policy: Policy, is_online: bool) -> anyhow::Result<Vec<String>> {
    let on_demand = policy.pools.iter().filter(|pool| pool.has(Capacity::OnDemand));
    let names = Vec::from_iter(on_demand.map(|pool| pool.name.as_str())).join(", ");
    if names.is_empty() {
        return Ok(Vec::new());
    } else if is_online {
        let findings = Client::impatient(Arc::new(policy))?.review_unused().await;
        return Ok(findings.iter().map(|finding| format!("{finding}; {}", finding.cure)).collect());
    }
    Ok(vec![format!(
        "under the Toolkit, the VMs of {names} used any matching reservation that is consumed automatically. This policy \
         would leave such a one empty and paid for; `ebbtide check --online` finds it, and gives the rung to add"
    )])
}
