//! A blueprint: which modules make the cluster, and where each of their inputs comes from.

use serde_json::{Map, Value, json};

use super::draft::{Draft, PoolDraft};
use super::functions::{flatten, items, text_of, whole};
use super::partition::{self, DEFAULT_SECS, Partition};
use super::scope::{Outcome, Scope, Unknown};
use super::settings::{Findings, Settings};
use super::{MAX_PARTS, fates, nodeset};
use crate::machines::Capacity;
use crate::policy::is_label;
use crate::provider::gce::TemplateFacts;

const PREFIX: &str = "schedmd-slurm-gcp-v6-";
const DEFAULT_MACHINE_TYPE: &str = "c2-standard-60";
const DEFAULT_SUSPEND_TIMEOUT: &str = "120";

/// Inputs that a variable of the same name sets, besides [`fates::TEMPLATE_KEYS`].
const NODESET_INPUTS: &str = "name zone zones zone_target_shape node_count_static node_count_dynamic_max node_conf \
    machine_type accelerator_topology advanced_machine_features enable_smt disable_smt reservation_name future_reservation dws_flex \
    enable_spot_vm spot_instance_config preemptible enable_placement placement_max_distance maintenance_interval \
    enable_maintenance_reservation enable_opportunistic_maintenance instance_properties startup_script network_storage";
const PARTITION_INPUTS: &str =
    "partition_name is_default exclusive partition_conf resume_timeout suspend_time suspend_timeout";
const CONTROLLER_INPUTS: &str =
    "project_id deployment_name slurm_cluster_name cloud_parameters enable_slurm_auth";

struct Module<'a> {
    id: String,
    /// The last part of its source, less [`PREFIX`].
    kind: &'a str,
    raw: &'a Value,
}

struct Blueprint<'a> {
    modules: Vec<Module<'a>>,
    scope: Scope,
    findings: &'a Findings,
}

pub(super) fn read(
    document: &Map<String, Value>,
    mut variables: Map<String, Value>,
    findings: &Findings,
) -> Draft {
    add_default_labels(&mut variables, document.get("blueprint_name"));
    let groups = document["deployment_groups"].as_array().into_iter().flatten();
    let modules = groups.flat_map(|group| group["modules"].as_array().into_iter().flatten()).map(|raw| {
        let source = raw["source"].as_str().unwrap_or_default().split(['?', '&']).next().unwrap_or_default();
        let last = source.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        Module {
            id: text_of(&raw["id"]).unwrap_or_default(),
            kind: last.strip_prefix(PREFIX).unwrap_or(last),
            raw,
        }
    });
    let mut blueprint = Blueprint { modules: modules.collect(), scope: Scope::new(variables), findings };
    if blueprint.modules.len() > MAX_PARTS {
        findings.error(format!("the blueprint is over the limit of {MAX_PARTS} modules"));
        return Draft::default();
    }
    for module in &blueprint.modules {
        for output in ["nodeset", "partitions"] {
            blueprint.scope.outputs.insert((module.id.clone(), output.into()), json!([module.id]));
        }
    }
    blueprint.draft()
}

/// The Toolkit always defines `vars.labels`, as two labels of its own merged with the user's.
fn add_default_labels(variables: &mut Map<String, Value>, blueprint: Option<&Value>) {
    let mut labels = Map::from_iter(blueprint.map(|name| ("ghpc_blueprint".to_owned(), name.clone())));
    labels.insert("ghpc_deployment".into(), "$(lower(vars.deployment_name))".into());
    let merged = match variables.remove("labels").unwrap_or_default() {
        Value::Null => labels.into(),
        Value::Object(own) => Value::Object(labels.into_iter().chain(own).collect()),
        expression => {
            variables.extend([("default-labels".into(), labels.into()), ("own-labels".into(), expression)]);
            "$(merge(vars.default-labels, vars.own-labels))".into()
        }
    };
    variables.insert("labels".into(), merged);
}

/// The labels that the policy can hold. The template has the others, so one without a value yet is no error.
fn labels(settings: &mut Settings<'_>) -> Vec<(String, String)> {
    if !settings.values.get("labels").is_some_and(Value::is_object) && settings.is_unknown("labels") {
        settings.values.remove("labels");
        settings.findings.leave(settings.path("labels"), fates::IN_TEMPLATE);
    }
    let Some(mut all) = settings.section("labels") else { return Vec::new() };
    let keys = all
        .values
        .keys()
        .filter(|key| is_label(key) && !key.starts_with("slurm_") && !key.starts_with("ebbtide_"));
    let is_usable = |key: &&String| {
        !all.is_unknown(key)
            && all.peek(key).map_or(true, |value| text_of(&value).map_or(true, |text| is_label(&text)))
    };
    let usable: Vec<String> = keys.filter(is_usable).cloned().collect();
    let labels = usable.into_iter().filter_map(|key| Some((key.clone(), all.text(&key)?))).collect();
    all.finish(fates::IN_TEMPLATE);
    labels
}

/// Lower-case letters and digits only.
fn squeezed(name: &str, most: usize) -> String {
    name.chars().filter(|c| c.is_ascii_lowercase() || c.is_ascii_digit()).take(most).collect()
}

impl Blueprint<'_> {
    fn of_kind(&self, kind: &str) -> Vec<&Module<'_>> {
        self.modules.iter().filter(|module| module.kind == kind).collect()
    }

    fn settings<'a>(&'a self, module: &Module<'_>, inputs: &[&str]) -> Settings<'a> {
        let mut values = module.raw["settings"].as_object().cloned().unwrap_or_default();
        if !["settings", "use"].iter().all(|key| !module.raw[key].is_string())
            || module.raw["settings"].is_array()
        {
            self.findings.error(format!("`{}` must have a map of `settings` and a list to `use`", module.id));
        }
        for input in inputs.iter().flat_map(|list| list.split(' ')) {
            if self.scope.variables.contains_key(input) {
                values.entry(input).or_insert_with(|| format!("$(vars.{input})").into());
            }
        }
        Settings { owner: module.id.clone(), values, scope: Some(&self.scope), findings: self.findings }
    }

    /// The ids of the modules of `kind` that fill an input: those that it names, or else those in `use`.
    fn linked(
        &self,
        module: &Module<'_>,
        settings: &mut Settings<'_>,
        input: &str,
        kind: &str,
    ) -> Vec<String> {
        let named = settings.take(input, |list| Ok(flatten(list)));
        let ids = named.unwrap_or_else(|| module.raw["use"].as_array().cloned().unwrap_or_default());
        let find = |id: &Value| {
            let id = text_of(id).unwrap_or_default();
            let found = self.modules.iter().find(|other| other.id == id);
            if found.is_none() {
                settings.error(format!("uses `{id}`, which is no module of the blueprint; correct the id"));
            }
            found.filter(|other| other.kind == kind).map(|other| other.id.clone())
        };
        ids.iter().take(MAX_PARTS).filter_map(find).collect()
    }

    /// Some blueprints write `""` where others leave a variable null.
    fn required_variable(&self, name: &str) -> Option<String> {
        let text = self.scope.variable(name).and_then(|value| text_of(&value));
        let lacks = || Err(Unknown::Variables([name.to_owned()].into()));
        self.findings.known(name, text.and_then(|text| if text.is_empty() { lacks() } else { Ok(text) }))
    }

    fn draft(&self) -> Draft {
        let [controller] = self.of_kind("controller")[..] else {
            let cure = match self.of_kind("nodeset").is_empty() {
                true => "; this one deploys no Slurm cluster, so give the blueprint that does",
                false => "",
            };
            self.findings
                .error(format!("the blueprint must have exactly one {PREFIX}controller module{cure}"));
            return Draft::default();
        };
        let mut cluster = self.settings(controller, &[CONTROLLER_INPUTS]);
        let variable = |name| self.required_variable(name);
        let deployment = variable("deployment_name").unwrap_or_default();
        let derived =
            squeezed(deployment.to_lowercase().trim_start_matches(|c: char| !c.is_ascii_lowercase()), 10);
        cluster.values.remove("deployment_name");
        let mut draft = Draft {
            cluster: cluster.text("slurm_cluster_name").unwrap_or(derived),
            project: cluster.text("project_id").or_else(|| variable("project_id")).unwrap_or_default(),
            ..Draft::default()
        };
        let values = Map::from_iter([("labels".to_owned(), self.scope.variables["labels"].clone())]);
        let shared = labels(&mut Settings { owner: "vars".into(), values, ..cluster });
        let mut names = Vec::new();
        for module in self.of_kind("nodeset") {
            let mut pool = self.pool(module, &draft);
            pool.labels = shared.clone().into_iter().chain(pool.labels).collect();
            names.push((module.id.as_str(), pool.name.clone()));
            if draft.pools.iter().any(|other| other.name == pool.name) {
                let fate = format!(
                    "Dropped, as by the Toolkit: its name shortens to `{}`, like an earlier one",
                    pool.name
                );
                self.findings.leave(&module.id, fate);
            } else {
                draft.pools.push(pool);
            }
        }
        let deployed = self.linked(controller, &mut cluster, "partitions", "partition");
        let mut partitions = Vec::new();
        for module in &self.modules {
            match module.kind {
                "partition" if deployed.contains(&module.id) => {
                    partitions.extend(self.partition(module, &names))
                }
                "partition" => {
                    self.findings.leave(&module.id, "Dropped: the controller does not use this partition")
                }
                "nodeset" | "controller" => {}
                kind if kind.contains("nodeset") || kind == "gke-partition" => {
                    self.findings.leave(&module.id, fates::NOT_SUPPORTED)
                }
                _ => self.findings.leave(&module.id, fates::WITH_TOOLKIT),
            }
        }
        partition::install(&mut draft, partitions, &mut cluster);
        cluster.finish(fates::WITH_TOOLKIT);
        draft
    }

    fn pool(&self, module: &Module<'_>, draft: &Draft) -> PoolDraft {
        let mut settings = self.settings(module, &[NODESET_INPUTS, fates::TEMPLATE_KEYS]);
        let name = squeezed(&settings.text("name").unwrap_or_else(|| module.id.clone()), 14);
        let main_zone = settings.text("zone").or_else(|| self.required_variable("zone"));
        let mut zones = Vec::from_iter(main_zone);
        for zone in settings.texts("zones") {
            zones.extend((!zones.contains(&zone)).then_some(zone));
        }
        let pool = PoolDraft {
            template: format!("{}-compute-{name}", draft.cluster),
            template_is_prefix: true,
            labels: labels(&mut settings).into_iter().collect(),
            facts: template_facts(&mut settings),
            name,
            zones,
            ..PoolDraft::default()
        };
        let pool = nodeset::read(&mut settings, pool, &draft.project);
        let in_template = |key: &str| {
            ["region", "project_id"]
                .into_iter()
                .chain(fates::TEMPLATE_KEYS.split(' '))
                .any(|known| known == key)
        };
        let (values, others) =
            std::mem::take(&mut settings.values).into_iter().partition(|(key, _)| in_template(key));
        Settings { owner: module.id.clone(), values, ..settings }.finish(fates::IN_TEMPLATE);
        Settings { values: others, ..settings }.finish(fates::NOT_KNOWN);
        pool
    }

    /// `names` gives each nodeset module's pool.
    fn partition(&self, module: &Module<'_>, names: &[(&str, String)]) -> Option<Partition> {
        let mut settings = self.settings(module, &[PARTITION_INPUTS]);
        let used = self.linked(module, &mut settings, "nodeset", "nodeset");
        let of_module =
            |id: &String| names.iter().find(|(module, _)| module == id).map(|(_, name)| name.clone());
        let pools: Vec<String> = used.iter().filter_map(of_module).collect();
        if pools.is_empty() {
            self.findings.leave(&module.id, fates::NOT_SUPPORTED);
            return None;
        }
        let mut implied =
            Vec::from_iter((settings.flag("is_default") == Some(true)).then(|| ("Default", "YES".into())));
        for (key, input, default) in [
            ("ResumeTimeout", "resume_timeout", DEFAULT_SECS.to_string()),
            ("SuspendTime", "suspend_time", DEFAULT_SECS.to_string()),
            ("SuspendTimeout", "suspend_timeout", DEFAULT_SUSPEND_TIMEOUT.into()),
        ] {
            implied.push((key, settings.text(input).unwrap_or(default)));
        }
        let exclusive = settings.flag("exclusive").unwrap_or(true);
        let partition = partition::read(&mut settings, pools, exclusive, implied);
        settings.finish(fates::NOT_KNOWN);
        Some(partition)
    }
}

/// What the template that the Toolkit makes from these settings will say.
fn template_facts(settings: &mut Settings<'_>) -> TemplateFacts {
    // Earlier releases of the Toolkit had these two in place of `advanced_machine_features`.
    let (enable, disable) = (settings.flag("enable_smt"), settings.flag("disable_smt"));
    let has_smt = enable.or(disable.map(|disable| !disable)).unwrap_or(false);
    let (mut threads_per_core, mut visible_cores) = ((!has_smt).then_some(1), None);
    // Any map at all replaces the default, which turns simultaneous multithreading off.
    if let Some(mut features) = settings.section("advanced_machine_features") {
        (threads_per_core, visible_cores) =
            (features.count("threads_per_core"), features.count("visible_core_count"));
        features.finish(fates::IN_TEMPLATE);
    }
    let spot = ["enable_spot_vm", "preemptible"].map(|key| settings.flag(key)).contains(&Some(true));
    // The list is seldom known before deployment, but its text names the type of an interface.
    let networks = settings.values.get("additional_networks").map(Value::to_string).unwrap_or_default();
    let machine_type = settings.text("machine_type").unwrap_or(DEFAULT_MACHINE_TYPE.into());
    // Other series come with their GPUs, whatever the template lists.
    let is_n1 = crate::machines::series(&machine_type) == "n1";
    TemplateFacts {
        gpus: is_n1.then(|| settings.take("guest_accelerator", attached_gpus)).flatten().flatten(),
        machine_type,
        threads_per_core,
        visible_cores,
        capacity: spot.then_some(Capacity::Spot),
        rdma: ["IRDMA", "MRDMA"].iter().any(|kind| networks.contains(kind)),
        ..TemplateFacts::default()
    }
}

/// The model and count in a `guest_accelerator` list, which has at most one entry.
fn attached_gpus(list: &Value) -> Outcome<Option<(String, u32)>> {
    let Some(entry) = items(list)?.first() else { return Ok(None) };
    let (model, count) = (text_of(&entry["type"])?, whole(&entry["count"])?);
    Ok((count > 0).then_some((model, count)))
}
