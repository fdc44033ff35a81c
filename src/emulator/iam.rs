//! Resource Manager's `projects.testIamPermissions`. Every permission is granted until an event denies it.

use serde::Deserialize;
use serde_json::json;

use super::errors::{Problem, Reply};

/// The posted event `deny`, and the body of the call.
#[derive(Default, Deserialize)]
pub struct Permissions {
    #[serde(default)]
    permissions: Vec<String>,
}

pub fn serves(path: &str) -> bool {
    path.starts_with("/v1/projects/") && path.ends_with(":testIamPermissions")
}

impl Permissions {
    /// Answers with those asked for that are not among these.
    pub fn test(&self, body: &[u8]) -> Reply {
        let Permissions { mut permissions } = serde_json::from_slice(body).map_err(|error| {
            Problem::new(400, "parseError", format!("Invalid JSON payload received. {error}"))
        })?;
        if let Some(name) = permissions.iter().find(|name| name.contains('*') || name.split('.').count() != 3)
        {
            return Err(Problem::invalid("permissions", name, "The permission is not valid."));
        }
        permissions.retain(|name| !self.permissions.contains(name));
        Ok(if permissions.is_empty() { json!({}) } else { json!({ "permissions": permissions }) })
    }
}
