//! The machines on which claims are tried, and the most that they can cost.
//!
//! Of the user's template they keep the network and what an organisation may require. They get no service account,
//! no external address and no start-up script, so they never join Slurm.

use std::path::Path;

use serde_json::{Value, json};

use super::claims::{Needs, Trial};
use crate::machines::{self, Capacity};
use crate::policy::{FLEX_RUN_RANGE, Policy, Pool, Rung};
use crate::provider::gce::Client;
use crate::provider::gce::properties::duration;
use crate::time::Span;

pub(super) const SMALL_TYPE: &str = "e2-micro";
pub(super) const RESERVED_VMS: u32 = 3;
/// Indexes into the small pool's rungs, after its on-demand one.
pub(super) const RESERVED_RUNG: usize = 1;
pub(super) const SPOT_RUNG: usize = 2;
const SMALL_LIFE: Span = Span::from_mins(15);
const SMALL_IMAGE: &str = "projects/debian-cloud/global/images/family/debian-12";
const SMALL_DISK_GB: u32 = 10;
/// For a boot disk whose template leaves its size to the image.
const ASSUMED_DISK_GB: f64 = 200.0;
/// Above the list price of any boot disk, in any region.
const DISK_USD_PER_GB_HOUR: f64 = 0.0005;
/// Allowed for Google to delete a reservation that has reached its end.
const RESERVATION_MARGIN: Span = Span::from_hours(2);

pub(super) struct Kit {
    /// It has one pool, whose template and reservation are yet to be named.
    pub policy: Policy,
    /// Those of the template.
    pub properties: Value,
    /// After this long, Google deletes a VM.
    pub life: Span,
    /// USD for one VM, without its disk.
    hourly: f64,
    disk_gb: f64,
}

impl Kit {
    /// The error says why no claim can be tried on small VMs.
    pub async fn plain(client: &Client, beside: &Pool) -> Result<Kit, String> {
        let (rung, theirs) = (&beside.rungs[0], read(client, &beside.rungs[0]).await?);
        let kinds = "{ kind = 'on-demand' }, { kind = 'reservation', name = 'r' }, { kind = 'spot' }";
        let policy = one_pool(&client.policy, SMALL_TYPE, &rung.zones[0], kinds)?;
        let mut properties = template(&theirs, SMALL_TYPE);
        properties["disks"][0]["initializeParams"] = json!({"sourceImage": SMALL_IMAGE, "diskType": "pd-balanced", "diskSizeGb": SMALL_DISK_GB.to_string()});
        // As `gcloud` writes it, and with a limit that also holds for a VM whose request states none.
        properties["scheduling"] = json!({
            "provisioningModel": "STANDARD", "preemptible": false, "automaticRestart": true, "onHostMaintenance": "MIGRATE",
            "maxRunDuration": duration(SMALL_LIFE), "instanceTerminationAction": "DELETE",
        });
        let hourly = policy.pools[0].rungs[0].price.ok_or_else(|| unpriced(SMALL_TYPE, &rung.zones[0]))?;
        Ok(Kit { policy, properties, life: SMALL_LIFE, hourly, disk_gb: SMALL_DISK_GB.into() })
    }

    /// The cheapest of the policy's flex-start rungs, at the smallest size of its series, for which the project has quota.
    pub async fn flex_start(client: &Client) -> Result<Kit, String> {
        let all = client.policy.pools.iter().flat_map(|pool| pool.rungs.iter().map(move |rung| (pool, rung)));
        let flexible = all.filter(|(_, rung)| rung.kind == Capacity::FlexStart);
        let smallest = flexible.map(|(pool, rung)| (pool, shrunk(&client.policy, rung)));
        let price = |rung: &Rung| rung.price.unwrap_or(f64::INFINITY);
        let (pool, rung) = (smallest.min_by(|a, b| price(&a.1).total_cmp(&price(&b.1))))
            .ok_or("the policy has no flex-start rung")?;
        let hourly = rung.price.ok_or_else(|| unpriced(&rung.machine_type, &rung.zones[0]))?;
        let theirs = read(client, &rung).await?;
        let mut properties = template(&theirs, &rung.machine_type);
        let disk = &theirs["disks"][0]["initializeParams"];
        copy(
            &mut properties["disks"][0]["initializeParams"],
            disk,
            &["sourceImage", "diskType", "diskSizeGb"],
        );
        copy(&mut properties["networkInterfaces"][0], &theirs["networkInterfaces"][0], &["nicType"]);
        copy(&mut properties, &theirs, &["scheduling"]);
        if has_attached_gpus(&rung.machine_type) {
            copy(&mut properties, &theirs, &["guestAccelerators"]);
        }
        let mut policy = one_pool(&client.policy, SMALL_TYPE, &rung.zones[0], "{ kind = 'on-demand' }")?;
        policy.pools[0] = Pool {
            name: policy.pools[0].name.clone(),
            machine_type: rung.machine_type.clone(),
            machine: rung.machine,
            threads_per_core: None,
            visible_cores: None,
            zones: rung.zones.clone(),
            placement: None,
            rdma: false,
            labels: Vec::new(),
            datasets: Vec::new(),
            agent: Default::default(),
            rungs: vec![rung],
            ..pool.clone()
        };
        let disk_gb =
            disk["diskSizeGb"].as_str().and_then(|size| size.parse().ok()).unwrap_or(ASSUMED_DISK_GB);
        Ok(Kit { policy, properties, life: FLEX_RUN_RANGE.0, hourly, disk_gb })
    }

    /// In USD, if every VM were made and lived to its limit.
    pub fn cost(&self, trial: &Trial) -> f64 {
        let hours = |span: Span| span.secs_f64() / 3600.0;
        let vms =
            f64::from(trial.vms) * (self.hourly + self.disk_gb * DISK_USD_PER_GB_HOUR) * hours(self.life);
        let reserved = f64::from(RESERVED_VMS) * self.hourly * hours(self.life + RESERVATION_MARGIN);
        if trial.needs == Needs::Reservation { vms + reserved } else { vms }
    }

    pub fn offer(&self, count: u32) -> String {
        let (Rung { machine_type, kind, zones, .. }, Kit { life, hourly, .. }) =
            (&self.policy.pools[0].rungs[0], self);
        format!(
            "It makes up to {count} {machine_type} VMs ({kind}) in {}, at ${hourly:.3} an hour. Each lives at most {life}.",
            zones[0]
        )
    }
}

async fn read(client: &Client, rung: &Rung) -> Result<Value, String> {
    let template = client.read_template(&rung.template).await;
    let failed =
        |cause| format!("template {}, whose network it would use, cannot be read: {cause}", rung.template);
    template.map(|template| template.properties.clone()).map_err(|error| failed(error.message))
}

fn unpriced(machine_type: &str, zone: &str) -> String {
    format!("{machine_type} has no known price in {zone}, so its cost has no bound")
}

/// Through the loader, which gives every other key its default and each rung its list price.
fn one_pool(theirs: &Policy, machine_type: &str, zone: &str, rungs: &str) -> Result<Policy, String> {
    let text = format!(
        "version = 1\ncluster = 'c'\ncloud.project = '{}'\n[pool.p]\nmachine_type = '{machine_type}'\n\
         instance_template = 't'\nzones = ['{zone}']\nnode_count_dynamic_max = 4\ncapacity = [{rungs}]",
        theirs.cloud.project
    );
    let loaded = Policy::parse(Path::new(""), &text).map_err(|error| error.to_string())?;
    Ok(Policy { cloud: theirs.cloud.clone(), ..loaded.policy })
}

fn has_attached_gpus(machine_type: &str) -> bool {
    machines::series(machine_type) == "n1"
}

/// The rung in its first zone, on the smallest type of its series whose price is known.
fn shrunk(policy: &Policy, rung: &Rung) -> Rung {
    let (zone, series) = (&rung.zones[0], |name: &str| name.split('-').take(2).collect::<Vec<_>>().join("-"));
    // Flex-start never costs more than on demand.
    let list_price = |name: &str| {
        let of = |kind| {
            one_pool(policy, name, zone, &format!("{{ kind = '{kind}' }}")).ok()?.pools[0].rungs[0].price
        };
        of(Capacity::FlexStart).or_else(|| of(Capacity::OnDemand))
    };
    let own = Rung { zones: vec![zone.clone()], ..rung.clone() };
    if has_attached_gpus(&rung.machine_type) {
        return own;
    }
    let kin = machines::names().filter(|name| series(name) == series(&rung.machine_type));
    let smaller = kin.filter_map(|name| {
        let machine = machines::machine(&name).filter(|machine| machine.vcpus < rung.machine.vcpus)?;
        Some(Rung { price: Some(list_price(&name)?), machine, machine_type: name.to_string(), ..own.clone() })
    });
    let smallest = smaller.min_by_key(|rung| rung.machine.vcpus);
    smallest.unwrap_or_else(|| Rung { price: own.price.or_else(|| list_price(&own.machine_type)), ..own })
}

fn template(theirs: &Value, machine_type: &str) -> Value {
    let mut properties = json!({
        "machineType": machine_type,
        "disks": [{"boot": true, "autoDelete": true, "type": "PERSISTENT"}],
        "networkInterfaces": [{}],
        "reservationAffinity": {"consumeReservationType": "NO_RESERVATION"},
    });
    copy(
        &mut properties["networkInterfaces"][0],
        &theirs["networkInterfaces"][0],
        &["network", "subnetwork"],
    );
    copy(&mut properties["disks"][0], &theirs["disks"][0], &["diskEncryptionKey"]);
    copy(&mut properties, theirs, &["shieldedInstanceConfig"]);
    properties
}

fn copy(to: &mut Value, from: &Value, fields: &[&str]) {
    for field in fields.iter().filter(|field| !from[**field].is_null()) {
        to[*field] = from[*field].clone();
    }
}
