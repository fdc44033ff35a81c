//! One Compute Engine call: its parameters, its body, and the links and errors of its project.

use serde_json::Value;

use super::cloud::World;
use super::errors::{Problem, Reply};
use super::mask::Mask;
use super::metadata::Servers;
use super::script::Script;
use super::shapes::Shape;
use super::wire::check_name;
use crate::names::bare_name;
use crate::time::Time;
use crate::world::{Kind, Name, OperationId, Refusal, RequestId, Scope, Zone};

pub struct Call<'a> {
    pub world: &'a mut World,
    pub servers: &'a mut Servers,
    pub now: Time,
    pub beta: bool,
    pub project: &'a str,
    pub scope: Scope,
    /// What follows the version.
    pub path: &'a str,
    pub query: Vec<(String, String)>,
    pub mask: Option<Mask>,
    pub raw_body: &'a [u8],
    /// An error that a test has ordered for what the call begins.
    pub script: Option<&'a Script>,
}

impl Call<'_> {
    pub fn parameter(&self, key: &str) -> Option<&str> {
        self.query
            .iter()
            .find(|pair| pair.0 == key)
            .map(|pair| pair.1.as_str())
            .filter(|value| !value.is_empty())
    }

    pub fn request_id(&self) -> Result<RequestId, Problem> {
        let parse = |text| match uuid::Uuid::try_parse(text) {
            Ok(id) if !id.is_nil() => Ok(id.as_u128()),
            _ => Err(Problem::invalid("requestId", text, "Must be a valid UUID other than zero.")),
        };
        self.parameter("requestId").map(parse).transpose()
    }

    pub fn body(&self, shape: &Shape) -> Reply {
        let mut body = serde_json::from_slice(self.raw_body).map_err(|error| {
            Problem::new(400, "parseError", format!("Invalid JSON payload received. {error}"))
        })?;
        shape.conform(&mut body, "resource")?;
        Ok(body)
    }

    pub fn name(&mut self, field: &str, text: &str) -> Result<Name, Problem> {
        Ok(self.world.name(check_name(field, text)?))
    }

    /// The name that a body gives its new resource.
    pub fn new_name(&mut self, body: &Value) -> Result<Name, Problem> {
        self.name("resource.name", body["name"].as_str().ok_or_else(|| Problem::required("resource.name"))?)
    }

    pub fn refuse(&self, refusal: Refusal) -> Problem {
        self.describe(self.scope, refusal)
    }

    /// Answers a mutation with its operation.
    pub fn mutate(
        &mut self,
        act: impl FnOnce(&mut World, Time, RequestId) -> Result<OperationId, Refusal>,
    ) -> Reply {
        let request_id = self.request_id()?;
        let id = self.scripted_operation(request_id).unwrap_or_else(|| act(self.world, self.now, request_id));
        let id = id.map_err(|refusal| self.refuse(refusal))?;
        let operation = self.world.operation(id).ok_or_else(|| self.not_found())?;
        Ok(self.operation_view(operation, None))
    }

    pub fn not_found(&self) -> Problem {
        Problem::not_found(self.path)
    }

    /// `zones/z`, `regions/r` or `global`.
    pub fn scope_path(&self, scope: Scope) -> String {
        match scope {
            Scope::Global => "global".into(),
            Scope::Region(region) => format!("regions/{}", self.world.text(region)),
            Scope::Zone(zone) => format!("zones/{}", self.world.zone_name(zone)),
        }
    }

    /// `projects/p/…/name`, as errors spell it.
    pub fn resource_path(&self, scope: Scope, kind: Kind, name: Name) -> String {
        let text = self.world.text(name);
        let (scope, collection) = match (kind, scope) {
            (Kind::Template, _) => {
                let region = text.split_once('/').map(|(region, _)| format!("regions/{region}"));
                (region.unwrap_or("global".into()), "instanceTemplates")
            }
            (Kind::Policy, Scope::Zone(zone)) => {
                (self.scope_path(Scope::Region(self.world.region(zone))), "resourcePolicies")
            }
            (Kind::Policy, _) => (self.scope_path(scope), "resourcePolicies"),
            (Kind::Vm, _) => (self.scope_path(scope), "instances"),
            (Kind::Group, _) => (self.scope_path(scope), "instanceGroupManagers"),
            (Kind::Request, _) => (self.scope_path(scope), "resizeRequests"),
            (Kind::Reservation, _) => (self.scope_path(scope), "reservations"),
        };
        format!("projects/{}/{scope}/{collection}/{}", self.project, bare_name(text))
    }

    pub fn link(&self, scope: Scope, kind: Kind, name: Name) -> String {
        url(&self.resource_path(scope, kind, name))
    }

    pub fn scope_link(&self, scope: Scope) -> String {
        url(&format!("projects/{}/{}", self.project, self.scope_path(scope)))
    }

    pub fn zone_link(&self, zone: Zone) -> String {
        self.scope_link(Scope::Zone(zone))
    }
}

/// Links name Google's host, as the real ones do: clients must not follow them.
pub fn url(path: &str) -> String {
    format!("https://www.googleapis.com/compute/v1/{path}")
}
