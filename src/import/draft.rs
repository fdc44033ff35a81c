//! A policy in the making, and its text. `import` and `init` both write theirs through it.

use std::collections::BTreeMap;

use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, Value};

use crate::machines::{self, Capacity, Machine};
use crate::provider::gce::TemplateFacts;
use crate::time::Span;

#[derive(Default)]
pub struct Draft {
    pub cluster: String,
    pub project: String,
    pub endpoint: Option<String>,
    pub bin_dir: Option<String>,
    pub suspend_timeout: Option<Span>,
    pub pools: Vec<PoolDraft>,
    pub partitions: Vec<PartitionDraft>,
}

#[derive(Default)]
pub struct PoolDraft {
    pub name: String,
    pub template: String,
    /// The template is known only by the start of its name.
    pub template_is_prefix: bool,
    pub facts: TemplateFacts,
    pub zones: Vec<String>,
    pub static_count: u32,
    pub dynamic_max: u32,
    pub idle_timeout: Option<Span>,
    pub boot_timeout: Option<Span>,
    pub placement: bool,
    pub max_distance: Option<u32>,
    /// Its VMs outlive their jobs, so they are placed together.
    pub shared_placement: bool,
    pub rung: Option<InlineTable>,
    pub labels: BTreeMap<String, String>,
    pub node_conf: BTreeMap<String, String>,
}

pub struct PartitionDraft {
    pub name: String,
    pub pools: Vec<String>,
    pub default: bool,
    pub exclusive: bool,
    pub conf: BTreeMap<String, String>,
}

pub fn rung(kind: Capacity) -> InlineTable {
    InlineTable::from_iter([("kind", kind.name())])
}

/// A table of the keys that have a value.
fn table<'a>(entries: impl IntoIterator<Item = (&'a str, Option<Value>)>) -> Table {
    let mut table: Table = entries.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    table.set_implicit(true);
    table
}

fn some(value: impl Into<Value>) -> Option<Value> {
    Some(value.into())
}

fn number(count: Option<u32>) -> Option<Value> {
    some(i64::from(count?))
}

fn span(span: Option<Span>) -> Option<Value> {
    some(span?.to_string())
}

fn map(pairs: &BTreeMap<String, String>) -> Option<Value> {
    some(InlineTable::from_iter(pairs)).filter(|_| !pairs.is_empty())
}

/// The value of the key `machine`.
pub fn describe_machine(machine: &Machine) -> InlineTable {
    let if_any = |count: u32| number(Some(count).filter(|count| *count > 0));
    let entries = table([
        ("vcpus", number(Some(machine.vcpus))),
        ("memory_gib", some(machine.memory_mib as f64 / 1024.0)),
        ("threads_per_core", number(Some(machine.threads_per_core))),
        ("gpus", if_any(machine.gpus)),
        ("gpu_model", machine.gpu_model.and_then(|model| some(model.name()))),
        ("tpu_chips", if_any(machine.tpu_chips)),
        ("local_ssds", if_any(machine.local_ssds)),
    ]);
    entries.into_inline_table()
}

impl Draft {
    pub fn text(&self, heading: &str) -> String {
        let mut root = table([("version", some(1)), ("cluster", some(&self.cluster))]);
        root["cloud"] = Item::Table(table([
            ("project", some(&self.project)),
            ("endpoint", self.endpoint.as_ref().and_then(some)),
        ]));
        root["slurm"] = Item::Table(table([
            ("bin_dir", self.bin_dir.as_ref().and_then(some)),
            ("suspend_timeout", span(self.suspend_timeout)),
        ]));
        let (mut pools, mut partitions) = (table([]), table([]));
        pools.extend(self.pools.iter().map(|pool| (&pool.name, Item::Table(pool.table()))));
        partitions.extend(self.partitions.iter().map(|partition| {
            let entries = table([
                ("pools", some(Array::from_iter(&partition.pools))),
                ("default", some(true).filter(|_| partition.default)),
                ("exclusive", some(partition.exclusive)),
                ("conf", map(&partition.conf)),
            ]);
            (&partition.name, Item::Table(entries))
        }));
        (root["pool"], root["partition"]) = (Item::Table(pools), Item::Table(partitions));
        format!("# {heading} `man ebbtide.toml` lists every key.\n{}", DocumentMut::from(root))
    }
}

impl PoolDraft {
    fn table(&self) -> Table {
        let facts = &self.facts;
        let built_in = machines::machine(&facts.machine_type);
        let described =
            facts.machine.filter(|_| built_in.is_none()).map(|machine| describe_machine(&machine).into());
        // Other series come with their GPUs.
        let gpus = facts.gpus.as_ref().filter(|_| machines::series(&facts.machine_type) == "n1");
        let gpus =
            gpus.map(|(model, count)| table([("model", some(model)), ("count", number(Some(*count)))]));
        let own_threads = built_in.or(facts.machine).map(|machine| machine.threads_per_core);
        let mut template = Value::from(&self.template);
        if self.template_is_prefix {
            template
                .decor_mut()
                .set_suffix("  # Only the start of its name: `ebbtide doctor` finds the rest.");
        }
        let terms = table([
            ("scope", some("pool").filter(|_| self.shared_placement)),
            ("max_distance", number(self.max_distance)),
        ]);
        let placement = if terms.is_empty() { some("compact") } else { some(terms.into_inline_table()) };
        table([
            ("machine_type", some(&facts.machine_type)),
            ("machine", described),
            ("gpus", gpus.map(|gpus| gpus.into_inline_table().into())),
            ("threads_per_core", number(facts.threads_per_core.filter(|count| own_threads != Some(*count)))),
            ("visible_cores", number(facts.visible_cores)),
            ("instance_template", Some(template)),
            ("zones", some(Array::from_iter(&self.zones))),
            ("node_count_static", number(Some(self.static_count))),
            ("node_count_dynamic_max", number(Some(self.dynamic_max))),
            ("idle_timeout", span(self.idle_timeout)),
            ("boot_timeout", span(self.boot_timeout)),
            ("placement", placement.filter(|_| self.placement)),
            ("rdma", some(true).filter(|_| facts.rdma)),
            (
                "capacity",
                some(Array::from_iter([self.rung.clone().unwrap_or_else(|| self.rung_of_template())])),
            ),
            ("node_conf", map(&self.node_conf)),
            ("labels", map(&self.labels)),
        ])
    }

    fn rung_of_template(&self) -> InlineTable {
        let mut rung = rung(self.facts.capacity.unwrap_or(Capacity::OnDemand));
        rung.extend(self.facts.reservation.iter().map(|name| ("name", name)));
        rung
    }
}
