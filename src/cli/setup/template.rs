//! Asking Compute Engine about a template before there is a policy, for `init` and `import`.

use std::path::Path;
use std::sync::Arc;

use anyhow::anyhow;
use clap::Args;

use crate::cli::{BadInput, block_on};
use crate::import::draft::{Draft, PoolDraft};
use crate::policy::{Policy, PolicyError};
use crate::provider::FailureClass;
use crate::provider::gce::{Client, TemplateFacts};

#[derive(Args)]
pub(super) struct Cloud {
    /// Compute Engine's scheme and host, if not Google's public one [in a sandbox: the emulator]
    #[arg(long, value_name = "URL")]
    pub endpoint: Option<String>,
}

impl Cloud {
    /// The sandbox's, unless --endpoint names another.
    pub fn emulator(&self) -> Option<String> {
        std::env::var("EBBTIDE_EMULATOR").ok().filter(|_| self.endpoint.is_none())
    }

    pub fn describe(&self, project: &str, template: &str, zone: &str) -> anyhow::Result<TemplateFacts> {
        // Through the loader, so that the names are checked before any is put in a URL.
        let pool = PoolDraft {
            name: "pool".into(),
            template: template.into(),
            facts: TemplateFacts { machine_type: "n2-standard-2".into(), ..TemplateFacts::default() },
            zones: vec![zone.into()],
            ..PoolDraft::default()
        };
        let endpoint = self.endpoint.clone().or(self.emulator());
        let draft = Draft {
            cluster: "c".into(),
            project: project.into(),
            endpoint,
            pools: vec![pool],
            ..Draft::default()
        };
        let policy = Arc::new(Policy::parse(Path::new(""), &draft.text("")).map_err(causes)?.policy);
        let path = &policy.pools[0].template;
        block_on(async {
            Client::impatient(policy.clone())?.describe(path, zone).await.map_err(|failure| {
                let said = format!("cannot read template {path}: {}", failure.message);
                let cure = "check its name and project with `gcloud compute instance-templates list`";
                if failure.class == FailureClass::Config {
                    BadInput(format!("{said}; {cure}")).into()
                } else {
                    anyhow!(said)
                }
            })
        })
    }
}

/// The errors of a policy that the user has not seen, so without its lines.
pub(super) fn causes(error: PolicyError) -> BadInput {
    let said: Vec<String> = error.0.iter().map(|error| format!("{}; {}", error.cause, error.cure)).collect();
    BadInput(said.join("\n  "))
}
