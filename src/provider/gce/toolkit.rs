//! Telling a template of the Cluster Toolkit from any other.

use super::Client;
use super::describe::TemplateFacts;

/// The metadata item from which the Toolkit's start-up script fetches its configuration.
const BUCKET_ITEM: &str = "slurm_bucket_path";

/// What a template's labels say that the Toolkit made it for.
pub(crate) struct ToolkitOrigin {
    pub cluster: Option<String>,
    pub nodeset: Option<String>,
}

impl Client {
    /// `None` if the template's VMs do not run the Toolkit's set-up, or if it cannot be read.
    pub(crate) async fn toolkit_origin(&self, template: &str) -> Option<ToolkitOrigin> {
        let template = self.template(template).await.ok()?;
        template.properties["metadata"]["items"]
            .as_array()?
            .iter()
            .find(|item| item["key"] == BUCKET_ITEM)?;
        let TemplateFacts { cluster, nodeset, .. } = TemplateFacts::read(&template.properties);
        Some(ToolkitOrigin { cluster, nodeset })
    }
}
