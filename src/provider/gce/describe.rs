//! What an instance template says of its VMs, for writing a policy from it.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::api::Call;
use super::errors::ApiError;
use super::{Client, Options, names};
use crate::machines::{self, Capacity, GpuModel, Machine};
use crate::names::bare_name;
use crate::policy::Policy;
use crate::provider::Failure;

#[derive(Clone, Debug, Default)]
pub struct TemplateFacts {
    pub machine_type: String,
    /// The hardware of a type that is not built in.
    pub machine: Option<Machine>,
    /// The model and number of the GPUs that it lists.
    pub gpus: Option<(String, u32)>,
    pub threads_per_core: Option<u32>,
    pub visible_cores: Option<u32>,
    /// `None` is on demand.
    pub capacity: Option<Capacity>,
    pub reservation: Option<String>,
    pub rdma: bool,
    /// The Toolkit's labels.
    pub cluster: Option<String>,
    pub nodeset: Option<String>,
}

fn count(value: &Value) -> Option<u32> {
    value.as_u64().and_then(|count| count.try_into().ok()).filter(|count| *count > 0)
}

fn total(list: &Value, field: &str) -> u32 {
    let counts = list.as_array().into_iter().flatten().filter_map(|item| count(&item[field]));
    counts.fold(0, u32::saturating_add)
}

impl TemplateFacts {
    pub(super) fn read(properties: &Value) -> TemplateFacts {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let (scheduling, features) = (&properties["scheduling"], &properties["advancedMachineFeatures"]);
        let affinity = &properties["reservationAffinity"];
        let reservation = text(&affinity["values"][0])
            .filter(|_| affinity["consumeReservationType"] == "SPECIFIC_RESERVATION");
        let mut interfaces = properties["networkInterfaces"].as_array().into_iter().flatten();
        TemplateFacts {
            machine_type: bare_name(properties["machineType"].as_str().unwrap_or_default()).to_owned(),
            machine: None,
            gpus: properties["guestAccelerators"][0]["acceleratorType"]
                .as_str()
                .map(|model| (bare_name(model).to_owned(), attached_gpus(properties)))
                .filter(|(_, count)| *count > 0),
            threads_per_core: count(&features["threadsPerCore"]),
            visible_cores: count(&features["visibleCoreCount"]),
            capacity: match scheduling["provisioningModel"].as_str() {
                _ if reservation.is_some() => Some(Capacity::Reservation),
                Some("FLEX_START") => Some(Capacity::FlexStart),
                Some("SPOT") => Some(Capacity::Spot),
                _ => (scheduling["preemptible"] == true).then_some(Capacity::Spot),
            },
            reservation,
            rdma: interfaces
                .any(|interface| matches!(interface["nicType"].as_str(), Some("IRDMA" | "MRDMA"))),
            cluster: text(&properties["labels"][names::CLUSTER_LABEL]),
            nodeset: text(&properties["labels"][names::POOL_LABEL]),
        }
    }
}

pub(super) fn attached_gpus(properties: &Value) -> u32 {
    total(&properties["guestAccelerators"], "acceleratorCount")
}

impl Client {
    /// For a command that someone waits for, and which should report an outage rather than sit it out.
    pub fn impatient(policy: Arc<Policy>) -> anyhow::Result<Client> {
        Client::with_options(
            policy,
            Options { retry_outage_for: Duration::from_secs(5), ..Options::default() },
        )
    }

    /// A machine type that is not built in is looked up in `zone`.
    pub async fn describe(&self, template: &str, zone: &str) -> Result<TemplateFacts, Failure> {
        let template = self.read_template(template).await?;
        let mut facts = TemplateFacts::read(&template.properties);
        if machines::machine(&facts.machine_type).is_none() {
            facts.machine = Some(self.read_machine_type(&facts.machine_type, zone).await?);
        }
        Ok(facts)
    }

    pub(crate) async fn machine_type(&self, name: &str, zone: &str) -> Result<Machine, Failure> {
        Ok(self.read_machine_type(name, zone).await?)
    }

    /// The API gives neither threads nor sockets.
    pub(super) async fn read_machine_type(&self, name: &str, zone: &str) -> Result<Machine, ApiError> {
        let found: Value =
            self.send(&Call::get(self.zone_path(zone, format_args!("machineTypes/{name}")))).await?;
        let vcpus = count(&found["guestCpus"]).unwrap_or_default();
        let threads = if found["architecture"] == "ARM64" { 1 } else { machines::usual_threads(name, vcpus) };
        let model = found["accelerators"][0]["guestAcceleratorType"].as_str().unwrap_or_default();
        let chips = total(&found["accelerators"], "guestAcceleratorCount");
        let is_tpu = ["ct", "tpu"].iter().any(|start| model.starts_with(start) || name.starts_with(start));
        Ok(Machine {
            gpus: if is_tpu { 0 } else { chips },
            gpu_model: GpuModel::new(model).filter(|_| !is_tpu),
            tpu_chips: if is_tpu { chips } else { 0 },
            local_ssds: count(&found["bundledLocalSsds"]["partitionCount"]).unwrap_or_default(),
            ..Machine::plain(vcpus, found["memoryMb"].as_u64().unwrap_or_default(), threads)
        })
    }
}
