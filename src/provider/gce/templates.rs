//! Instance templates: reading the policy's, and deriving those that flex-start groups need.

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::api::Call;
use super::errors::{ApiError, Kind};
use super::names::{self, Step};
use super::{Attempt, Client};
use crate::policy::{Pool, Rung};

#[derive(Deserialize)]
pub(super) struct Template {
    /// Untyped, so that a derived template keeps fields that we have never heard of.
    #[serde(default)]
    pub properties: Value,
}

impl Template {
    /// The cause and cure, if VMs of `rung` would not have the CPUs that Slurm is told of.
    pub fn cpu_mismatch(&self, pool: &Pool, rung: &Rung) -> Option<(String, String)> {
        let shape = pool.shape_on(&rung.machine);
        let settings = [
            ("threadsPerCore", "threads_per_core", pool.threads_per_core, shape.threads_per_core),
            ("visibleCoreCount", "visible_cores", pool.visible_cores, shape.cpus / shape.threads_per_core),
        ];
        settings.into_iter().find_map(|(field, key, stated, expected)| {
            let found = self.properties["advancedMachineFeatures"][field].as_u64()?;
            (stated.is_none() && found != 0 && found != u64::from(expected)).then(|| {
                let (template, pool) = (&rung.template, &pool.name);
                let cause =
                    format!("template {template} has {field} {found}, but the pool's nodes have {expected}");
                (cause, format!("set {key} = {found} in [pool.{pool}], or change the template"))
            })
        })
    }
}

impl Client {
    pub(super) fn template_path(&self, template: &str) -> String {
        if template.contains('/') {
            template.to_owned()
        } else {
            self.project_path(format_args!("global/instanceTemplates/{template}"))
        }
    }

    /// From the cache if it is there. A stale one is used while it is read again.
    pub(super) async fn template(&self, template: &str) -> Result<Arc<Template>, ApiError> {
        let Some((cached, stale)) = self.shared.templates.get(&self.template_path(template)) else {
            return self.read_template(template).await;
        };
        if stale {
            let (client, template) = (self.clone(), template.to_owned());
            tokio::spawn(async move { client.read_template(&template).await.ok() });
        }
        Ok(cached)
    }

    pub(super) async fn read_template(&self, template: &str) -> Result<Arc<Template>, ApiError> {
        let path = self.template_path(template);
        match self.send(&Call::get(path.clone()).urgent()).await {
            Ok(read) => Ok(self.shared.templates.put(path, read)),
            Err(error) => {
                if !error.is_transient() {
                    self.shared.templates.forget(&path);
                }
                Err(error)
            }
        }
    }

    /// Makes sure that a template with these properties exists, and returns its path.
    pub(super) async fn ensure_template(
        &self,
        attempt: &Attempt,
        properties: Value,
    ) -> Result<String, ApiError> {
        let cluster = &self.policy.cluster;
        let description = names::description(cluster, &attempt.pool);
        // Should a new compiler hash differently, the old template is merely swept.
        let mut hasher = DefaultHasher::new();
        hasher.write(format!("{description}{properties}").as_bytes());
        let name = names::resource(cluster, &attempt.pool, names::TEMPLATE, hasher.finish());
        let id = names::request_id(cluster, attempt.serial, Step::Template);
        let body = json!({"name": name, "description": description, "properties": properties});
        match self
            .perform_now(Call::post(self.project_path("global/instanceTemplates"), id).body(&body))
            .await
        {
            Err(error) if error.kind != Kind::Exists => Err(error),
            _ => Ok(self.template_path(&name)),
        }
    }
}
