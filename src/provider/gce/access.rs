//! Whether these credentials work, and may do all that the policy calls for. It only reads.

use serde::Deserialize;
use serde_json::json;

use super::api::Call;
use super::errors::Kind;
use super::{Client, Finding};
use crate::machines::Capacity;

/// In the name of a VM that `doctor --live` makes.
pub const TRIAL_INFIX: &str = "-doctor-";

const GRANT: &str = "grant roles/compute.instanceAdmin.v1 on the project to the controller's service account";

/// Each permission lacks its `compute.`. Those that are often granted on one resource, such as a
/// subnet, an image or a service account, cannot be asked of the project.
const NODES: &str = "disks.create instances.create instances.delete instances.get instances.list instances.reset \
    instances.setLabels instances.setMetadata zoneOperations.get zoneOperations.list";
const PLACEMENT: &str = "regionOperations.get resourcePolicies.create resourcePolicies.delete resourcePolicies.list resourcePolicies.use";
const FLEX_START: &str = "globalOperations.get instanceGroupManagers.create instanceGroupManagers.delete \
    instanceGroupManagers.get instanceGroupManagers.list instanceGroupManagers.update instanceTemplates.create \
    instanceTemplates.delete instanceTemplates.list";
const EXTRAS: &str =
    "instances.getGuestAttributes instances.getSerialPortOutput instances.performMaintenance instances.start";

#[derive(Deserialize)]
struct Granted {
    #[serde(default)]
    permissions: Vec<String>,
}

/// On a template of the Toolkit's, the name lacks the infix's last hyphen.
fn is_trial(name: &str) -> bool {
    let end = name.rsplit_once(TRIAL_INFIX.trim_end_matches('-')).map(|(_, end)| end.trim_start_matches('-'));
    end.is_some_and(|end| end.len() == 6)
}

fn finding(topic: &'static str, error: bool, cause: String, cure: &str) -> Finding {
    Finding { topic, error, pool: String::new(), cause, cure: cure.to_owned() }
}

impl Client {
    /// The error is a finding after which nothing more can be asked.
    pub async fn review_access(&self) -> Result<Vec<Finding>, Finding> {
        let project = &self.policy.cloud.project;
        let (listing, _) = self.list_with_queued().await.map_err(|error| {
            let cure = match error.kind {
                Kind::Denied => {
                    &format!("check `cloud.project`, give the VM the cloud-platform scope, and {GRANT}")
                }
                _ => "check the credentials, the network and [cloud] in the policy",
            };
            finding("credentials", true, format!("cannot list the VMs of {project}: {}", error.message), cure)
        })?;
        let mut findings = self.review_permissions().await;
        for vm in listing.vms.iter().filter(|vm| is_trial(&vm.name)) {
            let cure =
                format!("gcloud compute instances delete {} --zone {} --project {project}", vm.name, vm.zone);
            findings.push(finding(
                "quota",
                false,
                format!("{}, of `doctor --live`, still exists", vm.name),
                &cure,
            ));
        }
        Ok(findings)
    }

    async fn review_permissions(&self) -> Vec<Finding> {
        let pools = || self.policy.pools.iter();
        let needs = [
            (NODES, "no node can be managed", true),
            (PLACEMENT, "no VM can be placed", pools().any(|pool| pool.placement.is_some())),
            (FLEX_START, "flex-start cannot be used", pools().any(|pool| pool.has(Capacity::FlexStart))),
            (EXTRAS, "boots cannot be explained, or maintenance started early", true),
        ];
        let needs = needs.iter().filter(|(.., applies)| *applies);
        let names = |list: &'static str| list.split(' ').map(|name| format!("compute.{name}"));
        let asked: Vec<String> = needs.clone().flat_map(|(list, ..)| names(list)).collect();
        let call = Call::test_permissions(&self.policy.cloud.project).body(&json!({ "permissions": asked }));
        let granted = match self.send::<Granted>(&call).await {
            Ok(granted) => granted.permissions,
            Err(error) => {
                let cure =
                    "enable cloudresourcemanager.googleapis.com, or try them with `ebbtide doctor --live`";
                return vec![finding(
                    "permissions",
                    false,
                    format!("cannot ask which are granted: {}", error.message),
                    cure,
                )];
            }
        };
        let lacking = |(list, harm, _): &(&'static str, &str, bool)| {
            let absent: Vec<String> = names(list).filter(|name| !granted.contains(name)).collect();
            let cause = format!("without {}, {harm}", absent.join(", "));
            (!absent.is_empty()).then(|| finding("permissions", *list != EXTRAS, cause, GRANT))
        };
        needs.filter_map(lacking).collect()
    }
}
