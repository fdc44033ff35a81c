//! The calls that create and change instances.

use std::sync::Arc;

use serde_json::{Value, json};

use super::call::Call;
use super::cloud::{Payload, World};
use super::errors::{Problem, Reply};
use super::properties::{merge_patch, read_spec};
use super::shapes;
use super::wire::{duration, int64, items, link_parts};
use crate::time::Time;
use crate::world::{MAX_BULK_COUNT, Name, OperationId, Order, Refusal, RequestId, Zone};

type Change = fn(&mut World, Time, Zone, Name, RequestId) -> Result<OperationId, Refusal>;

impl Call<'_> {
    pub fn change_instance(&mut self, zone: Zone, name: &str, change: Change) -> Reply {
        let name = self.name("instance", name)?;
        self.mutate(|world, now, id| change(world, now, zone, name, id))
    }

    pub fn report_faulty(&mut self, zone: Zone, name: &str) -> Reply {
        const SCHEDULE: &str = "resource.disruptionSchedule";
        let body = self.body(&shapes::REPORT_FAULTY)?;
        match body["disruptionSchedule"].as_str().ok_or_else(|| Problem::required(SCHEDULE))? {
            "IMMEDIATE" => self.change_instance(zone, name, World::report_faulty),
            other => Err(Problem::invalid(SCHEDULE, other, "Only IMMEDIATE is allowed.")),
        }
    }

    pub fn bulk_insert(&mut self, zone: Zone) -> Reply {
        if let Some(first) = self.repeated()? {
            return Ok(first);
        }
        let body = self.body(&shapes::BULK_INSERT)?;
        let overrides = &body["instanceProperties"];
        if overrides["machineType"].as_str().is_some_and(|name| name.contains('/')) {
            // Google does not validate this; it fails inside.
            return Err(Problem::injected(500));
        }
        if let Some(link) = items(&overrides["resourcePolicies"])
            .iter()
            .filter_map(Value::as_str)
            .find(|name| name.contains('/'))
        {
            return Err(Problem::invalid(
                "resource.instanceProperties.resourcePolicies[0]",
                link,
                "Must be a name, not a URL.",
            ));
        }
        if !body["locationPolicy"].is_null() {
            return Err(Problem::invalid(
                "resource.locationPolicy",
                "",
                "Only a regional request takes a location policy.",
            ));
        }
        let names = self.bulk_names(zone, &body)?;
        let min_count =
            int64(&body["minCount"]).map_or(names.len() as u32, |count| count.try_into().unwrap_or(0));
        let order = self.order(zone, body["sourceInstanceTemplate"].as_str(), overrides)?;
        self.mutate(|world, now, id| world.bulk_insert(now, &order, &names, min_count, id))
            .map_err(Problem::of_bulk_call)
    }

    pub fn insert_instance(&mut self, zone: Zone) -> Reply {
        if let Some(first) = self.repeated()? {
            return Ok(first);
        }
        let body = self.body(&shapes::INSTANCE)?;
        let name = self.new_name(&body)?;
        let (zone_name, region) = (self.world.zone_name(zone), self.world.text(self.world.region(zone)));
        check_link("resource.machineType", &body["machineType"], ["zones", zone_name, "machineTypes"])?;
        for policy in items(&body["resourcePolicies"]) {
            check_link("resource.resourcePolicies[0]", policy, ["regions", region, "resourcePolicies"])?;
        }
        let wait = duration(&body["params"]["requestValidForDuration"]).unwrap_or_default();
        let template = self.parameter("sourceInstanceTemplate").map(String::from);
        let order = self.order(zone, template.as_deref(), &body)?;
        self.mutate(|world, now, id| world.insert(now, &order, name, wait, id))
    }

    /// A repeat gets the first operation, even if its template has been deleted since.
    pub fn repeated(&self) -> Result<Option<Value>, Problem> {
        let first = self.request_id()?.and_then(|id| self.world.operation_for(id));
        Ok(first.map(|operation| self.operation_view(operation, None)))
    }

    fn order(
        &mut self,
        zone: Zone,
        template: Option<&str>,
        overrides: &Value,
    ) -> Result<Order<Payload>, Problem> {
        let mut properties = json!({});
        if let Some(link) = template {
            let name = self.linked_template("sourceInstanceTemplate", link)?;
            let template =
                self.world.ready_template(self.now, name).map_err(|refusal| self.refuse(refusal))?;
            properties = template.payload["properties"].clone();
        }
        if !overrides.is_null() {
            merge_patch(&mut properties, overrides);
        }
        let spec = read_spec(self.world, self.project, &properties)?;
        self.world.check_nameable(self.now, zone, &spec).map_err(|refusal| self.refuse(refusal))?;
        // These are only ever input.
        merge_patch(&mut properties, &json!({"params": null, "resourceManagerTags": null, "region": null}));
        Ok(Order { zone, spec, payload: Arc::new(json!({"properties": properties})) })
    }

    fn bulk_names(&mut self, zone: Zone, body: &Value) -> Result<Vec<Name>, Problem> {
        let named = body["perInstanceProperties"].as_object().filter(|named| !named.is_empty());
        let count = int64(&body["count"]).ok_or_else(|| Problem::required("resource.count"))?;
        let bad_count = |why| Problem::invalid("resource.count", &count.to_string(), why);
        let count = usize::try_from(count).ok().filter(|count| (1..=MAX_BULK_COUNT).contains(count));
        let count = count.ok_or_else(|| bad_count("Must be between 1 and 5000."))?;
        match (named, body["namePattern"].as_str()) {
            (Some(named), None) if named.len() == count => {
                named.keys().map(|name| self.name("resource.perInstanceProperties", name)).collect()
            }
            (Some(_), None) => Err(bad_count("Must equal the number of entries in perInstanceProperties.")),
            (None, Some(pattern)) => self.fill_pattern(zone, pattern, count),
            _ => Err(Problem::invalid(
                "resource.namePattern",
                "",
                "Give exactly one of namePattern and perInstanceProperties.",
            )),
        }
    }

    /// The first unused names that a pattern such as `n-####` gives.
    fn fill_pattern(&mut self, zone: Zone, pattern: &str, count: usize) -> Result<Vec<Name>, Problem> {
        const FIELD: &str = "resource.namePattern";
        let bad =
            || Problem::invalid(FIELD, pattern, "Must have one run of '#' with room for every instance.");
        let (prefix, rest) = pattern.split_at(pattern.find('#').ok_or_else(bad)?);
        let suffix = rest.trim_start_matches('#');
        let width = (rest.len() - suffix.len()).min(64);
        let mut names = Vec::new();
        for number in 1..10_u64.saturating_pow(width as u32) {
            let name = self.name(FIELD, &format!("{prefix}{number:0width$}{suffix}"))?;
            names.extend(self.world.get(zone, name).is_none().then_some(name));
            if names.len() == count {
                return Ok(names);
            }
        }
        Err(bad())
    }
}

/// Refuses a bare name, or a link to another place, where a link into `parent` is due.
pub fn check_link(field: &str, link: &Value, parent: [&str; 3]) -> Result<(), Problem> {
    match link.as_str() {
        Some(link) if link_parts(link).split_last().is_none_or(|(_, found)| found != parent) => {
            Err(Problem::invalid(
                field,
                link,
                &format!("The URL is malformed, or is not under {}.", parent.join("/")),
            ))
        }
        _ => Ok(()),
    }
}
