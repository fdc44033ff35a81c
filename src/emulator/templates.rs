//! Instance templates: those that exist from the start, and the API for more.

use std::sync::Arc;

use anyhow::{anyhow, bail};
use serde_json::{Value, json};

use super::Config;
use super::call::Call;
use super::cloud::{Payload, World};
use super::errors::{Problem, Reply};
use super::listing::Row;
use super::properties::{RDMA_NETWORK_PREFIX, known_machine_type, merge_patch, read_spec};
use super::shapes;
use super::wire::{Object, Wanted, check_name, is_name, link_parts};
use crate::names::bare_name;
use crate::time::Time;
use crate::world::{Kind, Name, Scope, Template, TemplateEntry};

const HOST_PROJECT: &str = "projects/ebbtide-emulator";

/// The world knows a regional template as `region/name`.
fn key(world: &mut World, region: Option<&str>, name: &str) -> (Scope, Name) {
    match region {
        Some(region) => (Scope::Region(world.name(region)), world.name(&format!("{region}/{name}"))),
        None => (Scope::Global, world.name(name)),
    }
}

fn parse_link(link: &str) -> Option<(Option<&str>, &str)> {
    match link_parts(link)[..] {
        ["global", "instanceTemplates", name] if is_name(name) => Some((None, name)),
        ["regions", region, "instanceTemplates", name] if is_name(name) => Some((Some(region), name)),
        _ => None,
    }
}

/// Adds the configuration's templates, as the cloud file changes them, and the file's own.
pub fn seed(world: &mut World, now: Time, config: &Config) -> anyhow::Result<()> {
    let entries = &config.cloud.template;
    let same = |one: &str, other: &str| bare_name(one) == bare_name(other);
    for seed in &config.templates {
        world.define_machine_type(&seed.machine_type, seed.machine);
        let mut entry =
            entries.iter().find(|entry| same(&entry.name, &seed.name)).cloned().unwrap_or_default();
        entry.name = seed.name.clone();
        entry.machine_type.get_or_insert(seed.machine_type.clone());
        entry.rdma_zone = entry.rdma_zone.or(seed.rdma_zone.clone());
        add_original(world, now, &entry)?;
    }
    let mut own =
        entries.iter().filter(|entry| !config.templates.iter().any(|seed| same(&entry.name, &seed.name)));
    own.try_for_each(|entry| add_original(world, now, entry))
}

fn add_original(world: &mut World, now: Time, entry: &TemplateEntry) -> anyhow::Result<()> {
    let link = entry.name.as_str();
    let Some((region, name)) = parse_link(link).or(is_name(link).then_some((None, link))) else {
        bail!(
            "`{link}` is not an instance template; give its name, or a link like global/instanceTemplates/NAME"
        );
    };
    if entry.missing {
        return Ok(());
    }
    let Some(machine_type) = entry.machine_type.as_deref() else {
        bail!(
            "the cloud file's template `{link}` is not one of the policy's; correct the name, or give it a machine_type"
        );
    };
    let known = known_machine_type(world, machine_type);
    let known =
        known.ok_or_else(|| anyhow!("template `{link}`: `{machine_type}` is not a known machine type"))?;
    let properties = original_properties(name, machine_type, world.live_migrates(known), entry);
    let spec = read_spec(world, "", &properties)
        .map_err(|problem| anyhow!("template `{link}`: {}", problem.message))?;
    let key = key(world, region, name);
    world.add_original_template(now, key, spec, Arc::new(json!({"properties": properties})));
    Ok(())
}

fn original_properties(name: &str, machine_type: &str, live_migrates: bool, entry: &TemplateEntry) -> Value {
    let network = |name: &str| format!("{HOST_PROJECT}/global/networks/{name}");
    let mut interfaces = vec![json!({"name": "nic0", "nicType": "GVNIC", "network": network("default")})];
    interfaces.extend(entry.rdma_zone.iter().map(|zone| {
        let network = network(&format!("{RDMA_NETWORK_PREFIX}{zone}"));
        json!({"name": "nic1", "nicType": "IRDMA", "stackType": "IPV4_ONLY", "network": network})
    }));
    let mut properties = json!({
        "machineType": machine_type,
        "labels": {"site": "emulated", "team": "research"},
        "metadata": {"items": [
            {"key": "enable-oslogin", "value": "TRUE"},
            {"key": "startup-script", "value": "#!/bin/sh\necho 'site start-up'\n"},
        ]},
        "disks": [{"boot": true, "autoDelete": true, "type": "PERSISTENT", "deviceName": "boot", "initializeParams": {
            // Naming the image for its template lets copies of a broken template be broken too.
            "sourceImage": format!("{HOST_PROJECT}/global/images/{name}"),
            "diskType": if live_migrates { "pd-balanced" } else { "hyperdisk-balanced" },
            "diskSizeGb": "50",
        }}],
        "networkInterfaces": interfaces,
        "scheduling": {
            "provisioningModel": "STANDARD",
            "onHostMaintenance": if live_migrates { "MIGRATE" } else { "TERMINATE" },
            "automaticRestart": true,
        },
    });
    if entry.threads_per_core.or(entry.visible_cores).is_some() {
        let features =
            json!({"threadsPerCore": entry.threads_per_core, "visibleCoreCount": entry.visible_cores});
        merge_patch(&mut properties["advancedMachineFeatures"], &features);
    }
    properties
}

impl Call<'_> {
    /// The template that a link in a zonal call names.
    pub fn linked_template(&mut self, field: &str, link: &str) -> Result<Name, Problem> {
        let (region, name) =
            parse_link(link).ok_or_else(|| Problem::invalid(field, link, "The URL is malformed."))?;
        let (scope, name) = key(self.world, region, name);
        match (scope, self.scope) {
            (Scope::Region(region), Scope::Zone(zone)) if region != self.world.region(zone) => {
                Err(Problem::invalid(
                    field,
                    link,
                    "A regional instance template can be used only in its own region.",
                ))
            }
            _ => Ok(name),
        }
    }

    fn template_key(&mut self, name: &str) -> Result<(Scope, Name), Problem> {
        let region = self.scope_path(self.scope);
        Ok(key(self.world, region.strip_prefix("regions/"), check_name("instanceTemplate", name)?))
    }

    pub fn insert_template(&mut self) -> Reply {
        let mut body = Value::Null;
        merge_patch(&mut body, &self.body(&shapes::TEMPLATE)?);
        let key =
            self.template_key(body["name"].as_str().ok_or_else(|| Problem::required("resource.name"))?)?;
        if let Some(link) = body["properties"]["machineType"].as_str().filter(|name| name.contains('/')) {
            return Err(Problem::invalid(
                "resource.properties.machineType",
                link,
                "Must be a name, not a URL.",
            ));
        }
        let spec = read_spec(self.world, self.project, &body["properties"])?;
        self.mutate(|world, now, id| world.create_template(now, key, spec, Arc::new(body), id))
    }

    pub fn delete_template(&mut self, name: &str) -> Reply {
        let key = self.template_key(name)?;
        self.mutate(|world, now, id| world.delete_template(now, key, id))
    }

    pub fn get_template(&mut self, name: &str) -> Reply {
        let (_, name) = self.template_key(name)?;
        Ok(self.template_view(self.world.template(name).map_err(|refusal| self.refuse(refusal))?, None))
    }

    pub fn list_templates(&self) -> Reply {
        let rows = self.world.templates().map(|item| Row { id: item.id, scope: item.scope, item });
        self.list("instanceTemplate", rows, |template, wanted| self.template_view(template, wanted))
    }

    fn template_view(&self, template: &Template<Payload>, wanted: Wanted) -> Value {
        Object::new(wanted)
            .resource(
                "instanceTemplate",
                template.id,
                bare_name(self.world.text(template.name)),
                template.created,
            )
            .put("selfLink", || self.link(template.scope, Kind::Template, template.name))
            .put("region", || (template.scope != Scope::Global).then(|| self.scope_link(template.scope)))
            .rest(&template.payload)
            .done()
    }
}
