//! Ways in which the real service might differ from the emulator, for testing that `doctor --live --all` notices.

use axum::body::Bytes;
use http::request::Parts;
use http::{Method, Uri};
use serde::Deserialize;
use serde_json::Value;

use super::errors::Problem;

/// The posted event `deviate`, which replaces the last.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deviations {
    #[serde(rename = "kind")]
    _kind: String,
    ways: Vec<Way>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Way {
    RefusesIds,
    IgnoresNulls,
    ForgetsRequestIds,
    RefusesTimeFilters,
    RefusesNamedInstances,
    RewordsReservations,
    HidesBeta,
}

impl Deviations {
    /// The call as the service would understand it.
    pub fn bend(&self, request: &mut Parts, body: &mut Bytes) {
        if self.ways.contains(&Way::ForgetsRequestIds) {
            let pairs = request.uri.query().unwrap_or_default().split('&');
            let query = Vec::from_iter(pairs.filter(|pair| !pair.starts_with("requestId="))).join("&");
            if let Ok(uri) = format!("{}?{query}", request.uri.path()).parse::<Uri>() {
                request.uri = uri;
            }
        }
        if self.ways.contains(&Way::IgnoresNulls)
            && let Ok(mut value) = serde_json::from_slice::<Value>(body)
        {
            drop_nulls(&mut value);
            *body = value.to_string().into();
        }
    }

    pub fn refusal(&self, request: &Parts, body: &[u8]) -> Option<Problem> {
        let (path, query) = (request.uri.path(), request.uri.query().unwrap_or_default());
        let instance = path.split('/').skip_while(|part| *part != "instances").nth(1).unwrap_or_default();
        let names_instances =
            || serde_json::from_slice::<Value>(body).is_ok_and(|body| body["instances"].is_array());
        self.ways.iter().find_map(|way| match way {
            Way::RefusesIds if instance.parse::<u64>().is_ok() => {
                Some(Problem::invalid("instance", instance, "Must be a name."))
            }
            Way::RefusesTimeFilters
                if path.ends_with("/operations") && query.contains("creationTimestamp") =>
            {
                Some(Problem::invalid("filter", "creationTimestamp", "Invalid list filter expression."))
            }
            Way::RefusesNamedInstances
                if request.method == Method::POST
                    && path.ends_with("/resizeRequests")
                    && names_instances() =>
            {
                Some(Problem::invalid("resource.instances", "", "Use resizeBy."))
            }
            Way::HidesBeta if path.starts_with("/compute/beta/") => Some(Problem::injected(403)),
            _ => None,
        })
    }

    pub fn reword(&self, reply: String) -> String {
        if !self.ways.contains(&Way::RewordsReservations) {
            return reply;
        }
        reply
            .replace("does not have available resources for the request", "is used up")
            .replace("do not exist", "are unknown")
    }
}

fn drop_nulls(value: &mut Value) {
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, field| !field.is_null());
        fields.values_mut().for_each(drop_nulls);
    }
}
